// The networks that generate long filters. They run once for each set of weights, so they work in double: a sine
// network multiplies its rounding errors by its frequency at every layer.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/hyena/mixer/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

/// Either network, as the kernel takes it. The SiLU network has no features, frequency or decay.
struct filter_network {
  any_view<2> features;
  any_view<1> times;
  linear_weights layers[max_network_layers];
  int layer_count = 0;
  any_view<1> frequency;
  any_view<1> decay;
  double shift = 0;
  int widest = 0;  // of the layers' inputs

  /// From a checked filter whose taps are not a view.
  explicit filter_network(const hyena_filter& filter) {
    if (const auto* silu = std::get_if<hyena_silu_filter>(&filter.taps)) {
      add(silu->hidden);
      add(silu->output);
    } else if (const auto* sine = std::get_if<hyena_sine_filter>(&filter.taps)) {
      for (const linear_weights& layer : sine->layers) add(layer);
      features = sine->features;
      times = sine->times;
      frequency = sine->frequency;
      decay = sine->decay;
      shift = sine->shift.value_or(0);
    }
  }

 private:
  void add(const linear_weights& layer) {
    layers[layer_count++] = layer;
    widest = greatest(widest, static_cast<int>(layer.weight.extent(1)));
  }
};

inline constexpr int network_threads = 64;
inline constexpr int network_positions = 16;
using position_values = double[network_positions];

/// A block takes 16 positions through all the layers, with two layers' values in shared memory. A thread owns every
/// 64th unit of a layer, at all 16 positions.
template <class Real>
__global__ void __launch_bounds__(network_threads)
    generate_taps(const __grid_constant__ filter_network network, const view<Real, 2> taps) {
  const index_t first = index_t{blockIdx.x} * network_positions;
  const index_t last = taps.extent(1) - 1;
  const bool is_sine = network.features.present();
  auto* values = arch::dynamic_shared<position_values>();
  const int thread = static_cast<int>(threadIdx.x);

  for (int i = thread; i < network.layers[0].weight.extent(1) * network_positions; i += network_threads) {
    const index_t position = least(first + i % network_positions, last);
    values[i / network_positions][i % network_positions] =
        is_sine ? network.features.load<double>(position, i / network_positions)
                : static_cast<double>(position) / static_cast<double>(greatest<index_t>(last, 1));
  }
  for (int depth = 0; depth < network.layer_count; ++depth) {
    const linear_weights& layer = network.layers[depth];
    const position_values* inputs = values + depth % 2 * network.widest;
    position_values* outputs = values + (depth + 1) % 2 * network.widest;
    __syncthreads();
    for (int unit = thread; unit < layer.weight.extent(0); unit += network_threads) {
      const double bias = layer.bias.present() ? layer.bias.load<double>(unit) : 0;
      position_values sums = {};
      for (int input = 0; input < layer.weight.extent(1); ++input) {
        const auto weight = layer.weight.load<double>(unit, input);
#pragma unroll
        for (int p = 0; p < network_positions; ++p) sums[p] += weight * inputs[input][p];
      }
#pragma unroll 1
      for (int p = 0; p < network_positions; ++p) {
        const double x = sums[p] + bias;
        if (depth + 1 < network.layer_count) {
          outputs[unit][p] = is_sine ? ::sin(network.frequency.load<double>(unit) * x) : x / (1 + ::exp(-x));
        } else if (first + p <= last) {
          const double rate =
              is_sine ? network.times.load<double>(first + p) * ::fabs(network.decay.load<double>(unit)) : 0;
          taps(unit, first + p) = static_cast<Real>(x * (::exp(-rate) + network.shift));
        }
      }
    }
  }
}

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
