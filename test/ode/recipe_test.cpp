// The manual's recipes, against the formulas of the projects that they name.
#include <valarray>

#include "fixture.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

namespace {

using vector = std::valarray<double>;
constexpr index_t dim = 3;

/// TIGON's velocity network: tanh layers on [t, x], and a linear one.
struct tigon_field {
  tigon_field() {
    for (const index_t outputs : {16, 16, 16, 16, 3}) {
      const index_t inputs = weights.layers.empty() ? dim + 1 : 16;
      weights.layers.push_back({{cpu.normal({outputs, inputs}, 0.4), cpu.normal({outputs}, 0.3)}});
    }
  }

  vector operator()(double t, const vector& x) const {
    vector values{t, x[0], x[1], x[2]};
    for (const tw::ode_layer& layer : weights.layers) {
      vector next(static_cast<std::size_t>(layer.linear.weight.extent(0)));
      tw::reference::detail::dense_layer(layer.linear).apply(&values[0], &next[0]);
      values = &layer == &weights.layers.back() ? next : vector(std::tanh(next));
    }
    return values;
  }

  support::host_pool cpu;
  tw::ode_weights weights;
};

/// One step of torchdiffeq's solver of this name.
vector torchdiffeq_step(const std::string& name, const tigon_field& f, double t, double h, const vector& x) {
  const vector k1 = f(t, x);
  if (name == "euler") return x + h * k1;
  if (name == "midpoint") return x + h * f(t + h / 2, x + h / 2 * k1);
  if (name == "heun2") return x + h / 2 * (k1 + f(t + h, x + h * k1));
  const vector k2 = f(t + h / 3, x + h / 3 * k1);
  if (name == "heun3") return x + h / 4 * (k1 + 3.0 * f(t + 2 * h / 3, x + 2 * h / 3 * k2));
  const vector k3 = f(t + 2 * h / 3, x + h * (k2 - k1 / 3.0));
  return x + h / 8 * (k1 + 3.0 * (k2 + k3) + f(t + h, x + h * (k1 - k2 + k3)));
}

tw::ode_tableau heun3() {
  tw::ode_tableau method;
  method.a = {{}, {1.0 / 3}, {0, 2.0 / 3}}, method.b = {0.25, 0, 0.75}, method.c = {0, 1.0 / 3, 2.0 / 3};
  return method;
}

}  // namespace

TEST_CASE("ode: TIGON's network under each of torchdiffeq's fixed-step solvers") {
  const auto [name, method] =
      GENERATE(table<std::string, tw::ode_tableau>({{"euler", tw::ode_method::euler},
                                                    {"midpoint", tw::ode_method::midpoint},
                                                    {"heun2", tw::ode_method::heun},
                                                    {"heun3", heun3()},
                                                    {"rk4", tw::ode_method::rk4_three_eighths}}));
  INFO(name);
  tigon_field field;
  tw::ode_options options;
  options.activation = tw::activation_kind::tanh;
  options.columns = tw::ode_columns{{1, dim}, {0, 1}, {}};
  tw::ode_args<double> args;
  args.x = field.cpu.normal({1, dim});
  args.y = field.cpu.poisoned({1, dim});
  args.method = method;
  args.times = {2.1, 0.9, 0.3, 0};
  REQUIRE_OK(tw::reference::ode(field.weights, options, args));

  vector x(args.x.data(), dim);
  for (std::size_t i = 1; i < args.times.size(); ++i) {
    x = torchdiffeq_step(name, field, args.times[i - 1], args.times[i] - args.times[i - 1], x);
  }
  CHECK(support::relative_error(args.y, tw::view(&x[0], 1, dim)) < 1e-13);
}
