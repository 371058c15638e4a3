// The sizes of a mixer, and the checks of its weights and arguments against them.
#pragma once

#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/hyena/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

inline constexpr index_t max_order = 64;
inline constexpr index_t max_channels = index_t{1} << 24;
inline constexpr index_t max_short_taps = index_t{1} << 16;
inline constexpr int max_network_layers = 8;
inline constexpr int max_network_width = 256;
inline constexpr int max_modes = 64;
/// A past goes in front of a call's steps in whole vectors.
inline constexpr int past_step = 8;

struct filter_size {
  index_t groups = 0;
  index_t taps = 0;  // 0 for a short filter that is left out
  bool generated = false;
  bool has_skip = false;
  index_t modes = 0;  // in the place of taps

  /// Its part of a state: its inputs from the newest back, or its modes.
  index_t state_size() const { return modes > 0 ? modes : greatest<index_t>(taps - 1, 0); }
};

struct sizes {
  hyena_form form = hyena_form::base;
  index_t max_length = 0;
  index_t channels = 0;
  filter_size value_filter;
  std::vector<filter_size> gate_filters;
  std::vector<filter_size> long_filters;
  bool stateful = false;

  index_t order() const { return static_cast<index_t>(gate_filters.size()); }
  index_t streams() const { return order() + 1; }

  /// Where the in-projection puts the value and each gate among its streams.
  index_t value_stream() const { return form == hyena_form::base ? 0 : order(); }
  index_t gate_stream(index_t gate) const { return form == hyena_form::base ? gate + 1 : gate; }

  /// The taps of a short filter that lie in the past.
  index_t left_taps(index_t taps) const { return form == hyena_form::base ? taps / 2 : taps - 1; }

  /// The filters are numbered as they lie in a state: the value's short one, the gates', and then the long ones.
  const filter_size& filter_at(index_t number) const {
    if (number == 0) return value_filter;
    return number < streams() ? gate_filters.data()[number - 1] : long_filters.data()[number - streams()];
  }

  index_t state_before(index_t number) const {
    index_t size = 0;
    for (index_t earlier = 0; earlier < number; ++earlier) size += filter_at(earlier).state_size();
    return size;
  }

  index_t state_size() const { return state_before(streams() + static_cast<index_t>(long_filters.size())); }
};

inline filter_size filter_size_of(const hyena_short_filter& filter) {
  return {filter.weight.extent(0), filter.weight.extent(1)};
}

inline filter_size filter_size_of(const hyena_filter& filter, index_t max_length) {
  filter_size size{0, max_length, true, filter.skip.present()};
  if (const auto* given = std::get_if<any_view<2>>(&filter.taps)) {
    size = {given->extent(0), given->extent(1), false, size.has_skip};
  } else if (const auto* modal = std::get_if<hyena_modal_filter>(&filter.taps)) {
    size = {modal->log_poles.extent(0), 0, false, size.has_skip, modal->log_poles.extent(1)};
  } else if (const auto* silu = std::get_if<hyena_silu_filter>(&filter.taps)) {
    size.groups = silu->output.weight.extent(0);
  } else if (const auto* sine = std::get_if<hyena_sine_filter>(&filter.taps);
             sine != nullptr && !sine->layers.empty()) {
    size.groups = sine->layers.back().weight.extent(0);
  }
  return size;
}

/// Whether a call's arguments carry a state, or would stop one.
template <class Args>
bool is_stateful(const Args& args) {
  return args.initial_state.present() || args.final_state.present() || args.lengths.present();
}

