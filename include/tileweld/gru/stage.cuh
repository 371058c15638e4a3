// The small kernels that come before a recurrent one: they put its state and its inputs in the form that it reads.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/core/launch.cuh>
#include <tileweld/gru/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// Copies [steps, batch, inputs] into rows `pitch` apart, which TMA can address.
template <class T>
__global__ void align_rows_portable(const __grid_constant__ view<const T, 3> x, T* rows, index_t pitch) {
  for_each_index(x.size(), [&](index_t i) {
    const index_t row = i / x.extent(2);
    const index_t k = i - row * x.extent(2);
    rows[row * pitch + k] = x(row / x.extent(1), row % x.extent(1), k);
  });
}

inline constexpr int begin_threads = 256;

/// Up to this many steps times samples, a launch of the matrix product costs more than the projection itself.
inline constexpr int max_short_rows = 8;

/// The input projection of a streaming step. Absent for a longer pass.
template <class T>
struct short_projection {
  view<const T, 3> x;
  view<const T, 2> weights;
};

/// A warp takes one column for all the rows. The recurrent weights are fetched into L2 meanwhile.
template <class T>
TILEWELD_DEVICE void project_short(const pass<T>& work, const short_projection<T>& input) {
  constexpr int line = 128 / sizeof(uint4);
  for_each_index(work.cells * work.weights.matrix_size / line, [&](index_t i) {
    arch::prefetch_to_l2(work.weights.recurrent + i * line);
    if (i * line >= work.weights.matrix_size) arch::prefetch_to_l2(work.weights.input + i * line);
  });
  for_each_index(input.weights.extent(0) * warp_size, [&](index_t i) {
    const T* weights = &input.weights(i / warp_size, 0);
    for (int row = 0; row < work.steps * work.batch; ++row) {
      const T* x = &input.x(row / work.batch, row % work.batch, 0);
      sum_t<T> sum = 0;
#pragma unroll 8
      for (int k = arch::lane_index(); k < input.x.extent(2); k += warp_size) {
        sum += convert<sum_t<T>>(weights[k]) * convert<sum_t<T>>(x[k * input.x.stride(2)]);
      }
      sum = tile::sum_over_lanes(sum);
      if (arch::lane_index() == 0) work.projection(0, 0, row)[i / warp_size] = convert<T>(sum);
    }
  });
}

/// Zeroes a pass's counters, widens its initial state, and finds each sample's scale. A block takes a sample at a time.
template <class T>
__global__ void __launch_bounds__(begin_threads)
    begin_pass_portable(const __grid_constant__ pass<T> work, const __grid_constant__ any_view<3> initial_state,
                        index_t counters, const __grid_constant__ short_projection<T> input) {
  __shared__ float peaks[begin_threads / warp_size];
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for_each_index(counters, [&](index_t i) { work.counters[i] = 0; });
  if (input.x.data() != nullptr) project_short(work, input);
  // From the last block down: those that a short projection leaves idle.
  for (index_t row = gridDim.x - 1 - blockIdx.x; row < work.row_of(work.cells, 0); row += gridDim.x) {
    float peak = 0;
    for (int unit = static_cast<int>(threadIdx.x); unit < work.weights.padded; unit += begin_threads) {
      const bool given = unit < initial_state.extent(2);
      const auto h = given ? initial_state.load<sum_t<T>>(row / work.batch, row % work.batch, unit) : 0;
      work.states[row * work.weights.padded + unit] = h;
      peak = fmaxf(peak, fabsf(static_cast<float>(h)));
    }
    peak = tile::max_over_lanes(peak);
    if (arch::lane_index() == 0) peaks[threadIdx.x / warp_size] = peak;
    __syncthreads();
    for (const float other : peaks) peak = fmaxf(peak, other);
    if (threadIdx.x == 0) work.state_scales[row] = state_scale(peak);
    __syncthreads();
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
