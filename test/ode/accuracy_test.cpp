// Every kernel against the float64 reference.
#include "fixture.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

bool ode_test::available(const tw::ode_options& options) {
  const auto takes_hopper_path = [](tw::ode_kernel family) {
    fixture<bf16> probe;
    probe.options.kernel = family;
    probe.draw_weights({2, 64, 1});
    probe.draw_state(1, 1);
    probe.args.steps = 1;
    const auto solver = tw::ode<__nv_bfloat16>::create(probe.weights, probe.options);
    return solver && solver->describe(probe.args).path == tw::path::hopper;
  };
  static const bool hopper = takes_hopper_path(tw::ode_kernel::wide);
  static const bool clusters = takes_hopper_path(tw::ode_kernel::cluster);
  const bool needs_wgmma = options.kernel == tw::ode_kernel::throughput || options.kernel == tw::ode_kernel::streaming;
  return options.force_portable || hopper || (clusters && !needs_wgmma);
}

TEMPLATE_TEST_CASE("ode: the base form, on every kernel", "[gpu]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    test.draw_weights({6, 64, 50, 5});
    test.args.steps = 3;
    for (const index_t batch : {1, 11, 130}) {
      test.draw_state(batch, 5);
      test.check();
    }
  });
}

// With the case on conditioning, this reaches the code of every kernel.
TEMPLATE_TEST_CASE("ode: deep networks on single blocks and on clusters", "[gpu][sanitize]", fp32, bf16) {
  REQUIRE_GPU();
  using kernel = tw::ode_kernel;
  const auto [family, state, hidden, batch, name] = GENERATE(table<kernel, index_t, index_t, index_t, std::string>(
      {{kernel::throughput, 20, 100, 70, "hidden 128"},
       {kernel::block, 70, 100, 9, "block: 8 samples"},
       {kernel::cluster, 70, 300, 9, "8 samples"},
       {kernel::cluster, 20, 500, 3, "in registers"},
       {kernel::cluster, 40, 250, 3, "cluster of 4"},
       {kernel::cluster, 40, 250, 1000, "cluster of"},
       {kernel::streaming, 100, 500, 70, "hidden 512, cluster of"},
       {kernel::streaming, 150, 100, 70, "any widths"}}));
  fixture<TestType> test;
  test.options.kernel = family;
  if (!available(test.options)) return;
  test.draw_weights({state + 1, hidden, hidden, hidden, state});
  test.draw_state(batch, state);
  test.args.steps = 2;
  const auto solver = test.create();
  const tw::description chosen = solver.describe(test.args);
  INFO(chosen.kernel);
  const bool is_on_hopper = chosen.note.empty();  // other cards have smaller clusters, or less shared memory
  CHECK((chosen.kernel.find(name) != std::string::npos || !is_on_hopper));
  CHECK(test.error(solver) <= TestType::tolerance);
  CHECK(test.gpu.guards_intact());
}

// A large batch takes the smallest cluster that can hold the network, so these reach the products of every width.
TEMPLATE_TEST_CASE("ode: streamed layers of any widths, with conditioning", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  using sizes = std::vector<index_t>;
  const auto [state, hidden] = GENERATE(table<index_t, sizes>({{5, {40, 100, 170, 250, 310}},
                                                               {60, {570, 500, 430, 370, 30}},
                                                               {90, {190}},
                                                               {120, {260, 70}},
                                                               {150, {64, 300}},
                                                               {300, {630, 200}}}));
  fixture<TestType> test;
  test.options.kernel = tw::ode_kernel::streaming;
  test.options.columns = tw::ode_columns{{0, state}, {state, 1}, {state + 1, 3}};
  if (!available(test.options)) return;
  sizes widths{state + 4};
  widths.insert(widths.end(), hidden.begin(), hidden.end());
  widths.push_back(state);
  test.draw_weights(widths);
  test.args.method = tw::ode_method::rk4;
  test.args.steps = 1;
  for (const index_t batch : {70, 17011}) {
    test.draw_state(batch, state);
    test.args.conditioning = test.gpu.template normal<float>({batch, 3});
    test.check();
  }
}

