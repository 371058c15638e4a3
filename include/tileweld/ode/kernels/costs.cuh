// The cycles that each kernel takes for one evaluation of the network on the whole batch, by which the plan chooses.
#pragma once

#include <tileweld/gemm/plan.cuh>
#include <tileweld/ode/kernels/geometry.cuh>

#include <cmath>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Cycles, as bench/refit fitted them on an H200; the general kernel's four, those for any width, for a further
/// group and for split weights come from timings of a few networks there. What is `scaled` comes on top where the
/// operands come from floats, and a share multiplies the cycles that the tensor cores or the special-function units
/// need at their peak.
struct costs {
  double scaled_activation_share = 0.236;

  double round_share = 0.533;
  double tile_activation_share = 1.21;
  double portable_tensor_share = 0.455;

  double streaming_layer = 464;
  double scaled_streaming_layer = 323;
  double any_width_layer = 600;
  double any_width_activation_share = 1.68;
  double streaming_tensor_share = 0.606;
  double streaming_activation_share = 1.34;
  double streamed_kilobyte = 0.762;
  double copied_kilobyte = 51.2;

  double resident_layer = 235;
  double scaled_resident_layer = 150;
  double resident_tensor_share = 1.47;
  double resident_further_group = 250;
  double resident_exchange = 216;
  double resident_exchanged_kilobyte = 67;
  double cached_kilobyte = 3.81;
  double reloaded_kilobyte = 7.39;

  double block_layer = 332;
  double job_plane = 163;
  double scaled_job = 75.7;
  double unit_pass = 26.3;
  double scaled_unit = 22.9;
  double loaded_kilobyte = 10;
  double block_exchange = 620;
  double block_exchanged_kilobyte = 52.9;

  double spread_trip = 1320;
  double spread_pass = 1880;
  double mailed_kilobyte = 35.4;
  double far_trip = 728;
  double spread_kilobyte = 7.87;
  double split_spread_kilobyte = 23.6;
  double uncached_kilobyte = 40;

  double general_evaluation = 4600;
  double general_input = 505;
  double general_column = 22;
  double paired_general_column = 6;

  double wide_launch = 601;
  double wide_tile = 4710;
  double scaled_wide_tile = 3670;
  double wide_tensor_share = 0.836;
  double split_weights_share = 0.78;  // of all that
};

inline constexpr double kilobyte = 1024;
inline constexpr double wgmma_products = 2048;  // in a cycle of one multiprocessor
inline constexpr double special_functions = 16;

/// The estimate for one candidate on one network.
class estimate {
 public:
  estimate(const candidate& kernel, const network_shape& shape, int planes, const costs& cost = {})
      : kernel_(kernel), shape_(shape), planes_(planes), passes_(2 * planes - 1), cost_(cost) {}

  double cycles(index_t batch, const device_facts& device) const {
    if (kernel_.family == ode_kernel::wide) return wide(batch, device);
    if (kernel_.family == ode_kernel::throughput) return throughput(batch);
    if (kernel_.family == ode_kernel::spread) return spread(batch, device);
    if (kernel_.family == ode_kernel::general) return general(batch, device);
    const auto waves = static_cast<double>(ceil_div(batch, kernel_.wave()));
    if (kernel_.family == ode_kernel::streaming) return waves * streaming();
    const auto live = static_cast<int>(least<index_t>(batch, kernel_.samples));
    if (!kernel_.in_registers()) return waves * block(live);
    const int fewer = resident_short_samples(kernel_.samples, kernel_.cluster);
    const bool ends_short =
        batch > kernel_.wave() && (batch - 1) % kernel_.wave() < kernel_.wave() / kernel_.samples * fewer;
    return (waves - 1) * resident(live, kernel_.samples) + resident(live, ends_short ? fewer : kernel_.samples);
  }

