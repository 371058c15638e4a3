// Which kernel a call takes, and the scratch that it needs. It runs without a GPU.
#pragma once

#include <tileweld/core/bounded_vector.cuh>
#include <tileweld/ode/kernels/costs.cuh>

#include <optional>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline bool can_run(const candidate& kernel, const network_shape& shape, int planes, const device_facts& device) {
  if (kernel.family == ode_kernel::wide) return true;
  if (kernel.family == ode_kernel::spread) return shape.layers <= device.multiprocessors;
  const bool has_path =
      kernel.path == path::portable || (kernel.family == ode_kernel::cluster ? device.clusters : device.hopper);
  if (!has_path || shared_bytes_of(kernel, shape, planes, device) > device.shared_bytes) return false;
  if (kernel.family == ode_kernel::streaming) return stream_layout_of(kernel, shape, planes).fits();
  if (!fits_block(shape)) return false;
  if (kernel.hidden != 0) {
    return greatest(shape.state(), shape.outputs()) <= kernel.state && shape.widest_hidden() <= kernel.hidden;
  }
  // A block without a share of some layer would send nothing, and nothing would keep the others from overrunning it.
  return ceil_div(*std::min_element(shape.widths + 1, shape.widths + shape.layers), unit_width) >= kernel.cluster;
}

/// Gives blocks to the slowest layer that the card has enough left for, until it has too few for any.
inline layer_blocks divide_layers(const candidate& kernel, const network_shape& shape, int planes,
                                  const device_facts& device) {
  const estimate cost(kernel, shape, planes);
  const auto blocks_of = [&](int layer, int tiles) {
    return ceil_div(round_up(shape.widths[layer + 1], unit_width) / tile_outputs, tiles);
  };
  layer_blocks made;
  for (int layer = 0; layer < shape.layers; ++layer) made.tiles[layer] = blocks_of(layer, 1);
  for (int left = device.multiprocessors - shape.layers;;) {
    const auto needed = [&](int layer) {
      const int tiles = made.tiles[layer];
      return tiles == 1 ? left + 1 : blocks_of(layer, tiles - 1) - blocks_of(layer, tiles);
    };
    const auto cycles = [&](int layer) {
      return needed(layer) > left ? 0 : cost.spread_round(layer, made.tiles[layer], device);
    };
    int slowest = 0;
    for (int layer = 1; layer < shape.layers; ++layer) slowest = cycles(layer) > cycles(slowest) ? layer : slowest;
    if (needed(slowest) > left) break;
    left -= needed(slowest);
    --made.tiles[slowest];
  }
  for (int layer = 0; layer < shape.layers; ++layer)
    made.first[layer + 1] = made.first[layer] + blocks_of(layer, made.tiles[layer]);
  return made;
}

/// The samples that are solved together. Whatever scratch is kept for each sample is kept for only so many.
inline index_t chunk_samples(const candidate& kernel, const network_shape& shape, index_t batch, bool conditioned,
                             const device_facts& device) {
  constexpr index_t gemm_rows = 128;
  constexpr index_t conditioning_floats = 1 << 22;  // stays in L2
  if (kernel.family == ode_kernel::wide) {
    constexpr index_t most_rows = (index_t{1} << 31) / max_width;  // offsets fit an int
    return least(batch, least(gemm_rows * device.multiprocessors, most_rows));
  }
  constexpr index_t most_spread_samples = 1024;
  if (kernel.family == ode_kernel::spread) return least(batch, most_spread_samples);
  if (!conditioned) return least(batch, most_fused_samples);
  return least(batch, kernel.wave() * greatest<index_t>(conditioning_floats / (kernel.wave() * shape.widths[1]), 1));
}

using candidate_list = bounded_vector<candidate, 48>;

/// The index of the fastest of some candidates that can all run the network; their count if none is resident.
inline std::size_t choose(const candidate_list& kernels, const network_shape& shape, int planes, index_t batch,
                          const device_facts& device) {
  std::size_t best = kernels.size();
  double fewest = std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    if (kernels[i].resident == 0) continue;
    if (const double cycles = estimate(kernels[i], shape, planes).cycles(batch, device); cycles < fewest)
      best = i, fewest = cycles;
  }
  return best;
}

