// The products and gates of the first and last stages, on tiles that are already in shared memory.
//
// Channels lie along the products' rows and positions along their columns. Each warpgroup takes whole bands of rows,
// for all positions, so warpgroups never wait for each other, and one's gates overlap another's products.
#pragma once

#include <tileweld/triangle/norm.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

/// The positions that a thread of the first stage holds side by side.
inline constexpr int run_length = 8;

/// Where the first stage wants a position in its tile. A thread's columns are pairs 8 apart; exchanging two bit fields
/// makes four such pairs a run of 8 positions, which is one 16-byte store.
struct run_order {
  TILEWELD_HOST_DEVICE constexpr int operator()(int position) const {
    return (position & ~0b11110) | (position & 0b00110) << 2 | (position & 0b11000) >> 2;
  }
};

struct natural_order {
  TILEWELD_HOST_DEVICE constexpr int operator()(int position) const { return position; }
};

/// value x sigmoid(logit), with the sigmoid's constant factors moved into one channel's terms.
template <tile::accuracy Level>
class gated_value {
 public:
  gated_value() = default;
  TILEWELD_DEVICE explicit gated_value(const channel_terms<float>& terms)
      : terms_{terms.value_scale * value_factor, terms.value_bias * value_factor, terms.gate_scale * logit_factor,
               terms.gate_bias * logit_factor} {}

  /// The gate, in the form that `operator()` takes.
  TILEWELD_DEVICE float gate(float gate_sum) const {
    const float logit = fmaf(gate_sum, terms_.gate_scale, terms_.gate_bias);
    return fast ? arch::tanh_approx(logit) : arch::reciprocal_approx(1 + arch::exp2_approx(logit));
  }

  TILEWELD_DEVICE float operator()(float value_sum, float opening) const {
    const float value = fmaf(value_sum, terms_.value_scale, terms_.value_bias);
    return fast ? fmaf(value, opening, value) : value * opening;
  }

 private:
  static constexpr bool fast = Level == tile::accuracy::fast;
  static constexpr float value_factor = fast ? 0.5F : 1;
  static constexpr float logit_factor = fast ? 0.5F : -tile::log2_e;

  channel_terms<float> terms_{};
};

/// Computes a (side 0), b (side 1) or both, in the planes' units, from x in `run_order`.
/// `open(side, hidden channel)` returns the function that is then given each `(first position, float[run_length])`.
template <class Traits, class Open>
TILEWELD_DEVICE void project(const packed_weights<float>& packed, weight_stream<Traits>& weights,
                             const operand_tile<Traits, contiguous::k>& x, const float* masks, const Open& open) {
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  const int channels = side_channels(packed.width);
#pragma unroll 1
  for (int band = weights.first_band; band < weights.last_band; ++band) {
    const int slot = band * band_hidden + thread / 4;
    const channel_terms<float> terms = packed.first_terms[slot];
    float sum[Traits::sums];
    multiply(sum, weights, x);

    const int side = slot >= channels ? 1 : 0;
    const int channel = slot - side * channels;
    if (channel >= packed.width.hidden) continue;
    const gated_value<Traits::level> gated(terms);
    const auto store = open(side, channel);
#pragma unroll
    for (int run = 0; run < Traits::positions / (4 * run_length); ++run) {
      const int first = (4 * run + thread % 4) * run_length;
      float values[run_length];
      tile::load_vector(values, masks + first);
#pragma unroll
      for (int i = 0; i < run_length; ++i) {
        const int at = 2 * run_length * run + i / 2 * 4 + i % 2;
        values[i] *= gated(sum[at], gated.gate(sum[at + 2]));
      }
      store(first, values);
    }
  }
}

/// A thread's output gates, kept while the projection runs. Where registers are short they are pairs of __half.
template <class Traits, bool Narrow>
class held_gates {
 public:
  TILEWELD_DEVICE void set(int pair, float first, float second) {
    if constexpr (Narrow) {
      pairs_[pair] = arch::pack<__half>(first, second);
    } else {
      pairs_[pair] = {first, second};
    }
  }

