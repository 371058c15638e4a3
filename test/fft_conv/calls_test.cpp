// The FFT convolution's own promises around a call: every kernel repeats its bits, and follows new weights.
#include "fixture.hpp"

using namespace fft_conv_test;

TEST_CASE("fft_conv: a call keeps to what create was given, and may have no length", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  setup<float> made(scenario{200});
  auto conv = made.create();
  const tw::fft_conv_args<float> too_long{
      made.gpu.normal<float>({1, 3, 201}), {}, {}, made.gpu.poisoned<float>({1, 3, 201}), {}};
  REQUIRE_ERROR(conv.run(too_long), "u has length 201; the operator was created with max_length 200");
  CHECK(support::is_poisoned(too_long.y));
  REQUIRE_ERROR(conv.set_weights({made.weights.filter, {}}), "skip is missing");
  REQUIRE_OK(conv.run({made.args.u.slice(2, 0, 0), {}, {}, made.args.y.slice(2, 0, 0), {}}));
  made.check(conv);
}

TEMPLATE_TEST_CASE("fft_conv: the same bits from streams, graphs and threads", "[fft_conv][gpu][repeat]", float, __half,
                   double) {
  REQUIRE_GPU();
  for (scenario s : one_for_each_kernel()) {
    s.batch = 40;
    const setup<TestType> made(s);
    const auto conv = made.create();
    support::require_repeatable([&](support::device_pool& gpu) -> support::call {
      tw::fft_conv_args<TestType> args = made.args;
      args.y = gpu.poisoned<TestType>({s.batch, s.channels, s.length});
      const tw::device_span workspace = gpu.workspace(conv.workspace_bytes(args));
      return {[&conv, args, workspace](cudaStream_t stream) { return conv.run(args, workspace, stream); },
              {support::footprint::of(args.y)}};
    });
  }
}

TEMPLATE_TEST_CASE("fft_conv: a captured graph follows set_weights", "[fft_conv][gpu]", float, __half, double) {
  REQUIRE_GPU();
  for (const scenario& s : one_for_each_kernel()) {
    setup<TestType> made(s);
    auto conv = made.create();
    const tw::device_span workspace = made.gpu.workspace(conv.workspace_bytes(made.args));
    const support::unique_stream stream = support::make_stream();
    const support::unique_graph graph =
        support::capture([&](cudaStream_t on) { return conv.run(made.args, workspace, on); }, stream.get());
    made.weights = {made.gpu.template normal<__half>({s.groups, made.weights.filter.extent(1)}),
                    made.gpu.template normal<double>({s.channels})};
    REQUIRE_OK(conv.set_weights(made.weights, stream.get()));
    support::check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
    support::check_cuda(cudaStreamSynchronize(stream.get()));
    CHECK(error_of(made.weights, made.options, made.args) <= made.tolerance());
  }
}
