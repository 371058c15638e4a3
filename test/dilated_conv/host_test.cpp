// What needs no GPU: the reference against PyTorch, the checks, the index maps and the choice of tiles.
#include <tileweld/dilated_conv/planner.cuh>
#include <tileweld/dilated_conv/stack/chains.cuh>

#include <set>

#include "dilated_conv/fixture.hpp"
#include "support/cards.hpp"

namespace conv = tw::detail::dilated_conv;
using conv_test::index_t;
using support::h100;
using kind = tw::activation_kind;
using stage = tw::dilated_conv_stage;

namespace {

struct pytorch_case {
  pytorch_case() {
    weights.norm = {file.tensor<1>("gamma"), file.tensor<1>("beta"), file.tensor<1>("mean"),
                    file.tensor<1>("variance")};
    weights.weight = file.tensor<3>("weight");
    weights.bias = file.tensor<1>("bias");
    options.dilation = 3;
    args.x = tw::view(static_cast<const double*>(file.tensor<3>("x").data()), 2, 3, 40);
    args.residual = args.x;
    args.y = cpu.poisoned({2, 3, 40});
  }

  tw::status run() const { return tw::reference::dilated_conv(weights, options, args); }

  void require_result(const char* name) {
    args.y = cpu.poisoned({2, file.tensor<3>(name).extent(1), file.tensor<3>(name).extent(2)});
    REQUIRE_OK(run());
    REQUIRE(support::relative_error(args.y, file.tensor<3>(name)) < 1e-13);
  }

  /// A residual unit, and a third block after it; the output is the mean of the two.
  std::vector<stage> stages() const {
    std::vector<stage> three(3);
    for (stage& each : three) {
      each.weights = weights;
      each.dilation = options.dilation;
    }
    three[1].residual = stage::stack_input;
    three[1].output = three[2].output = 0;
    three[1].output_scale = three[2].output_scale = 0.5;
    three[2].accumulate = true;
    return three;
  }

  example::safetensors file = support::case_file("dilated_conv");
  support::host_pool cpu;
  tw::dilated_conv_weights weights;
  tw::dilated_conv_options options;
  tw::dilated_conv_args<double> args;
};

conv::call_shape call_of(index_t batch, int channels, int length, int taps, int dilation, bool channels_first = false,
                         bool hopper = true, bool split = false) {
  const conv::layer_shape shape{channels, channels, taps, dilation};
  const conv::tensor_form form{!channels_first, channels_first && length % 8 == 0, channels_first, true,
                               channels_first && split};
  return {conv::choose_layout(shape, split ? 4 : 2, split, hopper, 0),
          dilation,
          shape.reach() / 2,
          batch,
          length,
          form,
          form};
}

/// How often the plan's tiles write each step of the first sample. Checks on the way that each tap reads its step.
std::vector<int> count_writes(const conv::plan& chosen, const conv::call_shape& call) {
  const conv::tile_shape tile = conv::tile_at(chosen.tile);
  const conv::schedule& order = chosen.order;
  std::vector<int> writes(static_cast<std::size_t>(call.length));
  bool taps_line_up = true;
  for (int index = 0; index < order.tiles_per_sample.value(); ++index) {
    const conv::row_mark place = order.place(index, tile.rows()).first;
    for (int row = 0; row < tile.rows(); ++row) {
      const int time = order.time(place, row);
      taps_line_up = taps_line_up && (order.stacks_chunks ||
                                      order.time(place, row + order.shift_rows) == time + tile.pairing * call.dilation);
      for (int part = 0; part < tile.pairing; ++part) {
        const int t = time + part * call.dilation;
        if (order.owns(place, row) && t < call.length) ++writes[static_cast<std::size_t>(t)];
      }
    }
  }
  REQUIRE(taps_line_up);
  return writes;
}

}  // namespace

