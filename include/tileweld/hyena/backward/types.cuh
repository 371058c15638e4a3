// The gradients of Hyena and of its mixer.
#pragma once

#include <tileweld/hyena/types.cuh>
#include <tileweld/training/types.cuh>

TILEWELD_BEGIN_NAMESPACE

struct hyena_filter_gradients {
  any_mutable_view<2> taps;
  any_mutable_view<1> skip;
};

/// Each vector has an entry for each filter, or none.
struct hyena_mixer_gradients {
  linear_gradients value_filter;
  std::vector<linear_gradients> gate_filters;
  std::vector<hyena_filter_gradients> long_filters;
};

struct hyena_gradients {
  linear_gradients in_proj;
  hyena_mixer_gradients mixer;
  linear_gradients out_proj;
};

template <class T>
struct hyena_mixer_backward_args : common_backward_args<hyena_mixer_args<T>, hyena_mixer_gradients> {
  view<const T, 3> d_y;
  view<T, 3> d_value;
  std::vector<view<T, 3>> d_gates;  ///< One for each gate, or none.
};

template <class T>
struct hyena_backward_args : common_backward_args<hyena_args<T>, hyena_gradients> {
  view<const T, 3> d_y;
  view<T, 3> d_x;
};

TILEWELD_END_NAMESPACE
