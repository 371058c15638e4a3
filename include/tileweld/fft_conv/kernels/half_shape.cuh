// The radices of a transform in fp16, and where its points lie in shared memory.
#pragma once

#include <tileweld/fft_conv/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// The side of a tensor-core product, and so the largest radix.
inline constexpr int square_side = 16;
inline constexpr int square_points = square_side * square_side;

// A line of shared memory holds 64 points: four rows of a square, each of 16 floats, or of 16 real and then 16
// imaginary halves. Padding in its middle moves each line on by one bank group of 16 bytes.
inline constexpr int half_line_bits = 6;
inline constexpr int half_line_points = 1 << half_line_bits;
inline constexpr int half_point_bytes = 4;
inline constexpr int bank_group_bytes = 16;
inline constexpr int half_line_bytes = half_line_points * half_point_bytes + bank_group_bytes;
inline constexpr int square_line_bits = 2;

/// Where the byte at `offset` in an unpadded line lies.
TILEWELD_HOST_DEVICE constexpr int offset_in_line(unsigned offset) {
  return static_cast<int>(offset + offset / (half_line_points * half_point_bytes / 2) * bank_group_bytes);
}

/// What a multiprocessor holds at 80 registers a thread.
inline constexpr int half_resident_warps = 24;
inline constexpr int half_long_threads = 256;
// Of a long row. At 131,072 points, outer tiles of 8192 take 9% longer, and inner tiles of 16,384 take 13% longer.
inline constexpr int half_outer_points = 16384;
inline constexpr int half_inner_points = 8192;
inline constexpr int max_half_outer_tiles = 256;
inline constexpr int half_passes = 4;

/// A small radix fills the product with 2^group_bits lines of each piece at once.
TILEWELD_HOST_DEVICE constexpr int group_bits_for(int radix) { return radix <= 4 ? 2 : radix <= 8 ? 1 : 0; }

/// A split by `radix`, in units of 16 lines: one warp's product.
struct half_pass {
  int radix = 1;
  int group_bits = 0;
  int pitch = 0;        // between the pieces
  int outer_pitch = 0;  // along the tile's other axis, where each index has 2^unit_bits units
  int unit_bits = 0;
  int units = 0;
  int lines = 0;  // the two pitches again, in lines
  int outer_lines = 0;

  TILEWELD_HOST_DEVICE constexpr int unit_offset(int unit) const {
    return (unit >> unit_bits) * outer_pitch + ((unit & ((1 << unit_bits) - 1)) << group_bits) * half_line_bytes;
  }

  /// Which of the tile's lines a unit's line is.
  TILEWELD_HOST_DEVICE constexpr int tile_line(int unit, int line) const {
    const int column = ((unit & ((1 << unit_bits) - 1)) << group_bits) + (line & ((1 << group_bits) - 1));
    return (unit >> unit_bits) * outer_lines + (line >> group_bits) * lines + column;
  }

  /// Within a unit. Lines past the radix repeat the last piece's: they weigh nothing, and receive the same values.
  TILEWELD_HOST_DEVICE constexpr int line_offset(int line) const {
    return least(line >> group_bits, radix - 1) * pitch + (line & ((1 << group_bits) - 1)) * half_line_bytes;
  }
};

/// A tile is [coarse.radix][fine.radix] strips of 2^line_bits lines. Both pitches are padded so that any eight
/// neighbouring lines of a unit start in different bank groups.
struct half_tile_shape {
  static constexpr int reciprocal_bits = 16;

  half_pass coarse;
  half_pass fine;
  int line_bits = 0;
  unsigned fine_reciprocal = 0;  // 1 / fine.radix, rounded up to `reciprocal_bits`
  int strip_padding = 0;
  int piece_padding = 0;
  int points = 0;
  int bytes = 0;

