// The layers that more than one operator takes its weights from.
#pragma once

#include <tileweld/core/view.cuh>

TILEWELD_BEGIN_NAMESPACE

/// y = weight x + bias. For a weight stored [in, out], pass its `transposed()` view.
struct linear_weights {
  any_view<2> weight;  ///< [out, in]
  any_view<1> bias;    ///< [out]; optional
};

/// The scale and offset of a LayerNorm.
struct layer_norm_weights {
  any_view<1> weight;  ///< Optional; ones if absent.
  any_view<1> bias;    ///< Optional.
};

/// Later releases may append kinds.
enum class activation_kind {
  none,
  relu,
  leaky_relu,
  gelu,
  gelu_tanh,
  silu,
  tanh,
  sigmoid,
  softplus,
  elu,
  selu,
  gelu_sigmoid,  ///< x sigmoid(1.702 x), also known as QuickGELU
};

namespace detail {
inline constexpr activation_kind last_activation_kind = activation_kind::gelu_sigmoid;
}  // namespace detail

/// An elementwise function, as PyTorch defines it. Assign a kind, or `{activation_kind::leaky_relu, 0.1F}`.
struct activation {
  TILEWELD_HOST_DEVICE constexpr activation(activation_kind function = activation_kind::none, float slope = 0.01F)
      : kind(function), negative_slope(slope) {}

  activation_kind kind;
  float negative_slope;  ///< Of `leaky_relu` alone.
};

TILEWELD_END_NAMESPACE
