// A stack in training. Every result that a later stage reads is kept. Its gradient lives as long as the result does in
// inference, only backwards, so it takes the same slot.
#pragma once

#include <tileweld/dilated_conv/backward/engine.cuh>
#include <tileweld/dilated_conv/stack/engine.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

template <class T>
class stack_engine : public training::engine_base<stack_problem> {
  using gradient = tile::gradient_t<T>;
  using stage_block = block<T, gradient>;
  static constexpr bool sums_in_d_x = std::is_same_v<gradient, T>;

 public:
  using training::engine_base<stack_problem>::engine_base;

  status load(const dilated_conv_stack_options& options, cudaStream_t stream) {
    keeps_ = options.keep == keep::activations;
    for (int index = 0; index < problem.count(); ++index) {
      const stack::wired_stage& stage = problem.at(index);
      TILEWELD_TRY(blocks_.emplace_back(stage, device, transfer).load(options, stream));
      if (stage.input == stack::stack_input || stage.residual == stack::stack_input) last_reader_of_x_ = index;
    }
    return transfer.load(device);
  }

  void carve(arena& places) {
    for (stage_block& each : blocks_) each.carve(places);
  }

  status pack(const std::vector<dilated_conv_stage>& stages, cudaStream_t stream) {
    for (std::size_t i = 0; i < stages.size(); ++i) TILEWELD_TRY(blocks_[i].pack(stages[i].weights, stream));
    return {};
  }

  /// Where each kind of array starts. The stages' own are found by counting on from there.
  struct room {
    index_t batch;
    index_t length;
    arena norms;
    arena results;
    arena slots;
    view<gradient, 3> d_x;  // unless the caller's has that type
    arena scratch;          // of one stage at a time
  };

  room carve_call(training::call_memory& places, const dilated_conv_stack_args<T>& args) const {
    room at{args.x.extent(0), args.x.extent(2), places.saved, arena(), arena(), {}, arena()};
    norm_of(problem.count() - 1, places.saved);
    arena& kept = keeps_ ? places.saved : places.workspace;
    at.results = kept;
    result_of(problem.count() - 1, kept, at);
    at.slots = places.workspace;
    slot_of(static_cast<int>(problem.slots.size()) - 1, places.workspace, at);
    if (!sums_in_d_x)
      at.d_x = stage_block::template take_sequences<gradient>(places.workspace, at.batch, args.x.extent(1), at.length);
    at.scratch = places.workspace;
    std::size_t most = 0;
    for (int index = 0; index < problem.count(); ++index)
      most = greatest(most, training::bytes_of([&](arena& counter) { scratch_of(index, counter, at); }));
    places.workspace.take<char>(static_cast<index_t>(most));
    return at;
  }

  status forward(const dilated_conv_stack_training_args<T>& args, const room& at, cudaStream_t stream) const {
    for (int index = 0; index < problem.count(); ++index) {
      layer_call<T> call = call_of(index, args, at);
      stack::add_output(call, problem.at(index), args.outputs);
      const running_statistics running = training::entry_or_empty(args.running, static_cast<std::size_t>(index));
      TILEWELD_TRY(block_of(index).forward(call, {{}, {}, running}, norm_of(index, arena(at.norms)),
                                           scratch_of(index, arena(at.scratch), at), stream));
    }
    return {};
  }

