// Every kernel of Hyena, beside other work on the card.
#include "fixture.hpp"
#include "support/busy_card.hpp"

namespace hyena_test {
namespace {

using tw::detail::footprint;

/// Each call packs the weights anew. x, the in-projection and the long filter alternate.
template <class T>
void check_steady(const model& shape, const call& how, const char* hopper_kernel) {
  fixture<T> test(shape, how);
  INFO(test.layer.describe(test.args).kernel);
  CHECK(test.uses(hopper_kernel) == test.is_hopper());
  const auto& taps = test.weights.mixer.long_filters.front().taps;
  const tw::any_view<2> filter = shape.source == taps_from::view ? std::get<tw::any_view<2>>(taps)
                                                                 : std::get<tw::hyena_silu_filter>(taps).output.weight;
  support::require_steady_on_busy_card(
      {[&](cudaStream_t stream) {
         const tw::status packed = test.layer.set_weights(test.weights, stream);
         return packed ? test.layer.run(test.args, test.workspace, stream) : packed;
       },
       {footprint::of(test.args.x), footprint::of(test.weights.in_proj.weight), footprint::of(filter)},
       {footprint::of(test.args.y)}});
}

TEST_CASE("Hyena's portable kernels are steady on a busy card", "[gpu][busy]") {
  REQUIRE_GPU();
  model shape{base, 3, 8, 200, 3, taps_from::silu};
  shape.network_width = 4;
  check_steady<__half>(shape, {1, shape.max_length, true}, "wgmma");
}

TEMPLATE_TEST_CASE("the gating projection is steady on a busy card", "[gpu][busy]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  // Its weights and one tile of this many inputs take the ring round.
  model shape{causal, 2, 8, 256, 3, taps_from::view, 7};
  shape.extra_features = 568;
  check_steady<TestType>(shape, {1, shape.max_length, false, tf32}, "gating");
}

}  // namespace
}  // namespace hyena_test
