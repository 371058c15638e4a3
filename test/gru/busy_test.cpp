// Every GRU kernel gives the same bits beside other streams' work.
#include "gru/fixture.hpp"
#include "support/busy_card.hpp"

using namespace gru_fixture;

namespace {

/// Requires `kernel` in the description where the call takes the Hopper path. With `packs`, each call first sets
/// weights that alternate too.
template <class T>
void require_steady(const std::string& kernel, const shape& sizes, const tw::gru_options& options = {},
                    bool packs = false) {
  support::device_pool gpu;
  const auto layers = random_layers<T>(gpu, sizes);
  auto gru = tw::gru<T>::create(layers, options);
  REQUIRE_OK(gru);
  tw::gru_args<T> args = random_args<T>(gpu, sizes);
  args.resets = random_resets(gpu, sizes, 20);
  // A single step copies its state by a kernel of its own, if it is carried in place.
  if (sizes.steps == 1)
    args.initial_state = args.final_state = gpu.normal<T>({sizes.cells(), sizes.batch, sizes.hidden});
  const tw::device_span workspace = gpu.workspace(gru->workspace_bytes(args));
  const tw::description chosen = gru->describe(args);
  INFO(sizes.text() << ": " << chosen.kernel);
  CHECK((chosen.kernel.find(kernel) != std::string::npos || chosen.path == tw::path::portable));
  support::busy_call call{[&](cudaStream_t stream) {
                            if (packs) TILEWELD_TRY(gru->set_weights(layers, stream));
                            return gru->run(args, workspace, stream);
                          },
                          {support::footprint::of(args.x), support::footprint::of(args.initial_state)},
                          {support::footprint::of(args.y.by_direction()), support::footprint::of(args.final_state)}};
  for (const tw::gru_layer& layer : layers) {
    if (!packs) break;
    call.inputs.push_back(support::footprint::of(layer.forward.w_ih));
    call.inputs.push_back(support::footprint::of(layer.forward.w_hh));
    call.inputs.push_back(support::footprint::of(layer.forward.b_ih));
  }
  support::require_steady_on_busy_card(call);
  CHECK(gpu.guards_intact());
}

}  // namespace

TEST_CASE("gru's cluster kernel keeps a stage until its loads have ended", "[gru][gpu][busy]") {
  REQUIRE_GPU();
  require_steady<__half>("cluster", GENERATE(shape{30, 32, 64, 128, "f"}, shape{40, 16, 64, 256, "ffff"}));
}

TEMPLATE_TEST_CASE("gru's kernels are steady on a busy card", "[gru][gpu][busy]", float, __half) {
  REQUIRE_GPU();
  require_steady<TestType>("resident", {12, 9, 7, 40, "b"});
  require_steady<TestType>("wavefront", {12, 3, 8, 136, "ff"});
  require_steady<TestType>("wide", {3, 9, 8, 800, "f"});
  require_steady<TestType>("resident", {12, 9, 8, 40, "f"}, options_for(true));
  require_steady<TestType>("wide", {3, 600, 8, 136, "f"}, options_for(true));
  require_steady<TestType>("grid", {3, 18, 8, 136, "f"}, options_for(true));
  require_steady<TestType>("grid", {4, 3, 8, 136, "ff"}, options_for(true));
  require_steady<TestType>("tiny", {10, 9, 8, 8, "bb"});
  require_steady<TestType>("step", {1, 150, 8, 200, "b"});
  require_steady<TestType>("step", {1, 3, 8, 40, "fbf"});
}

TEST_CASE("gru's split products are steady on a busy card, in a wavefront and for many rows", "[gru][gpu][busy]") {
  REQUIRE_GPU();
  require_steady<float>("cluster", {12, 3, 8, 270, "ff"});  // a wavefront, if the card holds two such clusters
  require_steady<float>("wide", {3, 70, 8, 800, "f"});
}

TEST_CASE("gru's large step kernel is steady on a busy card", "[gru][gpu][busy]") {
  REQUIRE_GPU();
  require_steady<float>("large step", {1, 380, 8, 490, "f"});
}

TEST_CASE("gru's warpgroups take turns steadily on a busy card", "[gru][gpu][busy]") {
  REQUIRE_GPU();
  require_steady<__half>("wide", {5, 1000, 8, 330, "b"}, options_for(true));
}

TEST_CASE("gru's wide wavefront is steady on a busy card", "[gru][gpu][busy]") {
  REQUIRE_GPU();
  require_steady<__half>("layers, wide", {6, GENERATE(24, 50), 8, 780, "rr"});
}

TEST_CASE("gru's kernels read new weights straight after the packers, on a busy card", "[gru][gpu][busy]") {
  REQUIRE_GPU();
  require_steady<float>("step", {1, 2, 8, 40, "ff"}, {}, true);
  require_steady<float>("resident", {2, 2, 8, 40, "f"}, {}, true);
  require_steady<float>("tiny", {2, 2, 8, 12, "f"}, {}, true);
  require_steady<float>("wavefront", {2, 2, 8, 136, "ff"}, {}, true);
}
