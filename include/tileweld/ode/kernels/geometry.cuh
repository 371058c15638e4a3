// The blocks and the shared memory of each kernel. Plain host functions, so they run without a GPU.
#pragma once

#include <tileweld/ode/kernels/integrator.cuh>
#include <tileweld/ode/kernels/stream_layout.cuh>
#include <tileweld/ode/kernels/tasks.cuh>
#include <tileweld/tile/shapes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr index_t most_fused_samples = 1 << 30;  // in one launch, which counts them in an int

// The spread kernel takes `spread_samples` at a time through up to `spread_tiles` tiles of outputs. Its mail has a few
// slots, taken in turn.
inline constexpr int spread_samples = 2 * tile::group_samples;
inline constexpr int spread_tiles = block_warps / 2;
inline constexpr int tile_outputs = 16;
inline constexpr int spread_slots = 4;
inline constexpr int spread_sum_bytes = block_warps * block_threads * 16;

/// Which blocks take which layer.
struct layer_blocks {
  int tiles[max_layers] = {};      // of each of its blocks
  int first[max_layers + 1] = {};  // and then the count
};

/// One way to run a network.
struct candidate {
  ode_kernel family = ode_kernel::wide;
  tileweld::path path = tileweld::path::portable;
  int samples = 0;  // in a warpgroup of the throughput kernel, or in a block or cluster
  int state = 0;    // this and the next: the widths that a network is padded to, or 0 for a kernel that takes any
  int hidden = 0;
  int warpgroups = 1;
  int cluster = 1;
  int resident = 1;                // blocks that the card holds at once; 0 rules the candidate out
  bool scaled = false;             // whether the operands come from floats
  int operand_bytes = 2;           // as the spread and wide kernels hand them from layer to layer
  layer_blocks division = {};      // of the spread kernel
  bool has_split_weights = false;  // in the wide kernels' deep layers

  int threads() const {
    if (family == ode_kernel::streaming) return (streaming_consumers + 1) * warpgroup_size;
    return family == ode_kernel::throughput ? warpgroups * warpgroup_size : block_threads;
  }
  bool in_registers() const { return (family == ode_kernel::block || family == ode_kernel::cluster) && hidden != 0; }
  /// Whether it runs in any share of the card.
  bool is_loose() const { return cluster == 1 && family != ode_kernel::spread; }
  /// The width that the streaming kernel is compiled for.
  int slice() const { return hidden / (cluster * streaming_consumers); }
  /// The floats of the state that a block holds, padding included.
  int held_state() const {
    if (family == ode_kernel::streaming) return samples * streaming_consumers * state_slices(slice()).widest;
    if (family == ode_kernel::throughput) return warpgroups * samples * state;
    return block_threads * (in_registers() ? 4 : samples);
  }
  /// The samples that the whole card works on at once.
  index_t wave() const { return static_cast<index_t>(resident / cluster) * warpgroups * samples; }
  int grid(index_t batch) const {
    return static_cast<int>(least<index_t>(ceil_div(batch, samples) * cluster, resident));
  }
};

/// Where the arrays of the throughput kernel start in its shared memory, in bytes.
struct throughput_layout {
  constexpr throughput_layout(int planes, int state, int hidden, int warpgroups)
      : parked_values(warpgroups >= (hidden == 64 ? 6 : 4) ? 3 : 0),
        parked((max_layers + warpgroups * warpgroup_size / warp_size) * hidden * 4),
        first(parked + parked_values * warpgroups * warpgroup_size * 4),
        last(first + planes * hidden * round_up(state, slab_depth) * 2),
        middle(last + planes * state * hidden * 2),
        middle_bytes(planes * hidden * hidden * 2) {}

  constexpr int bytes(int layers) const { return middle + (layers - 2) * middle_bytes; }

  int parked_values;  // of its state, for which a thread has no registers
  int biases = 0;     // a row for each layer, then one for each warp, in which it composes the first layer's
  int parked;
  int first;  // the weights
  int last;
  int middle;
  int middle_bytes;
};

inline resident_layout resident_layout_of(const candidate& kernel, int planes) {
  return {planes, kernel.scaled, kernel.samples / mma_samples, kernel.state, kernel.hidden, kernel.cluster};
}

inline stream_layout stream_layout_of(const candidate& kernel, const network_shape& shape, int planes) {
  return {shape, planes, kernel.cluster, kernel.slice()};
}

