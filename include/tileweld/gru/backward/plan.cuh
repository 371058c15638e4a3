// How the blocks of the backward recurrence share a layer. It runs without a GPU.
#pragma once

#include <tileweld/gru/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// A task is this many units of as many samples, a thread for each.
inline constexpr int task_side = 16;
inline constexpr int task_threads = task_side * task_side;
inline constexpr int counter_pitch = 32;  // a cache line for each group of samples

/// H, as each gate's columns are padded: to whole chunks of a product.
constexpr int gate_pitch(int hidden) { return round_up(hidden, 32); }

/// Each tile of units of each direction is cut into `shares` of the groups of samples, and the blocks take those in
/// turn.
struct recurrence_shape {
  recurrence_shape(int hidden, int batch, int directions, int element_bytes, const device_facts& device)
      : tiles(gate_pitch(hidden) / task_side),
        groups(ceil_div(batch, task_side)),
        shares(clamped(device.multiprocessors / (directions * tiles), 1, groups)),
        items(directions * tiles * shares),
        blocks(least(items, device.multiprocessors)) {
    constexpr int static_bytes = 20 << 10;
    const int row_bytes = round_up(gates * gate_pitch(hidden) * element_bytes, 128) + 64;  // two rows cover all banks
    if (items == blocks && task_side * row_bytes + static_bytes <= device.shared_bytes) cached_row_bytes = row_bytes;
  }

  int tiles;
  int groups;
  int shares;
  int items;
  int blocks;
  int cached_row_bytes = 0;  // of the weights in shared memory, where a block has one item and they fit
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
