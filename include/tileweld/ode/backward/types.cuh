// The arguments and gradients of a solve, and of one call of the network, in training.
#pragma once

#include <tileweld/ode/types.cuh>
#include <tileweld/training/types.cuh>

TILEWELD_BEGIN_NAMESPACE

struct ode_layer_gradients {
  linear_gradients linear;
  linear_gradients time_bias = {};
  norm_gradients norm = {};
};

struct ode_gradients {
  std::vector<ode_layer_gradients> layers;  ///< One for each layer, or none.
};

/// y's gradient passes the clamp where the state was within its bounds, or on one.
template <class T>
struct ode_backward_args : common_backward_args<ode_args<T>, ode_gradients> {
  view<const ode_state_t<T>, 2> d_y;           ///< Optional; zero by default.
  view<const ode_state_t<T>, 3> d_trajectory;  ///< Optional; zero by default.
  view<ode_state_t<T>, 2> d_x;
  view<ode_state_t<T>, 2> d_conditioning;
};

/// `forward.time_features` may also have a row for each sample.
template <class T>
struct ode_field_backward_args : common_backward_args<ode_field_args<T>, ode_gradients> {
  view<const ode_state_t<T>, 2> d_y;
  view<ode_state_t<T>, 2> d_x;
  view<ode_state_t<T>, 2> d_conditioning;
};

TILEWELD_END_NAMESPACE
