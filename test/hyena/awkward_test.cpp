// Awkward values: the accuracy rule on every stretch, the reach of a NaN, and samples that must not meet.
#include "fixture.hpp"
#include "plain.hpp"
#include "support/stretches.hpp"

namespace hyena_test {
namespace {

using tw::detail::footprint;

/// Holds every stretch of y, along both of a sample's axes, to the rule.
template <class T>
void check_rule(const tw::view<T, 3>& y, const plain_result& expected, tw::precision mode) {
  support::host_pool cpu;
  const tw::view<double, 3> got = cpu.copy(y);
  for (const int axis : {1, 2}) {
    CHECK_STRETCHES(
        support::find_worst_stretch<double>(got, expected.want, axis, support::tolerance<T>(mode), expected.plain));
  }
}

/// Runs the layer with its present weights, and passes `check` what PyTorch would give.
template <class T, class Check>
void run_beside_plain(fixture<T>& test, const Check& check) {
  REQUIRE_OK(test.layer.set_weights(test.weights));
  REQUIRE_OK(test.layer.run(test.args, test.workspace));
  INFO(test.layer.describe(test.args).kernel);
  support::host_pool cpu;
  plain_hyena plain(tw::element_type_of<T>, test.options);
  check(plain.layer(on_host(test.weights, cpu), cpu.copy(test.args.x)));
  CHECK(test.gpu.guards_intact());
}

template <class T>
void run_and_check_rule(fixture<T>& test) {
  run_beside_plain(test,
                   [&](const plain_result& expected) { check_rule(test.args.y, expected, test.options.precision); });
}

/// A device tensor whose element (i, j) is `element(i, j)`.
template <class T, class Element>
tw::view<T, 2> matrix_of(support::device_pool& gpu, index_t rows, index_t columns, const Element& element) {
  support::host_pool cpu;
  const tw::view<double, 2> made = cpu.poisoned({rows, columns});
  for (index_t i = 0; i < made.size(); ++i) made.data()[i] = element(i / columns, i % columns);
  return gpu.upload<T>(made);
}

constexpr index_t clear_channels = 8;

/// A layer whose streams are its inputs, and whose first outputs are its mixer's. Every filter passes its input on.
template <class T>
fixture<T> clear_layer(tw::hyena_form form, index_t order, index_t long_taps, const call& how) {
  model shape{form, order, clear_channels, how.length, 3, taps_from::view, long_taps};
  shape.extra_features = order * clear_channels;
  shape.biased = false;
  fixture<T> test(shape, how);
  const auto diagonal = [](index_t i, index_t j) { return i == j; };
  const auto impulse = [&](index_t taps, index_t at) {
    return matrix_of<float>(test.gpu, clear_channels, taps, [&](index_t, index_t k) { return k == at; });
  };
  test.weights.in_proj.weight = matrix_of<T>(test.gpu, shape.features(), shape.features(), diagonal);
  test.weights.out_proj.weight = matrix_of<T>(test.gpu, shape.features(), clear_channels, diagonal);
  for (tw::hyena_short_filter& filter : test.weights.mixer.gate_filters)
    filter.weight = impulse(3, form == base ? 1 : 2);
  if (form == causal) test.weights.mixer.value_filter.weight = impulse(3, 2);
  for (tw::hyena_filter& filter : test.weights.mixer.long_filters) filter.taps = impulse(long_taps, 0);
  return test;
}

/// Replaces each element of the first sample of x by `change(old value, token, input)`, and repeats that sample.
template <class T, class Change>
void change_x(fixture<T>& test, const Change& change) {
  support::host_pool cpu;
  const tw::view<double, 2> old = cpu.copy(test.args.x.select(0, 0));
  const auto made = matrix_of<T>(test.gpu, old.extent(0), old.extent(1),
                                 [&](index_t t, index_t i) { return change(old(t, i), t, i); });
  test.args.x = test.gpu.template upload<T>(cpu.copy(made.broadcast(0, test.args.x.extent(0))));
  test.workspace = test.gpu.workspace(test.layer.workspace_bytes(test.args));
}

TEST_CASE("gates whose product leaves the range of __half are applied one by one", "[gpu]") {
  REQUIRE_GPU();
  // The value, then the gates in the order that the form applies them.
  const auto [factors, product] =
      GENERATE(std::pair{std::vector{0x1p-10, 300.0, 300.0}, 87.89}, std::pair{std::vector{1000.0, 1e-4, 1e-4}, 1e-5},
               std::pair{std::vector{2.0, 0x1p-11, 300.0, 300.0}, 87.89},
               std::pair{std::vector{1e3, 1e-4, 1e-3, 1e3, 1e3}, 100.0});
  const tw::hyena_form form = GENERATE(base, causal);
  const auto [portable, mode] = GENERATE(std::pair{true, fp32}, std::pair{false, fp32}, std::pair{false, tf32});
  CAPTURE(factors, form, portable, mode);
  const auto order = static_cast<index_t>(factors.size()) - 1;
  auto test = clear_layer<__half>(form, order, 256, {2, 256, portable, mode});
  change_x(test, [&, &factors = factors](double, index_t, index_t input) {
    return factors[form == base ? input / clear_channels : order - input / clear_channels];
  });
  REQUIRE_OK(test.layer.set_weights(test.weights));
  REQUIRE_OK(test.layer.run(test.args, test.workspace));

  constexpr double subnormal_step = 0x1p-24;
  double worst = 0;
  for (const double got : support::device_values(footprint::of(test.args.y.slice(2, 0, clear_channels))))
    worst = std::abs(got - product) <= worst ? worst : std::isnan(got) ? HUGE_VAL : std::abs(got - product);
  CHECK(worst <= support::tolerance<__half>() * product + subnormal_step / 2);
}

TEMPLATE_TEST_CASE("a bias that cancels an offset costs the short filters nothing", "[gpu]", __half, __nv_bfloat16) {
  REQUIRE_GPU();
  model shape{GENERATE(base, causal), 2, 8, 300};
  shape.extra_features = 8;
  fixture<TestType> test(shape, {1, shape.max_length});
  // Each stream is a normal input, plus a constant one that its bias takes away again. The sum passes 65504.
  constexpr double offset = 1 << 15;
  test.weights.in_proj = {matrix_of<TestType>(test.gpu, 24, 16,
                                              [](index_t row, index_t input) {
                                                return input == 0 ? 4 : input == 1 + row % 15 ? 1 : 0;
                                              }),
                          test.gpu.upload(std::vector<float>(24, -4 * offset))};
  change_x(test, [&](double old, index_t, index_t input) { return input == 0 ? offset : std::round(4 * old) / 4; });
  run_beside_plain(test, [&](const plain_result& expected) {
    support::host_pool cpu;
    CHECK_STRETCHES(support::find_worst_stretch<TestType>(cpu.copy(test.args.y), expected.want, 2,
                                                          2 * support::tolerance<TestType>()));
  });
}

TEMPLATE_TEST_CASE("a long filter that cancels an offset keeps float's bits in its taps", "[gpu]", __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  constexpr index_t taps = 200;
  auto test = clear_layer<TestType>(causal, 2, taps, {8, 512});
  test.weights.mixer.long_filters[0].taps = matrix_of<float>(
      test.gpu, clear_channels, taps, [](index_t, index_t k) { return k == 0 ? 1.001 : -1.0 / (taps - 1); });
  change_x(test, [](double, index_t, index_t) { return 1; });
  run_beside_plain(test, [&](const plain_result& expected) {
    support::host_pool cpu;  // every stream is exact, so PyTorch rounds only the result
    CHECK_STRETCHES(
        support::find_worst_stretch<TestType>(cpu.copy(test.args.y), expected.want, 1, support::tolerance<TestType>()));
  });
}

TEST_CASE("tf32 keeps its bits beside values that are 10^10 times as large", "[gpu][sanitize]") {
  REQUIRE_GPU();
  constexpr double factor = 1e10;
  const call how{2, 256, false, tf32};
  model shape{causal, 2, 16, how.length, 3, taps_from::view, 5};
  shape.biased = false;
  SECTION("in another input") {
    auto test = clear_layer<float>(causal, 2, shape.long_taps, how);
    change_x(test, [&](double old, index_t t, index_t input) { return input == 0 && t > 70 ? old * factor : old; });
    CHECK(test.uses("gating") == test.is_hopper());
    run_and_check_rule(test);
  }
  SECTION("in another token") {
    fixture<float> test(shape, how);
    change_x(test, [&](double old, index_t t, index_t) { return t % 100 == 50 ? 1e3 * old : 1e3 * old / factor; });
    run_and_check_rule(test);
  }
  SECTION("in another column of the weights") {
    fixture<float> test(shape, how);
    support::host_pool cpu;
    const tw::view<double, 2> weight = cpu.copy(test.weights.in_proj.weight);
    test.weights.in_proj.weight = matrix_of<float>(test.gpu, 48, 16, [&](index_t row, index_t input) {
      return input < 8 ? weight(row, input) * factor : weight(row, input);
    });
    change_x(test, [&](double old, index_t, index_t input) { return input < 8 ? old / factor : old; });
    run_and_check_rule(test);
  }
}

TEST_CASE("split weights keep float's bits beside an offset, and beside far larger values", "[gpu]") {
  REQUIRE_GPU();
  constexpr double factor = 1e10;
  constexpr index_t width = 256;
  model shape{causal, 2, width, 128, 3, taps_from::view, 5};
  shape.biased = false;
  fixture<float> test(shape, {batch_for_split_weights(shape.max_length, 3 * width), shape.max_length});
  CHECK(test.uses("split weights") == test.is_hopper());
  support::host_pool cpu;
  const tw::view<double, 2> weight = cpu.copy(test.weights.in_proj.weight);
  SECTION("an offset that the weights cancel") {
    std::vector<double> means(3 * width);
    for (index_t i = 0; i < weight.size(); ++i) means[i / width] += weight(i / width, i % width) / width;
    test.weights.in_proj.weight = matrix_of<float>(
        test.gpu, 3 * width, width, [&](index_t row, index_t input) { return weight(row, input) - means[row]; });
    change_x(test, [](double old, index_t, index_t) { return old + 1000; });
  }
  SECTION("columns of the weights") {
    test.weights.in_proj.weight = matrix_of<float>(test.gpu, 3 * width, width, [&](index_t row, index_t input) {
      return input % 3 == 0 ? weight(row, input) * factor : weight(row, input);
    });
    change_x(test, [&](double old, index_t, index_t input) { return input % 3 == 0 ? old / factor : old; });
  }
  REQUIRE_OK(test.layer.set_weights(test.weights));
  REQUIRE_OK(test.layer.run(test.args, test.workspace));
  plain_hyena plain(tw::element_type_of<float>, test.options);  // on one sample: all are alike
  check_rule(test.args.y.slice(0, 0, 1), plain.layer(on_host(test.weights, cpu), cpu.copy(test.args.x.slice(0, 0, 1))),
             fp32);
}

TEMPLATE_TEST_CASE("a NaN or an infinity stays within the reach of Hyena's short filters", "[gpu]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  const auto [form, order, short_taps, long_taps] = GENERATE(std::tuple{causal, 2, 3, 128}, std::tuple{causal, 3, 2, 7},
                                                             std::tuple{base, 3, 1, 4}, std::tuple{base, 2, 3, 20});
  const auto [mode, bad] = GENERATE(std::pair{fp32, std::nan("")}, std::pair{tf32, HUGE_VAL});
  CAPTURE(form, order, short_taps, long_taps, mode, bad);
  fixture<TestType> test({form, order, 8, 384, short_taps, taps_from::view, long_taps}, {1, 384, false, mode});
  change_x(test, [bad = bad](double old, index_t t, index_t input) { return t == 140 && input == 3 ? bad : old; });
  run_beside_plain(test, [&](const plain_result& expected) {
    const std::vector<double> got = support::device_values(footprint::of(test.args.y));
    int misplaced = 0;
    for (std::size_t i = 0; i < got.size(); ++i)
      misplaced += std::isfinite(got[i]) == std::isfinite(expected.want.data()[i]) ? 0 : 1;
    CHECK(misplaced == 0);
    check_rule(test.args.y, expected, test.options.precision);
  });
}

TEMPLATE_TEST_CASE("equal samples give equal bits, whatever lies between them", "[gpu]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  const auto [form, order, length] =
      GENERATE(std::tuple{base, 2, 101}, std::tuple{causal, 2, 300}, std::tuple{causal, 3, 1026});
  const auto [portable, mode] = GENERATE(std::pair{true, fp32}, std::pair{false, fp32}, std::pair{false, tf32});
  CAPTURE(form, order, length, portable, mode);
  constexpr index_t batch = 6;
  fixture<TestType> test({form, order, 8, length}, {batch, length, portable, mode});
  support::host_pool cpu;
  const tw::view<double, 3> x = cpu.copy(test.args.x.select(0, 0).broadcast(0, batch));
  for (index_t i = 0; i < x.stride(0); ++i) {
    x.select(0, 1).data()[i] = std::nan("");
    x.select(0, 3).data()[i] *= 1e4;
  }
  test.args.x = test.gpu.template upload<TestType>(x);
  REQUIRE_OK(test.layer.run(test.args, test.workspace));
  test.check_output(test.args.x.slice(0, 0, 1), test.args.y.slice(0, 0, 1));
  for (const index_t sample : {2, 4, 5})
    CHECK(support::same_bits(test.args.y.select(0, 0), test.args.y.select(0, sample)));
}

/// Draws a layer or a mixer, and makes an input awkward, and often a weight as well.
template <class T>
class awkward_case {
 public:
  explicit awkward_case(int seed) : random_(seed) {
    shape_ = {pick(0, 1) == 0 ? base : causal, pick(0, 1) == 0 ? 2 : pick(3, 4), 8 * pick(1, 4), pick(40, 420)};
    shape_.short_taps = pick(0, 1) == 0 ? 3 : pick(0, 5);
    shape_.long_taps = pick(0, 1) == 0 ? pick(1, 128) : shape_.max_length;
    shape_.extra_features = 32;
    shape_.biased = pick(0, 1) == 0;
    // The transform in fp16, which longer filters would take, promises only the norm of a whole row.
    how_ = {pick(1, 2), shape_.max_length, pick(0, 3) == 0, shape_.long_taps <= 128 && pick(0, 1) == 0 ? tf32 : fp32};
  }

