// The runs in which backward passes move gradients, and sums down their columns.
#pragma once

#include <tileweld/tile/gradient.cuh>
#include <tileweld/tile/runs.cuh>
#include <tileweld/training/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

/// 16 bytes of gradients.
template <class T>
inline constexpr int run_length = tile::vector_length<tile::gradient_t<T>>;

/// For an operator of T, on a tensor of U.
template <class T, class U>
using runs_of = tile::run_access<U, run_length<T>>;

/// Room for `count` sums of each column, as [bands, count, columns].
template <class Real>
view<Real, 3> take_column_sums(arena& memory, index_t count, index_t columns, const device_facts& device) {
  return {memory.take<Real>(tile::most_bands(device) * count * columns), tile::most_bands(device), count, columns};
}

inline constexpr int summed_rows = 4;

/// A bias's gradient. Each row of the grid stands for `summed_rows`, whose loads overlap.
template <class G>
__global__ void __launch_bounds__(tile::run_threads)
    sum_columns(const tile::run_access<const G, run_length<G>> from, const view<sum_t<G>, 3> to,
                const tile::run_grid<run_length<G>> grid) {
  if constexpr (arch::has_sm80) {
    sum_t<G> sums[run_length<G>] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    grid.for_each_row([&](int /*outer*/, int group) {
      typename tile::run_access<const G, run_length<G>>::fetched runs[summed_rows];
#pragma unroll
      for (int k = 0; k < summed_rows; ++k) {
        const int row = k * ceil_div(static_cast<int>(from.extent(1)), summed_rows) + group;
        runs[k] = from.fetch(0, row, grid.column(), row < from.extent(1));
      }
#pragma unroll
      for (int k = 0; k < summed_rows; ++k) {
        sum_t<G> values[run_length<G>];
        runs[k].widen(values);
#pragma unroll
        for (int i = 0; i < run_length<G>; ++i) sums[i] += values[i];
      }
    });
    grid.store_sums(to, 0, sums);
  }
}

template <class G>
class column_summer {
 public:
  status load(const device_facts& device) { return kernel_.load(device); }

  /// Returns [bands, columns], for `transfers` to add up. `room` is from `take_column_sums`.
  result<view<sum_t<G>, 2>> run(const view<sum_t<G>, 3>& room, const view<const G, 2>& from, const device_facts& device,
                                cudaStream_t stream) const {
    const tile::run_grid<run_length<G>> grid(1, ceil_div(from.extent(0), summed_rows), from.extent(1), device);
    TILEWELD_TRY(kernel_.launch(grid.size(), stream, from.broadcast(0), room, grid));
    return grid.used(room).select(1, 0);
  }

 private:
  kernel<decltype(&sum_columns<G>)> kernel_{sum_columns<G>, tile::run_launch};
};

}  // namespace detail::training
TILEWELD_END_NAMESPACE
