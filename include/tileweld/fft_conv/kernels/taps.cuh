// A short filter applied as conv1d does it: in float, oldest input first, and touching nothing outside its reach.
#pragma once

#include <tileweld/fft_conv/kernels/geometry.cuh>
#include <tileweld/fft_conv/kernels/shifted.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// The most taps that one window of inputs in registers serves. Fewer take fewer registers, and more loads.
inline constexpr int max_tap_batch = 16;

/// sums[i] += table[c] input[c + i], for the entries c from `first`, at least 1, to below `last`. `read(run, c)` gives
/// the Batch inputs from c on, which is a multiple of Batch. The table's batches start one further on, where it is
/// aligned, so that a causal filter ends with one. Both are read in whole batches, but no product is formed outside the
/// range, so whatever lies there, a NaN too, does no harm.
template <int Batch = max_tap_batch, class Read>
TILEWELD_DEVICE void add_taps(float (&sums)[line_points], const float* table, int first, int last, const Read& read) {
#pragma unroll 1
  for (int start = (first - 1) & -Batch; start + 1 < last; start += Batch) {
    float window[1 + line_points / Batch][Batch];
#pragma unroll
    for (int i = 0; i < Batch + line_points; i += Batch) read(window[i / Batch], start + i);
    const auto add_batch = [&](const auto& wanted) {
#pragma unroll
      for (int quad = 1; quad <= Batch; quad += quad_floats) {
        float taps[quad_floats];
        tile::load_vector(taps, table + start + quad);
#pragma unroll
        for (int c = quad; c < quad + quad_floats; ++c) {
          if (!wanted(start + c)) continue;
#pragma unroll
          for (int i = 0; i < line_points; ++i) {
            sums[i] = fmaf(taps[c - quad], window[(c + i) / Batch][(c + i) % Batch], sums[i]);
          }
        }
      }
    };
    if (start + 1 >= first && start + Batch < last) {
      add_batch([](int /*entry*/) { return true; });
    } else {
      add_batch([&](int entry) { return is_inside(entry - first, last - first); });
    }
  }
}

/// The taps within `reach`, and then the skip.
template <int Batch, class Read>
TILEWELD_DEVICE void add_filter(float (&sums)[line_points], const float* table, const direct_reach& reach, float skip,
                                const Read& read) {
  add_taps<Batch>(sums, table, reach.first, reach.last, read);
  if (skip == 0) return;
#pragma unroll
  for (int i = 0; i < line_points; i += direct_reach::step) {
    float run[direct_reach::step];
    read(run, reach.before + i);
#pragma unroll
    for (int k = 0; k < direct_reach::step; ++k) sums[i + k] = fmaf(skip, run[k], sums[i + k]);
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
