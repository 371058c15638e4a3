// The Hyena operator and its mixer in float64 on the host, over the same structs with host memory.
#pragma once

#include <tileweld/hyena/problem.cuh>
#include <tileweld/reference/fft_conv.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// A dense [batch, channels, length] tensor that owns its elements.
struct host_stream {
  host_stream(index_t batch, index_t channels, index_t length)
      : storage(static_cast<std::size_t>(batch * channels * length)), at(storage.data(), batch, channels, length) {}
  explicit host_stream(const view<const double, 3>& like)
      : host_stream(like.extent(0), like.extent(1), like.extent(2)) {}
  host_stream(const host_stream&) = delete;
  host_stream(host_stream&&) = default;
  host_stream& operator=(const host_stream&) = delete;
  host_stream& operator=(host_stream&&) = default;
  ~host_stream() = default;

  std::vector<double> storage;
  view<double, 3> at;
};

template <class Body>
void for_each_row(const view<const double, 3>& shape, const Body& body) {
  parallel_for(shape.extent(0) * shape.extent(1),
               [&](index_t row) { body(row / shape.extent(1), row % shape.extent(1)); });
}

inline host_stream short_conv(const view<const double, 3>& x, const hyena_short_filter& filter, hyena_form form) {
  const bool filtered = filter.weight.present();
  const index_t taps = filtered ? filter.weight.extent(1) : 1;
  const index_t left = form == hyena_form::causal ? taps - 1 : taps / 2;
  host_stream y(x);
  for_each_row(x, [&](index_t sample, index_t channel) {
    const index_t group = channel * filter.weight.extent(0) / x.extent(1);
    const std::vector<double> weight = values_or(filtered ? filter.weight.select(0, group) : any_view<1>(), taps, 1);
    const double bias = filter.bias.present() ? filter.bias.load<double>(group) : 0;
    for (index_t t = 0; t < x.extent(2); ++t) {
      double sum = bias;
      for (index_t k = std::max<index_t>(0, left - t); k < taps && t + k - left < x.extent(2); ++k) {
        sum += weight[static_cast<std::size_t>(k)] * x(sample, channel, t + k - left);
      }
      y.at(sample, channel, t) = sum;
    }
  });
  return y;
}

inline std::vector<double> apply(const dense_layer& layer, const std::vector<double>& x) {
  std::vector<double> y(static_cast<std::size_t>(layer.outputs()));
  layer.apply(x.data(), y.data());
  return y;
}

inline void generate(const hyena_silu_filter& network, index_t max_length, const view<double, 2>& taps) {
  const dense_layer hidden(network.hidden);
  const dense_layer output(network.output);
  parallel_for(taps.extent(1), [&](index_t t) {
    std::vector<double> x =
        detail::apply(hidden, {t == 0 ? 0 : static_cast<double>(t) / static_cast<double>(max_length - 1)});
    for (double& each : x) each = activate(activation_kind::silu, each);
    x = detail::apply(output, x);
    for (index_t group = 0; group < taps.extent(0); ++group) taps(group, t) = x[static_cast<std::size_t>(group)];
  });
}

inline void generate(const hyena_sine_filter& network, const view<double, 2>& taps) {
  const std::vector<dense_layer> layers(network.layers.begin(), network.layers.end());
  parallel_for(taps.extent(1), [&](index_t t) {
    std::vector<double> x = values_or(network.features.select(0, t), network.features.extent(1), 0);
    for (const dense_layer& layer : layers) {
      x = detail::apply(layer, x);
      if (&layer == &layers.back()) break;
      for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::sin(network.frequency.load<double>(i) * x[i]);
    }
    for (index_t group = 0; group < taps.extent(0); ++group) {
      const double window = std::exp(-network.times.load<double>(t) * std::abs(network.decay.load<double>(group)));
      taps(group, t) = x[static_cast<std::size_t>(group)] * (window + network.shift.value_or(0));
    }
  });
}

