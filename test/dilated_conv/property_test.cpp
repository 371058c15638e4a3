// Random blocks, on ordinary and on awkward values.
#include <random>

#include "dilated_conv/rule.hpp"

using namespace conv_test;
using kind = tw::activation_kind;

namespace {

scenario draw_scenario(std::mt19937& random) {
  const auto between = [&](int low, int high) { return std::uniform_int_distribution<int>(low, high)(random); };
  const auto one_in = [&](int count) { return between(1, count) == 1; };
  const auto size = [&](int most) { return one_in(3) ? between(1, most) : 8 * between(1, most / 8); };
  const auto function = [&] {
    return tw::activation(
        static_cast<kind>(between(0, one_in(3) ? static_cast<int>(tw::detail::last_activation_kind) : 1)), 0.1F);
  };
  const int inputs = size(one_in(4) ? 160 : 40);
  const int outputs = one_in(2) ? inputs : size(one_in(3) ? 160 : 40);
  const int taps = between(1, one_in(5) ? 30 : 5);
  const int dilation = size(one_in(3) ? 300 : 16);
  const int batch = between(1, 3);
  scenario drawn(batch, inputs, outputs, 64 + size(640), taps, dilation);

  drawn.options.padding = static_cast<tw::conv_padding>(between(0, 3));
  if (drawn.options.padding == tw::conv_padding::custom) {
    drawn.options.pad_left = size(64);
    drawn.options.pad_right = size(64) - 1;
  }
  if (drawn.output_length() < 64) drawn.length += 64 - drawn.output_length();
  drawn.options.before = function();
  drawn.options.after = function();
  drawn.options.last = function();
  drawn.options.batch_statistics = one_in(8);
  drawn.has_norm = !one_in(4);
  drawn.has_bias = !one_in(4);
  drawn.has_norm_after = one_in(4);
  drawn.residual = static_cast<residual_from>(between(0, 3));
  if (drawn.residual == residual_from::input && (inputs != outputs || drawn.output_length() > drawn.length)) {
    drawn.residual = residual_from::other;
  }
  drawn.residual_excess = one_in(3) ? between(1, 40) : 0;
  if (one_in(2)) {
    drawn.lengths.assign(1, static_cast<int>(drawn.length) - between(0, 9));
    while (static_cast<int>(drawn.lengths.size()) < batch) drawn.lengths.push_back(between(-9, drawn.length + 9));
    std::shuffle(drawn.lengths.begin(), drawn.lengths.end(), random);
  }
  drawn.place_all(one_in(2) ? channels_last() : support::placement{});
  for (support::placement* where : {&drawn.x_place, &drawn.y_place, &drawn.residual_place}) {
    if (one_in(3)) *where = support::random_placement(random, 3);
  }
  return drawn;
}

/// With a stride or `upsample`, the gate, or a bias for each sample.
scenario draw_resampling(std::mt19937& random) {
  const auto between = [&](int low, int high) { return std::uniform_int_distribution<int>(low, high)(random); };
  scenario drawn = draw_scenario(random);
  tw::dilated_conv_options& options = drawn.options;
  const int form = between(0, 2);
  if (form == 1) options.stride = between(2, 9);
  if (form == 2) {
    options.upsample = between(2, 8);
    options.dilation = 1;
    drawn.taps = options.upsample + between(0, 12);
    drawn.length = between(70, 120);
  }
  options.batch_statistics = options.batch_statistics && form == 0;
  options.gate = between(0, 2) == 0;
  if (options.gate) options.after = kind::none;
  drawn.has_sample_bias = between(0, 2) == 0 || (form == 0 && !options.gate);
  if (drawn.residual == residual_from::input && form != 0) drawn.residual = residual_from::nothing;
  return drawn;
}

/// The norm with the statistics that training on `x` would have left it.
tw::batch_norm_weights fitted(tw::batch_norm_weights norm, const tw::view<const double, 3>& x,
                              const tw::view<const int, 1>& lengths, support::device_pool& gpu) {
  tw::reference::detail::batch_norm measured({}, x.extent(1), 0);
  measured.measure(tw::reference::detail::gather(x, lengths), 0);
  for (double& variance : measured.variance) variance = std::min(variance, 1e38);
  norm.mean = gpu.upload<float>(tw::view(measured.mean.data(), x.extent(1)));
  norm.variance = gpu.upload<float>(tw::view(measured.variance.data(), x.extent(1)));
  return norm;
}

/// Outliers, offsets, quiet stretches, unequal channels and shut gates. Returns what it did.
template <class T>
std::string make_awkward(fixture<T>& made, const scenario& drawn, std::mt19937& random) {
  constexpr double largest = std::is_same_v<T, __half> ? 6e4 : 1e10;
  const auto one_in = [&](unsigned count) { return random() % count == 0; };
  const auto spoil = [&](const auto& tensor, int axis) {
    return support::make_awkward(support::footprint::of(tensor), largest, axis, random) + " along axis " +
           std::to_string(axis);
  };
  std::string done = "x: " + spoil(made.x, one_in(2) ? 1 : 2);
  if (one_in(3)) done += "; weight: " + spoil(made.weights.weight, one_in(2) ? 0 : 1);
  if (drawn.has_norm && one_in(3)) done += "; norm.weight: " + spoil(made.weights.norm.weight, 0);
  if (drawn.has_norm_after && one_in(2)) done += "; norm_after.weight: " + spoil(made.weights.norm_after.weight, 0);
  if (one_in(4)) {
    done += "; shut gates";
    const bool on_input = one_in(2);
    (on_input ? made.weights.norm.bias : made.weights.bias) =
        made.gpu.template uniform<T>({on_input ? drawn.inputs : drawn.outputs}, -20, -5);
  }

  support::host_pool cpu;
  const tw::view<double, 3> x = cpu.copy(made.x);
  const tw::view<int, 1> lengths = cpu.copy<int>(made.args.lengths);
  if (!drawn.options.batch_statistics && one_in(2)) {
    done += "; a fitted norm";
    made.weights.norm = fitted(made.weights.norm, x, lengths, made.gpu);
  }
  if (drawn.has_norm_after && one_in(2)) {
    done += "; a fitted norm_after";
    tw::dilated_conv_weights weights = on_host(cpu, made.weights);
    weights.norm_after = {};
    tw::dilated_conv_options options = drawn.options;
    options.after = options.last = kind::none;
    const tw::view<double, 3> sums = cpu.poisoned({drawn.batch, drawn.outputs, drawn.output_length()});
    REQUIRE_OK(tw::reference::dilated_conv(weights, options, {x, sums, {}, lengths, {}, {}}));
    made.weights.norm_after = fitted(made.weights.norm_after, sums, {}, made.gpu);
  }
  return done;
}

/// Enough of them to be joined, as far as the reach and the strides allow.
scenario draw_short_samples(std::mt19937& random) {
  const auto between = [&](int low, int high) { return std::uniform_int_distribution<int>(low, high)(random); };
  scenario drawn = draw_scenario(random);
  drawn.batch = index_t{support::multiprocessors()} * between(6, 9);
  drawn.taps = between(1, 5);
  drawn.options.dilation = between(1, 3);
  drawn.options.pad_left %= 8;
  drawn.options.pad_right %= 8;
  drawn.length = between(0, 1) == 0 ? between(1, 24) : 8 * between(1, 3);
  if (drawn.output_length() < 1) drawn.length += drawn.taps * drawn.options.dilation;
  if (drawn.residual == residual_from::input && drawn.output_length() > drawn.length)
    drawn.residual = residual_from::other;
  if (!drawn.options.batch_statistics && between(0, 2) == 0) {
    drawn.options.stride = between(2, 3);
    drawn.residual = residual_from::other;
  }
  drawn.residual_excess = 0;
  drawn.lengths.clear();
  return drawn;
}

}  // namespace

