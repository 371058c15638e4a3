// Synchronisation between blocks and between launches.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Under `launch_mode::overlapped`, waits until the previous kernel has ended and its writes are visible.
/// ptxas may move `__ldg` above it, so a kernel that calls it reads with plain loads.
TILEWELD_DEVICE void wait_for_previous_grid() {
  if constexpr (has_sm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// Lets the next kernel's blocks start, as far as their own `wait_for_previous_grid`.
TILEWELD_DEVICE void let_next_grid_start() {
  if constexpr (has_sm90) asm volatile("griddepcontrol.launch_dependents;");
}

// A counter in global memory hands data to another block: write, barrier, one thread's release; then one thread's
// acquire, barrier, read.
TILEWELD_DEVICE unsigned load_acquire(const unsigned* counter) {
  unsigned value = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

TILEWELD_DEVICE void store_release(unsigned* counter, unsigned value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

TILEWELD_DEVICE void add_release(unsigned* counter, unsigned value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// Single words, which order nothing else: see tile/mail.cuh.
TILEWELD_DEVICE void store_relaxed(std::uint32_t* to, std::uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

TILEWELD_DEVICE void load_relaxed(std::uint32_t (&to)[2], const std::uint32_t* from) {
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from) : "memory");
}

TILEWELD_DEVICE void load_relaxed(std::uint32_t (&to)[4], const std::uint32_t* from) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from)
               : "memory");
}

/// In a loop that waits for another block. The card needs nothing here; an emulator of it does.
TILEWELD_DEVICE void keep_waiting() {}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
