// The two LayerNorms, without their scales and offsets, which are in the weights.
#pragma once

#include <tileweld/tile/fragment.cuh>
#include <tileweld/triangle/operand.cuh>
#include <tileweld/triangle/tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

/// A row is mean + spread x its normalised form.
struct moments {
  float mean;
  float spread;
};

/// Normalises the rows that `load(position, channel)` gives, of any layout, into the tile's column
/// `column_of(position)`. It reads each element three times. `found` is optional.
template <class Traits, class Load, class Column>
TILEWELD_DEVICE void normalise_elements(const operand_tile<Traits, contiguous::k>& x, float epsilon, const Load& load,
                                        const Column& column_of, moments* found) {
  constexpr int lanes = 8;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % lanes;
  const float share = arch::reciprocal_approx(static_cast<float>(x.width));
#pragma unroll 1
  for (int position = thread / lanes; position < Traits::positions; position += static_cast<int>(blockDim.x / lanes)) {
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

/// One row of whole, aligned vectors, in the registers of neighbouring lanes: each holds every `lanes`-th vector.
/// `Span` is the narrowest span that covers it.
template <class T, int Span>
class held_row {
 public:
  static constexpr int length = tile::vector_length<T>;
  static constexpr int lanes = row_lanes(Span);
  static constexpr int vectors = Span / (lanes * length);

  TILEWELD_DEVICE explicit held_row(int thread) : lane_(thread % lanes) {}

  /// `locate(channel)` gives the address of the vector that starts there.
  template <class Locate>
  TILEWELD_DEVICE void read(int width, const Locate& locate) {
#pragma unroll
    for (int v = 0; v < vectors; ++v) {
      if (exists(v, width)) words_[v] = *reinterpret_cast<const words*>(locate(channel_of(v)));
    }
  }

  template <class Traits>
  TILEWELD_DEVICE moments normalise(const packed_weights<float>& packed, const operand_tile<Traits, contiguous::k>& x,
                                    int column) const {
    float values[vectors][length];
#pragma unroll
    for (int v = 0; v < vectors; ++v) widen(values[v], words_[v]);

    float mean = 0;
    // Float accuracy takes a second pass, which removes the rounding error of the first mean.
#pragma unroll
    for (int pass = 0; pass < Traits::parts; ++pass) {
      const float offset = total(values, [](float sum, float value) { return sum + value; }) * packed.channel_share;
      mean = pass == 0 ? offset : mean + offset;
#pragma unroll
      for (int v = 0; v < vectors; ++v) {
        const float shift = exists(v, x.width) ? offset : 0;
#pragma unroll
        for (int i = 0; i < length; ++i) values[v][i] -= shift;
      }
    }
    const float squares = total(values, [](float sum, float value) { return fmaf(value, value, sum); });
    const float variance = squares * packed.channel_share + packed.epsilon;
    const float inverse = rsqrtf(variance);

#pragma unroll
    for (int v = 0; v < vectors; ++v) {
#pragma unroll
      for (int i = 0; i < length; ++i) values[v][i] *= inverse * operand_scale;
      if (end_of(v) <= padded_depth(least_width) || channel_of(v) < x.depth())
        x.write(column, channel_of(v), values[v]);
    }
    return {mean, variance * inverse};
  }

 private:
  using words = tile::vector<std::uint32_t, tile::vector_bytes / 4>;
  static constexpr int least_width = narrower_span(Span) + 1;

  TILEWELD_DEVICE int channel_of(int v) const { return (v * lanes + lane_) * length; }
  TILEWELD_DEVICE static constexpr int end_of(int v) { return (v + 1) * lanes * length; }
  TILEWELD_DEVICE bool exists(int v, int width) const { return end_of(v) < least_width || channel_of(v) < width; }

  TILEWELD_DEVICE static void widen(float (&to)[length], const words& from) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (is_16_bit<T>) {
        const float2 pair = arch::unpack<T>(from.items[i]);
        to[2 * i] = pair.x;
        to[2 * i + 1] = pair.y;
      } else {
        to[i] = __uint_as_float(from.items[i]);
      }
    }
  }

  template <class Add>
  TILEWELD_DEVICE static float total(const float (&values)[vectors][length], const Add& add) {
    float sums[4] = {-0.0F, -0.0F, -0.0F, -0.0F};  // adding to -0 costs no instruction
#pragma unroll
    for (int i = 0; i < vectors * length; ++i) sums[i % 4] = add(sums[i % 4], values[i / length][i % length]);
    return tile::sum_over_lanes<lanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  int lane_;
  words words_[vectors] = {};
};

/// Calls `body` with the narrowest span that covers `width`, up to `Span`, as a `std::integral_constant`.
template <int Span = max_vector_width, class Body>
TILEWELD_DEVICE void with_row_span(int width, const Body& body) {
  constexpr int narrower = narrower_span(Span);
  if constexpr (narrower > 0) {
    if (width <= narrower) return with_row_span<narrower>(width, body);
  }
  body(std::integral_constant<int, Span>());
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
  const int lane = arch::lane_index();
  const int row = lane / 4;
  if (lane % 4 != row / 2) return;
  const float share = arch::reciprocal_approx(static_cast<float>(t.width));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float mean = sums[2 * half] * share;
    const float diagonal = row % 2 == 0 ? squares[half][2 * half] : squares[half][2 * half + 1];
    found(first + 8 * half + row, diagonal * share - mean * mean);
  }
}

/// The second norm leaves t as it is stored, in multiples of `unit`: its projection's rows are centred, so the mean
/// drops out, and what remains is one factor for each position. `warps` warps share the work.
template <class Traits>
TILEWELD_DEVICE void find_norm_factors(const operand_tile<Traits, contiguous::mn>& t, float unit, float epsilon,
                                       float* factors, int warp, int warps) {
  constexpr int warp_positions = Traits::split ? 8 : 16;
  const auto found = [&](int position, float variance) {
    factors[position] = operand_scale * unit * rsqrtf(fmaxf(variance, 0) * unit * unit + epsilon);
  };
#pragma unroll 1
  for (int first = warp * warp_positions; first < Traits::positions; first += warps * warp_positions) {
    if constexpr (Traits::split) {
      measure_split(t, first, found);
    } else {
      measure(t, first, found);
    }
  }
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
