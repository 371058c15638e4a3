// Which kernels and tiles the first and last stages take. Host code can call all of it without a GPU.
#pragma once

#include <tileweld/triangle/schedule.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

enum class stage { first, last };

inline constexpr int table_bytes_per_position = 36;

struct stage_tile {
  int positions = 0;
  int warpgroups = 0;
  int shared_bytes = 0;
};

/// The warpgroups that a multiprocessor's registers hold, which is a kernel's launch bound too.
TILEWELD_HOST_DEVICE constexpr int max_warpgroups(stage which, int positions, bool split) {
  if (which == stage::first || positions < 128) return 4;
  return split ? 2 : 3;
}

/// The automatic tiles: every path has the narrow one, and Hopper the wide one too where operands are not split.
constexpr int narrow_positions(bool hopper, bool split) { return split && !hopper ? 32 : 64; }
inline constexpr int wide_positions = 128;

constexpr int tile_depth(stage which, widths width) {
  return which == stage::first ? padded_depth(width.channels) : output_depth(width);
}

constexpr int shared_bytes(stage which, widths width, int positions, bool split) {
  return positions * (tile_depth(which, width) * (split ? 4 : 2) + table_bytes_per_position);
}

constexpr bool fits(widths width, int positions, bool split, const device_facts& device) {
  return shared_bytes(stage::last, width, positions, split) <= device.shared_bytes;
}

/// For widths that fit the narrow tile.
inline stage_tile choose_tile(stage which, widths width, bool split, const device_facts& device) {
  constexpr int l1_weight_bytes = 80 * 1024;  // what L1 keeps beside four blocks' tiles
  const int rows = which == stage::first ? 4 * side_channels(width) : output_bands(width) * band_rows;
  const bool weights_fit_l1 = rows * tile_depth(which, width) * (split ? 4 : 2) <= l1_weight_bytes;
  // A wide tile halves the traffic in weights. The last stage pays for it in registers.
  const bool wide = device.hopper && !split && (which == stage::first || !weights_fit_l1) &&
                    shared_bytes(which, width, wide_positions, split) <= device.shared_bytes;
  const int positions = wide ? wide_positions : narrow_positions(device.hopper, split);
  const int bytes = shared_bytes(which, width, positions, split);
  // Small blocks overlap each other best, but fewer, larger ones leave L1 more room.
  const int most = max_warpgroups(which, positions, split);
  const int blocks = least(device.shared_bytes / bytes, weights_fit_l1 || most % 2 == 1 ? most : 2);
  return {positions, most % blocks == 0 ? most / blocks : most, bytes};
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
