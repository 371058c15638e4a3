// One block: a single layer, between the caller's tensors.
#pragma once

#include <tileweld/core/copier.cuh>
#include <tileweld/dilated_conv/launchers/layers.cuh>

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
    return layers_.load(std::array{problem}, options.precision, device);
  }

  void carve(arena& places) { layers_.carve(places); }
  status pack(const dilated_conv_weights& weights, cudaStream_t stream) { return layers_.pack(0, weights, stream); }
  result<std::size_t> workspace_bytes(const dilated_conv_args<T>& /*args*/) const {
    return layers_.statistics_bytes(0);
  }

  std::size_t optional_bytes(const dilated_conv_args<T>& args) const {
    arena places;
    if (const auto copies = channels_last(places, args)) return places.bytes();
    return layers_.copy_bytes(call_for(args));
  }

  status run(const dilated_conv_args<T>& args, void* workspace, void* room, cudaStream_t stream) const {
    arena places(room);
    const auto copies = room == nullptr ? std::nullopt : channels_last(places, args);
    if (!copies) return convolve(args, workspace, room, stream);
    TILEWELD_TRY(copier_.run(copies->x, args.x, stream));
    TILEWELD_TRY(convolve(copies->in(args), workspace, nullptr, stream));
    return copier_.run(args.y, copies->y, stream);
  }

  result<description> describe(const dilated_conv_args<T>& args) const {
    // A plan depends on a workspace's alignment alone, and nothing reads this one.
    arena places(memory.data());
    const auto copies = channels_last(places, args);
    const layer_call<T> call = call_for(copies ? copies->in(args) : args);
    const result<plan> chosen = layers_.plan_for(call, memory.data());
    TILEWELD_TRY(chosen);
    description account = layers_.blank_description();
    if (copies) mention(account, "channels-last copies");
    layers_.describe(account, call, *chosen);
    return account;
  }

  const packed_filter<sum_t<T>>& filter() const { return layers_.at(0).filter; }
  const layer_launcher<T, Tiles>& launcher() const { return layers_; }

  layer_call<T> call_for(const dilated_conv_args<T>& args) const {
    layer_call<T> call = layers_.at(0).call_on(args.x, args.lengths, 0);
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

  /// Copies of x and y, where the kernel gains more by them than they cost. A residual must be x.
  std::optional<tensor_copies> channels_last(arena& places, const dilated_conv_args<T>& args) const {
    const layer_call<T> given = call_for(args);
    if (std::is_same_v<T, double> || form_of(args.x).rows || !args.y.present() || given.output_length == 0 ||
        layers_.copy_bytes(given) > 0 ||
        (args.residual.present() && !coincide(footprint::of(args.residual), footprint::of(args.x)))) {
      return {};
    }
    arena tried = places;
    const auto copy_of = [&](const auto& tensor) {
      return view(tried.take<T>(tensor.size()), tensor.extent(0), tensor.extent(2), tensor.extent(1)).transposed();
    };
    const tensor_copies copies{copy_of(args.x), copy_of(args.y)};
    if (!pays_to_copy(shape_of(given), shape_of(call_for(copies.in(args))), tried.bytes() - places.bytes(), device))
      return {};
    places = tried;
    return copies;
  }

  status convolve(const dilated_conv_args<T>& args, void* workspace, void* copy_room, cudaStream_t stream) const {
    const layer_call<T> call = call_for(args);
    const result<plan> chosen = layers_.plan_for(call, copy_room);
    TILEWELD_TRY(chosen);
    launch_context context{stream, workspace};
    context.mean = args.mean;
    context.variance = args.variance;
    context.copy_room = copy_room;
    return layers_.enqueue(0, call, *chosen, context);
  }

  layer_launcher<T, Tiles> layers_;
  copier<T> copier_;
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
