// Where the terms of a filter's gradient come from, and how many are added up in one place. It runs without a GPU.
#pragma once

#include <tileweld/core/config.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// To hold one spectrum in shared memory while the other is made again saves 16 bytes of traffic for each point, but
/// leaves room for fewer rows.
inline bool pays_to_hold(int resident_rows, int rows_without) { return 3 * resident_rows >= 2 * rows_without; }

/// A divisor of `filter_rows`. More turns leave fewer sums to write and read again, and a longer last wave.
inline int choose_summed_rows(index_t rows, index_t filter_rows, int resident_rows, bool holds) {
  // Beside held spectra, 8 are up to 2% faster than 4 on an H100. Beside saved ones they are 3 to 6% slower at 16384
  // points.
  const int most = holds ? 8 : 4;
  // To write a sum and read it again, as a part of a row's time. On an H200, at 1024 points, reading all takes 101 us
  // and the rows 413.
  constexpr double sum_cost = 0.4;
  int best = 1;
  double least_time = 0;
  for (int turns = 1; turns <= most; ++turns) {
    const index_t teams = rows / turns;
    const double time =
        static_cast<double>(round_up(teams, resident_rows) * turns) + sum_cost * static_cast<double>(teams);
    if (filter_rows % turns == 0 && (turns == 1 || time < least_time)) best = turns, least_time = time;
  }
  return best;
}

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
