// dilated_conv and dilated_conv_stack in float64, over host memory.
#pragma once

#include <tileweld/dilated_conv/stack/problem.cuh>
#include <tileweld/reference/common.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// A dense tensor, channels last, with a length for each sample. It is zero past that.
struct sequences {
  sequences(index_t batch, index_t channel_count, index_t step_count, std::vector<index_t> sample_lengths)
      : channels(channel_count),
        steps(step_count),
        lengths(std::move(sample_lengths)),
        values(static_cast<std::size_t>(batch * channels * steps)) {}

  index_t batch() const { return static_cast<index_t>(lengths.size()); }
  index_t length(index_t sample) const { return lengths[static_cast<std::size_t>(sample)]; }
  view<double, 3> all() { return view(values.data(), batch(), steps, channels).transposed(); }
  view<const double, 3> all() const { return view(values.data(), batch(), steps, channels).transposed(); }

  index_t channels;
  index_t steps;
  std::vector<index_t> lengths;
  std::vector<double> values;
};

/// The samples' lengths in a tensor, which `length_after` gives from those in x.
template <class Rule>
std::vector<index_t> sample_lengths(const view<const double, 3>& x, const view<const int, 1>& given,
                                    const Rule& length_after) {
  std::vector<index_t> lengths;
  lengths.reserve(static_cast<std::size_t>(x.extent(0)));
  for (index_t sample = 0; sample < x.extent(0); ++sample)
    lengths.push_back(length_after(given.present() ? std::clamp<index_t>(given(sample), 0, x.extent(2)) : x.extent(2)));
  return lengths;
}

template <class Body>
void for_each_element(const view<const double, 3>& tensor, const Body& body) {
  for (index_t sample = 0; sample < tensor.extent(0); ++sample) {
    for (index_t t = 0; t < tensor.extent(2); ++t) {
      for (index_t channel = 0; channel < tensor.extent(1); ++channel) body(sample, channel, t);
    }
  }
}

inline sequences gather(const view<const double, 3>& x, const view<const int, 1>& lengths) {
  sequences dense(x.extent(0), x.extent(1), x.extent(2),
                  sample_lengths(x, lengths, [](index_t length) { return length; }));
  const view<double, 3> to = dense.all();
  for_each_element(x, [&](index_t b, index_t c, index_t t) { to(b, c, t) = t < dense.length(b) ? x(b, c, t) : 0; });
  return dense;
}

struct batch_norm {
  batch_norm(const batch_norm_weights& given, index_t channels, double given_epsilon)
      : weight(values_or(given.weight, channels, 1)),
        bias(values_or(given.bias, channels, 0)),
        mean(values_or(given.mean, channels, 0)),
        variance(values_or(given.variance, channels, 1)),
        epsilon(given.variance.present() ? given_epsilon : 0) {}

  void measure(const sequences& x, double given_epsilon) {
    double count = 0;
    for (const index_t length : x.lengths) count += static_cast<double>(length);
    count = (std::max)(count, 1.0);
    epsilon = given_epsilon;
    variance.assign(variance.size(), 0);
    const view<const double, 3> all = x.all();
    // The second pass removes the first one's rounding, which shows where the mean dwarfs the spread.
    for (int pass = 0; pass < 2; ++pass) {
      std::vector<double> excess(mean.size());
      for_each_element(all, [&](index_t b, index_t c, index_t t) {
        const auto i = static_cast<std::size_t>(c);
        if (t < x.length(b)) excess[i] += all(b, c, t) - mean[i];
      });
      for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += excess[i] / count;
    }
    for_each_element(all, [&](index_t b, index_t c, index_t t) {
      const auto i = static_cast<std::size_t>(c);
      if (t < x.length(b)) variance[i] += (all(b, c, t) - mean[i]) * (all(b, c, t) - mean[i]) / count;
    });
  }

  double operator()(double x, index_t channel) const {
    const auto i = static_cast<std::size_t>(channel);
    return (x - mean[i]) / std::sqrt(variance[i] + epsilon) * weight[i] + bias[i];
  }

  std::vector<double> weight;
  std::vector<double> bias;
  std::vector<double> mean;
  std::vector<double> variance;
  double epsilon;
};

