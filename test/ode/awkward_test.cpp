// Awkward values, in every kernel. A velocity shows errors that a state would hide, so most cases call `evaluate`.
#include "fixture.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

namespace {

using kind = tw::activation_kind;
using matrix = tw::view<double, 2>;

/// The lines of a velocity that are checked one by one. Its value is the axis that they run along.
enum class each { feature, sample };

void scale(const tw::view<double, 1>& line, double factor) {
  for (index_t i = 0; i < line.size(); ++i) line(i) *= factor;
}

/// A network [x, t, conditioning] -> three hidden layers -> x and its inputs on the host, for a test to spoil.
template <class Format>
struct awkward_call {
  using element = typename Format::type;
  static constexpr index_t batch = 33;

  /// The narrow network fits the kernels that hold weights on chip, and the wide one takes the others.
  explicit awkward_call(bool wide, kind function = kind::silu)
      : state(wide ? 70 : 32), hidden(wide ? 100 : 64), activation(function) {
    for (const index_t outputs : {hidden, hidden, hidden, state}) {
      const index_t inputs = weight.empty() ? state + 2 : hidden;
      weight.push_back(cpu.normal({outputs, inputs}, 1 / std::sqrt(static_cast<double>(inputs))));
      bias.push_back(cpu.normal({outputs}, 0.1));
    }
  }

  /// Leaves the state as the only input.
  void drop_offsets() {
    for (const auto& terms : bias) scale(terms, 0);
    scale(conditioning.select(1, 0), 0);
    t = 0;
  }

  /// Checks the velocity against the rule, or with `bound_only` against the bound.
  void check(each lines = each::sample, bool bound_only = false) {
    fixture<Format> test;
    tw::ode_weights drawn;
    for (std::size_t i = 0; i < weight.size(); ++i) drawn.layers.push_back({{weight[i], bias[i]}});
    test.upload_weights(drawn);
    test.options.activation = activation;
    test.options.columns = tw::ode_columns{{0, state}, {state, 1}, {state + 1, 1}};
    tw::ode_field_args<element> args{
        test.gpu.template upload<float>(x), {}, t, {}, test.gpu.template upload<float>(conditioning)};
    tw::ode_field_args<double> host{cpu.copy(args.x), cpu.poisoned({batch, state}), t, {}, cpu.copy(args.conditioning)};
    REQUIRE_OK(tw::reference::ode(test.host_weights(), test.options, host));
    const matrix want = host.y;
    host.y = bound_only ? matrix() : cpu.poisoned({batch, state});
    if (!bound_only) REQUIRE_OK(solve_plainly<element>(test.host_weights(), test.options, host));

    for (tw::ode_options options : every_kernel<Format>()) {
      options.activation = activation, options.columns = test.options.columns;
      const auto solver = tw::ode<element>::create(test.weights, options);
      if (solver.error().code() == tw::errc::unsupported && options.kernel != tw::ode_kernel::wide) continue;
      REQUIRE_OK(solver);
      args.y = test.gpu.template poisoned<float>({batch, state});
      INFO(solver->describe(args).kernel << (options.force_portable ? ", portable" : ""));
      REQUIRE_OK(solver->evaluate(args, test.gpu.workspace(solver->workspace_bytes(args))));
      const matrix got = cpu.copy(args.y);
      CHECK_STRETCHES(
          support::find_worst_stretch<float>(got, want, static_cast<int>(lines), Format::tolerance, host.y));
    }
    CHECK(test.gpu.guards_intact());
  }

  index_t state;
  index_t hidden;
  kind activation;
  support::host_pool cpu;
  std::vector<matrix> weight;
  std::vector<tw::view<double, 1>> bias;
  matrix x = cpu.normal({batch, state});
  matrix conditioning = cpu.normal({batch, 1});
  double t = 0.5;
};

/// How far apart weights can lie in an element type.
template <class Format>
constexpr double weight_range = std::is_same_v<Format, fp16> ? 1e3 : 1e10;

}  // namespace

TEST_CASE("ode: a __half network carries a float state of 1e5", "[gpu]") {
  REQUIRE_GPU();
  for_every_kernel<fp16>([](auto& test) {
    test.upload_weights(linear_field(test.cpu, 2, 64, 2, -1, 0));
    test.draw_state(9, 2);
    test.args.x = test.gpu.template normal<float>({9, 2}, 0, 1e5);
    test.args.steps = 4;
    test.run(test.create());
    const double four_euler_steps = 1e5 * std::pow(0.75, 4);
    CHECK(support::relative_error(test.cpu.copy(test.args.y), test.cpu.normal({9, 2}, 0, four_euler_steps)) <=
          fp16::tolerance);
  });
}

