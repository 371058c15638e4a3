// Sees every plain load and store of device code, and keeps the count of work.
//
// That code is compiled to call AddressSanitizer at each access, and the functions at the end of this file take those
// calls in its place. Shared memory is checked here, and all other memory against AddressSanitizer's map.
#include <sanitizer/asan_interface.h>

#include <utility>

#include "emulator/machine.hpp"

namespace emulator {
namespace {

constexpr u64 most_unsettled_units = 1 << 24;

thread_local u64 unsettled_units = 0;
// The host code of a .cu file is instrumented too, but what it does depends on the machine's cores, so it is free.
thread_local u64 access_units = 0;

void settle_charges() { settings.on_work(std::exchange(unsettled_units, 0)); }

/// AddressSanitizer keeps a byte for every eight, which is 0 where all of them are valid.
bool is_surely_valid(const char* byte) {
  constexpr std::uintptr_t map_start = 0x7fff8000;  // on x86-64 Linux
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return *reinterpret_cast<const char*>(map_start + reinterpret_cast<std::uintptr_t>(byte) / 8) == 0;
}

__attribute__((noinline)) void check_shared(const char* start, u32 bytes, access kind) {
  if (running == nullptr) fault("the host touches shared memory");
  note_plain_access(*running->in_warp, locate(shared_address(start), bytes, 1), bytes, kind);
}

inline void check(const char* start, std::size_t bytes, access kind) {
  charge(access_units);
  const bool by_kernel = access_units > 0 && running != nullptr;
  if (by_kernel && running->context.holds(start)) return;
  if (reinterpret_cast<std::uintptr_t>(start) - shared_arena.start < shared_arena.bytes) {
    return check_shared(start, bytes, kind);
  }
  if (bytes > piece_bytes || !is_surely_valid(start) || !is_surely_valid(start + bytes - 1))
    check_global(start, bytes, kind);
  if (by_kernel) note_global_access(start, bytes, kind);
}

}  // namespace

void charge(u64 units) {
  unsettled_units += units;
  if (unsettled_units > most_unsettled_units) settle_charges();
}

void charge_for_accesses(bool in_kernel) {
  constexpr u64 units_in_kernel = 3;
  access_units = in_kernel ? units_in_kernel : 0;
  settle_charges();
}

__attribute__((noinline)) void check_global(const void* start, std::size_t bytes, access kind) {
  void* invalid = __asan_region_is_poisoned(const_cast<void*>(start), bytes);
  if (invalid == nullptr) return;
  void* frame = __builtin_frame_address(0);
  __asan_report_error(__builtin_return_address(0), frame, frame, invalid, kind == access::write, bytes);
}

}  // namespace emulator

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the sanitizers fix these names.
extern "C" {
using emulator::check;
constexpr auto reading = emulator::access::read;
constexpr auto writing = emulator::access::write;

void __asan_load1(const char* at) { check(at, 1, reading); }
void __asan_load2(const char* at) { check(at, 2, reading); }
void __asan_load4(const char* at) { check(at, 4, reading); }
void __asan_load8(const char* at) { check(at, 8, reading); }
void __asan_load16(const char* at) { check(at, 16, reading); }
void __asan_loadN(const char* at, std::size_t bytes) { check(at, bytes, reading); }
void __asan_store1(const char* at) { check(at, 1, writing); }
void __asan_store2(const char* at) { check(at, 2, writing); }
void __asan_store4(const char* at) { check(at, 4, writing); }
void __asan_store8(const char* at) { check(at, 8, writing); }
void __asan_store16(const char* at) { check(at, 16, writing); }
void __asan_storeN(const char* at, std::size_t bytes) { check(at, bytes, writing); }

// Stacks have no red zones to clean up, and AddressSanitizer would not know a fiber's.
void __asan_handle_no_return() {}

// An abort lets Catch2 say where the case was. A quarantine would turn each block's allocations into page faults.
const char* __asan_default_options() {
  return "abort_on_error=1:detect_leaks=0:print_legend=0:quarantine_size_mb=4:malloc_context_size=0:"
         "alloc_dealloc_mismatch=0:allocator_release_to_os_interval_ms=-1";
}
const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
