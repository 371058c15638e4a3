// A block's rows through the network. Shared memory holds each row twice: as values, and as the next product's operand.
//
//     product    A warp takes 16 outputs of up to 40 rows, with the weights from L2 as mma's A operand. It adds the
//                time bias, and then its activated sums, to the values that a skip has left.
//     rows       See rows.cuh. A barrier follows each of the two.
//
// For a divergence, each sample's row is followed by its tangent's. The two then lie in the same lane's sums.
#pragma once

#include <tileweld/ode/general/kernels/rows.cuh>
#include <tileweld/tile/chunk_product.cuh>
#include <tileweld/tile/gradient.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

template <class Real>
class block_network {
  static constexpr bool is_double = std::is_same_v<Real, double>;
  static constexpr int warp_groups = is_double ? 3 : 5;  // of rows, that a warp multiplies at a time
  static constexpr int chunks_ahead = 3;                 // of the weights, which come from L2
  static constexpr int warps = threads / warp_size;
  using sums_t = Real[warp_groups][4];

 public:
  using real = Real;
  static constexpr int sample_lanes = row_lanes;

  TILEWELD_DEVICE block_network(const packed_network<Real>& network, const layout& memory, bool has_tangents)
      : network_(network), memory_(memory), has_tangents_(has_tangents) {}

  TILEWELD_DEVICE bool has_tangents() const { return has_tangents_; }

  /// Makes a row's `width` values the input of the first layer, or of the time biases.
  TILEWELD_DEVICE void enter(int row, int width, bool is_time) const {
    __syncwarp();
    shared_row<Real, false> own(values_of(row), width);
    publish(own, row, is_time ? nullptr : network_.layer[0].linear.factors, is_time);
    __syncwarp();
  }

  /// By the whole block. It leaves the outputs in the rows' values.
  TILEWELD_DEVICE void run(int live, int /*evaluation*/) const {
#pragma unroll 1
    for (int index = 0;; ++index) {
      const packed_layer<Real>& layer = network_.layer[index];
      const bool is_last = index + 1 == network_.layers;
      __syncthreads();
      multiply_layer(layer, is_last, ceil_div(row_of(live), tile::group_samples));
      __syncthreads();
      if (is_last) return;
      for_each_slot<row_lanes>(live, [&](int slot) {
        if (!is_double && !has_tangents_ && layer.linear.tiles <= held_chunks) {
          pass_on<!is_double>(index, slot);
        } else {
          pass_on<false>(index, slot);
        }
      });
    }
  }

 private:
  template <class Row>
  TILEWELD_DEVICE void publish(Row& own, int row, const float* factors, bool is_time = false) const {
    const int operand = is_time ? memory_.time_operand : memory_.operand;
    const Real unscale =
        own.publish(shared<unsigned char>(operand + row * tile::chunk_bytes), memory_.chunk_pitch(), factors);
    if (threadIdx.x % row_lanes == 0) unscales(is_time)[row] = unscale;
  }

  TILEWELD_DEVICE int row_of(int slot) const { return has_tangents_ ? 2 * slot : slot; }
  TILEWELD_DEVICE Real* values_of(int row) const { return row_values<Real>(memory_, row); }
  TILEWELD_DEVICE Real* unscales(bool is_time) const { return row_unscales<Real>(memory_, is_time); }

  template <bool Held>
  TILEWELD_DEVICE void pass_on(int index, int slot) const {
    const packed_matrix<Real>& linear = network_.layer[index].linear;
    const bool has_norm = network_.layer[index].parts.norm;
    const float* factors = network_.layer[index + 1].linear.factors;
    const int row = row_of(slot);
    shared_row<Real, Held> own(values_of(row), linear.outputs);
    typename shared_row<Real, Held>::moments moments{};
    if (has_norm) moments = own.measure(linear, network_.epsilon);
    if constexpr (!Held) {
      if (has_tangents_) {
        shared_row<Real, false> tangent(values_of(row + 1), linear.outputs);
        if (has_norm) tangent.normalise_tangent(values_of(row), moments, linear);
        publish(tangent, row + 1, factors);
      }
    }
    if (has_norm) own.normalise(moments, linear);
    publish(own, row, factors);
  }

  /// Where the tiles are few, each one's groups are cut into as many parts as keep the warps busy.
  TILEWELD_DEVICE void multiply_layer(const packed_layer<Real>& layer, bool is_last, int groups) const {
    static_assert(warps == 8);
    const int tiles = layer.linear.tiles;
    const int tile_bits = tiles > 4 ? 3 : tiles > 2 ? 2 : tiles - 1;
    const int share = ceil_div(groups << tile_bits, +warps);
    const int begin = (arch::warp_index() >> tile_bits) * share;
    const int end = least(begin + share, groups);
#pragma unroll 1
    for (int tile = arch::warp_index() & ((1 << tile_bits) - 1); tile < tiles; tile += warps) {
#pragma unroll 1
      for (int first = begin; first < end; first += warp_groups) {
#pragma unroll 1
        for (int turn = layer.parts.time_bias ? 0 : 1; turn < 2; ++turn) {
          const bool is_time = turn == 0;
          add_product(is_time ? layer.time_bias : layer.linear, is_time, !is_time && !is_last,
                      layer.parts.skip || (layer.parts.time_bias && !is_time), tile, first * tile::group_samples,
                      least(end - first, +warp_groups));
        }
      }
    }
  }

