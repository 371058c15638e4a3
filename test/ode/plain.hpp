// The sampler as PyTorch computes it: a network in the element type, and a float state.
#pragma once

#include <tileweld/reference/ode.cuh>

#include "support/plain.hpp"

namespace ode_test {

template <class T>
class plain_network {
 public:
  plain_network(const tw::ode_weights& weights, const tw::ode_options& options)
      : format_{tw::element_type_of<T>, options.precision}, function_(options.activation) {
    for (const tw::ode_layer& layer : weights.layers) layers_.emplace_back(layer.linear, format_);
  }

  /// It has linear layers and activations alone.
  std::vector<double> operator()(std::vector<double> values, const std::vector<double>& /*features*/,
                                 std::vector<double>& /*tangent*/) const {
    for (const support::plain_linear& layer : layers_) {
      values = layer(values.data());
      if (&layer == &layers_.back()) break;
      for (double& value : values) value = format_.stored(tw::reference::detail::activate(function_, value));
    }
    return values;
  }

 private:
  support::plain_format format_;
  tw::activation function_;
  std::vector<support::plain_linear> layers_;
};

template <class T, class Args>
tw::status solve_plainly(const tw::ode_weights& weights, const tw::ode_options& options, const Args& args) {
  return tw::reference::detail::run_ode<plain_network<T>>(weights, options, args);
}

}  // namespace ode_test
