// The arguments and gradients of the dilated convolution and of the stack in training.
#pragma once

#include <tileweld/dilated_conv/types.cuh>
#include <tileweld/training/types.cuh>

TILEWELD_BEGIN_NAMESPACE

/// What `forward` moves towards a batch's statistics, as PyTorch does: by `momentum` of the way, and to the variance
/// that is corrected for bias.
struct running_statistics {
  any_mutable_view<1> mean;      ///< [in]; optional
  any_mutable_view<1> variance;  ///< [in]; optional
  double momentum = 0.1;
};

template <class T>
struct dilated_conv_training_args : dilated_conv_args<T> {
  running_statistics running;  ///< With `batch_statistics`.
};

template <class T>
struct dilated_conv_stack_training_args : dilated_conv_stack_args<T> {
  std::vector<running_statistics> running;  ///< One for each stage, or none.
};

struct dilated_conv_gradients {
  norm_gradients norm;
  any_mutable_view<3> weight;
  any_mutable_view<1> bias;
  norm_gradients norm_after;
};

template <class T>
struct dilated_conv_backward_args : common_backward_args<dilated_conv_training_args<T>, dilated_conv_gradients> {
  view<const T, 3> d_y;
  view<T, 3> d_x;
  view<T, 3> d_residual;  ///< May be the same view as `d_x`, which then gets the sum of the two.
};

/// `d_weights` has an entry for each stage, or none.
template <class T>
struct dilated_conv_stack_backward_args
    : common_backward_args<dilated_conv_stack_training_args<T>, std::vector<dilated_conv_gradients>> {
  std::vector<view<const T, 3>> d_outputs;  ///< One for each output. One that is left empty counts as zero.
  view<T, 3> d_x;
};

TILEWELD_END_NAMESPACE
