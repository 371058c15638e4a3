// Every triangle kernel on a busy card.
#include "support/busy_card.hpp"
#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

namespace {

/// Each call packs its weights anew. Some lines of the mask are small, so that rows of __half need levelling.
template <class Form>
void require_steady(const sizes& size, bool portable) {
  fixture<Form> call(size);
  call.choose_path(portable);
  const auto mask = call.gpu.template uniform<float>({size.batch, size.length, size.length}, 0, 1);
  rescale(mask.slice(2, 0, size.length / 2), 1e-4);
  call.args.mask = mask;
  call.args.residual = call.args.z;
  auto update = call.create();
  INFO(update.describe(call.args).kernel);
  const tw::device_span workspace = call.gpu.workspace(update.workspace_bytes(call.args));
  const auto run = [&](cudaStream_t stream) {
    const tw::status packed = update.set_weights(call.weights, stream);
    return packed ? update.run(call.args, workspace, stream) : packed;
  };
  using support::footprint;
  support::require_steady_on_busy_card(
      {run,
       {footprint::of(call.z), footprint::of(mask), footprint::of(call.weights.proj_a.weight),
        footprint::of(call.weights.proj_out.weight)},
       {footprint::of(call.args.out)}});
}

}  // namespace

TEMPLATE_TEST_CASE("the triangle kernels of one resident block on a busy card", "[gpu][busy]", tf32, bf16) {
  REQUIRE_GPU();
  require_steady<TestType>({1, 39, 16, 8}, false);
}

TEST_CASE("the resident triangle kernels for a large H on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  require_steady<bf16>({1, 33, 8, 136}, false);
}

TEST_CASE("the triangle's cluster kernels on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  require_steady<fp16>({1, 39, 136, GENERATE(8, 136)}, false);
}

TEMPLATE_TEST_CASE("the resident triangle kernels' rings go round on a busy card", "[gpu][repeat]", tf32, bf16) {
  REQUIRE_GPU();
  // Each block, or each cluster, of a whole card takes more pieces than its longest ring has stages.
  require_steady<TestType>(GENERATE(sizes{26, 48, 32, 16}, sizes{16, 48, 32, 136}, sizes{8, 48, 136, 72},
                                    sizes{8, 48, 136, 136}, sizes{4, 48, 264, 72}),
                           false);
}

TEMPLATE_TEST_CASE("the triangle's tile kernels on a busy card", "[gpu][busy]", fp32, fp16) {
  REQUIRE_GPU();
  const bool portable = GENERATE(false, true);
  require_steady<TestType>({1, 18, 24, 8}, portable);
}

TEST_CASE("the plain triangle kernels on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  require_steady<fp64>({2, 5, 24, 4}, false);
}