/// Replaces `x` by its long convolution with taps.
inline status long_conv(host_stream& x, const hyena_filter& filter, index_t max_length) {
  fft_conv_weights weights{{}, filter.skip};
  std::vector<double> generated;
  if (const auto* given = std::get_if<any_view<2>>(&filter.taps)) {
    weights.filter = *given;
  } else {
    const index_t groups = detail::hyena::filter_size_of(filter, max_length).groups;
    const index_t count = (std::min)(x.at.extent(2), max_length);
    generated.resize(static_cast<std::size_t>(groups * count));
    const view<double, 2> taps(generated.data(), groups, count);
    if (const auto* silu = std::get_if<hyena_silu_filter>(&filter.taps)) generate(*silu, max_length, taps);
    if (const auto* sine = std::get_if<hyena_sine_filter>(&filter.taps)) generate(*sine, taps);
    weights.filter = taps;
  }
  fft_conv_options options;
  options.max_length = x.at.extent(2);
  options.channels = x.at.extent(1);
  host_stream y(x.at);
  fft_conv_args<double> args;
  args.u = x.at;
  args.y = y.at;
  TILEWELD_TRY(reference::fft_conv(weights, options, args));
  x = std::move(y);
  return {};
}

/// Takes each filter's input through a call, and keeps its part of the state. Filters have `sizes::filter_at`'s
/// numbers.
class hyena_history {
 public:
  hyena_history(const detail::hyena::sizes& size, const hyena_mixer_args<double>& args) : size_(size), args_(args) {}

  index_t length_of(index_t sample) const {
    return args_.lengths.present() ? std::clamp<index_t>(args_.lengths(sample), 0, steps()) : steps();
  }

  /// The past, if there is one, and then x.
  host_stream joined(index_t filter, const view<const double, 3>& x) const {
    const index_t count = size_.filter_at(filter).state_size();
    const index_t past = args_.initial_state.present() ? count : 0;
    host_stream all(x.extent(0), x.extent(1), past + steps());
    for_each_row(x, [&](index_t sample, index_t channel) {
      const view<double, 1> row = all.at.select(0, sample).select(0, channel);
      for (index_t age = 0; age < past; ++age) row(past - 1 - age) = before(filter, sample, channel, age);
      for (index_t t = 0; t < length_of(sample); ++t) row(past + t) = x(sample, channel, t);
      for (index_t age = 0, t = past + length_of(sample) - 1; age < count; ++age, --t)
        keep(filter, sample, channel, age, t < 0 ? 0 : row(t));
    });
    return all;
  }

  /// The call's own steps of such a stream.
  view<double, 3> latest(const host_stream& all) const { return all.at.slice(2, all.at.extent(2) - steps(), steps()); }

  /// In place, step by step.
  void scan(index_t filter, const hyena_modal_filter& modal, const any_view<1>& skip, const view<double, 3>& x) const {
    for_each_row(x, [&](index_t sample, index_t channel) {
      const index_t group = channel * modal.residues.extent(0) / x.extent(1);
      const view<double, 1> row = x.select(0, sample).select(0, channel);
      const std::vector<double> w = values_or(row, length_of(sample), 0);
      for (index_t t = 0; t < length_of(sample); ++t) row(t) *= skip.present() ? skip.load<double>(channel) : 0;
      for (index_t mode = 0; mode < modal.residues.extent(1); ++mode) {
        const double pole_less_one = std::expm1(modal.log_poles.load<double>(group, mode));
        const auto residue = modal.residues.load<double>(group, mode);
        double state = args_.initial_state.present() ? before(filter, sample, channel, mode) : 0;
        for (index_t t = 0; t < length_of(sample); ++t) {
          state += pole_less_one * state + w.data()[t];
          row(t) += residue * state;
        }
        keep(filter, sample, channel, mode, state);
      }
    });
  }

 private:
  index_t steps() const { return args_.value.extent(2); }

  double before(index_t filter, index_t sample, index_t channel, index_t entry) const {
    return args_.initial_state(sample, channel, size_.state_before(filter) + entry);
  }

  void keep(index_t filter, index_t sample, index_t channel, index_t entry, double value) const {
    if (args_.final_state.present()) args_.final_state(sample, channel, size_.state_before(filter) + entry) = value;
  }

  const detail::hyena::sizes& size_;
  const hyena_mixer_args<double>& args_;
};