  /// Writes a tile of the values, or `adds` to it. Sum i of a group is of output i / 2 and row i % 2, from the lane's
  /// first.
  TILEWELD_DEVICE void add_product(const packed_matrix<Real>& matrix, bool is_time, bool activates, bool adds, int tile,
                                   int first_row, int groups) const {
    const int output = tile * tile_outputs + arch::lane_index() / 4 * 2;
    const int row = first_row + arch::lane_index() % 4 * 2;
    Real of_outputs[2];
    Real biases[2];
    tile::load_vector(of_outputs, matrix.constant(output_constant::unscale) + output);
    tile::load_vector(biases, matrix.constant(output_constant::bias) + output);
    sums_t sums = {};
    multiply<warp_groups>(sums, matrix, tile,
                          (is_time ? memory_.time_operand : memory_.operand) + first_row * tile::chunk_bytes, groups);
    const Real row_biases[4] = {biases[0], has_tangents_ ? 0 : biases[0], biases[1], has_tangents_ ? 0 : biases[1]};
#pragma unroll
    for (int group = 0; group < warp_groups; ++group) {
      Real of_rows[2] = {};
      if (group < groups) tile::load_vector(of_rows, unscales(is_time) + row + group * tile::group_samples);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[group][i] = ::fma(sums[group][i] * of_rows[i % 2], of_outputs[i / 2], row_biases[i]);
    }
    if (is_time && has_tangents_) {  // the time has no tangent, and its operand no such rows
#pragma unroll
      for (int i = 1; i < 4 * warp_groups; i += 2) sums[i / 4][i % 4] = 0;
    }
    if (activates) {
      activate<0, 1>(sums);
      if (groups > 1) activate<1, 2>(sums);
      if (groups > 3) activate<warp_groups - 2, 2>(sums);
    }
    Real* corner = values_of(row) + output;
    const auto pair_at = [&](int i) { return corner + (i / 2 * tile::group_samples + i % 2) * memory_.pitch; };
    Real before[2 * warp_groups][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * warp_groups; ++i) {
      if (adds && i / 2 < groups) tile::load_vector(before[i], pair_at(i));
    }
#pragma unroll
    for (int i = 0; i < 2 * warp_groups; ++i) {
      if (i / 2 < groups)
        tile::store_vector(pair_at(i), {sums[i / 2][i % 2] + before[i][0], sums[i / 2][2 + i % 2] + before[i][1]});
    }
  }

  /// A few groups with one choice of the function.
  template <int First, int Count>
  TILEWELD_DEVICE void activate(sums_t& sums) const {
    const auto sum = [&](int i) -> Real& { return sums[First + i / 4][i % 4]; };
    if (has_tangents_ || is_double) {
#pragma unroll
      for (int i = 0; i < 4 * Count; ++i) {
        if (has_tangents_ && i % 2 == 1) continue;
        const tile::value_and_slope<Real> at = tile::differentiate_any(network_.function, sum(i));
        sum(i) = at.value;
        if (has_tangents_) sum(i | 1) *= at.slope;
      }
      return;
    }
    Real values[4 * Count];
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) values[i] = sum(i);
    tile::activate_each<tile::accuracy::full>(network_.function, values);
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) sum(i) = values[i];
  }

  /// For `groups` groups, at most `Groups`, whose rows of the operand start at `rows`.
  template <int Groups>
  TILEWELD_DEVICE void multiply(sums_t& sums, const packed_matrix<Real>& matrix, int tile, int rows, int groups) const {
    if constexpr (Groups > 1) {
      if (groups < Groups) return multiply<Groups - 1>(sums, matrix, tile, rows, groups);
    }
    const uint4* from = matrix.operands + (tile * matrix.chunks * 2 * warp_size + arch::lane_index());
    const uint4* inputs = shared<uint4>(rows) + arch::lane_index();
    uint4 weights[chunks_ahead][2] = {};
    const auto fetch = [&](int place) {
      weights[place][0] = from[0], weights[place][1] = from[warp_size];
      from += 2 * warp_size;
    };
#pragma unroll
    for (int place = 0; place < chunks_ahead; ++place) {
      if (place < matrix.chunks) fetch(place);
    }
    float cross[Groups][4] = {};
#pragma unroll 1
    for (int left = matrix.chunks; left > 0; left -= chunks_ahead) {
#pragma unroll
      for (int place = 0; place < chunks_ahead; ++place, inputs += memory_.rows * row_lanes) {
        if (place >= left) break;
        uint4 runs[Groups];
#pragma unroll
        for (int group = 0; group < Groups; ++group) runs[group] = inputs[group * warp_size];
#pragma unroll
        for (int i = 0; i < (is_double ? 1 : 3) * Groups; ++i) {
          const uint4& run = runs[i % Groups];
          if constexpr (is_double) {
            tile::multiply_chunk<double, false>(sums[i], weights[place], run);
          } else {
            const int term = i / Groups;  // high by low, high by high, low by high
            const uint4& a = weights[place][term / 2];
            arch::mma<__half>(term == 1 ? sums[i % Groups] : cross[i % Groups], {a.x, a.y, a.z, a.w},
                              term == 0 ? run.z : run.x, term == 0 ? run.w : run.y);
          }
        }
        if (place + chunks_ahead < left) fetch(place);
      }
    }
    if constexpr (!is_double) {
#pragma unroll
      for (int i = 0; i < 4 * Groups; ++i)
        sums[i / 4][i % 4] = fmaf(cross[i / 4][i % 4], 1 / low_plane_scale, sums[i / 4][i % 4]);
    }
  }

  const packed_network<Real>& network_;
  const layout& memory_;
  bool has_tangents_;
};

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
