// The sizes that `create` fixes, and the checks of weights and arguments against them.
#pragma once

#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/hyena/types.cuh>

#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas {

inline constexpr index_t max_order = 64;
inline constexpr index_t max_channels = index_t{1} << 24;
inline constexpr index_t max_short_taps = index_t{1} << 16;
inline constexpr int max_network_layers = 8;
inline constexpr int max_network_width = 256;

struct filter_size {
  index_t groups = 0;
  index_t taps = 0;  // 0 for a short filter that is left out
  bool generated = false;
  bool has_skip = false;
};

struct sizes {
  hyena_form form = hyena_form::base;
  index_t max_length = 0;
  index_t channels = 0;
  index_t inputs = 0;  // of the in-projection; a mixer has none
  index_t outputs = 0;
  filter_size value_filter;
  std::vector<filter_size> gate_filters;
  std::vector<filter_size> long_filters;

  index_t order() const { return static_cast<index_t>(gate_filters.size()); }
  index_t streams() const { return order() + 1; }

  /// Where the in-projection puts the value and each gate among its streams.
  index_t value_stream() const { return form == hyena_form::base ? 0 : order(); }
  index_t gate_stream(index_t gate) const { return form == hyena_form::base ? gate + 1 : gate; }

  /// The taps of a short filter that lie in the past.
  index_t left_taps(index_t taps) const { return form == hyena_form::base ? taps / 2 : taps - 1; }
};

inline filter_size filter_size_of(const hyena_short_filter& filter) {
  return {filter.weight.extent(0), filter.weight.extent(1)};
}

inline filter_size filter_size_of(const hyena_filter& filter, index_t max_length) {
  filter_size size{0, max_length, true, filter.skip.present()};
  if (const auto* given = std::get_if<any_view<2>>(&filter.taps)) {
    size = {given->extent(0), given->extent(1), false, size.has_skip};
  } else if (const auto* silu = std::get_if<hyena_silu_filter>(&filter.taps)) {
    size.groups = silu->output.weight.extent(0);
  } else if (const auto* sine = std::get_if<hyena_sine_filter>(&filter.taps);
             sine != nullptr && !sine->layers.empty()) {
    size.groups = sine->layers.back().weight.extent(0);
  }
  return size;
}

inline sizes sizes_of(const hyena_mixer_weights& weights, const hyena_mixer_options& options) {
  sizes size;
  size.form = options.form;
  size.max_length = options.max_length;
  size.value_filter = filter_size_of(weights.value_filter);
  index_t most_groups = size.value_filter.groups;
  for (const hyena_short_filter& filter : weights.gate_filters) {
    most_groups = greatest(most_groups, size.gate_filters.emplace_back(filter_size_of(filter)).groups);
  }
  for (const hyena_filter& filter : weights.long_filters) {
    most_groups =
        greatest(most_groups, size.long_filters.emplace_back(filter_size_of(filter, options.max_length)).groups);
  }
  size.channels = options.channels == 0 ? most_groups : options.channels;
  return size;
}

inline sizes sizes_of(const hyena_weights& weights, const hyena_options& options) {
  sizes size = sizes_of(weights.mixer, {options});
  size.channels = weights.out_proj.weight.extent(1);
  size.inputs = weights.in_proj.weight.extent(1);
  size.outputs = weights.out_proj.weight.extent(0);
  return size;
}

inline void check_groups(checker& check, const std::string& name, const filter_size& filter, index_t channels) {
  check.require(filter.groups >= 1 && filter.taps >= 1 && channels % filter.groups == 0,
                "%s is [%lld, %lld]; expected at least one tap, and groups that divide the %lld channels", name.c_str(),
                filter.groups, filter.taps, channels);
}

inline void check_short_filter(checker& check, const std::string& name, const hyena_short_filter& filter,
                               const filter_size& size, index_t channels) {
  if (!filter.weight.present() && size.taps == 0) {
    return check.require(!filter.bias.present(), "%s.weight is missing, but its bias is given", name.c_str());
  }
  check.input((name + ".weight").c_str(), filter.weight, {size.groups, size.taps});
  check.optional_input((name + ".bias").c_str(), filter.bias, {size.groups});
  check_groups(check, name + ".weight", size, channels);
  check.require(size.taps <= max_short_taps, "%s.weight has %lld taps; expected at most %lld", name.c_str(), size.taps,
                max_short_taps);
}

