// Float accuracy on tensor cores: x = high + low, and a b = high high + high low + low high.
//
// The tensor cores truncate as they accumulate. Sum the cross terms apart or first, and move a sum into plain float
// registers every few hundred values of k.
#pragma once

#include <tileweld/arch/math.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

struct halves {
  std::uint32_t high;
  std::uint32_t low;
};

/// Two tf32 values, for any finite x.
TILEWELD_DEVICE halves split_tf32(float x) {
  const std::uint32_t high = arch::pack_tf32<false>(x);
  return {high, arch::pack_tf32<false>(x - __uint_as_float(high))};
}

/// A tf32 value, and in the place of the low one a pair of bf16: (low, high), or the reverse. The product of one such
/// pair and a reversed one is both cross terms. They are 2^-11 of the whole, so bf16 has bits enough for them.
template <bool LowFirst>
TILEWELD_DEVICE halves split_with_pair(float x) {
  const float high = __uint_as_float(arch::pack_tf32<false>(x));
  return {__float_as_uint(high),
          LowFirst ? arch::pack<__nv_bfloat16>(x - high, high) : arch::pack<__nv_bfloat16>(x, x - high)};
}

/// Two packed pairs of __half, for |x| and |y| up to 65504. The low half is multiplied by `low_scale`, a power of two.
/// Unscaled, it is subnormal below 2^-3, which leaves an absolute error of 2^-25; scaled by 2048 it keeps 22 bits
/// wherever the high half is normal, and the cross terms then need a sum of their own.
TILEWELD_DEVICE halves split_pair(float x, float y, float low_scale = 1) {
  const std::uint32_t high = arch::pack<__half>(x, y);
  const float2 rounded = arch::unpack<__half>(high);
  return {high, arch::pack<__half>((x - rounded.x) * low_scale, (y - rounded.y) * low_scale)};
}

/// The power of two that brings a magnitude into [2^exponent, 2^(exponent + 1)), as far as 2^-100 to 2^100 can.
TILEWELD_DEVICE float scale_to_exponent(float magnitude, int exponent) {
  constexpr int bias = 127;
  constexpr int mantissa_bits = 23;
  constexpr int limit = 100;
  const int present = static_cast<int>(__float_as_uint(magnitude) >> mantissa_bits & 0xff) - bias;
  return __int_as_float((clamped(exponent - present, -limit, limit) + bias) << mantissa_bits);
}

/// Of a power of two.
TILEWELD_DEVICE float exact_inverse(float scale) {
  return __uint_as_float(2 * __float_as_uint(1) - __float_as_uint(scale));
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
