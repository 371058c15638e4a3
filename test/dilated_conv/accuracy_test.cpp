// One block against the float64 reference, on both paths.
#include "dilated_conv/fixture.hpp"

using namespace conv_test;
using kind = tw::activation_kind;

TEMPLATE_TEST_CASE("every kernel and access matches the reference", "[gpu][sanitize]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (const index_t channels : {32, 64, 96, 128}) {
    for (const support::placement& where : {channels_last(), support::placement{}, support::placement{{}, 1, 1}}) {
      scenario small(2, channels, channels, 136, 3, 5);
      small.place_all(where);
      check_everywhere<TestType>(small);
    }
  }
  check_everywhere<TestType>({2, 37, 37, 136, 3, 5});
}

TEMPLATE_TEST_CASE("two teams in a block, and streamed weights", "[gpu][sanitize]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  check_everywhere<TestType>({1, 8, 8, 40000, 3, 4});
  check_everywhere<TestType>({1, 288, 128, 100, 3, 64});
}

TEMPLATE_TEST_CASE("three loaders take a small call's slabs in turn", "[gpu][sanitize]", float, __half) {
  REQUIRE_GPU();
  for (const support::placement& where : {channels_last(), support::placement{}, support::placement{{}, 1, 1}}) {
    for (const index_t inputs : {40, 120, 328}) {
      scenario small(1, inputs, 64, 136, 3, 2);
      small.place_all(where);
      check_everywhere<TestType>(small);
    }
  }
}

TEMPLATE_TEST_CASE("tiles of 96 channels take their weights from packed tiles of 128", "[gpu]", float, __half) {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  scenario filling(1, 40, 380, multiprocessors / 4 * 128 - 3, 3, 1);
  filling.options.precision = tw::precision::tf32;
  check_everywhere<TestType>(filling);
  const fixture<TestType> made(filling);
  const tw::description account = made.create().describe(made.args);
  CHECK((account.path != tw::path::hopper || account.kernel.find("128x96") != std::string::npos));
}

TEMPLATE_TEST_CASE("one tile of 160 channels takes the place of two that are partly empty", "[gpu]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  scenario each(2, 72, GENERATE(136, 160), multiprocessors * 128 - 3, 1, 1);
  each.options.precision = tw::precision::tf32;
  each.options.after = kind::gelu;
  if (each.outputs == 136) each.taps = 3, each.options.after = kind::silu, each.has_norm_after = true;
  fixture<TestType> made(each);
  const auto conv = made.create();
  const tw::description account = conv.describe(made.args);
  CHECK((account.path != tw::path::hopper || account.kernel.find("128x160") != std::string::npos));
  made.check(conv);
}

TEMPLATE_TEST_CASE("channels first, a long halo takes a tile of 256 steps", "[gpu]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  const index_t channels = GENERATE(50, 64);
  scenario each(multiprocessors, channels, channels, 1000, 5, 65);
  each.place_all({});
  each.options.precision = tw::precision::tf32;
  fixture<TestType> made(each);
  const auto conv = made.create();
  const tw::description account = conv.describe(made.args);
  CHECK((account.path != tw::path::hopper || account.kernel.find("256x64") != std::string::npos));
  made.check(conv);
}

TEMPLATE_TEST_CASE("misaligned rows end in a few channels, or in many", "[gpu][sanitize]", float, __half) {
  REQUIRE_GPU();
  for (const index_t channels : {33, 73, 127}) {
    for (const support::placement& where : {channels_last(), support::placement{}}) {
      scenario each(2, channels, channels, 301, 2, 3);
      each.lengths = {301, 170};
      each.place_all(where);
      check_everywhere<TestType>(each);
    }
  }
}

