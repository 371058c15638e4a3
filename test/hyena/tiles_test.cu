#include "fixture.hpp"

namespace hyena_test {

struct few_kernels : tw::hyena_tiles {
  static constexpr int projection_columns = 128;
  static constexpr bool gating_projection = false;
  static constexpr bool long_rows = false;
  static constexpr int direct_taps = 0;
};

TEST_CASE("fixed tiles decide Hyena's kernels", "[gpu]") {
  REQUIRE_GPU();
  fixture<__half, few_kernels> test({causal, 2, 64, 512}, {8, 512});
  CHECK(test.uses("product 128x128"));
  CHECK_FALSE(test.uses("gating"));
  CHECK_FALSE(test.uses("Toeplitz"));
  test.run_and_check();
}

}  // namespace hyena_test
