// The GRU's kernels against the reference, on both paths.
#include <algorithm>
#include <catch2/generators/catch_generators_range.hpp>
#include <limits>
#include <random>

#include "gru/fixture.hpp"
#include "support/testing.hpp"

namespace {

using namespace gru_fixture;

tw::gru_options options_for(bool portable, tw::precision mode = tw::precision::fp32) {
  tw::gru_options options;
  options.precision = mode;
  options.force_portable = portable;
  if (portable) options.shared_memory_limit = tw::detail::portable_shared_bytes;
  return options;
}

/// Runs a call with a poisoned workspace, and returns the kernel's description.
template <class T>
std::string run(const tw::gru<T>& gru, const tw::gru_args<T>& args) {
  support::device_pool scratch;
  REQUIRE_OK(gru.run(args, scratch.workspace(gru.workspace_bytes(args))));
  support::check_cuda(cudaDeviceSynchronize());
  CHECK(scratch.guards_intact());
  return gru.describe(args).kernel;
}

template <class T>
std::string run(const std::vector<tw::gru_layer>& layers, const tw::gru_options& options, const tw::gru_args<T>& args) {
  const auto gru = tw::gru<T>::create(layers, options);
  REQUIRE_OK(gru);
  return run(*gru, args);
}

template <class T>
void check_outputs(expectation& expected, const tw::gru_options& options, const tw::gru_args<T>& args) {
  CHECK(expected.output_error(args) <= support::tolerance<T>(options.precision));
  CHECK(expected.state_error(args) <= support::tolerance<T>(options.precision));
}

template <class T>
void check_call(const support::device_pool& gpu, const std::vector<tw::gru_layer>& layers,
                const tw::gru_options& options, const tw::gru_args<T>& args) {
  expectation expected(layers, options, args);
  const std::string kernel = run(layers, options, args);
  CAPTURE(kernel, options.force_portable, tw::name_of(options.precision));
  check_outputs(expected, options, args);
  CHECK(gpu.guards_intact());
}

/// One reference serves both paths and, for float, both precisions.
template <class T>
void check_shape(const shape& sizes, bool reset_before = false) {
  INFO(sizes.text());
  support::device_pool gpu(static_cast<std::uint64_t>(sizes.hidden));
  const auto layers = random_layers<T>(gpu, sizes);
  tw::gru_args<T> args = random_args<T>(gpu, sizes);
  tw::gru_options options;
  options.reset_before = reset_before;
  expectation expected(layers, options, args);
  for (int variant = 0; variant < (std::is_same_v<T, float> ? 4 : 2); ++variant) {
    options = options_for(variant % 2 == 1, variant < 2 ? tw::precision::fp32 : tw::precision::tf32);
    options.reset_before = reset_before;
    args.y = gpu.poisoned<T>({sizes.steps, sizes.batch, sizes.directions(), sizes.hidden});
    args.final_state = gpu.poisoned<T>({sizes.cells(), sizes.batch, sizes.hidden});
    const std::string kernel = run(layers, options, args);
    CAPTURE(kernel, variant);
    check_outputs(expected, options, args);
  }
  CHECK(gpu.guards_intact());
}

std::vector<int> random_lengths(std::mt19937& random, const shape& sizes) {
  std::vector<int> lengths(static_cast<std::size_t>(sizes.batch));
  for (int& length : lengths) length = static_cast<int>(random() % static_cast<unsigned>(sizes.steps + 5)) - 2;
  return lengths;
}

/// One shape for each kernel, and for each way that it can be launched.
const std::vector<shape>& every_kernel() {
  static const std::vector<shape> shapes{{9, 3, 7, 20, "fff"}, {7, 9, 16, 100, "b"}, {9, 5, 24, 256, "rr"},
                                         {5, 3, 9, 200, "bf"}, {4, 2, 8, 400, "f"},  {3, 70, 8, 544, "b"}};
  return shapes;
}

}  // namespace

TEMPLATE_TEST_CASE("gru reaches every kernel", "[gru][gpu][sanitize]", float, __half) {
  REQUIRE_GPU();
  for (const shape& sizes : every_kernel()) check_shape<TestType>(sizes);
  check_shape<TestType>({4, 18, 5, 40, "bf"}, true);
}

