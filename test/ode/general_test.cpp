// What only the general kernel has: the layers' further parts, divergences and adaptive steps.
#include <random>

#include "fixture.hpp"
#include "ode/sbi.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

namespace {

constexpr network_parts every_part{6, true, true, true, true};

/// [x, sinusoids, conditioning] through three hidden layers.
template <class Format>
void draw_network(fixture<Format>& test, index_t batch, index_t state, index_t hidden) {
  using real = typename fixture<Format>::real;
  test.options.activation = tw::activation_kind::gelu;
  test.options.columns = tw::ode_columns{{0, state}, {state, 6}, {state + 6, 2}};
  test.draw_weights({state + 8, hidden + 9, hidden, hidden, state});
  add_parts<typename Format::type>(test.gpu, test.weights, every_part);
  test.draw_state(batch, state);
  test.args.conditioning = test.gpu.template normal<real>({batch, 2});
}

template <class Format>
void make_adaptive(fixture<Format>& test, const tw::ode_adaptive& limits) {
  test.args.adaptive = limits;
  test.args.step_counts = test.gpu.template poisoned<int>({test.args.x.extent(0)});
  test.args.arrived = test.gpu.template poisoned<bool>({test.args.x.extent(0)});
}

}  // namespace

TEMPLATE_TEST_CASE("ode: norms, skips, time biases and a standardised input, with either divergence", "[gpu][sanitize]",
                   fp32, tf32, bf16, fp64) {
  REQUIRE_GPU();
  using real = tw::ode_state_t<typename TestType::type>;
  const auto [batch, state, hidden] = GENERATE(table<index_t, index_t, index_t>({{21, 3, 40}, {3, 17, 140}}));
  fixture<TestType> test;
  test.options.force_portable = GENERATE(false, true);
  draw_network(test, batch, state, hidden);
  test.args.method = tw::ode_method::heun;
  test.args.times = {0.9, 0.7, 0.6};
  test.check();
  test.args.divergence = test.gpu.template poisoned<real>({batch});
  if (state > 16) test.args.noise = test.gpu.template normal<real>({batch, state});
  test.check();
}

TEST_CASE("ode: narrow networks whose first layer goes in parts, on one warpgroup and on two", "[gpu]") {
  REQUIRE_GPU();
  const auto [first, hidden, block_samples] =
      GENERATE(table<index_t, index_t, index_t>({{300, 100, 1}, {130, 120, 70}}));
  const int multiprocessors = support::multiprocessors();
  const index_t batch = block_samples * multiprocessors + 1;
  fixture<fp32> test;
  test.options.activation = first == 300 ? tw::activation_kind::tanh : tw::activation_kind::silu;
  test.options.columns = tw::ode_columns{{0, 2}, {}, {}};
  test.draw_weights({2, first, hidden, hidden, 2});
  add_parts<float>(test.gpu, test.weights, {40, true, true, true}, 1);
  test.draw_state(batch, 2);
  test.args.steps = 2;
  test.check();
  test.args.steps = 1;
  test.args.divergence = test.gpu.poisoned<float>({batch});
  test.check();
}

TEST_CASE("ode: a first layer's last parts read only the time and the conditioning", "[gpu][sanitize]") {
  REQUIRE_GPU();
  constexpr index_t batch = 19;
  constexpr index_t first = 250;
  const auto [stateful, rows] = GENERATE(table<index_t, index_t>({{0, 1}, {112, 1}, {112, 19}, {113, 1}, {250, 1}}));
  fixture<fp32> test;
  test.options.activation = tw::activation_kind::gelu;
  test.options.columns = tw::ode_columns{{6, 3}, {0, 6}, {9, 2}};
  test.draw_weights({11, first, 40, 40, 3});
  add_parts<float>(test.gpu, test.weights, {6, true, true, true}, 1);
  tw::any_view<2>& weight = test.weights.layers[0].linear.weight;
  const auto branched = test.cpu.copy(weight);
  for (index_t i = 3 * stateful; i < 3 * first; ++i) branched(i / 3, 6 + i % 3) = 0;
  weight = test.gpu.upload<float>(branched);
  test.draw_state(batch, 3);
  test.args.conditioning = test.gpu.normal<float>({rows, 2});
  test.args.method = tw::ode_method::heun;
  test.args.times = {0.9, 0.7, 0.6};
  test.check();
  test.args.divergence = test.gpu.poisoned<float>({batch});
  if (stateful > 0) test.check();
}

