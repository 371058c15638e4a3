// How a sample's floats become operands of the tensor cores. Where those are __half, a power of two for each sample
// keeps them in range.
#pragma once

#include <tileweld/ode/network.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

/// Scaled operands peak in [2^15, 2^16), which leaves them 40 bits below the peak, and with a low plane 51.
inline constexpr int peak_exponent = 15;

/// The peaks of two samples, over the lanes whose numbers differ in the bits from `First` up to `End`. In bfloat16, one
/// shuffle carries both, and a peak that would round to infinity in __half has rounded to the next binade.
template <int First, int End>
TILEWELD_DEVICE __nv_bfloat162 peaks_over_lanes(float2 own) {
  __nv_bfloat162 peaks = __floats2bfloat162_rn(own.x, own.y);
#pragma unroll
  for (int distance = First; distance < End; distance *= 2) {
    peaks = __hmax2(peaks, __shfl_xor_sync(all_lanes, peaks, distance));
  }
  return peaks;
}

/// The powers of two, up to 2^100, that bring two peaks to `peak_exponent`. They lie on every kernel's critical path,
/// so this takes half the instructions of tile::scale_to_exponent.
TILEWELD_DEVICE float2 scales_for(float2 peaks) {
  constexpr int mantissa_bits = 23;
  constexpr unsigned bias = 127;
  constexpr unsigned exponent_mask = 0xffU << mantissa_bits;
  constexpr unsigned least_peak = (bias + peak_exponent - 100) << mantissa_bits;
  const auto scale = [](float peak) {
    const unsigned exponent = greatest(__float_as_uint(peak) & exponent_mask, +least_peak);
    return __uint_as_float(((2 * bias + peak_exponent) << mantissa_bits) - exponent);
  };
  return {scale(peaks.x), scale(peaks.y)};
}

/// `factor` over two powers of two.
TILEWELD_DEVICE float2 inverses_of(float2 scales, float factor = 1) {
  return {factor * tile::exact_inverse(scales.x), factor * tile::exact_inverse(scales.y)};
}

/// What unscales a layer's sums of two samples.
template <class Arithmetic>
TILEWELD_DEVICE float2 unscales_of(float2 scales, const packed_network& network, int layer) {
  return inverses_of(scales, Arithmetic::scaled_weights ? __ldg(network.unscales + layer) : 1);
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

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
