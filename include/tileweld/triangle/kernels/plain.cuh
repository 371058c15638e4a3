// The first and last stages without tensor cores: for double, and for widths whose tiles do not fit shared memory.
//
// A block takes four positions. A warp normalises one of them into shared memory; then each thread takes whole output
// channels, for all four.
#pragma once

#include <tileweld/tile/reduce.cuh>
#include <tileweld/triangle/kernels/tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

inline constexpr int plain_positions = 4;
inline constexpr int plain_threads = plain_positions * warp_size;

/// The warp's row, `stride` apart, into `rows` as [channel][position]. Without `normalised` it is only copied.
template <class Real, class T>
TILEWELD_DEVICE void stage_row(Real* rows, const T* row, index_t stride, int width, Real epsilon, bool normalised) {
  Real* mine = rows + threadIdx.x / warp_size;
  const Real origin = normalised ? convert<Real>(row[0]) : 0;
  const auto for_each_channel = [&](const auto& body) {
    for (int k = arch::lane_index(); k < width; k += warp_size) body(mine[k * plain_positions], k);
  };
  Real mean = 0;
  for_each_channel([&](Real& value, int k) {
    value = convert<Real>(row[k * stride]) - origin;
    mean += value;
  });
  mean = normalised ? tile::sum_by_warp(mean) / static_cast<Real>(width) : 0;
  Real squares = 0;
  for_each_channel([&](Real& value, int /*k*/) {
    value -= mean;
    squares += value * value;
  });
  const Real spread = normalised ? ::sqrt(tile::sum_by_warp(squares) / static_cast<Real>(width) + epsilon) : 1;
  for_each_channel([&](Real& value, int /*k*/) { value *= operand_scale / spread; });
}

/// One weight row, `stride` apart, times all four positions.
template <class Real>
struct plain_sums {
  TILEWELD_DEVICE plain_sums(const Real* weights, int stride, const Real* rows, int width) {
    for (int k = 0; k < width; ++k) {
      const Real weight = weights[dense_index(0, k, stride)];
#pragma unroll
      for (int p = 0; p < plain_positions; ++p) of[p] += weight * rows[k * plain_positions + p];
    }
  }

  Real of[plain_positions] = {};
};

template <class Real>
TILEWELD_DEVICE Real plain_gated(const channel_terms<Real>& terms, Real value_sum, Real gate_sum) {
  return (value_sum * terms.value_scale + terms.value_bias) *
         tile::sigmoid<tile::accuracy::full>(gate_sum * terms.gate_scale + terms.gate_bias);
}

template <class T>
__global__ void __launch_bounds__(plain_threads) first_plain(const __grid_constant__ first_params<T> params) {
  using real = sum_t<T>;
  const widths width = params.weights.width;
  real* x = arch::dynamic_shared<real>();
  const tile_position warps(params.shape, plain_positions, static_cast<int>(threadIdx.x / warp_size));
  stage_row(x, warps.in(params.z), params.z.stride(3), width.channels, params.weights.epsilon, true);
  __syncthreads();

  const auto* weights = static_cast<const real*>(params.weights.first);
  const int channels = side_channels(width);
  const tile_position first(params.shape, plain_positions, 0);
  for (int slot = static_cast<int>(threadIdx.x); slot < 2 * channels; slot += plain_threads) {
    const side_planes planes = params.sides[slot / channels];
    if (planes.data == nullptr || slot % channels >= width.hidden) continue;
    const plain_sums<real> values(weights + first_stage_row(slot, false), 4 * channels, x, width.channels);
    const plain_sums<real> gates(weights + first_stage_row(slot, true), 4 * channels, x, width.channels);
    const index_t plane = static_cast<index_t>(first.entry) * width.hidden + slot % channels;
#pragma unroll
    for (int p = 0; p < plain_positions; ++p) {
      if (p >= first.rest) break;
      const bool masked = params.mask.data() != nullptr;
      const real mask = masked ? params.mask.template load<real>(first.entry, first.row, first.column + p) : 1;
      static_cast<real*>(planes.data)[plane * params.shape.stride() + first.number + p] =
          mask * plain_gated(params.weights.first_terms[slot], values.of[p], gates.of[p]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(plain_threads) last_plain(const __grid_constant__ last_params<T> params) {
  using real = sum_t<T>;
  const widths width = params.weights.width;
  real* x = arch::dynamic_shared<real>();
  real* t = x + width.channels * plain_positions;
  const tile_position warps(params.shape, plain_positions, static_cast<int>(threadIdx.x / warp_size));
  const index_t stride = params.shape.stride();
  const real* planes = static_cast<const real*>(params.t) + static_cast<index_t>(warps.entry) * width.hidden * stride;
  const real epsilon = params.weights.epsilon;
  stage_row(x, warps.in(params.z), params.z.stride(3), width.channels, epsilon, !params.weights.gate_reads_raw);
  stage_row(t, planes + warps.row * params.shape.pitch + warps.column, stride, width.hidden, epsilon, true);
  __syncthreads();

  const auto* weights = static_cast<const real*>(params.weights.last);
  const int rows = output_bands(width) * band_rows;
  const tile_position first(params.shape, plain_positions, 0);
  for (int channel = static_cast<int>(threadIdx.x); channel < width.channels; channel += plain_threads) {
    const int row = last_stage_row(channel);
    const plain_sums<real> gates(weights + row, rows, x, width.channels);
    const plain_sums<real> values(weights + dense_index(row, padded_depth(width.channels), rows), rows, t,
                                  width.hidden);
#pragma unroll
    for (int p = 0; p < plain_positions; ++p) {
      if (p >= first.rest) break;
      real update = plain_gated(params.weights.last_terms[channel], values.of[p], gates.of[p]);
      if (params.residual.data() != nullptr) {
        update += convert<real>(params.residual(first.entry, first.row, first.column + p, channel));
      }
      params.out(first.entry, first.row, first.column + p, channel) = convert<T>(update);
    }
  }
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