TEMPLATE_TEST_CASE("ode: the field and its divergence, at a time for each sample", "[gpu]", fp32, fp16, fp64) {
  REQUIRE_GPU();
  using real = tw::ode_state_t<typename TestType::type>;
  constexpr index_t batch = 30;
  fixture<TestType> test;
  draw_network(test, batch, 16, 50);
  for (const auto& [name, kind] : activations) {
    INFO(name);
    const bool has_kink = kind == tw::activation_kind::relu || kind == tw::activation_kind::selu;
    if (has_kink && std::is_same_v<TestType, fp16>) continue;  // rounded inputs fall on either side of it
    test.options.activation = kind;
    tw::ode_field_args<typename TestType::type> args{test.args.x, test.args.y, 0, {}, test.args.conditioning};
    args.times = test.gpu.template uniform<real>({batch}, 0, 1);
    args.divergence = test.gpu.template poisoned<real>({batch});
    const tw::ode_field_args<double> host{
        test.cpu.copy(args.x),     test.cpu.poisoned({batch, 16}), 0, {}, test.cpu.copy(args.conditioning),
        test.cpu.copy(args.times), test.cpu.poisoned({batch})};
    const auto solver = test.create();
    REQUIRE_OK(solver.evaluate(args, test.gpu.workspace(solver.workspace_bytes(args))));
    REQUIRE_OK(tw::reference::ode(test.host_weights(), test.options, host));
    CHECK(support::relative_error(test.cpu.copy(args.y), host.y) <= TestType::tolerance);
    CHECK(support::relative_error(test.cpu.copy(args.divergence), host.divergence) <= TestType::tolerance);
  }
  CHECK(test.gpu.guards_intact());
}

TEST_CASE("ode: in double, adaptive steps are the reference's, one by one", "[gpu][sanitize]") {
  REQUIRE_GPU();
  fixture<fp64> test;
  draw_network(test, 7, 2, 12);
  make_adaptive(test, {1e-3, 1e-4});
  if (GENERATE(false, true)) {
    test.args.times = {1, 0.5, 0.5, 0.7};
    test.args.trajectory_steps = {0, 2};
    test.args.trajectory = test.gpu.poisoned<double>({2, 7, 2});
    test.args.divergence = test.gpu.poisoned<double>({7});
  }
  const tw::ode_args<double> host = test.solve_on_host();
  CHECK(test.error(test.create(), host) <= 1e-9);  // an error estimate cancels, and the next size follows it
  CHECK(support::relative_error(test.some_samples<int>(test.args.step_counts), host.step_counts) == 0);
  CHECK(support::relative_error(test.some_samples(test.args.arrived), test.cpu.normal({7}, 0, 1)) == 0);
  CHECK(test.gpu.guards_intact());
}

TEST_CASE("ode: adaptive steps meet their tolerance, and a sample's do not depend on its batch", "[gpu]") {
  REQUIRE_GPU();
  constexpr index_t batch = 700;
  fixture<fp32> test;
  draw_network(test, batch, 3, 24);
  test.args.adaptive = {1e-11, 1e-11};
  const tw::ode_args<double> exact = test.solve_on_host();
  make_adaptive(test, {1e-6, 1e-6});
  const auto solver = test.create();
  CHECK(test.error(solver, exact) <= 1e-5);
  const auto steps = test.cpu.copy(test.args.step_counts);
  CHECK(*std::min_element(steps.data(), steps.data() + batch) < *std::max_element(steps.data(), steps.data() + batch));

  const auto together = test.args.y.slice(0, 333, 5);
  test.args.x = test.args.x.slice(0, 333, 5), test.args.conditioning = test.args.conditioning.slice(0, 333, 5);
  test.args.y = test.gpu.poisoned<float>({5, 3});
  make_adaptive(test, {1e-6, 1e-6});
  test.run(solver);
  CHECK(support::same_bits(test.args.y, together));
}