/// The first layer's biases from time features and conditioning; null where a call needs none.
template <class Real>
struct bias_scratch {
  template <class T>
  bias_scratch(arena& memory, const call<T>& args, index_t chunk, int pitch) {
    const index_t conditions = args.conditioning.size() == 0 ? 0 : args.conditioning.extent(0);
    if (conditions == 1) shared_row = memory.take<Real>(pitch);
    if (conditions > 1) sample_rows = memory.take<Real>(chunk * pitch);
    if (args.time_features.size() > 0) stage_rows = memory.take<Real>(args.time_features.extent(0) * pitch);
  }

  Real* shared_row = nullptr;
  Real* sample_rows = nullptr;
  Real* stage_rows = nullptr;
};

struct fused_scratch {
  template <class T>
  fused_scratch(arena& memory, const network_shape& shape, const candidate& kernel, const call<T>& args,
                index_t chunk) {
    if (kernel.family == ode_kernel::spread) {
      const index_t samples = round_up(chunk, spread_samples);
      slopes = memory.take<float>(args.method.stages() * samples * round_up(shape.outputs(), unit_width));
      for (int layer = 0; layer < shape.layers; ++layer)
        mail_bytes += spread_slots * samples * round_up(shape.widths[layer], unit_width) * kernel.operand_bytes;
      mail = memory.take<std::uint32_t>(mail_bytes / 4);
    } else {
      slopes =
          memory.take<float>(static_cast<index_t>(args.method.stages() - 1) * kernel.grid(chunk) * kernel.held_state());
    }
    if (!args.steps || args.keeps_every_step || !args.trajectory_steps.empty())
      listed = memory.take<listed_step>(step_count(args));
  }

  float* slopes;  // the spread kernel keeps its state there too
  std::uint32_t* mail = nullptr;
  index_t mail_bytes = 0;
  listed_step* listed = nullptr;
};

template <class T>
struct wide_scratch {
  using real = sum_t<T>;
  using element = wide_element_t<T>;

  wide_scratch(arena& memory, const network_shape& shape, int stages, index_t chunk)
      : pitch(round_up(greatest(shape.state(), shape.outputs()), unit_width)),
        hidden_pitch(round_up(shape.widest_hidden(), unit_width)),
        state(memory.take<real>(chunk * pitch)),
        base(memory.take<real>(stages > 1 ? chunk * pitch : 0)),
        slopes(memory.take<real>((stages - 1) * chunk * pitch)),
        operand(memory.take<element>(round_up(chunk, band_samples) * pitch)),
        hidden(memory.take<element>(round_up(chunk, band_samples) * hidden_pitch)),
        spare(memory.take<T>(round_up(chunk, band_samples) * spare_pitch(shape))),
        unscales(memory.take<float>(scales_rows<T> ? chunk : 0)),
        counters(memory.take<unsigned>(is_chained<T> ? counted_bands(chunk) * counter_pitch : 0)) {}

  int spare_pitch(const network_shape& shape) const {
    if (scales_rows<T>) return greatest(pitch, hidden_pitch);
    return shape.layers > 2 ? hidden_pitch : 0;
  }

  int pitch;
  int hidden_pitch;
  real* state;
  real* base;  // the state and a stage's earlier slopes, added up
  real* slopes;
  element* operand;
  element* hidden;
  T* spare;  // the scaled rows, or else every other hidden layer
  float* unscales;
  unsigned* counters;
};

/// One routine both sizes and carves the workspace of a call on some kernel.
template <class T>
struct plan {
  plan(arena memory, const network_shape& shape, const candidate& kernel, const call<T>& args,
       const device_facts& device)
      : chunk(chunk_samples(kernel, shape, args.x.extent(0),
                            args.conditioning.size() > 0 && args.conditioning.extent(0) > 1, device)),
        biases(memory, args, chunk, round_up(shape.widths[1], unit_width)) {
    if (kernel.family == ode_kernel::wide) {
      wide.emplace(memory, shape, args.method.stages(), chunk);
    } else {
      fused.emplace(memory, shape, kernel, args, chunk);
    }
    bytes = step_count(args) == 0 ? 0 : memory.bytes();
  }

  index_t chunk;
  bias_scratch<sum_t<T>> biases;
  std::optional<fused_scratch> fused;
  std::optional<wide_scratch<T>> wide;
  std::size_t bytes;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
