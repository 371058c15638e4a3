// The FFT convolution with its backward pass. See docs/training.md.
#pragma once

#include <tileweld/fft_conv/backward/types.cuh>
#include <tileweld/training/training.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::fft_conv::backward {
template <class T>
class engine;
}  // namespace detail::fft_conv::backward

template <class T>
struct fft_conv_traits {
  static_assert(detail::is_real<T>, "fft_conv_training takes float, __half, __nv_bfloat16 or double");
  using weights = fft_conv_weights;
  using options = fft_conv_options;
  using args = fft_conv_args<T>;
  using backward_args = fft_conv_backward_args<T>;
  using engine = detail::fft_conv::backward::engine<T>;
};

template <class T>
using fft_conv_training = training<fft_conv_traits<T>>;

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/fft_conv/backward/engine.cuh>
#endif
