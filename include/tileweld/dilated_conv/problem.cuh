// The sizes of one block, and the checks of its weights and arguments.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/dilated_conv/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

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

inline void check_norm(checker& check, const std::string& name, const batch_norm_weights& norm, index_t channels) {
  check.optional_input((name + ".weight").c_str(), norm.weight, {channels});
  check.optional_input((name + ".bias").c_str(), norm.bias, {channels});
  if (!norm.mean.present() && !norm.variance.present()) return;
  check.input((name + ".mean").c_str(), norm.mean, {channels});
  check.input((name + ".variance").c_str(), norm.variance, {channels});
}

inline void check_weights(checker& check, const dilated_conv_weights& weights, const dilated_conv_layer& layer,
                          const layer_shape& shape) {
  check.input("weight", weights.weight, {index_t{shape.outputs}, index_t{shape.inputs}, index_t{shape.taps}});
  check.optional_input("bias", weights.bias, {weights.weight.extent(0)});
  check.require(!layer.batch_statistics || (!weights.norm.mean.present() && !weights.norm.variance.present()),
                "norm has a mean or a variance; expected neither with batch_statistics");
  check_norm(check, "norm", weights.norm, weights.weight.extent(1));
  check_norm(check, "norm_after", weights.norm_after, weights.weight.extent(0));
}

inline result<layer_shape> check_layer(checker& check, const dilated_conv_weights& weights,
                                       const dilated_conv_layer& layer) {
  const index_t outputs = weights.weight.extent(0);
  const index_t inputs = weights.weight.extent(1);
  const index_t taps = weights.weight.extent(2);
  check.require(weights.weight.present(), "weight is missing; expected [out, in, taps]");
  check.require(
      least(outputs, inputs) >= 1 && greatest(outputs, inputs) <= max_channels && taps >= 1 && taps <= max_taps,
      "weight is [%lld, %lld, %lld]; expected 1 to %lld channels and 1 to %lld taps", outputs, inputs, taps,
      max_channels, max_taps);
  layer_shape shape{static_cast<int>(inputs), static_cast<int>(outputs), static_cast<int>(taps)};
  check_weights(check, weights, layer, shape);
  check.require(layer.dilation >= 1 && layer.dilation <= max_dilation, "dilation is %lld; expected 1 to %lld",
                layer.dilation, max_dilation);
  check.require(layer.padding >= conv_padding::same && layer.padding <= conv_padding::custom,
                "padding is %d; expected a conv_padding", static_cast<int>(layer.padding));
  const index_t most_padding = layer.padding == conv_padding::custom ? max_reach : 0;
  check.require(
      least(layer.pad_left, layer.pad_right) >= 0 && greatest(layer.pad_left, layer.pad_right) <= most_padding,
      "pad_left and pad_right are %lld and %lld; expected 0 to %lld with conv_padding::custom, else 0", layer.pad_left,
      layer.pad_right, max_reach);
  check.require(std::isfinite(layer.epsilon) && layer.epsilon >= 0,
                "epsilon is %g; expected a finite number, 0 or more", layer.epsilon);
  check.function("before", layer.before);
  check.function("after", layer.after);
  check.function("last", layer.last);
  TILEWELD_TRY(check.verdict());

  const index_t reach = layer.dilation * (taps - 1);
  check.require(reach <= max_reach, "dilation * (taps - 1) is %lld; expected at most %lld", reach, max_reach);
  TILEWELD_TRY(check.verdict());

  shape.dilation = taps == 1 ? 1 : static_cast<int>(layer.dilation);
  shape.left = static_cast<int>(layer.pad_left);
  shape.right = static_cast<int>(layer.pad_right);
  if (layer.padding == conv_padding::same || layer.padding == conv_padding::causal) {
    shape.left = layer.padding == conv_padding::same ? shape.reach() / 2 : shape.reach();
    shape.right = shape.reach() - shape.left;
  }
  return shape;
}

/// The input and its lengths. After it, the input's extents are safe to compute with.
template <class T>
status check_input(checker& check, const view<const T, 3>& x, const view<const int, 1>& lengths, index_t channels) {
  check.input("x", x, {any_extent, channels, any_extent});
  check.require(x.extent(0) <= max_batch, "x has a batch of %lld; expected at most %lld", x.extent(0), max_batch);
  check.optional_input("lengths", lengths, {x.extent(0)});
  return check.verdict();
}

inline void check_length(checker& check, const char* name, index_t length, const layer_shape& shape) {
  check.require(length + shape.growth() >= 0, "%s has length %lld; a reach of %d with this padding needs at least %d",
                name, length, shape.reach(), -shape.growth());
  check.require(length + shape.left + shape.right <= max_padded_length,
                "%s has length %lld; expected at most %lld, padding included", name, length, max_padded_length);
}

template <class T>
status check_call(checker& check, const layer_shape& shape, const dilated_conv_layer& layer,
                  const dilated_conv_args<T>& args) {
  TILEWELD_TRY(check_input(check, args.x, args.lengths, shape.inputs));
  check_length(check, "x", args.x.extent(2), shape);
  const index_t batch = args.x.extent(0);
  const index_t length = args.x.extent(2) + shape.growth();
  check.output("y", args.y, {batch, shape.outputs, length});
  check.optional_input("residual", args.residual, {batch, shape.outputs, any_extent});
  check.require(!args.residual.present() || args.residual.extent(2) >= length,
                "residual has length %lld; expected at least y's %lld", args.residual.extent(2), length);
  check.allow_in_place("y", "residual");
  check.require(layer.batch_statistics || (!args.mean.present() && !args.variance.present()),
                "mean or variance is given; expected neither without batch_statistics");
  check.optional_output("mean", args.mean, {shape.inputs});
  check.optional_output("variance", args.variance, {shape.inputs});
  return check.verdict();
}

/// The middle `length` steps of a residual, which may be absent.
template <class T>
view<T, 3> cropped(const view<T, 3>& residual, index_t length) {
  return residual.present() ? residual.slice(2, (residual.extent(2) - length) / 2, length) : residual;
}

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
