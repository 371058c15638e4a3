// What a run of the emulator is given, and what it tells the program that started it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

struct card {
  const char* name;
  int major;
  int minor;
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_bytes;  // for one block
  int l2_bytes;
  std::size_t memory_bytes;
  int largest_cluster = 1;

  bool has_sm90() const { return major >= 9; }
};

/// Reads a list such as "rtx4090,h100:8", where a number replaces the card's count of SMs. Throws on any other text.
std::vector<card> parse_cards(const std::string& list);

struct run_settings {
  std::vector<card> cards;  // the last is current in every new thread
  /// Under 0 all asynchronous work happens at once, and under 1 as late as it may. Under any other seed each launch
  /// draws its own timing. Every seed gives each launch another order of blocks, warps and lanes.
  unsigned seed = 0;
  /// Hears of all work, in units of a nanosecond or two of the CPU, which are the same on every machine.
  void (*on_work)(std::uint64_t units) = nullptr;
  void (*on_launch)(const void* kernel) = nullptr;
};

/// Set before the first call of the runtime.
extern run_settings settings;

/// 80, 90 (as sm_90a) or 120: what the program's device code was compiled for.
extern const int compiled_arch;

/// A function's name, from the program's symbols.
std::string describe_function(const void* function);

}  // namespace emulator
