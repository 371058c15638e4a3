// Packs a block's weights as kernels/layout.cuh says, and turns its norms into scales and shifts.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/dilated_conv/kernels/layout.cuh>
#include <tileweld/dilated_conv/types.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int pack_threads = 256;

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

/// The shift takes what the offset loses in rounding.
template <class Real>
TILEWELD_DEVICE void store_norm(const packed_norm<Real>& to, index_t channel, const channel_norm& norm) {
  const auto offset = static_cast<Real>(-norm.mean);
  to.offset[channel] = offset;
  to.scale[channel] = static_cast<Real>(norm.scale);
  to.shift[channel] = static_cast<Real>(norm.bias - (offset + norm.mean) * norm.scale);
}

/// The same norm with its mean folded into its bias, which saves an addition for each input, unless the 16-bit T would
/// show the difference. Float's 13 further bits hide it at every input but the one that is nearest to giving 0. There
/// the rounding of the bias decides, so a few neighbouring scales are tried.
template <class T>
TILEWELD_DEVICE channel_norm folded(const channel_norm& norm) {
  constexpr int tries = 64;
  const auto x = convert<float>(convert<T>(norm.mean - norm.bias / norm.scale));
  if (norm.mean == 0 || !isfinite(x)) return {0, norm.scale, norm.bias - norm.mean * norm.scale};
  const double exact = (x - norm.mean) * norm.scale + norm.bias;
  // The result's own rounding, or what adding the bias in float loses in any case.
  const double allowed = fmax(0x1p-10 * fabs(exact), 0x1p-22 * fabs(norm.bias));
  for (int step = 0; step < tries; ++step) {
    const auto scale = static_cast<float>(norm.scale * (1 + step * 0x1p-23));
    const auto bias = static_cast<float>(exact - double{x} * scale);
    if (fabs(fmaf(x, scale, bias) - exact) <= allowed) return {0, scale, bias};
  }
  return norm;
}

/// The count of offsets must start from 0.
template <class T>
TILEWELD_DEVICE void store_input_norm(const input_norm<sum_t<T>>& to, index_t channel, channel_norm norm) {
  if constexpr (is_16_bit<T>) norm = folded<T>(norm);
  store_norm(to, channel, norm);
  if (norm.mean != 0) atomicAdd(to.offset_count, 1);
}

/// By one whole block.
template <class T>
TILEWELD_DEVICE void pack_input_norm(const input_norm<sum_t<T>>& to, const batch_norm_weights& given, double epsilon,
                                     const filter_layout& layout) {
  if (threadIdx.x == 0) *to.offset_count = 0;
  __syncthreads();
  for (auto input = static_cast<int>(threadIdx.x); input < layout.padded_inputs(); input += pack_threads)
    store_input_norm<T>(to, input, input < layout.inputs ? norm_of(given, epsilon, input) : channel_norm{});
}

/// One channel of `packed_filter::finish`, for weights that were multiplied by `gain`.
///
/// Sums that end in 16 bits start from the offset, and so round at its magnitude. That shows only where the norm's
/// bias cancels its mean, so such a mean goes into the shift. Wider sums without a norm need the shift alone.
template <class T>
TILEWELD_DEVICE channel_norm finish_of(const dilated_conv_weights& weights, double epsilon, index_t output,
                                       double gain) {
  const double bias = value_or(weights.bias, output, 0);
  channel_norm after = norm_of(weights.norm_after, epsilon, output);
  if (is_16_bit<T> && fabs(after.mean * after.scale) <= 2 * fabs(after.bias))
    after = {0, after.scale, after.bias - after.mean * after.scale};
  if (!is_16_bit<T> && after.mean == 0 && after.scale == 1) return {0, 1 / gain, bias + after.bias};
  return {(after.mean - bias) * gain, after.scale / gain, after.bias};
}

/// A float vector as the tensor cores take it: `high` is its tf32 values, and `low` the rest, which they cut to tf32.
/// In the fp32 mode, x w = high(x) high(w) + low(x) high(w) + high(x) low(w).
struct float_operands {
  uint4 high;
  uint4 low;
};

