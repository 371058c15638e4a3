// The weights, options, arguments and tiles of the FFT convolution.
#pragma once

#include <tileweld/core/options.cuh>
#include <tileweld/core/view.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE

struct fft_conv_weights {
  any_view<2> filter;  ///< [groups, taps]; each filter serves channels / groups neighbouring channels
  any_view<1> skip;    ///< [channels]; optional
};

struct fft_conv_options : common_options {
  /// The longest input, up to 2^22. Required.
  index_t max_length = 0;
  /// 0 means one for each filter.
  index_t channels = 0;
  /// The taps that lie in the future: 0 is causal, taps / 2 is centred.
  index_t lead = 0;
  /// Shorter lengths to prepare for. A call costs what the next prepared length does. None means every half of the one
  /// before, which at most doubles the memory held; `max_length` alone saves that.
  std::vector<index_t> lengths;
  /// Lets cuFFT, where it is installed, make the spectra and transform `double`. Otherwise the library's kernels do.
  bool use_cufft = true;
};

/// y[t] = post_gate[t] (sum over k of filter[k] w[t + lead - k] + skip w[t]), with w = u pre_gate, zero outside the
/// row.
template <class T>
struct fft_conv_args {
  view<const T, 3> u;          ///< [batch, channels, length]
  view<const T, 3> pre_gate;   ///< like u; optional
  view<const T, 3> post_gate;  ///< like u; optional
  view<T, 3> y;                ///< like u
  view<const int, 1> lengths;  ///< [batch]; optional. Past its length a sample is not read, and y is 0.
};

/// Where `fft_conv` changes from one kernel to the next. Derive from it and redeclare what should differ.
struct fft_conv_tiles {
  /// The longest transform that stays in one block's shared memory, as far as the card allows: from 8192.
  static constexpr int block_points = 65536;
  /// The longest filter that is applied directly, with no transform: 0 to 128.
  static constexpr int direct_taps = 128;
  /// Whether to compile the kernels for rows that no block can hold. Without them, `create` refuses such a length.
  static constexpr bool long_rows = true;
  /// Whether to compile the kernels in float that serve only rows of 2560 points and fewer. Without them a row takes a
  /// multiple of 1024 points, from 2048.
  static constexpr bool small_transforms = true;
  /// Whether to compile the transform in fp16. Without it, `tf32` and `bf16` compute as `fp32` does.
  static constexpr bool reduced_precision = true;
};

TILEWELD_END_NAMESPACE
