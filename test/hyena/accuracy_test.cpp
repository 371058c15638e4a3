// The operator and its mixer against the reference, in every kernel.
#include "fixture.hpp"

namespace hyena_test {
namespace {

TEMPLATE_TEST_CASE("hyena matches the reference at every order", "[gpu]", float, __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  const auto [form, order] =
      GENERATE(std::pair{base, 2}, std::pair{base, 4}, std::pair{causal, 3}, std::pair{causal, 4});
  const bool portable = GENERATE(false, true);
  CAPTURE(form, order, portable);
  fixture<TestType>({form, order, 72, 320, order + 1, form == base ? taps_from::silu : taps_from::sine},
                    {2, 300, portable})
      .run_and_check();
}

TEMPLATE_TEST_CASE("hyena takes any length up to its maximum", "[gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  const index_t length = GENERATE(1, 7, 96, 200, 255, 257, 1023, 1026, 2048, 14113, 32770);
  CAPTURE(length);
  const auto [form, spare] = GENERATE(std::pair{base, 0}, std::pair{causal, 900});
  const model shape{form, 2, 16, length + spare, 3, taps_from::view};
  fixture<TestType>(shape, {3, length, false, tw::precision::tf32}).run_and_check();
}

TEST_CASE("hyena transforms a chain of __half convolutions in float, whatever the precision", "[gpu][sanitize]") {
  REQUIRE_GPU();
  const index_t length = GENERATE(209, 1024, 2001, 17'003);  // one for each kernel
  CAPTURE(length);
  fixture<__half> chain({causal, 3, 8, length, 3, taps_from::view, 200}, {2, length, false, tf32});
  CHECK(chain.layer.describe(chain.args).kernel.find("FFT in float") != std::string::npos);
  chain.run_and_check();
}

TEMPLATE_TEST_CASE("hyena convolves in 16 bits only where the precision asks for it", "[gpu]", __half, __nv_bfloat16) {
  REQUIRE_GPU();
  const tw::precision mode = GENERATE(fp32, tf32, tw::precision::bf16);
  const tw::hyena_form form = GENERATE(base, causal);
  CAPTURE(mode, form);
  fixture<TestType> test({form, 2, 8, 512}, {8, 512, false, mode});
  CHECK(test.uses("FFT in float") == (mode == fp32));
  test.run_and_check();
}

TEST_CASE("hyena takes the wgmma products where it can, and says why not", "[gpu][sanitize]") {
  REQUIRE_GPU();
  fixture<__half> portable({}, {2, 300, true});
  CHECK(portable.layer.describe(portable.args).path == tw::path::portable);
  CHECK(portable.layer.describe(portable.args).note == "force_portable is set");
  portable.run_and_check();

  fixture<__half> aligned({}, {});
  const tw::description account = aligned.layer.describe(aligned.args);
  CHECK(account.held_bytes > 0);
  CHECK(account.note.empty() == (account.path == tw::path::hopper));
  aligned.run_and_check();

  fixture<__half> shifted({}, {2, 300, false, tw::precision::fp32, {{}, 0, 1}});
  CHECK(shifted.layer.describe(shifted.args).path == account.path);
  if (account.path == tw::path::hopper)
    CHECK(shifted.layer.describe(shifted.args).note.find("16 bytes") != std::string::npos);
  shifted.run_and_check();
  shifted.workspace = aligned.workspace;  // with no room for the copy
  shifted.args.y = shifted.gpu.poisoned<__half>({2, 300, shifted.args.y.extent(2)});
  shifted.run_and_check();
}

TEST_CASE("wide float projections of many tokens take split weights", "[gpu]") {
  REQUIRE_GPU();
  const bool is_joined = GENERATE(true, false);
  const index_t length = 301;
  model shape{base, 2, 260, length, 3, taps_from::view, 5};
  shape.extra_features = 8;
  call how{batch_for_split_weights(length, shape.features()), length};
  if (!is_joined) how.x = how.y = {{1, 0, 2}};
  fixture<float> test(shape, how);
  CHECK(test.uses("split weights") == test.is_hopper());
  test.run_and_check();
}

TEST_CASE("hyena leaves the padding of y alone", "[gpu]") {
  REQUIRE_GPU();
  const support::placement padded{{}, 3};
  fixture<__half>({base, 2, 61}, {2, 300, false, tw::precision::fp32, padded, padded}).run_and_check();
}

TEST_CASE("hyena fits 99 KB of shared memory", "[gpu]") {
  REQUIRE_GPU();
  fixture<float> test({causal, 2, 16, 16000, 3, taps_from::sine}, {1, 16000});
  test.options.shared_memory_limit = tw::detail::portable_shared_bytes;
  test.layer = example::unwrap(tw::hyena<float>::create(test.weights, test.options));
  test.workspace = test.gpu.workspace(test.layer.workspace_bytes(test.args));
  test.run_and_check();
}

TEMPLATE_TEST_CASE("hyena_mixer takes Evo 2's interleaved streams and grouped filters", "[gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  const index_t taps = GENERATE(7, 128, 1500);
  const model shape{causal, 2, 48, 1500, 3, taps_from::view, taps, 16};
  CAPTURE(taps);
  support::device_pool gpu;
  const auto streams =
      gpu.normal<TestType>({2, 3 * shape.channels, 1000}, 1, 0, {GENERATE(std::vector{0, 1, 2}, std::vector{0, 2, 1})});
  const auto stream = [&](index_t first) { return streams.slice(1, first, shape.channels, 3); };
  check_mixer<TestType>(shape, {stream(2), {stream(0), stream(1)}, gpu.poisoned<TestType>({2, shape.channels, 1000})},
                        gpu, GENERATE(false, true));
}

TEMPLATE_TEST_CASE("hyena_mixer takes rows at every alignment", "[gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  const auto [taps, length] = GENERATE(std::pair{7, 2047}, std::pair{300, 701}, std::pair{300, 2047},
                                       std::pair{1029, 1029}, std::pair{300, 3001});
  const model shape{GENERATE(base, causal), 2, 8, length, 3, taps_from::view, taps};
  CAPTURE(shape.form, taps, length);
  support::device_pool gpu;
  const index_t extents[] = {1, shape.channels, length};
  const auto stream = [&] { return gpu.normal<TestType>(extents); };
  check_mixer<TestType>(shape, {stream(), {stream(), stream()}, gpu.poisoned<TestType>(extents)}, gpu, false);
}

TEMPLATE_TEST_CASE("hyena_mixer applies short filters of any size to channels-last streams", "[gpu]", float, __half) {
  REQUIRE_GPU();
  const index_t long_taps = GENERATE(7, 200);
  const model shape{GENERATE(base, causal), 2, 8, 200, GENERATE(2, 4, 7), taps_from::view, long_taps};
  CAPTURE(shape.form, shape.short_taps, long_taps);
  support::device_pool gpu;
  const index_t extents[] = {2, shape.channels, shape.max_length};
  const auto stream = [&] { return gpu.normal<TestType>(extents, 1, 0, {{0, 2, 1}}); };
  check_mixer<TestType>(shape, {stream(), {stream(), stream()}, gpu.poisoned<TestType>(extents)}, gpu, false);
}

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
