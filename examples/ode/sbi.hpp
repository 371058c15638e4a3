// Maps sbi's default flow-matching posterior, `FMPE`, onto tileweld's sampler. Its time runs from the posterior at 0 to
// noise at 1.
#pragma once

#include <tileweld/ode.cuh>

#include <cmath>
#include <deque>

#include "common/safetensors.hpp"

namespace example {

/// The file must outlive it.
class sbi_posterior {
  using index_t = tileweld::index_t;
  using matrix = tileweld::view<double, 2>;

 public:
  explicit sbi_posterior(const safetensors& file)
      : file_(file),
        state_(file.linear("net.input_layer").weight.extent(1)),
        observed_(file.linear("net.condition_layer").weight.extent(1)) {}

  /// The conditioning is the observation as it was made.
  tileweld::ode_options options() const {
    tileweld::ode_options made;
    made.activation = tileweld::activation_kind::gelu;
    made.columns = tileweld::ode_columns{{0, state_}, {}, {state_, observed_}};
    return made;
  }

  /// `place` takes each host tensor and returns the view to use, such as a copy on the device.
  template <class Place>
  tileweld::ode_weights weights(const Place& place) {
    const auto placed = [&](const tileweld::linear_weights& layer) {
      return tileweld::linear_weights{place(layer.weight), place(layer.bias)};
    };
    tileweld::ode_weights made{{{placed(first_layer())}, {placed(file_.linear("net.input_merge_layer"))}}};
    const tileweld::linear_weights time_bias = placed(file_.linear("net.time_linear_layer"));
    for (int i = 0; file_.has("net.layers." + std::to_string(i) + ".weight"); ++i) {
      const std::string norm = "net.layers_norm." + std::to_string(i);
      made.layers.push_back({placed(file_.linear("net.layers." + std::to_string(i))), time_bias, true,
                             tileweld::layer_norm_weights{place(file_.tensor<1>(norm + ".weight")),
                                                          place(file_.tensor<1>(norm + ".bias"))}});
    }
    made.layers.push_back({placed(last_layer())});
    made.time_frequencies = place(file_.tensor<1>("net.time_emb.div_term"));

    // The state has the mean (1 - t) mean_0, and the variance ((1 - t) std_0)^2 + t^2 + 1e-6.
    const matrix shift = zeros(2, state_);
    const matrix variance = zeros(3, state_);
    for (index_t i = 0; i < state_; ++i) {
      const double square = std::pow(value("std_0", state_, i), 2);
      shift(0, i) = value("mean_0", state_, i), shift(1, i) = -shift(0, i);
      variance(0, i) = square + 1e-6, variance(1, i) = -2 * square, variance(2, i) = square + 1;
    }
    made.input_shift = place(tileweld::any_view<2>(shift));
    made.input_variance = place(tileweld::any_view<2>(variance));
    return made;
  }

 private:
  matrix zeros(index_t rows, index_t columns) {
    return {made_.emplace_back(static_cast<std::size_t>(rows * columns)).data(), rows, columns};
  }

  double value(const std::string& name, index_t count, index_t i) const {
    const tileweld::any_view<1> all = file_.tensor<1>(name);
    if (all.size() != count) file_.fail(name + " does not have " + std::to_string(count) + " values");
    return all.load<double>(i);
  }

  /// The state's layer above the observation's, which takes in that one's standardisation.
  tileweld::linear_weights first_layer() {
    const tileweld::any_view<2> of_state = file_.tensor<2>("net.input_layer.weight");
    const tileweld::any_view<2> of_observed = file_.tensor<2>("net.condition_layer.weight");
    const index_t above = of_state.extent(0);
    const index_t below = of_observed.extent(0);
    const matrix weight = zeros(above + below, state_ + observed_);
    const auto bias = zeros(1, above + below).select(0, 0);
    for (index_t row = 0; row < above; ++row) {
      bias(row) = value("net.input_layer.bias", above, row);
      for (index_t i = 0; i < state_; ++i) weight(row, i) = of_state.load<double>(row, i);
    }
    for (index_t row = 0; row < below; ++row) {
      bias(above + row) = value("net.condition_layer.bias", below, row);
      for (index_t i = 0; i < observed_; ++i) {
        double& own = weight(above + row, state_ + i);
        own = of_observed.load<double>(row, i) / value("_embedding_net.0._std", observed_, i);
        bias(above + row) -= own * value("_embedding_net.0._mean", observed_, i);
      }
    }
    return {weight, bias};
  }

  /// With the velocity's scale and offset.
  tileweld::linear_weights last_layer() {
    const tileweld::any_view<2> given = file_.tensor<2>("net.output_layer.weight");
    const matrix weight = zeros(given.extent(0), given.extent(1));
    const auto bias = zeros(1, given.extent(0)).select(0, 0);
    for (index_t row = 0; row < bias.size(); ++row) {
      const double scale = std::hypot(1.0, value("std_0", bias.size(), row));
      bias(row) = value("net.output_layer.bias", bias.size(), row) * scale - value("mean_0", bias.size(), row);
      for (index_t i = 0; i < given.extent(1); ++i) weight(row, i) = given.load<double>(row, i) * scale;
    }
    return {weight, bias};
  }

  const safetensors& file_;
  index_t state_;
  index_t observed_;
  std::deque<std::vector<double>> made_;
};

/// Of the standard normal distribution, at a row of a host tensor.
template <class T>
double normal_log_density(const tileweld::view<T, 1>& point) {
  constexpr double log_two_pi = 1.8378770664093453;
  double sum = 0;
  for (tileweld::index_t i = 0; i < point.size(); ++i)
    sum -= (std::pow(point.template load<double>(i), 2) + log_two_pi) / 2;
  return sum;
}

}  // namespace example
