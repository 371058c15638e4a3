// The GRU kernels' geometry, and the choice among them, as plain functions of sizes and device facts.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/gru/layout.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline constexpr int block_warps = 8;
inline constexpr int block_threads = block_warps * warp_size;

/// The resident kernel's compile-time shape. A warp holds `depth` fragments of one tile's weights, and `splits` warps
/// share the tile.
struct resident_shape {
  int depth;
  int splits;
  int parts;
  int element_bytes;

  static constexpr int state_buffers = 3;
  static constexpr int header_bytes = 128;

  TILEWELD_HOST_DEVICE constexpr int width() const { return depth * splits * fragment_depth; }
  TILEWELD_HOST_DEVICE constexpr bool clustered() const { return splits > 1; }

  /// How many fragments of W_hh, and then of the next layer's W_ih, fit in registers beside the rest of a step.
  TILEWELD_HOST_DEVICE constexpr int register_depth() const { return 144 / (4 * gates * parts); }
  TILEWELD_HOST_DEVICE constexpr int held() const { return least(depth, register_depth()); }
  TILEWELD_HOST_DEVICE constexpr int held_next() const { return least(depth, register_depth() - held()); }

  /// Where W_hh alone fills the registers, a second matrix would not fit the rest of the multiprocessor.
  TILEWELD_HOST_DEVICE constexpr bool can_feed() const { return held_next() > 0; }

  /// Steps of input projections in shared memory: enough to cover a read from device memory.
  TILEWELD_HOST_DEVICE constexpr int ring_steps() const { return clustered() || element_bytes > 2 ? 4 : 6; }

  // A block's shared memory is the header, the state buffers, and then for each tile these four arrays.
  TILEWELD_HOST_DEVICE constexpr int state_bytes() const { return parts * group_samples * (width() * half_bytes + 16); }
  TILEWELD_HOST_DEVICE constexpr int ring_bytes() const {
    return ring_steps() * group_samples * tile_rows * element_bytes;
  }
  TILEWELD_HOST_DEVICE constexpr int partial_bytes() const {
    return clustered() ? 2 * splits * group_samples * tile_rows * 4 : 0;
  }
  TILEWELD_HOST_DEVICE constexpr int staging_bytes() const {
    return clustered() ? group_samples * parts * tile_units * half_bytes : 0;
  }
  TILEWELD_HOST_DEVICE constexpr int parking_bytes(bool chained) const {
    return splits * (depth - held() + (chained ? depth - held_next() : 0)) * parts * gates * fragment_bytes;
  }

  TILEWELD_HOST_DEVICE constexpr int tile_bytes(bool chained) const {
    return ring_bytes() + partial_bytes() + staging_bytes() + parking_bytes(chained);
  }
  TILEWELD_HOST_DEVICE constexpr int shared_bytes(int tiles, bool chained) const {
    return header_bytes + state_buffers * state_bytes() + tiles * tile_bytes(chained);
  }
};

/// One way to spread a cell over a team of blocks.
struct team_shape {
  int kernel = 0;  // the index of its `resident_shape`
  resident_shape shape{};
  int tiles = 0;  // of each block
  int blocks = 0;
  int at_once = 0;  // the teams that the card holds

  int threads() const { return tiles * shape.splits * warp_size; }

  /// A cluster's blocks ask for over half a multiprocessor, so that no two share its tensor cores.
  int shared_bytes(bool chained) const {
    return greatest(shape.shared_bytes(tiles, chained), shape.clustered() ? hopper_shared_bytes / 2 + 1024 : 0);
  }
};

/// The teams that can hold H units. `at_once` is left for the occupancy API.
inline std::vector<team_shape> possible_teams(const std::vector<resident_shape>& shapes, int hidden,
                                              const device_facts& device) {
  constexpr int largest_cluster = 16;
  const int tiles = tile_count(hidden);
  std::vector<team_shape> teams;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const resident_shape& shape = shapes[i];
    if (shape.width() < hidden || (shape.clustered() && !device.hopper)) continue;
    const auto consider = [&](int block_tiles) {
      const team_shape team{static_cast<int>(i), shape, block_tiles, ceil_div(tiles, block_tiles)};
      const bool fits = team.threads() <= block_threads && team.shared_bytes(false) <= device.shared_bytes;
      if (fits && team.blocks <= largest_cluster && (team.blocks > 1) == shape.clustered()) teams.push_back(team);
    };
    if (shape.clustered()) {
      for (int warps = block_warps / 2; warps <= block_warps; warps *= 2) consider(warps / shape.splits);
    } else {
      consider(tiles);
    }
  }
  return teams;
}

