// The ODE sampler in a part of the card.
#include "fixture.hpp"
#include "support/green_context.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

TEMPLATE_TEST_CASE("ode plans for its stream's green context", "[gpu]", fp32, bf16) {
  REQUIRE_GPU();
  const support::green_context part(GENERATE(2, 8, 16));
  const index_t hidden = GENERATE(512, 1024);
  fixture<TestType> test;
  test.draw_weights({33, hidden, hidden, 32});
  test.draw_state(GENERATE(1, 70), 32);
  test.args.steps = 1;
  test.args.method = tw::ode_method::midpoint;
  const auto solver = test.create();
  INFO("on the whole card, " << solver.describe(test.args).kernel);
  const tw::ode_args<double> host = test.solve_on_host();
  REQUIRE_OK(solver.run(test.args, test.gpu.workspace(solver.workspace_bytes(test.args)), part.stream()));
  support::check_cuda(cudaStreamSynchronize(part.stream()));
  CHECK(support::relative_error(test.some_samples(test.args.y), host.y) <= TestType::tolerance);
  CHECK(test.gpu.guards_intact());
}
