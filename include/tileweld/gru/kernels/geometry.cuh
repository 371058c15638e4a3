// The blocks and the shared memory of each GRU kernel, as plain functions of sizes and device facts.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/gru/kernels/layout.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The warps of a block that multiply.
inline constexpr int block_warps = 8;
inline constexpr int block_threads = block_warps * warp_size;

/// A cluster's blocks have a third warpgroup, which moves data: one warp loads, and the others hand on. In a chain of
/// layers, half of the warps that multiply work for the next layer.
inline constexpr int cluster_threads = block_threads + warpgroup_size;
inline constexpr int drain_warps = 3;
inline constexpr int chained_warps = block_warps / 2;
inline constexpr int cluster_state_buffers = 4;
inline constexpr int cluster_ring_steps = 8;
inline constexpr int largest_cluster = 16;

/// A chain's counters are the ticket, and then this many for each block: a sector of their own.
inline constexpr int block_counters = 8;

/// The compile-time shape of a kernel that keeps W_hh in registers. A warp holds `depth` fragments of one tile's
/// weights, and `splits` warps share the tile: one in the resident kernel, two or four in the cluster kernel.
struct resident_shape {
  int depth;
  int splits;
  int parts;
  int element_bytes;
  bool is_hopper;  // where a cluster's warps that multiply get the others' registers

  static constexpr int header_bytes = 256;

  TILEWELD_HOST_DEVICE constexpr int width() const { return depth * splits * fragment_depth; }
  TILEWELD_HOST_DEVICE constexpr bool clustered() const { return splits > 1; }
  TILEWELD_HOST_DEVICE constexpr int warp_products() const { return depth * gates * (2 * parts - 1); }

  /// How many of the `depth` fragments fit in registers beside the rest of a step.
  TILEWELD_HOST_DEVICE constexpr int held() const {
    const int crowding = parts == 2 && splits == 2 && depth > 8 ? 1 : 0;  // two units of a thread, and long loads
    return least(depth, (!clustered() ? 144 : is_hopper ? 156 : 84) / (4 * gates * parts) - crowding);
  }

  TILEWELD_HOST_DEVICE constexpr int state_buffers() const { return clustered() ? cluster_state_buffers : 2; }
  TILEWELD_HOST_DEVICE constexpr int state_bytes() const { return parts * group_samples * width() * half_bytes; }

  /// Steps of input projections in shared memory. They cover a read from device memory, so long steps need fewer.
  TILEWELD_HOST_DEVICE constexpr int ring_steps() const {
    return clustered() ? cluster_ring_steps : least(8, 2 + 108 / warp_products());
  }

  // The bytes of one tile.
  TILEWELD_HOST_DEVICE constexpr int ring_step_bytes() const { return group_samples * tile_rows * element_bytes; }
  TILEWELD_HOST_DEVICE constexpr int partial_bytes() const { return clustered() ? splits * gates * fragment_bytes : 0; }
  TILEWELD_HOST_DEVICE constexpr int staging_bytes() const {
    return clustered() ? group_samples * parts * tile_units * half_bytes : 0;
  }
  TILEWELD_HOST_DEVICE constexpr int parking_bytes() const {
    return splits * (depth - held()) * parts * gates * fragment_bytes;
  }
};

/// Where the arrays of a block of `tiles` tiles start. The header and the state buffers come before them.
struct team_memory {
  int ring;
  int partials;
  int staging;
  int drains;
  int unscales;  // of the next layer's rows, for each warp that drains
  int parking;
  int bytes;

  constexpr team_memory(const resident_shape& shape, int tiles, bool chained)
      : ring(resident_shape::header_bytes + shape.state_buffers() * shape.state_bytes()),
        partials(ring + tiles * shape.ring_steps() * shape.ring_step_bytes()),
        staging(partials + 2 * tiles * shape.partial_bytes()),
        drains(staging + tiles * shape.staging_bytes()),
        unscales(drains + (chained ? drain_warps * tiles * shape.partial_bytes() : 0)),
        parking(unscales + (chained ? drain_warps * tiles * tile_rows * 4 : 0)),
        bytes(parking + (chained ? 2 : 1) * tiles * shape.parking_bytes()) {}
};

/// One way to spread a cell over a team of blocks.
struct team_shape {
  int kernel = 0;  // the index of its `resident_shape`
  resident_shape shape{};
  int tiles = 0;  // of each block
  int blocks = 0;
  int at_once = 0;  // the teams that the card holds

  int threads() const { return shape.clustered() ? cluster_threads : tiles * warp_size; }
  team_memory memory(bool chained) const { return {shape, tiles, chained}; }

  bool can_chain(const device_facts& device) const {
    return shape.clustered() && tiles * shape.splits <= chained_warps && memory(true).bytes <= device.shared_bytes;
  }
};

/// The rescue kernel's shared memory holds three vectors of the state.
inline constexpr int rescue_threads = block_threads;
constexpr int rescue_shared_bytes(int hidden) { return 3 * 4 * padded_hidden(hidden); }

/// The tiny kernel gives each unit a lane, and holds that unit's rows of both matrices in its registers.
inline constexpr int tiny_threads = 128;
inline constexpr int tiny_hidden = 16;
inline constexpr int tiny_inputs = 32;

/// In the step and grid kernels, half of a block's warps multiply the state and half the input, if it has one.
inline constexpr int operand_warps = block_warps / 2;
inline constexpr int group_sum_bytes = block_warps * gates * fragment_bytes;

/// A block of the step kernel takes `groups` groups of samples, and `splits` warps share each of its tiles' products.
struct step_shape {
  static constexpr int few_groups = 2;
  static constexpr int many_groups = 8;

