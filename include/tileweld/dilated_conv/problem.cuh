// The sizes of one block, and the checks of its weights and arguments.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/dilated_conv/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

// Within these limits a time step fits an int, even in a tile that overhangs the sequence.
inline constexpr index_t max_channels = index_t{1} << 18;
inline constexpr index_t max_taps = index_t{1} << 14;
inline constexpr index_t max_dilation = index_t{1} << 20;
inline constexpr index_t max_reach = index_t{1} << 28;  // and the most padding on a side
inline constexpr index_t max_padded_length = index_t{1} << 30;
inline constexpr index_t max_batch = index_t{1} << 30;

/// From a length to that of a convolution's result, or 0 where it is too short for one.
struct resampling {
  int upsample = 1;
  int stride = 1;
  index_t growth = 0;

  TILEWELD_HOST_DEVICE index_t of(index_t length) const {
    return ceil_div(greatest<index_t>(length * upsample + growth, 0), stride);
  }
};

struct layer_shape {
  int inputs = 0;
  int outputs = 0;
  int taps = 0;
  int dilation = 1;
  int left = 0;
  int right = 0;
  int stride = 1;
  int upsample = 1;
  bool is_gated = false;

  bool is_transposed() const { return upsample > 1; }
  bool resamples() const { return is_transposed() || stride > 1; }
  int reach() const { return is_transposed() ? taps - upsample : dilation * (taps - 1); }
  /// The output's length less the input's, after `upsample` and before `stride`.
  int growth() const { return is_transposed() ? reach() - left - right : left + right - reach(); }
  resampling rule() const { return {upsample, stride, growth()}; }
  index_t length_after(index_t length) const { return rule().of(length); }
  /// Of a transposed convolution before its ends are cut, in whole runs of `upsample` steps.
  index_t uncut_length(index_t length) const { return (length + ceil_div(taps, upsample) - 1) * upsample; }
  int result_channels() const { return is_gated ? outputs / 2 : outputs; }
};

inline void norm_fields(field_list& list, const field_name& name, const batch_norm_weights& norm, index_t channels) {
  list.optional_input(name / "weight", norm.weight, {channels});
  list.optional_input(name / "bias", norm.bias, {channels});
  if (!norm.mean.present() && !norm.variance.present()) return;
  list.input(name / "mean", norm.mean, {channels});
  list.input(name / "variance", norm.variance, {channels});
}

template <class T>
void input_fields(field_list& list, const view<const T, 3>& x, const view<const int, 1>& lengths, index_t channels) {
  list.input("x", x, {any_extent, channels, any_extent});
  list.size("the batch of x", x.extent(0), 0, max_batch);
  list.optional_input("lengths", lengths, {x.extent(0)});
}

struct problem {
  dilated_conv_layer layer;
  layer_shape shape;

  /// `check` may have entered a stage of a stack.
  static result<problem> of(const dilated_conv_weights& weights, const dilated_conv_layer& options,
                            field_list check = {}) {
    const bool is_transposed = options.upsample > 1;
    const index_t outputs = weights.weight.extent(is_transposed ? 1 : 0);
    const index_t inputs = weights.weight.extent(is_transposed ? 0 : 1);
    const index_t taps = weights.weight.extent(2);
    check.require(weights.weight.present(), "weight is missing; expected [out, in, taps]");
    check.require(least(least(outputs, inputs), taps) >= 1, "weight is [%lld, %lld, %lld]; expected no empty axis",
                  weights.weight.extent(0), weights.weight.extent(1), taps);
    check.size("the number of channels of weight", greatest(outputs, inputs), 1, max_channels);
    check.size("the number of taps of weight", taps, 1, max_taps);
    check.size("dilation", options.dilation, 1, max_dilation);
    check.require(options.padding >= conv_padding::same && options.padding <= conv_padding::custom,
                  "padding is %d; expected a conv_padding", static_cast<int>(options.padding));
    check.require(options.padding == conv_padding::custom || (options.pad_left == 0 && options.pad_right == 0),
                  "pad_left and pad_right are %lld and %lld; expected 0 without conv_padding::custom", options.pad_left,
                  options.pad_right);
    check.size("pad_left", options.pad_left, 0, max_reach);
    check.size("pad_right", options.pad_right, 0, max_reach);
    check.require(std::isfinite(options.epsilon) && options.epsilon >= 0,
                  "epsilon is %g; expected a finite number, 0 or more", options.epsilon);
    check.function("before", options.before);
    check.function("after", options.after);
    check.function("last", options.last);
    if (!check.failed()) check.size("dilation * (taps - 1)", options.dilation * (taps - 1), 0, max_reach);
    check.require(!options.gate || (options.after.kind == activation_kind::none && outputs % 2 == 0),
                  "gate is set; expected no after, and an even number of outputs, not %lld", outputs);
    check_resampling(check, options, inputs, outputs, taps);
    TILEWELD_TRY(check.verdict());

    layer_shape made{static_cast<int>(inputs),
                     static_cast<int>(outputs),
                     static_cast<int>(taps),
                     taps == 1 ? 1 : static_cast<int>(options.dilation),
                     static_cast<int>(options.pad_left),
                     static_cast<int>(options.pad_right),
                     static_cast<int>(options.stride),
                     static_cast<int>(options.upsample),
                     options.gate};
    if (options.padding == conv_padding::same || options.padding == conv_padding::causal) {
      made.left = options.padding == conv_padding::same ? made.reach() / 2 : is_transposed ? 0 : made.reach();
      made.right = made.reach() - made.left;
    }
    return problem{options, made};
  }

