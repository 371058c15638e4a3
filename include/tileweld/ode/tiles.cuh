// Which kernel a call takes. Each candidate gets an estimate, in cycles, of one evaluation of the network on the whole
// batch, and the least wins. Plain host functions, so they run without a GPU.
#pragma once

#include <tileweld/ode/tasks.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

inline constexpr int warpgroup_samples = 64;
inline constexpr index_t most_fused_samples = 1 << 30;  // in one launch, which counts them in an int

inline constexpr int streaming_consumers = 2;
inline constexpr int least_streamed_width = 256;  // of a cluster: the deepest stage
inline constexpr int streamed_columns = 1024;  // of 16 bits, that a block of the streaming kernel holds for each sample

/// One way to run a network.
struct candidate {
  ode_kernel family = ode_kernel::wide;
  tileweld::path path = tileweld::path::portable;
  int samples = 0;  // in a warpgroup of the throughput kernel, or in a block or cluster
  int state = 0;    // this and the next: the widths that a network is padded to, or 0 for a kernel that takes any
  int hidden = 0;
  int warpgroups = 1;
  int cluster = 1;
  int resident = 0;  // blocks that the card holds at once

  int threads() const {
    if (family == ode_kernel::streaming) return (streaming_consumers + 1) * warpgroup_size;
    return family == ode_kernel::throughput ? warpgroups * warpgroup_size : block_threads;
  }
  bool in_registers() const { return (family == ode_kernel::block || family == ode_kernel::cluster) && hidden != 0; }
  /// The floats of the state that a block holds, padding included.
  int held_state() const {
    if (family == ode_kernel::streaming) return samples * state / cluster;
    if (family == ode_kernel::throughput) return warpgroups * samples * state;
    return block_threads * (in_registers() ? 4 : samples);
  }
  /// The samples that the whole card works on at once.
  index_t wave() const { return static_cast<index_t>(resident / cluster) * warpgroups * samples; }
  int grid(index_t batch) const {
    return static_cast<int>(least<index_t>(ceil_div(batch, samples) * cluster, resident));
  }
};

inline int throughput_weights(const candidate& kernel, int layers) {
  return kernel.hidden * (round_up(kernel.state, 16) + (layers - 2) * kernel.hidden + kernel.state);
}

inline int shared_bytes_of(const candidate& kernel, const network_shape& shape, int planes) {
  if (kernel.family == ode_kernel::throughput) {
    const int bias_rows = shape.layers + kernel.threads() / warp_size;
    return 2 * planes * throughput_weights(kernel, shape.layers) + 4 * bias_rows * kernel.hidden;
  }
  if (kernel.family == ode_kernel::streaming) return hopper_shared_bytes;
  if (kernel.in_registers()) return resident_shared_bytes(planes, kernel.samples / mma_samples, kernel.state, kernel.hidden, kernel.cluster);
  return block_layout(planes, kernel.samples / mma_samples, lay_out(shape), kernel.cluster).bytes();
}

/// Whether the network is narrow enough for a packed form to be of any use.
inline bool has_packed_form(const network_shape& shape) {
  constexpr int widest = 2048;
  return greatest(shape.state(), shape.outputs()) <= block_warps * unit_width && shape.widest_hidden() <= widest;
}

inline bool can_run(const candidate& kernel, const network_shape& shape, int planes, const device_facts& device) {
  if (kernel.family == ode_kernel::wide) return true;
  if (!has_packed_form(shape) || (kernel.path == path::hopper && !device.hopper)) return false;
  if (shared_bytes_of(kernel, shape, planes) > device.shared_bytes) return false;
  if (kernel.hidden != 0) {
    return greatest(shape.state(), shape.outputs()) <= kernel.state && shape.widest_hidden() <= kernel.hidden;
  }
  // A block without a share of some layer would send nothing, and nothing would keep the others from overrunning it.
  return ceil_div(*std::min_element(shape.widths + 1, shape.widths + shape.layers), unit_width) >= kernel.cluster;
}

// The rates of an H100's multiprocessor, in a cycle.
inline constexpr double wgmma_products = 2048;
inline constexpr double mma_products = 1300;
inline constexpr double special_functions = 16;
inline constexpr double l1_bytes = 128;
inline constexpr double l2_bytes = 40;

inline double throughput_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t batch) {
  constexpr double layer_latency = 250;
  const double rate = kernel.path == path::hopper ? wgmma_products : mma_products / 2;
  const double tensor = (2 * planes - 1) * throughput_weights(kernel, shape.layers) * (warpgroup_samples / rate);
  const double activations = planes * (shape.layers - 1) * kernel.hidden * (warpgroup_samples / special_functions);
  const auto tiles = static_cast<double>(ceil_div(ceil_div(batch, warpgroup_samples), kernel.resident));
  const double alone = tensor + activations + layer_latency * shape.layers;
  return greatest(1.25 * tiles * greatest(tensor, activations), std::ceil(tiles / kernel.warpgroups) * alone);
}

inline double resident_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t batch) {
  const int middles = shape.layers - 2;
  const double first_and_last = kernel.cluster == 1 ? 1000 : 1800 + 2 * kernel.hidden * (planes - 0.5);
  const double middle = kernel.cluster == 1 ? 700 : 500 * planes;
  const double reload = kernel.cluster == 1 ? 2.0 * kernel.hidden * kernel.hidden / l1_bytes : 700;
  return (first_and_last + middles * middle + (middles > 1 ? middles * reload : 0)) *
         static_cast<double>(ceil_div(batch, kernel.wave()));
}

