// The two LayerNorms, without their scales and offsets, which are in the weights. The whole block calls each function.
#pragma once

#include <tileweld/tile/fragment.cuh>
#include <tileweld/triangle/operand.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

/// A row is mean + spread x its normalised form.
struct moments {
  float mean;
  float spread;
};

inline constexpr int lane_channels = 32;
inline constexpr int max_vector_width = lane_channels * warp_size;

/// Normalises the rows that `load(position, channel)` gives, of any layout, into the tile's column
/// `column_of(position)`. It reads each element three times. `found` is optional.
template <class Traits, class Load, class Column>
TILEWELD_DEVICE void normalise_elements(const operand_tile<Traits, contiguous::k>& x, float epsilon, const Load& load,
                                        const Column& column_of, moments* found) {
  constexpr int lanes = 8;
  const int lane = static_cast<int>(threadIdx.x % lanes);
  const float share = 1.0F / static_cast<float>(x.width);
#pragma unroll 1
  for (int position = static_cast<int>(threadIdx.x / lanes); position < Traits::positions;
       position += static_cast<int>(blockDim.x / lanes)) {
    // Measuring from the first element keeps the mean's rounding error small beside the spread.
    const float origin = load(position, 0);
    float mean = 0;
    for (int channel = lane; channel < x.width; channel += lanes) mean += load(position, channel) - origin;
    mean = tile::sum_over_lanes<lanes>(mean) * share;
    const auto centred = [&](int channel) { return channel < x.width ? load(position, channel) - origin - mean : 0; };
    float squares = 0;
    for (int channel = lane; channel < x.width; channel += lanes) {
      const float distance = centred(channel);
      squares += distance * distance;
    }
    const float spread = sqrtf(tile::sum_over_lanes<lanes>(squares) * share + epsilon);
    const float factor = operand_scale / spread;
#pragma unroll 1
    for (int channel = 2 * lane; channel < x.depth(); channel += 2 * lanes) {
      x.write(column_of(position), channel, {centred(channel) * factor, centred(channel + 1) * factor});
    }
    if (found != nullptr && lane == 0) found[position] = {origin + mean, spread};
  }
}

/// One row in the registers of `lanes` neighbouring lanes, a power of two: each holds every `lanes`-th vector.
template <class T>
class held_row {
 public:
  static constexpr int length = tile::vector_length<T>;
  static constexpr int vectors = lane_channels / length;

  TILEWELD_DEVICE void fetch(const T* row, int width, int lanes) {
#pragma unroll
    for (int v = 0; v < vectors; ++v) {
      if (channel_of(v, lanes) < width) arch::load_once(words_[v], row + channel_of(v, lanes));
    }
  }

  template <class Traits>
  TILEWELD_DEVICE moments normalise(const operand_tile<Traits, contiguous::k>& x, int column, float epsilon,
                                    int lanes) const {
    const float share = 1.0F / static_cast<float>(x.width);
    // As in `normalise_elements`. Sums of 16-bit values are exact enough as they are.
    const float origin = is_16_bit<T> ? 0 : __shfl_sync(all_lanes, __uint_as_float(words_[0][0]), 0, lanes);
    float values[vectors][length];
    float sums[2] = {};
#pragma unroll
    for (int v = 0; v < vectors; ++v) {
      widen(values[v], v, channel_of(v, lanes) < x.width ? origin : 0);
#pragma unroll
      for (int i = 0; i < length; ++i) sums[i % 2] += values[v][i];
    }
    const float mean = total(sums[0] + sums[1], lanes) * share;

    float squares[2] = {};
#pragma unroll
    for (int v = 0; v < vectors; ++v) {
      const float shift = channel_of(v, lanes) < x.width ? mean : 0;
#pragma unroll
      for (int i = 0; i < length; ++i) {
        values[v][i] -= shift;
        squares[i % 2] = fmaf(values[v][i], values[v][i], squares[i % 2]);
      }
    }
    const float variance = total(squares[0] + squares[1], lanes) * share + epsilon;
    const float inverse = rsqrtf(variance);

#pragma unroll
    for (int v = 0; v < vectors; ++v) {
#pragma unroll
      for (int i = 0; i < length; ++i) values[v][i] *= inverse * operand_scale;
      if (channel_of(v, lanes) < x.depth()) x.write(column, channel_of(v, lanes), values[v]);
    }
    return {origin + mean, variance * inverse};
  }

 private:
  TILEWELD_DEVICE static int channel_of(int vector, int lanes) {
    return (vector * lanes + (static_cast<int>(threadIdx.x) & (lanes - 1))) * length;
  }

  TILEWELD_DEVICE static float total(float x, int lanes) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) x += __shfl_xor_sync(all_lanes, x, distance);
    return x;
  }

  TILEWELD_DEVICE void widen(float (&to)[length], int vector, float origin) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (is_16_bit<T>) {
        const float2 pair = arch::unpack<T>(words_[vector][i]);
        to[2 * i] = pair.x;
        to[2 * i + 1] = pair.y;
      } else {
        to[i] = __uint_as_float(words_[vector][i]) - origin;
      }
    }
  }

  std::uint32_t words_[vectors][4] = {};
};

