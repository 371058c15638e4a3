// The three elementwise passes of a block's backward pass, between the caller's tensors and the order of plan.cuh.
// All tensors here are [batch, steps or rows, channels]. Nothing is read past a sample's end.
#pragma once

#include <tileweld/dilated_conv/backward/kernels/norms.cuh>
#include <tileweld/dilated_conv/backward/plan.cuh>
#include <tileweld/tile/run_column.cuh>
#include <tileweld/training/kernels/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

using tile::run_threads;
using training::run_length;

/// On a multiprocessor at once. It divides `most_bands`.
inline constexpr int pass_blocks = 2;

template <class T>
using pass_grid = tile::run_grid<run_length<T>, 4>;

/// The rows whose loads a thread has in flight: as many as its registers hold.
template <class T, bool Whole>
inline constexpr int pass_batch = Whole || run_length<T> <= 4 ? 4 : 2;

/// For an operator of T, in a tensor of U. The backward pass's own tensors have whole runs.
template <class T, class U, bool Whole = true>
using column_of = tile::run_column<U, run_length<T>, Whole>;

/// A tensor that takes a gradient: the caller's, or a stack's between two stages.
template <class T, class D>
struct gradient_target {
  view<D, 3> tensor;
  bool adds = false;

  /// Spoils `gradient`.
  template <bool Whole>
  TILEWELD_DEVICE void store(int sample, int step, int column, sum_t<T> (&gradient)[run_length<T>]) const {
    const column_of<T, D, Whole> own(tensor, column);
    if (adds) {
      sum_t<T> earlier[run_length<T>];
      own.fetch(sample, step).widen(earlier);
#pragma unroll
      for (int i = 0; i < run_length<T>; ++i) gradient[i] += earlier[i];
    }
    own.store(sample, step, gradient);
  }
};

template <class T, class D>
struct output_pass {
  using gradient = tile::gradient_t<T>;

  phase_order order;
  sample_lengths lengths;
  int steps;
  view<const T, 3> d_output;
  sum_t<T> output_scale;
  view<const gradient, 3> d_result;  // from later stages
  view<const T, 3> summed;           // what `last` was applied to, if it is an activation
  activation last;
  view<const T, 3> normed;  // likewise for `after`
  activation after;
  gradient_target<T, D> d_residual;
  view<gradient, 3> d_normed;
  bool rounds_to_tf32;
  view<sum_t<T>, 3> sums;
};

template <bool Whole, class T, class D>
TILEWELD_DEVICE void take_through_output(const output_pass<T, D>& pass, const pass_grid<T>& grid,
                                         sum_t<T> (&sums)[run_length<T>]) {
  constexpr int length = run_length<T>;
  using real = sum_t<T>;
  using gradient_t = tile::gradient_t<T>;
  const int column = grid.column();
  const column_of<T, const T, Whole> d_output(pass.d_output, column);
  const column_of<T, const gradient_t> d_result(pass.d_result, column);
  const column_of<T, const T> summed(pass.summed, column);
  const column_of<T, const T> normed(pass.normed, column);
  struct fetched {
    phase_order::place at;
    typename column_of<T, const T, Whole>::fetched d_output;
    tile::fetched_vector<gradient_t, length> d_result;
    tile::fetched_vector<T, length> normed;
  };
  const auto fetch = [&](int sample, int index) {
    const phase_order::place at = pass.order.nth(index);
    const bool is_live = at.step < pass.lengths.of(sample);
    return fetched{at, d_output.fetch(sample, at.step, is_live), d_result.fetch(sample, at.step, is_live),
                   normed.fetch(sample, at.step, is_live)};
  };
  grid.template for_each_batch<pass_batch<T, Whole>>(fetch, [&](int sample, int /*index*/, const fetched& own) {
    const int step = own.at.step;
    real gradient[length];
    real other[length];
    own.d_output.widen(gradient);
    own.d_result.widen(other);
#pragma unroll
    for (int i = 0; i < length; ++i) gradient[i] = pass.output_scale * gradient[i] + other[i];
    const auto through = [&](const activation& function, const tile::fetched_vector<T, length>& inputs) {
      real slopes[length];
      inputs.widen(other);
      tile::differentiate(function, other, slopes);
#pragma unroll
      for (int i = 0; i < length; ++i) gradient[i] *= slopes[i];
    };
    if (summed.present()) through(pass.last, summed.fetch(sample, step, step < pass.lengths.of(sample)));
    if (pass.d_residual.tensor.data() != nullptr && step < pass.steps) {
#pragma unroll
      for (int i = 0; i < length; ++i) other[i] = gradient[i];
      pass.d_residual.template store<Whole>(sample, step, column, other);
    }
    if (normed.present()) through(pass.after, own.normed);
#pragma unroll
    for (int i = 0; i < length; ++i) {
      sums[i] += gradient[i];
      if constexpr (std::is_same_v<gradient_t, float>) {
        if (pass.rounds_to_tf32) gradient[i] = __uint_as_float(arch::pack_tf32<false>(gradient[i]));
      }
    }
    column_of<T, gradient_t>(pass.d_normed, column).store(sample, own.at.row, gradient);
  });
}

