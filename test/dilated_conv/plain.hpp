// PyTorch's layers, one at a time, on the host. A model's formula can be written with them as its source has it.
//
// Beside its exact values a tensor carries the error that PyTorch typically has there, from rounding after each layer.
// One actual run would be a poor yardstick: where a single element dominates a stretch, its error is a matter of luck.
#pragma once

#include <tileweld/dilated_conv.cuh>

#include <functional>

#include "support/pools.hpp"

namespace conv_test {

using tw::index_t;

/// [batch, channels, length]
struct plain_tensor {
  tw::view<double, 3> value;
  tw::view<double, 3> error;  // a standard deviation; NaN where PyTorch overflows
};

class plain_layers {
 public:
  explicit plain_layers(tw::element_type type = tw::element_type::float64, tw::precision mode = tw::precision::fp32)
      : type_(type), mode_(mode) {}

  plain_tensor input(const tw::view<const double, 3>& x);
  plain_tensor batch_norm(const plain_tensor& x, const tw::batch_norm_weights& norm, double epsilon);
  plain_tensor map(const plain_tensor& x, const std::function<double(double)>& function);
  plain_tensor conv1d(const plain_tensor& x, const tw::any_view<3>& weight, const tw::any_view<1>& bias,
                      index_t dilation, index_t left, index_t right);
  plain_tensor add(const plain_tensor& a, const plain_tensor& b);
  static plain_tensor crop(const plain_tensor& x, index_t first, index_t count);

  /// All that a block of `dilated_conv` does, given running statistics. `residual` is absent, or starts where the
  /// result does.
  plain_tensor block(const plain_tensor& x, const tw::dilated_conv_weights& weights,
                     const tw::dilated_conv_layer& layer, const plain_tensor& residual);

 private:
  struct number {
    double value;
    double error;
  };

  /// A layer's result, from a function of (sample, channel, step).
  template <class Element>
  plain_tensor rounded(index_t batch, index_t channels, index_t length, const Element& element);

  tw::element_type arithmetic_type() const;

  tw::element_type type_;
  tw::precision mode_;
  support::host_pool cpu_;
};

}  // namespace conv_test
