// The elementwise kernels that prepare the operands of a layer's GEMMs, on [steps, batch, width] tensors.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/gru/backward/kernels/cell.cuh>
#include <tileweld/tile/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// For an operator of T, on a tensor of U.
template <class T, class U>
using runs_of = tile::run_access<U, tile::vector_length<T>>;
template <class T>
using row_grid = tile::run_grid<tile::vector_length<T>>;

/// What becomes of a sequence on its way to a GEMM: to[t] = from[t + shift] dropout[t], and zero past a sample's
/// length. A step that is shifted out of the sample gives `initial`, and one that is reset gives zero.
template <class T>
struct staging {
  view<const int, 1> lengths = {};
  runs_of<T, const T> dropout = {};
  int shift = 0;
  any_view<2> initial = {};
  view<const bool, 2> resets = {};
  const gradient_range* range = nullptr;  // if these are gate gradients, which may be in `to` already
};

inline constexpr int staged_rows = 4;

/// The loop is rolled, since it is seldom taken and each load handles every type.
template <class Real, int Length>
TILEWELD_DEVICE void load_initial(Real (&values)[Length], const any_view<2>& initial, int sample, int column) {
#pragma unroll 1
  for (int unit = column; unit < least<index_t>(column + Length, initial.extent(1)); ++unit) {
    const Real value = initial.load<Real>(sample, unit);
#pragma unroll
    for (int i = 0; i < Length; ++i) values[i] = column + i == unit ? value : values[i];
  }
}

/// The grid is over one outer position. Each of its rows stands for `staged_rows` positions, whose loads overlap.
template <class T, class From>
__global__ void __launch_bounds__(tile::run_threads, 2)
    stage_rows(const __grid_constant__ runs_of<T, T> to, const __grid_constant__ runs_of<T, const From> from,
               const __grid_constant__ staging<T> how, const row_grid<T> grid) {
  if constexpr (arch::has_sm80) {
    constexpr int length = tile::vector_length<T>;
    const auto steps = static_cast<int>(to.extent(0));
    const auto batch = static_cast<int>(to.extent(1));
    const int column = grid.column();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (how.range != nullptr && how.range->guess_holds()) return;
    const float scale = how.range == nullptr ? 1 : how.range->scale();
    grid.for_each_row([&](int /*outer*/, int row) {
      int times[staged_rows];
      int samples[staged_rows];
      int ends[staged_rows];
      typename runs_of<T, const From>::fetched runs[staged_rows];
#pragma unroll
      for (int k = 0; k < staged_rows; ++k) {
        const int position = k * ceil_div(steps * batch, staged_rows) + row;
        times[k] = position / batch;
        samples[k] = position % batch;
        ends[k] = how.lengths.data() == nullptr ? steps : clamped(how.lengths(samples[k]), 0, steps);
        runs[k] = from.fetch(times[k] + how.shift, samples[k], column,
                             times[k] < ends[k] && is_inside(times[k] + how.shift, ends[k]));
      }
#pragma unroll
      for (int k = 0; k < staged_rows; ++k) {
        const bool is_live = times[k] < ends[k];
        sum_t<T> values[length];
        runs[k].widen(values);
        if (how.dropout.present()) {
          sum_t<T> kept[length];
          how.dropout.fetch(times[k], samples[k], column, is_live).widen(kept);
#pragma unroll
          for (int i = 0; i < length; ++i) values[i] *= kept[i];
        }
        if (is_live && !is_inside(times[k] + how.shift, ends[k])) load_initial(values, how.initial, samples[k], column);
        const bool is_reset = is_live && how.resets.data() != nullptr && how.resets(times[k], samples[k]);
#pragma unroll
        for (int i = 0; i < length; ++i) values[i] = is_reset ? 0 : values[i] * scale;
        if (times[k] < steps) to.store(times[k], samples[k], column, values);
      }
    });
  }
}

template <class Mark>
__global__ void mark_steps(Mark* to, int steps, int batch, const view<const int, 1> lengths,
                           const view<const bool, 2> resets) {
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for_each_index(index_t{steps} * batch, [&](index_t i) {
    const int time = static_cast<int>(i) / batch;
    const int sample = static_cast<int>(i) % batch;
    const bool is_live = lengths.data() == nullptr || time < lengths(sample);
    to[i] = !is_live ? padding_step : resets.data() != nullptr && resets(time, sample) ? reset_step : plain_step;
  });
}

/// Measures `gradient_range::incoming` for cell blockIdx.y: on the carried gradient, and on a few steps from the first
/// to the last.
template <class T>
__global__ void __launch_bounds__(tile::run_threads) survey_incoming(const __grid_constant__ recurrence<T> all) {
  if constexpr (arch::has_sm80) {
    constexpr int surveyed_steps = 4;
    const cell_walk<T>& cell = all.walks[blockIdx.y];
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    float amax = 0;
    for_each_index(index_t{all.batch} * all.padded, [&](index_t i) {
      const auto sample = static_cast<int>(i / all.padded);
      const auto unit = static_cast<int>(i % all.padded);
      unit_walk<T, 1> own(all, cell, sample, unit, true);
      amax = fmaxf(amax, fabsf(*carried_by(all, cell, sample, unit, carried_state)));
#pragma unroll
      for (int k = 0; k < surveyed_steps; ++k) {
        own.fetch(k * (cell.steps - 1) / (surveyed_steps - 1));
        amax = fmaxf(amax, fabsf(own.terms(0).d_y));
      }
    });
    raise_amax(cell.range->incoming, amax);
  }
}

/// For `reset_before`: to = sigmoid(of_x + of_h + bias) previous, on [1, positions, units]. `of_x` has all gates.
template <class T>
__global__ void __launch_bounds__(tile::run_threads)
    reset_states(const runs_of<T, T> to, const runs_of<T, const T> of_x, const runs_of<T, const T> of_h,
                 const sum_t<T>* bias, const runs_of<T, const T> previous, const row_grid<T> grid) {
  if constexpr (arch::has_sm80) {
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    sum_t<T> values[4][tile::vector_length<T>];
    grid.load_constants(values[3], bias);
    grid.for_each_row([&](int /*outer*/, int position) {
      of_x.fetch(0, position, projection_column(reset_gate, grid.column())).widen(values[0]);
      of_h.fetch(0, position, grid.column()).widen(values[1]);
      previous.fetch(0, position, grid.column()).widen(values[2]);
#pragma unroll
      for (int i = 0; i < tile::vector_length<T>; ++i) {
        // Past a sample's length the state is zero, and the gate may be NaN.
        if (values[2][i] != 0)
          values[2][i] *= tile::sigmoid<tile::accuracy::full>(values[0][i] + values[3][i] + values[1][i]);
      }
      to.store(0, position, grid.column(), values[2]);
    });
  }
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
