// How the warps of a block, and the blocks of a cluster, divide a layer. Plain functions, so the host can test them.
//
// A job is one row of units: 32 outputs. With eight jobs or more each warp takes every eighth; with fewer, several
// warps share one by inputs. In a cluster:
//
//   first layer, if small   every block computes all of it            nothing to exchange
//   hidden layers           divided by outputs                        all-gather of the activations
//   last hidden layer       divided by outputs                        each block keeps its own...
//   output layer            divided by inputs                         ...and only the narrow partial sums travel
#pragma once

#include <tileweld/ode/kernels/network.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr int block_warps = 8;
inline constexpr int block_threads = block_warps * warp_size;
inline constexpr int max_cluster = 16;
inline constexpr int mma_samples = 8;

/// A warp loads this many units at a time, and the first of a layer while the layer before is still being finished.
inline constexpr int prefetched_units = 2;

struct block_range {
  int first;
  int count;
};

TILEWELD_HOST_DEVICE constexpr block_range part_of(block_range whole, int part, int parts) {
  const int first = whole.count * part / parts;
  return {whole.first + first, whole.count * (part + 1) / parts - first};
}

/// What one block computes of a layer, in units.
struct layer_share {
  block_range outputs;
  block_range inputs;
  bool exchanged;
};

TILEWELD_HOST_DEVICE layer_share share_of(const packed_network& network, int layer, int rank, int cluster) {
  const block_range outputs{0, network.blocks[layer + 1]};
  const block_range inputs{0, network.blocks[layer]};
  const int last = network.layers - 1;
  const bool small_first = layer == 0 && last > 1 && outputs.count * inputs.count <= block_warps * prefetched_units;
  if (cluster == 1 || small_first) return {outputs, inputs, false};
  if (layer == last) return {outputs, part_of(inputs, rank, cluster), true};
  return {part_of(outputs, rank, cluster), inputs, layer != last - 1};
}

/// What one warp computes of a layer.
struct alignas(16) warp_task {
  int unit;       // the first job's first
  int depth;      // units in each job; 0 for an idle warp
  int input;      // the block of inputs that the first unit multiplies
  int output;     // the first job's block of outputs
  int jobs;       // at least 1
  int finishes;   // whether this warp gathers the job's sums and activates them
  int parts;      // warps that share a job...
  int spacing;    // ...and how far apart they are
  int job_units;  // from one job's first unit to the next one's
  int bias;       // the first job's first
  int exchanged;
  float unscale;
};

TILEWELD_HOST_DEVICE warp_task task_of(const packed_network& network, int layer, const layer_share& share, int warp) {
  warp_task task{};
  task.spacing = 1;
  while (task.spacing < least(share.outputs.count, block_warps)) task.spacing *= 2;
  task.parts = least(block_warps / task.spacing, ceil_div(share.inputs.count, prefetched_units));
  task.jobs = 1;
  task.exchanged = share.exchanged ? 1 : 0;
  const int job = warp % task.spacing;
  const int part = warp / task.spacing;
  if (job >= share.outputs.count || part >= task.parts) return task;

  const block_range inputs = part_of(share.inputs, part, task.parts);
  task.depth = inputs.count;
  task.input = inputs.first;
  task.output = share.outputs.first + job;
  task.unit = network.first_unit[layer] + task.output * network.blocks[layer] + inputs.first;
  task.jobs = ceil_div(share.outputs.count - job, block_warps);
  task.finishes = part == 0 ? 1 : 0;
  task.job_units = block_warps * network.blocks[layer];
  task.bias = network.first_bias[layer] + task.output * unit_width;
  return task;
}

/// The sizes of warp_tiles.cuh's `operand_block` and `partial_sums`, and of resident_mlp.cuh's storage.
TILEWELD_HOST_DEVICE constexpr int operand_block_bytes(int planes) {
  return mma_samples * (planes * unit_width * 2 + 16);
}
TILEWELD_HOST_DEVICE constexpr int partial_sums_bytes(int features) { return mma_samples * (features + 4) * 4; }

/// The bytes of weights that one block of the resident kernel multiplies, and where it keeps them.
struct resident_layout {
  int planes;
  bool scaled;
  int groups;  // of eight samples
  int state;
  int hidden;
  int cluster;

  TILEWELD_HOST_DEVICE constexpr int first_bytes() const { return 2 * planes * hidden * state; }
  TILEWELD_HOST_DEVICE constexpr int middle_bytes() const { return 2 * planes * hidden * hidden / cluster; }
  TILEWELD_HOST_DEVICE constexpr int last_bytes() const { return first_bytes() / cluster; }

  /// Whether the first and last layers fit in the registers too. If not, they wait in shared memory.
  TILEWELD_HOST_DEVICE constexpr bool keeps_outer_layers() const {
    const int last_copies = cluster == 1 ? 1 : block_warps * 16 / state;
    const int registers = (first_bytes() + middle_bytes() + last_copies * last_bytes()) / block_threads / 4;
    return registers <= (scaled ? 160 : 192);
  }

  TILEWELD_HOST_DEVICE constexpr int shared_bytes() const {
    constexpr int header = 128;  // the barriers, the notes of a second solve and the scales
    const int own = hidden / cluster;
    const int biases = ((max_layers - 1) * greatest(own, state) + 2 * hidden) * 4;
    const int operands = (state + 2 * hidden + own) / unit_width * operand_block_bytes(planes);
    const int sums = block_warps * unit_width / own * partial_sums_bytes(own) +
                     (cluster == 1 ? block_warps : 2 * cluster) * partial_sums_bytes(state);
    return header + biases + groups * (operands + sums) + (keeps_outer_layers() ? 0 : first_bytes() + last_bytes());
  }
};

/// A `resident_mlp` in one block skips the groups that a tile of so few samples leaves empty.
TILEWELD_HOST_DEVICE constexpr int resident_short_samples(int samples, int cluster) {
  return cluster == 1 ? mma_samples : samples;
}

/// The weights that an H100's L1 holds beside that.
inline constexpr int resident_cache_bytes = 152 * 1024;

/// Where the arrays of a `shared_mlp` start in its shared memory, in bytes. Its tasks and barriers come first.
struct block_layout {
  static constexpr int header_bytes = 4096;
  static constexpr int sums_bytes = partial_sums_bytes(unit_width);

  /// `groups` counts the samples in eights.
  TILEWELD_HOST_DEVICE constexpr block_layout(int planes, int groups, int state_blocks, int hidden_blocks,
                                              int exchanged_blocks)
      : state(header_bytes + block_warps * groups * sums_bytes),
        hidden(state + state_blocks * groups * operand_block_bytes(planes)),
        hidden_bytes(hidden_blocks * groups * operand_block_bytes(planes)),
        exchange(hidden + 2 * hidden_bytes),
        exchange_bytes(exchanged_blocks * groups * sums_bytes) {}

  TILEWELD_HOST_DEVICE block_layout(int planes, int groups, const packed_network& network, int cluster)
      : block_layout(planes, groups, network.blocks[0], network.widest_hidden_blocks(),
                     cluster > 1 ? cluster * network.blocks[network.layers] : 0) {}

  TILEWELD_HOST_DEVICE constexpr int bytes() const { return exchange + 2 * exchange_bytes; }

  static constexpr int warp_sums = header_bytes;  // one job's for each warp
  int state;
  int hidden;  // two buffers, for alternate layers
  int hidden_bytes;
  int exchange;  // two buffers of every block's partial outputs, for alternate exchanges
  int exchange_bytes;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