TEST_CASE("ode: a few steps of wide layers in one launch", "[gpu][sanitize]") {
  REQUIRE_GPU();
  fixture<bf16> test;
  test.options.kernel = tw::ode_kernel::wide;
  test.draw_weights({71, 190, 200, 70});
  test.draw_state(70, 70);
  test.args.steps = 4;
  test.check();
}

TEMPLATE_TEST_CASE("ode: wide layers in squares of either size, and in the GEMM's tiles", "[gpu]", fp16, bf16) {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  fixture<TestType> test;
  test.options.kernel = tw::ode_kernel::wide;
  test.options.force_portable = true;
  test.draw_weights({38, 101, 531, 37});
  test.draw_state(GENERATE(1, 20, 70) * index_t{multiprocessors} + 3, 37);
  test.args.method = tw::ode_method::heun;
  test.args.steps = 1;
  test.check();
}

TEMPLATE_TEST_CASE("ode: wide layers whose depth a cluster divides", "[gpu]", tf32, fp16, bf16) {
  REQUIRE_GPU();
  fixture<TestType> test;
  test.options.kernel = tw::ode_kernel::wide;
  test.draw_weights({38, 131, 1100, 1030, 37});
  test.draw_state(GENERATE(5, 65, 130, 321), 37);
  test.args.steps = 2;
  test.check();
}

TEMPLATE_TEST_CASE("ode: deep layers and a wide state, in tiles of either width", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  fixture<TestType> test;
  test.options.kernel = tw::ode_kernel::wide;
  test.options.columns = tw::ode_columns{{0, 259}, {259, 1}, {260, 3}};
  test.draw_weights({263, 301, 100, 257, 259});
  const index_t batch = GENERATE_COPY(index_t{5}, index_t{multiprocessors} * 40 + 3);
  test.draw_state(batch, 259);
  test.args.conditioning = test.gpu.template normal<float>({batch, 3});
  test.args.method = tw::ode_method::heun;
  test.args.steps = 1;
  test.check();
}

TEST_CASE("ode: a last round of few samples takes short tiles", "[gpu]") {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  fixture<bf16> test;
  test.options.kernel = tw::ode_kernel::block;
  test.draw_weights({41, 250, 200, 256, 40});
  test.args.method = tw::ode_method::heun;
  test.args.steps = 2;
  for (const int more : {1, 8 * multiprocessors - 3, 8 * multiprocessors + 1}) {
    test.draw_state(16 * multiprocessors + more, 40);
    test.check();
  }
}

TEST_CASE("ode: many evaluations of a wide network in one launch", "[gpu]") {
  REQUIRE_GPU();
  fixture<bf16> test;
  test.options.kernel = tw::ode_kernel::wide;
  const auto [widths, batch] = GENERATE(table<std::vector<index_t>, index_t>(
      {{{38, 131, 37}, 5}, {{71, 190, 200, 130, 70}, 130}, {{512, 2048, 2111, 511}, 129}}));
  test.draw_weights(widths);
  test.draw_state(batch, widths.back());
  test.args.steps = batch == 5 ? 19 : 4;
  test.check();
}