  /// For one round of samples in a block of the spread kernel.
  double spread_round(int layer, int tiles, const device_facts& device) const {
    constexpr double prefetched_bytes = 4096;  // of a sample
    const double row_bytes = round_up(shape_.widths[layer], unit_width) * kernel_.operand_bytes;
    const double weight_bytes = tiles * tile_outputs * row_bytes;
    const double pass = cost_.spread_pass + cost_.mailed_kilobyte * spread_samples * row_bytes / kilobyte +
                        cost_.far_trip * (std::ceil(row_bytes / prefetched_bytes) - 1);
    const double uncached = greatest(weight_bytes + spread_sum_bytes - device.shared_bytes, 0.0);
    return ceil_div(tiles, spread_tiles) * pass + cost_.uncached_kilobyte * uncached / kilobyte +
           (planes_ == 2 ? cost_.split_spread_kilobyte : cost_.spread_kilobyte) * weight_bytes / kilobyte;
  }

 private:
  /// One round's way through all layers, or all rounds' through the slowest.
  double spread(index_t batch, const device_facts& device) const {
    double way = 0;
    double slowest = 0;
    for (int layer = 0; layer < shape_.layers; ++layer) {
      const double round = spread_round(layer, kernel_.division.tiles[layer], device);
      way += cost_.spread_trip + round;
      slowest = greatest(slowest, round);
    }
    return greatest(way, slowest * static_cast<double>(ceil_div(batch, spread_samples)));
  }

  double if_scaled(double cycles) const { return kernel_.scaled ? cycles : 0; }
  double tensor(double weights, int samples) const { return passes_ * weights * samples / wgmma_products; }

  /// For so many features of 64 samples.
  double activations(int features) const {
    return (planes_ + if_scaled(cost_.scaled_activation_share)) * features * (warpgroup_samples / special_functions);
  }

  double throughput(index_t batch) const {
    const int inputs = round_up(kernel_.state, slab_depth) + (shape_.layers - 2) * kernel_.hidden + kernel_.state;
    const double products = tensor(kernel_.hidden * inputs, warpgroup_samples);
    const double functions = activations((shape_.layers - 1) * kernel_.hidden);
    const auto tiles = static_cast<double>(ceil_div(ceil_div(batch, warpgroup_samples), kernel_.resident));
    const double each_tile = cost_.tile_activation_share * functions +
                             (kernel_.path == path::portable ? cost_.portable_tensor_share * products : 0);
    return std::ceil(tiles / kernel_.warpgroups) * cost_.round_share * (products + functions) + tiles * each_tile;
  }

  /// A first layer that is wider than the kernel takes two passes for each further part.
  double general(index_t batch, const device_facts& device) const {
    const index_t samples = ceil_div(batch, device.multiprocessors);
    const index_t waves = ceil_div(samples, kernel_.samples);
    const int passes = shape_.layers - 1 + 2 * (ceil_div(shape_.widths[1], kernel_.hidden) - 1);
    const double column =
        cost_.general_column + (samples > waves * warpgroup_samples ? cost_.paired_general_column : 0);
    return static_cast<double>(waves) *
           (cost_.general_evaluation + cost_.general_input * static_cast<double>(shape_.all_columns()) +
            column * passes * kernel_.hidden);
  }

  double streaming() const {
    const stream_layout layout = stream_layout_of(kernel_, shape_, planes_);
    const bool is_any = kernel_.slice() == any_width;
    const double activation_share = is_any ? cost_.any_width_activation_share : cost_.streaming_activation_share;
    double total = shape_.layers * (cost_.streaming_layer + if_scaled(cost_.scaled_streaming_layer) +
                                    (is_any ? cost_.any_width_layer : 0));
    for (int layer = 0; layer < shape_.layers; ++layer) {
      const bool last = layer == shape_.layers - 1;
      const int outputs = streaming_consumers * layout.layers[layer].slice;
      const double weights = round_up(shape_.widths[layer], unit_width) * outputs;
      const int copied = (kernel_.cluster - 1) * outputs * warpgroup_samples;
      total += cost_.streaming_tensor_share * tensor(weights, warpgroup_samples) +
               (cost_.streamed_kilobyte * weights + cost_.copied_kilobyte * copied) * 2 * planes_ / kilobyte +
               (last ? 0 : activation_share * activations(outputs));
    }
    return total;
  }

