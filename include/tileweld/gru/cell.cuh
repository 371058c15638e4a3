// The arithmetic of one GRU step, which all kernels share: operands, gates, and a warp's product.
//
// The recurrent product runs on __half operands whatever the element type. A state never exceeds the larger of 1 and
// its initial peak, so one power of two for each sample, and one for each matrix, keeps every operand in range.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/gru/layout.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline constexpr int operand_exponent = 14;
inline constexpr float low_part_scale = 2048;

TILEWELD_DEVICE float weight_scale(float peak) { return tile::scale_to_exponent(peak, operand_exponent); }
TILEWELD_DEVICE float state_scale(float peak) { return tile::scale_to_exponent(fmaxf(peak, 1), operand_exponent); }

/// One part of two scaled values.
TILEWELD_DEVICE std::uint32_t operand_pair(float even, float odd, int part) {
  const tile::halves both = tile::split_pair(even, odd, low_part_scale);
  return part == 0 ? both.high : both.low;
}

/// Writes one or two neighbouring units of a state as operands. The parts lie `part_bytes` apart.
template <int Parts, int Units>
TILEWELD_DEVICE void store_operands(unsigned char* to, int part_bytes, const float (&h)[Units], float scale) {
  using word = std::conditional_t<Units == 1, std::uint16_t, std::uint32_t>;
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    *reinterpret_cast<word*>(to + part * part_bytes) =
        static_cast<word>(operand_pair(h[0] * scale, h[Units - 1] * scale, part));
  }
}

template <int Parts>
inline constexpr tile::accuracy gate_accuracy = Parts == 1 ? tile::accuracy::fast : tile::accuracy::full;

/// What enters one unit's gates: the input's projection, the biases, and the recurrent sums with their scale.
template <int Parts, class Real = float>
struct unit_terms {
  Real input[gates];
  Real bias[bias_kinds];
  Real sum[gates];
  Real unscale;

  TILEWELD_DEVICE Real open(int gate) const {
    return tile::sigmoid<gate_accuracy<Parts>>(sum[gate] * unscale + (input[gate] + bias[gate]));
  }

  TILEWELD_DEVICE Real next_state(Real h, Real reset, Real update) const {
    const Real recurrent = sum[new_gate] * unscale + bias[recurrent_bias];
    const Real fresh = tile::tanh<gate_accuracy<Parts>>(reset * recurrent + (input[new_gate] + bias[new_gate]));
    return update * (h - fresh) + fresh;
  }

  TILEWELD_DEVICE Real next_state(Real h) const { return next_state(h, open(reset_gate), open(update_gate)); }
};

/// A tile's three 16 x 8 sums. The cross terms of split operands are summed apart, at their own scale.
template <int Parts>
struct tile_sums {
  float main[gates][4] = {};
  float cross[gates][4] = {};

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

/// A group's state in shared memory, as [part][column][Width] operands. The padding spreads rows over all banks.
template <int Parts, int Width>
struct state_tile {
  static constexpr int pitch = Width * half_bytes + tile::vector_bytes;
  static constexpr int part_bytes = group_samples * pitch;
  static constexpr int bytes = Parts * part_bytes;

  TILEWELD_DEVICE static int offset(int sample, int unit) { return column_of(sample) * pitch + unit * half_bytes; }

  /// The row that this lane hands to ldmatrix, for the 32 units from `unit` on.
  TILEWELD_DEVICE static int matrix_row(int unit) {
    const int lane = arch::lane_index();
    return lane % group_samples * pitch + unit * half_bytes + lane / group_samples * tile::vector_bytes;
  }
};

/// A warp's share of a matrix: one tile, `Depth` fragments deep. The first `Held` stay in registers, and the others
/// are parked in shared memory, each lane's where only it reads them.
template <int Parts, int Depth, int Held>
class warp_weights {
  static_assert(Depth % 2 == 0 && Held <= Depth);

 public:
  static constexpr int parked_fragments = fragment_index(Parts, Depth - Held, 0, 0);

  /// `fetch(k, part, gate)` returns this lane's uint4 of a fragment.
  template <class Fetch>
  TILEWELD_DEVICE void load(uint4* parking, const Fetch& fetch) {
    parked_ = parking + arch::lane_index();
#pragma unroll
    for (int k = Depth - 1; k >= 0; --k) {
#pragma unroll
      for (int i = 0; i < gates * Parts; ++i) {
        const int part = i / gates;
        const int gate = i % gates;
        if (k < Held) {
          held_[k][gate][part] = fetch(k, part, gate);
        } else {
          parked_[fragment_index(Parts, k - Held, part, gate)] = fetch(k, part, gate);
        }
      }
    }
  }

  /// `rows` is the shared address of this lane's `matrix_row` in a state tile.
  template <class StateTile>
  TILEWELD_DEVICE tile_sums<Parts> multiply(std::uint32_t rows) const {
    tile_sums<Parts> sums;
    std::uint32_t words[Parts][4];
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
      uint2 state[Parts];
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        if (k % 2 == 0) {
          arch::load_matrices(words[part], rows + part * StateTile::part_bytes + k * fragment_depth * half_bytes);
        }
        state[part] = {words[part][k % 2 * 2], words[part][k % 2 * 2 + 1]};
      }
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        uint4 weights[Parts];
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          weights[part] = k < Held ? held_[k][gate][part] : parked_[fragment_index(Parts, k - Held, part, gate)];
        }
        sums.add(gate, weights, state);
      }
    }
    return sums;
  }

 private:
  uint4 held_[greatest(Held, 1)][gates][Parts];
  uint4* parked_;
};

TILEWELD_DEVICE void wait_until_reached(const unsigned* counter, unsigned goal) {
  while (arch::load_acquire(counter) < goal) {
  }
}

/// Writes a thread's `Units` neighbouring units of one sample's outputs, step by step.
template <class T, int Units>
class output_cursor {
 public:
  output_cursor() = default;

  TILEWELD_DEVICE output_cursor(const view<T, 3>& y, int time, int sample, int unit, bool wanted)
      : at_(y.data() + y.offset(time, sample, unit)),
        singles_(wanted ? clamped(static_cast<int>(y.extent(2)) - unit, 0, Units) : 0) {
    const bool aligned = y.stride(2) == 1 && y.stride(0) % Units == 0 && is_aligned(at_, Units * sizeof(T));
    if (Units > 1 && singles_ == Units && aligned) singles_ = as_vector;
  }

  TILEWELD_DEVICE void write(const float (&h)[Units], bool live, index_t time_stride, index_t unit_stride) {
    float values[Units];
#pragma unroll
    for (int u = 0; u < Units; ++u) values[u] = live ? h[u] : 0;
    if (Units > 1 && singles_ == as_vector) {
      tile::store_vector(at_, values);
    } else if (singles_ > 0) {
#pragma unroll
      for (int u = 0; u < Units; ++u) {
        if (u < singles_) at_[u * unit_stride] = convert<T>(values[u]);
      }
    }
    at_ += time_stride;
  }

 private:
  static constexpr int as_vector = -1;

  T* at_;
  int singles_;  // how many units are written one by one
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
