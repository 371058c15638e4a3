// What holds for any call of the GRU: it ends, it repeats, it rejects bad input, and it takes any strides and options.
#include <random>

#include "gru/checks.hpp"

using namespace gru_fixture;

TEST_CASE("gru finishes with more layers and samples than the card holds", "[gru][gpu]") {
  REQUIRE_GPU();
  check_shape<__half>({12, 2, 8, 136, std::string(40, 'f')});
  check_shape<__half>({10, 40, 8, 16, std::string(80, 'r')});
  check_shape<__half>({6, 5000, 4, 32, "fff"});
}

TEMPLATE_TEST_CASE("gru gives the same bits from a graph and from eight streams at once", "[gru][gpu][repeat]", float,
                   __half) {
  REQUIRE_GPU();
  const shape sizes = GENERATE(shape{60, 30, 16, 64, "ffff"}, shape{60, 10, 16, 256, "ffffff"},
                               shape{10, 256, 16, 768, "b"}, shape{20, 64, 512, 512, "ff"}, shape{1, 3, 16, 256, "ff"});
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
  auto gru = tw::gru<float>::create(layers);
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
  REQUIRE_ERROR(with([&](auto& args) { args.lengths = gpu.upload(std::vector<int>(2)); }), "lengths is [2]");
  REQUIRE_ERROR(tw::gru<float>::create({{{layers[0].forward.w_ih, cpu.normal({24, 8}), {}, {}}, {}}}),
                "w_hh points to host");
  support::require_device_checks([&] { return gru->run(good, workspace); });
  support::require_device_checks([&] { return gru->set_weights(layers); });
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

    // In double, the reference is no better than what it checks.
    if (std::is_same_v<T, double>) continue;
    const tw::gru_weights& cell = tw::detail::gru::cell_of(layers[random() % layers.size()], 0);
    std::string spoiled;
    const auto spoil = [&](const char* name, const auto& tensor, double largest, index_t axis) {
      spoiled = name + support::make_awkward(support::footprint::of(tensor), largest, static_cast<int>(axis), random);
    };
    const double largest = std::is_same_v<T, __half> ? 1e4 : 1e10;
    if (const index_t what = draw(0, 3); what == 0 && cell.b_ih.present()) {
      const auto bias = static_cast<double>(draw(10, 40) * (2 * draw(0, 1) - 1));
      rescale(cell.b_ih.chunk(0, draw(0, 1), 3), 1, bias);
      spoiled = "a gate's biases at " + std::to_string(bias);
    } else if (what == 1 && args.initial_state.present()) {
      spoil("initial_state: ", args.initial_state, largest, draw(1, 2));
    } else if (what == 2) {
      const auto kind = sometimes() ? support::awkwardness::outliers : support::awkwardness::uneven_scales;
      support::make_awkward(support::footprint::of(cell.w_hh), kind,
                            kind == support::awkwardness::outliers ? 100 : largest, 0, random);
      spoiled = "w_hh";
    } else {
      spoil("x: ", args.x, largest, draw(0, 2));
    }
    const std::string kernel = run(layers, options, args);
    CAPTURE(spoiled, kernel, tw::name_of(options.precision));
    check_stretches({layers, options, args}, {layers, options, args, plain_gru<T>}, options.precision, args);
  }
}