inline void check_width(checker& check, const char* name, index_t width) {
  check.require(width >= 1 && width <= max_network_width, "%s has a width of %lld; expected 1 to %d", name, width,
                max_network_width);
}

inline void check_network(checker& check, const hyena_silu_filter& network, index_t groups) {
  const index_t width = network.hidden.weight.extent(0);
  check.linear("hidden", network.hidden, any_extent, 1);
  check_width(check, "hidden", width);
  check.linear("output", network.output, groups, width);
}

inline void check_network(checker& check, const hyena_sine_filter& network, index_t groups, index_t max_length) {
  const std::size_t count = network.layers.size();
  check.require(count >= 2 && count <= max_network_layers, "layers has %zu entries; expected 2 to %d", count,
                max_network_layers);
  if (count == 0) return;
  const index_t width = network.layers[0].weight.extent(0);
  check.input("features", network.features, {any_extent, any_extent});
  check.require(network.features.extent(0) >= max_length,
                "features has %lld positions; expected at least max_length, %lld", network.features.extent(0),
                max_length);
  check_width(check, "features", network.features.extent(1));
  check_width(check, "layers[0]", width);
  check.input("times", network.times, {network.features.extent(0)});
  for (std::size_t i = 0; i < count; ++i) {
    check.linear("layers[" + std::to_string(i) + ']', network.layers[i], i + 1 == count ? groups : width,
                 i == 0 ? network.features.extent(1) : width);
  }
  check.input("frequency", network.frequency, {width});
  check.input("decay", network.decay, {groups});
  check.require(network.shift.has_value(), "shift is not set; it has no default, since models use both 0 and 0.05");
  check.require(std::isfinite(network.shift.value_or(0)), "shift is %g; expected a finite number",
                network.shift.value_or(0));
}

inline void check_long_filter(checker& check, const hyena_filter& filter, const filter_size& size, const sizes& all) {
  const auto* given = std::get_if<any_view<2>>(&filter.taps);
  check.require((given == nullptr) == size.generated, "taps is a %s; the operator was created with a %s",
                size.generated ? "view" : "network", size.generated ? "network" : "view");
  if (given != nullptr) check.input("taps", *given, {size.groups, size.taps});
  if (const auto* silu = std::get_if<hyena_silu_filter>(&filter.taps)) check_network(check, *silu, size.groups);
  if (const auto* sine = std::get_if<hyena_sine_filter>(&filter.taps))
    check_network(check, *sine, size.groups, all.max_length);
  check_groups(check, "taps", size, all.channels);
  check.optional_input("skip", filter.skip, {all.channels});
  check.require(filter.skip.present() == size.has_skip, "skip is %s; the operator was created %s one",
                size.has_skip ? "missing" : "given", size.has_skip ? "with" : "without");
}

inline void check_weights(checker& check, const hyena_mixer_weights& weights, const sizes& size) {
  check.require(weights.gate_filters.size() == size.gate_filters.size(), "gate_filters has %zu entries; expected %zu",
                weights.gate_filters.size(), size.gate_filters.size());
  check.require(weights.long_filters.size() == size.long_filters.size(), "long_filters has %zu entries; expected %zu",
                weights.long_filters.size(), size.long_filters.size());
  if (!check.verdict()) return;
  check_short_filter(check, "value_filter", weights.value_filter, size.value_filter, size.channels);
  for (std::size_t i = 0; i < size.gate_filters.size(); ++i) {
    check_short_filter(check, "gate_filters[" + std::to_string(i) + ']', weights.gate_filters[i], size.gate_filters[i],
                       size.channels);
  }
  for (std::size_t i = 0; i < size.long_filters.size(); ++i) {
    check.enter("long filter", static_cast<index_t>(i));
    check_long_filter(check, weights.long_filters[i], size.long_filters[i], size);
  }
  check.leave();
}

inline void check_weights(checker& check, const hyena_weights& weights, const sizes& size) {
  check.linear("in_proj", weights.in_proj, size.streams() * size.channels, size.inputs);
  check.linear("out_proj", weights.out_proj, size.outputs, size.channels);
  check_weights(check, weights.mixer, size);
}

