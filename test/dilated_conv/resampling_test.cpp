// Strides, transposed convolutions, the gate and a sample's bias, in single blocks.
#include "dilated_conv/rule.hpp"

using namespace conv_test;

TEMPLATE_TEST_CASE("a transposed convolution, with whole phases and with a tap more in some", "[gpu][sanitize]", float,
                   __half, double) {
  REQUIRE_GPU();
  const auto [upsample, taps] = GENERATE(table<index_t, index_t>({{4, 8}, {3, 7}}));
  scenario each(2, 24, 8, 37, taps, 1);
  each.options.upsample = upsample;
  each.lengths = {37, 5};
  check_everywhere<TestType>(each);
}

TEMPLATE_TEST_CASE("a stride, with the gate and a bias for each sample", "[gpu][sanitize]", float, __nv_bfloat16,
                   double) {
  REQUIRE_GPU();
  scenario each(2, 13, 12, 90, 5, GENERATE(1, 2));
  each.options.stride = 3;
  each.options.gate = each.has_sample_bias = each.options.dilation == 1;
  each.lengths = {41, 90};
  check_everywhere<TestType>(each);
}

TEST_CASE("a NaN reaches only the steps that read it, through a stride or a transposed convolution", "[gpu]") {
  REQUIRE_GPU();
  scenario each(1, 8, 8, 40, 5, 1);
  each.residual = residual_from::nothing;
  (GENERATE(false, true) ? each.options.stride : each.options.upsample) = 2;
  for_each_variant<float>(
      each, [](fixture<float>& made) { set_element(made.x, 0, 3, 20, std::nan("")); },
      [](fixture<float>& made) {
        const auto conv = made.create();
        REQUIRE_OK(conv.run(made.args, made.gpu.workspace(conv.workspace_bytes(made.args))));
        const tw::view<double, 3> got = made.cpu.copy(made.args.y);
        index_t misplaced = 0;
        for (index_t i = 0; i < got.size(); ++i)
          misplaced += std::isnan(got.data()[i]) == std::isnan(made.expected.y.data()[i]) ? 0 : 1;
        CHECK(misplaced == 0);
      });
}
