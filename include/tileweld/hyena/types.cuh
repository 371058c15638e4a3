// The weights, options and arguments of the Hyena operator and of its mixer.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/core/options.cuh>
#include <tileweld/fft_conv/types.cuh>

#include <optional>
#include <variant>
#include <vector>

TILEWELD_BEGIN_NAMESPACE

/// How the value v and the gates g[0] to g[order - 1], each after its short filter, are mixed.
enum class hyena_form {
  /// One long filter: y = conv(v) g[0] ... g[order - 1]. Short filters are centred. The projection gives v first.
  base,
  /// HyenaDNA's: v = conv_i(v g[order - 1 - i]) for each of order - 1 long filters, then y = v g[0]. Short filters are
  /// causal. The projection gives v last.
  causal,
};

/// A depthwise convolution of a few taps, in PyTorch's order. Left empty, it passes its stream on unchanged.
struct hyena_short_filter {
  any_view<2> weight;  ///< [groups, taps]; each row serves channels / groups neighbouring channels
  any_view<1> bias;    ///< [groups]; optional
};

/// Generates taps as output(silu(hidden(t))), at `max_length` values of t spread evenly over [0, 1].
struct hyena_silu_filter {
  linear_weights hidden;  ///< [width, 1]
  linear_weights output;  ///< [groups, width]
};

/// Generates HyenaDNA's taps: the layers applied to a position's features, with sin(frequency x) after all but the
/// last, times exp(-time |decay|) + shift.
struct hyena_sine_filter {
  any_view<2> features;                ///< [positions, inputs]; the first `max_length` positions are used
  any_view<1> times;                   ///< [positions]
  std::vector<linear_weights> layers;  ///< [width, inputs], any number of [width, width], then [groups, width]
  any_view<1> frequency;               ///< [width]
  any_view<1> decay;                   ///< [groups]
  std::optional<double> shift;         ///< Required: checkpoints do not record it, and both 0 and 0.05 are in use.
};

/// Evo 2's long filter: tap t is the sum over the modes of residue exp(log_pole t). Its taps are never formed.
struct hyena_modal_filter {
  any_view<2> log_poles;  ///< [groups, modes]
  any_view<2> residues;   ///< [groups, modes]
};

/// A causal long filter. Each of its groups serves channels / groups neighbouring channels.
struct hyena_filter {
  /// A [groups, taps] view of any length, the network that generates them, or their modes.
  std::variant<any_view<2>, hyena_silu_filter, hyena_sine_filter, hyena_modal_filter> taps;
  any_view<1> skip;  ///< [channels]; optional. Adds skip times the convolution's input.
};

struct hyena_mixer_weights {
  hyena_short_filter value_filter;
  std::vector<hyena_short_filter> gate_filters;  ///< One for each gate: their number is the order, from 2.
  std::vector<hyena_filter> long_filters;        ///< One in the base form, order - 1 in the causal form.
};

struct hyena_weights {
  linear_weights in_proj;  ///< [(order + 1) channels, inputs]
  hyena_mixer_weights mixer;
  linear_weights out_proj;  ///< [outputs, channels]
};

struct hyena_options : common_options {
  hyena_form form = hyena_form::base;
  /// The longest input, up to 2^22. Required. A shorter input uses a prefix of each long filter.
  index_t max_length = 0;
  /// These two are as in `fft_conv_options`.
  std::vector<index_t> lengths;
  bool use_cufft = true;
  /// Prepares for calls that start from a state or return one. `max_length` is then the longest such call.
  bool stateful = false;
};

struct hyena_mixer_options : hyena_options {
  /// Of each stream. 0 means the most groups that any filter has.
  index_t channels = 0;
};

/// The type of a state: float, or double for double.
template <class T>
using hyena_state_t = detail::sum_t<T>;

/// The last three fields need `options.stateful`. A state is [batch, channels, `state_size()`], and zeros stand for no
/// past. `final_state` may be the same view as `initial_state`.
template <class T>
struct hyena_args {
  view<const T, 3> x;  ///< [batch, length, inputs]
  view<T, 3> y;        ///< [batch, length, outputs]; may be the same view as x
  view<const hyena_state_t<T>, 3> initial_state = {};
  view<hyena_state_t<T>, 3> final_state = {};
  view<const int, 1> lengths = {};  ///< [batch]; optional, clamped to [0, length]. A sample's state stops there.
};

/// The last three fields are those of `hyena_args`.
template <class T>
struct hyena_mixer_args {
  view<const T, 3> value;               ///< [batch, channels, length]
  std::vector<view<const T, 3>> gates;  ///< like value; one for each gate filter
  view<T, 3> y;                         ///< like value
  view<const hyena_state_t<T>, 3> initial_state = {};
  view<hyena_state_t<T>, 3> final_state = {};
  view<const int, 1> lengths = {};
};

/// Fixed tiles for `hyena` and `hyena_mixer`. Derive from it and redeclare what should differ.
struct hyena_tiles : fft_conv_tiles {
  /// The width of the plain projections' tiles on the Hopper path: 64, 128 or 256.
  static constexpr int projection_columns = 256;
  /// Whether to compile the Hopper kernel that filters and gates in the in-projection.
  static constexpr bool gating_projection = true;
};

TILEWELD_END_NAMESPACE
