// A stack: its stages' launches, each starting while the last one ends.
#pragma once

#include <tileweld/dilated_conv/launchers/blocks.cuh>
#include <tileweld/dilated_conv/stack/kernels/chain.cuh>
#include <tileweld/dilated_conv/stack/kernels/prefetch.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

/// Sends a stage's result to its output too, if it has one.
template <class T>
void add_output(layer_call<T>& call, const wired_stage& stage, const std::vector<view<T, 3>>& outputs) {
  if (stage.given.output == none) return;
  if (stage.slot != none || stage.given.accumulate || stage.given.output_scale != 1)
    call.steps[call.step_count++].scale = static_cast<sum_t<T>>(stage.given.output_scale);
  output_step<T>& step = call.steps[call.step_count - 1];
  if (const auto output = static_cast<std::size_t>(stage.given.output); output < outputs.size())
    step.to = outputs[output];
  if (stage.given.accumulate) step.addend = step.to;
}

/// The workspace holds the batch statistics' scratch, the lengths of each rate, the slots, and one block's scratch.
template <class T, class Tiles>
class engine : public engine_base<problem> {
  using arguments = dilated_conv_stack_args<T>;
  using plans = typename block_launcher<T, Tiles>::plans;
  static constexpr bool has_chains = std::is_same_v<Tiles, automatic_tiles> && !std::is_same_v<T, double>;
  static constexpr int line_bytes = 32;

 public:
  using engine_base::engine_base;

  status load(const dilated_conv_stack_options& options, cudaStream_t /*stream*/) {
    if constexpr (has_chains) {
      const bool is_split = std::is_same_v<T, float> && options.precision == precision::fp32;
      if (!is_split && device.hopper) chains_ = find_chains(problem, sizeof(T));
      if (!chains_.empty()) {
        narrow_chain_ = chain_kernel<block_channels>();
        wide_chain_ = chain_kernel<max_chain_channels>();
      }
    }
    TILEWELD_TRY(blocks_.load(packed_stages(problem, chains_), options.precision, device));
    for (int index = 0; index < problem.count(); ++index)
      statistics_bytes_ = greatest(statistics_bytes_, blocks_.statistics_bytes(index));
    return load_kernels(device, narrow_chain_, wide_chain_, prefetch_);
  }

  void carve(arena& places) { blocks_.carve(places); }

  status pack(const std::vector<dilated_conv_stage>& stages, cudaStream_t stream) {
    int index = 0;
    for (const dilated_conv_stage& stage : stages) TILEWELD_TRY(blocks_.pack(index++, stage.weights, stream));
    return {};
  }

  // A size or a plan depends on a workspace's alignment alone, so the operator's own memory stands in for one.

  result<std::size_t> workspace_bytes(const arguments& args) const {
    std::size_t most = 0;
    for (int index = 0; index < problem.count(); ++index) {
      const wired_stage& stage = problem.at(index);
      if (stage.shape.resamples() || stage.shape.is_gated || stage.given.sample_bias != none)
        most = greatest(most, blocks_.scratch_bytes(index, call_of(index, args, memory.data())));
    }
    return bytes_before(slot_count(), args) + most;
  }

  std::size_t optional_bytes(const arguments& args) const {
    std::size_t most = 0;
    for (int index = 0; index < problem.count(); ++index)
      most = greatest(most, blocks_.copy_bytes(index, call_of(index, args, memory.data()), memory.data()));
    return most;
  }

  status run(const arguments& args, void* workspace, void* copy_room, cudaStream_t stream) const {
    const auto pass_over = [](auto&&...) { return status(); };
    if (may_need_too_many_tiles(args)) TILEWELD_TRY(for_each_stage(args, workspace, copy_room, pass_over, pass_over));
    for (int number = 1; number < static_cast<int>(problem.rates.size()); ++number) {
      const rate& own = problem.rates[static_cast<std::size_t>(number)];
      TILEWELD_TRY(blocks_.resample(lengths_at(own.parent, args, workspace), own.rule,
                                    resampled(number, args, workspace), stream));
    }
    launch_context context{stream, workspace};
    context.copy_room = copy_room;
    return for_each_stage(
        args, workspace, copy_room,
        [&](int index, const auto& call, const plans& chosen, void* scratch) {
          TILEWELD_TRY(blocks_.enqueue(index, call, chosen, scratch, context));
          return index == 0 ? prefetch(stream) : status();
        },
        [&](const chain& links) { return run_chain(links, args, workspace, stream); });
  }

