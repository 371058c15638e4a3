// How the blocks of the backward recurrence share a layer. It runs without a GPU.
#pragma once

#include <tileweld/gru/kernels/geometry.cuh>
#include <tileweld/gru/problem.cuh>
#include <tileweld/training/plan.cuh>

#include <optional>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// A task of the grid kernel is this many units of this many samples, a thread for each.
inline constexpr int task_units = training::warp_outputs;
inline constexpr int task_samples = training::group_samples;
inline constexpr int task_threads = task_units * task_samples;
inline constexpr int counter_pitch = 32;  // a cache line for each group of samples

/// H, as each gate's columns are padded: to whole chunks of a product.
constexpr int gate_pitch(int hidden) { return round_up(hidden, training::warp_outputs); }

/// Each tile of units of each direction is cut into `shares` of the groups of samples, and the blocks take those in
/// turn.
struct recurrence_shape {
  recurrence_shape(int hidden, int batch, int directions, int element_bytes, const device_facts& device)
      : tiles(gate_pitch(hidden) / task_units),
        groups(ceil_div(batch, task_samples)),
        shares(clamped(device.multiprocessors / (directions * tiles), 1, groups)),
        items(directions * tiles * shares),
        blocks(least(items, device.multiprocessors)) {
    constexpr int static_bytes = 20 << 10;
    const int bytes = task_units * gates * gate_pitch(hidden) * element_bytes;
    if (items == blocks && bytes + static_bytes <= device.shared_bytes) cached_bytes = bytes;
  }

  int tiles;
  int groups;
  int shares;
  int items;
  int blocks;
  int cached_bytes = 0;  // of the weights in shared memory, where a block has one item and they fit
};

inline constexpr int cluster_threads = 512;
inline constexpr int cluster_samples = 2 * training::group_samples;  // at most

/// How a cluster divides a layer.
struct cluster_shape {
  int blocks;
  int units;    // of each block
  int samples;  // of each cluster

  TILEWELD_HOST_DEVICE int operand_rows() const { return round_up(samples, training::group_samples); }

  int shared_bytes(int hidden, int element_bytes) const {
    constexpr int barrier_bytes = 8;
    return gates * units * (gate_pitch(hidden) + 2 * operand_rows()) * element_bytes +
           blocks * samples * units * static_cast<int>(sizeof(float)) + barrier_bytes;
  }

  /// Of a step, from the rates of shared memory, which also carries the exchange. Split operands take the tensor cores
  /// about twice as long as the weights' loads, for each group of samples.
  double cycles(int hidden, int element_bytes, bool is_split) const {
    constexpr double latency = 900;
    const double weight_loads = gates * units * gate_pitch(hidden) * element_bytes / 128.0;
    return latency + weight_loads * (is_split ? operand_rows() / 4.0 : 1 + operand_rows() / 32.0) +
           gate_pitch(hidden) * samples / 8.0 + 8 * blocks;
  }
};

/// The fastest that can hold the layer, if any can. `at_once[blocks]` clusters of a size fit on the card.
inline std::optional<cluster_shape> choose_cluster(int hidden, int batch, int directions, int element_bytes,
                                                   bool is_split, const int (&at_once)[largest_cluster + 1],
                                                   const device_facts& device) {
  std::optional<cluster_shape> best;
  double fewest = 0;
  const int all_units = gate_pitch(hidden);
  const int chunk = training::chunk_bytes / element_bytes;
  if (all_units > cluster_threads / warp_size * training::warp_outputs) return best;
  for (int units = chunk; units <= round_up(all_units / 2, chunk); units += chunk) {
    for (int samples = 1; samples <= least(cluster_samples, cluster_threads / units); ++samples) {
      const cluster_shape shape{greatest(ceil_div(all_units, units), 2), units, samples};
      if (shape.blocks > largest_cluster || at_once[shape.blocks] == 0 ||
          shape.shared_bytes(hidden, element_bytes) > device.shared_bytes)
        break;
      const index_t waves = ceil_div(index_t{ceil_div(batch, samples)} * directions, at_once[shape.blocks]);
      const double cycles = static_cast<double>(waves) * shape.cycles(hidden, element_bytes, is_split);
      if (!best || cycles < fewest) best = shape, fewest = cycles;
    }
  }
  return best;
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
