// The public device functions, and operators with fixed tiles.
#include "fixture.hpp"
#include "support/launch.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

extern template class tileweld::ode<__nv_bfloat16>;

namespace {

struct many_samples : tw::ode_block_tiles {
  static constexpr int samples = 16;
  static constexpr int hidden = 96;
};

struct odd_widths : tw::ode_throughput_tiles {
  static constexpr int state = 48;
  static constexpr int hidden = 192;
};

using mlp = tw::block_mlp<__nv_bfloat16, many_samples>;

/// x'' = -frequency^2 x from (1, 0), with a frequency for each thread; the last step is taken by itself.
__global__ void oscillate(const __grid_constant__ tw::ode_integrator method, float* slopes, float* positions) {
  const float frequency = static_cast<float>(threadIdx.x) / 16;
  const auto field = [&](const float (&x)[2], float /*t*/, float (&velocity)[2]) {
    velocity[0] = x[1];
    velocity[1] = -frequency * frequency * x[0];
  };
  float x[] = {1, 0};
  const tw::ode_slopes mine{slopes + threadIdx.x, static_cast<int>(blockDim.x)};
  method.integrate(x, 0, 0.98F, 49, field, mine);
  method.step(x, 0.98F, 1, field, mine);
  positions[threadIdx.x] = x[0];
}

__global__ void __launch_bounds__(mlp::threads) evaluate(const __grid_constant__ tw::ode_network<__nv_bfloat16> network,
                                                         tw::view<const float, 2> x, float t, tw::view<float, 2> y) {
  __shared__ mlp::storage storage;
  mlp field(network, storage);
  float input[mlp::values];
  float output[mlp::values];
  for (int i = 0; i < mlp::values; ++i)
    input[i] = mlp::feature(i) < x.extent(1) ? x(mlp::sample(i), mlp::feature(i)) : 0;
  field(input, t, output);
  for (int i = 0; i < mlp::values; ++i) y(mlp::sample(i), mlp::feature(i)) = output[i];
}

}  // namespace

TEST_CASE("ode_integrator: a field of the user's", "[gpu][sanitize]") {
  REQUIRE_GPU();
  constexpr int threads = 32;
  support::device_pool gpu;
  support::host_pool cpu;
  const auto method = tw::ode_integrator::create(tw::ode_method::rk4);
  REQUIRE_OK(method);
  const auto positions = gpu.poisoned<float>({threads});
  support::launch(oscillate, {1, threads}, *method, gpu.poisoned<float>({method->stages() - 1, 2, threads}).data(),
                  positions.data());
  const auto want = cpu.poisoned({threads});
  for (int i = 0; i < threads; ++i) want(i) = std::cos(i / 16.0);
  CHECK(support::relative_error(cpu.copy(positions), want) <= 1e-5);
  CHECK(gpu.guards_intact());
}

TEST_CASE("block_mlp: the network on a tile, with zeros past its width", "[gpu][sanitize]") {
  REQUIRE_GPU();
  fixture<bf16> test;
  test.draw_weights({41, 90, 70, 35});
  const auto solver = test.create();
  const auto network = solver.network();
  REQUIRE_OK(network);
  REQUIRE_OK(mlp::check(*network));
  const auto x = test.gpu.normal<float>({mlp::samples, 40});
  const auto y = test.gpu.poisoned<float>({mlp::samples, mlp::threads});
  support::launch(evaluate, {1, mlp::threads}, *network, x, 0.5F, y);

  const auto want = test.cpu.normal({mlp::samples, mlp::threads}, 0);
  const tw::ode_field_args<double> host{test.cpu.copy(x), want.slice(1, 0, 35), 0.5, {}, {}};
  REQUIRE_OK(tw::reference::ode(test.host_weights(), test.options, host));
  CHECK(support::relative_error(test.cpu.copy(y), want) <= bf16::tolerance);

  test.draw_weights({41, 100, 35});
  REQUIRE_ERROR(mlp::check(*test.create().network()), "Tiles::hidden is 96; this network needs 128");
  test.options.columns = tw::ode_columns{{0, 35}, {}, {35, 6}};
  REQUIRE_ERROR(test.create().network(), "6 conditioning columns");
}

TEMPLATE_TEST_CASE("ode: fixed tiles", "[gpu]", many_samples, odd_widths) {
  REQUIRE_GPU();
  using solver_type = tw::ode<__nv_bfloat16, TestType>;
  fixture<bf16> test;
  test.options.force_portable = GENERATE(false, true);
  test.draw_weights({41, 170, 40});
  test.draw_state(150, 40);
  test.args.steps = 3;
  const auto solver = solver_type::create(test.weights, test.options);
  REQUIRE_OK(solver);
  REQUIRE_OK(solver->run(test.args));
  const tw::ode_args<double> host = test.host_args();
  REQUIRE_OK(tw::reference::ode(test.host_weights(), test.options, host));
  CHECK(support::relative_error(test.some_samples(test.args.y), host.y) <= bf16::tolerance);

  test.draw_weights({301, 64, 300});
  REQUIRE_ERROR(solver_type::create(test.weights, test.options), "no kernel that options.kernel and Tiles allow");
}
