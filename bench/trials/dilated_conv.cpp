// The trials of `dilated_conv`, the base form; of `splice_tower`, SpliceAI-10k's 16 residual units; and of `vocoder`,
// Piper's decoder. Optional sizes: channels_first=1; O, outputs other than C, with no residual; gelu_before=1 and
// gelu_after=1; stride, upsample and gate=1, with no residual; and accumulate=1, which runs the block as a stack that
// adds a third of it to its output.
#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "dilated_conv/model.hpp"
#include "dilated_conv/piper.hpp"
#include "trial.hpp"

namespace bench {
namespace {

using tw::index_t;

support::placement layout_of(const workload& row) {
  return row.size("channels_first", 0) != 0 ? support::placement{} : conv_test::channels_last();
}

template <class T>
trial block_trial(const workload& row) {
  struct state {
    support::device_pool gpu;
    tw::dilated_conv_weights weights;
    tw::dilated_conv_options options;
    tw::dilated_conv_args<T> args;
  };
  const index_t batch = row.size("B");
  const index_t channels = row.size("C");
  const index_t outputs = row.size("O", channels);
  const index_t length = row.size("L");
  const support::placement layout = layout_of(row);

  const auto own = std::make_shared<state>();
  own->weights = conv_test::random_weights<T>(own->gpu, outputs, channels, row.size("K"));
  own->options.dilation = row.size("dilation");
  if (row.size("gelu_before", 0) != 0) own->options.before = tw::activation_kind::gelu;
  if (row.size("gelu_after", 0) != 0) own->options.after = tw::activation_kind::gelu;
  own->options.stride = row.size("stride", 1);
  own->options.upsample = row.size("upsample", 1);
  own->options.gate = row.size("gate", 0) != 0;
  if (own->options.upsample > 1) own->weights.weight = own->weights.weight.transposed(0, 1);
  const bool is_plain = own->options.stride * own->options.upsample == 1 && !own->options.gate;
  const auto result_of = [options = own->options](index_t steps) {
    return tw::detail::ceil_div(steps * options.upsample, options.stride);
  };
  row.configure(own->options);
  own->args.x = own->gpu.template normal<T>({batch, channels, length}, 1, 0, layout);
  own->args.y =
      own->gpu.template poisoned<T>({batch, own->options.gate ? outputs / 2 : outputs, result_of(length)}, layout);
  if (is_plain && outputs == channels) own->args.residual = own->args.x;
  const auto conv =
      std::make_shared<tw::dilated_conv<T>>(example::unwrap(tw::dilated_conv<T>::create(own->weights, own->options)));

  // Windows from the first steps of the first sample to the last of the last; or the last sample's first steps.
  const auto error = [=] {
    constexpr index_t windows = 4;
    const index_t count = std::min<index_t>(length, 96);
    support::host_pool cpu;
    const tw::dilated_conv_weights weights = conv_test::on_host(cpu, own->weights);
    if (!is_plain) {
      const auto first = [&](const auto& tensor, index_t steps) {
        return cpu.copy(tensor.slice(0, batch - 1, 1).slice(2, 0, steps));
      };
      const auto want = first(own->args.y, result_of(count));
      example::check(
          tw::reference::dilated_conv(weights, own->options, {first(own->args.x, count), want, {}, {}, {}, {}}));
      return support::relative_error(first(own->args.y, result_of(count / 2)), want.slice(2, 0, result_of(count / 2)));
    }
    support::error_sum sum;
    for (index_t i = 0; i < windows; ++i) {
      conv_test::add_window_error(sum, weights, own->options, own->args, (batch - 1) * i / (windows - 1),
                                  (length - count) * i / (windows - 1), count);
    }
    return sum.relative();
  };
  const tw::device_span workspace = own->gpu.workspace(conv->workspace_bytes(own->args));
  if (row.size("accumulate", 0) == 0) {
    return {[=](cudaStream_t stream) { return conv->run(own->args, workspace, stream); }, error, workspace.bytes,
            conv->describe(own->args).kernel};
  }

  tw::dilated_conv_stage stage;
  static_cast<tw::dilated_conv_layer&>(stage) = own->options;
  stage.weights = own->weights;
  stage.residual = outputs == channels ? tw::dilated_conv_stage::stack_input : tw::dilated_conv_stage::none;
  stage.output = 0;
  stage.output_scale = 1.0 / 3;
  stage.accumulate = true;
  tw::dilated_conv_stack_options options;
  row.configure(options);
  const auto stack =
      std::make_shared<tw::dilated_conv_stack<T>>(example::unwrap(tw::dilated_conv_stack<T>::create({stage}, options)));
  tw::dilated_conv_stack_args<T> args;
  args.x = own->args.x;
  args.outputs = {own->args.y};
  const auto run = [own, stack, args, workspace](cudaStream_t stream) { return stack->run(args, workspace, stream); };
  // Three calls on zeros add up to the block.
  const auto summed_error = [=] {
    example::check(cudaMemset(own->args.y.data(), 0, static_cast<std::size_t>(own->args.y.size()) * sizeof(T)));
    for (int i = 0; i < 3; ++i) example::check(run(nullptr));
    return error();
  };
  return {run, summed_error, workspace.bytes, stack->describe(args).kernel};
}

template <class T>
std::vector<tw::dilated_conv_stage> tower_stages(support::device_pool& gpu, index_t channels) {
  constexpr std::pair<index_t, index_t> taps_and_dilations[] = {{11, 1}, {11, 4}, {21, 10}, {41, 25}};
  constexpr int stages_in_a_group = 8;
  std::vector<tw::dilated_conv_stage> stages;
  for (const auto& [taps, dilation] : taps_and_dilations) {
    for (int i = 0; i < stages_in_a_group; ++i) {
      const auto index = static_cast<int>(stages.size());
      tw::dilated_conv_stage& stage = stages.emplace_back();
      stage.weights = conv_test::random_weights<T>(gpu, channels, channels, taps);
      stage.dilation = dilation;
      if (index % 2 == 1) stage.residual = index == 1 ? tw::dilated_conv_stage::stack_input : index - 2;
    }
  }
  stages.back().output = 0;
  return stages;
}

/// What the trial of a stack needs to know of it.
struct stack_shape {
  index_t inputs;
  index_t outputs;
  index_t upsample;
  index_t checked;  // steps of x
  index_t context;  // before those, on which they depend
};

template <class T, class Stages>
trial stack_trial(const workload& row, const stack_shape& shape, const Stages& draw_stages) {
  struct state {
    support::device_pool gpu;
    std::vector<tw::dilated_conv_stage> stages;
    tw::dilated_conv_stack_args<T> args;
  };
  const index_t batch = row.size("B");
  const index_t length = row.size("L");

  const auto own = std::make_shared<state>();
  own->stages = draw_stages(own->gpu);
  own->args.x = own->gpu.template normal<T>({batch, shape.inputs, length}, 1, 0, layout_of(row));
  own->args.outputs = {own->gpu.template poisoned<T>({batch, shape.outputs, length * shape.upsample}, layout_of(row))};
  tw::dilated_conv_stack_options options;
  row.configure(options);
  const auto stack = std::make_shared<tw::dilated_conv_stack<T>>(
      example::unwrap(tw::dilated_conv_stack<T>::create(own->stages, options)));
  const tw::device_span workspace = own->gpu.workspace(stack->workspace_bytes(own->args));

  // The last steps of the last sample.
  const auto error = [=] {
    const index_t count = std::min(length, shape.checked) * shape.upsample;
    const index_t read = std::min(length, shape.checked + shape.context);
    support::host_pool cpu;
    const auto last = [](const auto& tensor, index_t steps) {
      return tensor.slice(0, tensor.extent(0) - 1, 1).slice(2, tensor.extent(2) - steps, steps);
    };
    tw::dilated_conv_stack_args<double> host;
    host.x = cpu.copy(last(own->args.x, read));
    host.outputs = {cpu.poisoned({1, shape.outputs, read * shape.upsample})};
    example::check(tw::reference::dilated_conv_stack(conv_test::on_host(cpu, own->stages), options, host));
    return support::relative_error(cpu.copy(last(own->args.outputs[0], count)), last(host.outputs[0], count));
  };
  return {[=](cudaStream_t stream) { return stack->run(own->args, workspace, stream); }, error, workspace.bytes,
          stack->describe(own->args).kernel};
}

/// The weights are small enough that the last tanh is not saturated.
template <class T>
std::vector<tw::dilated_conv_stage> vocoder_stages(support::device_pool& gpu) {
  return example::piper_decoder([&](const example::piper_layer& layer) {
    const index_t fan_in = layer.shape[0] * layer.shape[1] * layer.shape[2] / layer.outputs;
    tw::dilated_conv_weights weights;
    weights.weight = gpu.normal<T>(layer.shape, 1 / std::sqrt(static_cast<double>(fan_in)));
    weights.bias = gpu.normal<T>({layer.outputs}, 0.02);
    return weights;
  });
}

}  // namespace

trial make_dilated_conv(const workload& row) {
  return with_element_type(row, [&](auto element) { return block_trial<decltype(element)>(row); });
}

trial make_splice_tower(const workload& row) {
  const index_t channels = row.size("C");
  return with_element_type(row, [&](auto element) {
    using T = decltype(element);
    return stack_trial<T>(row, {channels, channels, 1, 600, 5000},
                          [&](auto& gpu) { return tower_stages<T>(gpu, channels); });
  });
}

trial make_vocoder(const workload& row) {
  return with_element_type(row, [&](auto element) {
    using T = decltype(element);
    return stack_trial<T>(row, {example::piper_latent_channels, 1, example::piper_frame_samples, 8, 16},
                          vocoder_stages<T>);
  });
}

}  // namespace bench