TEMPLATE_TEST_CASE("ode: adaptive steps on drawn networks, times and strides", "[gpu][property]", fp32, bf16, fp64) {
  REQUIRE_GPU();
  using real = typename fixture<TestType>::real;
  constexpr bool is_double = std::is_same_v<real, double>;
  for (int seed = 0; seed < tw::detail::ceil_div(support::property_cases(24), 3); ++seed) {
    INFO("seed " << seed);
    std::seed_seq seeds{seed, static_cast<int>(tw::element_type_of<typename TestType::type>)};
    std::mt19937 random(seeds);
    const auto draw = [&](index_t low, index_t high) { return std::uniform_int_distribution(low, high)(random); };
    const auto place = [&](int rank) { return support::random_placement(random, rank); };
    fixture<TestType> test({}, seed + 1);
    test.options.force_portable = draw(0, 1) == 0;
    const index_t batch = draw(0, 3) == 0 ? draw(60, 150) : draw(1, 12);
    const index_t state = draw(1, 20);
    draw_network(test, batch, state, draw(0, 3) == 0 ? draw(120, 160) : draw(16, 48));
    test.args.y = test.gpu.template normal<real>({batch, state}, 1, 0, place(2));
    test.args.x = draw(0, 2) == 0 ? test.args.y : test.gpu.template normal<real>({batch, state}, 1, 0, place(2));
    for (index_t count = draw(2, 4); count > 0; --count)
      test.args.times.push_back(static_cast<double>(draw(0, 5)) / 10);
    if (draw(0, 1) == 0) {
      test.args.trajectory_steps = {draw(0, 1)};
      test.args.trajectory = test.gpu.template poisoned<real>({1, batch, state}, place(3));
    }
    if (draw(0, 1) == 0) {
      test.args.divergence = test.gpu.template poisoned<real>({batch}, place(1));
      if (state > 4) test.args.noise = test.gpu.template normal<real>({batch, state}, 1, 0, place(2));
    }

    // Double takes the reference's very steps. Float takes its own, and is held to a finer solve.
    make_adaptive(test, is_double ? tw::ode_adaptive{1e-4, 1e-5} : tw::ode_adaptive{1e-8, 1e-8});
    const tw::ode_args<double> host = test.solve_on_host();
    if (!is_double) test.args.adaptive = {1e-6, 1e-6};
    CHECK(test.error(test.create(), host) <= (is_double ? 1e-9 : 1e-5));
    if (is_double)
      CHECK(support::relative_error(test.template some_samples<int>(test.args.step_counts), host.step_counts) == 0);
    CHECK(support::device_values(support::footprint::of(test.args.arrived)) == std::vector<double>(batch, 1));
    CHECK(test.gpu.guards_intact());
  }
}

TEST_CASE("ode: a sample that does not arrive says so, gives NaN, and leaves the others alone", "[gpu]") {
  REQUIRE_GPU();
  // dx/dt = -30 x: 0 takes the fewest steps, and NaN never arrives.
  fixture<fp32> test;
  test.upload_weights(linear_field(test.cpu, 1, 8, 1, -30, 0));
  const std::vector<float> starts{0, 1, NAN};
  test.args.x = test.gpu.upload(starts).broadcast(1);
  test.args.y = test.gpu.normal<float>({3, 1});
  test.args.times = {0, 1e-4, 1};
  test.args.trajectory_steps = {1, 2};
  test.args.trajectory = test.gpu.normal<float>({2, 3, 1});
  make_adaptive(test, {1e-5, 1e-6, 12});
  test.run(test.create());
  const auto trajectory = test.cpu.copy(test.args.trajectory);
  const auto y = test.cpu.copy(test.args.y);
  CHECK(support::device_values(support::footprint::of(test.args.arrived)) == std::vector<double>{1, 0, 0});
  CHECK(test.cpu.copy(test.args.step_counts)(1) == 12);
  CHECK(std::abs(trajectory(0, 1, 0) - std::exp(-30e-4)) < 1e-6);
  CHECK((y(0, 0) == 0 && std::isnan(y(1, 0)) && std::isnan(trajectory(1, 1, 0)) && std::isnan(y(2, 0))));
}

