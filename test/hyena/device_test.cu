// Fixed tiles. Hyena has no device function.
#include "fixture.hpp"

namespace hyena_test {

struct few_kernels : tw::hyena_tiles {
  static constexpr int projection_columns = 128;
  static constexpr bool gating_projection = false;
  static constexpr bool long_rows = false;
  static constexpr bool small_transforms = false;
  static constexpr bool reduced_precision = false;
  static constexpr int direct_taps = 0;
};

TEST_CASE("fixed tiles decide Hyena's kernels", "[gpu]") {
  REQUIRE_GPU();
  fixture<__half, few_kernels> test({causal, 2, 64, 512}, {8, 512});
  CHECK(test.uses("GEMM 128x128"));
  CHECK_FALSE(test.uses("gating"));
  test.run_and_check();

  fixture<__half, few_kernels> chained({causal, 3, 16, 300}, {});
  CHECK(chained.uses("block FFT in float, 2x32x32"));
  chained.run_and_check();
}

TEST_CASE("without the reduced precisions' kernels, tf32 is computed as fp32", "[gpu]") {
  REQUIRE_GPU();
  fixture<float, few_kernels> test({base, 2, 64, 512}, {2, 512, false, tw::precision::tf32});
  CHECK(test.uses("FFT in float"));
  test.options.precision = tw::precision::fp32;  // for its tolerance
  test.run_and_check();
}

}  // namespace hyena_test
