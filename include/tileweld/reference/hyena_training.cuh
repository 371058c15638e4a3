// Hyena, its mixer and their gradients, in float64 on the host. A call makes both passes.
#pragma once

#include <tileweld/hyena/backward/problem.cuh>
#include <tileweld/reference/fft_conv_training.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// The mixer on one channel of one sample.
class taped_mixer {
 public:
  taped_mixer(tape& on, const tileweld::detail::hyena::sizes& size, const hyena_mixer_weights& weights,
              const hyena_mixer_gradients& gradients, bool accumulate)
      : on_(on), size_(size) {
    using tileweld::detail::training::entry_or_empty;
    for (std::size_t i = 0; i <= weights.gate_filters.size(); ++i) {
      const bool is_value = i == weights.gate_filters.size();
      const hyena_short_filter& given = is_value ? weights.value_filter : weights.gate_filters[i];
      const linear_gradients wanted = is_value ? gradients.value_filter : entry_or_empty(gradients.gate_filters, i);
      short_.push_back(on.input({given.weight, given.bias}, wanted, accumulate));
    }
    for (std::size_t i = 0; i < weights.long_filters.size(); ++i) {
      const hyena_filter& given = weights.long_filters[i];
      const hyena_filter_gradients wanted = entry_or_empty(gradients.long_filters, i);
      long_.emplace_back(on, fft_conv_weights{std::get<any_view<2>>(given.taps), given.skip},
                         fft_conv_gradients{wanted.taps, wanted.skip}, accumulate, size.channels, 0);
    }
  }

  /// `streams` are the gates, and then the value.
  variable operator()(index_t channel, const std::vector<variable>& streams) const {
    std::size_t left = streams.size() - 1;
    variable value = filtered(left, channel, streams[left]);
    const auto gate = [&] {
      --left;
      value = on_.multiply(value, filtered(left, channel, streams[left]));
    };
    for (const long_filters& convolve : long_) {
      if (size_.form == hyena_form::causal) gate();
      value = convolve(channel, value);
    }
    while (left > 0) gate();
    return value;
  }

 private:
  variable filtered(std::size_t stream, index_t channel, variable x) const {
    const tileweld::detail::hyena::filter_size& size =
        stream == size_.gate_filters.size() ? size_.value_filter : size_.gate_filters[stream];
    if (size.taps == 0) return x;
    const index_t group = channel * size.groups / size_.channels;
    const variable taps =
        on_.gather({short_[stream].weight}, size.taps, [&](index_t k) { return (group + 1) * size.taps - 1 - k; });
    const variable bias =
        on_.gather({short_[stream].bias}, static_cast<index_t>(x->values.size()), [&](index_t) { return group; });
    return on_.add(on_.convolve(x, taps, size.taps - 1 - size_.left_taps(size.taps)), bias);
  }

  tape& on_;
  const tileweld::detail::hyena::sizes& size_;
  std::vector<tape::layer> short_;
  std::vector<long_filters> long_;
};

}  // namespace detail

inline status hyena_mixer_training(const hyena_mixer_weights& weights, const hyena_mixer_options& options,
                                   const hyena_mixer_backward_args<double>& back) {
  using detail::line_of;
  const auto problem = detail::checked_step<detail::hyena::backward::mixer_problem>(weights, options, back);
  TILEWELD_TRY(problem);
  const hyena_mixer_args<double>& args = back.forward;
  detail::tape on;
  const detail::taped_mixer mix(on, *problem, weights, back.d_weights, back.accumulate);
  for (index_t sample = 0; args.y.size() > 0 && sample < args.y.extent(0); ++sample) {
    for (index_t channel = 0; channel < problem->channels; ++channel) {
      std::vector<detail::variable> streams;
      const auto read = [&](const view<const double, 3>& stream, const view<double, 3>& gradient) {
        streams.push_back(
            on.input<const double, 1>(line_of(stream, sample, channel), line_of(gradient, sample, channel)));
      };
      for (std::size_t i = 0; i < args.gates.size(); ++i)
        read(args.gates[i], detail::training::entry_or_empty(back.d_gates, i));
      read(args.value, back.d_value);
      on.output(mix(channel, streams), line_of(args.y, sample, channel), line_of(back.d_y, sample, channel));
    }
  }
  on.finish();
  return {};
}

inline status hyena_training(const hyena_weights& weights, const hyena_options& options,
                             const hyena_backward_args<double>& back) {
  using detail::line_of;
  const auto problem = detail::checked_step<detail::hyena::backward::problem>(weights, options, back);
  TILEWELD_TRY(problem);
  const hyena_args<double>& args = back.forward;
  const index_t length = args.x.extent(1);
  detail::tape on;
  const detail::tape::layer in_proj = on.input(weights.in_proj, back.d_weights.in_proj, back.accumulate);
  const detail::tape::layer out_proj = on.input(weights.out_proj, back.d_weights.out_proj, back.accumulate);
  const detail::taped_mixer mix(on, *problem, weights.mixer, back.d_weights.mixer, back.accumulate);
  for (index_t sample = 0; length > 0 && sample < args.x.extent(0); ++sample) {
    std::vector<detail::variable> tokens;
    std::vector<detail::variable> mixed;
    tokens.reserve(static_cast<std::size_t>(length));
    for (index_t t = 0; t < length; ++t)
      tokens.push_back(
          on.apply(in_proj, on.input<const double, 1>(line_of(args.x, sample, t), line_of(back.d_x, sample, t))));
    for (index_t channel = 0; channel < problem->channels; ++channel) {
      std::vector<detail::variable> streams;
      for (index_t i = 0; i < problem->streams(); ++i) {
        const index_t place = i == problem->order() ? problem->value_stream() : problem->gate_stream(i);
        streams.push_back(on.gather(tokens, length, [&](index_t) { return place * problem->channels + channel; }));
      }
      mixed.push_back(mix(channel, streams));
    }
    for (index_t t = 0; t < length; ++t) {
      on.output(on.apply(out_proj, on.gather(mixed, problem->channels, [&](index_t) { return t; })),
                line_of(args.y, sample, t), line_of(back.d_y, sample, t));
    }
  }
  on.finish();
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
