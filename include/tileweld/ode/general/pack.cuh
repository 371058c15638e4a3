// The general kernel's weights. Outside double, each row is two planes of fp16 under a scale of its own.
// A column that is small in every row hands a factor to its input, so that neither takes the others' bits.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/ode/general/plan.cuh>
#include <tileweld/ode/kernels/network.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

template <class Real>
TILEWELD_DEVICE Real scale_for(float amax) {
  constexpr int exponent = 14;
  return std::is_same_v<Real, double> ? 1 : tile::scale_to_exponent(amax, exponent);
}

template <class Real>
TILEWELD_DEVICE Real inverse_of(Real scale) {
  return tile::exact_inverse(static_cast<float>(scale));
}

/// A run of a row, of weights or of inputs.
template <class Real>
TILEWELD_DEVICE uint4 encode(const Real (&x)[run_of<Real>], Real scale) {
  uint4 words{};
  if constexpr (std::is_same_v<Real, double>) {
    memcpy(&words, x, sizeof words);
  } else {
    const tile::halves first = tile::split_pair(x[0] * scale, x[1] * scale, low_plane_scale);
    const tile::halves second = tile::split_pair(x[2] * scale, x[3] * scale, low_plane_scale);
    words = {first.high, second.high, first.low, second.low};
  }
  return words;
}

enum class output_constant { unscale, bias, norm_weight, norm_bias, exists, count };

/// The operands are mma's A, [tiles, chunks, 2, lanes], whose rows g and g + 8 are a tile's outputs 2 g and 2 g + 1. Or
/// they are wgmma's B, as slabs: [groups of outputs, chunks, planes]. All padding is zeros.
template <class Real>
struct packed_matrix {
  uint4* operands = nullptr;
  Real* constants = nullptr;  // [output_constant, `pitch()`]
  int outputs = 0;
  int chunks = 0;
  int tiles = 0;
  int slab_outputs = 0;           // of a group; 0 for mma
  float* column_peaks = nullptr;  // the largest share of a row's amax; null where the columns get no factors
  float* factors = nullptr;
  int factor_count = 0;

  TILEWELD_HOST_DEVICE int pitch() const { return tiles * tile_outputs; }
  TILEWELD_HOST_DEVICE Real* constant(output_constant which) const {
    return constants + static_cast<int>(which) * pitch();
  }
};

template <class Real>
struct packed_layer {
  packed_matrix<Real> linear;
  packed_matrix<Real> time_bias;
  layer_parts parts;
};

template <class Real>
struct packed_network {
  int layers = 0;
  packed_layer<Real> layer[max_layers];
  activation function;
  Real epsilon = 0;
  int* stateful_outputs = nullptr;  // of the first layer: no later one has a weight for the state
};

/// In slabs of so many rows, the bytes before word `i` of a row's encoded run.
TILEWELD_DEVICE int slab_word_offset(int rows, int row, int run, int i) {
  return (run / 4 * 2 + i / 2) * rows * slab_row_bytes + offset_in_slab(row, i % 2 * 8 + run % 4 * 2);
}

/// Where word `i` of an output's encoded run lies.
template <class Real>
TILEWELD_DEVICE std::uint32_t* word_of(const packed_matrix<Real>& matrix, int output, int run, int i) {
  const int in_tile = output % tile_outputs;
  if (matrix.slab_outputs == 0) {
    const int plane = (output / tile_outputs * matrix.chunks + run / 4) * 2 + i / 2;
    const int place = std::is_same_v<Real, double> ? in_tile % 2 * 2 + i % 2 : i % 2 * 2 + in_tile % 2;
    return reinterpret_cast<std::uint32_t*>(matrix.operands + plane * warp_size + in_tile / 2 * 4 + run % 4) + place;
  }
  // Along both axes, the two pairs that a lane holds of 16 are four neighbours.
  const int group = output / matrix.slab_outputs;
  const int row = output % matrix.slab_outputs - in_tile + in_tile / 2 % 2 * 8 + in_tile / 4 * 2 + in_tile % 2;
  const int bytes = slab_word_offset(matrix.slab_outputs, row, 4 * group * matrix.chunks + run, i);
  return reinterpret_cast<std::uint32_t*>(matrix.operands) + bytes / 4;
}

/// A run of an output's weights, still under its scale and its columns' factors.
TILEWELD_DEVICE void decode(float (&weights)[run_of<float>], const packed_matrix<float>& matrix, int output, int run) {
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const float2 high = arch::unpack<__half>(*word_of(matrix, output, run, pair));
    const float2 low = arch::unpack<__half>(*word_of(matrix, output, run, 2 + pair));
    weights[2 * pair] = fmaf(low.x, 1 / low_plane_scale, high.x);
    weights[2 * pair + 1] = fmaf(low.y, 1 / low_plane_scale, high.y);
  }
}