  result<description> describe(const arguments& args) const {
    description account = blocks_.layers().blank_description();
    TILEWELD_TRY(for_each_stage(
        args, memory.data(), memory.data(),
        [&](int index, const auto& call, const plans& chosen, void* scratch) {
          blocks_.describe(account, index, call, chosen, scratch);
          return status();
        },
        [&](const chain& links) {
          mention(account, "chain of " + std::to_string(links.links.size()));
          return status();
        }));
    return account;
  }

 private:
  template <int Channels>
  static kernel<void (*)(chain_call<T>)> chain_kernel() {
    return {convolve_chain<T, Channels>,
            {chain_threads, sizeof(typename chain_block<T, Channels>::storage), launch_mode::overlapped}};
  }

  /// It runs beside the first stage, and pays where there are several more.
  status prefetch(cudaStream_t stream) const {
    constexpr int fewest_stages = 4;
    constexpr std::size_t most_bytes = std::size_t{8} << 20;
    if (problem.count() < fewest_stages || memory.bytes() > most_bytes) return {};
    const auto lines = static_cast<index_t>(memory.bytes() / line_bytes);
    return prefetch_.for_each(lines, stream, static_cast<const char*>(memory.data()), lines);
  }

  int slot_count() const { return static_cast<int>(problem.slots.size()); }

  /// Then no stage starts until all have a plan. A stage has at most two tiles, or its taps' rows, for each step.
  bool may_need_too_many_tiles(const arguments& args) const {
    for (int index = 0; index < problem.count(); ++index) {
      const layer_shape& shape = problem.at(index).shape;
      const index_t most = shape.stride > 1 ? shape.taps + 1 : 2;
      if (args.x.extent(0) * problem.kept_length(index, args.x.extent(2)) > max_tiles / most) return true;
    }
    return false;
  }

  std::size_t bytes_before(int slot_index, const arguments& args) const {
    arena counter;
    counter.take<int>(args.lengths.extent(0) * static_cast<index_t>(problem.rates.size() - 1));
    for (auto each = problem.slots.begin(); each != problem.slots.begin() + slot_index; ++each) {
      index_t most = 0;
      for (const int writer : each->writers)
        most = greatest(most, problem.kept_length(writer, args.x.extent(2)) * problem.channels(writer));
      counter.take<T>(args.x.extent(0) * most);
    }
    return statistics_bytes_ + counter.bytes();
  }

  /// The samples' lengths at a rate from 1 on, if the call has any.
  view<int, 1> resampled(int number, const arguments& args, void* workspace) const {
    if (!args.lengths.present()) return {};
    const index_t batch = args.x.extent(0);
    return {reinterpret_cast<int*>(static_cast<char*>(workspace) + statistics_bytes_) + (number - 1) * batch, batch};
  }

  sample_lengths lengths_at(int number, const arguments& args, void* workspace, index_t growth = 0) const {
    return {number == 0 ? args.lengths : view<const int, 1>(resampled(number, args, workspace)),
            static_cast<int>(problem.length_at(number, args.x.extent(2))), static_cast<int>(growth)};
  }

  sample_lengths lengths_of(int source, const arguments& args, void* workspace) const {
    return lengths_at(problem.rate_of(source), args, workspace, problem.growth(source));
  }

  /// A result in its slot.
  view<T, 3> kept(int writer, const arguments& args, void* workspace) const {
    const wired_stage& own = problem.at(writer);
    T* data = reinterpret_cast<T*>(static_cast<char*>(workspace) + bytes_before(own.slot, args));
    return view(data, args.x.extent(0), problem.kept_length(writer, args.x.extent(2)), problem.channels(writer))
        .transposed()
        .slice(2, own.shape.is_transposed() ? own.shape.left : 0, problem.length(writer, args.x.extent(2)));
  }

