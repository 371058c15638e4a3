// Hyena's own promises around a call: in place, new weights, the same bits, and large sizes.
#include "fixture.hpp"

namespace hyena_test {
namespace {

TEST_CASE("hyena runs in place", "[gpu]") {
  REQUIRE_GPU();
  fixture<__half> test({}, {});
  const auto both = test.gpu.upload<__half>(support::host_pool().copy(test.args.x));
  REQUIRE_OK(test.layer.run({both, both}, test.workspace));
  test.check_output(test.args.x, both);
}

TEST_CASE("a captured hyena follows set_weights", "[gpu]") {
  REQUIRE_GPU();
  const auto [order, source] =
      GENERATE(std::pair{3, taps_from::view}, std::pair{2, taps_from::silu}, std::pair{3, taps_from::sine});
  model shape{causal, order, 64, 360, 3, source};
  fixture<__half> test(shape, {2, shape.max_length});
  const support::unique_stream stream = support::make_stream();
  const support::unique_graph graph =
      support::capture([&](cudaStream_t on) { return test.layer.run(test.args, test.workspace, on); }, stream.get());

  test.weights = shape.weights<__half>(test.gpu);
  support::check_cuda(cudaDeviceSynchronize());
  REQUIRE_OK(test.layer.set_weights(test.weights, stream.get()));

  // Rejected weights leave the accepted ones in place, even the parts that come before the fault.
  tw::hyena_weights bad = shape.weights<__half>(test.gpu);
  bad.mixer.long_filters.back().skip = {};
  REQUIRE_ERROR(test.layer.set_weights(bad, stream.get()),
                "long filter " + std::to_string(order - 2) + ": skip is missing");
  shape.short_taps = 5;
  REQUIRE_ERROR(test.layer.set_weights(shape.weights<__half>(test.gpu), stream.get()),
                "value_filter.weight is [64, 5]; expected [64, 3]");

  support::check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
  support::check_cuda(cudaStreamSynchronize(stream.get()));
  test.check_output(test.args.x, test.args.y);
}

TEST_CASE("a Hyena call keeps to what create was given, and may have no length", "[gpu]") {
  REQUIRE_GPU();
  fixture<float> test({}, {});
  const auto x = test.args.x;
  const auto y = test.args.y;
  const auto too_long = test.gpu.poisoned<float>({1, 301, 64});
  REQUIRE_ERROR(test.layer.run({too_long, too_long}), "x has length 301; the operator was created with max_length 300");
  REQUIRE_ERROR(test.layer.run({y.flipped(1), y}, test.workspace), "y overlaps x");
  REQUIRE_OK(test.layer.run({x.slice(1, 0, 0), y.slice(1, 0, 0)}));

  const auto mixer = example::unwrap(tw::hyena_mixer<float>::create(test.weights.mixer, {test.options}));
  const auto value = x.transposed();
  REQUIRE_ERROR(mixer.run({value, {value}, y.transposed()}), "gates has 1 entries; expected 2");
  REQUIRE_ERROR(mixer.run({value, {value, {}}, y.transposed()}), "gates[1] is missing");
  REQUIRE_ERROR(mixer.run({value, {value, y.transposed()}, y.transposed()}), "y overlaps gates[1]");
  CHECK(support::is_poisoned(y));
}

TEMPLATE_TEST_CASE("hyena repeats its bits", "[gpu][repeat]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  // One transform, a chain of them, and inputs too wide for the gating projection.
  const auto [order, channels, batch] = GENERATE(std::tuple(2, 264, 32), std::tuple(3, 640, 8), std::tuple(2, 832, 8));
  const auto [portable, mode] = GENERATE(std::pair(true, tw::precision::fp32), std::pair(false, tw::precision::fp32),
                                         std::pair(false, tw::precision::tf32));
  fixture<TestType> test({causal, order, channels, 1000}, {batch, 1000, portable, mode});
  INFO(test.layer.describe(test.args).kernel);
  support::require_repeatable([&](support::device_pool& gpu) -> support::call {
    tw::hyena_args<TestType> args = test.args;
    args.y = gpu.poisoned<TestType>({args.y.extent(0), args.y.extent(1), args.y.extent(2)});
    return {[&test, args, workspace = gpu.workspace(test.workspace.bytes)](cudaStream_t stream) {
              return test.layer.run(args, workspace, stream);
            },
            {tw::detail::footprint::of(args.y)}};
  });
}

TEST_CASE("hyena's streams may pass 2^32 elements", "[gpu][large]") {
  REQUIRE_GPU();
  constexpr index_t batch = 22'000;
  fixture<__nv_bfloat16> test({base, 2, 64, 1024}, {batch, 1024});
  REQUIRE_OK(test.layer.run(test.args, test.workspace));
  test.check_output(test.args.x.slice(0, 0, 2, batch - 1), test.args.y.slice(0, 0, 2, batch - 1));
}

}  // namespace
}  // namespace hyena_test
