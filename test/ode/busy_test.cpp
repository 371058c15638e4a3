// Every kernel of the sampler gives the same bits beside other streams' work.
#include "fixture.hpp"
#include "support/busy_card.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

namespace {

/// With `packs`, each call first sets weights that alternate too.
template <class Format>
void require_steady(fixture<Format>& test, bool packs = false) {
  auto solver = test.create();
  const tw::device_span workspace = test.gpu.workspace(solver.workspace_bytes(test.args));
  INFO(solver.describe(test.args).kernel << (test.options.force_portable ? ", portable" : ""));
  support::busy_call call{[&](cudaStream_t stream) {
                            if (packs) TILEWELD_TRY(solver.set_weights(test.weights, stream));
                            return solver.run(test.args, workspace, stream);
                          },
                          {support::footprint::of(test.args.x)},
                          {support::footprint::of(test.args.y)}};
  if (test.args.conditioning.present()) call.inputs.push_back(support::footprint::of(test.args.conditioning));
  if (test.args.divergence.present()) call.outputs.push_back(support::footprint::of(test.args.divergence));
  for (const tw::ode_layer& layer : test.weights.layers) {
    if (packs) call.inputs.push_back(support::footprint::of(layer.linear.weight));
  }
  support::require_steady_on_busy_card(call);
  CHECK(test.gpu.guards_intact());
}

}  // namespace

TEMPLATE_TEST_CASE("ode: every kernel on a busy card", "[gpu][busy]", fp32, fp16, bf16) {
  REQUIRE_GPU();
  using kernel = tw::ode_kernel;
  const auto [family, portable, state, hidden, batch] =
      GENERATE(table<kernel, bool, index_t, index_t, index_t>({{kernel::throughput, false, 20, 100, 130},
                                                               {kernel::throughput, false, 20, 90, 130},
                                                               {kernel::throughput, true, 5, 60, 130},
                                                               {kernel::block, true, 40, 100, 9},
                                                               {kernel::block, true, 40, 250, 2200},
                                                               {kernel::block, true, 70, 100, 9},
                                                               {kernel::cluster, false, 40, 250, 3},
                                                               {kernel::cluster, false, 70, 300, 9},
                                                               {kernel::streaming, false, 100, 500, 70},
                                                               {kernel::streaming, false, 150, 70, 70},
                                                               {kernel::streaming, false, 5, 100, 70},
                                                               {kernel::spread, true, 20, 100, 20},
                                                               {kernel::wide, false, 20, 600, 9},
                                                               {kernel::wide, true, 20, 300, 9}}));
  fixture<TestType> test;
  test.options.kernel = family;
  test.options.force_portable = portable;
  if (!available(test.options)) return;
  test.draw_weights({state + 1, hidden, hidden, hidden, state});
  test.draw_state(batch, state);
  test.args.steps = 2;
  require_steady(test);
}

TEST_CASE("ode: the chain of layers on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  fixture<bf16> test;
  test.options.kernel = tw::ode_kernel::wide;
  test.draw_weights({71, 190, 200, 70});
  test.draw_state(130, 70);
  test.args.steps = 4;
  require_steady(test);
}

TEMPLATE_TEST_CASE("ode: the general kernel and its packers on a busy card", "[gpu][busy]", fp32, fp16) {
  REQUIRE_GPU();
  fixture<TestType> test;
  test.options.force_portable = GENERATE(false, true);
  test.draw_weights({6, 20, 20, 2});
  add_parts<float>(test.gpu, test.weights, {4, true, true, true, true});
  test.draw_state(9, 2);
  test.args.adaptive = {1e-2, 1e-2};
  test.args.times = {0, 0.1};
  test.args.divergence = test.gpu.template poisoned<float>({9});
  require_steady(test, true);
}

TEST_CASE("ode: what all samples share, on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  fixture<fp32> test;
  test.draw_weights({6, 130, 20, 2});
  add_parts<float>(test.gpu, test.weights, {4, true, true, true}, 1);
  test.draw_state(9, 2);
  test.args.steps = 1;
  test.args.method = tw::ode_method::heun;
  require_steady(test, true);
}

TEMPLATE_TEST_CASE("ode: the packers, a listed grid and conditioning on a busy card", "[gpu][busy]", fp32, fp16) {
  REQUIRE_GPU();
  fixture<TestType> test;
  test.options.kernel = GENERATE(tw::ode_kernel::block, tw::ode_kernel::wide);
  test.options.columns = tw::ode_columns{{0, 5}, {5, 1}, {6, 4}};
  test.draw_weights({10, 40, 5});
  test.draw_state(9, 5);
  test.args.conditioning = test.gpu.template normal<float>({9, 4});
  test.args.method = tw::ode_method::heun;
  test.args.times = {0, 0.5};
  require_steady(test, true);
}
