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

inline constexpr int balance_threads = 1024;

/// One block scales a layer of floats for __half. A row far below the layer's amax gets a factor of its own, and then
/// such a column, so that no unit takes the others' bits. All other factors are 1. Columns past `inputs` are padding.
template <class T>
__global__ void __launch_bounds__(balance_threads)
    balance_layer(view<const T, 2> dense, int inputs, layer_scales scales, weight_traits* traits) {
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

/// An input whose weights are nearly all of one sign can shut a whole hidden layer.
template <class Traits>
__global__ void survey_columns(any_view<2> weight, Traits* traits) {
  constexpr float one_sided = 0.9F;
  for_each_index(weight.extent(1) * warp_size, [&](index_t i) {
    const line_sums column(weight.transposed(), i / warp_size, [](index_t /*row*/) { return true; });
    if (fabsf(column.sum) > one_sided * column.magnitudes) traits->exposed_tails = true;
  });
}

/// A row may put little weight on the units that `open_inputs` marks; the first layer has no such marks. Its own unit
/// is open unless its bias shuts it, or its weights lean so far to one side that inputs of one sign do.
template <class Real>
__global__ void survey_rows(any_view<2> weight, const Real* biases, float shut_bias, const bool* open_inputs,
                            bool* open_outputs, weight_traits* traits) {
  constexpr float company = 3;     // in units of the row's largest weight
  constexpr float leaning = 2.5F;  // in units of the row's 2-norm, which is what the sum of a random row deviates by
  for_each_index(weight.extent(0) * warp_size, [&](index_t i) {
    const index_t unit = i / warp_size;
    const bool is_first = open_inputs == nullptr;
    const line_sums row(weight, unit, [&](index_t k) { return is_first || open_inputs[k]; });
    if (!is_first && row.magnitudes < company * row.amax) traits->exposed_tails = true;
    // A hidden unit's value is hardly ever below 0.
    const float lean = is_first ? fabsf(row.sum) : -row.sum;
    open_outputs[unit] = biases[unit] > shut_bias && lean <= leaning * sqrtf(row.squares);
  });
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
