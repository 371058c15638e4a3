// One GRU step for a tile of samples, inside the caller's own kernel.
#pragma once

#include <tileweld/gru/kernels/cell.cuh>

TILEWELD_BEGIN_NAMESPACE

/// A block of `threads` threads keeps one layer's W_hh on chip and steps eight samples, with the reset gate after the
/// product. The caller supplies the input projection, so it can be a table look-up or depend on the last output.
/// Every thread of a one-dimensional block makes every call. It needs sm_80 or later.
///
///     using cell = tileweld::block_gru<64>;
///     __shared__ cell::storage shared;
///     cell gru(shared);
///     gru.load_weights([&](int row, int k) { return w_hh[row * 64 + k]; }, [&](int row) { return b_hh[row]; });
///     gru.set_state([](int sample, int unit) { return 0.F; });
///     gru.step([&](int sample, int row) { return projected[sample][row]; },
///              [&](int sample, int unit, float h) { y[sample][unit] = h; });
///
/// Rows count to 3 `Hidden` in the order r, z, n. The hooks see only indices that are in range.
template <int Hidden, precision Precision = precision::fp32>
class block_gru {
  static constexpr int parts = Precision == precision::fp32 ? 2 : 1;
  static_assert(Hidden >= 1 && Hidden <= 128, "a block holds a GRU of 1 to 128 units");
  static constexpr int gates = detail::gru::gates;
  static constexpr int depth = detail::gru::tile_count(Hidden);
  using layout = detail::gru::state_tile<parts, detail::gru::padded_hidden(Hidden)>;
  using weights = detail::gru::warp_weights<parts, depth, detail::least(depth, 12 / parts)>;

 public:
  static constexpr int samples = detail::gru::group_samples;
  static constexpr int threads = depth * detail::warp_size;

  /// Opaque. Above 48 KB, which fp32 needs past 96 units, it must be dynamic shared memory.
  class storage {
    friend block_gru;
    uint4 state_[layout::bytes / sizeof(uint4)];
    uint4 parking_[depth][detail::greatest(weights::parked_fragments, 1)];
    float amaxes_[depth][samples];
  };

  TILEWELD_DEVICE explicit block_gru(storage& shared) : shared_(shared) {}

  /// `w_hh(row, k)` and `b_hh(row)` return floats.
  template <class Weight, class Bias>
  TILEWELD_DEVICE void load_weights(const Weight& w_hh, const Bias& b_hh) {
    using namespace detail::gru;
    const auto at = [&](int gate, int unit, int k) -> float {
      return unit < Hidden && k < Hidden ? w_hh(gate * Hidden + unit, k) : 0;
    };
    const int lane = detail::arch::lane_index();
#pragma unroll
    for (int i = 0; i < gates * 2; ++i) {
      const int gate = i / 2;
      const int u = i % 2;
      float amax = 0;
      for (int k = lane % 4; k < Hidden; k += 4) amax = fmaxf(amax, fabsf(at(gate, unit(u), k)));
      constants_[u][recurrent_unscales + gate] = exact_inverse(operand_scale(detail::tile::max_over_lanes<4>(amax)));
      constants_[u][gate == new_gate ? recurrent_bias : gate] = unit(u) < Hidden ? b_hh(gate * Hidden + unit(u)) : 0;
    }
    weights_.load(shared_.parking_[warp()], [&](int k, int part, int gate) {
      const auto word = [&](int i) {
        const float scale = exact_inverse(constants_[i % 2][recurrent_unscales + gate]);
        const int column = k * fragment_depth + fragment_k(lane, i);
        return operand_pair(scale * at(gate, unit(i % 2), column), scale * at(gate, unit(i % 2), column + 1), part);
      };
      return uint4{word(0), word(1), word(2), word(3)};
    });
  }

  /// `state(sample, unit)` returns a float.
  template <class State>
  TILEWELD_DEVICE void set_state(const State& state) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) h_[i / 2][i % 2] = unit(i % 2) < Hidden ? state(sample(i / 2), unit(i % 2)) : 0;
    publish();
  }

  /// `input(sample, row)` returns W_ih x + b_ih as a float; `output(sample, unit, h)` is given the new state. The step
  /// ends with a block barrier, so every thread then sees what `output` wrote.
  template <class Input, class Output>
  TILEWELD_DEVICE void step(const Input& input, const Output& output) {
    const auto sums =
        weights_.template multiply<layout>(detail::arch::shared_address(shared_.state_) + layout::matrix_row(0));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int u = 0; u < 2; ++u) {
        if (unit(u) >= Hidden) continue;
        detail::gru::unit_terms<parts> terms{{}, {}, {}, detail::gru::exact_inverse(scale_[i])};
#pragma unroll
        for (int kind = 0; kind < detail::gru::step_constants; ++kind) terms.constants[kind] = constants_[u][kind];
#pragma unroll
        for (int gate = 0; gate < gates; ++gate) {
          terms.input[gate] = input(sample(i), gate * Hidden + unit(u));
          terms.sum[gate] = sums.total(gate, i, u);
        }
        h_[i][u] = terms.next_state(h_[i][u]);
        output(sample(i), unit(u), h_[i][u]);
      }
    }
    publish();
  }

 private:
  TILEWELD_DEVICE static int warp() { return static_cast<int>(threadIdx.x) / detail::warp_size; }
  TILEWELD_DEVICE static int unit(int u) { return static_cast<int>(threadIdx.x) / 4 * 2 + u; }
  TILEWELD_DEVICE static int sample(int i) { return static_cast<int>(threadIdx.x) % 4 + i * detail::gru::half_group; }

  /// The inputs to come are unknown, so each state is scaled by its own amax.
  TILEWELD_DEVICE void publish() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float amax = fmaxf(fabsf(h_[i][0]), fabsf(h_[i][1]));
      // A sample's lanes lie four apart, and CUB reduces only over neighbours.
#pragma unroll
      for (int distance = 4; distance < detail::warp_size; distance *= 2) {
        amax = fmaxf(amax, __shfl_xor_sync(detail::all_lanes, amax, distance));
      }
      if (detail::arch::lane_index() < 4) shared_.amaxes_[warp()][sample(i)] = amax;
    }
    __syncthreads();
    auto* buffer = reinterpret_cast<unsigned char*>(shared_.state_);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float amax = 0;
#pragma unroll
      for (int other = 0; other < depth; ++other) amax = fmaxf(amax, shared_.amaxes_[other][sample(i)]);
      scale_[i] = detail::gru::operand_scale(amax);
      detail::gru::store_operands<parts>(buffer + layout::offset(sample(i), unit(0)), layout::part_bytes, h_[i],
                                         scale_[i]);
    }
    __syncthreads();
  }

  storage& shared_;
  weights weights_;
  float constants_[2][detail::gru::step_constants] = {};
  float h_[2][2];
  float scale_[2];
};

TILEWELD_END_NAMESPACE