TEMPLATE_TEST_CASE("blocks take many tiles each, with resident and streamed weights", "[gpu]", float, __half) {
  REQUIRE_GPU();
  check_everywhere<TestType>({7, 8, 8, 20011, 11, 4});
  check_everywhere<TestType>({3, 136, 8, 9000, 13, 3});
  check_everywhere<TestType>({5, 16, 64, 9000, 3, 32});
  for (const index_t length : {4400, 4403}) {
    scenario first(2, 8, 512, length, 2, 512);
    first.residual = residual_from::nothing;
    first.place_all({});
    check_everywhere<TestType>(first);
  }
}

TEMPLATE_TEST_CASE("a wide layer activates its input once, where it has the room", "[gpu][sanitize]", __half, float) {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  const bool is_channels_first = GENERATE(true, false);
  const int length = (is_channels_first ? 5 : 8) * multiprocessors + 1;
  scenario wide(2, 408, 520, length, is_channels_first ? 1 : 2, 3);
  wide.inputs -= is_channels_first ? 5 : 0;
  wide.options.before = kind::gelu;
  wide.options.precision = tw::precision::tf32;
  wide.lengths = {length, length - 9};
  if (is_channels_first) wide.place_all({});
  fixture<TestType> made(wide);
  const auto conv = made.create();
  CHECK(conv.describe(made.args).kernel.find("activated copy") == 0);
  made.check(conv);
  made.renew_outputs(wide);
  REQUIRE_OK(conv.run(made.args));
  CHECK(support::relative_error(made.cpu.copy(made.args.y), made.expected.y) <=
        support::tolerance<TestType>(wide.options.precision));
}

TEMPLATE_TEST_CASE("TMA fills the slabs of an activated copy, at any reach", "[gpu]", __half, float) {
  REQUIRE_GPU();
  const int multiprocessors = support::multiprocessors();
  for (const auto& [taps, dilation] : {std::pair{1, 1}, {2, 1}, {2, 150}, {2, 700}}) {
    const int length = 90 * multiprocessors;
    scenario wide(2, 72, 512, length, taps, dilation);
    wide.options.before = kind::silu;
    wide.options.precision = tw::precision::tf32;
    wide.lengths = {length - 9, length};
    INFO(wide.text());
    fixture<TestType> made(wide);
    const auto conv = made.create();
    const tw::description account = conv.describe(made.args);
    CHECK((account.path != tw::path::hopper || dilation > 1 || account.kernel.find("boxes") != std::string::npos));
    made.check(conv);
  }
}

TEMPLATE_TEST_CASE("ragged channels-first tensors go through copies where that pays", "[gpu]", __half, float) {
  REQUIRE_GPU();
  scenario ragged(24, 32, 32, 10101, 41, 25);
  ragged.place_all({});
  ragged.options.precision = tw::precision::tf32;
  fixture<TestType> made(ragged);
  const auto conv = made.create();
  const tw::description account = conv.describe(made.args);
  CHECK((account.path == tw::path::portable || account.kernel.find("channels-last copies") == 0));
  made.check(conv);
}

TEMPLATE_TEST_CASE("any channels, taps and dilation, in both layouts", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (scenario each :
       {scenario(2, 1, 1, 333, 7, 1), scenario(2, 4, 32, 504, 1, 9), scenario(2, 32, 3, 504, 1, 1),
        scenario(1, 3, 40, 1001, 4, 7), scenario(1, 32, 32, 2600, 41, 25), scenario(1, 4, 64, 704, 21, 1),
        scenario(1, 24, 1, 1000, 75, 1), scenario(1, 8, 8, 3000, 700, 2), scenario(2, 40, 136, 520, 2, 128),
        scenario(1, 16, 16, 6000, 11, 1024)}) {
    check_everywhere<TestType>(each);
    each.place_all({});
    check_everywhere<TestType>(each);
  }
}

TEMPLATE_TEST_CASE("a reach longer than the sequence, and length 1", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (scenario each :
       {scenario(3, 32, 32, 104, 41, 25), scenario(3, 32, 32, 48, 3, 1 << 20), scenario(5, 32, 32, 1, 11, 4)}) {
    check_everywhere<TestType>(each);
    each.place_all({});
    check_everywhere<TestType>(each);
  }
}

