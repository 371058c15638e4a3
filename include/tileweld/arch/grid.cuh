// Synchronisation between blocks and between launches.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Under `launch_shape::overlap_previous`, waits until the previous kernel has ended and its writes are visible.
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

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
