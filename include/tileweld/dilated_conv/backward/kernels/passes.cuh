// The three elementwise passes of a block's backward pass, between the caller's tensors and the order of plan.cuh.
// All tensors here are [batch, steps or rows, channels]. Nothing is read past a sample's end.
#pragma once

#include <tileweld/dilated_conv/backward/kernels/norms.cuh>
#include <tileweld/dilated_conv/backward/plan.cuh>
#include <tileweld/training/kernels/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

using tile::run_threads;
using training::run_length;
using training::runs_of;

/// On a multiprocessor at once. It divides `most_bands`.
template <class T>
inline constexpr int pass_blocks = std::is_same_v<tile::gradient_t<T>, float> ? 4 : 2;

/// A tensor that takes a gradient: the caller's, or a stack's between two stages.
template <class T, class D>
struct gradient_target {
  runs_of<T, D> tensor;
  bool adds = false;

  TILEWELD_DEVICE void store(int sample, int step, int column, const sum_t<T> (&gradient)[run_length<T>]) const {
    sum_t<T> total[run_length<T>];
    tensor.fetch(sample, step, column, adds).widen(total);
#pragma unroll
    for (int i = 0; i < run_length<T>; ++i) total[i] += gradient[i];
    tensor.store(sample, step, column, total);
  }
};

template <class T, class D>
struct output_pass {
  using gradient = tile::gradient_t<T>;

  phase_order order;
  sample_lengths lengths;
  int steps;
  runs_of<T, const T> d_output;
  sum_t<T> output_scale;
  runs_of<T, const gradient> d_result;  // from later stages
  runs_of<T, const T> summed;           // what `last` was applied to, if it is an activation
  activation last;
  runs_of<T, const T> normed;  // likewise for `after`
  activation after;
  gradient_target<T, D> d_residual;
  runs_of<T, gradient> d_normed;
  view<sum_t<T>, 3> sums;
};

/// Takes y's gradient back through `last`, the residual and `after`.
template <class T, class D>
__global__ void __launch_bounds__(run_threads, pass_blocks<T>)
    through_output(const __grid_constant__ output_pass<T, D> pass, const tile::run_grid<run_length<T>> grid) {
  if constexpr (arch::has_sm80) {
    constexpr int length = run_length<T>;
    using real = sum_t<T>;
    const int column = grid.column();
    real sums[length] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    const auto prefetch = [&](int sample, int index) {
      pass.d_output.prefetch(sample, pass.order.nth(index).step, column);
    };
    grid.for_each_row(prefetch, [&](int sample, int index) {
      const phase_order::place at = pass.order.nth(index);
      const bool is_live = at.step < pass.lengths.of(sample);
      const auto own = pass.d_output.fetch(sample, at.step, column, is_live);
      const auto later = pass.d_result.fetch(sample, at.step, column, is_live);
      real gradient[length];
      real other[length];
      own.widen(gradient);
      later.widen(other);
#pragma unroll
      for (int i = 0; i < length; ++i) gradient[i] = pass.output_scale * gradient[i] + other[i];
      const auto through = [&](const activation& function, const runs_of<T, const T>& inputs) {
        if (!inputs.present()) return;
        real slopes[length];
        inputs.fetch(sample, at.step, column, is_live).widen(other);
        tile::differentiate(function, other, slopes);
#pragma unroll
        for (int i = 0; i < length; ++i) gradient[i] *= slopes[i];
      };
      through(pass.last, pass.summed);
      if (pass.d_residual.tensor.present() && at.step < pass.steps)
        pass.d_residual.store(sample, at.step, column, gradient);
      through(pass.after, pass.normed);
      pass.d_normed.store(sample, at.row, column, gradient);
#pragma unroll
      for (int i = 0; i < length; ++i) sums[i] += gradient[i];
    });
    grid.store_sums(pass.sums, 0, sums);
  }
}

template <class T>
struct input_pass {
  phase_order order;
  sample_lengths lengths;
  int left;
  runs_of<T, const T> x;
  saved_norm<sum_t<T>> norm;
  activation before;
  runs_of<T, const tile::gradient_t<T>> d_activated;
};

/// One thread's channels of the input norm.
template <class T>
class input_channels {
  using real = sum_t<T>;
  static constexpr int length = run_length<T>;

 public:
  TILEWELD_DEVICE input_channels(const input_pass<T>& pass, const tile::run_grid<length>& grid)
      : pass_(pass), column_(grid.column()) {
    grid.load_constants(origin_, pass.norm.origin);
    grid.load_constants(scale_, pass.norm.scale);
    grid.load_constants(shift_, pass.norm.shift);
  }