TEMPLATE_TEST_CASE("ode: networks of many shapes", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  const auto widths = GENERATE(values<std::vector<index_t>>({{2, 64, 1},
                                                             {21, 40, 64, 33, 20},
                                                             {33, 100, 128, 32},
                                                             {14, 100, 112, 97, 100, 100, 13},
                                                             {91, 300, 380, 90},
                                                             {151, 700, 520, 150},
                                                             {51, 128, 100, 50},
                                                             {41, 190, 160, 192, 40},
                                                             {65, 256, 256, 64},
                                                             {9, 64, 64, 64, 64, 64, 64, 64, 64, 8},
                                                             {33, 512, 400, 512, 32},
                                                             {201, 300, 700, 130, 200},
                                                             {301, 1100, 300}}));
  INFO("state " << widths.back() << ", first hidden " << widths[1] << ", layers " << widths.size() - 1);
  fixture<TestType> test;
  test.draw_weights(widths, widths[1] != 100);
  test.args.steps = 1;
  test.args.method = tw::ode_method::heun;
  std::vector<tw::ode<typename TestType::type>> solvers;
  for (const tw::ode_options& options : every_kernel<TestType>()) {
    auto made = tw::ode<typename TestType::type>::create(test.weights, options);
    if (made.error().code() == tw::errc::unsupported && options.kernel != tw::ode_kernel::wide) continue;
    solvers.push_back(example::unwrap(std::move(made)));
  }
  // Each batch takes other tiles.
  for (const index_t batch : {3, 1001, 17011}) {
    test.draw_state(batch, widths.back(), 0.3);
    const tw::ode_args<double> want = test.solve_on_host();
    for (const auto& solver : solvers) {
      INFO(solver.describe(test.args).kernel << ", batch " << batch);
      test.args.y = test.gpu.template poisoned<float>({batch, widths.back()});
      CHECK(test.error(solver, want) <= TestType::tolerance);
    }
  }
  CHECK(test.gpu.guards_intact());
}

TEMPLATE_TEST_CASE("ode: the network by itself, with every activation", "[gpu]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    using real = tw::ode_state_t<typename TestType::type>;
    test.draw_weights({8, 64, 60, 13});
    for (const auto& [name, kind] : activations) {
      INFO(name);
      test.options.activation = kind;
      const tw::ode_field_args<typename TestType::type> args{
          test.gpu.template normal<real>({37, 7}, 2), test.gpu.template poisoned<real>({37, 13}), 0.75, {}, {}};
      const tw::ode_field_args<double> host{test.cpu.copy(args.x), test.cpu.poisoned({37, 13}), args.t, {}, {}};
      const auto solver = test.create();
      REQUIRE_OK(solver.evaluate(args, test.gpu.workspace(solver.workspace_bytes(args))));
      REQUIRE_OK(tw::reference::ode(test.host_weights(), test.options, host));
      CHECK(support::relative_error(test.cpu.copy(args.y), host.y) <= TestType::tolerance);
    }
    CHECK(test.gpu.guards_intact());
  });
}

TEMPLATE_TEST_CASE("ode: features, conditioning, grids, trajectories and the clamp", "[gpu][sanitize]", fp32, bf16) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    using real = tw::ode_state_t<typename TestType::type>;
    constexpr index_t batch = 75;
    test.options.columns = tw::ode_columns{{14, 6}, {0, 5}, {5, 9}};
    test.draw_weights({20, 60, 64, 6});
    test.args.method = tw::ode_method::rk4_three_eighths;
    test.args.times = {1, 0.8, 0.8, 0.1};
    test.args.time_features = test.gpu.template normal<real>({12, 5});
    test.args.trajectory_steps = {0, 1, 3};
    test.args.clamp_low = -1, test.args.clamp_high = 0.5;
    const auto solver = test.create();
    for (const index_t conditions : {batch, index_t{1}}) {
      test.args.x = test.args.y = test.gpu.template normal<real>({batch, 6}, 1, 0, {{1, 0}, 3, 1});
      test.args.conditioning = test.gpu.template normal<real>({conditions, 9});
      test.args.trajectory = test.gpu.template poisoned<real>({3, batch, 6}, {{1, 0, 2}});
      CHECK(test.error(solver) <= TestType::tolerance);
    }
    CHECK(test.gpu.guards_intact());
  });
}

