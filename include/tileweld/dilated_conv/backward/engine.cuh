// One block in training, between the caller's tensors.
#pragma once

#include <tileweld/dilated_conv/backward/block.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

template <class T>
class engine : public training::engine_base<problem> {
 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const dilated_conv_options& options, cudaStream_t stream) {
    TILEWELD_TRY(transfer.load(device));
    return block_.load(options, stream);
  }

  void carve(arena& places) { block_.carve(places); }
  status pack(const dilated_conv_weights& weights, cudaStream_t stream) { return block_.pack(weights, stream); }

  struct room {
    saved_norm<sum_t<T>> norm;
    typename block<T, T>::scratch scratch;
  };

  room carve_call(training::call_memory& places, const dilated_conv_args<T>& args) const {
    return {block_.take_saved(places.saved), block_.take_scratch(places.workspace, args.x.extent(0), args.x.extent(2))};
  }

  status forward(const dilated_conv_training_args<T>& args, const room& at, cudaStream_t stream) const {
    return block_.forward(args, {args.mean, args.variance, args.running}, at.norm, at.scratch, stream);
  }

  status backward(const dilated_conv_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    return block_.backward({back.forward.x, back.forward.residual, back.forward.lengths},
                           {back.d_y, 1, {}, back.d_x, false, back.d_residual, false, back.d_weights, back.accumulate},
                           at.norm, at.scratch, stream);
  }

 private:
  block<T, T> block_{problem, device, transfer};
};

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
