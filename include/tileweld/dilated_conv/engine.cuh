// One block: a single layer, between the caller's tensors.
#pragma once

#include <tileweld/dilated_conv/launchers/layers.cuh>

#include <array>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

template <class T, class Tiles>
class engine : public engine_base<problem> {
 public:
  using engine_base::engine_base;

  status load(const dilated_conv_options& options, cudaStream_t /*stream*/) {
    return layers_.load(std::array{problem}, options.precision, device);
  }

  void carve(arena& places) { layers_.carve(places); }
  status pack(const dilated_conv_weights& weights, cudaStream_t stream) { return layers_.pack(0, weights, stream); }
  result<std::size_t> workspace_bytes(const dilated_conv_args<T>& /*args*/) const {
    return layers_.statistics_bytes(0);
  }

  status run(const dilated_conv_args<T>& args, void* workspace, cudaStream_t stream) const {
    const layer_call<T> call = call_for(args);
    const result<plan> chosen = layers_.plan_for(call);
    TILEWELD_TRY(chosen);
    launch_context context{stream, workspace};
    context.mean = args.mean;
    context.variance = args.variance;
    return layers_.enqueue(0, call, *chosen, context);
  }

  result<description> describe(const dilated_conv_args<T>& args) const {
    const result<plan> chosen = layers_.plan_for(call_for(args));
    TILEWELD_TRY(chosen);
    description account = layers_.blank_description();
    layers_.describe(account, *chosen);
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
  layer_launcher<T, Tiles> layers_;
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
