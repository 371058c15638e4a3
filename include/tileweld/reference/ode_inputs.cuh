// What the sampler's network makes of the time, for its reference and that of its gradients.
#pragma once

#include <tileweld/ode/types.cuh>
#include <tileweld/reference/common.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference::detail {

/// `given` has no data unless the caller brings the features.
inline std::vector<double> time_features_of(const ode_weights& weights, int count, const view<const double, 1>& given,
                                            double t) {
  std::vector<double> features(static_cast<std::size_t>(count), t);
  for (std::size_t i = 0; i < features.size(); ++i) {
    if (given.data() != nullptr) features[i] = given(i);
    if (!weights.time_frequencies.present()) continue;
    const double angle = t * weights.time_frequencies.load<double>(i / 2);
    features[i] = i % 2 == 0 ? std::sin(angle) : std::cos(angle);
  }
  return features;
}

/// The network reads (x - shifts) factors.
struct standard_form {
  std::vector<double> shifts;
  std::vector<double> factors;
};

inline standard_form standard_form_of(const ode_weights& weights, int state, double t) {
  standard_form made;
  for (int i = 0; i < state; ++i) {
    const auto polynomial = [&](const any_view<2>& coefficients) {
      double sum = 0;
      for (index_t power = coefficients.extent(0); power-- > 0;) sum = sum * t + coefficients.load<double>(power, i);
      return sum;
    };
    made.shifts.push_back(polynomial(weights.input_shift));
    made.factors.push_back(weights.input_variance.present() ? 1 / std::sqrt(polynomial(weights.input_variance)) : 1);
  }
  return made;
}

}  // namespace reference::detail
TILEWELD_END_NAMESPACE