TEST_CASE_METHOD(pytorch_case, "the reference matches PyTorch") {
  SECTION("the base form") { require_result("base"); }
  SECTION("valid padding crops the residual") {
    weights.norm = {};
    options.padding = tw::conv_padding::valid;
    options.before = kind::none;
    options.after = kind::relu;
    require_result("valid");
  }
  SECTION("causal, with a norm after the convolution and three activations") {
    weights.norm_after = std::exchange(weights.norm, {});
    options.padding = tw::conv_padding::causal;
    options.before = kind::gelu;
    options.after = kind::tanh;
    options.last = {kind::leaky_relu, 0.25F};
    require_result("causal");
  }
  SECTION("the batch's statistics, and custom padding") {
    weights.norm.mean = weights.norm.variance = {};
    options.batch_statistics = true;
    options.padding = tw::conv_padding::custom;
    options.pad_left = 2;
    options.pad_right = 11;
    options.before = kind::silu;
    options.last = kind::softplus;
    args.residual = {};
    args.mean = cpu.poisoned({3});
    args.variance = cpu.poisoned({3});
    require_result("training");
    CHECK(support::relative_error(args.mean, file.tensor<1>("batch_mean")) < 1e-13);
    CHECK(support::relative_error(args.variance, file.tensor<1>("batch_variance")) < 1e-13);
  }
  SECTION("a stride, and transposed convolutions") {
    weights.norm = {}, args.residual = {};
    options.stride = 3;
    require_result("strided");
    options.stride = options.dilation = 1, options.upsample = 2;
    require_result("transposed");
    options.upsample = 3, options.padding = tw::conv_padding::causal;
    require_result("transposed_causal");
  }
  SECTION("the gate, after a sample's bias") {
    weights.weight = weights.weight.slice(0, 0, 2), weights.bias = weights.bias.slice(0, 0, 2);
    args.residual = {}, args.sample_bias = args.x.select(2, 0).slice(1, 0, 2);
    options.gate = true;
    require_result("gated");
  }
  SECTION("a stack") {
    REQUIRE_OK(tw::reference::dilated_conv_stack(stages(), {}, {args.x, {args.y}, {}}));
    CHECK(support::relative_error(args.y, file.tensor<3>("stack")) < 1e-13);
  }
}

TEST_CASE_METHOD(pytorch_case, "in the reference, a padded sample gets what it would get alone") {
  const int lengths[] = {40, 17};
  args.lengths = tw::view(lengths, 2);
  REQUIRE_OK(run());
  const tw::view<double, 3> padded = args.y.slice(0, 1, 1);
  args = {};
  args.x = args.residual =
      tw::view(static_cast<const double*>(file.tensor<3>("x").data()), 2, 3, 40).slice(0, 1, 1).slice(2, 0, 17);
  args.y = cpu.poisoned({1, 3, 17});
  REQUIRE_OK(run());
  CHECK(support::relative_error(padded.slice(2, 0, 17), args.y) == 0);
  CHECK(support::relative_error(padded.slice(2, 17, 23), cpu.normal({1, 3, 23}, 0)) == 0);
}

TEST_CASE_METHOD(pytorch_case, "bad weights and options are named") {
  const auto fault = [&](const auto& spoil) {
    tw::dilated_conv_weights bad_weights = weights;
    tw::dilated_conv_options bad_options = options;
    spoil(bad_weights, bad_options);
    return tw::dilated_conv<float>::create(bad_weights, bad_options).error();
  };
  REQUIRE_ERROR(fault([](auto& w, auto&) { w.weight = {}; }), "weight is missing");
  REQUIRE_ERROR(fault([](auto& w, auto&) { w.weight = w.weight.slice(2, 0, 0); }), "weight is [3, 3, 0]");
  REQUIRE_ERROR(fault([](auto& w, auto&) { w.bias = w.bias.slice(0, 0, 2); }), "bias is [2]; expected [3]");
  REQUIRE_ERROR(fault([](auto& w, auto&) { w.norm.variance = {}; }), "norm.variance is missing");
  REQUIRE_ERROR(fault([](auto& w, auto&) { w.norm_after.bias = w.bias.slice(0, 0, 1); }), "norm_after.bias is [1]");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.batch_statistics = true; }), "neither with batch_statistics");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.dilation = 0; }), "dilation is 0");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.dilation = index_t{1} << 62; }), "the limit is 1048576");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.pad_left = 1; }), "pad_left and pad_right are 1 and 0");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.epsilon = -1; }), "epsilon is -1");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.last = static_cast<kind>(99); }), "last is 99");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.stride = 0; }), "stride is 0");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.upsample = 2; }), "no stride or dilation");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.dilation = 1, o.upsample = 5; }), "at least as many taps");
  REQUIRE_ERROR(fault([](auto&, auto& o) { o.gate = true; }), "an even number of outputs, not 3");
}

