// The dilated convolution, the stack and their gradients, in float64 on the host. A call makes both passes.
#pragma once

#include <tileweld/dilated_conv/backward/problem.cuh>
#include <tileweld/reference/tape.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// The channels of each step of each sample, up to the sample's end.
using taped_steps = std::vector<std::vector<variable>>;

/// Of [batch, channels, length]: all its steps.
inline taped_steps read_steps(tape& on, const view<const double, 3>& tensor, const view<double, 3>& gradient,
                              bool adds) {
  taped_steps steps(static_cast<std::size_t>(tensor.extent(0)));
  for (index_t i = 0; i < tensor.extent(0) * tensor.extent(2); ++i) {
    const auto at = [&](const auto& all) {
      return line_of(all.transposed(), i / tensor.extent(2), i % tensor.extent(2));
    };
    steps[static_cast<std::size_t>(i / tensor.extent(2))].push_back(
        on.input<const double, 1>(at(tensor), at(gradient), adds));
  }
  return steps;
}

/// Each sample's length in a tensor that is `growth` longer than x.
inline std::size_t length_of(const view<const double, 3>& x, const view<const int, 1>& lengths, std::size_t sample,
                             index_t growth) {
  const index_t own = lengths.present() ? std::clamp<index_t>(lengths(sample), 0, x.extent(2)) : x.extent(2);
  return static_cast<std::size_t>(std::max<index_t>(own + growth, 0));
}

class taped_batch_norm {
 public:
  taped_batch_norm(tape& on, const batch_norm_weights& given, const norm_gradients& gradients, bool accumulate,
                   index_t channels, double epsilon)
      : on_(on),
        weight_(on.input(given.weight, gradients.weight, accumulate, channels, 1)),
        bias_(on.input(given.bias, gradients.bias, accumulate, channels)),
        mean_(on.input(given.mean, {}, false, channels)),
        scale_(on.inverse_root(on.input(given.variance, {}, false, channels, 1),
                               given.variance.present() ? epsilon : 0)) {}

  void measure(const taped_steps& x, double epsilon, const running_statistics& running, const any_mutable_view<1>& mean,
               const any_mutable_view<1>& variance) {
    double count = 0;
    for (const auto& sample : x) count += static_cast<double>(sample.size());
    const auto mean_of = [&](const auto& term) {
      variable sum = on_.constant(static_cast<index_t>(bias_->values.size()), 0);
      for (const auto& sample : x) {
        for (const variable step : sample) sum = on_.add(sum, term(step), 1 / count);
      }
      return sum;
    };
    mean_ = mean_of([](variable step) { return step; });
    const variable spread = mean_of([&](variable step) { return on_.multiply(centred(step), centred(step)); });
    scale_ = on_.inverse_root(spread, epsilon);
    tape::output(mean_, mean, any_view<1>());
    tape::output(spread, variance, any_view<1>());
    const auto move = [&](const any_mutable_view<1>& kept, variable target, double correction) {
      for (index_t i = 0; count > 0 && i < kept.size(); ++i) {
        kept.store(
            (1 - running.momentum) * kept.load<double>(i) + running.momentum * correction * target->values.data()[i],
            i);
      }
    };
    move(running.mean, mean_, 1);
    move(running.variance, spread, count / (std::max)(count - 1, 1.0));
  }

  variable operator()(variable x) const {
    return on_.add(on_.multiply(on_.multiply(centred(x), scale_), weight_), bias_);
  }

 private:
  variable centred(variable x) const { return on_.add(x, mean_, -1); }

  tape& on_;
  variable weight_;
  variable bias_;
  variable mean_;
  variable scale_;
};

/// One block's weights on a tape.
class taped_block {
 public:
  taped_block(tape& on, const tileweld::detail::dilated_conv::problem& sizes, const dilated_conv_weights& weights,
              const dilated_conv_gradients& wanted, bool accumulate)
      : norm(on, weights.norm, wanted.norm, accumulate, sizes.shape.inputs, sizes.layer.epsilon),
        on_(on),
        sizes_(sizes),
        norm_after_(on, weights.norm_after, wanted.norm_after, accumulate, sizes.shape.outputs, sizes.layer.epsilon),
        bias_(on.input(weights.bias, wanted.bias, accumulate, sizes.shape.outputs)) {
    for (int tap = 0; tap < sizes.shape.taps; ++tap)
      taps_.push_back(on.input(weights.weight.select(2, tap), wanted.weight.select(2, tap), accumulate));
  }

  /// One sample. The residual may be empty, and is read from step `crop` on.
  std::vector<variable> operator()(const std::vector<variable>& x, const std::vector<variable>& residual,
                                   std::size_t crop, std::size_t length) const {
    std::vector<variable> activated = x;
    for (variable& step : activated) step = on_.apply(sizes_.layer.before, norm(step));
    std::vector<variable> y;
    for (std::size_t t = 0; t < length; ++t) {
      variable sum = bias_;
      for (std::size_t tap = 0; tap < taps_.size(); ++tap) {
        const std::size_t from = t + tap * sizes_.shape.dilation - sizes_.shape.left;  // wraps before the start
        if (from < activated.size()) sum = on_.affine(taps_[tap], activated[from], sum);
      }
      sum = on_.apply(sizes_.layer.after, norm_after_(sum));
      y.push_back(on_.apply(sizes_.layer.last, t + crop < residual.size() ? on_.add(sum, residual[t + crop]) : sum));
    }
    return y;
  }

