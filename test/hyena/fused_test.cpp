// The Hopper kernels that belong to the whole operator: the gating projection and the Toeplitz product.
#include "fixture.hpp"

namespace hyena_test {
namespace {

TEMPLATE_TEST_CASE("hyena filters and gates in its in-projection", "[gpu]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  // Weights that fill part of the registers, all of them, and shared memory too.
  const auto [form, order, taps, channels, features, length] = GENERATE(
      std::tuple{base, 2, 3, 96, 512, 384}, std::tuple{base, 4, 2, 21, 24, 323}, std::tuple{base, 3, 0, 40, 760, 383},
      std::tuple{causal, 2, 3, 21, 600, 516}, std::tuple{causal, 3, 2, 72, 200, 256});
  CAPTURE(form, order, taps, channels, features, length);
  model shape{form, order, channels, length, taps};
  shape.extra_features = features - channels;
  fixture<TestType> test(shape, {2, length, false, tf32});
  CHECK(test.uses("gating") == test.is_hopper());
  test.run_and_check();
}

TEMPLATE_TEST_CASE("a block of the gating projection takes several tiles", "[gpu][sanitize]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  model shape{causal, 2, 8, 357};
  shape.extra_features = GENERATE(0, 256, 568);
  fixture<TestType>(shape, {shape.extra_features == 0 ? 50 : 1, shape.max_length, false, tf32}).run_and_check();
}

TEST_CASE("float tokens and weights may lie far outside the range of __half", "[gpu]") {
  REQUIRE_GPU();
  model shape{base, 2, 64, 384};
  shape.biased = false;
  fixture<float> test(shape, {3, shape.max_length, false, tf32});
  const double size = GENERATE(1e-12, 1e12);
  test.weights.in_proj.weight = test.gpu.normal<float>({3 * shape.channels, shape.channels}, 1 / size);
  REQUIRE_OK(test.layer.set_weights(test.weights));

  // Samples differ by a factor of 10^6, and each is checked by itself.
  support::host_pool cpu;
  const auto x = cpu.normal({3, shape.max_length, shape.channels}, size);
  for (index_t i = 0; i < x.size(); ++i) x.data()[i] *= std::pow(1e6, i / x.stride(0) - 1);
  test.args.x = test.gpu.upload<float>(x);
  REQUIRE_OK(test.layer.run(test.args, test.workspace));
  for (index_t i = 0; i < 3; ++i) test.check_output(test.args.x.slice(0, i, 1), test.args.y.slice(0, i, 1));
}

template <class T>
void check_toeplitz(tw::hyena_form form, index_t batch, index_t channels, index_t length, index_t taps) {
  CAPTURE(form, batch, channels, length, taps);
  model shape{form, 2, channels, length + 5, 3, taps_from::view, taps, 2};
  shape.extra_features = 8 - channels;
  fixture<T> test(shape, {batch, length, false, tf32});
  CHECK(test.uses("Toeplitz") == (test.is_hopper() && (form == causal || !std::is_same_v<T, __half>)));
  REQUIRE_OK(test.layer.run(test.args, test.workspace));
  test.check_output(test.args.x.slice(0, 0, 2, batch - 1), test.args.y.slice(0, 0, 2, batch - 1));
}

TEMPLATE_TEST_CASE("hyena convolves many short samples by Toeplitz products", "[gpu]", __half, __nv_bfloat16) {
  REQUIRE_GPU();
  check_toeplitz<TestType>(base, 64, 132, 2048, 2048);
  check_toeplitz<TestType>(causal, 63, 132, 1026, 700);
  check_toeplitz<TestType>(causal, 8, 132, 3001, 129);
  check_toeplitz<TestType>(causal, 130, 132, 256, 192);
  check_toeplitz<TestType>(causal, 300, 132, 120, 130);
}

TEST_CASE("a block of the Toeplitz product takes several sheets", "[gpu][sanitize]") {
  REQUIRE_GPU();
  check_toeplitz<__half>(causal, 3, 280, 315, 315);
}

TEST_CASE("taps below the range of __half still count", "[gpu]") {
  REQUIRE_GPU();
  model shape{causal, 2, 64, 512};
  shape.biased = false;
  fixture<__half> test(shape, {8, shape.max_length, false, GENERATE(fp32, tf32)});
  test.weights.mixer.long_filters[0].taps = test.gpu.normal<float>({shape.channels, shape.max_length}, 1e-8);
  REQUIRE_OK(test.layer.set_weights(test.weights));
  test.args.x = test.gpu.normal<__half>({8, shape.max_length, shape.channels}, 20);
  test.run_and_check();
}

}  // namespace
}  // namespace hyena_test
