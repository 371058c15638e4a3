// Which positions of a row a tile holds, and how to ask L2 for them.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int sector_bytes = 32;

/// A team of threads asks L2 for a range, with both ends moved down to a multiple of 16 bytes.
TILEWELD_DEVICE void prefetch_bytes(const void* from, int bytes, int rank, int team) {
  const char* start = static_cast<const char*>(from) - reinterpret_cast<std::uintptr_t>(from) % tile::vector_bytes;
  bytes &= -tile::vector_bytes;
  if constexpr (arch::has_sm90a) {
    if (rank == 0 && bytes > 0) arch::bulk_prefetch_to_l2(start, bytes);
  } else {
    for (int at = rank * sector_bytes; at < bytes; at += team * sector_bytes) arch::prefetch_to_l2(start + at);
  }
}

// A tile is one or more strips of neighbouring positions, and `column` is an index's place in its strip.
// In all maps, `index_of` undoes `position`, and gives an index outside the tile for a position that it does not hold.

/// `points` neighbouring positions.
struct window_map {
  int offset;
  int points;

  TILEWELD_DEVICE static int early() { return 0; }
  TILEWELD_DEVICE static int strips() { return 1; }
  TILEWELD_DEVICE int strip_points() const { return points; }
  TILEWELD_DEVICE static int column(int index) { return index; }
  TILEWELD_DEVICE int position(int index) const { return offset + index; }
  TILEWELD_DEVICE int index_of(int position) const { return position - offset; }

  template <class T>
  TILEWELD_DEVICE void prefetch(const T* row, int length, int rank, int team) const {
    prefetch_bytes(row + offset, least(length - offset, points) * static_cast<int>(sizeof(T)), rank, team);
  }
};

/// A window that may start `early`, by all of its row's shift. Its vectors are then whole, up to the row's two ends.
struct early_window_map : window_map {
  int shift;

  TILEWELD_DEVICE int early() const { return shift; }
};

/// The same 2^column_bits neighbouring columns of each piece of a row. The pieces are `stride` apart.
struct column_map {
  int offset;
  int points;
  int column_bits;
  int stride;

  TILEWELD_DEVICE static int early() { return 0; }
  TILEWELD_DEVICE int strips() const { return points >> column_bits; }
  TILEWELD_DEVICE int strip_points() const { return 1 << column_bits; }
  TILEWELD_DEVICE int column(int index) const { return index & (strip_points() - 1); }
  TILEWELD_DEVICE int position(int index) const {
    return offset + index + (index >> column_bits) * (stride - (1 << column_bits));
  }
  TILEWELD_DEVICE int index_of(int position) const {
    const int place = position % stride - offset;
    return place >> column_bits == 0 ? (position / stride << column_bits) + place : -1;
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
