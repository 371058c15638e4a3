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

struct layer_shape {
  int inputs = 0;
  int outputs = 0;
  int taps = 0;
  int dilation = 1;
  int left = 0;
  int right = 0;

  int reach() const { return dilation * (taps - 1); }
  /// The output's length less the input's.
  int growth() const { return left + right - reach(); }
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
    const index_t outputs = weights.weight.extent(0);
    const index_t inputs = weights.weight.extent(1);
    const index_t taps = weights.weight.extent(2);
    check.require(weights.weight.present(), "weight is missing; expected [out, in, taps]");
    check.require(least(least(outputs, inputs), taps) >= 1, "weight is [%lld, %lld, %lld]; expected no empty axis",
                  outputs, inputs, taps);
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
    TILEWELD_TRY(check.verdict());

    layer_shape made{static_cast<int>(inputs),
                     static_cast<int>(outputs),
                     static_cast<int>(taps),
                     taps == 1 ? 1 : static_cast<int>(options.dilation),
                     static_cast<int>(options.pad_left),
                     static_cast<int>(options.pad_right)};
    if (options.padding == conv_padding::same || options.padding == conv_padding::causal) {
      made.left = options.padding == conv_padding::same ? made.reach() / 2 : made.reach();
      made.right = made.reach() - made.left;
    }
    return problem{options, made};
  }

  void fields(field_list& list, const dilated_conv_weights& weights) const {
    list.input("weight", weights.weight, {shape.outputs, shape.inputs, shape.taps});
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
    const index_t length = args.x.extent(2) + shape.growth();
    list.output("y", args.y, {batch, shape.outputs, length}, {"residual"});
    list.optional_input("residual", args.residual, {batch, shape.outputs, any_extent});
    list.require(!args.residual.present() || args.residual.extent(2) >= length,
                 "residual has length %lld; expected at least y's %lld", args.residual.extent(2), length);
    list.require(layer.batch_statistics || !reports_statistics(args),
                 "mean or variance is given; expected neither without batch_statistics");
    list.optional_output("mean", args.mean, {shape.inputs});
    list.optional_output("variance", args.variance, {shape.inputs});
  }

  template <class T>
  bool is_empty(const dilated_conv_args<T>& args) const {
    return (args.x.extent(0) == 0 || args.x.extent(2) + shape.growth() == 0) && !reports_statistics(args);
  }

  void check_length(field_list& check, const char* name, index_t length) const {
    check.require(length + shape.growth() >= 0, "%s has length %lld; a reach of %d with this padding needs at least %d",
                  name, length, shape.reach(), -shape.growth());
    if (length + shape.left + shape.right <= max_padded_length) return;
    check.refuse(errc::unsupported, "%s has length %lld; the limit is %lld, padding included", name, length,
                 max_padded_length);
  }

 private:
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
