// Random Hyena layers on the device, their copies on the host, and the layers of the committed cases.
#pragma once

#include <tileweld/hyena.cuh>
#include <tileweld/reference/hyena.cuh>

#include "hyena/hyenadna.hpp"
#include "support/testing.hpp"

namespace hyena_test {

using tw::index_t;

enum class taps_from { view, silu, sine, modes };

struct model {
  tw::hyena_form form = tw::hyena_form::base;
  index_t order = 2;
  index_t channels = 64;
  index_t max_length = 300;
  index_t short_taps = 3;  // 0 leaves the short filters out
  taps_from source = taps_from::view;
  index_t long_taps = 0;  // of a view; 0 means max_length
  index_t group_size = 1;
  index_t extra_features = 0;  // by which the inputs and outputs outnumber the channels
  bool biased = true;
  index_t network_width = 70;  // or the modes
  bool stateful = false;

  index_t features() const { return channels + extra_features; }

  tw::hyena_mixer_options options(bool portable = false, tw::precision mode = tw::precision::fp32) const {
    tw::hyena_mixer_options made;
    made.form = form;
    made.max_length = max_length;
    made.lengths = {max_length};
    made.channels = channels;
    made.force_portable = portable;
    made.precision = mode;
    made.stateful = stateful;
    return made;
  }

  tw::hyena_filter long_filter(support::device_pool& gpu) const {
    const index_t width = network_width;
    constexpr index_t spare_positions = 5;
    const index_t groups = channels / group_size;
    const index_t taps = long_taps == 0 || source != taps_from::view ? max_length : long_taps;
    const double scale = 1 / std::sqrt(static_cast<double>(taps));
    const auto last_layer = [&] {
      const double each = scale / std::sqrt(static_cast<double>(width + 1));
      return tw::linear_weights{gpu.normal<float>({groups, width}, each), gpu.normal<float>({groups}, each)};
    };
    tw::hyena_filter filter;
    if (source == taps_from::view) {
      filter.taps = gpu.normal<float>({groups, taps}, scale);
    } else if (source == taps_from::modes) {
      filter.taps =
          tw::hyena_modal_filter{gpu.uniform<float>({groups, width}, -0.4, 0),
                                 gpu.normal<float>({groups, width}, 0.4 / std::sqrt(static_cast<double>(width)))};
    } else if (source == taps_from::silu) {
      filter.taps = tw::hyena_silu_filter{gpu.linear<float>(width, 1, biased), last_layer()};
    } else {
      filter.taps =
          tw::hyena_sine_filter{gpu.normal<float>({max_length + spare_positions, 5}),
                                gpu.uniform<float>({max_length + spare_positions}, 0, 1),
                                {gpu.linear<float>(width, 5, biased), gpu.linear<__half>(width, width), last_layer()},
                                gpu.normal<float>({width}, 1, 10),
                                gpu.normal<float>({groups}, 3),
                                0.05};
    }
    if (form == tw::hyena_form::causal && biased) filter.skip = gpu.normal<float>({channels});
    return filter;
  }

  /// The projections' weights have the activations' type, so that packing does not round them.
  template <class T>
  tw::hyena_weights weights(support::device_pool& gpu) const {
    const auto short_filter = [&] {
      if (short_taps == 0) return tw::hyena_short_filter{};
      const tw::linear_weights layer = gpu.linear<float>(channels / group_size, short_taps, biased);
      return tw::hyena_short_filter{layer.weight, layer.bias};
    };
    tw::hyena_weights made;
    made.in_proj = gpu.linear<T>((order + 1) * channels, features(), biased);
    made.out_proj = gpu.linear<T>(features(), channels, biased);
    if (form == tw::hyena_form::causal) made.mixer.value_filter = short_filter();
    for (index_t i = 0; i < order; ++i) made.mixer.gate_filters.push_back(short_filter());
    for (index_t i = 0; i < (form == tw::hyena_form::base ? 1 : order - 1); ++i)
      made.mixer.long_filters.push_back(long_filter(gpu));
    return made;
  }
};

/// The weights with `place` applied to every tensor.
template <class Place>
tw::hyena_weights moved(tw::hyena_weights weights, const Place& place) {
  const auto each = [&](auto&... tensors) { ((tensors = place(tensors)), ...); };
  const auto layer = [&](auto& both) { each(both.weight, both.bias); };
  layer(weights.in_proj);
  layer(weights.out_proj);
  layer(weights.mixer.value_filter);
  for (tw::hyena_short_filter& filter : weights.mixer.gate_filters) layer(filter);
  for (tw::hyena_filter& filter : weights.mixer.long_filters) {
    each(filter.skip);
    if (auto* silu = std::get_if<tw::hyena_silu_filter>(&filter.taps)) {
      layer(silu->hidden);
      layer(silu->output);
    } else if (auto* sine = std::get_if<tw::hyena_sine_filter>(&filter.taps)) {
      each(sine->features, sine->times, sine->frequency, sine->decay);
      for (tw::linear_weights& part : sine->layers) layer(part);
    } else if (auto* modal = std::get_if<tw::hyena_modal_filter>(&filter.taps)) {
      each(modal->log_poles, modal->residues);
    } else {
      each(std::get<tw::any_view<2>>(filter.taps));
    }
  }
  return weights;
}

inline tw::hyena_weights on_host(const tw::hyena_weights& weights, support::host_pool& cpu) {
  return moved(weights, [&](const auto& tensor) { return cpu.copy(tensor); });
}

/// y is fresh.
template <class T>
tw::hyena_mixer_args<double> on_host(const tw::hyena_mixer_args<T>& args, support::host_pool& cpu) {
  tw::hyena_mixer_args<double> made{
      cpu.copy(args.value), {}, cpu.poisoned({args.y.extent(0), args.y.extent(1), args.y.extent(2)})};
  for (const auto& gate : args.gates) made.gates.emplace_back(cpu.copy(gate));
  made.initial_state = cpu.copy(args.initial_state);
  made.final_state = cpu.copy(args.final_state);
  made.lengths = cpu.copy<int>(args.lengths);
  return made;
}

/// A layer on the host, with an input and another implementation's output.
struct stored_case {
  tw::hyena_weights weights;
  tw::hyena_options options;
  tw::any_view<3> x;
  tw::any_view<3> y;
};

inline stored_case hyenadna_case(const example::safetensors& file, const std::string& prefix = "") {
  stored_case made{example::load_hyenadna(
                       file, prefix, std::stod(file.metadata("shift")), [](const auto& tensor) { return tensor; },
                       example::hyenadna_code::standalone),
                   {},
                   file.tensor<3>(prefix + "x"),
                   file.tensor<3>(prefix + "y")};
  made.options.form = tw::hyena_form::causal;
  made.options.max_length = made.x.extent(1);
  return made;
}

/// Its filter spans more positions than its input has.
inline stored_case base_case(const example::safetensors& file) {
  constexpr index_t order = 3;
  stored_case made{{file.linear("base.in_proj"), {}, file.linear("base.out_proj")},
                   {},
                   file.tensor<3>("base.x"),
                   file.tensor<3>("base.y")};
  for (index_t i = 0; i < order; ++i) {
    made.weights.mixer.gate_filters.push_back(
        {file.tensor<3>("base.short_filter.weight").select(1, 0).chunk(0, i, order),
         file.tensor<1>("base.short_filter.bias").chunk(0, i, order)});
  }
  made.weights.mixer.long_filters.emplace_back().taps =
      tw::hyena_silu_filter{file.linear("base.hidden"), file.linear("base.output")};
  made.options.max_length = 90;
  return made;
}

}  // namespace hyena_test
