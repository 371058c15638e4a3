// For the accuracy rule: linear layers as PyTorch computes them in a given type, and a way to spoil part of a tensor.
#pragma once

#include <tileweld/reference/common.cuh>

#include "support/stretches.hpp"

namespace support {

struct plain_format {
  tw::element_type type;
  tw::precision mode = tw::precision::fp32;

  /// As a tensor holds it. What would overflow __half keeps 11 bits instead, so that it is still checked.
  double stored(double value) const {
    const double rounded = rounded_to(type, value);
    return std::isfinite(rounded) ? rounded : with_11_bits(value);
  }

  /// As a GEMM reads it.
  double operand(double value) const {
    return type == tw::element_type::float32 && mode != tw::precision::fp32 ? with_11_bits(value) : stored(value);
  }

  /// As sums and elementwise kernels hold it.
  double summed(double value) const { return type == tw::element_type::float64 ? value : static_cast<float>(value); }

 private:
  static double with_11_bits(double value) {
    int exponent = 0;
    const double fraction = std::frexp(value, &exponent);
    return std::ldexp(std::nearbyint(std::ldexp(fraction, 11)), exponent - 11);
  }
};

class plain_linear {
 public:
  plain_linear(const tw::linear_weights& layer, plain_format format)
      : format_(format),
        inputs_(static_cast<std::size_t>(layer.weight.extent(1))),
        weight_(host_values(footprint::of(layer.weight))),
        bias_(tw::reference::detail::values_or(layer.bias, layer.weight.extent(0), 0)) {
    for (double& value : weight_) value = format.operand(value);
  }

  std::vector<double> operator()(const double* x) const {
    std::vector<double> operands(x, x + inputs_);
    for (double& value : operands) value = format_.operand(value);
    std::vector<double> y(bias_.size());
    for (std::size_t row = 0; row < y.size(); ++row) {
      for (std::size_t k = 0; k < inputs_; ++k)
        y[row] = format_.summed(y[row] + weight_[row * inputs_ + k] * operands[k]);
      y[row] = format_.stored(y[row] + bias_[row]);
    }
    return y;
  }

 private:
  plain_format format_;
  std::size_t inputs_;
  std::vector<double> weight_;
  std::vector<double> bias_;
};

/// Replaces each element of a device tensor by `factor` times itself, plus `offset`.
template <class T, int Rank>
void rescale(const tw::view<T, Rank>& device, double factor, double offset = 0) {
  std::vector<double> values = device_values(footprint::of(device));
  for (double& value : values) value = factor * value + offset;
  if (!values.empty()) write_device(footprint::of(device), values.data());
}

}  // namespace support