namespace mixer {

class problem : public sizes {
 public:
  static result<problem> of(const hyena_mixer_weights& weights, const hyena_mixer_options& options) {
    problem made;
    made.form = options.form;
    made.max_length = options.max_length;
    made.stateful = options.stateful;
    made.value_filter = filter_size_of(weights.value_filter);
    index_t most_groups = made.value_filter.groups;
    for (const hyena_short_filter& filter : weights.gate_filters) {
      most_groups = greatest(most_groups, made.gate_filters.emplace_back(filter_size_of(filter)).groups);
    }
    for (const hyena_filter& filter : weights.long_filters) {
      most_groups =
          greatest(most_groups, made.long_filters.emplace_back(filter_size_of(filter, options.max_length)).groups);
    }
    made.channels = options.channels == 0 ? most_groups : options.channels;

    field_list check;
    check.require(made.form == hyena_form::base || made.form == hyena_form::causal,
                  "form is %d; expected base or causal", static_cast<int>(made.form));
    fft_conv::check_lengths(check, options.max_length, options.lengths);
    check.size("the order, the number of gate_filters,", made.order(), 2, max_order);
    const index_t chain = made.form == hyena_form::base ? 1 : made.order() - 1;
    check.require(static_cast<index_t>(made.long_filters.size()) == chain,
                  "long_filters has %zu entries; this form takes %lld at order %lld", made.long_filters.size(), chain,
                  made.order());
    check.size("channels", made.channels, 1, max_channels);
    if (made.stateful && !check.failed()) made.check_causality(check);
    TILEWELD_TRY(check.verdict());
    return made;
  }

  void fields(field_list& list, const hyena_mixer_weights& weights) const {
    list.entries("gate_filters", weights.gate_filters.size(), gate_filters.size());
    list.entries("long_filters", weights.long_filters.size(), long_filters.size());
    if (list.failed()) return;
    filter_fields(list, "value_filter", weights.value_filter, value_filter);
    for (std::size_t i = 0; i < gate_filters.size(); ++i) {
      filter_fields(list, {"gate_filters", static_cast<index_t>(i)}, weights.gate_filters[i], gate_filters[i]);
    }
    for (std::size_t i = 0; i < long_filters.size(); ++i) {
      list.enter("long filter", static_cast<index_t>(i));
      filter_fields(list, weights.long_filters[i], long_filters[i]);
    }
    list.leave();
  }

  template <class T>
  void fields(field_list& list, const hyena_mixer_args<T>& args) const {
    const index_t shape[] = {args.value.extent(0), channels, args.value.extent(2)};
    list.input("value", args.value, {any_extent, channels, any_extent});
    fft_conv::check_rows(list, "value", shape[0], channels, shape[2], max_length);
    list.entries("gates", args.gates.size(), gate_filters.size());
    for (std::size_t i = 0; i < args.gates.size(); ++i)
      list.input({"gates", static_cast<index_t>(i)}, args.gates[i], shape);
    list.output("y", args.y, shape);
    state_fields(list, args, shape[0]);
  }

  /// A call without steps still writes the final state.
  template <class T>
  static bool is_empty(const hyena_mixer_args<T>& args) {
    return args.value.size() == 0 && args.final_state.size() == 0;
  }

 protected:
  template <class Args>
  void state_fields(field_list& list, const Args& args, index_t batch) const {
    if (!is_stateful(args)) return;
    list.require(stateful, "initial_state, final_state or lengths is given; create the operator with options.stateful");
    list.optional_input("initial_state", args.initial_state, {batch, channels, state_size()});
    list.optional_output("final_state", args.final_state, {batch, channels, state_size()}, {"initial_state"});
    list.optional_input("lengths", args.lengths, {batch});
  }

 private:
  void check_causality(field_list& check) const {
    for (index_t number = 0; number < streams(); ++number) {
      const index_t taps = filter_at(number).taps;
      check.require(left_taps(taps) + 1 >= taps,
                    "stateful is set, but the base form's short filter of %lld taps reads later steps", taps);
    }
    for (const filter_size& filter : long_filters) {
      check.size("with stateful, max_length and a long filter's past together",
                 max_length + (filter.modes > 0 ? 0 : round_up(filter.state_size(), past_step)), 1,
                 fft_conv::max_length);
    }
  }

