// What the float64 host references share. They favour being plainly right over being fast.
#pragma once

#include <tileweld/core/layers.cuh>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace reference::detail {

using namespace tileweld::detail;  // NOLINT(google-build-using-namespace): this namespace hides that one.

/// Calls `body(i)` for every i below `count`, on all cores.
template <class Body>
void parallel_for(index_t count, const Body& body) {
  std::atomic<index_t> next{0};
  const auto work = [&] {
    for (index_t i = next++; i < count; i = next++) body(i);
  };
  const index_t threads = std::min<index_t>(count, std::thread::hardware_concurrency());
  std::vector<std::thread> others;
  for (index_t i = 1; i < threads; ++i) others.emplace_back(work);
  work();
  for (std::thread& other : others) other.join();
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double activate(const activation& function, double x) {
  constexpr double pi = 3.14159265358979323846;
  switch (function.kind) {
    case activation_kind::none:
      break;
    case activation_kind::relu:
      return x < 0 ? 0 : x;
    case activation_kind::leaky_relu:
      return x < 0 ? static_cast<double>(function.negative_slope) * x : x;
    case activation_kind::gelu:
      return x / 2 * std::erfc(-x / std::sqrt(2.0));
    case activation_kind::gelu_tanh:
      return x * sigmoid(2 * std::sqrt(2 / pi) * (x + 0.044715 * x * x * x));  // 1 + tanh would cancel in the tail
    case activation_kind::gelu_sigmoid:
      return x * sigmoid(1.702 * x);
    case activation_kind::silu:
      return x * sigmoid(x);
    case activation_kind::tanh:
      return std::tanh(x);
    case activation_kind::sigmoid:
      return sigmoid(x);
    case activation_kind::softplus:
      return (x < 0 ? 0 : x) + std::log1p(std::exp(-std::abs(x)));
    case activation_kind::elu:
      return x < 0 ? std::expm1(x) : x;
    case activation_kind::selu:
      return 1.0507009873554805 * (x < 0 ? 1.6732632423543772 * std::expm1(x) : x);
  }
  return x;
}

/// The slope of `activate`. At a kink it is the left one.
inline double slope_of(const activation& function, double x) {
  constexpr double pi = 3.14159265358979323846;
  const auto of_gated = [&](double logit, double logit_slope) {
    return sigmoid(logit) * (1 + x * sigmoid(-logit) * logit_slope);
  };
  switch (function.kind) {
    case activation_kind::none:
      break;
    case activation_kind::relu:
      return x > 0 ? 1 : 0;
    case activation_kind::leaky_relu:
      return x > 0 ? 1 : static_cast<double>(function.negative_slope);
    case activation_kind::gelu:
      return std::erfc(-x / std::sqrt(2.0)) / 2 + x * std::exp(-x * x / 2) / std::sqrt(2 * pi);
    case activation_kind::gelu_tanh:
      return of_gated(std::sqrt(8 / pi) * (x + 0.044715 * x * x * x), std::sqrt(8 / pi) * (1 + 3 * 0.044715 * x * x));
    case activation_kind::gelu_sigmoid:
      return of_gated(1.702 * x, 1.702);
    case activation_kind::silu:
      return of_gated(x, 1);
    case activation_kind::tanh:
      return 1 / (std::cosh(x) * std::cosh(x));
    case activation_kind::sigmoid:
      return sigmoid(x) * sigmoid(-x);
    case activation_kind::softplus:
      return sigmoid(x);
    case activation_kind::elu:
      return x > 0 ? 1 : std::exp(x);
    case activation_kind::selu:
      return 1.0507009873554805 * (x > 0 ? 1 : 1.6732632423543772 * std::exp(x));
  }
  return 1;
}

/// Four running sums, so that the additions do not wait for each other.
inline double dot(const double* a, const double* b, index_t count) {
  double sums[4] = {};
  index_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int j = 0; j < 4; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < count; ++i) sums[0] += a[i] * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/// The elements of an optional host vector, or `count` times `absent`.
inline std::vector<double> values_or(const any_view<1>& given, index_t count, double absent) {
  std::vector<double> values(static_cast<std::size_t>(count), absent);
  for (index_t i = 0; given.present() && i < count; ++i) values[static_cast<std::size_t>(i)] = given.load<double>(i);
  return values;
}

/// A linear layer, copied from host views into dense doubles.
class dense_layer {
 public:
  explicit dense_layer(const linear_weights& layer)
      : outputs_(layer.weight.extent(0)), inputs_(layer.weight.extent(1)), bias_(values_or(layer.bias, outputs_, 0)) {
    weight_.reserve(static_cast<std::size_t>(outputs_ * inputs_));
    for (index_t row = 0; row < outputs_; ++row) {
      for (index_t column = 0; column < inputs_; ++column) weight_.push_back(layer.weight.load<double>(row, column));
    }
  }

  index_t outputs() const { return outputs_; }
  index_t inputs() const { return inputs_; }

  /// y = weight x + bias, for dense x and y that do not overlap.
  void apply(const double* x, double* y) const {
    for (index_t row = 0; row < outputs_; ++row) {
      y[row] = bias_[static_cast<std::size_t>(row)] + dot(weight_.data() + row * inputs_, x, inputs_);
    }
  }

 private:
  index_t outputs_;
  index_t inputs_;
  std::vector<double> bias_;
  std::vector<double> weight_;
};

}  // namespace reference::detail
TILEWELD_END_NAMESPACE
