// One block's call, described by its sizes and options, built on the device and held against the reference.
#pragma once

#include <sstream>
#include <string>
#include <utility>

#include "dilated_conv/model.hpp"
#include "support/testing.hpp"

#define EVERY_TYPE float, __half, __nv_bfloat16, double

namespace conv_test {

enum class residual_from { nothing, input, other, output };

struct scenario {
  scenario(index_t batch_size, index_t input_channels, index_t output_channels, index_t steps, index_t tap_count,
           index_t dilation)
      : batch(batch_size), inputs(input_channels), outputs(output_channels), length(steps), taps(tap_count) {
    options.dilation = dilation;
  }

  index_t output_length() const {
    const index_t reach = options.dilation * (taps - 1);
    const bool keeps = options.padding == tw::conv_padding::same || options.padding == tw::conv_padding::causal;
    const index_t padding = options.pad_left + options.pad_right;
    if (options.upsample > 1) return length * options.upsample + (keeps ? 0 : taps - options.upsample - padding);
    return tw::detail::ceil_div(keeps ? length : length + padding - reach, options.stride);
  }

  /// Of the convolution, before the gate.
  index_t sums() const { return options.gate ? 2 * outputs : outputs; }

  void place_all(const support::placement& where) { x_place = y_place = residual_place = where; }

  std::string text() const {
    std::ostringstream out;
    out << "B=" << batch << " in=" << inputs << " out=" << outputs << " L=" << length << " K=" << taps
        << " dilation=" << options.dilation << " padding=" << static_cast<int>(options.padding)
        << " activations=" << static_cast<int>(options.before.kind) << ',' << static_cast<int>(options.after.kind)
        << ',' << static_cast<int>(options.last.kind) << " residual=" << static_cast<int>(residual)
        << " lengths=" << lengths.size() << " stride=" << options.stride << " upsample=" << options.upsample
        << " gate=" << options.gate << " sample_bias=" << has_sample_bias;
    return out.str();
  }

  index_t batch;
  index_t inputs;
  index_t outputs;
  index_t length;
  index_t taps;
  tw::dilated_conv_options options;
  bool has_norm = true;
  bool has_bias = true;
  bool has_norm_after = false;
  bool has_sample_bias = false;
  residual_from residual = inputs == outputs ? residual_from::input : residual_from::other;
  index_t residual_excess = 0;  // of `residual_from::other`
  std::vector<int> lengths;
  support::placement x_place = channels_last();
  support::placement y_place = channels_last();
  support::placement residual_place = channels_last();
};

/// The paths, and for float the modes, that every test covers.
template <class T>
std::vector<tw::common_options> variants() {
  std::vector<tw::common_options> all;
  for (const tw::precision mode : {tw::precision::fp32, tw::precision::tf32}) {
    for (const bool portable : {false, true}) {
      if (mode == tw::precision::tf32 && !std::is_same_v<T, float>) continue;
      if (portable && std::is_same_v<T, double>) continue;
      tw::common_options& variant = all.emplace_back();
      variant.precision = mode;
      variant.force_portable = portable;
      variant.shared_memory_limit = portable ? tw::detail::portable_shared_bytes : 0;
    }
  }
  return all;
}

/// Puts NaN past each sample's end, where nothing may be read.
template <class T>
void poison_tails(const tw::view<T, 3>& x, const std::vector<int>& lengths) {
  support::host_pool cpu;
  for (std::size_t sample = 0; sample < lengths.size(); ++sample) {
    const index_t end = std::clamp<index_t>(lengths[sample], 0, x.extent(2));
    if (end == x.extent(2)) continue;
    support::write(x.slice(0, static_cast<index_t>(sample), 1).slice(2, end, x.extent(2) - end),
                   cpu.poisoned({1, x.extent(1), x.extent(2) - end}));
  }
}

template <class T>
struct fixture {
  explicit fixture(const scenario& given, std::uint64_t seed = 1) : gpu(seed), options(given.options) {
    weights = random_weights<T>(gpu, given.sums(), given.inputs, given.taps);
    if (options.upsample > 1) weights.weight = weights.weight.transposed(0, 1);
    weights.norm =
        given.has_norm ? random_norm(gpu, given.inputs, !options.batch_statistics) : tw::batch_norm_weights{};
    if (!given.has_bias) weights.bias = {};
    if (given.has_norm_after) weights.norm_after = random_norm(gpu, given.sums());

    const index_t length = given.output_length();
    x = gpu.normal<T>({given.batch, given.inputs, given.length}, 1, 0, given.x_place);
    args.x = x;
    if (given.residual == residual_from::output) {
      args.y = gpu.normal<T>({given.batch, given.outputs, length}, 1, 0, given.y_place);
      args.residual = args.y;
    } else {
      args.y = gpu.poisoned<T>({given.batch, given.outputs, length}, given.y_place);
    }
    if (given.residual == residual_from::input) args.residual = x;
    if (given.residual == residual_from::other) {
      args.residual =
          gpu.normal<T>({given.batch, given.outputs, length + given.residual_excess}, 1, 0, given.residual_place);
    }
    if (given.has_sample_bias) args.sample_bias = gpu.normal<T>({given.batch, given.sums()});
    if (!given.lengths.empty()) args.lengths = gpu.upload(given.lengths);
    poison_tails(x, given.lengths);
    if (options.batch_statistics) {
      args.mean = gpu.poisoned<double>({given.inputs});
      args.variance = gpu.poisoned<double>({given.inputs});
    }
  }

