// The arguments and gradients of the triangle update in training.
#pragma once

#include <tileweld/training/types.cuh>
#include <tileweld/triangle/types.cuh>

TILEWELD_BEGIN_NAMESPACE

template <class T>
struct triangle_training_args : triangle_args<T> {
  /// [B, N, N, C]; optional. It multiplies the update, before the residual. For a mask that rows share, as AlphaFold
  /// draws it, pass `view(mask, B, N, C).broadcast(1, N)`.
  view<const T, 4> dropout;
};

struct triangle_gradients {
  norm_gradients norm_in;
  linear_gradients proj_a;
  linear_gradients gate_a;
  linear_gradients proj_b;
  linear_gradients gate_b;
  norm_gradients norm_out;
  linear_gradients proj_out;
  linear_gradients gate_out;
};

/// The residual's gradient is `d_out` itself. Where the residual is the same view as z, `d_z` includes it.
template <class T>
struct triangle_backward_args : common_backward_args<triangle_training_args<T>, triangle_gradients> {
  view<const T, 4> d_out;
  view<T, 4> d_z;
};

TILEWELD_END_NAMESPACE
