// How a backward pass is cut into chunks of steps and blocks of samples. It runs without a GPU.
#pragma once

#include <tileweld/ode/kernels/geometry.cuh>
#include <tileweld/training/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

using training::warp_outputs;

inline constexpr int warp_groups = 2;
inline constexpr int warp_samples = warp_groups * training::group_samples;
inline constexpr int most_block_samples = 4 * warp_samples;
inline constexpr int walk_threads = 256;
inline constexpr int max_chunk_steps = 64;  // which a kernel's parameters list

inline constexpr int largest_cluster = 8;
inline constexpr int cluster_barrier_bytes = 128;  // before the operands, which stay aligned

/// One time in 16 bits is too coarse. What its rounding leaves is a further input, with the same weights.
inline int time_remainders(const network_shape& shape) { return shape.time_features == 1 ? 1 : 0; }

/// With the remainder of a time among them.
inline int first_inputs(const network_shape& shape) {
  return static_cast<int>(shape.all_columns()) + (shape.columns.time.count > 0 ? time_remainders(shape) : 0);
}

/// Of a layer's inputs, or for `layers`, of the network's outputs.
inline int padded_width(const network_shape& shape, int layer) {
  return round_up(layer == 0 ? first_inputs(shape) : shape.widths[layer], warp_outputs);
}

/// Which of a product's outputs are wanted, in whole `warp_outputs`.
struct output_parts {
  int first;
  int end;
  bool is_divided;  // among a cluster's blocks, or else each computes all
};

/// Of the first layer's inputs, those that hold the state, and the conditioning if its gradient is wanted.
inline output_parts parts_of(const ode_columns& columns, bool with_conditioning) {
  const column_range& state = columns.state;
  const column_range& other = with_conditioning ? columns.conditioning : state;
  return {static_cast<int>(least(state.first, other.first) / warp_outputs),
          static_cast<int>(ceil_div(greatest(state.first + state.count, other.first + other.count), warp_outputs)),
          false};
}

namespace on_chip {

inline constexpr int layers = 3;
inline constexpr int panel = 64;  // the most inputs of the first layer, and outputs of the last
inline constexpr int hidden = 2 * panel;
inline constexpr int samples = 2 * warpgroup_samples;
inline constexpr int threads = 2 * warpgroup_size;

/// Whether the kernel of on_chip.cuh can take a network of 16-bit gradients.
inline bool holds(const network_shape& shape, const device_facts& device) {
  return device.hopper && shape.is_plain() && shape.layers == layers && shape.widest_hidden() <= hidden &&
         first_inputs(shape) <= panel && shape.columns.state.first + shape.outputs() <= panel;
}

/// Its blocks for a chunk, or 0 where the other kernels take that. Their time grows with the columns that they store;
/// this one's stays the same until the card is full.
inline index_t blocks_for(const network_shape& shape, index_t steps, int stages, index_t batch,
                          const device_facts& device) {
  constexpr index_t least_columns = 16'000;  // for each multiprocessor: where the two met on an H200
  index_t columns = 0;
  for (int layer = 0; layer <= layers; ++layer) columns += batch * padded_width(shape, layer);
  if (steps == 0 || stages > 1 || columns < least_columns * device.multiprocessors) return 0;
  const index_t tiles = ceil_div(batch, samples);
  return least(tiles,
               training::most_slices(hidden, hidden,
                                     tiles * samples * greatest<index_t>(least<index_t>(steps, max_chunk_steps), 2),
                                     device.multiprocessors));
}

}  // namespace on_chip