inline int shared_bytes_of(const candidate& kernel, const network_shape& shape, int planes,
                           const device_facts& device) {
  if (kernel.family == ode_kernel::spread) return device.shared_bytes;
  if (kernel.family == ode_kernel::throughput) {
    return throughput_layout(planes, kernel.state, kernel.hidden, kernel.warpgroups).bytes(shape.layers);
  }
  if (kernel.family == ode_kernel::streaming) return hopper_shared_bytes;
  if (kernel.in_registers()) return resident_layout_of(kernel, planes).shared_bytes();
  return block_layout(planes, kernel.samples / mma_samples, lay_out(shape), kernel.cluster).bytes();
}

/// The squares of small_gemm.cuh for a 16-bit layer: their side in units, and their waves. The side is 0 where the GEMM
/// is faster.
struct small_squares {
  small_squares(index_t samples, index_t outputs, const device_facts& device) {
    constexpr int most_waves = 3;
    const auto squares = [&](int width) { return ceil_div(samples, width) * ceil_div(outputs, width); };
    side = squares(unit_width) <= device.multiprocessors ? 1 : 2;
    waves = ceil_div(squares(side * unit_width), device.multiprocessors);
    if (device.hopper || waves > most_waves) side = 0;
  }

  int side;
  index_t waves;
};

inline constexpr int sliced_side = 64;

/// The fastest tiles of cluster_gemm.cuh that are one wave. There are no slices where the GEMM is faster.
struct sliced_tiles {
  sliced_tiles(index_t batch, index_t outputs, index_t input_bytes, const device_facts& device) {
    constexpr double loaded_row = 2.2;  // these three are cycles, from time stamps on an H200
    constexpr double sent_row = 5;
    constexpr double added_slice = 60;
    const index_t stages = ceil_div(input_bytes, 2 * sliced_side);
    for (const int rows : {sliced_side, 2 * sliced_side}) {
      const index_t tiles = ceil_div(batch, rows) * ceil_div(outputs, sliced_side);
      for (const int count : {1, 2, 3, 4, 6, 8}) {
        // Only pairs reach every multiprocessor.
        const int room = count <= 2 ? device.multiprocessors : device.multiprocessors * 7 / 8;
        if (!device.hopper || tiles * count > room || count > stages || count * sliced_side < rows) continue;
        const double estimate = loaded_row * static_cast<double>(ceil_div(stages, count) * (rows + sliced_side)) +
                                sent_row * rows * (count - 1) / count + added_slice * count;
        if (slices == 0 || estimate < cycles) samples = rows, slices = count, cycles = estimate;
      }
    }
  }

  int samples = 0;
  int slices = 0;
  double cycles = 0;
};

inline constexpr int chained_depth = 128;  // of a stage

/// The pairs of blocks that layer_chain.cuh takes for a network, or 0 where a launch for each layer is faster.
inline index_t chained_pairs(const network_shape& shape, index_t batch, const device_facts& device) {
  constexpr double chained_layer = 3860;  // these three are cycles, from timings of four networks on an H100
  constexpr double chained_stage = 825;
  constexpr double launch = 4500;
  index_t pairs = 0;
  double saved = 0;
  for (int i = 0; i < shape.layers; ++i) {
    pairs = greatest(pairs, ceil_div(batch, 2 * sliced_side) * ceil_div(shape.widths[i + 1], sliced_side));
    saved += launch + sliced_tiles(batch, shape.widths[i + 1], index_t{2} * shape.widths[i], device).cycles -
             chained_layer - chained_stage * ceil_div(shape.widths[i], 2 * chained_depth);
  }
  return device.hopper && 2 * pairs <= device.multiprocessors && saved > 0 ? pairs : 0;
}

/// Whether the network is narrow enough for shared_mlp.cuh.
inline bool fits_block(const network_shape& shape) {
  return greatest(shape.state(), shape.outputs()) <= block_warps * unit_width && shape.widest_hidden() <= widest_packed;
}

struct alignas(16) listed_step {
  interval span;
  int slot;  // where the state after it goes in the trajectory, or -1
};

/// A narrow output layer has few tiles, each bound by what one multiprocessor can load. Bands of this many samples,
/// half of a tile, spread it over twice as many.
inline constexpr int band_samples = 64;

/// In layer_chain.cuh, which takes them in twos.
TILEWELD_HOST_DEVICE index_t counted_bands(index_t batch) { return round_up(ceil_div(batch, band_samples), 2); }

/// How the wide kernels store the input of a GEMM. __half has too little range before a row's amax is known.
template <class T>
using wide_element_t = std::conditional_t<std::is_same_v<T, __half>, float, T>;

template <class T>
inline constexpr bool scales_rows = !std::is_same_v<T, wide_element_t<T>>;

/// Whether layer_chain.cuh takes the type.
template <class T>
inline constexpr bool is_chained = is_16_bit<T> && !scales_rows<T>;

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
