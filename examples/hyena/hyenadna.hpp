// Maps one layer of a HyenaDNA checkpoint onto tileweld's weights. Views do all the reshaping.
#pragma once

#include <tileweld/hyena.cuh>

#include <optional>
#include <string>

#include "common/safetensors.hpp"

namespace example {

/// Which of HyenaDNA's two implementations made a checkpoint. One network makes all of a layer's long filters: the
/// standalone code gives each filter a block of its outputs, and the training code deals them out in turn.
enum class hyenadna_code { standalone, training };

/// One of `parts` equal shares of a tensor's rows: a block of them, or every `parts`-th. An absent tensor stays absent.
template <class View>
View piece(const View& all, tileweld::index_t which, tileweld::index_t parts, bool in_turn = false) {
  if (!all.present()) return all;
  // A size that the parts do not divide is left to `chunk`, whose result `create` refuses.
  return in_turn && all.extent(0) % parts == 0 ? all.slice(0, which, all.extent(0) / parts, parts)
                                               : all.chunk(0, which, parts);
}

/// `prefix` opens the layer's tensor names, as in "backbone.layers.0.mixer.". `place` takes each host tensor and
/// returns the view to use, such as a copy on the device. `code` is required from order 3.
template <class Place>
tileweld::hyena_weights load_hyenadna(const safetensors& file, const std::string& prefix, double shift,
                                      const Place& place, std::optional<hyenadna_code> code = {}) {
  namespace tw = tileweld;
  const auto vector = [&](const std::string& name) -> tw::any_view<1> {
    return file.has(prefix + name) ? place(file.tensor<1>(prefix + name)) : tw::any_view<1>();
  };
  const auto matrix = [&](const std::string& name) -> tw::any_view<2> { return place(file.tensor<2>(prefix + name)); };
  const auto squeezed = [&](const std::string& name, int axis) -> tw::any_view<2> {
    return place(file.tensor<3>(prefix + name)).select(axis, 0);
  };
  const auto linear = [&](const std::string& name) {
    return tw::linear_weights{matrix(name + ".weight"), vector(name + ".bias")};
  };

  tw::hyena_weights weights;
  weights.in_proj = linear("in_proj");
  weights.out_proj = linear("out_proj");
  const tw::index_t channels = weights.out_proj.weight.extent(1);
  const tw::index_t rows = weights.in_proj.weight.extent(0);
  if (channels == 0 || rows % channels != 0 || rows < 3 * channels) {
    file.fail(prefix + "in_proj.weight has " + std::to_string(rows) + " rows; expected three or more streams of " +
              std::to_string(channels) + " channels");
  }
  const tw::index_t order = rows / channels - 1;
  if (order > 2 && !code) {
    file.fail(prefix + "in_proj.weight makes order " + std::to_string(order) +
              ", at which the standalone code and the training code differ; name the one that made the checkpoint");
  }

  const tw::hyena_short_filter all_streams{squeezed("short_filter.weight", 1), vector("short_filter.bias")};
  for (tw::index_t stream = 0; stream <= order; ++stream) {
    tw::hyena_short_filter& filter =
        stream < order ? weights.mixer.gate_filters.emplace_back() : weights.mixer.value_filter;
    filter = {piece(all_streams.weight, stream, order + 1), piece(all_streams.bias, stream, order + 1)};
  }

  const std::string sequence = "filter_fn.implicit_filter.";
  tw::hyena_sine_filter network;
  network.features = squeezed("filter_fn.pos_emb.z", 0);
  network.times = squeezed("filter_fn.pos_emb.t", 0).select(1, 0);
  network.frequency = matrix(sequence + "1.freq").select(0, 0);
  network.decay = squeezed("filter_fn.modulation.deltas", 0).select(0, 0);
  network.shift = shift;
  do {
    network.layers.push_back(linear(sequence + std::to_string(2 * network.layers.size())));
  } while (file.has(prefix + sequence + std::to_string(2 * network.layers.size()) + ".weight"));
  const tw::any_view<1> skips = vector("filter_fn.bias");
  for (tw::index_t i = 0; i < order - 1; ++i) {
    const auto own_rows = [&](const auto& all) { return piece(all, i, order - 1, code == hyenadna_code::training); };
    tw::hyena_sine_filter own = network;
    own.layers.back() = {own_rows(network.layers.back().weight), own_rows(network.layers.back().bias)};
    own.decay = own_rows(network.decay);
    weights.mixer.long_filters.push_back({own, own_rows(skips)});
  }
  return weights;
}

}  // namespace example
