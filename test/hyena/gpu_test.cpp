#include "fixture.hpp"

namespace hyena_test {
namespace {

template <class T>
void check_mixer(const model& shape, const tw::hyena_mixer_args<T>& args, support::device_pool& gpu, bool portable) {
  const tw::hyena_weights weights = shape.weights<float>(gpu);
  const auto mixer = example::unwrap(tw::hyena_mixer<T>::create(weights.mixer, shape.options(portable)));
  REQUIRE_OK(mixer.run(args, gpu.workspace(mixer.workspace_bytes(args))));

  support::host_pool cpu;
  const tw::hyena_mixer_args<double> want = on_host(args, cpu);
  REQUIRE_OK(tw::reference::hyena_mixer(on_host(weights, cpu).mixer, shape.options(), want));
  INFO(mixer.describe(args).kernel);
  CHECK(support::relative_error(cpu.copy(args.y), want.y) < support::tolerance<T>());
  CHECK(gpu.guards_intact());
}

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
  CHECK(shifted.layer.describe(shifted.args).path == tw::path::portable);
  if (account.path == tw::path::hopper)
    CHECK(shifted.layer.describe(shifted.args).note.find("16 bytes") != std::string::npos);
  shifted.run_and_check();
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

TEST_CASE("hyena runs in place", "[gpu]") {
  REQUIRE_GPU();
  fixture<__half> test({}, {});
  const auto both = test.gpu.upload<__half>(support::host_pool().copy(test.args.x));
  REQUIRE_OK(test.layer.run({both, both}, test.workspace));
  test.check_output(test.args.x, both);
}

TEST_CASE("a captured hyena follows set_weights", "[gpu]") {
  REQUIRE_GPU();
  const auto [order, source] =
      GENERATE(std::pair{3, taps_from::view}, std::pair{2, taps_from::silu}, std::pair{3, taps_from::sine});
  model shape{causal, order, 64, 360, 3, source};
  fixture<__half> test(shape, {2, shape.max_length});
  const support::unique_stream stream = support::make_stream();
  const support::unique_graph graph =
      support::capture([&](cudaStream_t on) { return test.layer.run(test.args, test.workspace, on); }, stream.get());

  test.weights = shape.weights<__half>(test.gpu);
  support::check_cuda(cudaDeviceSynchronize());
  REQUIRE_OK(test.layer.set_weights(test.weights, stream.get()));

  // Rejected weights leave the accepted ones in place, even the parts that come before the fault.
  tw::hyena_weights bad = shape.weights<__half>(test.gpu);
  bad.mixer.long_filters.back().skip = {};
  REQUIRE_ERROR(test.layer.set_weights(bad, stream.get()),
                "long filter " + std::to_string(order - 2) + ": skip is missing");
  shape.short_taps = 5;
  REQUIRE_ERROR(test.layer.set_weights(shape.weights<__half>(test.gpu), stream.get()),
                "value_filter.weight is [64, 5]; expected [64, 3]");

  support::check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
  support::check_cuda(cudaStreamSynchronize(stream.get()));
  test.check_output(test.args.x, test.args.y);
}

TEST_CASE("hyena rejects bad arguments and writes nothing", "[gpu]") {
  REQUIRE_GPU();
  fixture<float> test({}, {});
  const auto [x, y] = test.args;
  const auto run = [&](const tw::hyena_args<float>& args) { return test.layer.run(args, test.workspace); };
  std::vector<float> host(static_cast<std::size_t>(x.size()));
  const auto too_long = test.gpu.poisoned<float>({1, 301, 64});

  REQUIRE_ERROR(run({too_long, too_long}), "x has length 301; the operator was created with max_length 300");
  REQUIRE_ERROR(run({x.slice(2, 0, 63), y}), "x is [2, 300, 63]; expected [any, any, 64]");
  REQUIRE_ERROR(run({x, y.slice(1, 0, 299)}), "y is [2, 299, 64]; expected [2, 300, 64]");
  REQUIRE_ERROR(run({tw::view(x.data(), -2, 300, 64), y}), "negative");
  REQUIRE_ERROR(run({x.select(0, 0).broadcast(0, index_t{1} << 25), y}), "at most 2^30 rows");
  REQUIRE_ERROR(run({tw::view(static_cast<float*>(nullptr), 2, 300, 64), y}), "x is a null pointer");
  REQUIRE_ERROR(run({tw::view(host.data(), 2, 300, 64), y}), "x points to host memory");
  REQUIRE_ERROR(run({y.flipped(1), y}), "y overlaps x");
  REQUIRE_ERROR(test.layer.run(test.args, {test.workspace.data, test.workspace.bytes - 1}), "workspace is");
  REQUIRE_ERROR(test.layer.run(test.args, {static_cast<char*>(test.workspace.data) + 4, test.workspace.bytes}),
                "multiple of 256");
  REQUIRE_ERROR(run({x, tw::view(static_cast<float*>(test.workspace.data), 2, 300, 64)}), "overlaps workspace");
  CHECK(test.layer.workspace_bytes({too_long, too_long}) == 0);
  CHECK(test.layer.describe({too_long, too_long}).kernel.empty());
  REQUIRE_OK(test.layer.run({x.slice(0, 0, 0), y.slice(0, 0, 0)}));
  REQUIRE_OK(test.layer.run({x.slice(1, 0, 0), y.slice(1, 0, 0)}));

  support::require_device_checks([&] { return run(test.args); });
  support::require_device_checks([&] { return test.layer.set_weights(test.weights); });

  auto mixer = example::unwrap(tw::hyena_mixer<float>::create(test.weights.mixer, {test.options}));
  const auto value = x.transposed();
  REQUIRE_ERROR(mixer.run({value, {value}, y.transposed()}), "gates has 1 entries; expected the order, 2");
  REQUIRE_ERROR(mixer.run({value, {value, {}}, y.transposed()}), "gates[1] is missing");
  REQUIRE_ERROR(mixer.run({value, {value, y.transposed()}, y.transposed()}), "y overlaps gates[1]");
  support::require_device_checks([&] { return mixer.run({value, {value, value}, y.transposed()}); });
  support::require_device_checks([&] { return mixer.set_weights(test.weights.mixer); });

  support::host_pool cpu;
  REQUIRE_ERROR(test.layer.set_weights(on_host(test.weights, cpu)), "in_proj.weight points to host memory");
  CHECK(support::is_poisoned(y));
  test.run_and_check();
}

TEMPLATE_TEST_CASE("hyena repeats its bits", "[gpu][repeat]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  // Toeplitz products, a chain of transforms, and inputs too wide for the gating projection.
  const auto [order, channels, batch] = GENERATE(std::tuple(2, 264, 32), std::tuple(3, 640, 8), std::tuple(2, 832, 8));
  const auto [portable, mode] = GENERATE(std::pair(true, tw::precision::fp32), std::pair(false, tw::precision::fp32),
                                         std::pair(false, tw::precision::tf32));
  fixture<TestType> test({causal, order, channels, 1000}, {batch, 1000, portable, mode});
  INFO(test.layer.describe(test.args).kernel);
  support::require_repeatable([&](support::device_pool& gpu) -> support::call {
    tw::hyena_args<TestType> args = test.args;
    args.y = gpu.poisoned<TestType>({args.y.extent(0), args.y.extent(1), args.y.extent(2)});
    return {[&test, args, workspace = gpu.workspace(test.workspace.bytes)](cudaStream_t stream) {
              return test.layer.run(args, workspace, stream);
            },
            {tw::detail::footprint::of(args.y)}};
  });
}

TEST_CASE("hyena frees what it allocates", "[gpu]") {
  REQUIRE_GPU();
  fixture<__nv_bfloat16> test({causal, GENERATE(2, 3), 64, 360, 3, taps_from::sine}, {2, 360, GENERATE(false, true)});
  support::require_clean_allocation([&](const tw::allocator& allocator) {
    tw::hyena_options options = test.options;
    options.allocator = allocator;
    return tw::hyena<__nv_bfloat16>::create(test.weights, options).error();
  });
}

TEST_CASE("hyena's streams may pass 2^32 elements", "[gpu][large]") {
  REQUIRE_GPU();
  constexpr index_t batch = 22'000;
  fixture<__nv_bfloat16> test({base, 2, 64, 1024}, {batch, 1024});
  REQUIRE_OK(test.layer.run(test.args, test.workspace));
  test.check_output(test.args.x.slice(0, 0, 2, batch - 1), test.args.y.slice(0, 0, 2, batch - 1));
}

template <class T>
void check_random_case(std::mt19937& random) {
  const auto pick = [&](index_t low, index_t high) {
    return std::uniform_int_distribution<index_t>(low, high)(random);
  };
  model shape{pick(0, 1) == 0 ? base : causal, pick(2, 4)};
  shape.group_size = pick(0, 1) == 0 ? 1 : pick(2, 4);
  shape.channels = shape.group_size * (pick(0, 1) == 0 ? 8 * pick(1, 4) : pick(8, 40));
  shape.extra_features = pick(0, 2) == 0 ? pick(-3, 8) : 0;
  shape.max_length = pick(40, pick(0, 7) == 0 ? 3000 : 500);
  shape.short_taps = pick(0, 1) == 0 ? pick(0, 3) : pick(0, 6);
  shape.source = static_cast<taps_from>(pick(0, 2));
  shape.long_taps = pick(1, 2 * shape.max_length);
  shape.network_width = pick(1, 12);
  shape.biased = pick(0, 3) != 0;
  const call how{pick(1, 4),
                 pick(0, 1) == 0 ? shape.max_length : pick(40, shape.max_length),
                 pick(0, 2) == 0,
                 pick(0, 1) == 0 ? tw::precision::fp32 : tw::precision::tf32,
                 support::random_placement(random, 3),
                 support::random_placement(random, 3)};
  CAPTURE(shape.form, shape.order, shape.channels, shape.max_length, shape.short_taps, how.batch, how.length,
          how.portable, how.mode);
  if (pick(0, 2) != 0) return fixture<T>(shape, how, random()).run_and_check();

  support::device_pool gpu(random());
  const index_t extents[] = {how.batch, shape.channels, how.length};
  tw::hyena_mixer_args<T> args{gpu.normal<T>(extents, 1, 0, how.x), {}, gpu.poisoned<T>(extents, how.y)};
  for (index_t i = 0; i < shape.order; ++i)
    args.gates.push_back(gpu.normal<T>(extents, 1, 0, pick(0, 3) == 0 ? how.y : how.x));
  check_mixer(shape, args, gpu, how.portable);
}

TEMPLATE_TEST_CASE("hyena and its mixer match the reference on random cases", "[gpu][property]", float, __half,
                   __nv_bfloat16, double) {
  REQUIRE_GPU();
  constexpr int types = 4;
  for (int seed = static_cast<int>(tw::element_type_of<TestType>); seed < support::property_cases(60); seed += types) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    check_random_case<TestType>(random);
  }
}

}  // namespace
}  // namespace hyena_test
