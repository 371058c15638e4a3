// The further parts of a network, drawn at random, and a network's copy on the host. The benchmark shares them.
#pragma once

#include <tileweld/ode.cuh>

#include "support/pools.hpp"

namespace ode_test {

using tw::index_t;

struct network_parts {
  index_t time_features = 0;  // of the time biases, if there are any
  bool has_skips = false;
  bool has_norms = false;
  bool has_sinusoids = false;
  bool is_standardised = false;
};

/// Gives the parts to every hidden layer from `first` on that can have them.
template <class T>
void add_parts(support::device_pool& gpu, tw::ode_weights& weights, const network_parts& parts, std::size_t first = 0) {
  for (std::size_t i = first; i + 1 < weights.layers.size(); ++i) {
    tw::ode_layer& layer = weights.layers[i];
    const index_t width = layer.linear.weight.extent(0);
    if (parts.time_features > 0) layer.time_bias = gpu.linear<T>(width, parts.time_features, i % 2 == 0);
    layer.skip = parts.has_skips && i > 0 && width == layer.linear.weight.extent(1);
    if (parts.has_norms) layer.norm = {gpu.normal<T>({width}, 0.2, 1), gpu.normal<T>({width}, 0.2)};
  }
  if (parts.has_sinusoids) weights.time_frequencies = gpu.uniform<float>({parts.time_features / 2}, 0, 3);
  if (!parts.is_standardised) return;
  const index_t state = weights.layers.back().linear.weight.extent(0);
  weights.input_shift = gpu.normal<float>({2, state}, 0.5);
  weights.input_variance = gpu.uniform<float>({3, state}, 0.6, 1);  // positive at any time
}

inline tw::ode_weights on_host(support::host_pool& cpu, const tw::ode_weights& device) {
  tw::ode_weights host{
      {}, cpu.copy(device.time_frequencies), cpu.copy(device.input_shift), cpu.copy(device.input_variance)};
  for (const tw::ode_layer& layer : device.layers) {
    host.layers.push_back({cpu.copy(layer.linear), cpu.copy(layer.time_bias), layer.skip});
    if (layer.norm) host.layers.back().norm = {cpu.copy(layer.norm->weight), cpu.copy(layer.norm->bias)};
  }
  return host;
}

}  // namespace ode_test