  void fields(field_list& list, const dilated_conv_weights& weights) const {
    const bool swaps = shape.is_transposed();
    list.input("weight", weights.weight,
               {swaps ? shape.inputs : shape.outputs, swaps ? shape.outputs : shape.inputs, shape.taps});
    list.optional_input("bias", weights.bias, {shape.outputs});
    list.require(!layer.batch_statistics || (!weights.norm.mean.present() && !weights.norm.variance.present()),
                 "norm has a mean or a variance; expected neither with batch_statistics");
    norm_fields(list, "norm", weights.norm, shape.inputs);
    norm_fields(list, "norm_after", weights.norm_after, shape.outputs);
  }

  template <class T>
  void fields(field_list& list, const dilated_conv_args<T>& args) const {
    input_fields(list, args.x, args.lengths, shape.inputs);
    if (list.failed()) return;
    check_length(list, "x", args.x.extent(2));
    const index_t batch = args.x.extent(0);
    const index_t length = shape.length_after(args.x.extent(2));
    check_result(list, batch, args.x.extent(2));
    list.output("y", args.y, {batch, shape.result_channels(), length}, {"residual"});
    list.optional_input("sample_bias", args.sample_bias, {batch, shape.outputs});
    list.optional_input("residual", args.residual, {batch, shape.result_channels(), any_extent});
    list.require(!args.residual.present() || args.residual.extent(2) >= length,
                 "residual has length %lld; expected at least y's %lld", args.residual.extent(2), length);
    list.require(layer.batch_statistics || !reports_statistics(args),
                 "mean or variance is given; expected neither without batch_statistics");
    list.optional_output("mean", args.mean, {shape.inputs});
    list.optional_output("variance", args.variance, {shape.inputs});
  }

  template <class T>
  bool is_empty(const dilated_conv_args<T>& args) const {
    return (args.x.extent(0) == 0 || shape.length_after(args.x.extent(2)) == 0) && !reports_statistics(args);
  }

  void check_length(field_list& check, const char* name, index_t length) const {
    check.require(length * shape.upsample + shape.growth() >= 0,
                  "%s has length %lld; a reach of %d with this padding needs at least %d", name, length, shape.reach(),
                  ceil_div(-shape.growth(), shape.upsample));
    if ((shape.is_transposed() ? shape.uncut_length(length) : length + shape.left + shape.right) <= max_padded_length)
      return;
    check.refuse(errc::unsupported, "%s has length %lld; the limit is %lld, padding and upsample included", name,
                 length, max_padded_length);
  }

  /// The workspace may have to hold it.
  void check_result(field_list& check, index_t batch, index_t length) const {
    const index_t steps = shape.is_transposed() ? shape.uncut_length(length) : shape.length_after(length);
    if (static_cast<double>(batch) * shape.outputs * static_cast<double>(steps) >
        static_cast<double>(footprint::max_elements)) {
      check.refuse(errc::unsupported, "the result has more than 2^40 elements");
    }
  }

 private:
  static void check_resampling(field_list& check, const dilated_conv_layer& options, index_t inputs, index_t outputs,
                               index_t taps) {
    check.size("stride", options.stride, 1, max_dilation);
    check.size("upsample", options.upsample, 1, max_taps);
    if (check.failed() || options.stride * options.upsample == 1) return;
    if (options.batch_statistics) check.refuse(errc::unsupported, "batch_statistics takes no stride or upsample");
    if (options.upsample == 1)
      return check.size("with a stride, taps times input channels", taps * inputs, 1, max_channels);
    check.size("upsample times output channels", options.upsample * outputs, 1, max_channels);
    if (options.stride > 1 || options.dilation > 1 || taps < options.upsample) {
      check.refuse(errc::unsupported, "upsample is %lld; it takes at least as many taps, and no stride or dilation",
                   options.upsample);
    }
  }

  template <class T>
  static bool reports_statistics(const dilated_conv_args<T>& args) {
    return args.mean.present() || args.variance.present();
  }
};

/// The middle `length` steps of a residual, which may be absent.
template <class T>
view<T, 3> cropped(const view<T, 3>& residual, index_t length) {
  return residual.present() ? residual.slice(2, (residual.extent(2) - length) / 2, length) : residual;
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