/// One block into y, whose lengths are set. Returns the norm that the input went through.
inline batch_norm convolve(const dilated_conv_weights& weights, const dilated_conv_layer& layer,
                           const tileweld::detail::dilated_conv::layer_shape& shape, sequences x,
                           const view<const double, 3>& whole_residual, const any_view<2>& sample_bias, sequences& y) {
  batch_norm norm(weights.norm, shape.inputs, layer.epsilon);
  if (layer.batch_statistics) norm.measure(x, layer.epsilon);
  const view<double, 3> in = x.all();
  for_each_element(in, [&](index_t b, index_t c, index_t t) {
    if (t < x.length(b)) in(b, c, t) = activate(layer.before, norm(in(b, c, t), c));
  });

  sequences dense_weight(shape.outputs, shape.inputs, shape.taps,
                         std::vector<index_t>(static_cast<std::size_t>(shape.outputs), shape.taps));
  const view<double, 3> weight = dense_weight.all();
  const any_view<3> given = shape.is_transposed() ? weights.weight.transposed(0, 1) : weights.weight;
  for_each_element(weight, [&](index_t o, index_t c, index_t k) { weight(o, c, k) = given.load<double>(o, c, k); });
  const std::vector<double> bias = values_or(weights.bias, shape.outputs, 0);
  const batch_norm norm_after(weights.norm_after, shape.outputs, layer.epsilon);
  const view<const double, 3> residual = tileweld::detail::dilated_conv::cropped(whole_residual, y.steps);
  const view<double, 3> out = y.all();
  parallel_for(y.batch() * y.steps, [&](index_t position) {
    const index_t b = position / y.steps;
    const index_t t = position % y.steps;
    const auto convolved = [&](index_t o) {
      double sum = bias[static_cast<std::size_t>(o)];
      for (index_t k = 0; k < shape.taps; ++k) {
        const index_t at =
            shape.is_transposed() ? t + shape.left - k : t * shape.stride + k * shape.dilation - shape.left;
        if (at >= 0 && at % shape.upsample == 0 && at / shape.upsample < x.length(b))
          sum += dot(&weight(o, 0, k), &in(b, 0, at / shape.upsample), shape.inputs);
      }
      return norm_after(sum, o) + (sample_bias.present() ? sample_bias.load<double>(b, o) : 0);
    };
    for (index_t o = 0; t < y.length(b) && o < y.channels; ++o) {
      const double value = shape.is_gated ? std::tanh(convolved(o)) * sigmoid(convolved(y.channels + o))
                                          : activate(layer.after, convolved(o));
      out(b, o, t) = activate(layer.last, residual.present() ? value + residual(b, o, t) : value);
    }
  });
  return norm;
}

}  // namespace detail

inline status dilated_conv(const dilated_conv_weights& weights, const dilated_conv_options& options,
                           const dilated_conv_args<double>& args) {
  const auto problem = detail::checked_problem<detail::dilated_conv::problem>(weights, options, args);
  TILEWELD_TRY(problem);
  const detail::dilated_conv::layer_shape& shape = problem->shape;

  detail::sequences y(
      args.y.extent(0), shape.result_channels(), args.y.extent(2),
      detail::sample_lengths(args.x, args.lengths, [&](index_t length) { return shape.length_after(length); }));
  const detail::batch_norm norm = detail::convolve(weights, options, shape, detail::gather(args.x, args.lengths),
                                                   args.residual, args.sample_bias, y);
  const view<const double, 3> computed = y.all();
  detail::for_each_element(computed, [&](index_t b, index_t c, index_t t) { args.y(b, c, t) = computed(b, c, t); });
  for (index_t channel = 0; channel < shape.inputs; ++channel) {
    if (args.mean.present()) args.mean.store(norm.mean[static_cast<std::size_t>(channel)], channel);
    if (args.variance.present()) args.variance.store(norm.variance[static_cast<std::size_t>(channel)], channel);
  }
  return {};
}

inline status dilated_conv_stack(const std::vector<dilated_conv_stage>& stages,
                                 const dilated_conv_stack_options& options,
                                 const dilated_conv_stack_args<double>& args) {
  const auto wired = detail::checked_problem<detail::dilated_conv::stack::problem>(stages, options, args);
  TILEWELD_TRY(wired);

  const detail::sequences x = detail::gather(args.x, args.lengths);
  std::vector<detail::sequences> results;
  const auto source = [&](int index) -> const detail::sequences& {
    return index == dilated_conv_stage::stack_input ? x : results[static_cast<std::size_t>(index)];
  };
  for (const detail::dilated_conv::stack::wired_stage& stage : wired->stages) {
    const dilated_conv_stage& given = stage.given;
    const auto length_after = [&](index_t length) { return wired->length(static_cast<int>(results.size()), length); };
    detail::sequences y(x.batch(), stage.shape.result_channels(), length_after(x.steps),
                        detail::sample_lengths(args.x, args.lengths, length_after));
    constexpr int none = dilated_conv_stage::none;
    detail::convolve(
        given.weights, given, stage.shape, source(stage.input),
        stage.residual == none ? view<const double, 3>() : source(stage.residual).all(),
        given.sample_bias == none ? any_view<2>() : args.sample_biases[static_cast<std::size_t>(given.sample_bias)], y);
    for (std::size_t i = 0; i < y.values.size(); ++i)
      y.values[i] = given.scale * y.values[i] + (stage.addend == none ? 0 : source(stage.addend).values[i]);
    if (given.output != none) {
      const view<double, 3>& out = args.outputs[static_cast<std::size_t>(given.output)];
      const view<const double, 3> computed = y.all();
      detail::for_each_element(computed, [&](index_t b, index_t c, index_t t) {
        out(b, c, t) =
            given.output_scale * computed(b, c, t) + (given.accumulate && t < y.length(b) ? out(b, c, t) : 0);
      });
    }
    results.push_back(std::move(y));
  }
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
