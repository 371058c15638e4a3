// What the emulator says when a kernel breaks a rule.
#include <sanitizer/common_interface_defs.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "emulator/machine.hpp"

namespace emulator {
namespace {

std::string name_of(const block& owner) {
  const auto [x, y, z] = owner.index;
  if (gridDim.y * gridDim.z == 1) return "block " + std::to_string(x);
  return "block (" + std::to_string(x) + ", " + std::to_string(y) + ", " + std::to_string(z) + ')';
}

/// Empty for a thread that has exited.
std::string awaited_by(const block& owner, std::size_t number) {
  const thread& one = owner.warps[number / warp_size].lanes[number % warp_size];
  if (one.waits_for == nullptr) return "";
  return one.waits_for + (one.waits_at < 0 ? "" : ' ' + std::to_string(one.waits_at));
}

}  // namespace

std::string describe_function(const void* function) {
  // The symbolizer expects a return address, and gives a string for each inlined call there: the outermost is the last.
  char frames[8192] = {};
  __sanitizer_symbolize_pc(static_cast<char*>(const_cast<void*>(function)) + 1, "%f", frames, sizeof frames - 2);
  const char* last = frames;
  for (const char* next = frames; *next != '\0'; next += std::strlen(next) + 1) last = next;
  return last;
}

std::string describe_waits(const block& owner) {
  const std::size_t threads = owner.warps.size() * warp_size;
  std::string text;
  for (std::size_t first = 0, end = 0; first < threads; first = end) {
    const std::string awaited = awaited_by(owner, first);
    while (end < threads && awaited_by(owner, end) == awaited) ++end;
    if (awaited.empty()) continue;
    text += "\n  " + name_of(owner) + ", threads " + std::to_string(first) + " to " + std::to_string(end - 1);
    text += " wait for " + awaited;
  }
  return text;
}

void fault(const char* format, ...) {
  std::fputs("emulator: ", stderr);
  std::va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::fprintf(stderr, "\nunder seed %u", settings.seed);
  if (current_launch != nullptr) std::fprintf(stderr, ", in %s", describe_function(current_launch->kernel).c_str());
  std::fputc('\n', stderr);
  if (running != nullptr) {
    std::fprintf(stderr, "%s, thread %d:\n", name_of(*running->in_block).c_str(),
                 running->in_warp->number * warp_size + running->lane);
    __sanitizer_print_stack_trace();
  }
  std::abort();
}

void require_sm90(const char* instruction) {
  if (!current_launch->device->has_sm90()) fault("the %s has no %s", current_launch->device->name, instruction);
}

void require_hopper(const char* instruction) {
  if (current_launch->device->major != 9) fault("the %s has no %s", current_launch->device->name, instruction);
}

}  // namespace emulator
