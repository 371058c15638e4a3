// The members of dilated_conv_stack: one launch for each stage, each starting while the last one ends.
#pragma once

#include <tileweld/dilated_conv.cuh>
#include <tileweld/dilated_conv/engine.cuh>
#include <tileweld/dilated_conv/wiring.cuh>

TILEWELD_BEGIN_NAMESPACE

template <class T, class Tiles>
struct dilated_conv_stack<T, Tiles>::state : detail::conv::engine<T, Tiles> {
  struct workspace_parts {
    std::vector<T*> slots;
    void* statistics;
    std::size_t bytes;
  };

  struct planned_stage {
    detail::conv::layer_call<T> call;
    detail::conv::plan chosen;
  };

  workspace_parts carve(void* base, const view<const T, 3>& x) const {
    std::vector<index_t> sizes(static_cast<std::size_t>(wired.slots));
    std::size_t for_statistics = 0;
    for (int index = 0; index < wired.count(); ++index) {
      const detail::conv::wired_stage& stage = wired[index];
      for_statistics = detail::greatest(for_statistics, this->statistics_bytes(index));
      if (stage.slot == detail::conv::none) continue;
      index_t& size = sizes[static_cast<std::size_t>(stage.slot)];
      size = detail::greatest(size, x.extent(0) * (x.extent(2) + stage.growth) * stage.shape.outputs);
    }
    detail::arena memory(base);
    workspace_parts parts{};
    for (const index_t size : sizes) parts.slots.push_back(memory.take<T>(size));
    parts.statistics = memory.take<char>(static_cast<index_t>(for_statistics));
    parts.bytes = memory.bytes();
    return parts;
  }

  /// Plans every stage before any is launched, so that a failure writes nothing.
  result<std::vector<planned_stage>> plan_all(const dilated_conv_stack_args<T>& args,
                                              const workspace_parts& parts) const {
    const auto kept = [&](int index) {
      const detail::conv::wired_stage& stage = wired[index];
      return view(parts.slots[static_cast<std::size_t>(stage.slot)], args.x.extent(0), args.x.extent(2) + stage.growth,
                  stage.shape.outputs)
          .transposed();
    };
    const auto source = [&](int index) -> view<const T, 3> {
      if (index == detail::conv::none) return {};
      return index == detail::conv::stack_input ? args.x : view<const T, 3>(kept(index));
    };

    std::vector<planned_stage> planned;
    for (int index = 0; index < wired.count(); ++index) {
      const detail::conv::wired_stage& stage = wired[index];
      detail::conv::layer_call<T> call =
          this->layer(index).call_on(source(stage.input), args.lengths, static_cast<int>(wired.growth(stage.input)));
      call.steps[0].addend = detail::conv::cropped(source(stage.residual), call.output_length);
      if (stage.slot != detail::conv::none) call.steps[0].to = kept(index);
      if (stage.given.output != detail::conv::none) {
        if (stage.slot != detail::conv::none || stage.given.accumulate || stage.given.output_scale != 1)
          call.step_count = 2;
        detail::conv::output_step<T>& step = call.steps[call.step_count - 1];
        step.to = args.outputs[static_cast<std::size_t>(stage.given.output)];
        step.scale = static_cast<detail::sum_t<T>>(stage.given.output_scale);
        if (stage.given.accumulate) step.addend = step.to;
      }
      const result<detail::conv::plan> chosen = this->plan_for(call);
      TILEWELD_TRY(chosen);
      planned.push_back({call, *chosen});
    }
    return planned;
  }

  status pack_all(const std::vector<dilated_conv_stage>& stages, cudaStream_t stream) const {
    int index = 0;
    for (const dilated_conv_stage& stage : stages) TILEWELD_TRY(this->pack(index++, stage.weights, stream));
    return {};
  }

  detail::conv::wiring wired;
};

template <class T, class Tiles>
dilated_conv_stack<T, Tiles>::dilated_conv_stack(std::unique_ptr<state> made) : state_(std::move(made)) {}

