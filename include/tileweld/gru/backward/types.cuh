// The arguments and gradients of the GRU in training.
#pragma once

#include <tileweld/gru/types.cuh>
#include <tileweld/training/types.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE

template <class T>
struct gru_training_args : gru_args<T> {
  /// None, or one for each layer but the last: [steps, batch, directions * H], which multiplies that layer's outputs.
  std::vector<view<const T, 3>> dropout;
};

struct gru_gradients {
  any_mutable_view<2> w_ih;
  any_mutable_view<2> w_hh;
  any_mutable_view<1> b_ih;
  any_mutable_view<1> b_hh;
};

struct gru_layer_gradients {
  gru_gradients forward;
  gru_gradients reverse;
};

/// `d_weights` has an entry for each layer, or none.
template <class T>
struct gru_backward_args : common_backward_args<gru_training_args<T>, std::vector<gru_layer_gradients>> {
  gru_output<const T> d_y;    ///< Optional; zero by default.
  any_view<3> d_final_state;  ///< Optional; zero by default.
  view<T, 3> d_x;
  any_mutable_view<3> d_initial_state;
};

TILEWELD_END_NAMESPACE
