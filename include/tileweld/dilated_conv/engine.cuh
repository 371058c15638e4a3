// One block: a single layer, between the caller's tensors.
#pragma once

#include <tileweld/core/copier.cuh>
#include <tileweld/dilated_conv/launchers/blocks.cuh>

#include <array>
#include <optional>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

template <class T, class Tiles>
class engine : public engine_base<problem> {
 public:
  using engine_base::engine_base;

  status load(const dilated_conv_options& options, cudaStream_t /*stream*/) {
    TILEWELD_TRY(copier_.load(device));
    return blocks_.load(std::array{problem}, options.precision, device);
  }

  void carve(arena& places) { blocks_.carve(places); }
  status pack(const dilated_conv_weights& weights, cudaStream_t stream) { return blocks_.pack(0, weights, stream); }
  result<std::size_t> workspace_bytes(const dilated_conv_args<T>& args) const {
    arena counter;
    carve_call(counter, args);
    return counter.bytes() + blocks_.scratch_bytes(0, call_for(args));
  }

  std::size_t optional_bytes(const dilated_conv_args<T>& args) const {
    arena places;
    if (paying_copies(places, args)) return places.bytes();
    return blocks_.copy_bytes(0, call_for(args), memory.data());
  }

  status run(const dilated_conv_args<T>& args, void* workspace, void* room, cudaStream_t stream) const {
    // Room is for these copies wherever they are possible, so they need not be weighed again.
    arena places(room);
    const auto copies = room == nullptr ? std::nullopt : channels_last(places, args);
    if (!copies) return convolve(args, workspace, room, false, stream);
    TILEWELD_TRY(copier_.run(copies->x, args.x, stream));
    TILEWELD_TRY(convolve(copies->in(args), workspace, nullptr, true, stream));
    return copier_.run(args.y, copies->y, stream);
  }

  result<description> describe(const dilated_conv_args<T>& args) const {
    // A plan depends on a workspace's alignment alone, and nothing reads this one.
    arena places(memory.data());
    const auto copies = paying_copies(places, args);
    const block_call<T> call = call_for(copies ? copies->in(args) : args);
    const auto chosen = blocks_.plans_for(0, call, memory.data(), memory.data());
    TILEWELD_TRY(chosen);
    description account = launcher().blank_description();
    if (copies) mention(account, "channels-last copies");
    blocks_.describe(account, 0, call, *chosen, memory.data());
    return account;
  }

  /// Without channels where the block is more than a plain convolution.
  packed_filter<sum_t<T>> filter() const {
    return problem.shape.resamples() ? packed_filter<sum_t<T>>{} : launcher().at(0).filter;
  }

  const layer_launcher<T, Tiles>& launcher() const { return blocks_.layers(); }

  /// `resampled` is where the lengths of y will be, if they do not just grow.
  block_call<T> call_for(const dilated_conv_args<T>& args, const view<int, 1>& resampled = {}) const {
    const auto length = static_cast<int>(args.x.extent(2));
    const layer_shape& shape = problem.shape;
    block_call<T> call =
        blocks_.call_on(0, args.x, {args.lengths, length},
                        shape.resamples() ? sample_lengths{resampled, static_cast<int>(shape.length_after(length))}
                                          : sample_lengths{args.lengths, length, shape.growth()});
    call.sample_bias = args.sample_bias;
    call.steps[0].addend = cropped(args.residual, call.output_length);
    call.steps[0].to = args.y;
    return call;
  }

 private:
  struct tensor_copies {
    view<T, 3> x;
    view<T, 3> y;

    dilated_conv_args<T> in(dilated_conv_args<T> args) const {
      if (args.residual.present()) args.residual = x;
      args.x = x;
      args.y = y;
      return args;
    }
  };

  /// Copies of x and y, for a call that takes no activated copy. A residual must be x.
  std::optional<tensor_copies> channels_last(arena& places, const dilated_conv_args<T>& args) const {
    const layer_call<T> given = call_for(args);
    if (std::is_same_v<T, double> || form_of(args.x).rows || !args.y.present() || given.output_length == 0 ||
        problem.shape.resamples() || problem.shape.is_gated || args.sample_bias.present() ||
        launcher().copy_bytes(given) > 0 ||
        (args.residual.present() && !coincide(footprint::of(args.residual), footprint::of(args.x)))) {
      return {};
    }
    const auto copy_of = [&](const auto& tensor) {
      return view(places.take<T>(tensor.size()), tensor.extent(0), tensor.extent(2), tensor.extent(1)).transposed();
    };
    return tensor_copies{copy_of(args.x), copy_of(args.y)};
  }

  /// Those, where the kernel gains more by them than they cost. `places` is new.
  std::optional<tensor_copies> paying_copies(arena& places, const dilated_conv_args<T>& args) const {
    const auto copies = channels_last(places, args);
    const bool pays =
        copies && pays_to_copy(shape_of(call_for(args)), shape_of(call_for(copies->in(args))), places.bytes(), device);
    return pays ? copies : std::nullopt;
  }

  /// The workspace holds the batch statistics' scratch, these lengths, and then the block's scratch.
  view<int, 1> carve_call(arena& places, const dilated_conv_args<T>& args) const {
    places.take<char>(static_cast<index_t>(blocks_.statistics_bytes(0)));
    const index_t count = problem.shape.resamples() ? args.lengths.extent(0) : 0;
    return count == 0 ? view<int, 1>() : view(places.take<int>(count), count);
  }

  status convolve(const dilated_conv_args<T>& args, void* workspace, void* copy_room, bool follows_copy,
                  cudaStream_t stream) const {
    arena places(workspace);
    const view<int, 1> resampled = carve_call(places, args);
    void* scratch = places.take<char>(0);
    const block_call<T> call = call_for(args, resampled);
    const auto chosen = blocks_.plans_for(0, call, scratch, copy_room);
    TILEWELD_TRY(chosen);
    TILEWELD_TRY(blocks_.resample(call.input_lengths, problem.shape.rule(), resampled, stream));
    launch_context context{stream, workspace};
    context.mean = args.mean;
    context.variance = args.variance;
    context.copy_room = copy_room;
    context.backwards = follows_copy || problem.layer.batch_statistics;  // it starts on what those have left in L2
    return blocks_.enqueue(0, call, *chosen, scratch, context);
  }

  block_launcher<T, Tiles> blocks_;
  copier<T> copier_;
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