  void check_groups(field_list& check, const field_name& name, const filter_size& filter) const {
    check.require(filter.groups >= 1 && filter.taps + filter.modes >= 1 && channels % filter.groups == 0,
                  "%s is [%lld, %lld]; expected at least one tap, and groups that divide the %lld channels",
                  name.text().c_str(), filter.groups, filter.taps + filter.modes, channels);
  }

  void filter_fields(field_list& list, const field_name& name, const hyena_short_filter& filter,
                     const filter_size& size) const {
    if (!filter.weight.present() && size.taps == 0) {
      return list.require(!filter.bias.present(), "%s.weight is missing, but its bias is given", name.text().c_str());
    }
    list.input(name / "weight", filter.weight, {size.groups, size.taps});
    list.optional_input(name / "bias", filter.bias, {size.groups});
    check_groups(list, name / "weight", size);
    list.size(("the number of taps of " + name.text()).c_str(), size.taps, 1, max_short_taps);
  }

  void filter_fields(field_list& list, const hyena_filter& filter, const filter_size& size) const {
    const auto* given = std::get_if<any_view<2>>(&filter.taps);
    const auto* modal = std::get_if<hyena_modal_filter>(&filter.taps);
    const char* kind = given != nullptr ? "view" : modal != nullptr ? "modal filter" : "network";
    const char* created = size.generated ? "network" : size.modes > 0 ? "modal filter" : "view";
    if (modal != nullptr) list.size("the number of modes", modal->log_poles.extent(1), 1, max_modes);
    list.require(std::strcmp(kind, created) == 0, "taps is a %s; the operator was created with a %s", kind, created);
    if (modal != nullptr) {
      list.input("log_poles", modal->log_poles, {size.groups, size.modes});
      list.input("residues", modal->residues, {size.groups, size.modes});
    }
    if (given != nullptr) list.input("taps", *given, {size.groups, size.taps});
    if (const auto* silu = std::get_if<hyena_silu_filter>(&filter.taps)) {
      list.linear("hidden", silu->hidden, any_extent, 1);
      list.size("the width of hidden", silu->hidden.weight.extent(0), 1, max_network_width);
      list.linear("output", silu->output, size.groups, silu->hidden.weight.extent(0));
    }
    if (const auto* sine = std::get_if<hyena_sine_filter>(&filter.taps)) network_fields(list, *sine, size.groups);
    check_groups(list, "taps", size);
    list.fixed_optional_input("skip", filter.skip, {channels}, size.has_skip);
  }

  void network_fields(field_list& list, const hyena_sine_filter& network, index_t groups) const {
    const auto count = static_cast<index_t>(network.layers.size());
    list.size("the number of layers", count, 2, max_network_layers);
    if (list.failed()) return;
    const index_t width = network.layers[0].weight.extent(0);
    list.input("features", network.features, {any_extent, any_extent});
    list.require(network.features.extent(0) >= max_length,
                 "features has %lld positions; expected at least max_length, %lld", network.features.extent(0),
                 max_length);
    list.size("the width of features", network.features.extent(1), 1, max_network_width);
    list.size("the width of layers[0]", width, 1, max_network_width);
    list.input("times", network.times, {network.features.extent(0)});
    for (index_t i = 0; i < count; ++i) {
      list.linear({"layers", i}, network.layers[static_cast<std::size_t>(i)], i + 1 == count ? groups : width,
                  i == 0 ? network.features.extent(1) : width);
    }
    list.input("frequency", network.frequency, {width});
    list.input("decay", network.decay, {groups});
    list.require(network.shift.has_value(), "shift is not set; it has no default, since models use both 0 and 0.05");
    list.require(std::isfinite(network.shift.value_or(0)), "shift is %g; expected a finite number",
                 network.shift.value_or(0));
  }
};

}  // namespace mixer

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