  constexpr half_tile_shape() = default;
  constexpr half_tile_shape(int coarse_radix, int fine_radix, int strip_line_bits)
      : line_bits(strip_line_bits),
        fine_reciprocal(ceil_div(1U << reciprocal_bits, fine_radix)),
        points(coarse_radix * fine_radix * half_line_points << line_bits) {
    const int strip_pitch = padded(half_line_bytes << line_bits, fine_radix);
    const int piece_pitch = padded(strip_pitch * fine_radix, coarse_radix);
    coarse = pass(coarse_radix, piece_pitch, fine_radix, strip_pitch);
    fine = pass(fine_radix, strip_pitch, coarse_radix, piece_pitch);
    coarse.lines = fine.outer_lines = fine_radix << line_bits;
    fine.lines = coarse.outer_lines = 1 << line_bits;
    strip_padding = strip_pitch - (half_line_bytes << line_bits);
    piece_padding = piece_pitch - strip_pitch * fine_radix;
    bytes = piece_pitch * coarse_radix;
  }

  TILEWELD_HOST_DEVICE constexpr int line_offset(unsigned line) const {
    const unsigned strip = line >> line_bits;
    return static_cast<int>(line * half_line_bytes + strip * strip_padding +
                            (strip * fine_reciprocal >> reciprocal_bits) * piece_padding);
  }

 private:
  static constexpr int padded(int pitch, int radix) {
    const int group_bytes = bank_group_bytes << group_bits_for(radix);
    while (pitch % (2 * group_bytes) != group_bytes) pitch += bank_group_bytes;
    return pitch;
  }

  constexpr half_pass pass(int radix, int pitch, int outer_count, int outer_pitch) const {
    const int unit_bits = greatest(line_bits - group_bits_for(radix), 0);
    return {radix, group_bits_for(radix), pitch, outer_pitch, unit_bits, outer_count << unit_bits};
  }
};

/// The radices by which a row is split, in order, down to squares. A long row goes through global memory after two.
struct half_shape {
  int radices[half_passes] = {1, 1, 1, 1};

  constexpr bool is_long() const { return radices[3] > 1; }
  constexpr int pieces() const { return radices[0] * radices[1]; }
  constexpr int points() const { return pieces() * radices[2] * radices[3] * square_points; }
  /// The first pass turns reals into complex points, so it runs even for a radix of 1.
  constexpr bool has_pass(int pass) const { return pass == 0 || radices[pass] > 1; }

  constexpr radix_list list() const {
    return {{radices[0], radices[1], radices[2], radices[3], square_side, square_side}};
  }

  constexpr half_tile_shape block_tile() const { return {radices[0], radices[1], square_line_bits}; }

  /// The first two passes of a long row, on as many columns as a tile holds, or as the passes need.
  constexpr half_tile_shape outer_tile() const {
    int line_bits = greatest(group_bits_for(radices[0]), has_pass(1) ? group_bits_for(radices[1]) : 0);
    while (2 * pieces() * half_line_points << line_bits <= half_outer_points) ++line_bits;
    return {radices[0], radices[1], line_bits};
  }

  /// Its last two. Where there is only one, the tile holds several pieces.
  constexpr half_tile_shape inner_tile() const {
    int count = has_pass(2) ? radices[2] : half_inner_points / (radices[3] * square_points);
    while (!has_pass(2) && pieces() % count != 0) --count;
    return {count, radices[3], square_line_bits};
  }

  /// In instructions of one warp. A pass costs the same however much of its product the radix fills.
  constexpr int cost() const {
    constexpr int square_cost = 300;
    constexpr int pass_cost = 45;
    int each = square_cost;
    for (int pass = 0; pass < half_passes; ++pass) {
      if (has_pass(pass)) each += pass_cost * square_side / (radices[pass] << group_bits_for(radices[pass]));
    }
    return each * (points() / square_points);
  }
};

/// Shared memory before the tile.
struct alignas(bank_group_bytes) half_scalars {
  float warp_amaxes[warp_size];
  float unscale;
  unsigned ticket;
};

constexpr int shared_bytes_for(const half_tile_shape& tile) {
  return tile.bytes + static_cast<int>(sizeof(half_scalars));
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
