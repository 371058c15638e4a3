// The gradients of the FFT convolution.
#pragma once

#include <tileweld/fft_conv/types.cuh>
#include <tileweld/training/types.cuh>

TILEWELD_BEGIN_NAMESPACE

struct fft_conv_gradients {
  any_mutable_view<2> filter;
  any_mutable_view<1> skip;
};

template <class T>
struct fft_conv_backward_args : common_backward_args<fft_conv_args<T>, fft_conv_gradients> {
  view<const T, 3> d_y;
  view<T, 3> d_u;
  view<T, 3> d_pre_gate;
  view<T, 3> d_post_gate;
};

TILEWELD_END_NAMESPACE
