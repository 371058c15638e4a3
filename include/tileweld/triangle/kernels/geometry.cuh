// The tiles and blocks of the first and last stages' kernels. Host code can call all of it without a GPU.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/triangle/kernels/planes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

enum class stage { first, last };

// Rows of z in whole vectors are normalised by code for one of a few spans: the narrowest that covers them.

inline constexpr int max_vector_width = 1024;

TILEWELD_HOST_DEVICE constexpr int narrower_span(int span) {
  return span > 512 ? 512 : span > 128 ? span - 128 : span - 64;
}

/// The lanes that share a row.
TILEWELD_HOST_DEVICE constexpr int row_lanes(int span) { return span <= 128 ? 4 : span <= 384 ? 8 : span / 32; }

/// The row that a group of lanes normalises. Neighbours take rows four apart, whose swizzles use different banks.
TILEWELD_HOST_DEVICE constexpr int spread_row(int group) {
  return (group & ~0b101) | (group & 0b001) << 2 | (group & 0b100) >> 2;
}

// The resident kernels.

inline constexpr int piece_positions = 64;
inline constexpr int multipliers = 2;   // warpgroups of a block
inline constexpr int held_depth = 512;  // the columns of weights that a multiplier holds, in 128 registers a thread
inline constexpr int max_cluster = 4;
inline constexpr int block_span = 128;  // needs no cluster
inline constexpr int middle_span = 256;
inline constexpr int wide_span = 384;

/// Of the first stage, in one multiplier.
TILEWELD_HOST_DEVICE constexpr int held_bands(int span) { return held_depth / span; }

TILEWELD_HOST_DEVICE constexpr int max_resident_hidden(int span) { return least(middle_span, held_depth - span); }

/// The span of the resident kernels for these widths; 0 if there are none.
constexpr int resident_span(widths width) {
  const int span = round_up(width.channels, block_span);
  return span <= wide_span && width.hidden <= max_resident_hidden(span) ? span : 0;
}

/// Rows that leave more of their pieces empty are faster in tiles, which run on from one row into the next.
constexpr bool fills_pieces(index_t columns) {
  return 8 * round_up(columns, row_alignment) >= 5 * round_up(columns, piece_positions);
}

struct piece_place {
  int entry;
  int row;
  int column;
};

/// Numbers the pieces, row by row.
struct piece_order {
  piece_order(index_t entries, index_t row_count, index_t columns)
      : across(static_cast<int>(ceil_div(columns, piece_positions))),
        rows(static_cast<int>(row_count)),
        count(static_cast<unsigned>(entries) * rows.value() * across.value()) {}

  TILEWELD_HOST_DEVICE piece_place locate(unsigned piece) const {
    const unsigned row = across.quotient(piece);
    return {static_cast<int>(rows.quotient(row)), static_cast<int>(rows.remainder(row)),
            static_cast<int>(across.remainder(piece)) * piece_positions};
  }

  basic_divisor<unsigned> across;
  basic_divisor<unsigned> rows;
  unsigned count;
};

/// A multiplier's part of the first stage.
struct band_share {
  int side;
  int first_band;
  int bands;
};

/// Divides the bands of a, of b or of both among multipliers.
struct band_division {
  band_division(widths width, int span, bool has_a, bool has_b) : first_side(has_a ? 0 : 1) {
    const int sides = has_a && has_b ? 2 : 1;
    const int most = least(held_bands(span), ceil_div(sides * side_bands(width), triangle::multipliers));
    per_side = ceil_div(side_bands(width), most);
    bands_each = ceil_div(side_bands(width), per_side);
    multipliers = sides * per_side;
  }

  TILEWELD_HOST_DEVICE band_share share_of(int multiplier, widths width) const {
    const int later_side = multiplier >= per_side ? 1 : 0;
    const int first = (multiplier - later_side * per_side) * bands_each;
    return {first_side + later_side, first, least(bands_each, side_bands(width) - first)};
  }

  int first_side;
  int bands_each;
  int per_side;
  int multipliers;
};

// The tile kernels.

struct stage_tile {
  int positions = 0;
  int warpgroups = 0;
  int shared_bytes = 0;
  bool hopper = false;
};

/// The warpgroups that a multiprocessor's registers hold, which is a kernel's launch bound too.
TILEWELD_HOST_DEVICE constexpr int max_warpgroups(stage which, int positions, bool split) {
  return positions == 128 && (split || which == stage::last) ? 2 : 4;
}

/// The automatic tiles. On Hopper the first stage has a wide one too, unless operands are split.
constexpr int narrow_positions(bool hopper, bool split) { return split && !hopper ? 32 : 64; }
inline constexpr int wide_positions = 128;

TILEWELD_HOST_DEVICE constexpr int table_bytes_per_position(stage which) { return which == stage::first ? 8 : 24; }

constexpr int shared_bytes(stage which, widths width, int positions, bool split) {
  const int depth = which == stage::first ? padded_depth(width.channels) : output_depth(width);
  return positions * (depth * (split ? 4 : 2) + table_bytes_per_position(which));
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