TEST_CASE("ode: the general kernel holds the widths that its error names", "[gpu]") {
  REQUIRE_GPU();
  const auto check_limit = [](auto format, index_t widest) {
    fixture<decltype(format)> test;
    test.options.shared_memory_limit = tw::detail::portable_shared_bytes;
    test.options.columns = tw::ode_columns{{0, 2}, {}, {}};
    test.draw_weights({2, widest, 2});
    add_parts<float>(test.gpu, test.weights, {widest / 2, false, true, true});
    test.draw_state(3, 2);
    test.args.steps = 1;
    test.check();
    test.weights = {};
    test.draw_weights({2, 4 * widest, 2});
    add_parts<float>(test.gpu, test.weights, {0, false, true});
    REQUIRE_ERROR(tw::ode<typename decltype(format)::type>::create(test.weights, test.options), "within 512");
  };
  check_limit(fp32{}, 512);
  check_limit(fp64{}, 256);
}

TEST_CASE("ode: sbi's trained posterior", "[gpu]") {
  REQUIRE_GPU();
  const example::safetensors file = support::data_file("sbi_fmpe");
  example::sbi_posterior model(file);
  fixture<fp32> test(model.options());
  test.weights = model.weights([&](const auto& tensor) { return test.gpu.upload<float>(tensor); });
  const auto solver = test.create();
  const auto given = [&](const char* name) { return test.gpu.upload<float>(file.tensor<2>(name)); };
  tw::ode_args<float>& args = test.args;
  const index_t batch = file.tensor<2>("noise").extent(0);
  args.y = test.gpu.poisoned<float>({batch, 2});
  args.divergence = test.gpu.poisoned<float>({batch});

  const tw::ode_field_args<float> field{
      given("noise"), args.y, 0, {}, given("field.observed"), test.gpu.upload<float>(file.tensor<1>("field.t")),
      args.divergence};
  REQUIRE_OK(solver.evaluate(field, test.gpu.workspace(solver.workspace_bytes(field))));
  CHECK(support::relative_error(test.cpu.copy(args.y), file.tensor<2>("field.velocity")) <= 1e-4);
  CHECK(support::relative_error(test.cpu.copy(args.divergence), file.tensor<1>("field.divergence")) <= 1e-4);

  const auto check = [&](const std::string& name, const char* start, const char* observed, double bound) {
    INFO(name);
    const bool samples = std::string(start) == "noise";
    args.x = given(start), args.conditioning = given(observed);
    args.t0 = samples ? 1 : 0, args.t1 = 1 - args.t0;
    test.run(solver);
    const auto noise = samples ? test.cpu.copy(args.x) : test.cpu.copy(args.y);
    const auto density = test.cpu.copy(args.divergence);
    for (index_t i = 0; i < batch; ++i)
      density(i) = example::normal_log_density(noise.select(0, i)) + (samples ? -density(i) : density(i));
    CHECK(support::relative_error(test.cpu.copy(args.y), file.tensor<2>(name + (samples ? ".samples" : ".noise"))) <=
          bound);
    CHECK(support::relative_error(density, file.tensor<1>(name + ".log_density")) <= bound);
  };
  args.method = tw::ode_method::rk4, args.steps = 50;
  check("rk4", "noise", "observed", 1e-4);
  check("rk4_each", "noise", "field.observed", 1e-4);
  check("rk4_back", "exact.samples", "observed", 1e-4);
  args.method = {}, args.steps.reset(), args.adaptive = tw::ode_adaptive{};
  check("exact", "noise", "observed", 1e-3);
  args.divergence = {};
  test.run(solver);
  CHECK(support::relative_error(test.cpu.copy(args.y), file.tensor<2>("exact.samples")) <= 1e-3);
}
