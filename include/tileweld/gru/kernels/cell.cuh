// The arithmetic of one GRU step, which all kernels share: operands, gates, and a warp's product.
//
// The recurrent product runs on __half operands whatever the element type, under a power of two for each sample and one
// for each row of weights. An operand keeps 40 bits below its scale's bound, and with a low part 51.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/gru/kernels/layout.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline constexpr int operand_exponent = 15;
inline constexpr float low_part_scale = 2048;

/// Brings a bound into the last binade of __half, short of the values that round to infinity.
TILEWELD_DEVICE float operand_scale(float bound) {
  constexpr float margin = 1 + 0x1p-8F;
  return tile::scale_to_exponent(margin * bound, operand_exponent);
}

using tile::exact_inverse;

/// One part of two scaled values.
TILEWELD_DEVICE std::uint32_t operand_pair(float even, float odd, int part) {
  const tile::halves both = tile::split_pair(even, odd, low_part_scale);
  return part == 0 ? both.high : both.low;
}

/// Two neighbouring units' rows of a tile of packed weights, from an even place `k` of each fragment on.
class unit_pair {
 public:
  TILEWELD_DEVICE unit_pair(const uint4* fragments, int parts, int even_unit, int k)
      : words_(reinterpret_cast<const uint2*>(fragments + even_unit / 2 * 4 + k % 8 / 2) + k / 8), parts_(parts) {}

  /// Both units at place k + 2 `pair` of fragment `depth`, and then at the next place, at their rows' scales. The
  /// places stay within k's half of the fragment.
  TILEWELD_DEVICE float4 unpack(int depth, int gate, int pair = 0) const {
    float4 sum{};
#pragma unroll
    for (int part = 0; part < 2 && part < parts_; ++part) {
      const uint2 words = words_[2 * (fragment_index(parts_, depth, part, gate) + pair)];
      const float2 even = arch::unpack<__half>(words.x);
      const float2 odd = arch::unpack<__half>(words.y);
      const auto with = [&](float high, float value) {
        return part == 0 ? value : fmaf(value, 1 / low_part_scale, high);
      };
      sum = {with(sum.x, even.x), with(sum.y, odd.x), with(sum.z, even.y), with(sum.w, odd.y)};
    }
    return sum;
  }

 private:
  const uint2* words_;
  int parts_;
};

/// Writes neighbouring units of a state as operands. The parts lie `part_bytes` apart.
template <int Parts, int Units>
TILEWELD_DEVICE void store_operands(unsigned char* to, int part_bytes, const float (&h)[Units], float scale) {
  using word = std::conditional_t<Units == 1, std::uint16_t, std::uint32_t>;
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    tile::vector<word, ceil_div(Units, 2)> words;
#pragma unroll
    for (int u = 0; u < Units; u += 2) {
      words.items[u / 2] = static_cast<word>(operand_pair(h[u] * scale, h[least(u + 1, Units - 1)] * scale, part));
    }
    *reinterpret_cast<decltype(words)*>(to + part * part_bytes) = words;
  }
}

/// What enters one unit's gates. The sigmoids keep their relative accuracy in every precision: what a shut gate lets
/// through may be all that there is, or add up over thousands of steps.
template <int Parts, class Real = float>
struct unit_terms {
  static constexpr tile::accuracy level =
      Parts == 1 && std::is_same_v<Real, float> ? tile::accuracy::fast : tile::accuracy::full;

  Real input[gates];  // the projection
  Real constants[step_constants];
  Real sum[gates];  // with W_hh, at the scales of its row and of the state
  Real unscale;     // of the state
  bool is_reset = false;

  /// Returns the state that the step starts from. Zero replaces it, and so also ends a NaN.
  TILEWELD_DEVICE Real start_from(Real h, bool resets) {
    is_reset = resets;
    return is_reset ? 0 : h;
  }

  /// The reset or the update gate is 1 / (1 + 2^this). The base's factor joins the constants, so no step waits for it.
  TILEWELD_DEVICE Real exponent(int gate) const {
    constexpr auto factor = static_cast<Real>(-1.4426950408889634);
    return recurrent(gate, factor, ::fma(input[gate], factor, constants[gate] * factor));
  }

  TILEWELD_DEVICE Real reset() const { return gate_of(exponent(reset_gate)); }