TEST_CASE("ode: every other state overflows __half, in place and with a trajectory", "[gpu]") {
  REQUIRE_GPU();
  // The largest batch gives a pair of warpgroups a tile each.
  const auto [state, hidden, batch] = GENERATE(table<index_t, index_t, index_t>({{5, 64, 75}, {40, 100, 9001}}));
  for_every_kernel<fp16>([state = state, hidden = hidden, batch = batch](auto& test) {
    test.draw_weights({state + 1, hidden, hidden, state});
    if (!tw::ode<__half>::create(test.weights, test.options)) return;  // too wide for this kernel
    test.args.x = test.args.y = test.gpu.template normal<float>({batch, state});
    support::rescale(test.args.y.slice(0, batch - 1, batch / 3, -2), 1e6);
    test.args.method = tw::ode_method::midpoint;
    test.args.steps = 2;
    test.args.trajectory_steps = {1};
    test.args.trajectory = test.gpu.template poisoned<float>({1, batch, state});
    test.check_stretches();
  });
}

TEST_CASE("ode: an activation that saturates does not hide an overflow of __half", "[gpu]") {
  REQUIRE_GPU();
  awkward_call<fp16> call(false, kind::tanh);
  scale(call.x.select(1, 3), 1e5);
  scale(call.weight.front().select(1, 3), 1e-5);
  call.check(each::sample, true);
}

TEMPLATE_TEST_CASE("ode: samples from 1e-16 to 1e16 in one batch", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(false, true), GENERATE(kind::silu, kind::tanh, kind::selu));
  call.drop_offsets();
  // Past 1, a saturating activation magnifies the rounding of its few open units.
  const double largest = call.activation == kind::silu ? 16 : 0;
  for (index_t i = 0; i < call.batch; ++i) {
    scale(call.x.select(0, i), std::pow(10, std::min(static_cast<double>(i) - 16, largest)));
  }
  call.check(each::sample, !std::is_same_v<TestType, bf16>);
}

TEMPLATE_TEST_CASE("ode: a large time or conditioning", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(false, true));
  if (GENERATE(false, true)) {
    call.t = 1e7;
  } else {
    scale(call.conditioning.select(1, 0).slice(0, 0, call.batch / 2), 1e8);
  }
  call.check();
}

TEMPLATE_TEST_CASE("ode: hidden units whose weights are far larger or smaller than the others'", "[gpu]", fp32, tf32,
                   fp16, bf16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(false, true), GENERATE(kind::relu, kind::silu));
  const double factor = GENERATE(weight_range<TestType>, 1 / weight_range<TestType>);
  for (std::size_t layer = 0; layer < 3; ++layer) {
    const index_t unit = call.hidden - 1 - 17 * static_cast<index_t>(layer);
    scale(call.weight[layer].select(0, unit), factor);
    call.bias[layer](unit) *= factor;
    scale(call.weight[layer + 1].select(1, unit), 1 / factor);
  }
  call.check();
}

TEMPLATE_TEST_CASE("ode: features in units of their own", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(false, true));
  for (index_t feature = 0; feature < call.state; ++feature) {
    const double unit = std::pow(weight_range<TestType>, static_cast<double>(feature % 3 - 1) / 2);
    scale(call.x.select(1, feature), unit);
    scale(call.weight.front().select(1, feature), 1 / unit);
    scale(call.weight.back().select(0, feature), unit);
    call.bias.back()(feature) *= unit;
  }
  call.check(each::feature);
}

TEMPLATE_TEST_CASE("ode: an outlier that the network does not read", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(false, true));
  scale(call.x.select(1, 3), std::is_same_v<TestType, fp16> ? 1e7 : 1e10);
  scale(call.weight.front().select(1, 3), 0);
  call.check();
}

TEMPLATE_TEST_CASE("ode: two systems side by side, far apart in size", "[gpu]", fp32, tf32, bf16) {
  REQUIRE_GPU();
  awkward_call<TestType> call(GENERATE(false, true), kind::relu);
  call.drop_offsets();
  for (const matrix& weight : call.weight) {
    for (index_t i = 0; i < weight.size(); ++i)
      weight.data()[i] *= (i / weight.extent(1) + i % weight.extent(1)) % 2 == 0 ? 1.5 : 0;
  }
  // The larger system's peaks lie 1e10 above the smaller one's typical values, or 4e9 for a single __half.
  const double factor = std::is_same_v<TestType, tf32> ? 8e8 : 2e9;
  for (index_t feature = 0; feature < call.state; feature += 2) scale(call.x.select(1, feature), factor);
  call.check(each::feature);
}

