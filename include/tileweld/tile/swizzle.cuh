// The layout of a tile in shared memory, as TMA writes it and as wgmma and ldmatrix read it without bank conflicts.
#pragma once

#include <tileweld/core/config.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// Permutes the 16-byte pieces of a row of 32, 64 or 128 bytes by the row's number; 16 means no swizzle. `bytes` counts
/// from a 1024-byte boundary.
template <int SwizzleBytes>
TILEWELD_HOST_DEVICE constexpr std::uint32_t swizzled(std::uint32_t bytes) {
  static_assert(SwizzleBytes == 16 || SwizzleBytes == 32 || SwizzleBytes == 64 || SwizzleBytes == 128);
  return bytes ^ (bytes >> 3 & (SwizzleBytes - 16));
}

/// A wgmma operand: the unswizzled shared address of its first element, and its two strides in bytes.
template <int SwizzleBytes>
TILEWELD_HOST_DEVICE constexpr std::uint64_t descriptor(std::uint32_t start, std::uint32_t leading_bytes,
                                                        std::uint32_t stride_bytes) {
  constexpr std::uint32_t mode = SwizzleBytes == 128 ? 1 : SwizzleBytes == 64 ? 2 : SwizzleBytes == 32 ? 3 : 0;
  const std::uint32_t low = (start & 0x3ffff) >> 4 | leading_bytes >> 4 << 16;
  const std::uint32_t high = stride_bytes >> 4 | mode << 30;
  return std::uint64_t{high} << 32 | low;
}

/// The same operand `bytes` further on. Only the low word changes, which saves a 64-bit addition.
TILEWELD_HOST_DEVICE constexpr std::uint64_t advance(std::uint64_t operand, std::uint32_t bytes) {
  return (operand & 0xffffffff00000000) | (static_cast<std::uint32_t>(operand) + (bytes >> 4));
}

/// Rows x Columns elements, cut into panels `SwizzleBytes` wide. A panel is one TMA box.
///
///     | panel 0: Rows x panel_columns | panel 1 | ...        the tile starts on a 1024-byte boundary
template <class T, int Rows, int Columns, int SwizzleBytes = least<int>(128, Columns * sizeof(T))>
struct swizzled_tile {
  using element = T;
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;
  static constexpr int swizzle_bytes = SwizzleBytes;
  static constexpr int panel_columns = SwizzleBytes / static_cast<int>(sizeof(T));
  static constexpr int panels = Columns / panel_columns;
  static constexpr int panel_bytes = Rows * SwizzleBytes;
  static constexpr int bytes = panels * panel_bytes;
  static_assert(Rows % 8 == 0 && Columns % panel_columns == 0, "a tile is made of whole 8-row swizzle patterns");

  TILEWELD_HOST_DEVICE static constexpr std::uint32_t plain_offset(unsigned row, unsigned column) {
    return column / panel_columns * panel_bytes + row * SwizzleBytes +
           column % panel_columns * static_cast<unsigned>(sizeof(T));
  }

  /// An element's distance in bytes from the tile's start.
  TILEWELD_HOST_DEVICE static constexpr std::uint32_t offset(unsigned row, unsigned column) {
    return swizzled<SwizzleBytes>(plain_offset(row, column));
  }

  /// The operand whose rows are m or n and whose columns are k, from (row, column) on. Any row may be the first.
  TILEWELD_HOST_DEVICE static constexpr std::uint64_t k_major(std::uint32_t tile, unsigned row = 0,
                                                              unsigned column = 0) {
    return advance(descriptor<SwizzleBytes>(tile, SwizzleBytes == 16 ? panel_bytes : 16, 8 * SwizzleBytes),
                   plain_offset(row, column));
  }

  /// The operand whose rows are k and whose columns are m or n, from a multiple of 8 rows and a whole panel on.
  TILEWELD_HOST_DEVICE static constexpr std::uint64_t mn_major(std::uint32_t tile, unsigned row = 0,
                                                               unsigned column = 0) {
    static_assert(sizeof(T) == 2 && SwizzleBytes > 16, "an MN-major operand is 16-bit and swizzled");
    return advance(descriptor<SwizzleBytes>(tile, panel_bytes, 8 * SwizzleBytes), plain_offset(row, column));
  }
};

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