namespace resident {

inline constexpr int state = 64;
inline constexpr int hidden = 256;

/// Split weights take the registers of two blocks.
TILEWELD_HOST_DEVICE constexpr resident_layout layout_of(int planes, bool scaled) {
  return {planes, scaled, planes, state, hidden, planes};
}

/// Whether the kernel of resident.cuh can take a network.
inline bool holds(const network_shape& shape, const resident_layout& layout, const device_facts& device) {
  return shape.is_plain() && shape.state() <= state && shape.outputs() == shape.state() &&
         shape.widest_hidden() <= hidden && (layout.cluster == 1 || device.clusters) &&
         layout.shared_bytes() <= device.shared_bytes;
}

/// `retrace` catches up the sooner, the more of the registers is padding, and the more layers are loaded in each step.
inline index_t most_samples(const network_shape& shape, const resident_layout& layout, const device_facts& device) {
  const bool is_deep = shape.layers > 3;
  const int waves = shape.widest_hidden() > hidden / 2 ? (is_deep ? 1 : 4) : (is_deep ? 0 : 1);
  return index_t{waves} * device.multiprocessors / layout.cluster * layout.groups * mma_samples;
}

}  // namespace resident

/// Every layer's inputs and gradients are kept for each evaluation of a chunk, until the weights' gradients are summed.
inline int chunk_steps(const network_shape& shape, index_t steps, int stages, index_t batch, int element_bytes) {
  constexpr index_t budget_bytes = index_t{256} << 20;
  index_t elements = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    const int copies = shape.parts[layer].norm ? 4 : shape.parts[layer].any() ? 2 : 1;
    elements += padded_width(shape, layer) + copies * padded_width(shape, layer + 1);
  }
  const index_t most = clamped<index_t>(budget_bytes / (elements * element_bytes * stages * batch), 1, max_chunk_steps);
  return static_cast<int>(steps == 0 ? 1 : ceil_div(steps, ceil_div(steps, most)));
}

/// How a launch divides its samples, and the scratch of each block: two operands in turn, and then `floats` sums for
/// each sample, under a method of `stages`; 0 needs none. That lies in shared memory if it leaves most of L1 to the
/// weights, and otherwise in the workspace.
struct walk_shape {
  walk_shape() = default;

  walk_shape(const network_shape& shape, int stages, index_t all_samples, int element_bytes, const device_facts& device)
      : floats(stages == 0 ? 0 : stages * padded_width(shape, 0) + round_up(static_cast<int>(shape.state()), 4)) {
    constexpr index_t most_shared_bytes = index_t{64} << 10;
    for (int layer = 0; layer <= shape.layers; ++layer) widest = greatest(widest, padded_width(shape, layer));
    const index_t sample_bytes = index_t{2} * widest * element_bytes + index_t{floats} * greatest(element_bytes, 4);
    while (samples < most_block_samples && 2 * samples * sample_bytes <= most_shared_bytes &&
           all_samples >= index_t{3} * samples * device.multiprocessors) {
      samples *= 2;
    }
    block_bytes = samples * sample_bytes;
    is_shared = block_bytes <= most_shared_bytes;
  }

  /// Lets as many blocks share each tile as shorten its way, of which all have some outputs of every hidden layer, and
  /// which the card holds at once: `resident[i]` in clusters of i. They then have a third operand, for what is not
  /// exchanged.
  void share_tiles(const network_shape& shape, index_t batch, int element_bytes,
                   const int (&resident)[largest_cluster + 1]) {
    const int fewest_parts = ceil_div(*std::min_element(shape.widths + 1, shape.widths + shape.layers), warp_outputs);
    const int most_parts = ceil_div(shape.widest_hidden(), warp_outputs);
    for (int size = 2; size <= least(fewest_parts, +largest_cluster) && is_shared && samples == warp_samples; ++size) {
      const bool shortens = ceil_div(most_parts, size) < ceil_div(most_parts, cluster);
      if (shortens && ceil_div(batch, samples) * size <= resident[size]) cluster = size;
    }
    if (cluster > 1) block_bytes += cluster_barrier_bytes + index_t{samples} * widest * element_bytes;
  }

  int samples = warp_samples;  // of a block, or of its cluster
  int cluster = 1;
  int widest = 0;
  int floats = 0;
  index_t block_bytes = 0;
  bool is_shared = true;
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