TEMPLATE_TEST_CASE("gru matches the reference", "[gru][gpu][shapes]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  check_shape<TestType>(GENERATE(
      shape{40, 4, 3, 1, "fb"}, shape{33, 13, 1, 5, "bb"}, shape{70, 100, 10, 64, "fff"}, shape{50, 7, 130, 128, "ff"},
      shape{20, 300, 10, 128, "br"}, shape{45, 10, 128, 256, "ffff"}, shape{1, 1, 256, 256, "ff"},
      shape{6, 200, 32, 250, "ff"}, shape{12, 17, 64, 330, "rr"}, shape{8, 64, 40, 512, "ff"},
      shape{5, 3, 50, 700, "b"}, shape{4, 130, 16, 1024, "f"}, shape{3, 1500, 8, 300, "f"}));
}

TEST_CASE("gru runs in double", "[gru][gpu]") {
  REQUIRE_GPU();
  check_shape<double>({12, 19, 11, 70, "bfr"});
  check_shape<double>({6, 3, 4, 33, "ff"}, true);
}

TEST_CASE("gru runs a layer too wide for the card to hold", "[gru][gpu][large]") {
  REQUIRE_GPU();
  check_shape<float>({4, 3, 12, 2048, "b"});
}

TEMPLATE_TEST_CASE("gru stops at each sample's length, whatever the padding holds", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  const shape sizes = GENERATE(from_range(every_kernel()));
  const tw::gru_options options = options_for(GENERATE(false, true));
  INFO(sizes.text());
  support::device_pool gpu;
  support::host_pool cpu;
  std::mt19937 random(3);
  std::vector<int> lengths = random_lengths(random, sizes);
  lengths.front() = static_cast<int>(sizes.steps) - 1;
  lengths.back() = 0;
  const auto x = cpu.normal({sizes.steps, sizes.batch, sizes.inputs});
  for (index_t i = 0; i < x.size(); ++i) {
    if (i / sizes.inputs / sizes.batch >= lengths.data()[i / sizes.inputs % sizes.batch]) x.data()[i] = std::nan("");
  }
  tw::gru_args<TestType> args = random_args<TestType>(gpu, sizes);
  args.x = gpu.upload<TestType>(x);
  args.lengths = gpu.upload(lengths);
  check_call(gpu, random_layers<TestType>(gpu, sizes), options, args);

  const auto past_the_end = cpu.copy(args.y.by_direction().select(0, sizes.steps - 1).select(0, 0));
  CHECK(std::all_of(past_the_end.data(), past_the_end.data() + past_the_end.size(), [](double y) { return y == 0; }));
  CHECK(support::relative_error(cpu.copy(args.final_state.select(1, sizes.batch - 1)),
                                cpu.copy(args.initial_state.select(1, sizes.batch - 1))) == 0);
}

TEMPLATE_TEST_CASE("gru streams in chunks with the state in place", "[gru][gpu]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  const shape sizes{23, 3, 24, GENERATE(48, 256, 640), "ff"};
  const tw::gru_options options = options_for(GENERATE(false, true));
  support::device_pool gpu;
  const auto layers = random_layers<TestType>(gpu, sizes);
  tw::gru_args<TestType> whole = random_args<TestType, float>(gpu, sizes);
  whole.final_state = gpu.normal<float>({sizes.cells(), sizes.batch, sizes.hidden});
  whole.initial_state = whole.final_state;
  expectation expected(layers, options, whole);

  const auto gru = tw::gru<TestType>::create(layers, options);
  REQUIRE_OK(gru);
  index_t done = 0;
  for (const index_t steps : {1, 1, 0, 7, 2, 11, 1}) {
    tw::gru_args<TestType> chunk = whole;
    chunk.x = whole.x.slice(0, done, steps);
    chunk.y = whole.y.by_direction().slice(0, done, steps);
    run(*gru, chunk);
    done += steps;
  }
  check_outputs(expected, options, whole);
}