  block_call<T> call_of(int index, const arguments& args, void* workspace) const {
    const auto source = [&](int from) -> view<const T, 3> {
      if (from == none) return {};
      return from == stack_input ? args.x : view<const T, 3>(kept(from, args, workspace));
    };
    const wired_stage& stage = problem.at(index);
    block_call<T> call = blocks_.call_on(index, source(stage.input), lengths_of(stage.input, args, workspace),
                                         lengths_of(index, args, workspace));
    if (stage.given.sample_bias != none)
      call.sample_bias = args.sample_biases[static_cast<std::size_t>(stage.given.sample_bias)];
    call.steps[0].addend = cropped(source(stage.residual), call.output_length);
    if (stage.addend != none || stage.given.scale != 1)
      call.steps[call.step_count++] = {{}, static_cast<sum_t<T>>(stage.given.scale), source(stage.addend), {}, {}};
    call.has_room_uncut = stage.slot != none;
    if (stage.slot != none) call.steps[call.step_count - 1].to = kept(index, args, workspace);
    add_output(call, stage, args.outputs);
    return call;
  }

  status run_chain(const chain& found, const arguments& args, void* workspace, cudaStream_t stream) const {
    if constexpr (has_chains) {
      chain_call<T> call{};
      for (const chain::link& each : found.links) {
        const int index = found.first + call.link_count;
        const packed_layer<T>& layer = blocks_.first_layer(index);
        const view<T, 3> loaded = each.loads == none ? view<T, 3>() : kept(each.loads, args, workspace);
        const packed_norm<float>& finish = layer.filter.finish;
        call.links[call.link_count++] = {
            layer.filter.weights,
            static_cast<int>(layer.filter.layout.bytes()),
            {layer.norm.offset, layer.norm.scale, layer.norm.shift, finish.offset, finish.scale, finish.shift},
            layer.layer.before,
            layer.shape.taps,
            layer.shape.dilation,
            layer.shape.left,
            static_cast<float>(problem.at(index).given.scale),
            each.buffers,
            loaded.data(),
            loaded.stride(0),
            found.frees_next_input_early(index)};
      }
      call.channels = problem.channels(found.first);
      call.chunks = blocks_.first_layer(found.first).filter.layout.chunks();
      const wired_stage& last = problem.at(found.last());
      if (found.has_head) call.head = {last.shape.taps, last.shape.dilation, last.shape.left, last.layer.after};
      call.to = found.has_head ? args.outputs[static_cast<std::size_t>(last.given.output)]
                               : kept(found.last(), args, workspace);
      call.lengths = lengths_of(found.last(), args, workspace);
      call.left = found.left;
      call.spoilt_rows = found.left + found.right;
      call.tiling = tile_chain(call.to.extent(0), static_cast<int>(call.to.extent(2)),
                               chain_tile_bytes / chain_step_bytes(call.channels, sizeof(T)) - call.spoilt_rows,
                               device.multiprocessors);
      return (call.channels <= block_channels ? narrow_chain_ : wide_chain_)
          .launch(least(call.tiling.tiles, device.multiprocessors), stream, call);
    }
    return {};
  }

  /// Calls `body` for each stage that has launches of its own, and `chain_body` for each chain.
  template <class Body, class ChainBody>
  status for_each_stage(const arguments& args, void* workspace, void* copy_room, const Body& body,
                        const ChainBody& chain_body) const {
    void* scratch = static_cast<char*>(workspace) + bytes_before(slot_count(), args);
    auto next_chain = chains_.begin();
    for (int index = 0; index < problem.count(); ++index) {
      if (next_chain != chains_.end() && next_chain->first == index) {
        TILEWELD_TRY(chain_body(*next_chain));
        index = next_chain++->last();
        continue;
      }
      const block_call<T> call = call_of(index, args, workspace);
      const result<plans> chosen = blocks_.plans_for(index, call, scratch, copy_room);
      TILEWELD_TRY(chosen);
      TILEWELD_TRY(body(index, call, *chosen, scratch));
    }
    return {};
  }

  block_launcher<T, Tiles> blocks_;
  std::size_t statistics_bytes_ = 0;
  std::vector<chain> chains_;
  kernel<void (*)(chain_call<T>)> narrow_chain_;
  kernel<void (*)(chain_call<T>)> wide_chain_;
  kernel<void (*)(const char*, index_t)> prefetch_{prefetch_weights<line_bytes>, {256, 0, launch_mode::overlapped}};
};

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