  /// All are zero where the step is not live.
  struct values {
    real deviation[length];  // x - origin
    real activated[length];
    real gradient[length];  // after the norm
  };

  TILEWELD_DEVICE void prefetch(int sample, int step, int row) const {
    pass_.x.prefetch(sample, step, column_);
    pass_.d_activated.prefetch(sample, row, column_);
  }

  TILEWELD_DEVICE values at(int sample, int step, int row, bool is_live) const {
    const auto d_activated = pass_.d_activated.fetch(sample, row, column_, is_live && row >= 0);
    const auto x = pass_.x.fetch(sample, step, column_, is_live);
    values own{};
    if (!is_live) return own;
    real slopes[length];
    x.widen(own.deviation);
    d_activated.widen(own.gradient);
#pragma unroll
    for (int i = 0; i < length; ++i) {
      own.deviation[i] -= origin_[i];
      own.activated[i] = own.deviation[i] * scale_[i] + shift_[i];
    }
    tile::differentiate(pass_.before, own.activated, slopes);
#pragma unroll
    for (int i = 0; i < length; ++i) own.gradient[i] *= slopes[i];
    return own;
  }

  TILEWELD_DEVICE real scale(int i) const { return scale_[i]; }

 private:
  const input_pass<T>& pass_;
  int column_;
  real origin_[length];
  real scale_[length];
  real shift_[length];
};

/// Writes the activated input for the weights' gradient, and gathers `batch_sums::of_input`.
template <class T>
__global__ void __launch_bounds__(run_threads, pass_blocks<T>)
    activate_input(const __grid_constant__ input_pass<T> pass, const runs_of<T, tile::gradient_t<T>> activated,
                   const view<sum_t<T>, 3> partials, const tile::run_grid<run_length<T>> grid) {
  if constexpr (arch::has_sm80) {
    sum_t<T> sums[2][run_length<T>] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    const input_channels<T> channels(pass, grid);
    const auto prefetch = [&](int sample, int index) {
      const phase_order::place at = pass.order.nth(index);
      channels.prefetch(sample, at.step - pass.left, at.row);
    };
    grid.for_each_row(prefetch, [&](int sample, int index) {
      const phase_order::place at = pass.order.nth(index);
      const int step = at.step - pass.left;
      const auto own = channels.at(sample, step, at.row, is_inside(step, pass.lengths.of(sample)));
      activated.store(sample, at.row, grid.column(), own.activated);
#pragma unroll
      for (int i = 0; i < run_length<T>; ++i) {
        sums[0][i] += own.gradient[i];
        sums[1][i] += own.gradient[i] * own.deviation[i];
      }
    });
    grid.store_sums(partials, 0, sums[0]);
    grid.store_sums(partials, 1, sums[1]);
  }
}

/// y's gradient, where it reaches x unchanged through the residual: from step `crop` of x on.
template <class T>
struct shortcut {
  runs_of<T, const T> d_y;
  sample_lengths lengths;
  int crop = 0;
};

/// Takes the activated input's gradient back through `before` and the norm.
template <class T, class D>
__global__ void __launch_bounds__(run_threads, pass_blocks<T>)
    through_input(const __grid_constant__ input_pass<T> pass, const __grid_constant__ batch_sums<sum_t<T>> sums,
                  const __grid_constant__ shortcut<T> residual, const __grid_constant__ gradient_target<T, D> d_x,
                  const tile::run_grid<run_length<T>> grid) {
  if constexpr (arch::has_sm80) {
    constexpr int length = run_length<T>;
    sum_t<T> constant[length];
    sum_t<T> slope[length];
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    const input_channels<T> channels(pass, grid);
    grid.load_constants(constant, sums.constant);
    grid.load_constants(slope, sums.slope);
    const auto prefetch = [&](int sample, int step) {
      channels.prefetch(sample, step, pass.order.of_step(step + pass.left).row);
      residual.d_y.prefetch(sample, step - residual.crop, grid.column());
    };
    grid.for_each_row(prefetch, [&](int sample, int step) {
      const bool is_live = step < pass.lengths.of(sample);
      const auto d_y = residual.d_y.fetch(sample, step - residual.crop, grid.column(),
                                          is_inside(step - residual.crop, residual.lengths.of(sample)));
      const auto own = channels.at(sample, step, pass.order.of_step(step + pass.left).row, is_live);
      sum_t<T> gradient[length];
      d_y.widen(gradient);
#pragma unroll
      for (int i = 0; i < length; ++i) {
        if (is_live) gradient[i] += channels.scale(i) * own.gradient[i] - (constant[i] + slope[i] * own.deviation[i]);
      }
      d_x.store(sample, step, grid.column(), gradient);
    });
  }
}

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
