// The kernels that look at a network's weights before they are packed: they find its scales and its `weight_traits`.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/kernels/network.cuh>
#include <tileweld/tile/fragment.cuh>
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

// The tanh forms of SiLU and GELU have a small absolute error, and so no digits of a shut unit's value. Beside the
// rounding of open units that is nothing. The next two kernels look for places without such company.

/// What a warp finds along one line of weights.
struct line_sums {
  template <class Counts>
  TILEWELD_DEVICE line_sums(const any_view<2>& lines, index_t line, const Counts& counts) {
    for (index_t k = arch::lane_index(); k < lines.extent(1); k += warp_size) {
      const auto weight = lines.load<float>(line, k);
      sum += weight;
      squares += weight * weight;
      if (counts(k)) magnitudes += fabsf(weight);
      amax = fmaxf(amax, fabsf(weight));
    }
    sum = tile::sum_over_lanes(sum);
    squares = tile::sum_over_lanes(squares);
    magnitudes = tile::sum_over_lanes(magnitudes);
    amax = tile::reduce_by_warp(amax, tile::larger{});
  }

  float sum = 0;
  float squares = 0;
  float magnitudes = 0;  // of those that count
  float amax = 0;
};

/// The caller's matrices.
template <class Real>
struct surveyed_layers {
  struct {
    any_view<2> weight;
    const Real* biases;
    bool* is_open;  // of each output
  } layer[max_layers];
  float shut_bias;
  weight_traits* traits;
};

/// Block (x, y) takes hidden layer y. A unit is open unless its bias shuts it, or its weights lean so far to one side
/// that inputs of one sign do. An input whose weights are nearly all of one sign can shut the whole layer.
template <class Real>
__global__ void find_open_units(const __grid_constant__ surveyed_layers<Real> all) {
  constexpr float one_sided = 0.9F;
  constexpr float leaning = 2.5F;  // in units of the row's 2-norm, which is what the sum of a random row deviates by
  const auto& layer = all.layer[blockIdx.y];
  const index_t units = layer.weight.extent(0);
  for_each_index((units + layer.weight.extent(1)) * warp_size, [&](index_t i) {
    const index_t number = i / warp_size;
    const auto every = [](index_t /*k*/) { return true; };
    if (number >= units) {
      const line_sums column(layer.weight.transposed(), number - units, every);
      if (fabsf(column.sum) > one_sided * column.magnitudes) all.traits->exposed_tails = true;
      return;
    }
    const line_sums row(layer.weight, number, every);
    // A hidden unit's value is hardly ever below 0.
    const float lean = blockIdx.y == 0 ? fabsf(row.sum) : -row.sum;
    layer.is_open[number] = layer.biases[number] > all.shut_bias && lean <= leaning * sqrtf(row.squares);
  });
}

/// A row of layer y + 1 may put little weight on open units.
template <class Real>
__global__ void find_lonely_rows(const __grid_constant__ surveyed_layers<Real> all) {
  constexpr float company = 3;  // in units of the row's largest weight
  const any_view<2>& weight = all.layer[blockIdx.y + 1].weight;
  for_each_index(weight.extent(0) * warp_size, [&](index_t i) {
    const line_sums row(weight, i / warp_size, [&](index_t k) { return all.layer[blockIdx.y].is_open[k]; });
    if (row.magnitudes < company * row.amax) all.traits->exposed_tails = true;
  });
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
