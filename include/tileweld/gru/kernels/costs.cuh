// The cycles that each GRU kernel takes for one step, by which the plan chooses. Only their order matters.
#pragma once

#include <tileweld/gru/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// Cycles, as bench/refit fitted them on an H200. A part is one fp16 operand of a split one, and a product is one `mma`
/// of the busiest tensor core.
struct costs {
  double resident_step = 139;
  double resident_part = 107;
  double resident_product = 6.73;

  double cluster_step = 300;
  double cluster_part = 101;
  double cluster_product = 3.85;
  double parked_kilobyte = 3.9;
  double added_partial = 8.85;
  double cluster_block = 3.84;
  double exchanged_kilobyte = 30.8;
  double chained_step = 98.3;
  double chained_product = 4.31;

  double one_tile_panel = 108;
  double two_tile_panel = 190;
  double split_panel = 310;
  double stacked_panel = 215;  // raised: at H = 1024, 16 samples take 12% longer here than on the grid kernel
  double ring_round_trip = 1230;
  double panel_kilobyte = 26;  // raised: at H = 1024 and B = 256, long calls take 8% longer on one tile than on two
  double wide_group = 1760;
  double wide_row = 3.31;
  double paired_group_share = 0.679;
  // In a chain. On an H100, a step of three layers at H = 512 takes 2.3, 2.7 and 4.0 us for 16, 64 and 128 samples.
  double lone_feed_share = 0.4;
  double fed_pair = 700;

  // Without Hopper. On an H200, 8 or 16 samples take 2.5, 3.5 and 5.0 us at H = 256, 512 and 1024, and 128 take 8 us at
  // H = 1024.
  double mma_group = 3100;
  double mma_panel = 355;
  double mma_warp_panel = 85;  // where that is more

  double grid_trip = 741;
  double grid_round = 1830;
  double grid_fragment = 117;  // of a warp, for one group
  double grid_far_trip = 670;

  double projected_kilobyte = 0.648;
  double projected_kiloflop = 0.239;  // on one multiprocessor
  double split_kiloflop = 2.18;
};

inline constexpr double kilo = 1024;

inline double step_cycles(const team_shape& team, int hidden, int samples, bool chained, const costs& cost) {
  const resident_shape& shape = team.shape;
  const int warps = team.tiles * shape.splits;
  const int products = ceil_div(warps, 4) * shape.warp_products();
  if (!shape.clustered())
    return cost.resident_step + cost.resident_part * shape.parts + cost.resident_product * products;
  const double parked = cost.parked_kilobyte * team.tiles * shape.parking_bytes() / kilo;
  const double adding = cost.added_partial * warps * ceil_div(samples, half_group);
  const double exchange =
      cost.cluster_block * team.blocks + cost.exchanged_kilobyte * samples * hidden * shape.parts * half_bytes / kilo;
  const double feeding = chained ? cost.chained_step + cost.chained_product * products : 0;
  return cost.cluster_step + cost.cluster_part * shape.parts + cost.cluster_product * products + parked + adding +
         exchange + feeding;
}

inline double step_cycles(const wide_shape& wide, int parts, bool chained, const costs& cost) {
  const int groups = ceil_div(wide.groups, wide.teams);
  if (wide.stages == 0) {
    const int warps = least(groups, wide_warpgroups) * ceil_div(wide.rows, 16);
    const double panel = parts * greatest(cost.mma_panel, cost.mma_warp_panel * warps);
    return ceil_div(groups, wide_warpgroups) * (cost.mma_group + wide.panels * panel);
  }
  const double whole = wide.tiles == 2 ? cost.two_tile_panel : cost.one_tile_panel;
  const double split = wide.stacks ? cost.stacked_panel : cost.split_panel;
  const double tensor = parts == 2 ? split : whole;
  const double loading =
      wide.panel_bytes * greatest(cost.ring_round_trip / (wide.stages * wide.stage_bytes), cost.panel_kilobyte / kilo);
  const double product = wide.panels * greatest(tensor, loading);
  const int pairs = groups / wide_warpgroups;
  const double feeding =
      (cost.lone_feed_share * (groups % wide_warpgroups) + pairs) * wide.panels * tensor + cost.fed_pair * pairs;
  return (groups - pairs) * (cost.wide_group + cost.wide_row * wide.rows * wide.tiles * parts + product) +
         cost.paired_group_share * pairs * product + (chained ? feeding : 0);
}

/// A round's work hides the trips of those before it.
inline double step_cycles(const grid_shape& grid, int hidden, int parts, bool chained, const costs& cost) {
  const int depth = ceil_div(tile_count(hidden), chained ? operand_warps : block_warps);
  const int groups = ceil_div(grid.groups, grid.shares);
  const int rounds = ceil_div(groups, grid_groups);
  const int far_trips = (depth - 1) / grid_depth(parts);
  const double work =
      rounds * cost.grid_round + groups * (cost.grid_fragment * depth * parts + cost.grid_far_trip * far_trips);
  return ceil_div(grid.tasks, grid.blocks) * (cost.grid_trip / rounds + work);
}

/// One step's share of a separate input projection: its stores and its arithmetic.
inline double projection_cycles(int hidden, int batch, int parts, const device_facts& device, const costs& cost) {
  const double kiloflop = (parts == 1 ? cost.projected_kiloflop : cost.split_kiloflop) / device.multiprocessors;
  return 2.0 * gates * hidden * batch * (cost.projected_kilobyte * parts + kiloflop * hidden) / kilo;
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