template <class Real>
struct packings {
  struct packing {
    linear_weights from;
    layer_norm_weights norm;
    packed_matrix<Real> to;
  } items[2 * max_layers - 1];
  column_range state;     // of the first matrix
  int* stateful_outputs;  // see `packed_network`
};

inline constexpr int pack_threads = tile_outputs * warp_size;

/// Block (x, y) takes tile x of matrix y, a warp for each output. The peaks and `stateful_outputs` are zero before.
template <class Real>
__global__ void __launch_bounds__(pack_threads) find_column_peaks(const __grid_constant__ packings<Real> all) {
  __shared__ float inverse_amaxes[tile_outputs];
  const any_view<2>& weight = all.items[blockIdx.y].from.weight;
  float* peaks = all.items[blockIdx.y].to.column_peaks;
  const int first = static_cast<int>(blockIdx.x) * tile_outputs;
  const int rows = least(all.items[blockIdx.y].to.outputs - first, tile_outputs);
  const auto inputs = static_cast<int>(weight.extent(1));
  if (peaks == nullptr || rows <= 0) return;
  const int own = arch::warp_index();
  const float amax =
      tile::amax_by_warp(own < rows ? inputs : 0, [&](int k) { return weight.load<float>(first + own, k); });
  if (arch::lane_index() == 0) inverse_amaxes[own] = tile::scale_to_exponent(amax, 0);
  if (blockIdx.y == 0 && own < rows) {
    const auto is_read = [&](index_t k) {
      return weight.load<float>(first + own, all.state.first + k) == 0 ? 0.F : 1.F;
    };
    if (tile::amax_by_warp(all.state.count, is_read) > 0 && arch::lane_index() == 0)
      atomicMax(reinterpret_cast<unsigned*>(all.stateful_outputs), static_cast<unsigned>(first + own + 1));
  }
  __syncthreads();
  for (auto k = static_cast<int>(threadIdx.x); k < inputs; k += pack_threads) {
    float peak = 0;
    for (int row = 0; row < rows; ++row)
      peak = fmaxf(peak, fabsf(weight.load<float>(first + row, k)) * inverse_amaxes[row]);
    atomicMax(reinterpret_cast<unsigned*>(peaks + k), __float_as_uint(peak));
  }
}

/// The same blocks pack their tiles.
template <class Real>
__global__ void __launch_bounds__(pack_threads) pack_matrices(const __grid_constant__ packings<Real> all) {
  if constexpr (arch::has_sm80) {
    const auto& [from, norm, to] = all.items[blockIdx.y];
    const auto tile = static_cast<int>(blockIdx.x);
    const int output = tile * tile_outputs + arch::warp_index();
    const int lane = arch::lane_index();
    if (tile >= to.tiles) return;
    const int inputs = output < to.outputs ? static_cast<int>(from.weight.extent(1)) : 0;
    const any_view<2>& weight = from.weight;
    const float* peaks = to.column_peaks;
    const auto gain = [&](int k) {
      constexpr float far_below = 0x1p-8F;
      return peaks == nullptr || peaks[k] >= far_below ? 1 : tile::scale_to_exponent(peaks[k], -8);
    };
    const auto balanced = [&](int k) { return weight.load<Real>(output, k) * gain(k); };
    const Real scale =
        scale_for<Real>(tile::amax_by_warp(inputs, [&](int k) { return static_cast<float>(balanced(k)); }));
    for (int k = lane; output == 0 && k < to.factor_count; k += warp_size)
      to.factors[k] = k < inputs ? tile::exact_inverse(gain(k)) : 0;

    for (int run = lane; run < 4 * to.chunks; run += warp_size) {
      Real values[run_of<Real>];
#pragma unroll
      for (int i = 0, k = run * run_of<Real>; i < run_of<Real>; ++i, ++k) values[i] = k < inputs ? balanced(k) : 0;
      const uint4 encoded = encode(values, scale);
      const std::uint32_t words[] = {encoded.x, encoded.y, encoded.z, encoded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) *word_of(to, output, run, i) = words[i];
    }
    if (lane != 0) return;
    const auto given = [&](const any_view<1>& values, Real absent) {
      return inputs == 0 ? 0 : values.data() == nullptr ? absent : values.load<Real>(output);
    };
    to.constant(output_constant::unscale)[output] = inverse_of(scale);
    to.constant(output_constant::bias)[output] = given(from.bias, 0);
    to.constant(output_constant::norm_weight)[output] = given(norm.weight, 1);
    to.constant(output_constant::norm_bias)[output] = given(norm.bias, 0);
    to.constant(output_constant::exists)[output] = given({}, 1);
  }
}

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