TEMPLATE_TEST_CASE("ode: shut units keep their digits", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  const auto [function, shut] = GENERATE(
      table<kind, double>({{kind::silu, -11}, {kind::gelu, -4}, {kind::gelu_tanh, -4}, {kind::gelu_sigmoid, -7}}));
  awkward_call<TestType> call(function == kind::gelu_tanh, function);
  SECTION("a layer, by its biases") {
    for (index_t unit = 0; unit < call.hidden; ++unit) call.bias[2](unit) += shut;
    scale(call.bias[3], 0);
  }
  SECTION("one unit that weighs more than all others") {
    call.bias[1](5) = shut;
    scale(call.weight[2].select(1, 5), 1e4);
  }
  SECTION("one unit that the outputs read alone") {
    call.bias[2](5) = shut;
    scale(call.weight[2].select(0, 5), 0.1);
    scale(call.bias[3], 0);
    for (index_t unit = 0; unit < call.hidden; ++unit) scale(call.weight[3].select(1, unit), unit == 5 ? 1 : 0);
  }
  SECTION("a deep layer, by one unit of the layer before") {
    scale(call.bias[3], 0);
    scale(call.weight[1].select(0, 5), 0);
    call.bias[1](5) = 8;
    for (index_t unit = 0; unit < call.hidden; ++unit) call.weight[2](unit, 5) = shut / 8;
  }
  SECTION("a deep layer, by all units of the layer before") {
    scale(call.bias[3], 0);
    const auto inputs = static_cast<double>(call.hidden);
    for (index_t unit = 0; unit < call.hidden; ++unit) {
      call.bias[1](unit) += 2;
      for (index_t k = 0; k < call.hidden; ++k)
        call.weight[2](unit, k) = (0.7 * std::sqrt(inputs) * call.weight[2](unit, k) + 0.6) * shut / inputs;
    }
  }
  SECTION("a layer, by the time") {
    for (std::size_t layer = 1; layer < 4; ++layer) scale(call.bias[layer], 0);
    for (index_t unit = 0; unit < call.hidden; ++unit)
      call.weight[0](unit, call.state) = 2 * shut, scale(call.weight[0].select(0, unit).slice(0, 0, call.state), 0.1);
    scale(call.conditioning.select(1, 0), 0.1);
  }
  call.check();
}

TEMPLATE_TEST_CASE("ode: a layer that only some samples' inputs shut, each to a depth of its own", "[gpu]", fp32, tf32,
                   fp16, bf16) {
  REQUIRE_GPU();
  const auto [function, deepest] = GENERATE(
      table<kind, double>({{kind::silu, -22}, {kind::gelu, -5.5}, {kind::gelu_tanh, -5.5}, {kind::gelu_sigmoid, -13}}));
  awkward_call<TestType> call(GENERATE(false, true), function);
  // A few units that are alike carry the depth. The weights do not give it away: no row or column leans to one side.
  constexpr index_t carriers = 4;
  constexpr double carried = 16;
  for (index_t unit = 0; unit < call.hidden; ++unit) {
    for (const std::size_t layer : {0, 1}) {
      const tw::view<double, 1> row = call.weight[layer].select(0, unit);
      scale(unit < carriers ? row : row.slice(0, 0, carriers), unit < carriers ? 0 : 0.05);
      for (index_t k = 0; k < carriers && unit < carriers; ++k) row(k) = 1.0 / carriers, call.bias[layer](unit) = 0;
    }
    for (index_t k = 0; k < carriers; ++k)
      call.weight[2](unit, k) = deepest / carried / carriers + ((unit + k) % 2 == 0 ? 0.5 : -0.5);
  }
  scale(call.bias[3], 0);
  for (index_t i = 0; i < call.batch; ++i) {
    for (index_t k = 0; k < carriers; ++k) call.x(i, k) = carried * static_cast<double>(i) / (call.batch - 1);
  }
  call.check();
}

TEST_CASE("ode: new weights under a captured graph bring their own scales", "[gpu]") {
  REQUIRE_GPU();
  for_every_kernel<tf32>([](auto& test) {
    test.options.activation = kind::relu;
    test.draw_weights({6, 64, 5}, false);
    test.draw_state(20, 5);
    test.args.steps = 2;
    auto solver = test.create();
    const tw::device_span workspace = test.gpu.workspace(solver.workspace_bytes(test.args));
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
    const auto stream = support::make_stream();
    const auto graph =
        support::capture([&](cudaStream_t on) { return solver.run(test.args, workspace, on); }, stream.get());

    const matrix first = test.cpu.copy(test.weights.layers[0].linear.weight);
    const matrix last = test.cpu.copy(test.weights.layers[1].linear.weight);
    scale(first.select(0, 7), 1e12), scale(last.select(1, 7), 1e-12);
    test.upload_weights({{{{first, {}}}, {{last, {}}}}});
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
    REQUIRE_OK(solver.set_weights(test.weights, stream.get()));
    REQUIRE(cudaGraphLaunch(graph.get(), stream.get()) == cudaSuccess);
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
    CHECK(support::relative_error(test.some_samples(test.args.y), test.solve_on_host().y) <= tf32::tolerance);
  });
}
