// Times every candidate of a planner over a sweep of shapes, for main.cpp to fit the planner's `costs` to.
#pragma once

#include <cstring>
#include <functional>
#include <vector>

#include "trial.hpp"

namespace refit {

/// The members of a planner's `costs`, in order.
using constants = std::vector<double>;

struct timing {
  double microseconds;
  std::function<double(const constants&)> estimate;
};

/// The candidates for one shape.
using race = std::vector<timing>;

struct sweep {
  const char* header;  // that holds the `costs`
  constants present;
  std::vector<race> races;
};

template <class Costs>
sweep start_sweep(const char* header) {
  const Costs costs;
  constants values(sizeof costs / sizeof(double));
  std::memcpy(values.data(), &costs, sizeof costs);
  return {header, values, {}};
}

/// `estimate` takes a `Costs`, and outlives the sweep.
template <class Costs, class Estimate>
timing time_candidate(const support::enqueue_function& run, const Estimate& estimate) {
  return {bench::median_microseconds(run), [estimate](const constants& values) {
            Costs costs;
            std::memcpy(static_cast<void*>(&costs), values.data(), sizeof costs);
            return estimate(costs);
          }};
}

/// A candidate that is estimated to take longer than this, beside the best, is not timed.
inline constexpr double hopeless = 2.5;

// `workspace` serves any of their calls.
sweep sweep_gemm();
sweep sweep_dilated_conv();
sweep sweep_ode(void* workspace);
sweep sweep_gru(void* workspace);
sweep sweep_gru_backward();

}  // namespace refit