TEST_CASE("ode: the workspace stops growing with the batch, even with conditioning for each sample", "[gpu]") {
  REQUIRE_GPU();
  for_every_kernel<fp16>([](auto& test) {
    constexpr index_t batch = 300'001;
    test.options.columns = tw::ode_columns{{0, 2}, {}, {2, 3}};
    test.draw_weights({5, 64, 64, 2});
    test.draw_state(batch, 2);
    test.args.conditioning = test.gpu.template normal<float>({batch, 3});
    test.args.method = tw::ode_method::midpoint;
    test.args.steps = 1;
    test.check();

    tw::ode_args<__half> fewer = test.args;
    fewer.x = fewer.y = fewer.y.slice(0, 0, batch / 2);
    fewer.conditioning = fewer.conditioning.slice(0, 0, batch / 2);
    CHECK(test.create().workspace_bytes(fewer) == test.create().workspace_bytes(test.args));
  });
}

TEST_CASE("ode: a grid longer than one launch's parameters", "[gpu]") {
  REQUIRE_GPU();
  fixture<fp32> test;
  test.draw_weights({4, 32, 3});
  test.draw_state(5, 3);
  for (int i = 0; i <= 500; ++i) test.args.times.push_back(std::sqrt(i / 500.0));
  test.args.trajectory_steps = {224, 225, 500};
  test.args.trajectory = test.gpu.poisoned<float>({3, 5, 3});
  test.check();
}

TEMPLATE_TEST_CASE("ode: on the benchmark's shapes, a missing step or an uncentred time would show", "[gpu]", fp32,
                   tf32, fp16, bf16) {
  REQUIRE_GPU();
  struct row {
    index_t batch, state, hidden;
    int layers;
  };
  for (const row& shape : {row{8, 64, 256, 2}, row{262144, 2, 64, 2}, row{65536, 32, 128, 2}, row{1024, 64, 256, 2},
                           row{65536, 64, 256, 2}, row{1, 32, 512, 4}, row{4096, 256, 1024, 2}}) {
    fixture<TestType> test;
    test.upload_weights(linear_field(test.cpu, shape.state, shape.hidden, shape.layers, -4.5, 2));
    test.draw_state(shape.batch, shape.state);
    test.args.steps = 3;
    test.check();

    tw::ode_args<double> wrong = test.host_args();
    const auto distance = [&] {
      REQUIRE_OK(tw::reference::ode(test.host_weights(), test.options, wrong));
      return support::relative_error(test.some_samples(test.args.y), wrong.y);
    };
    wrong.method = tw::ode_method::euler;
    CHECK(distance() > 10 * TestType::tolerance);
    wrong.method = tw::ode_method::centred_euler;
    wrong.steps = 2;
    CHECK(distance() > 10 * TestType::tolerance);
    wrong.t1 = 2.0 / 3;
    CHECK(distance() > 10 * TestType::tolerance);
  }
}

TEMPLATE_TEST_CASE("ode: the state and the time keep their bits between steps", "[gpu]", fp16, bf16) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    // Each step adds under 2^-12 of the state, which a 16-bit state would lose entirely.
    test.upload_weights(linear_field(test.cpu, 2, 64, 1, 0, 1));
    test.draw_state(9, 2);
    test.args.x = test.gpu.template normal<float>({9, 2}, 1, 100);
    test.args.steps = 64;
    test.check(1e-4);

    // Nor could a 16-bit time tell these steps apart: the field is t - 4096.
    tw::ode_weights late = linear_field(test.cpu, 2, 64, 1, 0, 1);
    const auto bias = test.cpu.poisoned({64});
    for (index_t i = 0; i < 64; ++i) bias(i) = -4096 * late.layers[0].linear.weight.template load<double>(i, 2);
    late.layers[0].linear.bias = bias;
    test.upload_weights(late);
    test.draw_state(9, 2, 0.01);
    test.args.t0 = 4096, test.args.t1 = 4097;
    test.check();
  });
}

