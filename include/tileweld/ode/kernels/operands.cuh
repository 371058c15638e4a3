// How a sample's floats become operands of the tensor cores. Where those are __half, a power of two for each sample
// keeps them in range.
#pragma once

#include <tileweld/ode/kernels/network.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Scaled operands have their amax in [2^15, 2^16), which leaves them 40 bits below it, and with a low plane 51.
inline constexpr int amax_exponent = 15;

/// The amaxes of two samples, over the lanes whose numbers differ in the bits from `First` up to `End`. In bfloat16,
/// one shuffle carries both, and an amax that would round to infinity in __half has rounded to the next binade.
template <int First, int End>
TILEWELD_DEVICE __nv_bfloat162 amaxes_over_lanes(float2 own) {
  __nv_bfloat162 amaxes = __floats2bfloat162_rn(own.x, own.y);
#pragma unroll
  for (int distance = First; distance < End; distance *= 2) {
    amaxes = __hmax2(amaxes, __shfl_xor_sync(all_lanes, amaxes, distance));
  }
  return amaxes;
}

/// The powers of two, up to 2^100, that bring two amaxes to `amax_exponent`. They lie on every kernel's critical path,
/// so this takes half the instructions of tile::scale_to_exponent.
TILEWELD_DEVICE float2 scales_for(float2 amaxes) {
  constexpr int mantissa_bits = 23;
  constexpr unsigned bias = 127;
  constexpr unsigned exponent_mask = 0xffU << mantissa_bits;
  constexpr unsigned least_amax = (bias + amax_exponent - 100) << mantissa_bits;
  const auto scale = [](float amax) {
    const unsigned exponent = greatest(__float_as_uint(amax) & exponent_mask, +least_amax);
    return __uint_as_float(((2 * bias + amax_exponent) << mantissa_bits) - exponent);
  };
  return {scale(amaxes.x), scale(amaxes.y)};
}

/// `factor` over two powers of two.
TILEWELD_DEVICE float2 inverses_of(float2 scales, float factor = 1) {
  return {factor * tile::exact_inverse(scales.x), factor * tile::exact_inverse(scales.y)};
}

template <class Arithmetic>
TILEWELD_DEVICE float weight_unscale(const packed_network& network, int layer) {
  return Arithmetic::scaled_weights ? __ldg(network.unscales + layer) : 1;
}

/// What unscales a layer's sums of two samples.
template <class Arithmetic>
TILEWELD_DEVICE float2 unscales_of(float2 scales, const packed_network& network, int layer) {
  return inverses_of(scales, weight_unscale<Arithmetic>(network, layer));
}

/// Two neighbouring features of one sample, as a word of each plane.
template <class Arithmetic>
TILEWELD_DEVICE void round_pair(std::uint32_t (&words)[Arithmetic::planes], float even, float odd, float scale) {
  even *= scale, odd *= scale;
  if constexpr (Arithmetic::split) {
    const tile::halves both = tile::split_pair(even, odd, low_plane_scale);
    words[0] = both.high;
    words[1] = both.low;
  } else {
    words[0] = arch::pack<typename Arithmetic::operand>(even, odd);
  }
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
