// The trials of `dilated_conv`, the base form, and of `splice_tower`, SpliceAI-10k's 16 residual units.
// Optional sizes: channels_first=1; O, outputs other than C, with no residual; gelu_before=1 and gelu_after=1; and
// accumulate=1, which runs the block as a stack that adds a third of it to its output.
#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "dilated_conv/model.hpp"
#include "trial.hpp"

namespace bench {
namespace {

using tw::index_t;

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
  const support::placement layout =
      row.size("channels_first", 0) != 0 ? support::placement{} : conv_test::channels_last();

  const auto own = std::make_shared<state>();
  own->weights = conv_test::random_weights<T>(own->gpu, outputs, channels, row.size("K"));
  own->options.dilation = row.size("dilation");
  if (row.size("gelu_before", 0) != 0) own->options.before = tw::activation_kind::gelu;
  if (row.size("gelu_after", 0) != 0) own->options.after = tw::activation_kind::gelu;
  row.configure(own->options);
  own->args.x = own->gpu.template normal<T>({batch, channels, length}, 1, 0, layout);
  own->args.y = own->gpu.template poisoned<T>({batch, outputs, length}, layout);
  if (outputs == channels) own->args.residual = own->args.x;
  const auto conv =
      std::make_shared<tw::dilated_conv<T>>(example::unwrap(tw::dilated_conv<T>::create(own->weights, own->options)));

  // Windows from the first steps of the first sample to the last of the last.
  const auto error = [=] {
    constexpr index_t windows = 4;
    const index_t count = std::min<index_t>(length, 96);
    support::host_pool cpu;
    const tw::dilated_conv_weights weights = conv_test::on_host(cpu, own->weights);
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

template <class T>
trial tower_trial(const workload& row) {
  struct state {
    support::device_pool gpu;
    std::vector<tw::dilated_conv_stage> stages;
    tw::dilated_conv_stack_args<T> args;
  };
  const index_t batch = row.size("B");
  const index_t channels = row.size("C");
  const index_t length = row.size("L");

  const auto own = std::make_shared<state>();
  own->stages = tower_stages<T>(own->gpu, channels);
  own->args.x = own->gpu.template normal<T>({batch, channels, length}, 1, 0, conv_test::channels_last());
  own->args.outputs = {own->gpu.template poisoned<T>({batch, channels, length}, conv_test::channels_last())};
  tw::dilated_conv_stack_options options;
  row.configure(options);
  const auto stack = std::make_shared<tw::dilated_conv_stack<T>>(
      example::unwrap(tw::dilated_conv_stack<T>::create(own->stages, options)));
  const tw::device_span workspace = own->gpu.workspace(stack->workspace_bytes(own->args));

  // The last steps of the last sample, which depend on the 5000 before them.
  const auto error = [=] {
    constexpr index_t context = 5000;
    const index_t count = std::min<index_t>(length, 600);
    const index_t read = std::min(length, count + context);
    support::host_pool cpu;
    const auto last = [](const auto& tensor, index_t steps) {
      return tensor.slice(0, tensor.extent(0) - 1, 1).slice(2, tensor.extent(2) - steps, steps);
    };
    tw::dilated_conv_stack_args<double> host;
    host.x = cpu.copy(last(own->args.x, read));
    host.outputs = {cpu.poisoned({1, channels, read})};
    example::check(tw::reference::dilated_conv_stack(conv_test::on_host(cpu, own->stages), options, host));
    return support::relative_error(cpu.copy(last(own->args.outputs[0], count)), last(host.outputs[0], count));
  };
  return {[=](cudaStream_t stream) { return stack->run(own->args, workspace, stream); }, error, workspace.bytes,
          stack->describe(own->args).kernel};
}

}  // namespace

trial make_dilated_conv(const workload& row) {
  return with_element_type(row, [&](auto element) { return block_trial<decltype(element)>(row); });
}

trial make_splice_tower(const workload& row) {
  return with_element_type(row, [&](auto element) { return tower_trial<decltype(element)>(row); });
}

}  // namespace bench
