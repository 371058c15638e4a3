// A thread's index, for code that is short of registers.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// threadIdx.x, read anew at each call. What is derived from it is computed where it is used, where the compiler would
/// otherwise hoist it out of a persistent kernel's outer loop and hold it in registers throughout.
TILEWELD_DEVICE int fresh_thread_index() {
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  constexpr unsigned max_threads = 1024;
  return static_cast<int>(index % max_threads);
}

/// blockIdx.x, likewise.
TILEWELD_DEVICE unsigned fresh_block_index() {
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