/// Takes y's gradient back through `last`, the residual and `after`. `has_whole_runs` is of the tensors that may be the
/// caller's, as in the other passes.
template <class T, class D>
__global__ void __launch_bounds__(run_threads, pass_blocks)
    through_output(const __grid_constant__ output_pass<T, D> pass, bool has_whole_runs, const pass_grid<T> grid) {
  if constexpr (arch::has_sm80) {
    sum_t<T> sums[run_length<T>] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    tile::with_runs(has_whole_runs, [&](auto whole) { take_through_output<decltype(whole)::value>(pass, grid, sums); });
    grid.store_sums(pass.sums, 0, sums);
  }
}

template <class T>
struct input_pass {
  phase_order order;
  sample_lengths lengths;
  int left;
  view<const T, 3> x;
  saved_norm<sum_t<T>> norm;
  activation before;
  view<const tile::gradient_t<T>, 3> d_activated;
};

/// One thread's channels of the input norm.
template <class T, bool Whole>
class input_channels {
  using real = sum_t<T>;
  static constexpr int length = run_length<T>;

 public:
  TILEWELD_DEVICE input_channels(const input_pass<T>& pass, int column)
      : pass_(pass), x_(pass.x, column), d_activated_(pass.d_activated, column) {
#pragma unroll
    for (int i = 0; i < length; ++i) {
      const auto constant = [&](const real* from) { return column + i < pass.x.extent(2) ? from[column + i] : 0; };
      origin_[i] = constant(pass.norm.origin), scale_[i] = constant(pass.norm.scale),
      shift_[i] = constant(pass.norm.shift);
    }
  }

  struct fetched {
    typename column_of<T, const T, Whole>::fetched x;
    tile::fetched_vector<tile::gradient_t<T>, length> d_activated;
    bool is_live;
  };

  /// All are zero where the step is not live.
  struct values {
    real deviation[length];  // x - origin
    real activated[length];
    real gradient[length];  // after the norm

    /// See `batch_sums::of_input`.
    TILEWELD_DEVICE void add_to(real (&sums)[length], real (&moments)[length]) const {
#pragma unroll
      for (int i = 0; i < length; ++i) sums[i] += gradient[i], moments[i] += gradient[i] * deviation[i];
    }
  };

  TILEWELD_DEVICE fetched fetch(int sample, int step, int row) const {
    const bool is_live = is_inside(step, pass_.lengths.of(sample));
    return {x_.fetch(sample, step, is_live), d_activated_.fetch(sample, row, is_live && row >= 0), is_live};
  }

  TILEWELD_DEVICE values of(const fetched& given) const { return given.is_live ? of_live(given) : values{}; }

  /// `Short` is for functions that are linear in parts.
  template <bool Short = false>
  TILEWELD_DEVICE values of_live(const fetched& given) const {
    values own;
    real slopes[length];
    given.x.widen(own.deviation);
    given.d_activated.widen(own.gradient);
#pragma unroll
    for (int i = 0; i < length; ++i) {
      own.deviation[i] -= origin_[i];
      own.activated[i] = own.deviation[i] * scale_[i] + shift_[i];
    }
    tile::differentiate<Short>(pass_.before, own.activated, slopes);
#pragma unroll
    for (int i = 0; i < length; ++i) own.gradient[i] *= slopes[i];
    return own;
  }

  TILEWELD_DEVICE real scale(int i) const { return scale_[i]; }