TEST_CASE("gru keeps its accuracy from a state far outside [-1, 1]", "[gru][gpu]") {
  REQUIRE_GPU();
  const shape sizes{12, 70, 16, GENERATE(48, 256, 600), "f"};
  const tw::gru_options options = options_for(GENERATE(false, true));
  support::device_pool gpu;
  support::host_pool cpu;
  auto layers = random_layers<float>(gpu, sizes);
  // With these weights a state of a million does not saturate the gates, so its every bit matters. The second sample
  // is ordinary, and must not suffer from its neighbours.
  layers[0].forward.w_hh = gpu.normal<float>({3 * sizes.hidden, sizes.hidden}, 1e-7);
  const auto state = cpu.normal({1, sizes.batch, sizes.hidden}, 1e6);
  for (index_t unit = 0; unit < sizes.hidden; ++unit) state(0, 1, unit) *= 1e-6;
  tw::gru_args<float> args = random_args<float>(gpu, sizes);
  args.initial_state = gpu.upload<float>(state);
  check_call(gpu, layers, options, args);
  expectation ordinary(layers, options, some_samples(args, 1, 1));
  check_outputs(ordinary, options, some_samples(args, 1, 1));
}

TEST_CASE("gru meets an elementwise bound through six layers and 512 steps", "[gru][gpu][large]") {
  REQUIRE_GPU();
  const shape sizes{512, 10, 128, 256, "ffffff"};
  support::device_pool gpu;
  support::host_pool cpu;
  const auto layers = random_layers<float>(gpu, sizes);
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  expectation expected(layers, {}, args);
  for (const bool portable : {false, true}) {
    support::write(args.y.by_direction(), cpu.poisoned({sizes.steps, sizes.batch, 1, sizes.hidden}));
    run(layers, options_for(portable), args);
    check_outputs(expected, {}, args);
    const auto got = cpu.copy(args.y.by_direction());
    index_t outside = 0;
    for (index_t i = 0; i < got.size(); ++i) {
      const double want = expected.y.data()[i];
      outside += std::abs(got.data()[i] - want) <= 1e-4 + 1e-4 * std::abs(want) ? 0 : 1;
    }
    CHECK(outside == 0);
  }
}

TEST_CASE("gru runs 70,000 steps", "[gru][gpu][large]") {
  REQUIRE_GPU();
  check_shape<float>({70000, 2, 4, 24, "ffb"});
  check_shape<__half>({70000, 1, 4, 136, "ff"});
}

TEST_CASE("gru carries its state from chunk to chunk of a long call", "[gru][gpu][large]") {
  REQUIRE_GPU();
  const shape sizes = GENERATE(shape{700, 600, 5, 64, "ffbrr"}, shape{150, 260, 8, 640, "rr"});
  const tw::gru_options options = options_for(GENERATE(false, true));
  support::device_pool gpu;
  std::mt19937 random(5);
  const auto layers = random_layers<float>(gpu, sizes);
  tw::gru_args<float> args = random_args<float>(gpu, sizes);
  args.lengths = gpu.upload(random_lengths(random, sizes));
  run(layers, options, args);
  const auto part = some_samples(args, 2, 4, sizes.batch / 4);
  expectation expected(layers, options, part);
  check_outputs(expected, options, part);
}

TEST_CASE("gru writes outputs past 2^31 elements, in a bounded workspace", "[gru][gpu][large]") {
  REQUIRE_GPU();
  const shape sizes{2100, 16384, 2, 64, "f"};
  support::device_pool gpu;
  const auto layers = random_layers<__half>(gpu, sizes);
  const tw::gru_args<__half> args = random_args<__half>(gpu, sizes);
  REQUIRE(args.y.by_direction().size() > std::numeric_limits<int>::max());
  const auto gru = tw::gru<__half>::create(layers);
  REQUIRE_OK(gru);
  CHECK(gru->workspace_bytes(args) <= std::size_t{256} << 20);
  run(*gru, args);
  const auto part = some_samples(args, 0, 2, sizes.batch - 1);
  expectation expected(layers, {}, part);
  check_outputs(expected, {}, part);
}

TEST_CASE("gru finishes with more layers and samples than the card holds", "[gru][gpu]") {
  REQUIRE_GPU();
  check_shape<__half>({12, 2, 8, 136, std::string(40, 'f')});
  check_shape<__half>({10, 40, 8, 16, std::string(200, 'r')});
  check_shape<__half>({6, 5000, 4, 32, "fff"});
}

