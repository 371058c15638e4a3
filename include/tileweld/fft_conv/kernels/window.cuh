// The FFT convolution in float of a filter that is much shorter than its rows, by overlapping windows.
//
// Modulo x^1024 - i, a window of 2048 reals is 1024 points, with its second half as their imaginary parts. So is the
// result, but for the filter's reach at either end, where it wraps around.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/fft_conv/kernels/io.cuh>
#include <tileweld/fft_conv/kernels/skips.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int window_warps = 4;

struct window_work {
  window_reach reach;
  divisor windows;  // of a row
};

/// A window in 32 lines, with its first half in their first halves. Floats are counted from `origin` on.
struct window_lines {
  static constexpr bool is_linear = false;
  lines tile;
  int origin = 0;

  TILEWELD_DEVICE float* real(unsigned i) const {
    i += origin;
    return tile.real(i % warp_points) + i / warp_points * line_points;
  }

  TILEWELD_DEVICE void read_column(complex (&column)[line_points], int /*first*/, int index) const {
#pragma unroll
    for (int n = 0; n < line_points; ++n)
      column[n] = {tile.at<float>(n, index), tile.at<float>(n, line_points + index)};
  }

  TILEWELD_DEVICE void write_column(const complex (&column)[line_points], int /*first*/, int index) const {
    __syncwarp();  // a lane's reals lie over other lanes' points
#pragma unroll
    for (int n = 0; n < line_points; ++n) {
      tile.at<float>(n, index) = column[n].re;
      tile.at<float>(n, line_points + index) = column[n].im;
    }
  }
};

/// A warp owns one window, in shared memory of its own. Warps never meet.
template <class T>
__global__ void __launch_bounds__(window_warps* warp_size, 4)
    window_kernel(const __grid_constant__ launched_call<T> x, const __grid_constant__ float_filters filters,
                  const window_work work) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const int warp = arch::warp_index();
    const lines tile = lines{arch::dynamic_shared<float>()} + warp * warp_size;
    const auto unit = [&] { return arch::fresh_block_index() * window_warps + warp; };
    const auto row = [&] { return row_place(x, work.windows.quotient(unit())); };
    const auto mover_of = [&](int origin, int points) {
      const int start = static_cast<int>(work.windows.remainder(unit())) * work.reach.outputs - work.reach.before;
      return mover_for<in_flight<8, line_points, 1>>(x, row(), window_lines{tile, origin},
                                                     window_map{start + origin, points},
                                                     arch::fresh_thread_index() % warp_size, warp_size);
    };
    const auto outputs = [&] { return mover_of(work.reach.before, work.reach.outputs); };

    mover_of(0, window_points).load();
    outputs().prefetch_post_gates();
    __syncwarp();
    float_warp<line_points, false> points(tile, row_angle);
    points.convolve(window_lines{tile}, filters.step_of<false>(row()), 0);
    __syncwarp();
    const float late_skip = filters.late_skips == nullptr ? 0 : filters.late_skips[row().channel];
    if (late_skip != 0) {
      outputs().add_inputs(late_skip);
      __syncwarp();
    }
    outputs().store();
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
