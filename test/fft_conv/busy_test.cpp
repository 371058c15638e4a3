// Every kernel, the packers too, beside other streams' work.
#include "fixture.hpp"
#include "support/busy_card.hpp"

using namespace fft_conv_test;

namespace {

/// The library's own transform makes the spectra, and the smallest card's shared memory keeps the long rows short.
template <class T>
void check_on_busy_card(scenario s) {
  s.portable = s.length > 10000;
  setup<T> made(s);
  made.options.use_cufft = false;
  auto conv = made.create();
  INFO(conv.describe(made.args).kernel);
  const tw::device_span workspace = made.gpu.workspace(conv.workspace_bytes(made.args));
  using support::footprint;
  support::require_steady_on_busy_card(
      {[&](cudaStream_t stream) {
         const tw::status packed = conv.set_weights(made.weights, stream);
         return packed ? conv.run(made.args, workspace, stream) : packed;
       },
       {footprint::of(made.weights.filter), footprint::of(made.weights.skip), footprint::of(made.args.u),
        footprint::of(made.args.pre_gate), footprint::of(made.args.post_gate)},
       {footprint::of(made.args.y)}});
}

}  // namespace

TEST_CASE("fft_conv: short filters on a busy card", "[fft_conv][gpu][busy]") {
  REQUIRE_GPU();
  check_on_busy_card<float>({2051, 37});
  check_on_busy_card<__nv_bfloat16>({2051, 37});
  check_on_busy_card<__nv_bfloat16>({100, 37});
  check_on_busy_card<double>({600, 37});
}

TEST_CASE("fft_conv: the transform in float on a busy card", "[fft_conv][gpu][busy]") {
  REQUIRE_GPU();
  check_on_busy_card<__nv_bfloat16>({GENERATE(381, 701, 1000, 2051, 10501), 0, 0, 2, 2, 1});
}

TEST_CASE("fft_conv: windows on a busy card", "[fft_conv][gpu][busy]") {
  REQUIRE_GPU();
  check_on_busy_card<__nv_bfloat16>({3001, 150, 0, 2, 2, 1});
}

TEST_CASE("fft_conv: the transform in fp16 on a busy card", "[fft_conv][gpu][busy]") {
  REQUIRE_GPU();
  check_on_busy_card<__half>(in_fp16({GENERATE(200, 5001, 23301), 0, 0, 2, 1, 1}));
}

TEST_CASE("fft_conv: the transform in double on a busy card", "[fft_conv][gpu][busy]") {
  REQUIRE_GPU();
  check_on_busy_card<double>({300, 0, 0, 2, 2, 1});
}
