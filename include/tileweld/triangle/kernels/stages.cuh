// The products and gates of the first and last stages, on tiles that are already in shared memory.
//
// Channels lie along the products' rows and positions along their columns. Each warpgroup takes whole bands of rows,
// for all positions, so warpgroups never wait for each other, and one's gates overlap another's products.
#pragma once

#include <tileweld/tile/activation.cuh>
#include <tileweld/triangle/kernels/norm_contracted.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// The positions that a thread of the first stage holds side by side: one 16-byte store.
template <class Traits>
inline constexpr int run_length = tile::vector_length<typename Traits::plane>;

/// Where the first stage wants a position in its tile. A thread's columns are pairs 8 apart, and each of the four
/// threads that share a row is to hold a run in them.
template <class Traits>
struct run_order {
  TILEWELD_HOST_DEVICE constexpr int operator()(int position) const {
    constexpr unsigned run = run_length<Traits>;
    const auto p = static_cast<unsigned>(position);
    return static_cast<int>(p / (4 * run) * (4 * run) + p % run / 2 * 8 + p / run % 4 * 2 + p % 2);
  }
};

struct natural_order {
  TILEWELD_HOST_DEVICE constexpr int operator()(int position) const { return position; }
};

/// value x sigmoid(logit), from one channel's sums. It keeps its relative accuracy near 0, because the second norm
/// magnifies whatever passes a shut gate.
class gated_value {
 public:
  TILEWELD_DEVICE explicit gated_value(const channel_terms<float>& terms)
      : terms_{terms.value_scale, terms.value_bias, terms.gate_scale * -tile::log2_e, terms.gate_bias * -tile::log2_e} {
  }

  TILEWELD_DEVICE float operator()(float value_sum, float gate_sum) const {
    const float odds = arch::exp2_approx(fmaf(gate_sum, terms_.gate_scale, terms_.gate_bias));
    return fmaf(value_sum, terms_.value_scale, terms_.value_bias) * arch::reciprocal_approx(1 + odds);
  }

 private:
  channel_terms<float> terms_;
};

/// What the first stage knows of each position.
template <int Positions>
struct alignas(tile::vector_bytes) input_table {
  float masks[Positions];
  float x_units[Positions];
};

/// Computes a (side 0), b (side 1) or both, in the planes' units, from x in `run_order`. `open(side, hidden channel)`
/// returns the function that is then given each `(first position, float[run_length])`. Whole warps call both, also for
/// the zeros that fill the last band.
template <class Traits, class Open>
TILEWELD_DEVICE void project(const packed_weights<float>& packed, weight_stream<Traits>& weights,
                             const operand_tile<Traits, contiguous::k>& x, const input_table<Traits::positions>& table,
                             const Open& open) {
  constexpr int length = run_length<Traits>;
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  const int channels = side_channels(packed.width);
#pragma unroll 1
  for (int band = weights.first_band; band < weights.last_band; ++band) {
    const int slot = band * band_hidden + thread / 4;
    const channel_terms<float> terms = packed.first_terms[slot];
    float sum[Traits::sums];
    multiply<sums_of::logits>(sum, weights, x);

    const int side = slot >= channels ? 1 : 0;
    const gated_value gated(terms);
    const auto store = open(side, slot - side * channels);
#pragma unroll
    for (int run = 0; run < Traits::positions / (4 * length); ++run) {
      const int first = (4 * run + thread % 4) * length;
      float values[length];
      tile::load_vector(values, table.masks + first);
#pragma unroll
      for (int i = 0; i < length; ++i) {
        const int at = 2 * length * run + i / 2 * 4 + i % 2;
        const float unit = Traits::split ? table.x_units[first + i] : 1;
        values[i] *= gated(sum[at] * unit, sum[at + 2] * unit);
      }
      store(first, values);
    }
  }
}

/// The position of a thread's i-th sum in the last stage. Its channel is the thread's first, plus i / 2 % 2.
TILEWELD_DEVICE int sum_position(int i) { return tile::sum_column(arch::lane_index(), i); }

/// Multiplies a thread's sums by the units of their positions.
template <int Count>
TILEWELD_DEVICE void apply_units(float (&sum)[Count], const float* units) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const float2 unit = *reinterpret_cast<const float2*>(units + sum_position(i));
    sum[i] *= unit.x;
    sum[i + 1] *= unit.y;
  }
}

/// A thread's two neighbouring channels in one band of the last stage.
template <class Traits>
class output_channels {
 public:
  TILEWELD_DEVICE output_channels(const packed_weights<float>& packed, int band)
      : first(band * band_rows + static_cast<int>(threadIdx.x % warpgroup_size) / 4 * 2),
        packed_(packed),
        gated_{gated_value(packed.last_terms[first]), gated_value(packed.last_terms[first + 1])} {}

  /// From `values`, the sums over t with their units, and `gates`, the sums over x. `updates` may be either.
  template <int Count>
  TILEWELD_DEVICE void gate(float (&updates)[Count], const float (&values)[Count], float (&gates)[Count],
                            const float* x_units) const {
    if (form_of_x<Traits>(packed_.gate_reads_raw) != row_form::normalised) apply_units(gates, x_units);
#pragma unroll
    for (int i = 0; i < Count; ++i) updates[i] = gated_[i / 2 % 2](values[i], gates[i]);
  }

  int first;

 private:
  const packed_weights<float>& packed_;
  gated_value gated_[2];
};

/// Computes the update from x, t and the units of their positions.
/// `store(first channel, float[Traits::sums])` is given two neighbouring channels, of which the first exists.
template <class Traits, contiguous Major, class Store>
TILEWELD_DEVICE void finish(const packed_weights<float>& packed, weight_stream<Traits>& weights,
                            const operand_tile<Traits, contiguous::k>& x, const float* x_units,
                            const operand_tile<Traits, Major>& t, const float* t_units, const Store& store) {
#pragma unroll 1
  for (int band = weights.first_band; band < weights.last_band; ++band) {
    float gates[Traits::sums];
    float sum[Traits::sums];
    multiply<sums_of::logits>(gates, weights, x);
    multiply<sums_of::values>(sum, weights, t);
    const output_channels<Traits> mine(packed, band);
    apply_units(sum, t_units);
    mine.gate(sum, sum, gates, x_units);
    if (mine.first < packed.width.channels) store(mine.first, sum);
  }
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
