// Fixed tiles: which kernels they leave out, and that the rest still serve every length that they accept.
#include "scenario.hpp"

namespace {

struct short_rows : tw::fft_conv_tiles {
  static constexpr int block_points = 8192;
  static constexpr int direct_taps = 0;
  static constexpr bool long_rows = false;
  static constexpr bool small_transforms = false;
};

}  // namespace

TEST_CASE("fft_conv: fixed tiles", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  using conv = tw::fft_conv<__half, short_rows>;
  fft_conv_test::setup<__half> made(fft_conv_test::scenario{8192, 7});
  const auto created = conv::create(made.weights, made.options);
  REQUIRE_OK(created);
  CHECK(created->describe(made.args).kernel.find("block FFT") == 0);
  REQUIRE_OK(created->run(made.args));
  CHECK(fft_conv_test::error_of(made.weights, made.options, made.args) <= support::tolerance<__half>());

  made.options.max_length = 8200;
  REQUIRE_ERROR(conv::create(made.weights, made.options), "a length of 8200 does not fit a block");
}
