// The sampler's own promises around a call: convergence, edge cases, repeatability, new weights and part of a card.
#include "fixture.hpp"
#include "support/green_context.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

TEMPLATE_TEST_CASE("ode: each method converges at its order", "[gpu]", fp32, fp64) {
  REQUIRE_GPU();
  // dx/dt = 2 x + t has the solution (x0 + 1/4) exp(2 t) - t / 2 - 1/4.
  for_every_kernel<TestType>([](auto& test) {
    test.upload_weights(linear_field(test.cpu, 3, 64, 1, 2, 1));
    test.draw_state(10, 3);
    const auto solver = test.create();
    const auto exact = test.cpu.copy(test.args.x);
    for (index_t i = 0; i < exact.size(); ++i) exact.data()[i] = (exact.data()[i] + 0.25) * std::exp(2) - 0.75;
    const auto error_with = [&](index_t steps) {
      test.args.steps = steps;
      test.run(solver);
      return support::relative_error(test.cpu.copy(test.args.y), exact);
    };
    for (const auto& [name, method] : methods) {
      INFO(name);
      test.args.method = method;
      const int order = test.args.method.stages();
      const index_t steps = order == 4 ? 4 : 16;  // few enough that rounding does not show
      CHECK(std::abs(std::log2(error_with(steps) / error_with(2 * steps)) - order) < 0.4);
    }
  });
}

TEST_CASE("ode: a tableau of the user's, with the most stages", "[gpu]") {
  REQUIRE_GPU();
  for_every_kernel<fp32>([](auto& test) {
    tw::ode_tableau& method = test.args.method;
    method.a.clear(), method.b.clear(), method.c.clear();
    for (int stage = 0; stage < tw::ode_tableau::max_stages; ++stage) {
      const auto row = test.cpu.normal({stage}, 0.3);
      method.a.emplace_back(row.data(), row.data() + stage);
      method.b.push_back((stage + 1) / 136.0);
      method.c.push_back(stage / 15.0);
    }
    test.draw_weights({4, 64, 3});
    test.draw_state(20, 3);
    test.args.steps = 2;
    test.check();
  });
}

TEST_CASE("ode: an empty batch, no steps, and steps of no length", "[gpu]") {
  REQUIRE_GPU();
  for_every_kernel<bf16>([](auto& test) {
    test.draw_weights({4, 64, 3});
    const auto solver = test.create();
    test.draw_state(0, 3);
    test.args.steps = 5;
    CHECK(solver.workspace_bytes(test.args) == 0);
    test.run(solver);

    test.args.steps.reset();
    for (const std::vector<double>& times : {std::vector{0.5}, std::vector{0.5, 0.5, 0.5}}) {
      test.draw_state(20, 3);
      test.args.times = times;
      test.run(solver);
      CHECK(support::same_bits(test.args.y, test.args.x));
    }
    CHECK(test.gpu.guards_intact());
  });
}

template <class Format>
static void require_repeatable_solve(const fixture<Format>& test) {
  const auto solver = test.create();
  INFO(solver.describe(test.args).kernel);
  support::require_repeatable([&](support::device_pool& gpu) {
    auto args = test.args;
    args.y = gpu.poisoned<float>({args.x.extent(0), args.x.extent(1)});
    const tw::device_span workspace = gpu.workspace(solver.workspace_bytes(args));
    return support::call{[=, &solver](cudaStream_t stream) { return solver.run(args, workspace, stream); },
                         {tw::detail::footprint::of(args.y)}};
  });
}

TEMPLATE_TEST_CASE("ode: wide networks repeat their bits", "[gpu][repeat]", fp32, tf32, bf16) {
  REQUIRE_GPU();
  const index_t hidden = GENERATE(128, 256, 512, 1024);
  fixture<TestType> test;
  test.draw_weights({65, hidden, hidden, hidden, 64});
  test.draw_state(GENERATE(3, 200, 9000), 64);
  test.args.steps = 2;
  require_repeatable_solve(test);
}

TEMPLATE_TEST_CASE("ode: the same bits directly, from a graph and from eight threads", "[gpu][repeat]", fp32, bf16) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    test.options.columns = tw::ode_columns{{0, 5}, {5, 1}, {6, 2}};
    test.draw_weights({8, 64, 64, 5});
    test.draw_state(300, 5);
    test.args.conditioning = test.gpu.template normal<float>({300, 2});
    test.args.method = tw::ode_method::rk4;
    test.args.times = {0, 0.3, 1};
    require_repeatable_solve(test);
  });
}

TEMPLATE_TEST_CASE("ode: set_weights replaces every weight and bias", "[gpu]", fp32, fp16) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    test.draw_weights({6, 64, 64, 5});
    test.draw_state(30, 5);
    test.args.steps = 2;
    auto solver = test.create();
    test.draw_weights({6, 64, 64, 5}, false);
    REQUIRE_OK(solver.set_weights(test.weights));
    CHECK(test.error(solver) <= TestType::tolerance);
  });
}

TEST_CASE("ode: a state of more than 2^31 elements", "[gpu][large]") {
  REQUIRE_GPU();
  fixture<bf16> test;
  test.draw_weights({33, 64, 32});
  test.args.x = test.args.y = test.gpu.normal<float>({(index_t{1} << 26) + 5, 32});
  test.args.steps = 1;
  CHECK(test.error(test.create()) <= bf16::tolerance);
}

TEST_CASE("ode: a family that cannot run says why", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp32> test;
  test.draw_weights({4, 64, 3});
  test.options.kernel = tw::ode_kernel::cluster;
  test.options.force_portable = true;
  REQUIRE_ERROR(tw::ode<float>::create(test.weights, test.options), "force_portable is set");
}

TEMPLATE_TEST_CASE("ode plans for its stream's green context", "[gpu]", fp32, bf16) {
  REQUIRE_GPU();
  const support::green_context part(GENERATE(2, 8, 16));
  const index_t hidden = GENERATE(512, 1024);
  fixture<TestType> test;
  test.draw_weights({33, hidden, hidden, 32});
  test.draw_state(GENERATE(1, 70), 32);
  test.args.steps = 1;
  test.args.method = tw::ode_method::midpoint;
  const auto solver = test.create();
  INFO("on the whole card, " << solver.describe(test.args).kernel);
  const tw::ode_args<double> host = test.solve_on_host();
  REQUIRE_OK(solver.run(test.args, test.gpu.workspace(solver.workspace_bytes(test.args)), part.stream()));
  support::check_cuda(cudaStreamSynchronize(part.stream()));
  CHECK(support::relative_error(test.some_samples(test.args.y), host.y) <= TestType::tolerance);
  CHECK(test.gpu.guards_intact());
}
