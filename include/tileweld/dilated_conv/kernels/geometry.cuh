// The kernels' tiles, the limits of their shared memory, and the layout that a layer's weights get.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/dilated_conv/kernels/schedule.cuh>
#include <tileweld/dilated_conv/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int max_tile_channels = 128;  // of packed weights

/// A team of four warps computes `rows() * pairing` time steps of `channels` output channels at a time.
struct tile_shape {
  bool hopper;
  bool split;  // the fp32 mode
  int channels;
  int products;  // of 64 rows each
  int pairing;   // 2 where a row holds two time steps
  int teams;     // in a block
  int loaders;   // warpgroups that load for each team; with several, a block takes one tile

  TILEWELD_HOST_DEVICE constexpr int rows() const { return 64 * products; }
  TILEWELD_HOST_DEVICE constexpr int columns() const { return channels * pairing; }
  TILEWELD_HOST_DEVICE constexpr int parts() const { return split ? 2 : pairing; }
  TILEWELD_HOST_DEVICE constexpr int threads() const { return teams * (1 + loaders) * warpgroup_size; }
  TILEWELD_HOST_DEVICE constexpr bool is_oversize() const { return channels > max_tile_channels; }
  TILEWELD_HOST_DEVICE constexpr bool is_long() const { return products > 2 && channels > block_channels; }
  TILEWELD_HOST_DEVICE constexpr bool takes(access mode) const {
    if (is_long()) return mode == access::columns;
    return mode == access::rows || (pairing == 1 && products > 1 && !is_oversize());
  }
  TILEWELD_HOST_DEVICE constexpr bool takes_boxes() const { return hopper && !split && pairing == 1 && !is_long(); }
  TILEWELD_HOST_DEVICE constexpr bool shares_boxes() const { return takes_boxes() && channels == max_tile_channels; }
  TILEWELD_HOST_DEVICE constexpr bool takes_element(int bytes) const { return bytes == word_bytes || !split; }
  /// The Hopper kernel's barriers, and its channels' `finish`.
  TILEWELD_HOST_DEVICE constexpr int header_bytes() const { return is_oversize() ? 2560 : 2048; }
};

inline constexpr int tile_count = 17;

TILEWELD_HOST_DEVICE constexpr tile_shape tile_at(int index) {
  constexpr tile_shape tiles[tile_count] = {
      // hopper, split, channels, products, pairing, teams, loaders
      {true, false, 32, 1, 2, 1, 1},   // for calls too small to fill the card; two launches fit on it at once
      {true, false, 32, 2, 2, 2, 1},   //
      {true, false, 32, 4, 1, 2, 1},   //
      {true, false, 64, 2, 1, 2, 1},   //
      {true, false, 64, 4, 1, 2, 1},   // channels first, where steps keep their order and so have a long halo
      {true, false, 96, 2, 1, 2, 1},   //
      {true, false, 128, 2, 1, 2, 1},  //
      {true, false, 160, 2, 1, 2, 1},  // in the place of two packed tiles that are partly empty
      {true, false, 32, 2, 1, 1, 3},   // for small calls with many input channels
      {true, false, 64, 2, 1, 1, 3},   // likewise
      {true, true, 32, 2, 1, 2, 1},    //
      {true, true, 64, 2, 1, 2, 1},    //
      {true, true, 128, 1, 1, 2, 1},   // as many sums, whose products read a quarter less of shared memory
      {false, false, 32, 2, 1, 1, 0},  //
      {false, false, 64, 2, 1, 1, 0},  //
      {false, true, 32, 2, 1, 1, 0},   //
      {false, true, 64, 2, 1, 1, 0},   //
  };
  return tiles[index];
}

/// The slabs that a Hopper loader keeps in flight: about one tile's, for narrow layers. Any further ahead, and x has
/// left L2 by the time that it is read again as the residual (112 against 105 us for 32 channels and 11 taps in fp16).
TILEWELD_HOST_DEVICE constexpr int slabs_in_flight(const tile_shape& tile, access load, int element_bytes) {
  if (tile.loaders > 1) return load == access::elements ? 1 : 2;
  if (tile.is_long()) return 1;  // there is no room for more
  if (load == access::elements || (load == access::rows && tile.channels * element_bytes == row_bytes)) return 1;
  return tile.channels == 64 && !tile.split ? 3 : 2;
}

TILEWELD_HOST_DEVICE constexpr int narrow_portable_tile(bool split) {
  int index = 0;
  while (tile_at(index).hopper || tile_at(index).split != split) ++index;
  return index;
}

inline constexpr index_t max_tiles = index_t{1} << 30;
inline constexpr int max_piece_slots = 16;
inline constexpr int max_slab_slots = 6;
inline constexpr int max_box_rows = 256;
inline constexpr int slab_norm_bytes = 1024;  // after a slab, but for `access::rows`: each warp's copy of its norm
inline constexpr int max_slab_rows = 1024;    // a thread keeps one bit for each of its rows

// A warp's scratch in the epilogue, with pitches in floats that avoid bank conflicts: see store.cuh.
inline constexpr int element_pitch = warp_size + 1;
inline constexpr int column_pitch = warp_size + 8;
inline constexpr int slot_pitch = 4 * column_pitch + 4;
inline constexpr int column_slots = 4;

TILEWELD_HOST_DEVICE constexpr int scratch_floats(access store) {
  return store == access::rows      ? 0
         : store == access::columns ? column_slots * slot_pitch
                                    : block_channels * element_pitch;
}

/// Of those that take every access.
TILEWELD_HOST_DEVICE constexpr int widest_tile(bool hopper, bool split) {
  return hopper && !split ? max_tile_channels : 64;
}

/// Before a pairing kernel's one extra tap. Each piece keeps Hopper's tensor cores waiting a little, so the plain tiles
/// take seven taps of 64 channels at once. Split tiles that share their weights cut them alike, and so round alike.
constexpr int max_piece_bytes(const tile_shape& tile) {
  return (tile.hopper && tile.parts() == 1 ? 28 : 24 * ceil_div(tile.channels, widest_tile(tile.hopper, true))) * 1024;
}

/// Whether a tile's kernel can take its weights from two packed tiles.
TILEWELD_HOST_DEVICE constexpr bool may_straddle(const tile_shape& tile) {
  return max_tile_channels % tile.channels != 0;
}

/// `fixed_channels` is 0 for automatic tiles: the width that pads the outputs least, counting what narrow tiles cost.
inline filter_layout choose_layout(const layer_shape& shape, int element_bytes, bool split, bool hopper,
                                   int fixed_channels) {
  const int widest = widest_tile(hopper, split);
  const auto cost = [&](int width) { return ceil_div(shape.outputs, width) * (width + 3 * block_channels); };
  int channels = block_channels;
  for (int width = 2 * channels; width <= widest; width += block_channels) {
    if (cost(width) < cost(channels)) channels = width;
  }
  const int tiles = ceil_div(shape.outputs, widest);
  if (hopper && split && channels == widest && tiles % 2 == 0 && tiles > 2) channels = max_tile_channels;
  if (fixed_channels != 0) channels = least(fixed_channels, widest);
  return {shape.inputs, shape.outputs, shape.taps, element_bytes, channels, split ? 2 : 1, fixed_channels != 0};
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
