#include "dilated_conv/plain.hpp"

#include <tileweld/reference/dilated_conv.cuh>

#include <algorithm>
#include <cmath>

#include "support/stretches.hpp"

namespace conv_test {
namespace {

using tw::reference::detail::for_each_element;

/// Of rounding numbers near `value` to a type.
double rounding_error(tw::element_type type, double value) {
  constexpr double smallest_half_step = 0x1p-24;
  constexpr double smallest_normal_float = 0x1p-126;  // below which the card's approximations give 0
  const int fraction_bits = type == tw::element_type::float16    ? 10
                            : type == tw::element_type::bfloat16 ? 7
                            : type == tw::element_type::float32  ? 23
                                                                 : 52;
  if (value == 0) return 0;
  if (!std::isfinite(support::rounded_to(type, value))) return std::nan("");
  const double step = std::ldexp(1, std::ilogb(value) - fraction_bits);
  return std::max(step, type == tw::element_type::float16 ? smallest_half_step : smallest_normal_float) / std::sqrt(12);
}

double norm_of(double a, double b) { return std::sqrt(a * a + b * b); }

double value_or(const tw::any_view<1>& given, index_t at, double absent) {
  return given.present() ? given.load<double>(at) : absent;
}

}  // namespace

tw::element_type plain_layers::arithmetic_type() const {
  return type_ == tw::element_type::float64 ? type_ : tw::element_type::float32;
}

template <class Element>
plain_tensor plain_layers::rounded(index_t batch, index_t channels, index_t length, const Element& element) {
  const plain_tensor y{cpu_.poisoned({batch, channels, length}), cpu_.poisoned({batch, channels, length})};
  for_each_element(y.value, [&](index_t b, index_t c, index_t t) {
    const number made = element(b, c, t);
    const bool is_exact = made.error == 0 && support::rounded_to(type_, made.value) == made.value;
    y.value(b, c, t) = made.value;
    y.error(b, c, t) = is_exact ? 0 : norm_of(made.error, rounding_error(type_, made.value));
  });
  return y;
}

plain_tensor plain_layers::input(const tw::view<const double, 3>& x) {
  if (!x.present()) return {};
  return rounded(x.extent(0), x.extent(1), x.extent(2),
                 [&](index_t b, index_t c, index_t t) { return number{x(b, c, t), 0}; });
}

plain_tensor plain_layers::batch_norm(const plain_tensor& x, const tw::batch_norm_weights& norm, double epsilon) {
  if (!norm.weight.present() && !norm.bias.present() && !norm.mean.present()) return x;
  return rounded(x.value.extent(0), x.value.extent(1), x.value.extent(2), [&](index_t b, index_t c, index_t t) {
    const double spread = norm.variance.present() ? std::sqrt(norm.variance.load<double>(c) + epsilon) : 1;
    const double scale = value_or(norm.weight, c, 1) / spread;
    const double mean = value_or(norm.mean, c, 0);
    const double scaled = (x.value(b, c, t) - mean) * scale;
    // A batch's mean is not exact even in double.
    const double mean_error = norm_of(support::rounded_to(arithmetic_type(), mean) - mean,
                                      2 * rounding_error(tw::element_type::float64, mean));
    const double centred_error = norm_of(x.error(b, c, t), mean_error);
    constexpr double roundings = 4;  // a difference, a root and two products
    return number{scaled + value_or(norm.bias, c, 0),
                  norm_of(centred_error * scale, std::sqrt(roundings) * rounding_error(arithmetic_type(), scaled))};
  });
}

plain_tensor plain_layers::map(const plain_tensor& x, const std::function<double(double)>& function) {
  constexpr double reach = 8;  // as far as the rule lets an input err, which may be across a kink
  return rounded(x.value.extent(0), x.value.extent(1), x.value.extent(2), [&](index_t b, index_t c, index_t t) {
    const double value = function(x.value(b, c, t));
    const auto change = [&](double by) { return std::abs(function(x.value(b, c, t) + by * x.error(b, c, t)) - value); };
    return number{value, std::max(change(reach), change(-reach)) / reach};
  });
}

plain_tensor plain_layers::conv1d(const plain_tensor& x, const tw::any_view<3>& weight, const tw::any_view<1>& bias,
                                  index_t dilation, index_t left, index_t right) {
  const double tf32_error = type_ == tw::element_type::float32 && mode_ != tw::precision::fp32 ? 0x1p-10 / 5 : 0;
  const double sum_error = rounding_error(arithmetic_type(), 1) / std::sqrt(2);  // relative, in the mean
  const index_t length = x.value.extent(2);
  const index_t taps = weight.extent(2);
  const auto element = [&](index_t b, index_t output, index_t t) {
    double sum = 0;
    double variance = 0;
    for (index_t c = 0; c < weight.extent(1); ++c) {
      for (index_t k = 0; k < taps; ++k) {
        const index_t from = t + k * dilation - left;
        if (from < 0 || from >= length) continue;
        const double w = weight.load<double>(output, c, k);
        const double term = w * x.value(b, c, from);
        const double inherited = w * x.error(b, c, from);
        sum += term;
        variance +=
            inherited * inherited + 2 * tf32_error * tf32_error * term * term + sum_error * sum_error * sum * sum;
      }
    }
    return number{sum + value_or(bias, output, 0), std::sqrt(variance)};
  };
  return rounded(x.value.extent(0), weight.extent(0),
                 std::max<index_t>(length + left + right - dilation * (taps - 1), 0), element);
}

plain_tensor plain_layers::add(const plain_tensor& a, const plain_tensor& b) {
  support::require_same_shape(support::footprint::of(a.value), support::footprint::of(b.value));
  return rounded(a.value.extent(0), a.value.extent(1), a.value.extent(2), [&](index_t sample, index_t c, index_t t) {
    return number{a.value(sample, c, t) + b.value(sample, c, t), norm_of(a.error(sample, c, t), b.error(sample, c, t))};
  });
}

plain_tensor plain_layers::crop(const plain_tensor& x, index_t first, index_t count) {
  return {x.value.slice(2, first, count), x.error.slice(2, first, count)};
}

plain_tensor plain_layers::block(const plain_tensor& x, const tw::dilated_conv_weights& weights,
                                 const tw::dilated_conv_layer& layer, const plain_tensor& residual) {
  const auto activate = [&](const plain_tensor& h, const tw::activation& function) {
    if (function.kind == tw::activation_kind::none) return h;
    return map(h, [&](double value) { return tw::reference::detail::activate(function, value); });
  };
  const tw::detail::dilated_conv::layer_shape shape = tw::detail::dilated_conv::problem::of(weights, layer)->shape;
  plain_tensor h = activate(batch_norm(x, weights.norm, layer.epsilon), layer.before);
  h = conv1d(h, weights.weight, weights.bias, layer.dilation, shape.left, shape.right);
  h = activate(batch_norm(h, weights.norm_after, layer.epsilon), layer.after);
  return activate(residual.value.present() ? add(h, crop(residual, 0, h.value.extent(2))) : h, layer.last);
}

}  // namespace conv_test
