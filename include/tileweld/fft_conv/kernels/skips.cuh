// Where the transform in float adds the skip connection.
//
// A skip is an impulse, so it costs nothing as a constant in the spectrum. But there it makes rounding noise in
// proportion to its size, all along the row. One that outweighs its filter is therefore added late, to the result.
#pragma once

#include <tileweld/fft_conv/kernels/rows.cuh>
#include <tileweld/fft_conv/kernels/warp_transform.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Of a row that is up to `count` longer than its transform, of N points: each filter's first `count` taps, and as many
/// from N on, both backwards. See overhang.cuh.
struct overhang_taps {
  int count = 0;
  const float* first = nullptr;
  const float* last = nullptr;
  const float* skip = nullptr;
};

/// The kernels in float ask their `Filters` what to do with each row, by these members. A channel's skip is in one of
/// the two places, and the other holds 0. Without skips both are null.
struct float_filters {
  /// What a multiprocessor should have registers for. Short segments need fewer, which makes room for another block.
  TILEWELD_HOST_DEVICE static constexpr int short_segment_threads(int /*lines*/) { return 640; }

  /// Whether so much passes through L2 that the block kernel's results go first, and used slots are discarded.
  static constexpr bool crowds_l2 = false;

  /// Whether the block kernel's rows may be longer than their transform.
  static constexpr bool has_overhang = true;

  filter_bank<complex> spectra;  // with their skips, both scaled by 1 / points
  const float* late_skips;
  overhang_taps overhang = {};

  TILEWELD_DEVICE static constexpr bool splits() { return true; }
  TILEWELD_DEVICE static constexpr bool merges() { return true; }

  /// How many neighbouring rows a team of the block kernel takes, one after another.
  TILEWELD_HOST_DEVICE static constexpr int turns() { return 1; }

  /// Whether `store` leaves another row in the tile, for one more split.
  TILEWELD_DEVICE static constexpr bool refills() { return false; }

  template <bool Streaming>
  TILEWELD_DEVICE multiply_step<Streaming> step_of(const row_place& row, int /*turn*/ = 0,
                                                   bool /*is_refill*/ = false) const {
    return {spectra.of(row), spectra.skip_of(row)};
  }

  /// Calls `prefetch` with the row's filter, unless a row before it had the same.
  template <class Prefetch>
  TILEWELD_DEVICE void for_new_spectrum(const row_place& row, const Prefetch& prefetch) const {
    if (row.sample == 0) prefetch(spectra.of(row));
  }

  /// The two ends of a row's transform. `mover_of(call)` gives the thread's `row_mover`.
  template <class Call, class MoverOf>
  TILEWELD_DEVICE static void load(const Call& x, const MoverOf& mover_of) {
    mover_of(x).load();
  }

  template <bool Streaming, class Call, class MoverOf>
  TILEWELD_DEVICE static void store(const Call& x, const MoverOf& mover_of) {
    mover_of(x).template store<Streaming>();
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
