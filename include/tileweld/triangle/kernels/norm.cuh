// The LayerNorm of rows whose channels are contiguous, without its scale and offset, which are in the weights.
#pragma once

#include <tileweld/tile/fragment.cuh>
#include <tileweld/triangle/kernels/geometry.cuh>
#include <tileweld/triangle/kernels/operand.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// What becomes of a row of z or t on its way into a tile.
enum class row_form {
  normalised,  // its norm, times `operand_scale`
  magnified,   // its norm, scaled to fill fp16: a row that epsilon outweighs keeps all its bits
  raw,         // the row itself, scaled by a power of two to fill fp16
};

/// The form of x. Only the output gate can ask for `raw`.
template <class Traits>
TILEWELD_DEVICE row_form form_of_x(bool raw) {
  return raw ? row_form::raw : Traits::split ? row_form::magnified : row_form::normalised;
}

/// A row is stored times `factor`. Sums over it, times `unit`, are in the terms of a normalised row.
struct row_scale {
  float factor;
  float unit;

  /// For a row that is not `normalised`: `amax` is its largest magnitude, and `norm_factor` what the model multiplies
  /// it by.
  TILEWELD_DEVICE static row_scale filling(float amax, float norm_factor) {
    constexpr float head_start = 0x1p26F;  // extends the reach of `scale_to_exponent` to the smallest floats
    const float factor = tile::scale_to_exponent(amax * head_start, top_exponent) * head_start;
    return {factor, norm_factor * operand_scale * arch::reciprocal_approx(factor)};
  }
};

/// Brings the rows that `load(position, channel)` gives, of any layout, into the tile's column `column_of(position)`,
/// and their units into `units`. It reads each element three times.
template <class Traits, class Load, class Column>
TILEWELD_DEVICE void normalise_elements(const operand_tile<Traits, contiguous::k>& x, row_form form, float epsilon,
                                        const Load& load, const Column& column_of, float* units) {
  constexpr int lanes = 8;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % lanes;
  const float share = arch::reciprocal_approx(static_cast<float>(x.width));
  const bool raw = form == row_form::raw;
#pragma unroll 1
  for (int position = thread / lanes; position < Traits::positions; position += static_cast<int>(blockDim.x / lanes)) {
    // Measuring from the first element keeps the mean's rounding error small beside the spread.
    const float origin = raw ? 0 : load(position, 0);
    float mean = 0;
    for (int channel = lane; !raw && channel < x.width; channel += lanes) mean += load(position, channel) - origin;
    mean = tile::sum_over_lanes<lanes>(mean) * share;
    const auto centred = [&](int channel) { return channel < x.width ? load(position, channel) - origin - mean : 0; };
    float squares = 0;
    float amax = 0;
    for (int channel = lane; channel < x.width; channel += lanes) {
      const float distance = centred(channel);
      squares += distance * distance;
      amax = fmaxf(amax, fabsf(distance));
    }
    const float inverse = rsqrtf(tile::sum_over_lanes<lanes>(squares) * share + epsilon);
    const row_scale scale = form == row_form::normalised
                                ? row_scale{inverse * operand_scale, 1}
                                : row_scale::filling(tile::max_over_lanes<lanes>(amax), raw ? 1 : inverse);
#pragma unroll 1
    for (int channel = 2 * lane; channel < x.depth(); channel += 2 * lanes) {
      x.write(column_of(position), channel, {centred(channel) * scale.factor, centred(channel + 1) * scale.factor});
    }
    if (lane == 0) units[position] = scale.unit;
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

  /// Writes the row to a column of the tile, and returns its unit.
  template <class Traits>
  TILEWELD_DEVICE float normalise(const packed_weights<float>& packed, row_form form,
                                  const operand_tile<Traits, contiguous::k>& x, int column) const {
    float values[vectors][length];
#pragma unroll
    for (int v = 0; v < vectors; ++v) widen(values[v], words_[v]);

    const row_moments row = form == row_form::raw ? row_moments{0, 1} : measure(values, packed);
    const row_scale scale = form == row_form::normalised
                                ? row_scale{row.inverse_spread * operand_scale, 1}
                                : row_scale::filling(amax(values) + fabsf(row.mean), row.inverse_spread);
    const float shift = -row.mean * scale.factor;

#pragma unroll
    for (int v = 0; v < vectors; ++v) {
#pragma unroll
      for (int i = 0; i < length; ++i) values[v][i] = fmaf(values[v][i], scale.factor, shift);
      if (end_of(v) <= padded_depth(least_width) || channel_of(v) < x.depth())
        x.write(column, channel_of(v), values[v]);
    }
    return scale.unit;
  }

 private:
  using words = tile::vector<std::uint32_t, tile::vector_bytes / 4>;
  static constexpr int least_width = narrower_span(Span) + 1;

  struct row_moments {
    float mean;
    float inverse_spread;
  };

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

  TILEWELD_DEVICE static float amax(const float (&values)[vectors][length]) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < vectors * length; ++i) largest = fmaxf(largest, fabsf(values[i / length][i % length]));
    return tile::max_over_lanes<lanes>(largest);
  }

  /// One pass serves a row whose mean is not far above its spread. Any other is moved by its mean and measured again,
  /// and a third time where floats leave a rounding error that still outweighs the spread.
  TILEWELD_DEVICE row_moments measure(float (&values)[vectors][length], const packed_weights<float>& packed) const {
    constexpr int passes = 3;
    constexpr float least_variance = 0.5F;  // of the mean square
    const int width = packed.width.channels;
    int pass = 0;
    float mean = 0;
    float variance = 0;
    int again[1];
#pragma unroll 1
    do {
      const float all = total(values, [](float sum, float value) { return sum + value; });
      const float square =
          total(values, [](float sum, float value) { return fmaf(value, value, sum); }) * packed.channel_share;
      mean = all * packed.channel_share;
      variance = fmaf(-mean, mean, square);
      const bool cancels = variance < least_variance * square;
      again[0] = ++pass < passes && __any_sync(all_lanes, cancels);
      if (again[0]) {
        // An exact division, so that a constant row becomes zeros.
        mean = fmaf(fmaf(-mean, static_cast<float>(width), all), packed.channel_share, mean);
#pragma unroll
        for (int v = 0; v < vectors; ++v) {
          const float shift = cancels && exists(v, width) ? mean : 0;
#pragma unroll
          for (int i = 0; i < length; ++i) values[v][i] -= shift;
        }
      }
      arch::pin(again);  // or the compiler would copy the first pass, and move its values for the others
    } while (again[0] != 0);
    return {mean, rsqrtf(fabsf(variance) + packed.epsilon)};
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

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