  tw::dilated_conv<T> create() const {
    auto made = tw::dilated_conv<T>::create(weights, options);
    REQUIRE_OK(made);
    return *std::move(made);
  }

  /// Computes what a call should give, from the tensors as they are now.
  void expect() {
    expected.x = cpu.copy(args.x);
    expected.residual = cpu.copy(args.residual);
    expected.sample_bias = cpu.copy(args.sample_bias);
    expected.lengths = cpu.copy<int>(args.lengths);
    expected.y = cpu.poisoned({args.y.extent(0), args.y.extent(1), args.y.extent(2)});
    if (options.batch_statistics) {
      statistics = cpu.poisoned({2, args.x.extent(1)});
      expected.mean = statistics.select(0, 0);
      expected.variance = statistics.select(0, 1);
    }
    REQUIRE_OK(tw::reference::dilated_conv(on_host(cpu, weights), options, expected));
  }

  /// Runs `conv`, which holds `weights`, and compares all that it writes with what `expect` computed.
  template <class Operator>
  void compare(const Operator& conv) {
    INFO(conv.describe(args).kernel);
    REQUIRE_OK(conv.run(args, gpu.workspace(conv.workspace_bytes(args))));
    support::host_pool got;
    CHECK(support::relative_error(got.copy(args.y), expected.y) <= support::tolerance<T>(options.precision));
    if (options.batch_statistics) {
      CHECK(support::relative_error(got.copy(args.mean), statistics.select(0, 0)) <= 1e-10);
      CHECK(support::relative_error(got.copy(args.variance), statistics.select(0, 1)) <= 1e-10);
    }
  }

  template <class Operator>
  void check(const Operator& conv) {
    expect();
    compare(conv);
    CHECK(gpu.guards_intact());
  }

  /// Gives the next call fresh outputs.
  void renew_outputs(const scenario& given) {
    if (given.residual == residual_from::output) {
      support::write(args.y, expected.residual);
    } else {
      args.y = gpu.poisoned<T>({given.batch, given.outputs, given.output_length()}, given.y_place);
    }
    if (options.batch_statistics) {
      args.mean = gpu.poisoned<double>({given.inputs});
      args.variance = gpu.poisoned<double>({given.inputs});
    }
  }

  support::device_pool gpu;
  tw::dilated_conv_options options;
  tw::dilated_conv_weights weights;
  tw::view<T, 3> x;
  tw::dilated_conv_args<T> args;
  support::host_pool cpu;
  tw::dilated_conv_args<double> expected;
  tw::view<double, 2> statistics;
  std::string note;  // shown with a failure
};

/// Calls `body` with the fixture set to each variant. `prepare` may change its tensors first.
template <class T, class Prepare, class Body>
void for_each_variant(const scenario& given, const Prepare& prepare, const Body& body) {
  INFO(given.text());
  fixture<T> made(given);
  prepare(made);
  INFO(made.note);
  made.expect();
  bool used = false;
  for (const tw::common_options& variant : variants<T>()) {
    if (std::exchange(used, true)) made.renew_outputs(given);
    static_cast<tw::common_options&>(made.options) = variant;
    INFO(name_of(variant.precision));
    body(made);
  }
  CHECK(made.gpu.guards_intact());
}

template <class T, class Prepare>
void check_everywhere(const scenario& given, const Prepare& prepare) {
  for_each_variant<T>(given, prepare, [](fixture<T>& made) { made.compare(made.create()); });
}

template <class T>
void check_everywhere(const scenario& given) {
  check_everywhere<T>(given, [](const fixture<T>& /*made*/) {});
}

template <class T>
tw::dilated_conv_stack<T> create_stack(const std::vector<tw::dilated_conv_stage>& stages,
                                       const tw::common_options& variant = {}) {
  auto made = tw::dilated_conv_stack<T>::create(stages, {variant});
  REQUIRE_OK(made);
  return *std::move(made);
}

}  // namespace conv_test
