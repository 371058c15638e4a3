// The twin of single-instruction arithmetic.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/core/element.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

template <class T>
inline constexpr emulator::format format_of = std::is_same_v<T, __half>  ? emulator::format::f16
                                              : std::is_same_v<T, float> ? emulator::format::tf32
                                                                         : emulator::format::bf16;

inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }

/// Keeps 11 bits: of the value, and near 1 of the distance from it, where an H200 was measured to keep 13.
inline float tanh_approx(float x) {
  const auto coarse = [](float value) { return __uint_as_float(emulator::round_fraction(value, 11, true)); };
  const float exact = tanhf(x);
  return fabsf(exact) > 0.5F ? copysignf(1 - coarse(1 - fabsf(exact)), x) : coarse(exact);
}
inline float exp2_approx(float x) { return flush_subnormal(exp2f(x)); }
inline float reciprocal_approx(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

inline float max_keeping_nan(float a, float b) {
  if (isnan(a) || isnan(b)) return __uint_as_float(0x7fffffff);
  return a > b || (a == b && signbit(b)) ? a : b;
}

inline float warp_amax(float magnitude) {
  return __uint_as_float(__reduce_max_sync(all_lanes, __float_as_uint(magnitude)));
}

/// Unlike the other conversions, it keeps a NaN's leading bits.
inline std::uint32_t round_to_tf32(float x) {
  return isnan(x) ? __float_as_uint(x) & 0xffffe000 : emulator::round_fraction(x, 10, false);
}

template <class T>
std::uint32_t pack(float low, float high) {
  return emulator::narrow(format_of<T>, low) | std::uint32_t{emulator::narrow(format_of<T>, high)} << 16;
}

template <class T>
std::uint32_t pack_relu(float low, float high) {
  return pack<T>(max_keeping_nan(low, 0), max_keeping_nan(high, 0));
}

template <class T>
float2 unpack(std::uint32_t pair) {
  return {emulator::widen(format_of<T>, pair & 0xffff), emulator::widen(format_of<T>, pair >> 16)};
}

template <bool Relu>
std::uint32_t pack_tf32(float x) {
  if constexpr (Relu) x = max_keeping_nan(x, 0);
  return has_sm90a ? emulator::round_fraction(x, 10, true) : round_to_tf32(x);
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
