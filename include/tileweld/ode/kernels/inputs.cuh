// What the general kernel and the backward pass make of the time: a stage's, its features, and the state's standard
// form.
#pragma once

#include <tileweld/ode/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Real>
struct packed_tableau {
  static constexpr int most = ode_tableau::max_stages;

  packed_tableau() = default;

  explicit packed_tableau(const ode_tableau& method) : stages(method.stages()), weights{}, offsets{} {
    for (int row = 1; row <= stages; ++row) {
      offsets[row - 1] = static_cast<Real>(method.c[row - 1]);
      for (int column = 0; column < row; ++column)
        weights[row * (row - 1) / 2 + column] = static_cast<Real>(slope_weight(method, row, column));
    }
  }

  /// As `slope_weight`, for a column below the row.
  TILEWELD_HOST_DEVICE Real weight(int row, int column) const { return weights[row * (row - 1) / 2 + column]; }

  int stages;
  Real weights[most * (most + 1) / 2];
  Real offsets[most];
};

/// Each array is null where the network lacks it. They are doubles, since a quadratic's terms may cancel.
struct input_form {
  double* frequencies = nullptr;
  double* shift = nullptr;     // [2, state]
  double* variance = nullptr;  // [3, state]
  int state = 0;

  template <class Real>
  TILEWELD_DEVICE void sinusoids(double t, int frequency, Real& sine, Real& cosine) const {
    constexpr double turns_per_radian = 0.15915494309189534;
    const double turns = t * frequencies[frequency] * turns_per_radian;
    Real both[2];
    if constexpr (std::is_same_v<Real, double>) {
      sincospi(2 * turns, &both[0], &both[1]);
    } else {
      sincospif(static_cast<float>(2 * (turns - ::rint(turns))), &both[0], &both[1]);
    }
    sine = both[0], cosine = both[1];
  }

  template <class Real>
  TILEWELD_DEVICE Real time_feature(double t, int feature) const {
    if (frequencies == nullptr) return static_cast<Real>(t);
    Real sine;
    Real cosine;
    sinusoids(t, feature / 2, sine, cosine);
    return feature % 2 == 0 ? sine : cosine;
  }

  /// What the network reads of the state's element i, over that element.
  template <class Real>
  TILEWELD_DEVICE Real factor(double t, int i) const {
    if (variance == nullptr) return 1;
    return 1 / ::sqrt(static_cast<Real>(variance[i] + t * (variance[state + i] + t * variance[2 * state + i])));
  }

  template <class Real>
  TILEWELD_DEVICE Real standardised(Real x, double t, int i) const {
    return (shift == nullptr ? x : static_cast<Real>(x - (shift[i] + t * shift[state + i]))) * factor<Real>(t, i);
  }
};

TILEWELD_DEVICE bool is_among(const column_range& range, int column) {
  return column >= range.first && column < range.first + range.count;
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