inline double block_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t batch) {
  constexpr double layer_latency = 800;
  constexpr double job_latency = 150;
  constexpr double exchange_latency = 750;
  constexpr double exchanged_bytes = 10;  // in a cycle
  constexpr double cache_bytes = 232 * 1024;
  const packed_network network = lay_out(shape);
  const int groups = kernel.samples / mma_samples;
  const double unit_bytes = 2.0 * planes * unit_width * unit_width;
  const auto live = static_cast<double>(least<index_t>(batch, kernel.samples));
  double cycles = 0;
  double loaded = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    const layer_share share = share_of(network, layer, kernel.cluster - 1, kernel.cluster);
    const warp_task task = task_of(network, layer, share, 0);
    const double units = block_warps * task.jobs * task.depth;
    cycles += layer_latency + job_latency * task.jobs * groups * planes +
              units * (2 * planes - 1) * groups * (unit_width * unit_width * mma_samples / mma_products);
    loaded += share.outputs.count * share.inputs.count * unit_bytes;
    if (!share.exchanged) continue;
    const int sample_bytes = layer == shape.layers - 1 ? 4 * kernel.cluster : 2 * planes;
    cycles += exchange_latency + live * sample_bytes * shape.widths[layer + 1] / exchanged_bytes;
  }
  const bool cached = loaded + shared_bytes_of(kernel, shape, planes) <= cache_bytes;
  cycles = greatest(cycles, cycles / 2 + loaded / (cached ? l1_bytes : l2_bytes));
  return cycles * static_cast<double>(ceil_div(batch, kernel.wave()));
}

inline double streaming_cycles(const candidate& kernel, const network_shape& shape, int planes, index_t batch) {
  constexpr double layer_latency = 1500;
  double cycles = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    const bool last = layer == shape.layers - 1;
    const int outputs = (last ? kernel.state : kernel.hidden) / kernel.cluster;
    cycles += layer_latency + (2 * planes - 1) * round_up(shape.widths[layer], unit_width) * outputs * (1.3 * warpgroup_samples / wgmma_products);
    if (!last) cycles += planes * outputs * (1.3 * warpgroup_samples / special_functions);
  }
  return cycles * static_cast<double>(ceil_div(batch, kernel.wave()));
}

inline double wide_cycles(const network_shape& shape, int planes, index_t batch, const device_facts& device) {
  constexpr double launch_latency = 7000;
  constexpr int tile = 128;
  // Split float operands take three tf32 products each, on the portable kernel.
  const double rate = planes == 2 ? mma_products / 10 : device.hopper ? 0.75 * wgmma_products : 0.5 * mma_products;
  double cycles = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    constexpr int epilogue_depth = 256;
    const index_t tiles = ceil_div(batch, tile) * ceil_div(shape.widths[layer + 1], tile);
    cycles += launch_latency + static_cast<double>(ceil_div(tiles, device.multiprocessors)) *
                                   (shape.widths[layer] + epilogue_depth) * (tile * tile / rate);
  }
  return cycles;
}

/// The index of the fastest of some candidates that can all run the network.
inline std::size_t choose(const std::vector<candidate>& kernels, const network_shape& shape, int planes, index_t batch,
                          const device_facts& device) {
  std::vector<double> cycles;
  cycles.reserve(kernels.size());
  for (const candidate& kernel : kernels) {
    cycles.push_back(kernel.family == ode_kernel::wide         ? wide_cycles(shape, planes, batch, device)
                     : kernel.family == ode_kernel::throughput ? throughput_cycles(kernel, shape, planes, batch)
                     : kernel.family == ode_kernel::streaming ? streaming_cycles(kernel, shape, planes, batch)
                     : kernel.in_registers()                   ? resident_cycles(kernel, shape, planes, batch)
                                                               : block_cycles(kernel, shape, planes, batch));
  }
  return static_cast<std::size_t>(std::min_element(cycles.begin(), cycles.end()) - cycles.begin());
}

/// The samples that are solved together. Whatever scratch is kept for each sample is kept for only so many.
inline index_t chunk_samples(const candidate& kernel, const network_shape& shape, index_t batch, bool conditioned,
                             const device_facts& device) {
  constexpr index_t product_rows = 128;
  constexpr index_t conditioning_floats = 1 << 22;  // stays in L2
  if (kernel.family == ode_kernel::wide) {
    constexpr index_t most_rows = (index_t{1} << 31) / max_width;  // offsets fit an int
    return least(batch, least(product_rows * device.multiprocessors, most_rows));
  }
  if (!conditioned) return least(batch, most_fused_samples);
  return least(batch, kernel.wave() * greatest<index_t>(conditioning_floats / (kernel.wave() * shape.widths[1]), 1));
}

inline std::string name_of(const candidate& kernel) {
  using std::to_string;
  if (kernel.family == ode_kernel::wide) return "wide: one product for each layer";
  const std::string widths = "state " + to_string(kernel.state) + ", hidden " + to_string(kernel.hidden);
  if (kernel.family == ode_kernel::throughput) {
    return "throughput: " + widths + ", " + to_string(kernel.warpgroups) + " warpgroups";
  }
  if (kernel.family == ode_kernel::streaming) return "streaming: " + widths + ", cluster of " + to_string(kernel.cluster);
  return (kernel.cluster == 1 ? "block: " : "cluster of " + to_string(kernel.cluster) + ": ") +
         (kernel.in_registers() ? widths + " in registers" : to_string(kernel.samples) + " samples");
}

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
