// The cycles that each GRU kernel takes for one step, by which the plan chooses. Only their order matters.
#pragma once

#include <tileweld/gru/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// Cycles, as bench/refit fitted them on an H200. A part is one fp16 operand of a split one, and a product is one `mma`
/// of the busiest tensor core.
struct costs {
  double resident_step = 200;
  double resident_part = 149;
  double resident_product = 10.5;

  double cluster_step = 450;
  double cluster_part = 126;
  double cluster_product = 5.77;
  double parked_kilobyte = 5.12;
  double added_partial = 17.3;
  double cluster_block = 4.43;
  double exchanged_kilobyte = 64.2;
  double chained_step = 125;
  double chained_product = 4.96;

  double one_tile_panel = 149;
  double two_tile_panel = 261;
  double split_panel = 403;
  double ring_round_trip = 1750;
  double panel_kilobyte = 27.3;
  double wide_group = 3200;
  double wide_row = 3.57;
  double paired_group_share = 0.813;

  double grid_step = 1850;
  double grid_item = 1580;
  double grid_unit = 1.49;
  double grid_unit_part = 2.98;

  double projected_kilobyte = 1.12;
  double projected_kiloflop = 0.298;  // on one multiprocessor
  double split_kiloflop = 2.7;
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

inline double step_cycles(const wide_shape& wide, int parts, const costs& cost) {
  const double tensor = parts == 2 ? cost.split_panel : wide.tiles == 2 ? cost.two_tile_panel : cost.one_tile_panel;
  const double loading =
      wide.panel_bytes * greatest(cost.ring_round_trip / (wide.stages * wide.stage_bytes), cost.panel_kilobyte / kilo);
  const double product = wide.panels * greatest(tensor, loading);
  const int groups = ceil_div(wide.groups, wide.teams);
  const int pairs = groups / wide_warpgroups;
  return (groups - pairs) * (cost.wide_group + cost.wide_row * wide.rows * wide.tiles * parts + product) +
         cost.paired_group_share * pairs * product;
}

inline double step_cycles(const grid_shape& grid, int hidden, int batch, int cells, int parts, const costs& cost) {
  const index_t items = index_t{ceil_div(cells * tile_count(hidden) * grid.shares, grid.blocks)} *
                        ceil_div(batch, grid_samples * grid.shares);
  return cost.grid_step +
         static_cast<double>(items) * (cost.grid_item + (cost.grid_unit + cost.grid_unit_part * parts) * hidden);
}

/// One step's share of a separate input projection: its stores and its arithmetic.
inline double projection_cycles(int hidden, int batch, int parts, const device_facts& device, const costs& cost) {
  const double kiloflop = (parts == 1 ? cost.projected_kiloflop : cost.split_kiloflop) / device.multiprocessors;
  return 2.0 * gates * hidden * batch * (cost.projected_kilobyte * parts + kiloflop * hidden) / kilo;
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