/// The cycles of one step, fitted to an H100. Only the order among the choices matters.
inline double step_cycles(const team_shape& team, int hidden, int samples, bool chained) {
  constexpr double mma_cycles = 6.5;
  constexpr double exchanged_bytes_per_cycle = 24;
  const resident_shape& shape = team.shape;
  const int warps_per_core = ceil_div(team.tiles * shape.splits, 4);
  const double product = mma_cycles * warps_per_core * shape.depth * gates * (2 * shape.parts - 1);
  const double parked = team.tiles * shape.parking_bytes(true) / 128.0;
  const double feeding = chained ? greatest(product, parked) + 150 : 0;
  if (!shape.clustered()) return product + feeding + 200 + 60.0 * warps_per_core * ceil_div(samples, half_group);
  const double exchange = 400 + samples * hidden * shape.parts * half_bytes / exchanged_bytes_per_cycle;
  return product + 300 + greatest(exchange + 4 * team.blocks, feeding);
}

enum class kernel_kind { resident, wide, grid };

/// How a run of cells is launched.
struct kernel_choice {
  kernel_kind kind = kernel_kind::grid;
  double cycles = 0;  // of one step of all the cells
  // Of the resident kernel alone:
  team_shape team;
  int samples = 0;  // of each team
  bool chained = false;
};

/// One step's share of a separate input projection.
inline double projection_cycles(int hidden, int batch, int parts, const device_facts& device) {
  const double flops_per_cycle = (parts == 1 ? 2500.0 : 400.0) * device.multiprocessors;
  return 2.0 * gates * hidden * hidden * batch / flops_per_cycle;
}

/// The best resident launch for `layers` layers of `directions` cells each; `cycles` is 0 if there is none.
inline kernel_choice choose_resident(const std::vector<team_shape>& teams, int hidden, int batch, int layers,
                                     int directions, bool can_chain, const device_facts& device) {
  kernel_choice best;
  for (const team_shape& team : teams) {
    for (const bool chained : {false, true}) {
      const bool fits_chained = can_chain && team.shape.can_feed() && team.shared_bytes(true) <= device.shared_bytes;
      if (chained && (layers == 1 || !fits_chained)) continue;
      const double projection = projection_cycles(hidden, batch, team.shape.parts, device);
      for (int samples = least(batch, group_samples); samples >= 1 && team.at_once > 0; --samples) {
        const index_t count = index_t{ceil_div(batch, samples)} * (chained ? layers : directions);
        const double launch =
            static_cast<double>(ceil_div(count, team.at_once)) * step_cycles(team, hidden, samples, chained);
        const double cycles = chained ? launch : layers * launch + (layers - 1) * projection;
        if (best.cycles == 0 || cycles < best.cycles) best = {kernel_kind::resident, cycles, team, samples, chained};
      }
    }
  }
  return best;
}

/// The steps between two hand-overs along a chain. Each one costs about a step, and each delays the next layer.
inline int handover_interval(int steps, int layers) {
  int interval = 2;
  while (2 * index_t{interval} * interval * greatest(layers - 1, 1) < steps) interval *= 2;
  return interval;
}

/// The grid kernel's blocks take a tile for this many samples at a time.
inline constexpr int grid_samples = 2 * group_samples;
inline constexpr int grid_partial_bytes = block_warps * grid_samples * tile_rows * 4;

/// Each tile of each cell is cut into `shares` of the batch, and the blocks take those in turn.
struct grid_shape {
  int blocks = 0;
  int shares = 1;
  int cached_bytes = 0;  // of weights in shared memory, where a block has one share and they fit
};

