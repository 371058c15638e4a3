// What the device code being compiled may use, and a thread's place in its block.
#pragma once

#include <tileweld/core/config.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

// A kernel wraps its body in `if constexpr (arch::has_sm80)` or one of the others, so that it compiles, empty, for
// any other target. `create` never picks an empty one.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
inline constexpr bool has_sm80 = true;
#else
inline constexpr bool has_sm80 = false;
#endif

// Clusters and overlapped launches. A portable kernel has them in any such build, since the host cannot tell its sm_90
// image from its sm_90a one.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
inline constexpr bool has_sm90 = true;
#else
inline constexpr bool has_sm90 = false;
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool has_sm90a = true;
#else
inline constexpr bool has_sm90a = false;
#endif

/// An address in the shared-memory window, as the instructions take it.
TILEWELD_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory. It starts on a 1024-byte boundary, as swizzled tiles need.
template <class Storage = unsigned char>
TILEWELD_DEVICE Storage* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char tileweld_dynamic_shared[];
  return reinterpret_cast<Storage*>(tileweld_dynamic_shared);
}

TILEWELD_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }

// These two go through a shuffle, which tells the compiler that the value is the same in the whole warp. What is
// derived from it, wgmma descriptors above all, can then stay in uniform registers. The whole warp must call them.
TILEWELD_DEVICE int warp_index() { return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0); }
TILEWELD_DEVICE int warpgroup_index() {
  return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warpgroup_size), 0);
}

/// True in one lane of a converged warp, always the same one. Hopper.
TILEWELD_DEVICE bool elect_one() {
  std::uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Moves registers between the warpgroups of a block. The kernel needs `__launch_bounds__(threads, 1)`, and each role
/// must be one branch of a single if/else. Outside sm_90a they stay as they are.
template <int Count>
TILEWELD_DEVICE void release_registers() {
  if constexpr (has_sm90a) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
TILEWELD_DEVICE void claim_registers() {
  if constexpr (has_sm90a) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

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