TEMPLATE_TEST_CASE("random blocks of many short samples match the reference", "[gpu][property]", float, __half) {
  REQUIRE_GPU();
  std::mt19937 random(static_cast<unsigned>(tw::element_type_of<TestType>));
  for (int index = 0; index < support::property_cases(160) / 8; ++index) {
    INFO("case " << index);
    check_everywhere<TestType>(draw_short_samples(random));
  }
}

TEMPLATE_TEST_CASE("random blocks match the reference", "[gpu][property]", EVERY_TYPE) {
  REQUIRE_GPU();
  constexpr int types = 4;
  std::mt19937 random(static_cast<unsigned>(tw::element_type_of<TestType>));
  for (int index = 0; index < support::property_cases(160) / types; ++index) {
    INFO("case " << index);
    check_everywhere<TestType>(draw_scenario(random));
    if (index % 2 == 0) check_everywhere<TestType>(draw_resampling(random));
  }
}

TEMPLATE_TEST_CASE("random blocks keep the accuracy rule on awkward values", "[gpu][property]", EVERY_TYPE) {
  REQUIRE_GPU();
  constexpr int types = 4;
  std::mt19937 random(types + static_cast<unsigned>(tw::element_type_of<TestType>));
  for (int index = 0; index < support::property_cases(160) / types; ++index) {
    INFO("case " << index);
    const scenario drawn = draw_scenario(random);
    check_rule_everywhere<TestType>(drawn,
                                    [&](fixture<TestType>& made) { made.note = make_awkward(made, drawn, random); });
  }
}
