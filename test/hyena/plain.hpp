// What plain PyTorch makes of a Hyena layer in a given type: each exact value, with the variance that its roundings
// add.
//
// One run of PyTorch would be a single draw from that distribution. Where an outlier rules a stretch, a lucky draw
// would fail a kernel that rounds no more than PyTorch does.
#pragma once

#include "model.hpp"

namespace hyena_test {

struct noisy {
  double value = 0;
  double variance = 0;  // infinite once PyTorch may have overflowed
};

using noisy_row = std::vector<noisy>;  // one channel of one sample

/// An output's exact values, and those values one standard deviation off.
struct plain_result {
  tw::view<double, 3> want;
  tw::view<double, 3> plain;
};

/// Long filters must be views. Weights and inputs are on the host.
class plain_hyena {
 public:
  plain_hyena(tw::element_type type, const tw::hyena_options& options) : type_(type), options_(options) {}

  plain_result layer(const tw::hyena_weights& weights, const tw::view<double, 3>& x);
  plain_result mixer(const tw::hyena_mixer_weights& weights, const tw::hyena_mixer_args<double>& args);

 private:
  std::vector<noisy_row> project(const tw::linear_weights& weights, const std::vector<noisy_row>& inputs) const;
  noisy_row filter(const noisy_row& x, const tw::hyena_short_filter& weights, index_t channel) const;
  noisy_row convolve(const noisy_row& x, const tw::hyena_filter& weights, index_t channel) const;
  /// The gates come first, then the value.
  noisy_row mix(const tw::hyena_mixer_weights& weights, const std::vector<noisy_row>& streams, index_t channel) const;

  tw::element_type type_;
  tw::hyena_options options_;
  index_t channels_ = 0;
  support::host_pool cpu_;
};

}  // namespace hyena_test