  TILEWELD_DEVICE float2 get(int pair) const {
    if constexpr (Narrow) {
      return arch::unpack<__half>(pairs_[pair]);
    } else {
      return pairs_[pair];
    }
  }

 private:
  std::conditional_t<Narrow, std::uint32_t, float2> pairs_[Traits::sums / 2];
};

/// The position of a thread's i-th sum in the last stage. Its channel is the thread's first, plus i / 2 % 2.
TILEWELD_DEVICE int sum_position(int i) { return tile::sum_column(arch::lane_index(), i); }

/// A thread's two neighbouring channels in one band of the last stage.
template <class Traits>
class output_channels {
 public:
  TILEWELD_DEVICE output_channels(const packed_weights<float>& packed, int band)
      : first(band * band_rows + static_cast<int>(threadIdx.x % warpgroup_size) / 4 * 2),
        packed_(packed),
        gated_{gated(packed.last_terms[first]), gated(packed.last_terms[first + 1])} {}

  /// From the sums over x, whose rows had the moments `found`.
  template <bool Narrow>
  TILEWELD_DEVICE held_gates<Traits, Narrow> open_gates(float (&sum)[Traits::sums], const moments* found) const {
    if (packed_.gate_reads_raw) {
      // w z = spread (w x) + mean (the sum of w), here in the sums' units
      const float row_sums[2] = {packed_.gate_sums[first], packed_.gate_sums[first + 1]};
#pragma unroll
      for (int i = 0; i < Traits::sums; ++i) {
        const moments row = found[sum_position(i)];
        sum[i] = fmaf(sum[i], row.spread, row.mean * row_sums[i / 2 % 2]);
      }
    }
    held_gates<Traits, Narrow> gates;
#pragma unroll
    for (int pair = 0; pair < Traits::sums / 2; ++pair) {
      gates.set(pair, gated_[pair % 2].gate(sum[2 * pair]), gated_[pair % 2].gate(sum[2 * pair + 1]));
    }
    return gates;
  }

  /// Turns the sums over t, whose norm has these `factors`, into updates.
  template <bool Narrow>
  TILEWELD_DEVICE void apply(float (&sum)[Traits::sums], const held_gates<Traits, Narrow>& gates,
                             const float* factors) const {
#pragma unroll
    for (int pair = 0; pair < Traits::sums / 2; ++pair) {
      const float2 gate = gates.get(pair);
      const float2 factor = *reinterpret_cast<const float2*>(factors + sum_position(2 * pair));
      sum[2 * pair] = gated_[pair % 2](sum[2 * pair] * factor.x, gate.x);
      sum[2 * pair + 1] = gated_[pair % 2](sum[2 * pair + 1] * factor.y, gate.y);
    }
  }

  int first;

 private:
  using gated = gated_value<Traits::level>;

  const packed_weights<float>& packed_;
  gated gated_[2];
};

/// Computes the update from x, its `found` moments, t and t's norm `factors`.
/// `store(first channel, float[Traits::sums])` is given two neighbouring channels, of which the first exists.
template <class Traits, contiguous Major, class Store>
TILEWELD_DEVICE void finish(const packed_weights<float>& packed, weight_stream<Traits>& weights,
                            const operand_tile<Traits, contiguous::k>& x, const moments* found,
                            const operand_tile<Traits, Major>& t, const float* factors, const Store& store) {
#pragma unroll 1
  for (int band = weights.first_band; band < weights.last_band; ++band) {
    const output_channels<Traits> mine(packed, band);
    float sum[Traits::sums];
    multiply(sum, weights, x);
    const auto gates = mine.template open_gates<false>(sum, found);
    multiply(sum, weights, t);
    mine.apply(sum, gates, factors);
    if (mine.first < packed.width.channels) store(mine.first, sum);
  }
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
