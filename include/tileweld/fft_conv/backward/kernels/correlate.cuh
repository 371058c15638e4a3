// The gradient of a short filter, tap by tap: the sum over t of d[t] w[t + lead - k].
//
// A block takes some of one channel's tiles, with d and w in shared memory. A thread has 8 taps in registers, and takes
// them over runs of 8 positions.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/fft_conv/backward/kernels/inputs.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

inline constexpr int correlate_threads = 256;
inline constexpr int tap_run = 8;
inline constexpr int correlate_tile = correlate_threads * tap_run;
inline constexpr int block_taps = correlate_threads / warp_size * tap_run;  // where each warp has a run of its own

template <class Real>
struct correlate_work {
  int taps;
  int lead;
  int slices;          // blocks for each channel
  int runs;            // of taps in a block: a power of two
  view<Real, 2> sums;  // [channels * slices, taps]
};

/// By the whole block: `count` inputs from position `first` on. It may write a run's length before and after them.
template <class T>
TILEWELD_DEVICE void fill_tile(sum_t<T>* to, const launched_call<T>& x, const row_place& row, int first, int count) {
  constexpr int width = tile::vector_length<T>;
  const int shift = shift_at(x, row, first);
#pragma unroll 1
  for (int at = static_cast<int>(threadIdx.x) * width - shift; at < count; at += correlate_threads * width) {
    sum_t<T> values[width];
    load_inputs(values, x, row, first + at);
    if (shift == 0) {
      tile::store_vector(to + at, values);
    } else {
#pragma unroll
      for (int i = 0; i < width; ++i) to[at + i] = values[i];
    }
  }
}

/// d and w are what `input_at` gives for the two calls.
template <class T>
__global__ void __launch_bounds__(correlate_threads, 2)
    correlate_kernel(const __grid_constant__ launched_call<T> of_d, const __grid_constant__ launched_call<T> of_w,
                     const correlate_work<sum_t<T>> work) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    constexpr int warps = correlate_threads / warp_size;
    __shared__ tile::vector<real, 2 * correlate_tile + block_taps + 4 * tap_run> tiles_with_margins;
    real* const d = tiles_with_margins.items + tap_run;
    real* const w = d + correlate_tile + 2 * tap_run;
    __shared__ real totals[warps][tap_run];
    const auto thread = static_cast<int>(threadIdx.x);
    const int team = correlate_threads / work.runs;  // the threads of one run of taps
    const int reach = work.runs * tap_run;
    const int first_tap = static_cast<int>(blockIdx.y) * block_taps;
    const int tiles = ceil_div(of_d.length(), correlate_tile);
    const unsigned batch = of_d.batch.value();

    real sums[tap_run] = {};
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for (index_t unit = blockIdx.x % work.slices; unit < index_t{batch} * tiles; unit += work.slices) {
      const row_place row(of_d, blockIdx.x / work.slices * batch + static_cast<unsigned>(unit / tiles));
      const int start = static_cast<int>(unit % tiles) * correlate_tile;
      const int count = round_up(clamped(row.length - start, 0, correlate_tile), tap_run);
      if (const index_t next = unit + work.slices; next < index_t{batch} * tiles) {
        const row_place ahead(of_d, blockIdx.x / work.slices * batch + static_cast<unsigned>(next / tiles));
        const int t = least(static_cast<int>(next % tiles) * correlate_tile + thread * tap_run, of_d.length() - 1);
        arch::prefetch_to_l2(&of_d.value.data(ahead.sample, ahead.channel, t));
        arch::prefetch_to_l2(&of_w.value.data(ahead.sample, ahead.channel, t));
      }
      __syncthreads();
      fill_tile(d, of_d, row, start, count);
      fill_tile(w, of_w, row, start + work.lead - first_tap - (reach - 1), count + reach - 1);
      __syncthreads();
      for (int at = thread % team * tap_run; at < count; at += team * tap_run) {
        real own[tap_run];
        real window[2 * tap_run];
        tile::load_vector(own, d + at);
        tile::load_vector(window, w + at + reach - (thread / team + 1) * tap_run);
#pragma unroll
        for (int i = 0; i < tap_run; ++i) {
#pragma unroll
          for (int k = 0; k < tap_run; ++k) sums[k] += own[i] * window[i + tap_run - 1 - k];
        }
      }
    }

#pragma unroll
    for (int k = 0; k < tap_run; ++k) {
      const real total = tile::sum_to_first_lane(sums[k]);
      if (arch::lane_index() == 0) totals[thread / warp_size][k] = total;
    }
    __syncthreads();
    if (thread >= reach || first_tap + thread >= work.taps) return;
    real total = 0;
    for (int warp = 0; warp < team / warp_size; ++warp)
      total += totals[thread / tap_run * (team / warp_size) + warp][thread % tap_run];
    work.sums(blockIdx.x, first_tap + thread) = total;
  }
}

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