  void check() {
    CAPTURE(shape_.form, shape_.order, shape_.channels, shape_.short_taps, shape_.long_taps, shape_.biased, how_.length,
            how_.portable, how_.mode);
    pick(0, 2) == 0 ? check_mixer() : check_layer();
  }

 private:
  static constexpr double widest_range = std::is_same_v<T, __half> ? 3e4 : 1e10;

  index_t pick(index_t low, index_t high) { return std::uniform_int_distribution<index_t>(low, high)(random_); }

  std::string spoil(const footprint& tensor, double range) {
    const auto axis = static_cast<int>(pick(tensor.rank - 2, tensor.rank - 1));
    return support::make_awkward(tensor, range, axis, random_) + " along axis " + std::to_string(axis);
  }

  /// One of the matrices, by a smaller range than the input's. Rows of the in-projection that shrink are shut gates.
  std::string spoil_weight(const tw::hyena_weights& weights) {
    const tw::any_view<2> choices[] = {{},
                                       weights.in_proj.weight,
                                       weights.out_proj.weight,
                                       weights.mixer.gate_filters.back().weight,
                                       std::get<tw::any_view<2>>(weights.mixer.long_filters.front().taps)};
    const index_t which = pick(0, std::size(choices) - 1);
    if (!choices[which].present()) return "no weight";
    return "weight " + std::to_string(which) + ": " + spoil(footprint::of(choices[which]), std::sqrt(widest_range));
  }

