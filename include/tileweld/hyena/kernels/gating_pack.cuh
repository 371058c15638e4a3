// The kernels that put the in-projection and the short filters in the gating projection's order.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/hyena/kernels/gating_copy.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::gating {

/// A warp for each row. An input's scale, which starts at 0, becomes the largest power of two that its weights reach
/// once each row's largest is 1.
template <class T>
__global__ void find_input_scales(const view<const T, 2> weight, float* scales) {
  constexpr unsigned exponent_bits = 0x7f800000;
  for_each_index(weight.extent(0) * warp_size, [&](index_t thread) {
    const auto item = [&](index_t input) { return weight(thread / warp_size, input); };
    const float to_one = tile::scale_to_exponent(tile::amax_by_warp(weight.extent(1), item), 0);
    for (index_t i = arch::lane_index(); i < weight.extent(1); i += warp_size)
      atomicMax(reinterpret_cast<unsigned*>(scales + i), __float_as_uint(to_one * item(i)) & exponent_bits);
  });
}

/// One stream's share of the packed weights, and where it goes.
template <class T>
struct stream_packing {
  row_order order;
  int stream;
  view<const T, 2> weight;  // [channels, inputs]
  const float* bias;
  const float* input_scales;  // of floats
  view<const float, 2> taps;  // [channels, up to `window`]; none pass the stream on
  const float* tap_bias;
  int first_tap;  // its place in the window
  view<operand_t<T>, 2> rows;
  row_filter* filters;

  TILEWELD_DEVICE float weight_of(int channel, index_t input) const {
    const auto value = convert<float>(weight(channel, input));
    if constexpr (is_16_bit<T>) {
      return value;
    } else {
      return input_scales[input] == 0 ? 0 : value / input_scales[input];
    }
  }

  TILEWELD_DEVICE row_filter filter_of(int channel, float unit) const {
    const bool filtered = taps.extent(1) > 0;
    row_filter filter{{}, filtered ? tap_bias[channel] : 0, unit, bias[channel]};
#pragma unroll
    for (int k = 0; k < window; ++k) {
      const int tap = k - first_tap;
      filter.taps[k] = filtered ? (tap >= 0 && tap < taps.extent(1) ? taps(channel, tap) : 0) : (tap == 0 ? 1 : 0);
    }
    return filter;
  }
};

/// A warp for each row. Rows past the last channel become zeros.
template <class T>
__global__ void pack_stream(const stream_packing<T> job) {
  for_each_index(job.rows.extent(0) * warp_size, [&](index_t thread) {
    const auto row = static_cast<int>(thread / warp_size);
    const strip place = job.order.strip_of(row / warp_rows, row % warp_rows / strip_rows);
    if (place.stream != job.stream) return;
    const int channel = place.first_channel + row % strip_rows;
    const bool inside = channel < job.weight.extent(0);
    const auto weight = [&](index_t input) { return inside ? job.weight_of(channel, input) : 0; };
    const float scale = is_16_bit<T> ? 1 : half_scale(tile::amax_by_warp(job.rows.extent(1), weight));
    for (index_t i = arch::lane_index(); i < job.rows.extent(1); i += warp_size)
      job.rows(row, i) = convert<operand_t<T>>(scale * weight(i));
    if (arch::lane_index() == 0) job.filters[row] = inside ? job.filter_of(channel, 1 / scale) : row_filter{};
  });
}

}  // namespace detail::hyena::gating
TILEWELD_END_NAMESPACE
