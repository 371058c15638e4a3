// The weights, options and arguments of dilated_conv and dilated_conv_stack.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/core/options.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE

/// (x - mean) / sqrt(variance + epsilon) * weight + bias, channel by channel. Every field is optional, but `mean` and
/// `variance` come together; without them nothing is divided.
struct batch_norm_weights {
  any_view<1> weight;
  any_view<1> bias;
  any_view<1> mean;
  any_view<1> variance;
};

struct dilated_conv_weights {
  batch_norm_weights norm;        ///< [in]; on the input
  any_view<3> weight;             ///< [out, in, taps]; with `upsample`, [in, out, taps]
  any_view<1> bias;               ///< [out]; optional
  batch_norm_weights norm_after;  ///< [out]; on the convolution's result, before `after`
};

/// The zeros around the activated input. The reach is dilation * (taps - 1).
///
/// With `upsample` it is the steps that are cut from the result's ends, and the reach is taps - upsample. `causal` then
/// cuts all on the right.
enum class conv_padding {
  same,    ///< Half of the reach on the left, rounded down, and the rest on the right.
  causal,  ///< All of the reach on the left.
  valid,   ///< None: the output is shorter by the reach.
  custom,  ///< `pad_left` and `pad_right`.
};

/// What one block computes: last(after(norm_after(conv(pad(before(norm(x)))))) + residual).
struct dilated_conv_layer {
  index_t dilation = 1;
  conv_padding padding = conv_padding::same;
  index_t pad_left = 0;   ///< With `conv_padding::custom` alone.
  index_t pad_right = 0;  ///< With `conv_padding::custom` alone.
  activation before = activation_kind::relu;
  activation after = activation_kind::none;
  activation last = activation_kind::none;
  double epsilon = 1e-5;  ///< Of both norms.
  /// `norm` takes its mean and variance from the batch, as in training. Leave those two weights out.
  bool batch_statistics = false;
  index_t stride = 1;    ///< Keeps every stride-th step of the convolution, from the first.
  index_t upsample = 1;  ///< Above 1, the convolution is a transposed one of this stride.
  bool gate = false;  ///< In the place of `after`: tanh of the first half of the channels times sigmoid of the second.
};

struct dilated_conv_options : common_options, dilated_conv_layer {};

/// Tensors are [batch, channels, length] with any strides. For channels last, which is the fastest, pass
/// `view(x, batch, length, channels).transposed()`.
template <class T>
struct dilated_conv_args {
  view<const T, 3> x;
  view<T, 3> y;                  ///< It may be `residual`, but not `x`.
  view<const T, 3> residual;     ///< Optional; `x` in the base form. One longer than `y` is cropped to its middle.
  view<const int, 1> lengths;    ///< Optional; [batch], on the device. Past a sample's end, y is zero.
  any_mutable_view<1> mean;      ///< Optional, with `batch_statistics`; [in].
  any_mutable_view<1> variance;  ///< Optional, with `batch_statistics`; [in], not corrected for bias.
  any_view<2> sample_bias = {};  ///< Optional; [batch, out]. It is added before `after` or the gate.
};

/// One block of a stack, and its connections. A source is the index of an earlier stage, or one of the constants.
struct dilated_conv_stage : dilated_conv_layer {
  static constexpr int none = -1;
  static constexpr int stack_input = -2;
  static constexpr int previous = -3;  ///< The stage before this one; for the first, the stack's input.

  dilated_conv_weights weights;
  int input = previous;
  int residual = none;
  int output = none;        ///< Which of the call's `outputs` receives the result, if any.
  double output_scale = 1;  ///< Multiplies what `output` receives. Later stages read the result unscaled.
  bool accumulate = false;  ///< Adds to what `output` holds.
  int sample_bias = none;   ///< Which of the call's `sample_biases` it adds, if any.
  double scale = 1;         ///< The stage's result is `scale` times the block's,
  int addend = none;        ///< plus this source, which has its shape.
};

struct dilated_conv_stack_options : common_options {};

template <class T>
struct dilated_conv_stack_args {
  view<const T, 3> x;                           ///< [batch, channels, length] with any strides
  std::vector<view<T, 3>> outputs;              ///< One for each index that the stages name.
  view<const int, 1> lengths;                   ///< Optional; [batch], on the device, of `x`.
  std::vector<any_view<2>> sample_biases = {};  ///< [batch, out]; one for each index that the stages name.
};

/// Derive from this and hide a field to fix the tiles, which also compiles fewer kernels.
struct dilated_conv_tiles {
  /// The output channels of one tile: 32, 64, 96 or 128. The portable path and the fp32 mode use at most 64.
  static constexpr int channels = 32;
};

TILEWELD_END_NAMESPACE
