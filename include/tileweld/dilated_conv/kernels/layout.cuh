// Where a packed weight lives.
//
// All operands are cut into rows of 64 bytes: a chunk of input channels, for one time step or one output channel.
//
//     [tile of output channels][chunk][tap][part][output channel][64 bytes, swizzled]
//
// Any run of taps is therefore contiguous, and reaches shared memory in one copy, ready for the tensor cores.
#pragma once

#include <tileweld/tile/swizzle.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int row_bytes = 64;
inline constexpr int vector_bytes = 16;
inline constexpr int word_bytes = 4;
inline constexpr int vectors_per_row = row_bytes / vector_bytes;
/// Output channels are permuted within blocks of this many, and tiles are whole blocks.
inline constexpr int block_channels = 32;

/// The place of a row's 16-byte vector, in bytes from a 512-byte boundary.
TILEWELD_HOST_DEVICE constexpr int vector_offset(int row, int vector) {
  return static_cast<int>(
      tile::swizzled<row_bytes>(static_cast<std::uint32_t>(row * row_bytes + vector * vector_bytes)));
}

/// The output channel that a column of the product computes. The tensor cores give a lane two neighbouring columns of
/// every eight; in this order they add up to `vector_length` neighbouring channels, which it stores at once.
TILEWELD_HOST_DEVICE constexpr int channel_of_column(int column, int vector_length) {
  const int span = 4 * vector_length;
  return column / span * span + column % 8 / 2 * vector_length + column % span / 8 * 2 + column % 2;
}

struct filter_layout {
  int inputs = 0;
  int outputs = 0;
  int taps = 0;
  int element_bytes = 0;
  int tile_channels = 0;
  int parts = 1;          // 2 in the fp32 mode: the tf32 value, and what it leaves
  bool is_fixed = false;  // by `Tiles`: no narrower tile is compiled

  TILEWELD_HOST_DEVICE int chunk_channels() const { return row_bytes / element_bytes; }
  TILEWELD_HOST_DEVICE int chunks() const { return ceil_div(inputs, chunk_channels()); }
  TILEWELD_HOST_DEVICE int channel_tiles() const { return ceil_div(outputs, tile_channels); }
  TILEWELD_HOST_DEVICE int padded_inputs() const { return chunks() * chunk_channels(); }
  TILEWELD_HOST_DEVICE int padded_outputs() const { return channel_tiles() * tile_channels; }
  TILEWELD_HOST_DEVICE int part_bytes() const { return tile_channels * row_bytes; }
  TILEWELD_HOST_DEVICE int tap_bytes() const { return parts * part_bytes(); }

  /// In bytes.
  TILEWELD_HOST_DEVICE index_t offset(int channel_tile, int chunk, int chunk_count, int tap) const {
    return ((index_t{channel_tile} * chunk_count + chunk) * taps + tap) * tap_bytes();
  }

  TILEWELD_HOST_DEVICE index_t bytes() const { return offset(channel_tiles(), 0, chunks(), 0); }
};

/// A norm as (x + offset) * scale + shift, each with an entry for every padded channel. Removing the mean first keeps
/// the result accurate where the mean dwarfs the spread.
template <class Real>
struct packed_norm {
  Real* offset = nullptr;
  Real* scale = nullptr;
  Real* shift = nullptr;
};

/// The norm of a block's input.
template <class Real>
struct input_norm : packed_norm<Real> {
  int* offset_count = nullptr;  // of the channels whose offset is not 0
};

/// A convolution on the device.
template <class Real>
struct packed_filter {
  filter_layout layout;
  int dilation = 1;
  unsigned char* weights = nullptr;
  /// From a sum of products to a result: the bias and `norm_after`. Folded into the weights, they would round them.
  packed_norm<Real> finish;
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
