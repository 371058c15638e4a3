// The cycles that each GRU kernel takes for one step, by which the plan chooses. Only their order matters.
//
// The constants are fitted to timings on an H100.
#pragma once

#include <tileweld/gru/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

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

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
