// The structs that all backward passes share.
#pragma once

#include <tileweld/core/view.cuh>

TILEWELD_BEGIN_NAMESPACE

struct linear_gradients {
  any_mutable_view<2> weight;
  any_mutable_view<1> bias;
};

struct norm_gradients {
  any_mutable_view<1> weight;
  any_mutable_view<1> bias;
};

/// The base of every operator's backward arguments. A gradient has the shape of its tensor, and one that is left empty
/// is not computed.
template <class Args, class Gradients>
struct common_backward_args {
  Args forward;         ///< As `forward` was given them. Its inputs must be unchanged; its outputs are not looked at.
  Gradients d_weights;  ///< Of any floating type and strides.
  bool accumulate = false;  ///< Adds to `d_weights` instead of replacing them.
};

TILEWELD_END_NAMESPACE
