// What the FFT convolution is given, and the checks of it.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/fft_conv/tiles.cuh>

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
  /// Shorter lengths to prepare for. A call costs what the next prepared length does.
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

namespace detail::fft {

template <class T>
using real_t = sum_t<T>;

/// A depthwise convolution of a few taps: out[t] = bias + sum over k of taps[k] x[t + k - left].
template <class Real>
struct short_filter {
  const Real* taps = nullptr;  // [channels, size], dense; null for no filter
  const Real* bias = nullptr;  // [channels]; optional
  int size = 0;
  int left = 0;  // below size
};

/// One factor of the product before or after the long convolution. An absent one has no data.
template <class T>
struct operand {
  view<const T, 3> data;
  short_filter<real_t<T>> filter;

  TILEWELD_HOST_DEVICE bool present() const { return data.data() != nullptr; }
};

/// A call in full: y = post_gate second_post_gate conv(value pre_gate).
template <class T>
struct call {
  operand<T> value;
  operand<T> pre_gate;
  operand<T> post_gate;
  operand<T> second_post_gate;
  view<T, 3> y;
  view<const int, 1> lengths;

  TILEWELD_HOST_DEVICE index_t rows() const { return y.extent(0) * y.extent(1); }
  TILEWELD_HOST_DEVICE int length() const { return static_cast<int>(y.extent(2)); }
};

template <class T>
call<T> call_of(const fft_conv_args<T>& args) {
  return {{args.u, {}}, {args.pre_gate, {}}, {args.post_gate, {}}, {}, args.y, args.lengths};
}

/// The sizes that `create` fixes.
struct sizes {
  index_t channels = 0;
  index_t groups = 0;
  index_t taps = 0;
  index_t lead = 0;
  index_t max_length = 0;
  bool has_skip = false;
};

/// The taps that join two positions of a row of some length: `past` and `future` ones around the present one.
struct used_taps {
  int past;
  int future;
  index_t first;

  used_taps(const sizes& size, int length)
      : past(static_cast<int>(least<index_t>(size.taps - 1 - size.lead, length - 1))),
        future(static_cast<int>(least<index_t>(size.lead, length - 1))),
        first(size.lead - future) {}

  int count() const { return past + 1 + future; }
  any_view<2> of(const any_view<2>& filter) const { return filter.slice(1, first, count()); }
};

inline constexpr index_t max_rows = index_t{1} << 30;

inline sizes sizes_of(const fft_conv_weights& weights, const fft_conv_options& options) {
  const index_t groups = weights.filter.extent(0);
  return {options.channels == 0 ? groups : options.channels,
          groups,
          weights.filter.extent(1),
          options.lead,
          options.max_length,
          weights.skip.present()};
}

inline void check_weights(checker& check, const fft_conv_weights& weights, const sizes& size) {
  check.input("filter", weights.filter, {size.groups, size.taps});
  check.optional_input("skip", weights.skip, {size.channels});
  check.require(weights.skip.present() == size.has_skip, "skip is %s; the operator was created %s one",
                size.has_skip ? "missing" : "given", size.has_skip ? "with" : "without");
}

inline void check_creation(checker& check, const fft_conv_weights& weights, const fft_conv_options& options) {
  const sizes size = sizes_of(weights, options);
  check.require(size.groups >= 1 && size.taps >= 1, "filter is [%lld, %lld]; expected at least one filter of one tap",
                size.groups, size.taps);
  check.require(
      size.channels >= 1 && size.channels <= max_rows && size.channels % greatest<index_t>(size.groups, 1) == 0,
      "channels is %lld; expected a multiple of the %lld filters, up to 2^30", size.channels, size.groups);
  check.require(size.max_length >= 1 && size.max_length <= max_length, "max_length is %lld; expected 1 to %d",
                size.max_length, max_length);
  check.require(size.lead >= 0 && size.lead < size.taps, "lead is %lld; expected 0 to %lld, one of the filter's taps",
                size.lead, size.taps - 1);
  for (const index_t length : options.lengths) {
    check.require(length >= 1 && length <= size.max_length, "lengths holds %lld; expected 1 to max_length, %lld",
                  length, size.max_length);
  }
  check_weights(check, weights, size);
}

template <class T>
void check_extents(checker& check, const view<const T, 3>& u, const sizes& size) {
  check.require(u.extent(2) >= 0 && u.extent(2) <= size.max_length,
                "u has length %lld; the operator was created with max_length %lld", u.extent(2), size.max_length);
  check.require(u.extent(0) >= 0 && u.extent(0) <= max_rows / size.channels,
                "u has %lld samples of %lld channels; expected at most 2^30 rows", u.extent(0), size.channels);
}

template <class T>
void check_args(checker& check, const fft_conv_args<T>& args, const sizes& size) {
  const index_t shape[] = {args.u.extent(0), size.channels, args.u.extent(2)};
  check.input("u", args.u, {any_extent, size.channels, any_extent});
  check_extents(check, args.u, size);
  check.optional_input("pre_gate", args.pre_gate, shape);
  check.optional_input("post_gate", args.post_gate, shape);
  check.optional_input("lengths", args.lengths, {shape[0]});
  check.output("y", args.y, shape);
}

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