  TILEWELD_DEVICE Real next_state(Real h, Real reset_value, Real update_exponent) const {
    const Real fresh = tile::tanh<level>(reset_value * recurrent(new_gate, 1, constants[recurrent_bias]) +
                                         (input[new_gate] + constants[new_gate]));
    // Of z and 1 - z, the lesser cannot be had from the other.
    const Real lesser = small_gate_of(::fabs(update_exponent));
    const bool keeps = update_exponent < 0;
    return ::fma(keeps ? lesser : 1 - lesser, fresh, keeps ? h - lesser * h : lesser * h);
  }

  TILEWELD_DEVICE Real next_state(Real h) const { return next_state(h, reset(), exponent(update_gate)); }

  TILEWELD_DEVICE static Real gate_of(Real power) {
    if constexpr (std::is_same_v<Real, double>) {
      return 1 / (1 + ::exp2(power));
    } else {
      return arch::reciprocal_approx(1 + arch::exp2_approx(power));
    }
  }

  /// Of a power that is not negative. The special-function units bound a small layer's step, so the fast form takes
  /// 1 / (1 + e) from a polynomial, to 5e-5.
  TILEWELD_DEVICE static Real small_gate_of(Real power) {
    if constexpr (level == tile::accuracy::fast) {
      const float e = arch::exp2_approx(-power);
      const float high_terms = fmaf(fmaf(-0.1044857F, e, 0.41794289F), e, -0.77057969F);
      return e * fmaf(fmaf(fmaf(high_terms, e, 0.95342452F), e, -0.99627654F), e, 0.99994903F);
    } else {
      return gate_of(power);
    }
  }

  TILEWELD_DEVICE Real recurrent(int gate, Real factor, Real addend) const {
    // Neither the scales' product nor the choice, which becomes a predicate, has to wait for the sum.
    return is_reset ? addend : ::fma(sum[gate], constants[recurrent_unscales + gate] * (unscale * factor), addend);
  }
};

/// The constants of a thread's neighbouring units.
template <int Parts, int Units>
class held_constants {
 public:
  held_constants() = default;

  TILEWELD_DEVICE held_constants(const packed_cells<float>& packed, int unit) {
#pragma unroll
    for (int kind = 0; kind < step_constants; ++kind) tile::load_vector(values_[kind], &packed.constant(kind, unit));
  }

  TILEWELD_DEVICE unit_terms<Parts> terms(const float (&input)[gates][Units], const float (&sums)[gates][Units],
                                          int u) const {
    unit_terms<Parts> made{{input[0][u], input[1][u], input[2][u]}, {}, {sums[0][u], sums[1][u], sums[2][u]}, 1};
#pragma unroll
    for (int kind = 0; kind < step_constants; ++kind) made.constants[kind] = values_[kind][u];
    return made;
  }

 private:
  float values_[step_constants][Units];
};

/// Some 16 x 8 sums: by default a tile's three. The cross terms of split operands are summed apart, at their own scale.
template <int Parts, int Count = gates>
struct tile_sums {
  float main[Count][4] = {};
  float cross[Count][4] = {};

  /// `state` holds each part's two words of the B operand.
  TILEWELD_DEVICE void add(int gate, const uint4 (&weights)[Parts], const uint2 (&state)[Parts]) {
    multiply(main[gate], weights[0], state[0]);
    if constexpr (Parts == 2) {
      multiply(cross[gate], weights[0], state[1]);
      multiply(cross[gate], weights[1], state[0]);
    }
  }

  /// For the lane's units 2g + `unit` and its sample t + 4 `sample`.
  TILEWELD_DEVICE float total(int gate, int sample, int unit) const {
    const int i = 2 * unit + sample;
    return Parts == 1 ? main[gate][i] : fmaf(cross[gate][i], 1 / low_part_scale, main[gate][i]);
  }

 private:
  TILEWELD_DEVICE static void multiply(float (&sum)[4], const uint4& a, const uint2& b) {
    arch::mma<__half>(sum, {a.x, a.y, a.z, a.w}, b.x, b.y);
  }
};

