// The accuracy rule on awkward values, on both paths.
#include <catch2/generators/catch_generators_range.hpp>

#include <cmath>

#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

TEST_CASE("a loud triangle channel behind shut gates takes no bits from the others", "[gpu]") {
  REQUIRE_GPU();
  const double loudness = GENERATE(100.0, 1e4);
  fixture<fp32> call({1, 16, 128, 128});
  for (const auto& layer : {call.weights.proj_a, call.weights.proj_b}) rescale(layer.weight.slice(0, 5, 1), loudness);
  for (const auto& layer : {call.weights.gate_a, call.weights.gate_b}) rescale(layer.bias.slice(0, 5, 1), 0, -40);
  const tw::view<double, 4> want = call.expected();
  call.on_both_paths([&](const auto& got) { CHECK(support::relative_error(got, want) <= 1e-6); });
}

TEST_CASE("triangle gates keep their relative accuracy as they shut", "[gpu]") {
  REQUIRE_GPU();
  // Few, half and nearly all of the logits are too low for the resident kernels' tanh.
  const double bias = GENERATE(-4.5, -8.0, -11.0);
  const bool at_output = GENERATE(false, true);
  CAPTURE(bias, at_output);
  fixture<tf32> call({1, 40, 64, 32});
  call.weights.norm_out.bias = call.weights.proj_out.bias = {};
  rescale((at_output ? call.weights.gate_out : call.weights.gate_a).bias, 0, bias);
  const tw::view<double, 4> want = call.expected();
  call.on_both_paths([&](const auto& got) { CHECK(support::relative_error(got, want) <= 1.5e-3); });
}

TEST_CASE("a masked position's shut gate changes no bit of another position", "[gpu]") {
  REQUIRE_GPU();
  constexpr index_t live = 24;
  constexpr index_t padding = 16;
  fixture<bf16> call({1, live + padding, 64, 32});
  rescale(call.weights.gate_a.bias, 0, -5);
  const auto mask = call.gpu.normal<float>({1, live + padding, live + padding}, 0, 1);
  rescale(mask.slice(2, live, padding), 0);
  call.args.mask = mask;
  call.run();
  const auto before = call.cpu.copy(call.args.out.slice(2, 0, live));
  rescale(call.z.slice(2, live, padding), -1);
  call.run();
  CHECK(support::relative_error(call.cpu.copy(call.args.out.slice(2, 0, live)), before) == 0);
}

TEMPLATE_TEST_CASE("triangle takes a floating mask of any size", "[gpu]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  const double size = GENERATE(8.0, 1e4, 1e-4, -3.0);
  const index_t width = GENERATE(2, 32);
  CAPTURE(size, width);
  fixture<TestType> call({1, 16, width, 32});
  call.args.mask = call.gpu.template normal<float>({1, 16, 16}, 0, size);
  call.check();
}

TEST_CASE("triangle in bf16 takes every binade of t, and gives NaN where it is not finite", "[gpu]") {
  REQUIRE_GPU();
  constexpr index_t length = 40;
  fixture<bf16> call({1, length, GENERATE(16, 136), 32});
  call.weights = random_weights<__nv_bfloat16>(call.gpu, call.shape[3], call.hidden, false);
  call.weights.norm_out.bias = {};
  // t[i, j] grows with both indices, from 2^-90 to 2^58.
  std::vector<float> rows(length);
  for (index_t i = 0; i < length; ++i) rows[i] = std::exp2(1.9F * static_cast<float>(i) - 46);
  const auto use_rows = [&] {
    call.args.mask = tw::view(call.gpu.upload(rows).data(), 1, length).broadcast(2, length);
  };
  use_rows();
  call.check_stretches();

  constexpr index_t broken = 17;
  rows[broken] = GENERATE(INFINITY, NAN);
  use_rows();
  call.on_both_paths([&](const auto& got) {
    index_t wrong = 0;
    for (index_t i = 0; i < length * length; ++i)
      wrong += std::isnan(got(0, i / length, i % length, 0)) != (i / length == broken || i % length == broken) ? 1 : 0;
    CHECK(wrong == 0);
  });
}

TEMPLATE_TEST_CASE("triangle keeps the accuracy rule under each twist", "[gpu]", fp32, tf32, fp16, bf16) {
  REQUIRE_GPU();
  // Hopper takes a resident block, clusters and tiles. The portable path takes tiles, and the plain kernels for the
  // last.
  const sizes shape = GENERATE(sizes{1, 40, 40, 32}, sizes{1, 39, 136, 40}, sizes{1, 6, 712, 24});
  const twist chosen = GENERATE(from_range(twists()));
  const double size = GENERATE(316.0, 1e10);
  CAPTURE(shape.channels, chosen.name, size);
  fixture<TestType> call(shape, shape.channels > 128);
  call.apply(chosen, size, 1);
  call.check_stretches();
}

TEMPLATE_TEST_CASE("triangle channels of all sizes are as accurate as plain arithmetic", "[gpu]", fp32, tf32, fp16,
                   bf16) {
  REQUIRE_GPU();
  using T = typename TestType::type;
  fixture<TestType> call({1, 40, 40, 32});
  call.weights = random_weights<T>(call.gpu, 40, 32, false);
  std::mt19937 random(GENERATE(1U, 2U));
  for (const auto& layer : {call.weights.proj_a, call.weights.proj_b}) {
    support::make_awkward(support::footprint::of(layer.weight), support::awkwardness::uneven_scales, 1e10, 0, random);
  }
  call.weights.norm_out.bias = {};
  const tw::view<double, 4> want = call.expected();
  const tw::triangle_args<double> plain = call.host_args();
  plain_update<T>(on_host(call.cpu, call.weights), call.options, 0)(plain);
  const double allowed = std::max(call.tolerance, 2 * support::relative_error(plain.out, want));
  call.on_both_paths([&](const auto& got) { CHECK(support::relative_error(got, want) <= allowed); });
}
