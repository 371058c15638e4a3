// The choice among the GRU's kernels, by an estimate of each one's time. It runs without a GPU.
#pragma once

#include <tileweld/gru/geometry.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The teams that can hold H units without multiplying mostly zeros. `at_once` is left for the occupancy API.
inline std::vector<team_shape> possible_teams(const std::vector<resident_shape>& shapes, int hidden,
                                              const device_facts& device) {
  const int tiles = tile_count(hidden);
  std::vector<team_shape> teams;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const resident_shape& shape = shapes[i];
    if (shape.width() < hidden || (shape.clustered() && !device.hopper)) continue;
    if (!teams.empty() && shape.width() > 2 * teams.front().shape.width()) continue;
    for (int block_tiles = 1; block_tiles <= least(tiles, block_warps / shape.splits); ++block_tiles) {
      const team_shape team{static_cast<int>(i), shape, block_tiles, ceil_div(tiles, block_tiles)};
      const bool fits = team.blocks <= largest_cluster && team.memory(false).bytes <= device.shared_bytes;
      if (fits && (team.blocks > 1) == shape.clustered()) teams.push_back(team);
    }
  }
  return teams;
}

enum class kernel_kind { resident, wide, grid };

/// How a run of cells is launched.
struct kernel_choice {
  kernel_kind kind = kernel_kind::grid;
  double cycles = 0;  // of one step of all the cells
  // Of the resident and cluster kernels:
  team_shape team;
  int samples = 0;  // of each team
  bool chained = false;
  // Of the wide kernel:
  wide_shape wide;
  // Of the grid kernel:
  grid_shape grid = {};
};

/// The kernels that an operator was compiled with.
struct kernel_menu {
  std::vector<team_shape> teams;
  bool wide = false;
  bool step = false;
  bool fixed = false;  // take the kernel wherever it can run, fastest or not
  int parts = 1;
};

// The estimates are the cycles of one step, fitted to timings on an H100. Only the order
// among the choices matters.
inline double step_cycles(const team_shape& team, int hidden, int samples, bool chained) {
  const resident_shape& shape = team.shape;
  const int warps = team.tiles * shape.splits;
  const int products = ceil_div(warps, 4) * shape.warp_products();  // of the busiest tensor core
  if (!shape.clustered()) return 160 + 155 * shape.parts + 8.1 * products;
  const double parked = team.tiles * shape.parking_bytes() / 250.0;
  const double adding = 19.0 * warps * ceil_div(samples, half_group);
  const double exchange = 5.8 * team.blocks + samples * hidden * shape.parts * half_bytes / 20.0;
  const double feeding = chained ? 95 + 3.5 * products : 0;
  return 360 + 105 * shape.parts + 6.0 * products + parked + adding + exchange + feeding;
}

inline double step_cycles(const wide_shape& wide, int parts) {
  const double tensor = parts == 2 ? 320 : wide.tiles == 2 ? 235 : 155;
  const double loading =
      greatest(1400.0 * wide.panel_bytes / (wide.stages * wide.stage_bytes), wide.panel_bytes / 36.0);
  const double product = wide.panels * greatest(tensor, loading);
  const int groups = ceil_div(wide.groups, wide.teams);
  const int pairs = groups / wide_warpgroups;
  return (groups - pairs) * (3200 + 3.3 * wide.rows * wide.tiles * parts + product) + 0.65 * pairs * product;
}

inline double step_cycles(const grid_shape& grid, int hidden, int batch, int cells, int parts) {
  const index_t items = index_t{ceil_div(cells * tile_count(hidden) * grid.shares, grid.blocks)} *
                        ceil_div(batch, grid_samples * grid.shares);
  return 2000 + static_cast<double>(items) * (1800 + (1.7 + 3.1 * parts) * hidden);
}

/// One step's share of a separate input projection: its stores and its arithmetic.
inline double projection_cycles(int hidden, int batch, int parts, const device_facts& device) {
  const double flops_per_cycle = (parts == 1 ? 3300.0 : 380.0) * device.multiprocessors;
  return 2.0 * gates * hidden * batch * (parts / 1100.0 + hidden / flops_per_cycle);
}

/// The fastest way to run `layers` layers of `directions` cells each.
inline kernel_choice choose_kernel(const kernel_menu& menu, int hidden, int batch, int layers, int directions,
                                   const device_facts& device) {
  const double projections = (layers - 1) * projection_cycles(hidden, batch, menu.parts, device);
  kernel_choice best;
  best.grid = choose_grid(hidden, batch, directions, menu.parts, device);
  best.cycles = layers * step_cycles(best.grid, hidden, batch, directions, menu.parts) + projections;
  const auto consider = [&](const kernel_choice& other) {
    if (other.cycles < best.cycles || (menu.fixed && best.kind == kernel_kind::grid)) best = other;
  };

  for (int tiles = 1; menu.wide && tiles * menu.parts <= 2; ++tiles) {
    const wide_shape wide = shape_wide(hidden, batch, directions, menu.parts, tiles, device);
    if (wide.teams == 0) continue;
    consider({kernel_kind::wide, layers * step_cycles(wide, menu.parts) + projections, {}, 0, false, wide});
  }

  for (const team_shape& team : menu.teams) {
    // Blocks that share a multiprocessor take turns on its tensor cores, which is little better than two waves.
    const int at_once = least(team.at_once, device.multiprocessors);
    for (const bool chained : {false, true}) {
      if (team.at_once == 0 || (chained && (layers == 1 || !team.can_chain(device)))) continue;
      const auto waves = [&](int samples) {
        return ceil_div(index_t{ceil_div(batch, samples)} * (chained ? layers : directions), at_once);
      };
      // The fewest samples to a team that take no more waves.
      int samples = least(batch, group_samples);
      while (samples > 1 && waves(samples - 1) == waves(samples)) --samples;
      const double launch = static_cast<double>(waves(samples)) * step_cycles(team, hidden, samples, chained);
      consider({kernel_kind::resident, chained ? launch : layers * launch + projections, team, samples, chained, {}});
    }
  }
  return best;
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
