// The adaptive method's tableau and its rules for a step's size, shared with the reference. They are torchdiffeq's, and
// the first size is that of Hairer, Norsett and Wanner. Norms are in units of the tolerance.
#pragma once

#include <tileweld/ode/types.cuh>

#include <cmath>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::dopri5 {

/// Its point is the step's result, and so its slope is the next step's first.
inline constexpr int last_stage = 6;
/// An Euler step, which is taken once, to size the first step.
inline constexpr int probe = 7;

/// `b` gives a step's error.
inline ode_tableau tableau() {
  ode_tableau made;
  made.a = {{},
            {1.0 / 5},
            {3.0 / 40, 9.0 / 40},
            {44.0 / 45, -56.0 / 15, 32.0 / 9},
            {19372.0 / 6561, -25360.0 / 2187, 64448.0 / 6561, -212.0 / 729},
            {9017.0 / 3168, -355.0 / 33, 46732.0 / 5247, 49.0 / 176, -5103.0 / 18656},
            {35.0 / 384, 0, 500.0 / 1113, 125.0 / 192, -2187.0 / 6784, 11.0 / 84},
            {1}};
  made.c = {0, 0.2, 0.3, 0.8, 8.0 / 9, 1, 1, 1};
  made.b = {1951.0 / 21600, 0, 22642.0 / 50085, 451.0 / 720, -12231.0 / 42400, 649.0 / 6300,
            1.0 / 60,       0};  // of order 4
  for (std::size_t i = 0; i <= last_stage; ++i) made.b[i] = (i < last_stage ? made.a[last_stage][i] : 0) - made.b[i];
  return made;
}

template <class Real>
TILEWELD_HOST_DEVICE double probe_size(Real state, Real slope) {
  return state < 1e-5 || slope < 1e-5 ? 1e-6 : 0.01 * (state / slope);
}

template <class Real>
TILEWELD_HOST_DEVICE Real fifth_root(Real x) {
  return ::exp2(::log2(x) / 5);
}

/// `change` is that of the slope, over the probe.
template <class Real>
TILEWELD_HOST_DEVICE double first_size(double probed, Real slope, Real change) {
  const Real steepest = greatest(slope, change / static_cast<Real>(probed));
  return least(100 * probed, steepest <= 1e-15 ? greatest(1e-6, probed * 1e-3)
                                               : double{fifth_root(static_cast<Real>(0.01) / steepest)});
}

/// Of the size, after a step with this error. A step is taken if that is at most 1.
template <class Real>
TILEWELD_HOST_DEVICE Real growth(Real error) {
  return ::fmin(Real{10}, ::fmax(static_cast<Real>(0.9) / fifth_root(error), static_cast<Real>(error < 1 ? 1 : 0.2)));
}

/// False once a size is NaN, or too small to move the time or to matter beside what is `left`.
TILEWELD_HOST_DEVICE bool can_step(double t, double size, double left) {
  return t + size > t && size > 1e-30 * ::fabs(left);
}

}  // namespace detail::ode::dopri5
TILEWELD_END_NAMESPACE