template <class Weights>
void check_creation(checker& check, const Weights& weights, const hyena_options& options, const sizes& size) {
  const auto check_count = [&](const char* what, index_t count) {
    check.require(count >= 1 && count <= max_channels, "%s %lld; expected 1 to 2^24", what, count);
  };
  check.require(size.form == hyena_form::base || size.form == hyena_form::causal, "form is %d; expected base or causal",
                static_cast<int>(size.form));
  check.require(size.max_length >= 1 && size.max_length <= fft::max_length, "max_length is %lld; expected 1 to %d",
                size.max_length, fft::max_length);
  for (const index_t length : options.lengths) {
    check.require(length >= 1 && length <= size.max_length, "lengths holds %lld; expected 1 to max_length", length);
  }
  check.require(size.order() >= 2 && size.order() <= max_order,
                "gate_filters has %lld entries; expected one for each gate, 2 to %lld", size.order(), max_order);
  const index_t long_filters = size.form == hyena_form::base ? 1 : size.order() - 1;
  check.require(static_cast<index_t>(size.long_filters.size()) == long_filters,
                "long_filters has %zu entries; this form takes %lld at order %lld", size.long_filters.size(),
                long_filters, size.order());
  if constexpr (std::is_same_v<Weights, hyena_weights>) {
    check_count("the number of columns of in_proj.weight is", size.inputs);
    check_count("the number of columns of out_proj.weight is", size.channels);
    check_count("the number of rows of out_proj.weight is", size.outputs);
  } else {
    check_count("channels is", size.channels);
  }
  if (check.verdict()) check_weights(check, weights, size);
}

inline void check_extents(checker& check, const char* name, index_t batch, index_t length, const sizes& size) {
  check.require(batch >= 0 && length >= 0, "%s has a negative extent", name);
  check.require(length <= size.max_length, "%s has length %lld; the operator was created with max_length %lld", name,
                length, size.max_length);
  check.require(batch <= fft::max_rows / size.channels,
                "%s has %lld samples of %lld channels; expected at most 2^30 rows", name, batch, size.channels);
}

/// The checks that `workspace_bytes` relies on.
template <class T>
void check_extents(checker& check, const hyena_mixer_args<T>& args, const sizes& size) {
  check_extents(check, "value", args.value.extent(0), args.value.extent(2), size);
}

template <class T>
void check_extents(checker& check, const hyena_args<T>& args, const sizes& size) {
  check_extents(check, "x", args.x.extent(0), args.x.extent(1), size);
  check.require(args.x.extent(2) == size.inputs, "x has %lld features; expected %lld", args.x.extent(2), size.inputs);
}

template <class T>
void check_args(checker& check, const hyena_mixer_args<T>& args, const sizes& size) {
  const index_t shape[] = {args.value.extent(0), size.channels, args.value.extent(2)};
  check.input("value", args.value, {any_extent, size.channels, any_extent});
  check_extents(check, args, size);
  check.require(args.gates.size() == size.gate_filters.size(), "gates has %zu entries; expected the order, %lld",
                args.gates.size(), size.order());
  for (std::size_t i = 0; i < args.gates.size(); ++i) {
    check.input(("gates[" + std::to_string(i) + ']').c_str(), args.gates[i], shape);
  }
  check.output("y", args.y, shape);
}

template <class T>
void check_args(checker& check, const hyena_args<T>& args, const sizes& size) {
  check.input("x", args.x, {any_extent, any_extent, size.inputs});
  check_extents(check, args, size);
  check.output("y", args.y, {args.x.extent(0), args.x.extent(1), size.outputs});
  check.allow_in_place("y", "x");
}

/// The mixer's arguments, out of an in-projection's [batch, streams * channels, length].
template <class T>
hyena_mixer_args<T> split_streams(const view<T, 3>& streams, const view<T, 3>& mixed, const sizes& size) {
  hyena_mixer_args<T> args;
  args.value = streams.chunk(1, size.value_stream(), size.streams());
  for (index_t gate = 0; gate < size.order(); ++gate) {
    args.gates.emplace_back(streams.chunk(1, size.gate_stream(gate), size.streams()));
  }
  args.y = mixed;
  return args;
}

}  // namespace detail::hyenas
TILEWELD_END_NAMESPACE
