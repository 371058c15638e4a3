#include "plain.hpp"

#include <cfloat>
#include <limits>

namespace hyena_test {
namespace {

constexpr index_t most_conv1d_taps = 128;

struct format {
  int bits;
  int least_exponent;
  double largest;
};

constexpr format float32{FLT_MANT_DIG, FLT_MIN_EXP - 1, FLT_MAX};
constexpr format tf32{11, FLT_MIN_EXP - 1, FLT_MAX};

format format_of(tw::element_type type) {
  if (type == tw::element_type::float16) return {11, -14, 65504};
  return type == tw::element_type::bfloat16 ? format{8, FLT_MIN_EXP - 1, FLT_MAX} : float32;
}

noisy rounded(noisy x, const format& to) {
  constexpr double deviations = 8;
  if (!(std::abs(x.value) + deviations * std::sqrt(x.variance) < to.largest)) {
    return {x.value, std::numeric_limits<double>::infinity()};
  }
  if (x.value == 0) return x;
  const double step = std::ldexp(2, std::max(std::ilogb(x.value), to.least_exponent) - to.bits);
  return {x.value, x.variance + std::min(step * step / 12, x.value * x.value)};
}

noisy operator*(noisy a, noisy b) {
  return {a.value * b.value, a.variance * (b.value * b.value + b.variance) + b.variance * a.value * a.value};
}

noisy operator+(noisy a, noisy b) { return {a.value + b.value, a.variance + b.variance}; }

noisy_row row_of(const tw::any_view<1>& exact) {
  noisy_row row;
  for (index_t t = 0; t < exact.size(); ++t) row.push_back({exact.load<double>(t)});
  return row;
}

/// The row of a grouped filter that serves a channel.
noisy_row taps_of(const tw::any_view<2>& filter, index_t channel, index_t channels) {
  return row_of(filter.select(0, channel * filter.extent(0) / channels));
}

double squared_norm(const noisy_row& row) {
  double total = 0;
  for (const noisy& each : row) total += each.value * each.value + each.variance;
  return total;
}

void store(const noisy_row& row, const tw::view<double, 1>& want, const tw::view<double, 1>& plain) {
  for (index_t t = 0; t < want.size(); ++t) {
    want(t) = row[t].value;
    plain(t) = row[t].value + std::sqrt(row[t].variance);
  }
}

}  // namespace

std::vector<noisy_row> plain_hyena::project(const tw::linear_weights& weights,
                                            const std::vector<noisy_row>& inputs) const {
  const bool reduces = type_ == tw::element_type::float32 && options_.precision != tw::precision::fp32;
  const auto operand = [&](noisy x) { return reduces ? rounded(x, tf32) : x; };
  std::vector<noisy_row> outputs;
  for (index_t output = 0; output < weights.weight.extent(0); ++output) {
    const noisy_row row = row_of(weights.weight.select(0, output));
    const noisy bias{weights.bias.present() ? weights.bias.load<double>(output) : 0};
    noisy_row& sums = outputs.emplace_back(inputs.front().size());
    for (std::size_t t = 0; t < sums.size(); ++t) {
      for (std::size_t i = 0; i < row.size(); ++i)
        sums[t] = rounded(sums[t] + operand(row[i]) * operand(inputs[i][t]), float32);
      sums[t] = rounded(sums[t] + bias, format_of(type_));
    }
  }
  return outputs;
}

noisy_row plain_hyena::filter(const noisy_row& x, const tw::hyena_short_filter& weights, index_t channel) const {
  if (!weights.weight.present()) return x;
  const noisy_row taps = taps_of(weights.weight, channel, channels_);
  const noisy bias = weights.bias.present() ? taps_of(weights.bias.broadcast(1), channel, channels_).front() : noisy{};
  const std::size_t left = options_.form == tw::hyena_form::causal ? taps.size() - 1 : taps.size() / 2;
  noisy_row y(x.size());
  for (std::size_t t = 0; t < x.size(); ++t) {
    for (std::size_t k = 0; k < taps.size(); ++k) {
      if (t + k >= left && t + k - left < x.size()) y[t] = rounded(y[t] + taps[k] * x[t + k - left], float32);
    }
    y[t] = rounded(y[t] + bias, format_of(type_));
  }
  return y;
}

noisy_row plain_hyena::convolve(const noisy_row& x, const tw::hyena_filter& weights, index_t channel) const {
  noisy_row taps = taps_of(std::get<tw::any_view<2>>(weights.taps), channel, channels_);
  const bool is_direct = taps.size() <= most_conv1d_taps;
  if (is_direct && type_ != tw::element_type::float32) {  // conv1d takes its weights in its input's type
    for (noisy& tap : taps) tap = rounded(tap, format_of(type_));
  }
  noisy_row y(x.size() + taps.size());
  for (std::size_t t = 0; t < x.size(); ++t) {
    for (std::size_t k = 0; k < taps.size(); ++k) {
      y[t + k] = y[t + k] + taps[k] * x[t];
      if (is_direct) y[t + k] = rounded(y[t + k], float32);
    }
  }
  // A transform's error follows the norms of whole rows. That of an outlier gathers in a few stretches, any of them.
  constexpr double gathered_in = 32;
  const double transform_variance =
      FLT_EPSILON * FLT_EPSILON * (squared_norm(x) * squared_norm(taps) + squared_norm(y)) / gathered_in;
  const noisy skip{weights.skip.present() ? weights.skip.load<double>(channel) : 0};
  y.resize(x.size());
  for (std::size_t t = 0; t < x.size(); ++t) {
    if (!is_direct) y[t].variance += transform_variance;
    if (weights.skip.present()) y[t] = y[t] + skip * x[t];
    y[t] = rounded(y[t], format_of(type_));
  }
  return y;
}

noisy_row plain_hyena::mix(const tw::hyena_mixer_weights& weights, const std::vector<noisy_row>& streams,
                           index_t channel) const {
  noisy_row value = filter(streams.back(), weights.value_filter, channel);
  const auto gate_by = [&](std::size_t gate) {
    const noisy_row factor = filter(streams[gate], weights.gate_filters[gate], channel);
    for (std::size_t t = 0; t < value.size(); ++t) value[t] = rounded(value[t] * factor[t], format_of(type_));
  };
  std::size_t gates_left = weights.gate_filters.size();
  for (const tw::hyena_filter& long_filter : weights.long_filters) {
    if (options_.form == tw::hyena_form::causal) gate_by(--gates_left);
    value = convolve(value, long_filter, channel);
  }
  for (std::size_t gate = 0; gate < gates_left; ++gate) gate_by(gate);
  return value;
}

plain_result plain_hyena::layer(const tw::hyena_weights& weights, const tw::view<double, 3>& x) {
  const tw::detail::hyena::problem size = *tw::detail::hyena::problem::of(weights, options_);
  channels_ = size.channels;
  const index_t extents[] = {x.extent(0), x.extent(1), size.outputs};
  const plain_result result{cpu_.poisoned(extents), cpu_.poisoned(extents)};
  for (index_t sample = 0; sample < x.extent(0); ++sample) {
    std::vector<noisy_row> inputs(size.inputs);
    for (index_t i = 0; i < size.inputs; ++i) inputs[i] = row_of(x.select(0, sample).select(1, i));
    const std::vector<noisy_row> projected = project(weights.in_proj, inputs);
    std::vector<noisy_row> mixed;
    for (index_t channel = 0; channel < channels_; ++channel) {
      std::vector<noisy_row> streams(size.streams());
      for (index_t gate = 0; gate < size.order(); ++gate)
        streams[gate] = projected[size.gate_stream(gate) * channels_ + channel];
      streams.back() = projected[size.value_stream() * channels_ + channel];
      mixed.push_back(mix(weights.mixer, streams, channel));
    }
    const std::vector<noisy_row> outputs = project(weights.out_proj, mixed);
    for (index_t i = 0; i < size.outputs; ++i)
      store(outputs[i], result.want.select(0, sample).select(1, i), result.plain.select(0, sample).select(1, i));
  }
  return result;
}

plain_result plain_hyena::mixer(const tw::hyena_mixer_weights& weights, const tw::hyena_mixer_args<double>& args) {
  channels_ = args.value.extent(1);
  const index_t extents[] = {args.value.extent(0), channels_, args.value.extent(2)};
  const plain_result result{cpu_.poisoned(extents), cpu_.poisoned(extents)};
  for (index_t row = 0; row < extents[0] * channels_; ++row) {
    const auto own = [&](const auto& tensor) { return tensor.select(0, row / channels_).select(0, row % channels_); };
    std::vector<noisy_row> streams(args.gates.size() + 1);
    for (std::size_t gate = 0; gate < args.gates.size(); ++gate) streams[gate] = row_of(own(args.gates[gate]));
    streams.back() = row_of(own(args.value));
    store(mix(weights, streams, row % channels_), own(result.want), own(result.plain));
  }
  return result;
}

}  // namespace hyena_test
