// How many rows add up their terms of a filter's gradient in one place. It runs without a GPU.
#pragma once

#include <tileweld/core/config.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// A divisor of `filter_rows`. More turns leave fewer sums to write and read again, and a longer last wave.
inline int choose_summed_rows(index_t rows, index_t filter_rows, int resident_rows) {
  constexpr int most = 4;  // on an H200, 8 are no faster at 1024 and 4096 points, and 3% slower at 16384
  // To write a sum and read it again, as a part of a row's time. There, at 1024 points, reading all takes 101 us and
  // the rows 413.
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
