// The epilogue as a pass of its own, for what the convolution's cannot do: a sample's bias, the gate, and cutting the
// ends of a transposed convolution.
#pragma once

#include <tileweld/dilated_conv/kernels/schedule.cuh>
#include <tileweld/dilated_conv/problem.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// Its tensors are [batch, length, channels].
template <class T>
struct finishing {
  static constexpr int length = tile::vector_length<T>;

  struct step {
    activation functions[2];  // before and after the addend
    sum_t<T> scale;
    tile::run_access<const T, length> addend;
    tile::run_access<T, length> to;
  };

  tile::run_access<const T, length> sums[2];  // the second are the gates, if there are any
  any_view<2> sample_biases[2];
  sample_lengths lengths;
  int step_count;
  step steps[max_output_steps];
};

template <class T>
__global__ void __launch_bounds__(tile::run_threads, 2)
    finish_sums(const __grid_constant__ finishing<T> job, const tile::run_grid<finishing<T>::length> grid) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    constexpr int length = finishing<T>::length;
    const int channel = grid.column();
    real biases[2][length];
    int held_sample = -1;
    int end = 0;
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const auto prefetch = [&](int sample, int t) {
      job.sums[0].prefetch(sample, t, channel);
      job.sums[1].prefetch(sample, t, channel);
      job.steps[0].addend.prefetch(sample, t, channel);
    };
    grid.for_each_row(prefetch, [&](int sample, int t) {
      if (sample != held_sample) {
        held_sample = sample;
        end = job.lengths.of(sample);
#pragma unroll
        for (int i = 0; i < 2 * length; ++i) {
          const any_view<2>& given = job.sample_biases[i / length];
          const int own = channel + i % length;
          biases[i / length][i % length] = own < given.extent(1) ? given.template load<real>(sample, own) : 0;
        }
      }
      real x[length];
      real other[length];
      job.sums[0].fetch(sample, t, channel, t < end).widen(x);
      job.sums[1].fetch(sample, t, channel, t < end).widen(other);
#pragma unroll
      for (int i = 0; i < length; ++i) {
        x[i] += biases[0][i];
        if (!job.sums[1].present()) continue;
        x[i] = tile::tanh<tile::accuracy::full>(x[i]) * tile::sigmoid<tile::accuracy::full>(other[i] + biases[1][i]);
      }
      // Both halves of each step share one loop, so that the activations are compiled once.
#pragma unroll 1
      for (int half = 0; half < 2 * job.step_count; ++half) {
        const auto& step = job.steps[half / 2];
        tile::activate_each<tile::accuracy::full>(step.functions[half % 2], x);
        if (half % 2 == 0) step.addend.fetch(sample, t, channel, t < end).widen(other);
#pragma unroll
        for (int i = 0; i < length; ++i) x[i] = t >= end ? 0 : half % 2 == 0 ? ::fma(x[i], step.scale, other[i]) : x[i];
        if (half % 2 == 1) step.to.store(sample, t, channel, x);
      }
    });
  }
}

/// The samples' lengths after a stride or `upsample`.
template <class Rule>
__global__ void resample_lengths(const sample_lengths from, const Rule rule, const view<int, 1> to) {
  for_each_index(to.size(), [&](index_t i) { to(i) = static_cast<int>(rule.of(from.of(static_cast<int>(i)))); });
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