TEST_CASE_METHOD(pytorch_case, "bad arguments are named") {
  const tw::dilated_conv_args<double> good = args;
  const auto fault = [&](const auto& spoil) {
    args = good;
    spoil(args);
    return run();
  };
  REQUIRE_ERROR(fault([](auto& a) { a.x = a.x.slice(1, 0, 2); }), "x is [2, 2, 40]; expected [any, 3, any]");
  REQUIRE_ERROR(fault([](auto& a) { a.y = a.y.slice(2, 0, 39); }), "y is [2, 3, 39]; expected [2, 3, 40]");
  REQUIRE_ERROR(fault([](auto& a) { a.residual = a.x.slice(2, 0, 39); }), "residual has length 39");
  REQUIRE_ERROR(fault([](auto& a) { a.x = a.y; }), "y overlaps x");
  REQUIRE_ERROR(fault([](auto& a) { a.residual = a.y.flipped(2); }), "y overlaps residual");
  REQUIRE_ERROR(fault([](auto& a) { a.x = tw::view(a.x.data(), -2, 3, 40); }), "an extent is negative");
  REQUIRE_ERROR(fault([](auto& a) { a.x = tw::view(a.x.data(), 2, 3, index_t{1} << 31); }), "x has length 2147483648");
  REQUIRE_ERROR(fault([&](auto& a) { a.mean = cpu.poisoned({3}); }), "without batch_statistics");
  REQUIRE_ERROR(fault([&](auto& a) { a.sample_bias = cpu.normal({1, 3}); }), "sample_bias is [1, 3]; expected [2, 3]");
  options.padding = tw::conv_padding::valid;
  REQUIRE_ERROR(fault([](auto& a) { a.x = a.x.slice(2, 0, 8); }), "x has length 8; a reach of 9");
  CHECK(std::isnan(good.y(0, 0, 0)));
}

TEST_CASE_METHOD(pytorch_case, "bad connections are named") {
  const auto fault = [&](const auto& spoil) {
    std::vector<stage> bad = stages();
    spoil(bad);
    return tw::dilated_conv_stack<float>::create(bad).error();
  };
  REQUIRE_ERROR(fault([](auto& s) { s.clear(); }), "stages is empty");
  REQUIRE_ERROR(fault([](auto& s) { s[1].input = 1; }), "stage 1: input is 1; expected an earlier stage");
  REQUIRE_ERROR(fault([](auto& s) { s[0].residual = 2; }), "stage 0: residual is 2");
  REQUIRE_ERROR(fault([](auto& s) { s[2].dilation = -1; }), "stage 2: dilation is -1");
  REQUIRE_ERROR(fault([](auto& s) { s[1].input = stage::stack_input; }), "stage 0: no stage reads its result");
  REQUIRE_ERROR(fault([](auto& s) { s[2].accumulate = false; }), "stage 2: overwrites stage 1's output");
  REQUIRE_ERROR(fault([](auto& s) { s[2].output = 2; }), "no stage writes output 1");
  REQUIRE_ERROR(fault([](auto& s) { s[0].output_scale = 2; }), "stage 0: output_scale or accumulate is set");
  REQUIRE_ERROR(fault([](auto& s) { s[2].padding = tw::conv_padding::valid; }), "stage 2: shares output 0");
  REQUIRE_ERROR(fault([](auto& s) { s[1].addend = 1; }), "stage 1: addend is 1");
  REQUIRE_ERROR(fault([](auto& s) { s[2].addend = 0, s[2].stride = 2; }), "stage 2: addend differs from the result");
  REQUIRE_ERROR(fault([](auto& s) {
                  s[0].weights.weight = s[0].weights.weight.slice(0, 0, 2);
                  s[0].weights.bias = {};
                }),
                "stage 1: weight takes 3 channels; its input has 2");
  REQUIRE_ERROR(tw::reference::dilated_conv_stack(stages(), {}, {args.x, {}, {}}), "outputs has 0 entries; expected 1");
}

