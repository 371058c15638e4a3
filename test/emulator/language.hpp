// CUDA C++ for a host compiler: keywords, intrinsics and launches. It comes before every emulated .cu file.
#pragma once

// The toolkit's headers come first, in their host form, so that types and names match those of ordinary host objects.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>  // NOLINT(modernize-deprecated-headers): device code calls its overloads without std::

#include <algorithm>
#include <tuple>
#include <utility>

#include "emulator/instructions.hpp"
#include "support/heap.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.
#define __CUDACC__ 1
#define __CUDA_ARCH__ (TILEWELD_EMULATED_ARCH * 10)
#if TILEWELD_EMULATED_ARCH == 90
#define __CUDA_ARCH_FEAT_SM90_ALL 1
#endif

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#undef __shared__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
// The tag goes into the variable's symbol, by which static_shared.ld finds it.
#define __shared__                     \
  ::emulator::declare_static_shared(); \
  static __attribute__((abi_tag("shared")))
#define cudaLaunchKernelEx ::emulator::launch_kernel

namespace emulator {

template <class... Params, class... Args>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Params...), Args&&... args) {
  const support::uncounted_heap uncounted;
  return launch(*config, reinterpret_cast<const void*>(kernel),
                [kernel, params = std::tuple<Params...>(std::forward<Args>(args)...)] { std::apply(kernel, params); });
}

template <class T>
T shuffled(u32 mask, T value, int source_lane) {
  static_assert(sizeof(T) <= sizeof(u64));
  return bit_cast<T>(shuffle(mask, bit_cast<u64>(value), source_lane));
}

/// Threads are never interrupted, so any update is atomic.
template <class T>
T replace(T* at, T value) {
  note_progress();
  return std::exchange(*at, value);
}

}  // namespace emulator

// ---- The runtime's typed calls

/// Launch bounds are lost here, but core/inspect.cuh reads back that of an empty kernel, to learn the architecture.
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*image_mark)()) {
  const cudaError_t error = cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(image_mark));
  attributes->maxThreadsPerBlock = TILEWELD_EMULATED_ARCH == 90 ? 96 : 64;
  return error;
}

template <class... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

// ---- Blocks and warps

inline void __syncthreads() { emulator::arrive_at_barrier(0, emulator::whole_block, true); }
inline void __syncwarp(unsigned mask = ~0U) { emulator::sync_warp(mask); }
inline void __threadfence() {}
inline void __nanosleep(unsigned /*nanoseconds*/) { emulator::give_way("the end of a sleep"); }
inline long long clock64() { return emulator::read_clock(); }

template <class T>
T __shfl_sync(unsigned mask, T x, int source, int width = 32) {
  return emulator::shuffled(mask, x, (emulator::lane() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int distance) {
  return emulator::shuffled(mask, x, emulator::lane() ^ distance);
}

template <class T>
T __shfl_down_sync(unsigned mask, T x, int distance, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffled(mask, x, lane % width + distance < width ? lane + distance : lane);
}

template <class T>
T __shfl_up_sync(unsigned mask, T x, int distance, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffled(mask, x, lane % width >= distance ? lane - distance : lane);
}

template <class T>
T __reduce_max_sync(unsigned mask, T x) {
  return static_cast<T>(emulator::reduce(mask, emulator::reduction::max, x));
}

template <class T>
T __reduce_min_sync(unsigned mask, T x) {
  return static_cast<T>(-emulator::reduce(mask, emulator::reduction::max, -1LL * x));
}

inline unsigned __ballot_sync(unsigned mask, int flag) {
  return static_cast<unsigned>(emulator::reduce(mask, emulator::reduction::sum, flag ? 1LL << emulator::lane() : 0));
}

inline int __any_sync(unsigned mask, int flag) { return __ballot_sync(mask, flag) != 0; }
inline int __all_sync(unsigned mask, int flag) { return __ballot_sync(mask, !flag) == 0; }

// ---- Memory

template <class T, class U>
T atomicAdd(T* at, U x) {
  return emulator::replace<T>(at, *at + x);
}

template <class T>
T atomicMax(T* at, T x) {
  return emulator::replace(at, std::max(*at, x));
}

inline unsigned atomicInc(unsigned* at, unsigned last) { return emulator::replace(at, *at >= last ? 0 : *at + 1); }

template <class T>
T __ldcg(const T* from) {
  return *from;
}

template <class T>
T __ldg(const T* from) {
  emulator::note_hoistable_load(from);
  return *from;
}

template <class T>
void __stcs(T* to, T value) {
  *to = value;
}

#define __ldcs __ldcg
inline void* __cvta_shared_to_generic(emulator::u32 address) { return emulator::shared_pointer(address); }

// ---- Integers and bits

using std::max, std::min;
inline unsigned __float_as_uint(float x) { return emulator::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bit_cast<float>(x); }
inline float __int_as_float(int x) { return emulator::bit_cast<float>(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }

inline unsigned __vimax3_u32(unsigned a, unsigned b, unsigned c) { return max({a, b, c}); }

/// Applies `body` to the words' low halves and to their high ones, read as `Half`.
template <class Half, class Body, class... Words>
unsigned on_halves(const Body& body, Words... words) {
  const auto at = [&](int shift) {
    return unsigned{static_cast<std::uint16_t>(body(static_cast<Half>(words >> shift)...))};
  };
  return at(16) << 16 | at(0);
}

inline constexpr auto largest_half = [](auto... halves) { return max({halves...}); };
inline unsigned __vmaxu2(unsigned a, unsigned b) { return on_halves<std::uint16_t>(largest_half, a, b); }
inline unsigned __vimax3_u16x2(unsigned a, unsigned b, unsigned c) {
  return on_halves<std::uint16_t>(largest_half, a, b, c);
}
inline unsigned __vimax3_s16x2(unsigned a, unsigned b, unsigned c) {
  return on_halves<std::int16_t>(largest_half, a, b, c);
}
inline unsigned __viaddmin_s16x2_relu(unsigned a, unsigned b, unsigned c) {
  return on_halves<std::int16_t>(
      [](int x, int y, int most) { return max(min<int>(static_cast<std::int16_t>(x + y), most), 0); }, a, b, c);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((emulator::u64{high} << 32 | low) >> shift % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const emulator::u64 bytes = emulator::u64{high} << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return chosen;
}

// ---- Arithmetic. The fast sine and cosine are about as coarse as the card's; the other fast forms are more exact.

#define __sinf(x) (rintf(sinf(x) * 0x1p21F) * 0x1p-21F)
#define __cosf(x) (rintf(cosf(x) * 0x1p21F) * 0x1p-21F)
#define cospif(x) static_cast<float>(cos(M_PI * (x)))
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void sincospi(double x, double* sine, double* cosine) { sincos(M_PI * remainder(x, 2), sine, cosine); }

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(sin(M_PI * x));
  *cosine = static_cast<float>(cos(M_PI * x));
}

inline __half2 __hfma2(const __half2& a, const __half2& b, const __half2& c) {
  using emulator::bit_cast, emulator::u32;
  return bit_cast<__half2>(emulator::multiply_add_halves(bit_cast<u32>(a), bit_cast<u32>(b), bit_cast<u32>(c)));
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
