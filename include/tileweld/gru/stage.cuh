// The small kernels that come before a recurrent one: they put its state and its inputs in the form that it reads.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/launch.cuh>
#include <tileweld/gru/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// Copies [steps, batch, inputs] into rows `pitch` apart, which TMA can address.
template <class T>
__global__ void align_rows_portable(const __grid_constant__ view<const T, 3> x, T* rows, index_t pitch) {
  // A thread writes 16 bytes, so that their place takes one pair of divisions.
  constexpr int length = tile::vector_length<T>;
  const index_t vectors = pitch / length;
  for_each_index(x.extent(0) * x.extent(1) * vectors, [&](index_t i) {
    const index_t row = i / vectors;
    const index_t first = (i - row * vectors) * length;
    const T* from = &x(row / x.extent(1), row % x.extent(1), first);
    tile::vector<T, length> values{};
#pragma unroll
    for (int k = 0; k < length; ++k) {
      if (first + k < x.extent(2)) values.items[k] = from[k * x.stride(2)];
    }
    reinterpret_cast<decltype(values)*>(rows)[i] = values;
  });
}

inline constexpr int begin_threads = 256;

/// Zeroes a pass's counters, widens its initial state, and finds each sample's scale. A block takes a sample at a time.
template <class T>
__global__ void __launch_bounds__(begin_threads)
    begin_pass_portable(const __grid_constant__ pass<T> work, const __grid_constant__ any_view<3> initial_state,
                        index_t counters) {
  __shared__ float peaks[begin_threads / warp_size];
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for_each_index(counters, [&](index_t i) { work.counters[i] = 0; });
  for (index_t row = blockIdx.x; row < work.row_of(work.cells, 0); row += gridDim.x) {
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
