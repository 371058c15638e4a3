// The kernel that looks at float weights before they are packed: it finds their scales and their `weight_traits`.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/kernels/network.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Where a layer's scales go. All are powers of two: weight (i, j) is unscale * rows[i] * packed * columns[j].
struct layer_scales {
  float* unscale;
  float* rows;
  float* columns;
};

/// The matrices that are packed, and where to.
template <class T>
struct dense_layers {
  struct {
    view<const T, 2> weight;
    int inputs;  // the further columns are padding
    layer_scales scales;
    std::uint32_t* units;
    std::uint32_t* slabs;
  } layer[max_layers];
};

inline constexpr int balance_threads = 1024;

/// Each block scales a layer of floats for __half. A row far below the layer's amax gets a factor of its own, and then
/// such a column, so that no unit takes the others' bits. All other factors are 1.
template <class T>
__global__ void __launch_bounds__(balance_threads)
    balance_layer(const __grid_constant__ dense_layers<T> all, weight_traits* traits) {
  const view<const T, 2>& dense = all.layer[blockIdx.x].weight;
  const int inputs = all.layer[blockIdx.x].inputs;
  const layer_scales& scales = all.layer[blockIdx.x].scales;
  constexpr int weight_exponent = 14;
  constexpr float far_below = 0x1p-12F;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto rows = static_cast<int>(dense.extent(0));
  for (int row = thread / warp_size; row < rows; row += balance_threads / warp_size) {
    const float amax = tile::amax_by_warp(inputs, [&](int k) { return dense(row, k); });
    if (arch::lane_index() == 0) scales.rows[row] = amax;
  }
  __syncthreads();
  const float layer_amax = tile::amax_by_block<balance_threads>(rows, [&](int row) { return scales.rows[row]; });
  if (thread == 0) *scales.unscale = 1 / tile::scale_to_exponent(layer_amax, weight_exponent);

  const auto factor_for = [&](float amax) {
    if (!(amax / layer_amax < far_below)) return 1.F;
    traits->uneven = true;
    return 1 / tile::scale_to_exponent(amax / layer_amax, -1);
  };
  for (int row = thread; row < widest_packed; row += balance_threads) {
    scales.rows[row] = row < rows && scales.rows[row] > 0 ? factor_for(scales.rows[row]) : 1;
  }
  __syncthreads();
  for (int column = thread; column < widest_packed; column += balance_threads) {
    float amax = 0;
#pragma unroll 8
    for (int row = 0; row < (column < inputs ? rows : 0); ++row) {
      amax = fmaxf(amax, fabsf(dense(row, column)) * tile::exact_inverse(scales.rows[row]));
    }
    scales.columns[column] = column < inputs ? factor_for(amax) : 0;
  }
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