template <class T, class Tiles>
dilated_conv_stack<T, Tiles>::dilated_conv_stack(dilated_conv_stack&& other) noexcept = default;

template <class T, class Tiles>
dilated_conv_stack<T, Tiles>& dilated_conv_stack<T, Tiles>::operator=(dilated_conv_stack&& other) noexcept = default;

template <class T, class Tiles>
dilated_conv_stack<T, Tiles>::~dilated_conv_stack() = default;

template <class T, class Tiles>
result<dilated_conv_stack<T, Tiles>> dilated_conv_stack<T, Tiles>::create(const std::vector<dilated_conv_stage>& stages,
                                                                          const dilated_conv_stack_options& options,
                                                                          cudaStream_t stream) {
  detail::checker check;
  result<detail::conv::wiring> wired = detail::conv::wire(check, stages);
  TILEWELD_TRY(wired);
  const result<detail::device_facts> device = detail::inspect_device<dilated_conv_stack>(options);
  TILEWELD_TRY(device);
  TILEWELD_TRY(check.verdict_on(*device));

  auto made = std::make_unique<state>();
  made->wired = *std::move(wired);
  std::vector<detail::conv::packed_layer<T>> layers;
  for (const detail::conv::wired_stage& stage : made->wired.stages) {
    const dilated_conv_layer& layer = stage.given;
    layers.push_back({layer, stage.shape, {}, {}});
  }
  TILEWELD_TRY(made->prepare(*device, options, std::move(layers), stream));
  TILEWELD_TRY(made->pack_all(stages, stream));
  return dilated_conv_stack(std::move(made));
}

template <class T, class Tiles>
status dilated_conv_stack<T, Tiles>::set_weights(const std::vector<dilated_conv_stage>& stages, cudaStream_t stream) {
  detail::checker check;
  TILEWELD_TRY(detail::conv::check_new_weights(check, state_->wired, stages));
  TILEWELD_TRY(check.verdict_on(state_->device()));
  return state_->pack_all(stages, stream);
}

template <class T, class Tiles>
std::size_t dilated_conv_stack<T, Tiles>::workspace_bytes(const dilated_conv_stack_args<T>& args) const {
  detail::checker check;
  return detail::conv::check_extents(check, state_->wired, args.x.extent(0), args.x.extent(2))
             ? state_->carve(nullptr, args.x).bytes
             : 0;
}

template <class T, class Tiles>
status dilated_conv_stack<T, Tiles>::run(const dilated_conv_stack_args<T>& args, device_span workspace,
                                         cudaStream_t stream) const {
  detail::checker check;
  TILEWELD_TRY(detail::conv::check_call(check, state_->wired, args));
  const typename state::workspace_parts parts = state_->carve(workspace.data, args.x);
  check.workspace(workspace, parts.bytes);
  TILEWELD_TRY(check.verdict_on(state_->device()));
  const auto planned = state_->plan_all(args, parts);
  TILEWELD_TRY(planned);

  detail::conv::launch_context context{stream, parts.statistics};
  int index = 0;
  for (const auto& [call, chosen] : *planned) {
    TILEWELD_TRY(state_->enqueue(index++, call, chosen, context));
    context.follows_own_launch = context.follows_own_launch || chosen.blocks > 0;
    // The next stage starts where this one ends, on what is still in L2.
    context.backwards = !context.backwards;
  }
  return {};
}

template <class T, class Tiles>
description dilated_conv_stack<T, Tiles>::describe(const dilated_conv_stack_args<T>& args) const {
  description about = state_->blank_description();
  detail::checker check;
  const status valid = detail::conv::check_call(check, state_->wired, args);
  // A plan depends on a workspace's alignment alone, and nothing reads this one.
  void* const aligned = reinterpret_cast<void*>(memory_alignment);  // NOLINT(performance-no-int-to-ptr)
  const auto planned = valid ? state_->plan_all(args, state_->carve(aligned, args.x)) : valid;
  if (planned) {
    for (const auto& stage : *planned) state::describe(about, stage.chosen);
  } else {
    about.note = planned.error().message();
  }
  return about;
}

TILEWELD_END_NAMESPACE