TILEWELD_DEVICE float_operands split_vector(const float (&x)[4]) {
  const auto high = [&](int i) { return arch::pack_tf32<false>(x[i]); };
  const uint4 highs{high(0), high(1), high(2), high(3)};
  const auto low = [&](int i, std::uint32_t rounded) { return __float_as_uint(x[i] - __uint_as_float(rounded)); };
  return {highs, {low(0, highs.x), low(1, highs.y), low(2, highs.z), low(3, highs.w)}};
}

/// By the whole block: the power of two that brings an output channel's weights, which may come in a wider type, well
/// into the range of __half. It is 1 where they are there already.
TILEWELD_DEVICE float gain_for_half(const any_view<3>& weight, int output) {
  constexpr float ample_low = 0x1p-7F;
  constexpr float ample_high = 65504;
  constexpr float negligible = 0x1p-50F;  // bounds the gain, which also multiplies the bias
  constexpr int middle_exponent = 8;
  const index_t taps = weight.extent(2);
  const auto element = [&](index_t at) { return weight.load<float>(output, at / taps, at % taps); };
  const float amax = fmaxf(tile::amax_by_block<pack_threads>(weight.extent(1) * taps, element), negligible);
  return amax >= ample_low && amax <= ample_high ? 1 : tile::scale_to_exponent(amax, middle_exponent);
}

/// Where a packed layer's taps lie among those of a block's [out, in, taps]. Each time that the layer's outputs or
/// inputs go round the block's once more, they are one tap further on: see launchers/blocks.cuh.
struct tap_order {
  int first = 0;
  int step = 1;
  int input_pitch = 1 << 30;  // whole vectors
};

/// A block packs one column of the product, and a thread one vector of its input channels at a time, in every part.
/// Padding becomes zero.
template <class T>
__global__ void __launch_bounds__(pack_threads, 2)
    pack_layer(dilated_conv_weights weights, tap_order order, double epsilon, packed_filter<sum_t<T>> filter,
               input_norm<sum_t<T>> norm) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    constexpr int length = tile::vector_length<T>;
    const filter_layout& layout = filter.layout;
    const int channel_tile = static_cast<int>(blockIdx.x) / layout.tile_channels;
    const int column = static_cast<int>(blockIdx.x) % layout.tile_channels;
    const int output = channel_tile * layout.tile_channels + channel_of_column(column, length);
    const bool exists = output < layout.outputs;
    const auto given_outputs = static_cast<int>(weights.weight.extent(0));
    const int given_output = output % given_outputs;
    const real gain = std::is_same_v<T, __half> && exists ? gain_for_half(weights.weight, given_output) : 1;

    const int vector = static_cast<int>(threadIdx.x) % vectors_per_row;
    for (index_t row = threadIdx.x / vectors_per_row; row < index_t{layout.chunks()} * layout.taps;
         row += pack_threads / vectors_per_row) {
      const auto chunk = static_cast<int>(row / layout.taps);
      const auto tap = static_cast<int>(row % layout.taps);
      const int input = chunk * layout.chunk_channels() + vector * length;
      const int given_input = input % order.input_pitch;
      const int given_tap = order.first + tap * order.step + output / given_outputs + input / order.input_pitch;
      real values[length] = {};
#pragma unroll
      for (int i = 0; i < length; ++i) {
        if (exists && input < layout.inputs && given_input + i < weights.weight.extent(1))
          values[i] = gain * weights.weight.load<real>(given_output, given_input + i, given_tap);
      }
      unsigned char* to =
          filter.weights + layout.offset(channel_tile, chunk, layout.chunks(), tap) + vector_offset(column, vector);
      if constexpr (std::is_same_v<T, float>) {
        const float_operands operands = split_vector(values);
        *reinterpret_cast<uint4*>(to) = operands.high;
        if (layout.parts == 2) *reinterpret_cast<uint4*>(to + layout.part_bytes()) = operands.low;
      } else {
        tile::store_vector(reinterpret_cast<T*>(to), values);
      }
    }

    if (threadIdx.x == 0) {
      store_norm(filter.finish, output,
                 exists ? finish_of<T>(weights, epsilon, given_output, gain) : channel_norm{0, 1, 0});
    }
    if (blockIdx.x == 0) pack_input_norm<T>(norm, weights.norm, epsilon, layout);
  }
}

template <class T>
__global__ void __launch_bounds__(pack_threads)
    pack_norm(input_norm<sum_t<T>> to, batch_norm_weights given, double epsilon, filter_layout layout) {
  pack_input_norm<T>(to, given, epsilon, layout);
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
