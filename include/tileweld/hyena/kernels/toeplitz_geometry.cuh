// The schedule of a long convolution as a Toeplitz product, which beats the FFT on short rows when many samples share
// each filter. All of it runs without a GPU.
//
// Time is cut into spans of 64. With T_d[m, k] = filter[64 d + m - k], span j of a result is the sum over d of T_d
// times span j - d of the input. A sheet holds the spans of a few samples of one channel as columns, sample fastest, so
// that going back d spans is a shift by whole columns.
#pragma once

#include <tileweld/core/config.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::toeplitz {

inline constexpr int span = 64;
inline constexpr int sheet_columns = 512;
inline constexpr int chunk_columns = 64;  // of one product
inline constexpr int task_columns = 2 * chunk_columns;
inline constexpr int fewest_samples = 8;  // in a sheet: one swizzle pattern
inline constexpr int max_length = sheet_columns / fewest_samples * span;

/// Word i of a channel's table holds taps i - span and i - span - 1.
TILEWELD_HOST_DEVICE constexpr int table_words(int diagonals) { return (diagonals + 1) * span; }

struct schedule {
  int samples = 0;  // of a sheet; 0 where the FFT is faster
  int spans = 0;
  int diagonals = 0;  // the T_d that are not zero

  TILEWELD_HOST_DEVICE int columns() const { return spans * samples; }
  TILEWELD_HOST_DEVICE int tasks() const { return ceil_div(columns(), task_columns); }
  /// Tasks are counted off from the last column, so the first may start before the sheet does.
  TILEWELD_HOST_DEVICE int end_of(int task) const { return columns() - (tasks() - 1 - task) * task_columns; }

  /// The products that a chunk needs: those that reach back no further than the start of the row.
  TILEWELD_HOST_DEVICE int diagonals_of(int chunk_end) const {
    return chunk_end > 0 ? least(ceil_div(chunk_end, samples), diagonals) : 0;
  }

  index_t sheet_cycles() const {
    constexpr int product_cycles = 128;
    constexpr int fewest_products = 8;  // below which a chunk's trip through memory takes longer
    index_t products = 0;
    for (int end = columns(); end > 0; end -= chunk_columns) products += greatest(diagonals_of(end), fewest_products);
    return products * product_cycles;
  }
};

constexpr int diagonals_for(index_t taps, index_t length) {
  return static_cast<int>(least(ceil_div(taps + span - 1, span), ceil_div(length, span)));
}

inline schedule choose_schedule(index_t batch, index_t length, index_t taps, index_t channels, int multiprocessors) {
  // The FFT's cost, in the time of a cycle of `sheet_cycles`: the two kernels were measured to tie at 3001 points.
  constexpr double fft_cycles_per_point = 0.75;
  constexpr int fft_points_step = 256;
  constexpr double fft_extra_latency = 4000;
  const index_t fft_points = batch * channels * round_up(length, fft_points_step);
  double best_cycles = fft_cycles_per_point * static_cast<double>(fft_points) / multiprocessors + fft_extra_latency;
  schedule best;
  const auto spans = static_cast<int>(ceil_div(length, span));
  for (int samples = fewest_samples; samples <= task_columns && samples * spans <= sheet_columns; samples *= 2) {
    const schedule next{samples, spans, diagonals_for(taps, length)};
    const index_t waves = ceil_div(ceil_div(batch, samples) * channels, multiprocessors);
    if (const auto cycles = static_cast<double>(waves * next.sheet_cycles()); cycles <= best_cycles) {
      best = next;
      best_cycles = cycles;
    }
  }
  return best;
}

}  // namespace detail::hyena::toeplitz
TILEWELD_END_NAMESPACE