 private:
  const input_pass<T>& pass_;
  column_of<T, const T, Whole> x_;
  column_of<T, const tile::gradient_t<T>> d_activated_;
  real origin_[length];
  real scale_[length];
  real shift_[length];
};

/// Writes the activated input for the weights' gradient, and gathers `batch_sums::of_input`.
template <class T>
__global__ void __launch_bounds__(run_threads, pass_blocks)
    activate_input(const __grid_constant__ input_pass<T> pass,
                   const __grid_constant__ view<tile::gradient_t<T>, 3> activated, const view<sum_t<T>, 3> partials,
                   bool has_whole_runs, const pass_grid<T> grid) {
  if constexpr (arch::has_sm80) {
    sum_t<T> sums[2][run_length<T>] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    tile::with_runs(has_whole_runs, [&](auto whole) {
      const input_channels<T, decltype(whole)::value> channels(pass, grid.column());
      const column_of<T, tile::gradient_t<T>> to(activated, grid.column());
      const auto fetch = [&](int sample, int index) {
        const phase_order::place at = pass.order.nth(index);
        return channels.fetch(sample, at.step - pass.left, at.row);
      };
      grid.template for_each_batch<pass_batch<T, decltype(whole)::value>>(
          fetch, [&](int sample, int index, const auto& given) {
            const auto own = channels.of(given);
            to.store(sample, pass.order.nth(index).row, own.activated);
            own.add_to(sums[0], sums[1]);
          });
    });
    grid.store_sums(partials, 0, sums[0]);
    grid.store_sums(partials, 1, sums[1]);
  }
}

/// y's gradient, where it reaches x unchanged through the residual: from step `crop` of x on.
template <class T>
struct shortcut {
  view<const T, 3> d_y;
  sample_lengths lengths;
  int crop = 0;
};

/// Takes the activated input's gradient back through `before` and the norm.
template <class T, class D>
__global__ void __launch_bounds__(run_threads, pass_blocks)
    through_input(const __grid_constant__ input_pass<T> pass, const __grid_constant__ batch_sums<sum_t<T>> sums,
                  const __grid_constant__ shortcut<T> residual, const __grid_constant__ gradient_target<T, D> d_x,
                  bool has_whole_runs, const pass_grid<T> grid) {
  if constexpr (arch::has_sm80) {
    constexpr int length = run_length<T>;
    // Registers would not hold these beside the norm and the rows in flight.
    __shared__ tile::vector<sum_t<T>, length> held[2][warp_size];
    const int run = grid.position() % grid.across();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (grid.position() == run) {
      grid.load_constants(held[0][run].items, sums.constant);
      grid.load_constants(held[1][run].items, sums.slope);
    }
    __syncthreads();
    tile::with_runs(has_whole_runs, [&](auto whole) {
      using channels_t = input_channels<T, decltype(whole)::value>;
      using d_y_t = column_of<T, const T, decltype(whole)::value>;
      const channels_t channels(pass, grid.column());
      const d_y_t d_y(residual.d_y, grid.column());
      struct fetched {
        typename channels_t::fetched input;
        typename d_y_t::fetched d_y;
      };
      const auto fetch = [&](int sample, int step) {
        const int cropped = step - residual.crop;
        return fetched{channels.fetch(sample, step, pass.order.of_step(step + pass.left).row),
                       d_y.fetch(sample, cropped, is_inside(cropped, residual.lengths.of(sample)))};
      };
      constexpr int batch = length > 4 ? 2 : 4;  // it has more constants than the others
      grid.template for_each_batch<batch>(fetch, [&](int sample, int step, const fetched& given) {
        const auto own = channels.of(given.input);
        sum_t<T> gradient[length];
        sum_t<T> constant[length];
        sum_t<T> slope[length];
        given.d_y.widen(gradient);
        tile::load_vector(constant, held[0][run].items);
        tile::load_vector(slope, held[1][run].items);
#pragma unroll
        for (int i = 0; i < length; ++i) {
          if (given.input.is_live)
            gradient[i] += channels.scale(i) * own.gradient[i] - (constant[i] + slope[i] * own.deviation[i]);
        }
        d_x.template store<decltype(whole)::value>(sample, step, grid.column(), gradient);
      });
    });
  }
}

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