inline grid_shape choose_grid(int hidden, int batch, int cells, int parts, const device_facts& device) {
  const int tiles = cells * tile_count(hidden);
  grid_shape grid;
  grid.shares = clamped(device.multiprocessors / tiles, 1, ceil_div(batch, grid_samples));
  grid.blocks = least(tiles * grid.shares, device.multiprocessors);
  const index_t bytes = tile_fragments(parts, hidden) * static_cast<index_t>(sizeof(uint4));
  if (tiles <= grid.blocks && grid_partial_bytes + bytes <= device.shared_bytes) {
    grid.cached_bytes = static_cast<int>(bytes);
  }
  return grid;
}

/// The wide kernel's blocks hold this many rows of operands, and its warpgroups take this many samples.
inline constexpr int wide_rows = 2 * tile_rows;
inline constexpr int wide_samples = 64;
inline constexpr int wide_panel_depth = 64;
inline constexpr int wide_panel_bytes = wide_rows * wide_panel_depth * half_bytes;
inline constexpr int wide_warpgroups = 2;
inline constexpr int wide_warp_samples = 16;
inline constexpr int wide_counter_spacing = 32;  // a cache line for each

inline constexpr int wide_stage_fragments = 4;
inline constexpr int wide_max_stages = 4;
inline constexpr int wide_bias_floats = bias_kinds * 2 * tile_units;

/// The product takes two panels at a time.
TILEWELD_HOST_DEVICE constexpr int wide_panels(int hidden) { return round_up(ceil_div(hidden, wide_panel_depth), 2); }

/// `teams` teams of `blocks` blocks for each cell. There are none if the weights do not fit the card.
struct wide_shape {
  int blocks = 0;
  int teams = 0;
  int groups = 0;
  int stages = wide_max_stages;  // of each working warp's ring
  int shared_bytes = 0;
};

inline wide_shape choose_wide(int hidden, int batch, int cells, int parts, const device_facts& device) {
  wide_shape wide;
  wide.blocks = tile_count(hidden) * parts / 2;
  wide.groups = ceil_div(batch, wide_samples);
  wide.teams = least(device.multiprocessors / (cells * wide.blocks), wide.groups);
  const int fixed_bytes = wide_panels(hidden) * wide_panel_bytes + wide_bias_floats * 4;
  const int stage_bytes = (wide.groups > wide.teams ? block_warps : block_warps / 2) * wide_stage_fragments * fragment_bytes;
  if (fixed_bytes + wide.stages * stage_bytes > device.shared_bytes) wide.stages = 2;
  wide.shared_bytes = fixed_bytes + wide.stages * stage_bytes;
  if (!device.hopper || wide.shared_bytes > device.shared_bytes) wide.teams = 0;
  return wide;
}

/// The kernels that an operator was compiled with.
struct kernel_menu {
  std::vector<team_shape> teams;
  bool wide = false;
  bool can_chain = false;
  bool fixed = false;  // take the kernel wherever it can run, fastest or not
  int parts = 1;
};

/// The fastest way to run `layers` layers of `directions` cells each.
inline kernel_choice choose_kernel(const kernel_menu& menu, int hidden, int batch, int layers, int directions,
                                   const device_facts& device) {
  const double projections = (layers - 1) * projection_cycles(hidden, batch, menu.parts, device);
  const int products = 2 * menu.parts - 1;

  const grid_shape grid = choose_grid(hidden, batch, directions, menu.parts, device);
  const index_t items = index_t{ceil_div(directions * tile_count(hidden) * grid.shares, grid.blocks)} *
                        ceil_div(batch, grid_samples * grid.shares);
  kernel_choice best;
  best.cycles = layers * (2500 + static_cast<double>(items) * (1200 + 1.0 * hidden * products)) + projections;
  const auto consider = [&](const kernel_choice& other) {
    if (other.cycles > 0 && (other.cycles < best.cycles || menu.fixed)) best = other;
  };

  if (const wide_shape wide = choose_wide(hidden, batch, directions, menu.parts, device); menu.wide && wide.teams > 0) {
    const int groups = ceil_div(wide.groups, wide.teams);
    const double product = 3.7 * menu.parts * hidden;
    kernel_choice choice;
    choice.kind = kernel_kind::wide;
    choice.cycles =
        layers * greatest(ceil_div(groups, wide_warpgroups) * (3000 + product), groups * product) + projections;
    consider(choice);
  }
  consider(choose_resident(menu.teams, hidden, batch, layers, directions, menu.can_chain, device));
  return best;
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
