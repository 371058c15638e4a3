// How a length becomes a transform, and a transform becomes blocks. All of it runs without a GPU.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/core/index.cuh>

#include <initializer_list>
#include <utility>

TILEWELD_BEGIN_NAMESPACE

/// Where `fft_conv` changes from one kernel to the next. Derive from it and redeclare what should differ.
struct fft_conv_tiles {
  /// The longest transform that stays in one block's shared memory, as far as the card allows: from 8192.
  static constexpr int block_points = 65536;
  /// The longest filter that is applied directly, with no transform: 0 to 128.
  static constexpr int direct_taps = 128;
  /// Whether to compile the kernels for rows that no block can hold. Without them, `create` refuses such a length.
  static constexpr bool long_rows = true;
  /// Whether to compile the kernels that serve only rows of 2560 points and fewer. Without them those take a slower
  /// one, and in float a multiple of 1024 points, from 2048.
  static constexpr bool small_transforms = true;
  /// Whether to compile the transform in fp16. Without it, `tf32` and `bf16` compute as `fp32` does.
  static constexpr bool reduced_precision = true;
};

namespace detail::fft {

inline constexpr int max_length = 1 << 22;
inline constexpr int max_block_points = 16384;  // in float
inline constexpr int max_direct_taps = fft_conv_tiles::direct_taps;
inline constexpr std::size_t max_workspace_bytes = std::size_t{256} << 20;

inline constexpr int line_points = warp_size;  // also the points that one thread holds
inline constexpr int line_bytes = line_points * 2 * sizeof(float) + 16;
inline constexpr int warp_points = warp_size * line_points;
inline constexpr int short_segment_lines = 8;

inline constexpr int long_threads = 256;
inline constexpr int long_tile_points = long_threads * line_points;
inline constexpr int outer_tile_points = 10240;  // so that a first radix of 5 or 10 fills it too
inline constexpr int long_inner_radix = long_threads / warp_size;

using divisor = basic_divisor<unsigned>;

template <int... Radices>
using radices = std::integer_sequence<int, Radices...>;

using first_radices = radices<2, 3, 4, 5, 6, 8, 10, 12, 16>;
using short_first_radices = radices<1, 2, 3, 5, 6, 10>;
using outer_radices = radices<4, 8, 16, 32>;

/// The radices by which a row is split, in order, down to single points.
struct radix_list {
  static constexpr int size = 6;
  int items[size];

  /// How many polynomials a row is after its first `passes` splits.
  constexpr int product(int passes) const { return passes == 0 ? 1 : items[passes - 1] * product(passes - 1); }
  constexpr int points() const { return product(size); }
};

/// The radices of a transform in float. The last is always `line_points`.
struct transform_shape {
  int first = 1;
  int outer = 1;  // above 1, the row goes through global memory after this split
  int inner = 1;
  int lines = line_points;

  TILEWELD_HOST_DEVICE constexpr bool is_long() const { return outer > 1; }
  TILEWELD_HOST_DEVICE constexpr int pieces() const { return first * outer; }
  TILEWELD_HOST_DEVICE constexpr int piece_points() const { return inner * lines * line_points; }
  TILEWELD_HOST_DEVICE constexpr int points() const { return pieces() * piece_points(); }
  constexpr radix_list list() const { return {{first, outer, inner, 1, lines, line_points}}; }

  /// An outer tile of a long row is 2^column_bits neighbouring columns of all pieces.
  constexpr int outer_column_bits() const {
    int bits = 0;
    while (2 << bits <= outer_tile_points / pieces()) ++bits;
    return bits;
  }
};

/// Where a segment keeps point `k` of the spectrum of its line `line`: so that the lanes read neighbouring pairs.
TILEWELD_HOST_DEVICE constexpr int spectrum_index(int line, int k, int lines) {
  return (k / 2 * lines + line) * 2 + k % 2;
}

constexpr int shared_bytes_for(int points) { return points / line_points * line_bytes; }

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
  }
  if (best.points() > block_points) take_smaller_long(best, outer_radices{}, length);
  return best;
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

/// The order of a long transform's work. Step s holds the splits of row s, the convolutions of row s - lag and the
/// merges of row s - 2 lag, and row r lives in slot r % slots of the workspace.
struct long_schedule {
  int outer_tiles = 0;  // of one row, in each direction
  int inner_tiles = 0;
  int lag = 0;
  int slots = 0;

  TILEWELD_HOST_DEVICE constexpr int tiles_per_step() const { return 2 * outer_tiles + inner_tiles; }
  constexpr index_t tickets(index_t rows) const { return (rows + 2 * lag) * tiles_per_step(); }
};

/// The lag lets a tile's inputs be finished by the time it is taken. Spare slots save the waiting that remains, half by
/// a longer lag and half by resting between a merge and the next split, while all of them fit in two fifths of L2.
constexpr long_schedule choose_schedule(int outer_tiles, int inner_tiles, index_t rows, int resident_blocks,
                                        int slots_in_l2) {
  long_schedule schedule{outer_tiles, inner_tiles};
  const int least_lag = ceil_div(resident_blocks * 5 / 4, schedule.tiles_per_step());
  const int least_slots = 2 * least_lag + 1;
  const int spare = clamped(slots_in_l2 * 2 / 5 - least_slots, 0, least_lag);
  schedule.lag = static_cast<int>(least<index_t>(least_lag + spare / 4, rows));
  schedule.slots = static_cast<int>(least<index_t>(least_slots + spare, rows));
  return schedule;
}

/// What a direct convolution reads. Entry `margin + c` of its table weighs input c of those that an output reads.
struct direct_reach {
  static constexpr int step = 8;  // of the tensor cores
  static constexpr int margin = step;
  static constexpr int table = round_up(margin + line_points + max_direct_taps + step, warp_size);

  int before = 0;  // the inputs before and after an output's own, in whole steps
  int after = 0;
  int first = 0;  // the filter's taps are those from `first` to below `last`; the others are 0
  int last = 0;

  static constexpr direct_reach of(int past, int future) {
    const int before = round_up(past, step);
    return {before, round_up(future, step), before - past, before + future + 1};
  }
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
