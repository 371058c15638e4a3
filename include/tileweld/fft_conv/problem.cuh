// The sizes of an FFT convolution and the checks of its arguments, shared with the reference and with Hyena.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/fft_conv/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int max_length = 1 << 22;
inline constexpr int max_direct_taps = fft_conv_tiles::direct_taps;
inline constexpr index_t max_rows = index_t{1} << 30;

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
  short_filter<sum_t<T>> filter;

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

inline void check_lengths(field_list& check, index_t longest, const std::vector<index_t>& shorter) {
  check.size("max_length", longest, 1, max_length);
  for (const index_t length : shorter) {
    check.require(length >= 1 && length <= longest, "lengths holds %lld; expected 1 to max_length, %lld", length,
                  longest);
  }
}

/// For a tensor that has been listed.
inline void check_rows(field_list& check, const char* name, index_t batch, index_t channels, index_t length,
                       index_t longest) {
  check.require(length <= longest, "%s has length %lld; the operator was created with max_length %lld", name, length,
                longest);
  if (batch <= max_rows / channels) return;
  check.refuse(errc::unsupported, "%s has %lld samples of %lld channels; the limit is 2^30 rows", name, batch,
               channels);
}

struct problem : sizes {
  static result<problem> of(const fft_conv_weights& weights, const fft_conv_options& options) {
    const index_t filters = weights.filter.extent(0);
    const problem made{{options.channels == 0 ? filters : options.channels, filters, weights.filter.extent(1),
                        options.lead, options.max_length, weights.skip.present()}};
    field_list check;
    check.require(made.groups >= 1 && made.taps >= 1, "filter is [%lld, %lld]; expected at least one filter of one tap",
                  made.groups, made.taps);
    check.size("channels", made.channels, 1, max_rows);
    TILEWELD_TRY(check.verdict());
    check.require(made.channels % made.groups == 0, "channels is %lld; expected a multiple of the %lld filters",
                  made.channels, made.groups);
    check.require(made.lead >= 0 && made.lead < made.taps, "lead is %lld; expected 0 to %lld, one of the filter's taps",
                  made.lead, made.taps - 1);
    check_lengths(check, options.max_length, options.lengths);
    TILEWELD_TRY(check.verdict());
    return made;
  }

  void fields(field_list& list, const fft_conv_weights& weights) const {
    list.input("filter", weights.filter, {groups, taps});
    list.fixed_optional_input("skip", weights.skip, {channels}, has_skip);
  }

  template <class T>
  void fields(field_list& list, const fft_conv_args<T>& args) const {
    const index_t shape[] = {args.u.extent(0), channels, args.u.extent(2)};
    list.input("u", args.u, {any_extent, channels, any_extent});
    check_rows(list, "u", shape[0], channels, shape[2], max_length);
    list.optional_input("pre_gate", args.pre_gate, shape);
    list.optional_input("post_gate", args.post_gate, shape);
    list.optional_input("lengths", args.lengths, {shape[0]});
    list.output("y", args.y, shape);
  }

  template <class T>
  static bool is_empty(const fft_conv_args<T>& args) {
    return args.u.size() == 0;
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
