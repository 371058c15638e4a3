// Random stacks and calls, on ordinary and on awkward values.
#include <random>

#include "gru/fixture.hpp"

using namespace gru_fixture;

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
    shape sizes{draw(1, wide ? 3 : 14), draw(1, wide || sometimes() ? 80 : 10), draw(1, seed % 5 == 4 ? 150 : 40),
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
    if (seed % 3 == 0) args.resets = random_resets(gpu, sizes, 4, anywhere(2));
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