TEMPLATE_TEST_CASE("every activation in every place", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (int which = 0; which <= static_cast<int>(tw::detail::last_activation_kind); ++which) {
    for (const auto place :
         {&tw::dilated_conv_layer::before, &tw::dilated_conv_layer::after, &tw::dilated_conv_layer::last}) {
      INFO("activation " << which);
      scenario each(1, 16, 16, 150, 3, 2);
      each.options.*place = {static_cast<kind>(which), 0.2F};
      check_everywhere<TestType>(each);
    }
  }
}

TEMPLATE_TEST_CASE("paddings, residuals and lengths", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (const support::placement& where : {channels_last(), support::placement{}}) {
    scenario base(6, 32, 32, 400, 5, 8);
    base.place_all(where);
    base.lengths = {400, 0, 131, 7, -5, 9999};
    for (const tw::conv_padding padding : {tw::conv_padding::same, tw::conv_padding::causal, tw::conv_padding::valid}) {
      for (const residual_from residual :
           {residual_from::nothing, residual_from::input, residual_from::other, residual_from::output}) {
        scenario each = base;
        each.options.padding = padding;
        each.residual = residual;
        each.residual_excess = 17;
        check_everywhere<TestType>(each);
      }
    }
    base.options.padding = tw::conv_padding::custom;
    base.options.pad_left = 3;
    base.options.pad_right = 77;
    base.residual = residual_from::nothing;
    base.has_norm = base.has_bias = false;
    base.has_norm_after = true;
    check_everywhere<TestType>(base);
  }
}

TEMPLATE_TEST_CASE("a negative gamma and a variance of 0", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  check_everywhere<TestType>({2, 32, 32, 300, 3, 2}, [](fixture<TestType>& made) {
    made.weights.norm.weight = made.gpu.template uniform<float>({32}, -2, -0.5);
    made.weights.norm.variance = made.gpu.template normal<float>({32}, 0);
  });
}

TEMPLATE_TEST_CASE("inputs with reversed and repeated axes", "[gpu]", EVERY_TYPE) {
  REQUIRE_GPU();
  check_everywhere<TestType>({3, 32, 32, 300, 3, 2}, [](fixture<TestType>& made) {
    made.args.x = made.args.x.flipped(2).select(0, 1).broadcast(0, 3);
    made.args.residual = made.args.residual.flipped(1);
    made.weights.weight = made.weights.weight.flipped(2).transposed(0, 1);
  });
}

TEMPLATE_TEST_CASE("the batch's own statistics", "[gpu][sanitize]", EVERY_TYPE) {
  REQUIRE_GPU();
  for (const support::placement& where : {channels_last(), support::placement{}}) {
    scenario each(3, 40, 8, 1500, 3, 2);
    each.options.batch_statistics = true;
    each.place_all(where);
    each.lengths = {0, 1500, 1100};
    check_everywhere<TestType>(each);
  }
}

TEST_CASE("the batch's statistics stay accurate where the mean dwarfs the spread", "[gpu]") {
  REQUIRE_GPU();
  scenario each(4, 32, 32, 3000, 3, 2);
  each.options.batch_statistics = true;
  each.residual = residual_from::nothing;
  check_everywhere<float>(
      each, [](fixture<float>& made) { made.args.x = made.gpu.normal<float>({4, 32, 3000}, 1, 1e5, channels_last()); });
}

TEST_CASE("the fp32 mode stays accurate over long sums of one sign", "[gpu]") {
  REQUIRE_GPU();
  scenario each(1, 512, 32, 200, 41, 1);
  each.residual = residual_from::nothing;
  check_everywhere<float>(
      each, [](fixture<float>& made) { made.weights.weight = made.gpu.uniform<float>({32, 512, 41}, 0, 1); });
}