TEST_CASE_METHOD(pytorch_case, "a tower of residual units needs two buffers") {
  std::vector<stage> tower(12, stages()[0]);
  for (int index = 1; index < 12; index += 2) {
    tower[static_cast<std::size_t>(index)].residual = index == 1 ? stage::stack_input : index - 2;
  }
  tower.back().output = 0;
  const auto wired = conv::stack::problem::of(tower, {});
  REQUIRE_OK(wired);
  CHECK(wired->slots.size() == 2);
  for (int index = 1; index < 11; ++index) CHECK(wired->at(index).slot != wired->at(index - 1).slot);
}

TEST_CASE("a divisor divides") {
  for (const int by : {1, 2, 3, 7, 25, 641, 1 << 20, (1 << 30) - 1, 1 << 30}) {
    for (const int n : {0, 1, by - 1, by, by + 1, 123456789, (1 << 30) - 1 + by, std::numeric_limits<int>::max()}) {
      REQUIRE(conv::divisor(by).quotient(n) == n / by);
    }
  }
}

TEST_CASE("the packed order gives each lane neighbouring channels") {
  for (const int length : {2, 4, 8}) {
    std::set<int> seen;
    for (int lane = 0; lane < 4; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int channel = conv::channel_of_column(i / 2 * 8 + 2 * lane + i % 2, length);
        CHECK(channel == i / length * 4 * length + lane * length + i % length);
        seen.insert(channel);
      }
    }
    CHECK(seen.size() == conv::block_channels);
  }
}

TEST_CASE("every plan fits its card and writes each step once") {
  const tw::detail::device_facts device = support::any_card();
  std::mt19937 random(static_cast<unsigned>(device.multiprocessors));
  const auto up_to = [&](int bits) { return 1 + static_cast<int>(random() % (2U << random() % bits)); };
  for (int index = 0; index < 300; ++index) {
    const int channels = up_to(10);
    const int length = up_to(11) * (index % 5 == 0 ? 1 : 8);
    const int taps = up_to(8);
    const int dilation = up_to(index % 7 == 0 ? 20 : 8);
    conv::call_shape call =
        call_of(up_to(8), channels, length, taps, dilation, index % 2 == 0, device.hopper, index % 3 == 0);
    call.is_activated = index % 4 == 1;
    const conv::plan chosen = conv::choose_plan(call, device);
    CAPTURE(channels, length, taps, dilation, device.multiprocessors);
    REQUIRE(chosen.blocks > 0);
    REQUIRE(chosen.shared_bytes <= device.shared_bytes);
    const std::vector<int> writes = count_writes(chosen, call);
    REQUIRE(std::count(writes.begin(), writes.end(), 1) == length);
  }
}