TEMPLATE_TEST_CASE("gru gives the same bits from a graph and from eight streams at once", "[gru][gpu]", float, __half) {
  REQUIRE_GPU();
  const shape sizes =
      GENERATE(shape{60, 30, 16, 64, "ffff"}, shape{60, 10, 16, 256, "ffffff"}, shape{10, 256, 16, 768, "b"});
  INFO(sizes.text());
  support::device_pool gpu;
  const auto gru = tw::gru<TestType>::create(random_layers<TestType>(gpu, sizes), options_for(GENERATE(false, true)));
  REQUIRE_OK(gru);
  const tw::gru_args<TestType> inputs = random_args<TestType>(gpu, sizes);
  support::require_repeatable([&](support::device_pool& pool) -> support::call {
    tw::gru_args<TestType> args = random_args<TestType>(pool, sizes);
    args.x = inputs.x;
    args.initial_state = inputs.initial_state;
    const tw::device_span workspace = pool.workspace(gru->workspace_bytes(args));
    return {[&gru, args, workspace](cudaStream_t stream) { return gru->run(args, workspace, stream); },
            {support::footprint::of(args.y.by_direction()), support::footprint::of(args.final_state)}};
  });
}

TEST_CASE("gru takes new weights under a captured graph", "[gru][gpu]") {
  REQUIRE_GPU();
  const shape sizes{6, 3, 12, GENERATE(40, 256), "ffb"};
  support::device_pool gpu;
  auto gru = tw::gru<float>::create(random_layers<float>(gpu, sizes));
  REQUIRE_OK(gru);
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  const tw::device_span workspace = gpu.workspace(gru->workspace_bytes(args));
  const auto replacement = random_layers<__half>(gpu, sizes, false);
  support::check_cuda(cudaDeviceSynchronize());
  const auto stream = support::make_stream();
  const auto graph = support::capture([&](cudaStream_t on) { return gru->run(args, workspace, on); }, stream.get());
  REQUIRE_OK(gru->set_weights(replacement, stream.get()));
  REQUIRE_ERROR(gru->set_weights(random_layers<float>(gpu, {1, 1, 12, sizes.hidden, "frb"})),
                "layer 1: the directions");
  REQUIRE_ERROR(gru->set_weights(random_layers<float>(gpu, {1, 1, 12, 41, "ffb"})), "H = 41");
  support::check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
  support::check_cuda(cudaDeviceSynchronize());
  expectation expected(replacement, {}, args);
  check_outputs(expected, {}, args);
}

TEST_CASE("gru accepts no steps and no samples", "[gru][gpu]") {
  REQUIRE_GPU();
  const index_t hidden = GENERATE(20, 256, 600);
  const shape sizes = GENERATE_COPY(shape{0, 70, 8, hidden, "ffb"}, shape{5, 0, 8, hidden, "ffb"});
  support::device_pool gpu;
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  run(random_layers<float>(gpu, sizes), options_for(GENERATE(false, true)), args);
  support::host_pool cpu;
  CHECK(support::relative_error(cpu.copy(args.final_state), cpu.copy(args.initial_state)) == 0);
  CHECK(gpu.guards_intact());
}