  taped_batch_norm norm;

 private:
  tape& on_;
  const tileweld::detail::dilated_conv::problem& sizes_;
  taped_batch_norm norm_after_;
  variable bias_;
  std::vector<variable> taps_;
};

/// One sample of an output, which is zero past the steps.
inline void write_steps(tape& on, const std::vector<variable>& steps, std::size_t sample, double scale, bool adds,
                        const view<double, 3>& y, const view<const double, 3>& d_y) {
  for (index_t t = 0; t < y.extent(2); ++t) {
    const auto at = [&](const auto& all) { return line_of(all.transposed(), static_cast<index_t>(sample), t); };
    const bool is_live = t < static_cast<index_t>(steps.size());
    const variable start = adds && is_live ? on.input(at(y)) : on.constant(y.extent(1), 0);
    tape::output(is_live ? on.add(start, steps.data()[t], scale) : start, at(y), at(d_y));
  }
}

}  // namespace detail

inline status dilated_conv_training(const dilated_conv_weights& weights, const dilated_conv_options& options,
                                    const dilated_conv_backward_args<double>& back) {
  const auto problem = detail::checked_step<detail::dilated_conv::backward::problem>(weights, options, back);
  TILEWELD_TRY(problem);
  const dilated_conv_training_args<double>& args = back.forward;
  detail::tape on;
  detail::taped_block block(on, *problem, weights, back.d_weights, back.accumulate);
  // Gradients are written in the opposite order.
  detail::taped_steps x = detail::read_steps(on, args.x, back.d_x, back.d_x.data() == back.d_residual.data());
  detail::taped_steps residual = detail::read_steps(on, args.residual, back.d_residual, false);
  residual.resize(x.size());
  for (std::size_t sample = 0; sample < x.size(); ++sample)
    x[sample].resize(detail::length_of(args.x, args.lengths, sample, 0));
  if (options.batch_statistics) block.norm.measure(x, options.epsilon, args.running, args.mean, args.variance);
  const auto crop = static_cast<std::size_t>(std::max<index_t>(args.residual.extent(2) - args.y.extent(2), 0) / 2);
  for (std::size_t sample = 0; sample < x.size(); ++sample) {
    const std::size_t length = detail::length_of(args.x, args.lengths, sample, problem->shape.growth());
    detail::write_steps(on, block(x[sample], residual[sample], crop, length), sample, 1, false, args.y, back.d_y);
  }
  on.finish();
  return {};
}

inline status dilated_conv_stack_training(const std::vector<dilated_conv_stage>& stages,
                                          const dilated_conv_stack_options& options,
                                          const dilated_conv_stack_backward_args<double>& back) {
  using detail::training::entry_or_empty;
  const auto wired = detail::checked_step<detail::dilated_conv::backward::stack_problem>(stages, options, back);
  TILEWELD_TRY(wired);
  const dilated_conv_stack_training_args<double>& args = back.forward;
  detail::tape on;
  detail::taped_steps x = detail::read_steps(on, args.x, back.d_x, false);
  for (std::size_t sample = 0; sample < x.size(); ++sample)
    x[sample].resize(detail::length_of(args.x, args.lengths, sample, 0));
  const detail::taped_steps none(x.size());
  std::vector<detail::taped_steps> results;
  const auto source = [&](int index) -> const detail::taped_steps& {
    return index >= 0 ? results[static_cast<std::size_t>(index)] : index == dilated_conv_stage::none ? none : x;
  };
  for (const detail::dilated_conv::stack::wired_stage& stage : wired->stages) {
    const std::size_t index = results.size();
    detail::taped_block block(on, stage, stages[index].weights, entry_or_empty(back.d_weights, index), back.accumulate);
    if (stage.layer.batch_statistics)
      block.norm.measure(source(stage.input), stage.layer.epsilon, entry_or_empty(args.running, index), {}, {});
    const index_t crop =
        stage.residual == dilated_conv_stage::none ? 0 : (wired->growth(stage.residual) - stage.growth) / 2;
    detail::taped_steps y;
    for (std::size_t sample = 0; sample < x.size(); ++sample) {
      y.push_back(block(source(stage.input)[sample], source(stage.residual)[sample], static_cast<std::size_t>(crop),
                        detail::length_of(args.x, args.lengths, sample, stage.growth)));
      if (stage.given.output == dilated_conv_stage::none) continue;
      const auto output = static_cast<std::size_t>(stage.given.output);
      detail::write_steps(on, y.back(), sample, stage.given.output_scale, stage.given.accumulate, args.outputs[output],
                          back.d_outputs[output]);
    }
    results.push_back(std::move(y));
  }
  on.finish();
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
