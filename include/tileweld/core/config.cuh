// The version, the namespace and the few macros that every header uses.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#define TILEWELD_VERSION_MAJOR 0
#define TILEWELD_VERSION_MINOR 3
#define TILEWELD_VERSION_PATCH 0

// The inline namespace keeps two releases in one process from sharing symbols.
#define TILEWELD_BEGIN_NAMESPACE \
  namespace tileweld {           \
  inline namespace v0_3 {
#define TILEWELD_END_NAMESPACE \
  }                            \
  }

#if defined(__CUDACC__)
#define TILEWELD_DEVICE __device__ __forceinline__
#define TILEWELD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TILEWELD_HOST_DEVICE inline
#endif

#if defined(__GNUC__)
#define TILEWELD_PRINTF(format_at, arguments_at) __attribute__((format(printf, format_at, arguments_at)))
#else
#define TILEWELD_PRINTF(format_at, arguments_at)
#endif

TILEWELD_BEGIN_NAMESPACE

/// Every extent, stride and position. It prints with `%lld` on every platform.
using index_t = long long;

namespace detail {

namespace arch {
inline constexpr int cache_line_bytes = 128;
}  // namespace arch

/// Counters that many blocks poll have a cache line each.
inline constexpr int counter_pitch = arch::cache_line_bytes / sizeof(unsigned);

inline constexpr int warp_size = 32;
inline constexpr int warpgroup_size = 128;
inline constexpr unsigned all_lanes = 0xffffffffU;

/// The launch bound of a Hopper kernel in any other build, where it is empty: see `hopper_bound`.
inline constexpr int empty_kernel_threads = 1;

/// For `__launch_bounds__`. To the host, sm_90 and sm_90a images look alike, but it can read a bound back.
TILEWELD_HOST_DEVICE constexpr int hopper_bound(int threads, [[maybe_unused]] bool needs_hopper = true) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  return threads;
#else
  return needs_hopper ? empty_kernel_threads : threads;
#endif
}

/// The same for a kernel that needs clusters, but no `wgmma`.
TILEWELD_HOST_DEVICE constexpr int cluster_bound([[maybe_unused]] int threads) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  return threads;
#else
  return empty_kernel_threads;
#endif
}

template <class A, class B>
TILEWELD_HOST_DEVICE constexpr auto ceil_div(A value, B step) {
  return (value + step - 1) / step;
}

template <class A, class B>
TILEWELD_HOST_DEVICE constexpr auto round_up(A value, B step) {
  return ceil_div(value, step) * step;
}

// std::min and std::max are host functions unless the consumer relaxes constexpr.
template <class T>
TILEWELD_HOST_DEVICE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TILEWELD_HOST_DEVICE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TILEWELD_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return least(greatest(value, low), high);
}

TILEWELD_HOST_DEVICE bool is_aligned(const void* pointer, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace detail
TILEWELD_END_NAMESPACE
