// How a length becomes a transform, and a transform becomes blocks. It runs without a GPU.
#pragma once

#include <tileweld/fft_conv/kernels/half_shape.cuh>

#include <initializer_list>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

template <int... Radices>
constexpr void take_smaller(transform_shape& best, transform_shape shape, radices<Radices...> /*first*/, int at_least,
                            int at_most) {
  for (const int first : {Radices...}) {
    shape.first = first;
    if (shape.points() >= at_least && shape.points() <= at_most && shape.points() < best.points()) best = shape;
  }
}

template <int... Radices>
constexpr void take_smaller_long(transform_shape& best, radices<Radices...> /*outer*/, int at_least) {
  for (const int inner : {1, long_inner_radix}) {
    for (const int outer : {Radices...}) {
      // Past a line's worth of columns in a tile, global accesses would shrink below a cache line.
      const int at_most = inner == 1 ? long_tile_points / line_points * warp_points : max_length;
      take_smaller(best, {1, outer, inner}, first_radices{}, at_least, at_most);
    }
  }
}

/// The smallest transform for a length of up to `max_length`; of two alike, the one with fewer passes.
constexpr transform_shape choose_shape(int length, int block_points = max_block_points, bool small_transforms = true) {
  transform_shape best{2 * max_length / warp_points};
  take_smaller(best, {}, first_radices{}, length, block_points);
  if (small_transforms) {
    take_smaller(best, {}, radices<1>{}, length, block_points);
    take_smaller(best, {1, 1, 1, short_segment_lines}, short_first_radices{}, length, block_points);
    take_smaller(best, {1, 1, 1, shortest_segment_lines}, shortest_first_radices{}, length, block_points);
  }
  if (best.points() > block_points) take_smaller_long(best, outer_radices{}, length);
  return best;
}

/// A causal row may take the transform before that one, and overhang it.
constexpr transform_shape choose_causal_shape(int length, int block_points, bool small_transforms) {
  const transform_shape whole = choose_shape(length, block_points, small_transforms);
  const int least_points = length - least(length / (line_points + 1), max_overhang);
  const transform_shape shorter = choose_shape(least_points, block_points, small_transforms);
  return length <= shorter.points() + most_overhang(shorter) ? shorter : whole;
}

/// Whether windows cost less than one transform of the row. On an H200 one takes as long as 900 points in a block, or
/// 500 of a long row. The filter must fit the transform.
constexpr bool prefers_windows(const window_reach& reach, int length, const transform_shape& whole) {
  const index_t cost = whole.is_long() ? 500 : 900;
  return reach.outputs > warp_points && length > warp_points && ceil_div(length, reach.outputs) * cost < whole.points();
}

/// The most points in float that a block holds on this card.
constexpr int fitting_block_points(int shared_bytes) {
  return least(max_block_points, shared_bytes / line_bytes * line_points);
}

/// Rows of one warp, or of short segments, share a block.
constexpr int rows_per_block(const transform_shape& shape) {
  constexpr int fewest_threads = 3 * warp_size;
  if (shape.lines == line_points && shape.first > 1) return 1;
  const int team = shape.points() / line_points;
  int rows = 1;
  while (rows * team % warp_size != 0 || rows * team < fewest_threads) rows *= 2;
  return rows;
}

/// The lag lets a tile's inputs be finished by the time it is taken. Spare slots save the waiting that remains, half by
/// a longer lag and half by resting between a merge and the next split, while all of them fit in two fifths of L2.
constexpr long_schedule choose_schedule(const long_tile_counts& tiles, index_t rows, int resident_blocks,
                                        int slots_in_l2) {
  long_schedule schedule{tiles};
  const int least_lag = ceil_div(resident_blocks * 5 / 4, schedule.tiles_per_step());
  const int least_slots = 2 * least_lag + 1;
  const int spare = clamped(slots_in_l2 * 2 / 5 - least_slots, 0, least_lag);
  schedule.lag = static_cast<int>(least<index_t>(least_lag + spare / 4, rows));
  schedule.slots = static_cast<int>(least<index_t>(least_slots + spare, rows));
  return schedule;
}

/// The cheapest transform for a length of up to `max_length`, in one block if it has at most `block_points` and fits.
constexpr half_shape choose_half_shape(int length, int block_points, int shared_bytes) {
  half_shape best{{square_side, square_side, 8, 8}};
  for (const half_shape inner :
       {half_shape{}, half_shape{{1, 1, 1, square_side}}, half_shape{{1, 1, 4, 8}}, half_shape{{1, 1, 8, 8}}}) {
    for (int i = 0; i < square_points; ++i) {
      const half_shape shape{{square_side - i / square_side, 1 + i % square_side, inner.radices[2], inner.radices[3]}};
      if (shape.points() < length || shape.cost() >= best.cost()) continue;
      // An even count of pieces lets inner tiles hold more than one.
      const bool fits = shape.is_long()
                            ? shape.pieces() % 2 == 0 && shape.outer_tile().points <= half_outer_points
                            : shape.points() <= block_points && shared_bytes_for(shape.block_tile()) <= shared_bytes;
      if (fits) best = shape;
    }
    if (!best.is_long()) break;
  }
  return best;
}

/// The fewest warps with which the blocks that fit a multiprocessor's shared memory about fill its registers.
constexpr int warps_for(const half_tile_shape& tile, int shared_bytes) {
  constexpr int reserved_bytes = 1024;  // for each block
  const int blocks =
      clamped((shared_bytes + reserved_bytes) / (shared_bytes_for(tile) + reserved_bytes), 1, half_resident_warps);
  int warps = half_resident_warps / blocks;
  while (least(blocks, half_resident_warps / warps) * warps < half_resident_warps * 5 / 6) ++warps;
  return warps;
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
