// The range of gradients, and the derivatives of the activations.
#pragma once

#include <tileweld/tile/activation.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// Gradients span far more than activations do, and a loss scale multiplies them, so no bound from the weights covers
/// them. Between a call's own tensors they therefore keep float's range: they are stored and multiplied in this type,
/// and so is whatever they are multiplied by. Nothing is scaled, and an infinity stays non-finite.
template <class T>
using gradient_t = std::conditional_t<std::is_same_v<T, __half>, float, T>;

template <class Real>
struct value_and_slope {
  Real value;
  Real slope;
};

/// x sigmoid(logit), where `growth` is x times the logit's slope.
template <class Real>
TILEWELD_DEVICE value_and_slope<Real> gated(Real x, Real logit, Real growth) {
  const Real open = sigmoid<accuracy::full>(logit);
  return {x * open, open + open * (1 - open) * growth};
}

/// The slope does not cancel where the gate is wide open.
template <class Real>
TILEWELD_DEVICE value_and_slope<Real> sigmoid_and_slope(Real x) {
  const Real lesser = sigmoid<accuracy::full>(-::fabs(x));
  return {x < 0 ? lesser : 1 - lesser, lesser * (1 - lesser)};
}

/// Not inlined: a kernel would hold all kinds once for every element. At a kink, the slope is the left one.
template <class Real>
__device__ __noinline__ value_and_slope<Real> differentiate_any(activation function, Real x) {
  using kind = activation_kind;
  Real value[] = {x};
  activate_each<accuracy::full>(function, value);
  const auto constant = [](double number) { return static_cast<Real>(number); };
  switch (function.kind) {
    case kind::relu:
      return {value[0], constant(x <= 0 ? 0 : 1)};
    case kind::silu:
      return gated(x, x, x);
    case kind::leaky_relu:
      return {value[0], x > 0 ? 1 : function.negative_slope};
    case kind::gelu:
      return {value[0], normal_cdf(x) + x * constant(0.39894228040143268) * ::exp(-x * x / 2)};
    case kind::gelu_tanh: {
      const Real linear = constant(2 * 0.79788456080286536) * x;
      const Real cubic = constant(0.044715) * linear * x * x;
      return gated(x, linear + cubic, linear + 3 * cubic);
    }
    case kind::gelu_sigmoid:
      return gated(x, constant(1.702) * x, constant(1.702) * x);
    case kind::tanh:
      return {value[0], 4 * sigmoid_and_slope(2 * x).slope};
    case kind::sigmoid:
      return sigmoid_and_slope(x);
    case kind::softplus:
      return {value[0], sigmoid<accuracy::full>(x)};
    case kind::elu:
      return {value[0], x > 0 ? 1 : ::exp(x)};
    case kind::selu:
      return {value[0], constant(1.0507009873554805) * (x > 0 ? 1 : constant(1.6732632423543772) * ::exp(x))};
    default:
      return {x, 1};
  }
}

/// Activates `values` in place, and gives the slope at each. `Short` takes only the ReLU, the leaky one and none, and
/// spares the caller the registers of a call.
template <bool Short = false, class Real, int Count>
TILEWELD_DEVICE void differentiate(const activation& function, Real (&values)[Count], Real (&slopes)[Count]) {
  const auto apply = [&](const auto& each) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const value_and_slope<Real> at = each(values[i]);
      values[i] = at.value;
      slopes[i] = at.slope;
    }
  };
  if (function.kind == activation_kind::none) {
    apply([](Real x) { return value_and_slope<Real>{x, 1}; });
  } else if (function.kind == activation_kind::relu) {
    apply([](Real x) { return x <= 0 ? value_and_slope<Real>{0, 0} : value_and_slope<Real>{x, 1}; });
  } else if constexpr (Short) {
    const Real lower = function.negative_slope;
    apply([&](Real x) { return x > 0 ? value_and_slope<Real>{x, 1} : value_and_slope<Real>{lower * x, lower}; });
  } else if (function.kind == activation_kind::silu) {
    apply([](Real x) { return gated(x, x, x); });
  } else {
    apply([&](Real x) { return differentiate_any(function, x); });
  }
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