inline status mix(const hyena_mixer_weights& weights, const detail::hyena::sizes& size,
                  const hyena_mixer_args<double>& args) {
  const hyena_history history(size, args);
  host_stream value = short_conv(history.joined(0, args.value).at, weights.value_filter, size.form);
  const auto gate_by = [&](std::size_t gate) {
    const host_stream factor = short_conv(history.joined(1 + static_cast<index_t>(gate), args.gates[gate]).at,
                                          weights.gate_filters[gate], size.form);
    const view<double, 3> to = history.latest(value);
    const view<double, 3> by = history.latest(factor);
    for_each_row(to, [&](index_t sample, index_t channel) {
      for (index_t t = 0; t < to.extent(2); ++t) to(sample, channel, t) *= by(sample, channel, t);
    });
  };
  std::size_t gates_left = args.gates.size();
  index_t number = size.streams();
  for (const hyena_filter& filter : weights.long_filters) {
    if (size.form == hyena_form::causal) gate_by(--gates_left);
    if (const auto* modal = std::get_if<hyena_modal_filter>(&filter.taps)) {
      history.scan(number++, *modal, filter.skip, history.latest(value));
      continue;
    }
    value = history.joined(number++, history.latest(value));
    if (args.y.size() > 0) TILEWELD_TRY(long_conv(value, filter, size.max_length));
  }
  while (gates_left > 0) gate_by(--gates_left);
  const view<double, 3> result = history.latest(value);
  for_each_row(args.y, [&](index_t sample, index_t channel) {
    for (index_t t = 0; t < args.y.extent(2); ++t)
      args.y(sample, channel, t) = t < history.length_of(sample) ? result(sample, channel, t) : 0;
  });
  return {};
}

/// Applies a layer to each token of [batch, length, features] tensors.
inline void project(const linear_weights& weights, const view<const double, 3>& x, const view<double, 3>& y) {
  constexpr index_t run = 64;  // tokens; a thread then has whole cache lines of a channel to itself
  const dense_layer layer(weights);
  const index_t runs = ceil_div(x.extent(1), run);
  parallel_for(x.extent(0) * runs, [&](index_t i) {
    const index_t sample = i / runs;
    for (index_t t = i % runs * run; t < (std::min)(x.extent(1), (i % runs + 1) * run); ++t) {
      const std::vector<double> token =
          detail::apply(layer, values_or(x.select(0, sample).select(0, t), layer.inputs(), 0));
      for (index_t j = 0; j < layer.outputs(); ++j) y(sample, t, j) = token[static_cast<std::size_t>(j)];
    }
  });
}

}  // namespace detail

inline status hyena_mixer(const hyena_mixer_weights& weights, const hyena_mixer_options& options,
                          const hyena_mixer_args<double>& args) {
  const auto problem = detail::checked_problem<detail::hyena::mixer::problem>(weights, options, args);
  TILEWELD_TRY(problem);
  return problem->is_empty(args) ? status() : detail::mix(weights, *problem, args);
}

inline status hyena(const hyena_weights& weights, const hyena_options& options, const hyena_args<double>& args) {
  const auto problem = detail::checked_problem<detail::hyena::problem>(weights, options, args);
  TILEWELD_TRY(problem);
  const detail::hyena::sizes& size = *problem;
  if (problem->is_empty(args)) return {};
  const detail::host_stream streams(args.x.extent(0), size.streams() * size.channels, args.x.extent(1));
  const detail::host_stream mixed(args.x.extent(0), size.channels, args.x.extent(1));
  detail::project(weights.in_proj, args.x, streams.at.transposed());
  hyena_mixer_args<double> split{streams.at.chunk(1, size.value_stream(), size.streams()),
                                 {},
                                 mixed.at,
                                 args.initial_state,
                                 args.final_state,
                                 args.lengths};
  for (index_t gate = 0; gate < size.order(); ++gate) {
    split.gates.emplace_back(streams.at.chunk(1, size.gate_stream(gate), size.streams()));
  }
  TILEWELD_TRY(detail::mix(weights.mixer, size, split));
  detail::project(weights.out_proj, mixed.at.transposed(), args.y);
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
