// The cycles that each kernel takes for one evaluation of the network on the whole batch, by which the plan chooses.
//
// The constants are fitted to an H100's times for every candidate over networks from 64 to 2048 wide and batches from
// 1 to 16,384. On those, the choice loses 1% on average to the best.
#pragma once

#include <tileweld/ode/kernels/geometry.cuh>

#include <cmath>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr double kilobyte = 1024;
inline constexpr double wgmma_products = 2048;  // in a cycle of one multiprocessor
inline constexpr double special_functions = 16;

inline int passes_of(int planes) { return 2 * planes - 1; }

/// The cycles in which the special-function units activate so many features of 64 samples. Scaling adds to them.
inline double activation_cycles(const candidate& kernel, int planes, int features) {
  return (planes + (kernel.scaled ? 0.3 : 0)) * features * (warpgroup_samples / special_functions);
}

inline double throughput_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t batch) {
  const int weights =
      kernel.hidden * (round_up(kernel.state, slab_depth) + (shape.layers - 2) * kernel.hidden + kernel.state);
  const double tensor = passes_of(planes) * weights * (warpgroup_samples / wgmma_products);
  const double activations = activation_cycles(kernel, planes, (shape.layers - 1) * kernel.hidden);
  const auto tiles = static_cast<double>(ceil_div(ceil_div(batch, warpgroup_samples), kernel.resident));
  const double each_round = 1.2 * (tensor + activations);
  const double each_tile = 1.1 * activations + (kernel.path == path::portable ? 0.5 * tensor : 0);
  return std::ceil(tiles / kernel.warpgroups) * each_round + tiles * each_tile;
}

inline double streaming_cycles(const candidate& kernel, const network_shape& shape, int planes) {
  const double layer_latency = kernel.scaled ? 1030 : 690;
  constexpr double loaded_kilobyte = 1.1;
  constexpr double copied_kilobyte = 64;
  double cycles = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    const bool last = layer == shape.layers - 1;
    const int outputs = (last ? kernel.state : kernel.hidden) / kernel.cluster;
    const double weights = round_up(shape.widths[layer], unit_width) * outputs;
    const int copied_bytes = (kernel.cluster - 1) * outputs * warpgroup_samples * 2 * planes;
    cycles += layer_latency + 0.88 * passes_of(planes) * weights * (warpgroup_samples / wgmma_products) +
              (loaded_kilobyte * 2 * planes * weights + copied_kilobyte * copied_bytes) / kilobyte +
              (last ? 0 : 1.6 * activation_cycles(kernel, planes, outputs));
  }
  return cycles;
}

inline double resident_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t live) {
  const double layer_latency = kernel.scaled ? 550 : 370;
  constexpr double mma_products = 930;
  constexpr double exchange_latency = 560;
  constexpr double exchanged_kilobyte = 67;
  const resident_layout layout = resident_layout_of(kernel, planes);
  const int middles = shape.layers - 2;
  const int middle_bytes = middles * layout.middle_bytes();
  const double weights = (layout.first_bytes() + middle_bytes + layout.last_bytes()) / (2.0 * planes);
  double cycles = shape.layers * layer_latency + passes_of(planes) * weights * kernel.samples / mma_products;
  if (kernel.cluster > 1) {
    cycles += middles * (exchange_latency +
                         exchanged_kilobyte * static_cast<double>(live * kernel.hidden * 2 * planes) / kilobyte);
  }
  const double reloaded_kilobyte = middles <= 1 ? 0 : middle_bytes <= resident_cache_bytes ? 4.5 : 8.4;
  return cycles + reloaded_kilobyte * middle_bytes / kilobyte;
}

inline double block_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t live) {
  constexpr double layer_latency = 460;
  const double job_latency = 160 * (planes + (kernel.scaled ? 0.5 : 0));
  const double unit_latency = 33 * (passes_of(planes) + (kernel.scaled ? 1 : 0));
  constexpr double loaded_kilobyte = 15;
  constexpr double exchange_latency = 960;
  constexpr double exchanged_kilobyte = 61;
  const packed_network network = lay_out(shape);
  const int groups = kernel.samples / mma_samples;
  double cycles = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    const layer_share share = share_of(network, layer, kernel.cluster - 1, kernel.cluster);
    const warp_task task = task_of(network, layer, share, 0);
    const int loaded_bytes = share.outputs.count * share.inputs.count * unit_width * unit_width * 2 * planes;
    cycles += layer_latency + groups * task.jobs * (job_latency + task.depth * unit_latency) +
              loaded_kilobyte * loaded_bytes / kilobyte;
    if (!share.exchanged) continue;
    const int sample_bytes = shape.widths[layer + 1] * (layer == shape.layers - 1 ? 4 * kernel.cluster : 2 * planes);
    cycles += exchange_latency + exchanged_kilobyte * static_cast<double>(live * sample_bytes) / kilobyte;
  }
  return cycles;
}

inline double wide_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t batch,
                          const device_facts& device) {
  constexpr int tile = 128;
  constexpr double launch_latency = 670;
  const double tile_latency = kernel.scaled ? 7600 : 3800;
  // A tf32 product takes twice as long as a 16-bit one, and mma.sync nearly twice as long as wgmma.
  const double slowdown = passes_of(planes) * (kernel.scaled ? 2 : 1) * (device.hopper ? 1.1 : 2);
  double cycles = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    const index_t tiles = ceil_div(batch, tile) * ceil_div(shape.widths[layer + 1], tile);
    cycles += launch_latency + static_cast<double>(ceil_div(tiles, device.multiprocessors)) *
                                   (tile_latency + slowdown * shape.widths[layer] * (tile * tile / wgmma_products));
  }
  return cycles;
}

inline double cycles_of(const candidate& kernel, const network_shape& shape, int planes, index_t batch,
                        const device_facts& device) {
  if (kernel.family == ode_kernel::wide) return wide_cycles(kernel, shape, planes, batch, device);
  if (kernel.family == ode_kernel::throughput) return throughput_cycles(kernel, shape, planes, batch);
  const auto waves = static_cast<double>(ceil_div(batch, kernel.wave()));
  if (kernel.family == ode_kernel::streaming) return waves * streaming_cycles(kernel, shape, planes);
  const index_t live = least<index_t>(batch, kernel.samples);
  return waves * (kernel.in_registers() ? resident_cycles : block_cycles)(kernel, shape, planes, live);
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
