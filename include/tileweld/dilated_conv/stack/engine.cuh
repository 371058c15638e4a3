// A stack: one launch for each stage, each starting while the last one ends.
#pragma once

#include <tileweld/dilated_conv/launchers/layers.cuh>
#include <tileweld/dilated_conv/stack/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

/// Sends a stage's result to its output too, if it has one.
template <class T>
void add_output(layer_call<T>& call, const wired_stage& stage, const std::vector<view<T, 3>>& outputs) {
  if (stage.given.output == none) return;
  if (stage.slot != none || stage.given.accumulate || stage.given.output_scale != 1) call.step_count = 2;
  output_step<T>& step = call.steps[call.step_count - 1];
  step.to = outputs[static_cast<std::size_t>(stage.given.output)];
  step.scale = static_cast<sum_t<T>>(stage.given.output_scale);
  if (stage.given.accumulate) step.addend = step.to;
}

/// The workspace holds the batch statistics' scratch, and then the slots.
template <class T, class Tiles>
class engine : public engine_base<problem> {
 public:
  using engine_base::engine_base;

  status load(const dilated_conv_stack_options& options, cudaStream_t /*stream*/) {
    TILEWELD_TRY(layers_.load(problem.stages, options.precision, device));
    for (int index = 0; index < problem.count(); ++index) {
      statistics_bytes_ = greatest(statistics_bytes_, layers_.statistics_bytes(index));
      most_growth_ = greatest(most_growth_, problem.growth(index));
    }
    return {};
  }

  void carve(arena& places) { layers_.carve(places); }

  status pack(const std::vector<dilated_conv_stage>& stages, cudaStream_t stream) {
    int index = 0;
    for (const dilated_conv_stage& stage : stages) TILEWELD_TRY(layers_.pack(index++, stage.weights, stream));
    return {};
  }

  result<std::size_t> workspace_bytes(const dilated_conv_stack_args<T>& args) const {
    return bytes_before(static_cast<int>(problem.slots.size()), args.x);
  }

  std::size_t optional_bytes(const dilated_conv_stack_args<T>& args) const {
    std::size_t most = 0;
    for (int index = 0; index < problem.count(); ++index)
      most = greatest(most, layers_.copy_bytes(call_on_input(index, args, memory.data())));
    return most;
  }

  status run(const dilated_conv_stack_args<T>& args, void* workspace, void* copy_room, cudaStream_t stream) const {
    // A stage has at most two tiles for each step. Where that may be too many, no stage starts until all have a plan.
    if (2 * args.x.extent(0) * (args.x.extent(2) + most_growth_) > max_tiles) {
      TILEWELD_TRY(for_each_launch(args, workspace, copy_room, [](auto&&...) { return status(); }));
    }
    launch_context context{stream, workspace};
    context.copy_room = copy_room;
    return for_each_launch(args, workspace, copy_room, [&](int index, const layer_call<T>& call, const plan& chosen) {
      TILEWELD_TRY(layers_.enqueue(index, call, chosen, context));
      context.follows_own_launch = context.follows_own_launch || chosen.blocks > 0;
      // The next stage starts where this one ends, on what is still in L2.
      context.backwards = !context.backwards;
      return status();
    });
  }

  result<description> describe(const dilated_conv_stack_args<T>& args) const {
    description account = layers_.blank_description();
    // A plan depends on a workspace's alignment alone, and nothing reads this one.
    TILEWELD_TRY(for_each_launch(args, memory.data(), memory.data(),
                                 [&](int /*index*/, const layer_call<T>& call, const plan& chosen) {
                                   layers_.describe(account, call, chosen);
                                   return status();
                                 }));
    return account;
  }

 private:
  std::size_t bytes_before(int slot_index, const view<const T, 3>& x) const {
    arena counter;
    for (auto each = problem.slots.begin(); each != problem.slots.begin() + slot_index; ++each) {
      counter.take<T>(each->elements(x.extent(0), x.extent(2)));
    }
    return statistics_bytes_ + counter.bytes();
  }

  /// All but the stack's own outputs.
  layer_call<T> call_on_input(int index, const dilated_conv_stack_args<T>& args, void* workspace) const {
    const auto kept = [&](const wired_stage& writer) {
      T* data = reinterpret_cast<T*>(static_cast<char*>(workspace) + bytes_before(writer.slot, args.x));
      return view(data, args.x.extent(0), args.x.extent(2) + writer.growth, writer.shape.outputs).transposed();
    };
    const auto source = [&](int from) -> view<const T, 3> {
      if (from == none) return {};
      return from == stack_input ? args.x : view<const T, 3>(kept(problem.at(from)));
    };

    const wired_stage& stage = problem.at(index);
    layer_call<T> call =
        layers_.at(index).call_on(source(stage.input), args.lengths, static_cast<int>(problem.growth(stage.input)));
    call.steps[0].addend = cropped(source(stage.residual), call.output_length);
    if (stage.slot != none) call.steps[0].to = kept(stage);
    return call;
  }

  template <class Body>
  status for_each_launch(const dilated_conv_stack_args<T>& args, void* workspace, void* copy_room,
                         const Body& body) const {
    for (int index = 0; index < problem.count(); ++index) {
      layer_call<T> call = call_on_input(index, args, workspace);
      add_output(call, problem.at(index), args.outputs);
      const result<plan> chosen = layers_.plan_for(call, copy_room);
      TILEWELD_TRY(chosen);
      TILEWELD_TRY(body(index, call, *chosen));
    }
    return {};
  }

  layer_launcher<T, Tiles> layers_;
  std::size_t statistics_bytes_ = 0;
  index_t most_growth_ = 0;
};

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
