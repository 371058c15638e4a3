// Every kernel gives a quiet card's bits while other streams keep the card busy.
#include "dilated_conv/fixture.hpp"
#include "support/busy_card.hpp"

using namespace conv_test;
using support::footprint;

namespace {

/// Each call packs the weights anew.
template <class T>
void check_on_busy_card(scenario each, tw::precision mode = tw::precision::fp32) {
  INFO(each.text());
  each.options.precision = mode;
  fixture<T> made(each);
  tw::dilated_conv<T> conv = made.create();
  INFO(conv.describe(made.args).kernel);
  const tw::device_span workspace = made.gpu.workspace(conv.workspace_bytes(made.args));
  const auto run = [&](cudaStream_t stream) -> tw::status {
    TILEWELD_TRY(conv.set_weights(made.weights, stream));
    return conv.run(made.args, workspace, stream);
  };
  support::require_steady_on_busy_card(
      {run,
       {footprint::of(made.x), footprint::of(made.weights.weight), footprint::of(made.weights.bias)},
       {footprint::of(made.args.y)}});
}

}  // namespace

TEST_CASE("a block with streamed weights is steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  scenario each(1, 288, 128, 264, 3, 8);
  each.options.force_portable = GENERATE(false, true);
  each.place_all(GENERATE(channels_last(), support::placement{}, support::placement{{}, 1, 1}));
  check_on_busy_card<__half>(each);
}

TEST_CASE("a tile of 160 channels is steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  check_on_busy_card<__half>({1, 72, 136, index_t{multiprocessors} * 128, 1, 1});
}

TEST_CASE("a tile of 256 steps by 64 channels is steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  scenario each(multiprocessors, 40, 64, 760, 3, 65);
  each.place_all({});
  check_on_busy_card<__half>(each);
}

TEST_CASE("joined samples are steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  check_on_busy_card<__half>({index_t{support::multiprocessors()} * 8, 72, 72, 6, 3, 1});
}

TEST_CASE("the fp32 mode is steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  scenario each(1, 200, GENERATE(64, 256), 200, 3, 2);
  each.options.force_portable = GENERATE(false, true);
  check_on_busy_card<float>(each);
}

TEST_CASE("slabs that TMA fills are steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  scenario each(1, 352, 64, 200, 2, 150);
  each.options.before = tw::activation_kind::gelu;
  check_on_busy_card<__half>(each);
}

TEST_CASE("paired taps are steady on a busy card, in one team and in two", "[gpu][busy]") {
  REQUIRE_GPU();
  check_on_busy_card<float>({1, 96, 32, 300, 13, 3}, tw::precision::tf32);
  check_on_busy_card<__nv_bfloat16>({1, 72, 8, 50000, 3, 4});
}

TEST_CASE("the batch's statistics and double are steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  scenario each(2, 24, 8, 1100, 3, 2);
  each.options.batch_statistics = true;
  check_on_busy_card<double>(each);
}

TEST_CASE("a stride, a transposed convolution and the finishing pass are steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  scenario each(2, 16, 8, 150, 5, 1);
  (GENERATE(false, true) ? each.options.stride : each.options.upsample) = 2;
  each.options.gate = true;
  each.lengths = {150, 150};
  check_on_busy_card<__half>(each);
}

TEST_CASE("a stack's overlapping launches and its chains are steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  support::device_pool gpu;
  std::vector<tw::dilated_conv_stage> stages(4);
  for (tw::dilated_conv_stage& stage : stages) stage.weights = random_weights<__half>(gpu, 32, 32, 5);
  stages[1].residual = tw::dilated_conv_stage::stack_input;
  stages[2].batch_statistics = true;
  stages[2].weights.norm.mean = stages[2].weights.norm.variance = {};
  stages[3].residual = 1;
  stages[3].output = 0;
  tw::common_options variant;
  variant.force_portable = GENERATE(false, true);
  if (GENERATE(false, true)) {
    stages = branching_stages<__half>(gpu, 32, 1, 2);
    stages.back().weights = random_weights<__half>(gpu, 4, 32, 3);
  }
  tw::dilated_conv_stack<__half> stack = create_stack<__half>(stages, variant);
  const index_t ends = stages[0].weights.weight.extent(1);
  const tw::dilated_conv_stack_args<__half> args{
      gpu.normal<__half>({1, ends, 1000}, 1, 0, channels_last()), {gpu.poisoned<__half>({1, ends, 1000})}, {}};
  const tw::device_span workspace = gpu.workspace(stack.workspace_bytes(args));
  const auto run = [&](cudaStream_t stream) -> tw::status {
    TILEWELD_TRY(stack.set_weights(stages, stream));
    return stack.run(args, workspace, stream);
  };
  support::require_steady_on_busy_card(
      {run,
       {footprint::of(args.x), footprint::of(stages[1].weights.weight), footprint::of(stages[3].weights.weight)},
       {footprint::of(args.outputs[0])}});
}
