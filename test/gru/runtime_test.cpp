// The GRU in a part of the card, and on memory that a graph allocates.
#include "gru/checks.hpp"
#include "support/green_context.hpp"

using namespace gru_fixture;

TEMPLATE_TEST_CASE("gru plans for its stream's green context", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  const support::green_context part(GENERATE(2, 8, 16));
  const shape sizes = GENERATE(shape{6, 2, 8, 256, "fff"}, shape{3, 1, 8, 512, "b"}, shape{2, 40, 8, 1024, "f"});
  const tw::gru_options options = options_for(GENERATE(false, true));
  INFO(sizes.text());
  support::device_pool gpu;
  const auto layers = random_layers<TestType>(gpu, sizes);
  const auto inputs = random_args<TestType>(gpu, sizes);
  expectation expected(layers, options, inputs);
  for (cudaStream_t created_in : {cudaStream_t{}, part.stream()}) {
    const auto gru = tw::gru<TestType>::create(layers, options, created_in);
    REQUIRE_OK(gru);
    auto args = random_args<TestType>(gpu, sizes);
    args.x = inputs.x;
    args.initial_state = inputs.initial_state;
    const tw::device_span workspace = gpu.workspace(gru->workspace_bytes(args));
    support::check_cuda(cudaStreamSynchronize(created_in));
    REQUIRE_OK(gru->run(args, workspace, part.stream()));
    support::check_cuda(cudaStreamSynchronize(part.stream()));
    check_outputs(expected, options, args);
    CHECK(gpu.guards_intact());
  }
}

TEST_CASE("gru takes memory that a capture allocates, and still refuses the host's", "[gru][gpu]") {
  REQUIRE_GPU();
  const shape sizes{5, 3, 16, 64, "f"};
  support::device_pool gpu;
  const auto layers = random_layers<float>(gpu, sizes);
  const auto gru = tw::gru<float>::create(layers);
  REQUIRE_OK(gru);
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  std::vector<float> host(static_cast<std::size_t>(args.x.size()));

  const auto stream = support::make_stream();
  const auto enqueue = [&](cudaStream_t on) {
    tw::device_span x{nullptr, host.size() * sizeof(float)};
    tw::device_span workspace{nullptr, gru->workspace_bytes(args)};
    for (tw::device_span* span : {&x, &workspace}) support::check_cuda(cudaMallocAsync(&span->data, span->bytes, on));
    support::check_cuda(cudaMemcpyAsync(x.data, args.x.data(), x.bytes, cudaMemcpyDefault, on));
    tw::gru_args<float> moved = args;
    moved.x = tw::view(host.data(), sizes.steps, sizes.batch, sizes.inputs);
    REQUIRE_ERROR(gru->run(moved, workspace, on), "x points to host memory");
    moved.x = tw::view(static_cast<float*>(x.data), sizes.steps, sizes.batch, sizes.inputs);
    const tw::status outcome = gru->run(moved, workspace, on);
    for (const tw::device_span& span : {x, workspace}) support::check_cuda(cudaFreeAsync(span.data, on));
    return outcome;
  };
  const auto graph = support::capture(enqueue, stream.get());
  support::check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
  expectation expected(layers, {}, args);
  check_outputs(expected, {}, args);
}
