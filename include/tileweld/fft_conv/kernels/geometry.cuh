// The radices and the blocks of the transforms in float, and the reach of the direct kernel.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/fft_conv/problem.cuh>

#include <utility>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int max_block_points = 16384;  // in float

inline constexpr int line_points = warp_size;  // also the points that one thread holds
inline constexpr int line_bytes = line_points * 2 * sizeof(float) + 16;
inline constexpr int warp_points = warp_size * line_points;
inline constexpr int short_segment_lines = 8;
inline constexpr int shortest_segment_lines = 4;

inline constexpr int long_threads = 256;
inline constexpr int long_tile_points = long_threads * line_points;
inline constexpr int outer_tile_points = 10240;  // so that a first radix of 5 or 10 fills it too
inline constexpr int long_inner_radix = long_threads / warp_size;

using divisor = basic_divisor<unsigned>;

template <int... Radices>
using radices = std::integer_sequence<int, Radices...>;

using first_radices = radices<2, 3, 4, 5, 6, 8, 10, 12, 16>;
using short_first_radices = radices<1, 2, 3, 5, 6, 10>;
using shortest_first_radices = radices<3, 5>;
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

/// Of one long row. A row that is not split, or not merged, has no tiles of that kind.
struct long_tile_counts {
  int split_tiles = 0;
  int inner_tiles = 0;
  int merge_tiles = 0;
};

/// The order of a long transform's work. Step s holds the splits of row s, the convolutions of row s - lag and the
/// merges of row s - 2 lag, and row r lives in slot r % slots of the workspace.
struct long_schedule : long_tile_counts {
  int lag = 0;
  int slots = 0;

  TILEWELD_HOST_DEVICE constexpr int tiles_per_step() const { return split_tiles + inner_tiles + merge_tiles; }
  constexpr index_t tickets(index_t rows) const { return (rows + 2 * lag) * tiles_per_step(); }
};

inline constexpr int max_overhang = 256;

/// How much longer than a block's transform a causal row may be: a thread for each output, while that costs less than
/// the next transform.
constexpr int most_overhang(const transform_shape& shape) {
  return shape.is_long() ? 0 : least(shape.points() / line_points, max_overhang);
}

inline constexpr int window_points = 2 * warp_points;

/// Which of a window's results are outputs, in whole lines.
struct window_reach {
  int before = 0;
  int outputs = 0;

  static constexpr window_reach of(int past, int future) {
    const int before = round_up(past, line_points);
    return {before, window_points - before - round_up(future, line_points)};
  }
};

/// What a direct convolution reads. Entry `margin + c` of its table weighs input c of those that an output reads.
struct direct_reach {
  static constexpr int step = 8;           // of the tensor cores
  static constexpr int margin = step - 1;  // which aligns entry 1, as `add_taps` needs
  static constexpr int table = round_up(margin + line_points + max_direct_taps + step, warp_size);

  int before = 0;  // the inputs before and after an output's own, in whole steps
  int after = 0;
  int first = 0;  // the filter's taps are those from `first`, at least 1, to below `last`; the others are 0
  int last = 0;

  static constexpr direct_reach of(int past, int future) {
    const int before = round_up(past + 1, step);
    return {before, round_up(future, step), before - past, before + future + 1};
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