  void check_layer() {
    fixture<T> test(shape_, how_, random_());
    INFO("x: " << spoil(footprint::of(test.args.x), widest_range));
    INFO(spoil_weight(test.weights));
    run_and_check_rule(test);
  }

  void check_mixer() {
    support::device_pool gpu(random_());
    const tw::hyena_weights weights = shape_.weights<T>(gpu);
    const index_t extents[] = {how_.batch, shape_.channels, how_.length};
    tw::hyena_mixer_args<T> args{gpu.normal<T>(extents), {}, gpu.poisoned<T>(extents)};
    for (index_t i = 0; i < shape_.order; ++i) args.gates.push_back(gpu.normal<T>(extents));
    INFO("value: " << spoil(footprint::of(args.value), widest_range));
    INFO("a gate: " << spoil(footprint::of(args.gates[pick(0, shape_.order - 1)]), widest_range));
    INFO(spoil_weight(weights));
    const tw::hyena_mixer_options options = shape_.options(how_.portable, how_.mode);
    const auto mixer = example::unwrap(tw::hyena_mixer<T>::create(weights.mixer, options));
    REQUIRE_OK(mixer.run(args, gpu.workspace(mixer.workspace_bytes(args))));
    INFO(mixer.describe(args).kernel);

    support::host_pool cpu;
    plain_hyena plain(tw::element_type_of<T>, options);
    check_rule(args.y, plain.mixer(on_host(weights, cpu).mixer, on_host(args, cpu)), how_.mode);
    CHECK(gpu.guards_intact());
  }

  std::mt19937 random_;
  model shape_;
  call how_;
};

TEMPLATE_TEST_CASE("hyena and its mixer keep the accuracy rule on awkward values", "[gpu][property]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  constexpr int types = 3;
  for (int seed = static_cast<int>(tw::element_type_of<TestType>); seed < support::property_cases(60); seed += types) {
    CAPTURE(seed);
    awkward_case<TestType>(seed).check();
  }
}

}  // namespace
}  // namespace hyena_test