  status backward(const dilated_conv_stack_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    for (int index = 0; !keeps_ && index < problem.count(); ++index) {
      if (problem.at(index).slot == stack::none) continue;
      TILEWELD_TRY(block_of(index).recompute(call_of(index, back.forward, at), scratch_of(index, arena(at.scratch), at),
                                             stream));
    }
    const auto gradient_of = [&](int source) {
      if constexpr (sums_in_d_x) {
        if (source == stack::stack_input) return back.d_x;
      }
      if (source == stack::stack_input) return back.d_x.present() ? at.d_x : view<gradient, 3>();
      if (source == stack::none || problem.at(source).slot == stack::none) return view<gradient, 3>();
      const stack::wired_stage& writer = problem.at(source);
      arena slot(slot_of(writer.slot, arena(at.slots), at));
      return stage_block::template take_sequences<gradient>(slot, at.batch, writer.shape.outputs,
                                                            at.length + writer.growth);
    };
    for (int index = problem.count(); index-- > 0;) {
      const stack::wired_stage& stage = problem.at(index);
      const auto has_later_reader = [&](int source) {
        return source != stack::none &&
               index < (source == stack::stack_input ? last_reader_of_x_ : problem.at(source).last_reader);
      };
      const block_gradients<T, gradient> gradients{
          stage.given.output == stack::none ? view<const T, 3>()
                                            : back.d_outputs[static_cast<std::size_t>(stage.given.output)],
          stage.given.output_scale,
          gradient_of(index),
          gradient_of(stage.input),
          has_later_reader(stage.input),
          gradient_of(stage.residual),
          has_later_reader(stage.residual),
          training::entry_or_empty(back.d_weights, static_cast<std::size_t>(index)),
          back.accumulate};
      TILEWELD_TRY(block_of(index).backward(inputs_of(index, back.forward, at), gradients,
                                            norm_of(index, arena(at.norms)), scratch_of(index, arena(at.scratch), at),
                                            stream));
    }
    if (sums_in_d_x) return {};
    training::transfers copies(transfer, stream);
    if (back.d_x.stride(1) == 1) {  // neighbouring threads take the last axis
      copies.copy(back.d_x.transposed(), at.d_x.transposed());
    } else {
      copies.copy(back.d_x, at.d_x);
    }
    return copies.launch();
  }

 private:
  const stage_block& block_of(int index) const { return blocks_[static_cast<std::size_t>(index)]; }

  // Each of the next three carves the arrays up to the one that it returns.

  template <class Arena>
  saved_norm<sum_t<T>> norm_of(int index, Arena&& places) const {
    for (int earlier = 0; earlier < index; ++earlier) block_of(earlier).take_saved(places);
    return block_of(index).take_saved(places);
  }

  template <class Arena>
  view<T, 3> result_of(int index, Arena&& places, const room& at) const {
    view<T, 3> result;
    for (int each = 0; each <= index; ++each) {
      const stack::wired_stage& stage = problem.at(each);
      result = stage.slot == stack::none ? view<T, 3>()
                                         : stage_block::template take_sequences<T>(
                                               places, at.batch, stage.shape.outputs, at.length + stage.growth);
    }
    return result;
  }

  template <class Arena>
  void* slot_of(int index, Arena&& places, const room& at) const {
    void* start = nullptr;
    for (int each = 0; each <= index; ++each) {
      index_t elements = 0;
      for (const int writer : problem.slots[static_cast<std::size_t>(each)].writers) {
        elements = greatest(
            elements, at.batch * problem.length(writer, at.length) * round_up(problem.channels(writer), run_length<T>));
      }
      start = places.template take<gradient>(elements);
    }
    return start;
  }

  template <class Arena>
  typename stage_block::scratch scratch_of(int index, Arena&& places, const room& at) const {
    return block_of(index).take_scratch(places, at.batch, at.length + problem.growth(problem.at(index).input));
  }

  block_inputs<T> inputs_of(int index, const dilated_conv_stack_args<T>& args, const room& at) const {
    const auto source = [&](int from) -> view<const T, 3> {
      if (from == stack::none) return {};
      return from == stack::stack_input ? args.x : view<const T, 3>(result_of(from, arena(at.results), at));
    };
    const stack::wired_stage& stage = problem.at(index);
    return {source(stage.input), source(stage.residual), args.lengths, static_cast<int>(problem.growth(stage.input))};
  }

  layer_call<T> call_of(int index, const dilated_conv_stack_args<T>& args, const room& at) const {
    layer_call<T> call = block_of(index).call_on(inputs_of(index, args, at));
    call.steps[0].to = result_of(index, arena(at.results), at);
    return call;
  }

  std::vector<stage_block> blocks_;
  int last_reader_of_x_ = 0;
  bool keeps_ = true;
};

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
