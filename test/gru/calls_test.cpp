// The GRU's own promises around a call: it ends, it repeats, it takes no steps, and it fits part of a card.
#include "gru/fixture.hpp"
#include "support/green_context.hpp"

using namespace gru_fixture;

TEST_CASE("gru finishes with more layers and samples than the card holds", "[gru][gpu]") {
  REQUIRE_GPU();
  check_shape<__half>({12, 2, 8, 136, std::string(40, 'f')});
  check_shape<__half>({10, 40, 8, 16, std::string(80, 'r')});
  check_shape<__half>({6, 5000, 4, 32, "fff"});
}

TEMPLATE_TEST_CASE("gru gives the same bits from a graph and from eight streams at once", "[gru][gpu][repeat]", float,
                   __half) {
  REQUIRE_GPU();
  const shape sizes = GENERATE(shape{60, 30, 16, 64, "ffff"}, shape{60, 10, 16, 256, "ffffff"},
                               shape{10, 256, 16, 768, "b"}, shape{20, 64, 512, 512, "ff"}, shape{1, 3, 16, 256, "ff"});
  INFO(sizes.text());
  support::device_pool gpu;
  const auto gru = tw::gru<TestType>::create(random_layers<TestType>(gpu, sizes), options_for(GENERATE(false, true)));
  REQUIRE_OK(gru);
  const tw::gru_args<TestType> inputs = random_args<TestType>(gpu, sizes);
  support::require_repeatable([&](support::device_pool& pool) -> support::call {
    tw::gru_args<TestType> args = random_args<TestType>(pool, sizes);
    args.x = inputs.x;
    args.initial_state = inputs.initial_state;
    const tw::device_span workspace = pool.workspace(gru->workspace_bytes(args));
    return {[&gru, args, workspace](cudaStream_t stream) { return gru->run(args, workspace, stream); },
            {support::footprint::of(args.y.by_direction()), support::footprint::of(args.final_state)}};
  });
}

TEST_CASE("gru accepts no steps and no samples", "[gru][gpu]") {
  REQUIRE_GPU();
  const index_t hidden = GENERATE(20, 256, 600);
  const shape sizes = GENERATE_COPY(shape{0, 70, 8, hidden, "ffb"}, shape{5, 0, 8, hidden, "ffb"});
  support::device_pool gpu;
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  run(random_layers<float>(gpu, sizes), options_for(GENERATE(false, true)), args);
  support::host_pool cpu;
  CHECK(support::relative_error(cpu.copy(args.final_state), cpu.copy(args.initial_state)) == 0);
  CHECK(gpu.guards_intact());
}

TEST_CASE("gru takes new weights of any type, but of the same stack alone", "[gru][gpu]") {
  REQUIRE_GPU();
  const shape sizes{6, 3, 12, GENERATE(40, 256), "ffb"};
  support::device_pool gpu;
  auto gru = tw::gru<float>::create(random_layers<float>(gpu, sizes));
  REQUIRE_OK(gru);
  const auto replacement = random_layers<__half>(gpu, sizes, false);
  REQUIRE_OK(gru->set_weights(replacement));
  REQUIRE_ERROR(gru->set_weights(random_layers<float>(gpu, {1, 1, 12, sizes.hidden, "frb"})),
                "layer 1: the directions");
  REQUIRE_ERROR(gru->set_weights(random_layers<float>(gpu, {1, 1, 12, sizes.hidden, "ff"})),
                "layers has 2 entries; expected 3");
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  REQUIRE_OK(gru->run(args, gpu.workspace(gru->workspace_bytes(args))));
  expectation expected(replacement, {}, args);
  check_outputs(expected, {}, args);
}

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