TEMPLATE_TEST_CASE("ode: float states far outside the range of __half", "[gpu]", fp32, tf32) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    test.options.activation = tw::activation_kind::relu;
    test.options.columns = tw::ode_columns{{0, 4}, {}, {}};
    test.draw_weights({4, 64, 64, 4}, false);
    test.weights.layers[0].linear.weight = test.gpu.template normal<float>({64, 4}, 1e7);
    test.weights.layers[2].linear.weight = test.gpu.template normal<float>({4, 64}, 1e-8);
    test.args.steps = 2;
    for (const double scale : {1e-12, 1e12}) {
      test.draw_state(20, 4, scale);
      test.check();
    }
  });
}

TEST_CASE("ode: forward and then backward returns to the start", "[gpu]") {
  REQUIRE_GPU();
  for_every_kernel<fp32>([](auto& test) {
    test.draw_weights({7, 64, 64, 6});
    test.draw_state(50, 6);
    const auto start = test.cpu.copy(test.args.x);
    const auto solver = test.create();
    test.args.method = tw::ode_method::rk4;
    test.args.steps = 16;
    test.run(solver);
    CHECK(support::relative_error(test.cpu.copy(test.args.y), start) > 0.05);
    test.args.x = test.args.y;
    std::swap(test.args.t0, test.args.t1);
    test.run(solver);
    CHECK(support::relative_error(test.cpu.copy(test.args.y), start) <= 1e-5);
  });
}

TEMPLATE_TEST_CASE("ode: a NaN or an outlier in one sample leaves the others alone", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  for_every_kernel<TestType>([](auto& test) {
    constexpr index_t batch = 70;
    constexpr index_t bad = 3;
    test.draw_weights({6, 64, 64, 5});
    test.draw_state(batch, 5);
    test.args.steps = 2;
    test.args.clamp_low = -2;
    const auto solver = test.create();
    test.run(solver);
    const auto clean = test.args.y;

    const auto x = test.cpu.copy(test.args.x);
    x(bad, 1) = std::nan("");
    x(bad + 1, 0) = 1e9;
    for (index_t i = 0; i < 5; ++i) x(bad + 2, i) *= 1e-9;
    test.args.x = test.gpu.template upload<float>(x);
    test.args.y = test.gpu.template normal<float>({batch, 5});
    test.run(solver);
    CHECK(std::isnan(test.cpu.copy(test.args.y)(bad, 4)));
    CHECK(support::same_bits(test.args.y.slice(0, 0, bad), clean.slice(0, 0, bad)));
    CHECK(support::same_bits(test.args.y.slice(0, bad + 3, batch - bad - 3), clean.slice(0, bad + 3, batch - bad - 3)));
  });
}

TEST_CASE("ode: TIGON's trained field matches torchdiffeq", "[gpu]") {
  REQUIRE_GPU();
  const example::safetensors file = support::data_file("tigon_ode");
  for_every_kernel<fp32>([&](auto& test) {
    if (test.options.kernel == tw::ode_kernel::cluster) return;  // 16 units cannot be divided
    test.options.activation = tw::activation_kind::tanh;
    test.options.columns = tw::ode_columns{{1, 3}, {0, 1}, {}};
    test.upload_weights(layers_of(file));
    test.args.x = test.gpu.template upload<float>(file.tensor<2>("x"));
    test.args.times = support::host_values(tw::detail::footprint::of(file.tensor<1>("times")));
    for (const auto& [name, method] : {methods[1], methods[2], methods[5], {"midpoint_backwards", methods[2].second}}) {
      INFO(name);
      if (std::string(name) == "midpoint_backwards") std::reverse(test.args.times.begin(), test.args.times.end());
      test.args.y = test.gpu.template poisoned<float>({test.args.x.extent(0), 3});
      test.args.method = method;
      test.run(test.create());
      CHECK(support::relative_error(test.cpu.copy(test.args.y), file.tensor<2>(name)) <= 1e-5);
    }
  });
}

TEMPLATE_TEST_CASE("ode: the example's trained flow", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  const example::safetensors file = support::case_file("ode_flow");
  for_every_kernel<TestType>([&](auto& test) {
    test.upload_weights(layers_of(file));
    test.draw_state(79, 2);
    test.args.steps = 32;
    test.check();
  });
}