TEST_CASE("joined samples have a plan at their longest reach, which writes each step once") {
  const tw::detail::device_facts device = support::any_card();
  const bool split = GENERATE(false, true);
  const int channels = GENERATE(8, 64, 96, 150, 512);
  constexpr int batch = 37;
  const conv::sample_joining joined{GENERATE(140, 512), 777, 131};
  for (const int taps : {2, 3, 9, 33}) {
    conv::call_shape call = call_of(1, channels, batch * joined.period, taps, 1, taps != 3, device.hopper, split);
    call.dilation = conv::most_joined_reach(call.layout) / (taps - 1);
    call.input = {};
    call.is_activated = true;
    call.joined = joined;
    const conv::plan chosen = conv::choose_plan(call, device);
    CAPTURE(split, channels, taps);
    REQUIRE(chosen.blocks > 0);
    std::vector<int> writes(std::size_t{batch} * joined.pitch);
    const int rows = conv::tile_at(chosen.tile).rows();
    for (int row = 0; row < batch * joined.period; ++row) {
      const conv::row_mark first = chosen.order.place(row / rows, rows).first;
      if (chosen.order.owns(first, row % rows)) ++writes.at(chosen.order.time(first, row % rows));
    }
    for (int sample = 0; sample < batch; ++sample) {
      const auto own = writes.begin() + index_t{sample} * joined.pitch;
      REQUIRE(std::count(own, own + joined.length, 1) == joined.length);
    }
    CHECK(std::count(writes.begin(), writes.end(), 1) == batch * joined.length);
  }
}

TEST_CASE("a chain's tiles write each step once") {
  const int batch = GENERATE(1, 3, 7, 20);
  const int length = GENERATE(1, 99, 1601, 5000);
  const conv::stack::chain_tiling tiling = conv::stack::tile_chain(batch, length, 100, 16);
  std::vector<int> writes(static_cast<std::size_t>(batch * length));
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const auto [sample, first, steps] = tiling.span_of(tile);
    REQUIRE((steps >= 0 && steps <= 100));
    for (int t = first; t < first + steps; ++t) ++writes.at(static_cast<std::size_t>(sample * length + t));
  }
  CHECK(std::count(writes.begin(), writes.end(), 1) == batch * length);
}

TEST_CASE("the planned cost hardly depends on the dilation") {
  for (const auto& [channels, taps] : {std::pair{32, 11}, std::pair{256, 3}}) {
    const double undilated = conv::choose_plan(call_of(64, channels, 15000, taps, 1), h100).cost;
    for (int dilation = 2; dilation <= 1100; dilation += 1 + dilation / 16) {
      INFO("C=" << channels << " dilation=" << dilation);
      CHECK(conv::choose_plan(call_of(64, channels, 15000, taps, dilation), h100).cost < 1.25 * undilated);
    }
  }
}

TEST_CASE("a remembered plan serves only calls that are alike") {
  const conv::planner plans;
  const int lengths = GENERATE(2, 40);  // with more, it forgets some
  for (int round = 0; round < 2 * lengths; ++round) {
    const int length = 900 + 500 * (round % lengths);
    for (const conv::call_shape& call :
         {call_of(4, 64, length, 3, 2), call_of(4, 64, length, 5, 2), call_of(4, 64, length, 5, 2, true)}) {
      CHECK(plans.choose(call, h100).cost == conv::choose_plan(call, h100).cost);
    }
  }
}

TEST_CASE("small calls get small tiles, and channels first keeps its wide accesses") {
  CHECK(conv::tile_at(conv::choose_plan(call_of(1, 32, 10000, 21, 10), h100).tile).teams == 1);
  CHECK(conv::tile_at(conv::choose_plan(call_of(64, 32, 10000, 21, 10), h100).tile).teams == 2);
  const conv::plan wide = conv::choose_plan(call_of(1, 256, 900, 5, 1, true), h100);
  CHECK(conv::tile_at(wide.tile).loaders == 3);
  CHECK(wide.blocks == wide.order.tiles);
  for (const int dilation : {1, 4, 25, 512}) {
    const conv::schedule order = conv::choose_plan(call_of(16, 256, 16000, 3, dilation, true), h100).order;
    CHECK(order.load == conv::access::columns);
    CHECK(order.store == conv::access::columns);
  }
}