/// `normalise_elements` in one reading, for rows of whole, aligned vectors up to `max_vector_width`.
template <class Traits, class Column>
TILEWELD_DEVICE void normalise_vectors(const operand_tile<Traits, contiguous::k>& x, float epsilon,
                                       const typename Traits::element* const* rows, const Column& column_of,
                                       moments* found) {
  constexpr int in_flight = 2;
  const int lane_bits = warp_size - __clz(x.depth() / lane_channels - 1);
  const int lanes = 1 << lane_bits;
  const int round = static_cast<int>(blockDim.x) >> lane_bits;
#pragma unroll 1
  for (int first = static_cast<int>(threadIdx.x) >> lane_bits; first < Traits::positions; first += in_flight * round) {
    held_row<typename Traits::element> held[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * round < Traits::positions) held[i].fetch(rows[first + i * round], x.width, lanes);
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int position = first + i * round;
      if (position >= Traits::positions) break;
      const moments row = held[i].normalise(x, column_of(position), epsilon, lanes);
      if (found != nullptr && (threadIdx.x & (lanes - 1)) == 0) found[position] = row;
    }
  }
}

/// Calls `found(position, variance)` for 8 positions of split t. One pass loses less to cancellation than t lost to
/// rounding, provided that its sums have twice t's bits.
template <class Traits, class Found>
TILEWELD_DEVICE void measure_split(const operand_tile<Traits, contiguous::mn>& t, int first, const Found& found) {
  const int lane = arch::lane_index();
  double sum = 0;
  double squares = 0;
#pragma unroll 2
  for (int channel = lane; channel < t.depth(); channel += warp_size) {
    std::uint32_t words[2][4];  // eight channels of position first + lane / 4
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      arch::load_matrices<true>(words[part], arch::shared_address(t.at(first, channel, part)));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 high = arch::unpack<__half>(words[0][i]);
      const float2 low = arch::unpack<__half>(words[1][i]);
      const double x = high.x + low.x;
      const double y = high.y + low.y;
      sum += x + y;
      squares += x * x + y * y;
    }
  }
  const double share = 1.0 / t.width;
  const double mean = tile::sum_over_lanes<4>(sum) * share;
  squares = tile::sum_over_lanes<4>(squares) * share;
  if (lane % 4 == 0) found(first + lane / 4, static_cast<float>(squares - mean * mean));
}

/// The same for 16 positions of 16-bit t, on the tensor cores: the sums of squares are the diagonal of t^T t.
template <class Traits, class Found>
TILEWELD_DEVICE void measure(const operand_tile<Traits, contiguous::mn>& t, int first, const Found& found) {
  using operand = typename Traits::operand;
  const std::uint32_t ones = arch::pack<operand>(1, 1);
  float sums[4] = {};
  float squares[2][4] = {};
#pragma unroll 1
  for (int slab = 0; slab < t.depth(); slab += slab_depth) {
#pragma unroll
    for (int k = 0; k < slab_depth; k += fragment_depth) {
      std::uint32_t b[4];
      t.load_fragments(b, first, slab + k, 0);
      const std::uint32_t a[4] = {b[0], b[2], b[1], b[3]};
      arch::mma<operand>(sums, a, ones, ones);
      arch::mma<operand>(squares[0], a, b[0], b[1]);
      arch::mma<operand>(squares[1], a, b[2], b[3]);
    }
  }
  const int row = arch::lane_index() / 4;
  if (arch::lane_index() % 4 != row / 2) return;
  const float share = arch::reciprocal_approx(static_cast<float>(t.width));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float mean = sums[2 * half] * share;
    const float diagonal = row % 2 == 0 ? squares[half][2 * half] : squares[half][2 * half + 1];
    found(first + 8 * half + row, diagonal * share - mean * mean);
  }
}

/// The second norm leaves t as it is stored, in multiples of `unit`: its projection's rows are centred, so the mean
/// drops out, and what remains is one factor for each position.
template <class Traits>
TILEWELD_DEVICE void find_norm_factors(const operand_tile<Traits, contiguous::mn>& t, float unit, float epsilon,
                                       float* factors) {
  constexpr int warp_positions = Traits::split ? 8 : 16;
  const auto found = [&](int position, float variance) {
    factors[position] = operand_scale * unit * rsqrtf(fmaxf(variance, 0) * unit * unit + epsilon);
  };
  const int step = static_cast<int>(blockDim.x / warp_size) * warp_positions;
#pragma unroll 1
  for (int first = arch::warp_index() * warp_positions; first < Traits::positions; first += step) {
    if constexpr (Traits::split) {
      measure_split(t, first, found);
    } else {
      measure(t, first, found);
    }
  }
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
