// Packs a block's weights into the layout of layout.cuh, and turns its norms into scales and shifts.
#pragma once

#include <tileweld/arch/staging.cuh>
#include <tileweld/core/launch.cuh>
#include <tileweld/dilated_conv/layout.cuh>
#include <tileweld/dilated_conv/types.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

/// One channel of a norm: (x - mean) * scale + bias.
struct channel_norm {
  double mean;
  double scale;
  double bias;
};

TILEWELD_DEVICE double value_or(const any_view<1>& given, index_t at, double absent) {
  return given.data() == nullptr ? absent : given.load<double>(at);
}

TILEWELD_DEVICE channel_norm norm_of(const batch_norm_weights& norm, double epsilon, index_t channel) {
  const double variance = norm.variance.data() == nullptr ? 1 : norm.variance.load<double>(channel) + epsilon;
  return {value_or(norm.mean, channel, 0), value_or(norm.weight, channel, 1) / sqrt(variance),
          value_or(norm.bias, channel, 0)};
}

template <class T>
TILEWELD_DEVICE void store_norm(const packed_norm<sum_t<T>>& to, index_t channel, const channel_norm& norm) {
  const auto centre = static_cast<sum_t<T>>(is_16_bit<T> ? 0 : norm.mean);
  to.centre[channel] = centre;
  to.scale[channel] = static_cast<sum_t<T>>(norm.scale);
  to.shift[channel] = static_cast<sum_t<T>>(norm.bias + (centre - norm.mean) * norm.scale);
}

/// A float vector as the tensor cores take it. `high` is its tf32 values.
///
/// In the fp32 mode, x w = high(x) high(w) + low(x) high(w) + high(x) low(w). The last two terms are 2^-11 of the
/// first, so bf16 holds them well enough, and one bf16 product of twice the depth adds both: the input's `correction`
/// is (low, high), and the weights' is (high, low). That makes two products where plain tf32 halves need three.
struct float_operands {
  uint4 high;
  uint4 correction;
};

template <bool IsWeight>
TILEWELD_DEVICE float_operands split_vector(const float (&x)[4]) {
  float high[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) high[i] = __uint_as_float(arch::pack_tf32<false>(x[i]));
  const uint2 highs{arch::pack<__nv_bfloat16>(high[0], high[1]), arch::pack<__nv_bfloat16>(high[2], high[3])};
  const uint2 lows{arch::pack<__nv_bfloat16>(x[0] - high[0], x[1] - high[1]),
                   arch::pack<__nv_bfloat16>(x[2] - high[2], x[3] - high[3])};
  return {{__float_as_uint(high[0]), __float_as_uint(high[1]), __float_as_uint(high[2]), __float_as_uint(high[3])},
          IsWeight ? uint4{highs.x, highs.y, lows.x, lows.y} : uint4{lows.x, lows.y, highs.x, highs.y}};
}

/// The 16-byte vectors of one part of every tap.
TILEWELD_HOST_DEVICE index_t vector_count(const filter_layout& layout) {
  return layout.bytes() / layout.parts / vector_bytes;
}

/// A thread packs one vector of input channels, in every part. Padding and guard taps become zero.
template <class T>
__global__ void pack_layer(dilated_conv_weights weights, double epsilon, packed_filter filter,
                           packed_norm<sum_t<T>> norm) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    constexpr int length = tile::vector_length<T>;
    const filter_layout& layout = filter.layout;

    for_each_index(vector_count(layout), [&](index_t index) {
      const auto take = [&](int extent) {
        const auto digit = static_cast<int>(index % extent);
        index /= extent;
        return digit;
      };
      const int vector = take(vectors_per_row);
      const int column = take(layout.tile_channels);
      const int tap = take(layout.stored_taps()) - layout.guard_taps;
      const int chunk = take(layout.chunks());
      const auto channel_tile = static_cast<int>(index);
      const int output = channel_tile * layout.tile_channels + channel_of_column(column, length);

      real values[length] = {};
      if (output < layout.outputs && tap >= 0 && tap < layout.taps) {
        const double scale = norm_of(weights.norm_after, epsilon, output).scale;
#pragma unroll
        for (int i = 0; i < length; ++i) {
          const int input = chunk * layout.chunk_channels() + vector * length + i;
          if (input < layout.inputs)
            values[i] = static_cast<real>(scale * weights.weight.load<double>(output, input, tap));
        }
      }
      unsigned char* to =
          filter.weights + layout.offset(channel_tile, chunk, layout.chunks(), tap) + vector_offset(column, vector);
      if constexpr (std::is_same_v<T, float>) {
        const float_operands operands = split_vector<true>(values);
        *reinterpret_cast<uint4*>(to) = operands.high;
        if (layout.parts == 2) *reinterpret_cast<uint4*>(to + layout.part_bytes()) = operands.correction;
      } else {
        tile::store_vector(reinterpret_cast<T*>(to), values);
      }
    });

    for_each_index(layout.padded_outputs(), [&](index_t output) {
      double bias = 0;
      if (output < layout.outputs) {
        const channel_norm after = norm_of(weights.norm_after, epsilon, output);
        bias = (value_or(weights.bias, output, 0) - after.mean) * after.scale + after.bias;
      }
      static_cast<real*>(filter.bias)[output] = static_cast<real>(bias);
    });

    for_each_index(layout.padded_inputs(), [&](index_t input) {
      store_norm<T>(norm, input, input < layout.inputs ? norm_of(weights.norm, epsilon, input) : channel_norm{});
    });
  }
}

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