  /// The smallest blocks that make one wave.
  step_shape(int hidden, index_t batch, int directions, const device_facts& device) {
    const auto overflows = [&] { return across(batch) * down(hidden) * directions > device.multiprocessors; };
    if (overflows() && batch > many_groups / 2 * group_samples) groups = many_groups;
    while (overflows() && splits > 1 && groups == many_groups) splits /= 2, tiles *= 2;
  }

  index_t across(index_t batch) const { return ceil_div(batch, groups * group_samples); }
  int down(int hidden) const { return ceil_div(hidden, tiles * tile_units); }

  int groups = few_groups;
  int splits = operand_warps;
  int tiles = 1;
};

/// The grid kernel's blocks take this many groups at a time, and each warp holds `grid_depth` fragments in registers.
inline constexpr int grid_groups = block_warps / 2;
TILEWELD_HOST_DEVICE constexpr int grid_depth(int parts) { return 8 / parts; }

/// Each tile of each cell is cut into `shares` of the batch's groups. The blocks take those tasks in turn.
struct grid_shape {
  int tasks = 0;
  int blocks = 0;
  int shares = 1;
  int groups = 0;
  bool reset_before = false;

  /// Each ends with the blocks handing a vector to each other.
  TILEWELD_HOST_DEVICE int turns_per_step() const { return reset_before ? 2 : 1; }

  /// That vector, for all the samples of one cell.
  TILEWELD_HOST_DEVICE index_t turn_bytes(int hidden, int parts) const {
    return index_t{groups} * group_samples * padded_hidden(hidden) * parts * half_bytes;
  }
};

inline grid_shape choose_grid(int hidden, int batch, int cells, bool reset_before, const device_facts& device) {
  const int tiles = cells * tile_count(hidden);
  const int groups = ceil_div(batch, group_samples);
  const int shares = ceil_div(groups, ceil_div(groups, greatest(device.multiprocessors / tiles, 1)));
  return {tiles * shares, least(tiles * shares, device.multiprocessors), shares, groups, reset_before};
}

/// The wide kernel has two warpgroups, each for a group of at most 64 samples, and on Hopper a third that loads and
/// counts.
inline constexpr int wide_warpgroups = 2;
TILEWELD_HOST_DEVICE constexpr int wide_threads(bool is_hopper) {
  return (wide_warpgroups + (is_hopper ? 1 : 0)) * warpgroup_size;
}
inline constexpr int wide_samples = 64;

/// Its operands are panels of this depth.
inline constexpr int panel_depth = 64;
inline constexpr int wide_max_stages = 16;
inline constexpr int wide_header_bytes = 2048;

/// The panels of the state in one stage of its ring. A stage takes some 200 cycles to pass, which is longer than the
/// product of one panel with a single tile.
TILEWELD_HOST_DEVICE constexpr int panels_per_stage(int parts, int tiles) { return 2 / (parts * tiles); }

/// `teams` teams of `blocks` blocks for each cell, which share `groups` groups of `rows` samples.
struct wide_shape {
  int tiles = 0;  // of each block
  int blocks = 0;
  int teams = 0;  // none if the weights do not fit the card
  int groups = 0;
  int rows = 0;  // a multiple of 8
  int panels = 0;
  int panel_bytes = 0;  // of the state
  int stage_bytes = 0;
  int stages = 0;      // none without Hopper
  int image_turn = 0;  // the stages by which a state moves the ring on
  int shared_bytes = 0;
  bool stacks = false;  // both parts of the state fit in one product's rows

  /// One copy of a group's state as operands.
  TILEWELD_HOST_DEVICE int image_bytes() const { return panels * panel_bytes; }
};

/// `chained` cells hold two matrices, and a whole state in their ring.
inline wide_shape shape_wide(int hidden, int batch, int cells, int parts, int tiles, bool chained,
                             const device_facts& device) {
  constexpr int fewest_stages = 2;
  wide_shape wide;
  wide.tiles = tiles;
  wide.blocks = tile_count(hidden) / tiles;
  wide.panels = ceil_div(hidden, panel_depth);
  const int stage_panels = panels_per_stage(parts, tiles);
  const int row_bytes = parts * panel_depth * half_bytes;  // in a panel
  const int fixed_bytes = wide_header_bytes + (chained ? 2 : 1) * wide.panels * tiles * tile_rows * row_bytes;
  const int ring_bytes = device.hopper ? device.shared_bytes - fixed_bytes : 0;
  const int ring_rows = ring_bytes / (round_up(wide.panels, stage_panels) * row_bytes) / group_samples * group_samples;
  const int most_rows = chained ? least(ring_rows, wide_samples) : wide_samples;
  const int most_teams = device.multiprocessors / (cells * wide.blocks);
  if (most_teams == 0 || most_rows <= 0) return wide;

  const int needed = ceil_div(batch, most_teams * most_rows);
  const int team_groups = needed == 1 ? 1 : round_up(needed, wide_warpgroups);
  wide.rows = round_up(ceil_div(batch, most_teams * team_groups), group_samples);
  wide.groups = ceil_div(batch, wide.rows);
  wide.stacks = device.hopper && parts == 2 && 2 * wide.rows <= wide_samples;
  wide.panel_bytes = wide.rows * row_bytes;
  wide.stage_bytes = stage_panels * wide.panel_bytes;
  wide.stages = least(ring_bytes / wide.stage_bytes, wide_max_stages);
  wide.image_turn = ceil_div(wide.panels, stage_panels) % greatest(wide.stages, 1);
  wide.shared_bytes = fixed_bytes + wide.stages * wide.stage_bytes;
  if (device.hopper ? wide.stages >= fewest_stages : fixed_bytes <= device.shared_bytes)
    wide.teams = least(most_teams, wide.groups);
  return wide;
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
