// Explicit Runge-Kutta methods as Butcher tableaus.
#pragma once

#include <tileweld/core/status.cuh>

#include <cmath>
#include <vector>

TILEWELD_BEGIN_NAMESPACE

/// Later releases may append methods.
enum class ode_method {
  centred_euler,  ///< Euler, with the time taken at the step's centre.
  euler,
  midpoint,
  heun,               ///< What torchdiffeq calls `heun2`.
  rk4,                ///< The classical method.
  rk4_three_eighths,  ///< What torchdiffeq calls `rk4`.
};

/// Stage i evaluates k_i = f(x + dt sum_j a[i][j] k_j, t + c[i] dt), and the step adds dt sum_i b[i] k_i to x.
struct ode_tableau {
  static constexpr int max_stages = 16;

  /// A named method. A value that names none gives a tableau without stages, which no call accepts.
  ode_tableau(ode_method method = ode_method::centred_euler) {
    switch (method) {
      case ode_method::centred_euler:
        a = {{}}, b = {1}, c = {0.5};
        break;
      case ode_method::euler:
        a = {{}}, b = {1}, c = {0};
        break;
      case ode_method::midpoint:
        a = {{}, {0.5}}, b = {0, 1}, c = {0, 0.5};
        break;
      case ode_method::heun:
        a = {{}, {1}}, b = {0.5, 0.5}, c = {0, 1};
        break;
      case ode_method::rk4:
        a = {{}, {0.5}, {0, 0.5}, {0, 0, 1}}, b = {1.0 / 6, 1.0 / 3, 1.0 / 3, 1.0 / 6}, c = {0, 0.5, 0.5, 1};
        break;
      case ode_method::rk4_three_eighths:
        a = {{}, {1.0 / 3}, {-1.0 / 3, 1}, {1, -1, 1}}, b = {0.125, 0.375, 0.375, 0.125}, c = {0, 1.0 / 3, 2.0 / 3, 1};
        break;
    }
  }

  int stages() const { return static_cast<int>(b.size()); }

  std::vector<std::vector<double>> a;  ///< A row for each stage. What a short row leaves out is zero.
  std::vector<double> b;
  std::vector<double> c;
};

namespace detail::flow {

/// The weight of slope `column` in the input of stage `row`. The row after the last stage is the step's result.
inline double slope_weight(const ode_tableau& method, std::size_t row, std::size_t column) {
  const std::vector<double>& weights = row < method.a.size() ? method.a[row] : method.b;
  return column < weights.size() ? weights[column] : 0;
}

inline status check_tableau(const ode_tableau& method) {
  constexpr errc invalid = errc::invalid_argument;
  const std::size_t stages = method.b.size();
  if (stages == 0 || stages > ode_tableau::max_stages) {
    return fail(invalid, "method has %zu stages; expected 1 to %d", stages, ode_tableau::max_stages);
  }
  if (method.a.size() != stages || method.c.size() != stages) {
    return fail(invalid, "method has %zu rows in a and %zu entries in c; expected %zu, as in b", method.a.size(),
                method.c.size(), stages);
  }
  for (std::size_t i = 0; i < stages; ++i) {
    if (!std::isfinite(method.b[i]) || !std::isfinite(method.c[i])) {
      return fail(invalid, "method.b[%zu] is %g and method.c[%zu] is %g; expected finite numbers", i, method.b[i], i,
                  method.c[i]);
    }
    for (std::size_t j = 0; j < method.a[i].size(); ++j) {
      const double weight = method.a[i][j];
      if (!std::isfinite(weight))
        return fail(invalid, "method.a[%zu][%zu] is %g; expected a finite number", i, j, weight);
      if (j >= i && weight != 0) {
        return fail(invalid, "method.a[%zu][%zu] is %g; expected an explicit tableau, zero on and above the diagonal",
                    i, j, weight);
      }
    }
  }
  return {};
}

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