  double resident(int live, int samples) const {
    const resident_layout layout = resident_layout_of(kernel_, planes_);
    const int middles = shape_.layers - 2;
    const int middle_bytes = middles * layout.middle_bytes();
    const double weights = (layout.first_bytes() + middle_bytes + layout.last_bytes()) / (2.0 * planes_);
    double total = shape_.layers * (cost_.resident_layer + if_scaled(cost_.scaled_resident_layer)) +
                   cost_.resident_tensor_share * tensor(weights, samples);
    if (kernel_.cluster > 1) {
      const int bytes = live * kernel_.hidden * 2 * planes_;
      total += middles * (cost_.resident_exchange + cost_.resident_exchanged_kilobyte * bytes / kilobyte);
    } else if (samples > mma_samples) {
      total += cost_.resident_further_group;
    }
    if (middles <= 1) return total;
    return total + (middle_bytes <= resident_cache_bytes ? cost_.cached_kilobyte : cost_.reloaded_kilobyte) *
                       middle_bytes / kilobyte;
  }

  double block(int live) const {
    const double job = cost_.job_plane * planes_ + if_scaled(cost_.scaled_job);
    const double unit = cost_.unit_pass * passes_ + if_scaled(cost_.scaled_unit);
    const packed_network network = lay_out(shape_);
    const int groups = kernel_.samples / mma_samples;
    double total = shape_.layers * cost_.block_layer;
    for (int layer = 0; layer < shape_.layers; ++layer) {
      const layer_share share = share_of(network, layer, kernel_.cluster - 1, kernel_.cluster);
      const warp_task task = task_of(network, layer, share, 0);
      const int loaded_bytes = share.outputs.count * share.inputs.count * unit_width * unit_width * 2 * planes_;
      total += groups * task.jobs * (job + task.depth * unit) + cost_.loaded_kilobyte * loaded_bytes / kilobyte;
      if (!share.exchanged) continue;
      const int sample_bytes =
          shape_.widths[layer + 1] * (layer == shape_.layers - 1 ? 4 * kernel_.cluster : 2 * planes_);
      total += cost_.block_exchange + cost_.block_exchanged_kilobyte * live * sample_bytes / kilobyte;
    }
    return total;
  }

  double wide(index_t batch, const device_facts& device) const {
    constexpr int tile = 128;
    // A tf32 product takes twice as long as a 16-bit one, and the portable GEMM four times as long as wgmma.
    const double share = (kernel_.scaled ? 2 : 1) * (device.hopper ? cost_.wide_tensor_share : 4);
    const index_t input_bytes = kernel_.scaled ? 4 : 2;
    double total = shape_.layers * cost_.wide_launch;
    for (int layer = 0; layer < shape_.layers; ++layer) {
      if (const small_squares cut(batch, shape_.widths[layer + 1], device); cut.side > 0 && !kernel_.scaled) {
        constexpr double launch = 5800;  // these three come from timings of two networks on an H100
        constexpr double square = 1500;
        constexpr double input = 2.9;
        total += launch + static_cast<double>(cut.waves) * (square + input * cut.side * shape_.widths[layer]);
        continue;
      }
      if (const sliced_tiles cut(batch, shape_.widths[layer + 1], input_bytes * shape_.widths[layer], device);
          cut.slices > 0 && planes_ == 1) {
        // From time stamps on an H200, where the other kernels' estimates come to this share of their cycles.
        constexpr double fitted_share = 0.65;
        constexpr double launch = 5200;
        constexpr double scaling_launch = 4200;
        total += fitted_share * (launch + cut.cycles + (kernel_.operand_bytes > input_bytes ? scaling_launch : 0));
        continue;
      }
      const index_t tiles = ceil_div(batch, tile) * ceil_div(shape_.widths[layer + 1], tile);
      const bool is_packed = kernel_.has_split_weights && gemm::can_be_packed(shape_.widths[layer], device);
      const double products = (is_packed ? 2.0 / 3 : 1) * tensor(shape_.widths[layer] * tile, tile);
      total += static_cast<double>(ceil_div(tiles, device.multiprocessors)) *
               (cost_.wide_tile + if_scaled(cost_.scaled_wide_tile) + share * products);
    }
    return kernel_.has_split_weights ? cost_.split_weights_share * total : total;
  }

  const candidate& kernel_;
  const network_shape& shape_;
  int planes_;
  int passes_;  // of the tensor cores
  costs cost_;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