/// A group's state in shared memory, as operands: [tile][part][sample][unit], swizzled for ldmatrix. A tile's samples
/// are contiguous because a cluster moves 64 bytes between its blocks as fast as it moves 32.
template <int Parts, int Width>
struct state_tile {
  static constexpr int parts = Parts;
  static constexpr int sample_bytes = tile_units * half_bytes;
  static constexpr int part_bytes = group_samples * sample_bytes;
  static constexpr int tile_bytes = Parts * part_bytes;
  static constexpr int bytes = Width / tile_units * tile_bytes;

  TILEWELD_DEVICE static int offset(int sample, int unit) {
    return unit / tile_units * tile_bytes +
           static_cast<int>(tile::swizzled<sample_bytes>(sample * sample_bytes + unit % tile_units * half_bytes));
  }

  /// The row that this lane hands to ldmatrix, for the two tiles from `first` on. The columns past `samples` repeat
  /// those.
  TILEWELD_DEVICE static int matrix_row(int first, int samples = group_samples) {
    const int lane = arch::lane_index();
    return offset(sample_of(lane % group_samples) % samples,
                  first * tile_units + lane / group_samples * (tile_units / 2));
  }

  /// The B operands of those two tiles, `k` tiles further on. `rows` is the shared address of this lane's row.
  TILEWELD_DEVICE static void load(uint2 (&even)[Parts], uint2 (&odd)[Parts], std::uint32_t rows, int k) {
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      std::uint32_t words[4];
      arch::load_matrices(words, rows + k * tile_bytes + part * part_bytes);
      even[part] = {words[0], words[1]};
      odd[part] = {words[2], words[3]};
    }
  }
};

/// A warp's share of a matrix: `Count` times 16 rows, `Depth` fragments deep. `Held` depths stay in registers. The
/// others are parked in shared memory, each lane's where only it reads them, and spread evenly so that their loads hide
/// behind products.
template <int Parts, int Depth, int Held, int Count = gates>
class warp_weights {
  static_assert(Depth % 2 == 0 && Held >= 1 && Held <= Depth);

 public:
  static constexpr int parked_fragments = (Depth - Held) * Parts * Count * warp_size;

  /// `fetch(k, part, row)` returns this lane's uint4 of a fragment.
  template <class Fetch>
  TILEWELD_DEVICE void load(uint4* parking, const Fetch& fetch) {
    parked_ = parking + arch::lane_index();
    // The parked ones go first, while there are registers to pass through.
#pragma unroll
    for (int i = 0; i < 2 * Depth * Parts * Count; ++i) {
      const bool parks = i < Depth * Parts * Count;
      const int k = i / (Parts * Count) % Depth;
      const int part = i / Count % Parts;
      const int row = i % Count;
      if (parks && is_parked(k)) parked_[index_of(parked_before(k), part, row)] = fetch(k, part, row);
      if (!parks && !is_parked(k)) held_[k - parked_before(k)][row][part] = fetch(k, part, row);
    }
  }

  TILEWELD_DEVICE void add_product(tile_sums<Parts, Count>& sums, int k, const uint2 (&operand)[Parts]) const {
#pragma unroll
    for (int row = 0; row < Count; ++row) {
      uint4 weights[Parts];
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        weights[part] =
            is_parked(k) ? parked_[index_of(parked_before(k), part, row)] : held_[k - parked_before(k)][row][part];
      }
      sums.add(row, weights, operand);
    }
  }

  /// `rows` is the shared address of this lane's `matrix_row` in a state tile.
  template <class StateTile>
  TILEWELD_DEVICE tile_sums<Parts, Count> multiply(std::uint32_t rows) const {
    tile_sums<Parts, Count> sums;
    uint2 state[2][Parts];
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
      if (k % 2 == 0) StateTile::load(state[0], state[1], rows, k);
      add_product(sums, k, state[k % 2]);
    }
    return sums;
  }

 private:
  TILEWELD_DEVICE static constexpr int index_of(int k, int part, int row) {
    return ((k * Parts + part) * Count + row) * warp_size;
  }
  TILEWELD_DEVICE static constexpr int parked_before(int k) { return k * (Depth - Held) / Depth; }
  TILEWELD_DEVICE static constexpr bool is_parked(int k) { return parked_before(k + 1) > parked_before(k); }

  uint4 held_[Held][Count][Parts];
  uint4* parked_;
};

TILEWELD_DEVICE void wait_until_reached(const unsigned* counter, unsigned goal) {
  while (arch::load_acquire(counter) < goal) {
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