TEST_CASE("gru rejects a bad call, writes nothing, and stays usable", "[gru][gpu]") {
  REQUIRE_GPU();
  const shape sizes{5, 3, 8, 8, "ff"};
  support::device_pool gpu;
  support::host_pool cpu;
  const auto layers = random_layers<float>(gpu, sizes);
  const auto gru = tw::gru<float>::create(layers);
  REQUIRE_OK(gru);
  const tw::gru_args<float> good = random_args<float>(gpu, sizes);
  const tw::device_span workspace = gpu.workspace(gru->workspace_bytes(good) + 256);
  const auto with = [&](const auto& change) {
    tw::gru_args<float> args = good;
    change(args);
    return gru->run(args, workspace);
  };
  REQUIRE_ERROR(with([](auto& args) { args.x = args.x.slice(2, 0, 7); }), "x is [5, 3, 7]; expected [any, any, 8]");
  REQUIRE_ERROR(with([](auto& args) { args.x = {static_cast<float*>(nullptr), 5, 3, 8}; }), "x is a null pointer");
  REQUIRE_ERROR(with([](auto& args) { args.x = args.y.by_direction().select(2, 0); }), "y overlaps x");
  REQUIRE_ERROR(with([&](auto& args) { args.initial_state = cpu.normal({2, 3, 8}); }), "initial_state points to host");
  REQUIRE_ERROR(gru->run(good, {workspace.data, 16}), "workspace is 16 bytes");
  REQUIRE_ERROR(gru->run(good, {static_cast<char*>(workspace.data) + 4, workspace.bytes - 4}), "workspace is at");
  CHECK(gru->workspace_bytes({}) == 0);
  CHECK(gru->describe({}).note.find("x is missing") == 0);
  CHECK(support::is_poisoned(good.y.by_direction()));
  CHECK(support::is_poisoned(good.final_state));

  REQUIRE_OK(gru->run(good, workspace));
  expectation expected(layers, {}, good);
  check_outputs(expected, {}, good);
  support::require_clean_allocation([&](const tw::allocator& source) {
    tw::gru_options options;
    options.allocator = source;
    return tw::gru<float>::create(layers, options).error();
  });
}

TEMPLATE_TEST_CASE("gru matches the reference on drawn shapes, strides and options", "[gru][gpu][property]", float,
                   __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  using T = TestType;
  for (int seed = 0; seed < (support::property_cases(100) + 3) / 4; ++seed) {
    std::mt19937 random(static_cast<unsigned>(4 * seed) + static_cast<unsigned>(tw::element_type_of<T>));
    const auto draw = [&](index_t low, index_t high) {
      return low + static_cast<index_t>(random() % (high - low + 1));
    };
    const auto sometimes = [&] { return draw(0, 3) == 0; };
    const auto anywhere = [&](int rank) { return support::random_placement(random, rank); };
    const bool wide = draw(0, 15) == 0;
    shape sizes{draw(1, wide ? 3 : 14), draw(1, wide || sometimes() ? 80 : 10), draw(1, 40),
                wide ? draw(300, 600) : draw(8, sometimes() ? 280 : 130), std::string(1, "frb"[draw(0, 2)])};
    for (index_t more = wide ? 0 : draw(0, 2); more > 0; --more)
      sizes.layers += sometimes() ? "frb"[draw(0, 2)] : sizes.layers.back();
    CAPTURE(seed, sizes.text());

    support::device_pool gpu(static_cast<std::uint64_t>(seed) + 1);
    const auto layers = random_layers<T>(gpu, sizes, !sometimes(), anywhere(2));
    const bool portable = sometimes();
    tw::gru_options options = options_for(portable, sometimes() ? tw::precision::tf32 : tw::precision::fp32);
    options.reset_before = draw(0, 7) == 0;
    if (sometimes()) options.gate_order = tw::gru_gate_order::zrn;
    tw::gru_args<T> args;
    args.x = gpu.normal<T>({sizes.steps, sizes.batch, sizes.inputs}, 1, 0, anywhere(3));
    if (sometimes()) args.x = args.x.flipped(static_cast<int>(draw(0, 2)));
    const index_t outputs = draw(0, 4);
    if (outputs > 2) {
      args.y = gpu.poisoned<T>({sizes.steps, sizes.batch, sizes.directions() * sizes.hidden}, anywhere(3));
    } else if (outputs > 0) {
      args.y = gpu.poisoned<T>({sizes.steps, sizes.batch, sizes.directions(), sizes.hidden}, anywhere(4));
    }
    if (outputs == 0 || !sometimes())
      args.final_state = gpu.poisoned<tw::detail::sum_t<T>>({sizes.cells(), sizes.batch, sizes.hidden}, anywhere(3));
    if (!sometimes()) args.initial_state = gpu.normal<T>({sizes.cells(), sizes.batch, sizes.hidden}, 1, 0, anywhere(3));
    if (sometimes()) args.lengths = gpu.upload(random_lengths(random, sizes));
    check_call(gpu, layers, options, args);
  }
}
