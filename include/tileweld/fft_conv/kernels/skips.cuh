// Where the transform in float adds the skip connection.
//
// A skip is an impulse, so it costs nothing as a constant in the spectrum. But there it makes rounding noise in
// proportion to its size, all along the row. One that outweighs its filter is therefore added late, to the result.
#pragma once

#include <tileweld/fft_conv/kernels/rows.cuh>
#include <tileweld/fft_conv/kernels/warp_transform.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// The kernels in float ask their `Filters` what to do with each row, by these members. A channel's skip is in one of
/// the two places, and the other holds 0. Without skips both are null.
struct float_filters {
  /// What a multiprocessor should have registers for. Short segments need fewer, which makes room for another block.
  static constexpr int short_segment_threads = 640;

  /// Whether the block kernel's results are the first to be evicted from L2.
  static constexpr bool streams_results = false;

  filter_bank<complex> spectra;  // with their skips, both scaled by 1 / points
  const float* late_skips;

  TILEWELD_DEVICE static constexpr bool splits() { return true; }
  TILEWELD_DEVICE static constexpr bool merges() { return true; }

  /// How many neighbouring rows a team of the block kernel takes, one after another.
  TILEWELD_HOST_DEVICE static constexpr int turns() { return 1; }

  template <bool Streaming>
  TILEWELD_DEVICE multiply_step<Streaming> step_of(const row_place& row, int /*turn*/ = 0) const {
    return {spectra.of(row), spectra.skip_of(row)};
  }

  /// Calls `prefetch` with the row's filter, unless a row before it had the same.
  template <class Prefetch>
  TILEWELD_DEVICE void for_new_spectrum(const row_place& row, const Prefetch& prefetch) const {
    if (row.sample == 0) prefetch(spectra.of(row));
  }

  /// Calls `multiply` with any elementwise product that is to be written as the rows are loaded.
  template <class Multiply>
  TILEWELD_DEVICE static void for_each_product(const Multiply& /*multiply*/) {}

  /// Calls `store` with each call whose gates and y take the result.
  template <class Call, class Store>
  TILEWELD_DEVICE static void for_each_output(const Call& x, const Store& store) {
    store(x);
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
