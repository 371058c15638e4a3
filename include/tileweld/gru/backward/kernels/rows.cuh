// The elementwise kernels that prepare the operands of a layer's GEMMs, on [steps, batch, width] tensors.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/training/kernels/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

using training::run_length;
using training::runs_of;

/// to[t] = from[t + shift] dropout[t], and zero past a sample's length. A step that is shifted out of the sample gives
/// `initial`, and one that is reset gives zero.
template <class T, class From, class To>
struct staging {
  runs_of<T, To> to;
  runs_of<T, const From> from;
  view<const int, 1> lengths;
  runs_of<T, const T> dropout = {};
  int shift = 0;
  any_view<2> initial = {};
  view<const bool, 2> resets = {};
};

/// The grid is over one outer position, with a row for each step of each sample.
template <class T, class From, class To>
__global__ void __launch_bounds__(tile::run_threads, 4)
    stage_rows(const __grid_constant__ staging<T, From, To> job, const tile::run_grid<run_length<T>> grid) {
  if constexpr (arch::has_sm80) {
    const auto steps = static_cast<int>(job.to.extent(0));
    const auto batch = static_cast<int>(job.to.extent(1));
    const int column = grid.column();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    grid.for_each_row([&](int /*outer*/, int position) {
      const int step = position / batch;
      const int sample = position % batch;
      const int length = job.lengths.data() == nullptr ? steps : clamped(job.lengths(sample), 0, steps);
      const bool has_source = is_inside(step + job.shift, length);
      const auto own = job.from.fetch(step + job.shift, sample, column, step < length && has_source);
      const bool is_reset = job.resets.data() != nullptr && job.resets(step, sample);
      sum_t<T> values[run_length<T>];
      sum_t<T> kept[run_length<T>];
      job.dropout.fetch(step, sample, column, step < length).widen(kept);
      own.widen(values);
#pragma unroll
      for (int i = 0; i < run_length<T>; ++i) {
        if (job.dropout.present()) values[i] *= kept[i];
        if (step < length && !has_source && column + i < job.initial.extent(1))
          values[i] = job.initial.template load<sum_t<T>>(sample, column + i);
        if (is_reset) values[i] = 0;
      }
      job.to.store(step, sample, column, values);
    });
  }
}

/// For `reset_before`: to = sigmoid(of_x + of_h) previous, on [1, positions, units].
template <class G>
__global__ void __launch_bounds__(tile::run_threads)
    reset_states(const runs_of<G, G> to, const runs_of<G, const G> of_x, const runs_of<G, const G> of_h,
                 const runs_of<G, const G> previous, const tile::run_grid<run_length<G>> grid) {
  if constexpr (arch::has_sm80) {
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    grid.for_each_row([&](int /*outer*/, int position) {
      sum_t<G> values[3][run_length<G>];
      of_x.fetch(0, position, grid.column()).widen(values[0]);
      of_h.fetch(0, position, grid.column()).widen(values[1]);
      previous.fetch(0, position, grid.column()).widen(values[2]);
#pragma unroll
      for (int i = 0; i < run_length<G>; ++i)
        values[2][i] *= tile::sigmoid<tile::accuracy::full>(values[0][i] + values[1][i]);
      to.store(0, position, grid.column(), values[2]);
    });
  }
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
