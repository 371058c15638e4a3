// Random networks and solves, on ordinary and on awkward values.
#include "fixture.hpp"

using namespace ode_test;  // NOLINT(google-build-using-namespace)

/// The same call with any of what needs the general kernel.
template <class Format>
static void check_further_parts(const fixture<Format>& plain, std::mt19937& random) {
  using real = typename fixture<Format>::real;
  const auto coin = [&] { return random() % 2 == 0; };
  fixture<Format> test(plain.options, random());
  test.options.kernel = tw::ode_kernel::automatic;
  test.weights = plain.weights, test.args = plain.args;
  const index_t batch = test.args.x.extent(0);
  const index_t state = test.args.x.extent(1);
  const index_t columns = test.options.columns.value_or(tw::ode_columns{}).time.count;
  const bool has_sinusoids = columns % 2 == 0 && coin();
  if (has_sinusoids) test.args.time_features = {};
  const index_t features = columns > 0 ? columns : has_sinusoids ? 10 : coin();
  add_parts<real>(test.gpu, test.weights, {features, coin(), coin(), has_sinusoids, coin()},
                  features > columns ? 0 : coin());
  test.args.y = test.gpu.template poisoned<real>({batch, state});
  const tw::activation_kind function = test.options.activation.kind;
  if (function != tw::activation_kind::relu && function != tw::activation_kind::selu && coin()) {
    test.args.divergence = test.gpu.template poisoned<real>({batch});
    if (state > 4)
      test.args.noise = test.gpu.template normal<real>({batch, state}, 1, 0, support::random_placement(random, 2));
  }
  test.check();
}

TEMPLATE_TEST_CASE("ode: drawn shapes, strides and options", "[gpu][property]", fp32, tf32, fp16, bf16, fp64) {
  REQUIRE_GPU();
  using real = tw::ode_state_t<typename TestType::type>;
  const std::vector<tw::ode_options> kernels = every_kernel<TestType>();
  constexpr int formats = 5;  // which share the cases
  for (int seed = 0; seed < tw::detail::ceil_div(support::property_cases(150), formats); ++seed) {
    INFO("seed " << seed);
    std::seed_seq seeds{seed, static_cast<int>(tw::element_type_of<typename TestType::type>),
                        static_cast<int>(TestType::mode)};
    std::mt19937 random(seeds);
    const auto draw = [&](index_t low, index_t high) { return std::uniform_int_distribution(low, high)(random); };
    const auto place = [&](int rank) { return support::random_placement(random, rank); };
    fixture<TestType> test(kernels[draw(0, static_cast<index_t>(kernels.size()) - 1)], seed + 1);
    test.options.activation = activations[draw(0, std::size(activations) - 1)].second;

    const index_t widest = index_t{40} << draw(0, 3);
    index_t counts[] = {draw(1, widest / 4), draw(0, 3), draw(0, 1) * draw(1, 20)};
    index_t firsts[3] = {};
    int order[] = {0, 1, 2};
    std::shuffle(order, order + 3, random);
    std::vector<index_t> widths = {0};
    for (const int range : order) firsts[range] = std::exchange(widths[0], widths[0] + counts[range]);
    test.options.columns = tw::ode_columns{{firsts[0], counts[0]}, {firsts[1], counts[1]}, {firsts[2], counts[2]}};
    for (index_t layers = draw(0, 3) == 0 ? draw(1, 8) : draw(1, 2); layers > 0; --layers)
      widths.push_back(draw(widest / 2, widest));
    widths.push_back(counts[0]);
    test.draw_weights(widths, draw(0, 1) == 0);
    for (tw::ode_layer& layer : test.weights.layers) {
      layer.linear.weight = test.gpu.template upload<real>(test.cpu.copy(layer.linear.weight), place(2));
    }
    if (!tw::ode<typename TestType::type>::create(test.weights, test.options))
      test.options.kernel = tw::ode_kernel::automatic;

    const index_t batch = draw(0, 3) == 0 ? draw(200, 5000) : draw(8, 70);
    const index_t steps = draw(0, 4);
    test.args.method = methods[draw(0, 5)].second;
    if (draw(0, 1) == 0) {
      test.args.steps = steps;
    } else {
      for (index_t i = 0; i <= steps; ++i) test.args.times.push_back(static_cast<double>(draw(-40, 40)) / 100);
    }
    test.args.y = test.gpu.template normal<real>({batch, counts[0]}, 1, 0, place(2));
    test.args.x = draw(0, 2) == 0 ? test.args.y : test.gpu.template normal<real>({batch, counts[0]}, 1, 0, place(2));
    if (counts[1] > draw(0, 1)) {
      test.args.time_features =
          test.gpu.template normal<real>({steps * test.args.method.stages(), counts[1]}, 1, 0, place(2));
    }
    if (counts[2] > 0) {
      test.args.conditioning = test.gpu.template normal<real>({draw(0, 1) == 0 ? 1 : batch, counts[2]}, 1, 0, place(2));
    }
    for (index_t step = draw(0, 6); step <= steps; step += draw(1, 2)) test.args.trajectory_steps.push_back(step);
    if (const auto saved = static_cast<index_t>(test.args.trajectory_steps.size()); saved > 0) {
      test.args.trajectory = test.gpu.template poisoned<real>({saved, batch, counts[0]}, place(3));
    }
    if (draw(0, 3) == 0) test.args.clamp_high = 1;
    test.check();

    if (seed % 3 == 0) check_further_parts(test, random);

    // In double, the reference is no better than what it checks.
    if (std::is_same_v<TestType, fp64>) continue;
    const tw::linear_weights& layer = test.weights.layers[draw(0, static_cast<index_t>(widths.size()) - 3)].linear;
    const int axis = static_cast<int>(draw(0, 1));
    std::string spoiled;
    const auto spoil = [&](const char* name, const auto& tensor, double largest) {
      spoiled = name + support::make_awkward(support::footprint::of(tensor), largest, axis, random);
    };
    if (const index_t what = draw(0, 3); what == 0 && layer.bias.present()) {
      support::rescale(layer.bias, 1, -static_cast<double>(draw(3, 12)));
      spoiled = "a shut layer";
    } else if (what == 1 && counts[2] > 0) {
      spoil("conditioning: ", test.args.conditioning, 1e10);
    } else if (what == 2) {
      spoil("a hidden layer's weights: ", layer.weight, 1e3);
      support::write(layer.weight,
                     test.cpu.copy(test.gpu.template upload<typename TestType::type>(test.cpu.copy(layer.weight))));
    } else {
      spoil("x: ", test.args.x, 1e10);
    }
    INFO(spoiled << ", axis " << axis);
    test.check_stretches();
  }
}
