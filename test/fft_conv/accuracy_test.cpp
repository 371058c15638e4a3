// The kernels against the float64 reference.
#include <tileweld/fft_conv/plan.cuh>

#include <sstream>

#include "fixture.hpp"

using namespace fft_conv_test;

TEST_CASE("fft_conv: the scenarios reach the kernels that they are meant for", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  std::string in_float;
  std::string in_half;
  const auto first_word = [](const std::string& text) { return text.substr(0, text.find_first_of(" ,")) + ' '; };
  for (const scenario& s : one_for_each_kernel()) {
    in_float += first_word(kernel_of<float>(s));
    in_half += first_word(kernel_of<__half>(s));
  }
  CHECK(in_float == "direct direct direct block block block block windowed long block block block long ");
  CHECK(in_half == in_float);
}

TEMPLATE_TEST_CASE("fft_conv: the transform is in fp16 only where the precision asks", "[fft_conv][gpu]", float, __half,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  scenario s{GENERATE(200, 3000, 60000), 0, 0, 1, 1, 1};
  s.precision = GENERATE(tw::precision::fp32, tw::precision::tf32, tw::precision::bf16);
  CHECK(kernel_of<TestType>(s).find(s.precision == tw::precision::fp32 ? "in float" : "in fp16") != std::string::npos);
}

TEMPLATE_TEST_CASE("fft_conv: every kernel, on both paths", "[fft_conv][gpu]", float, __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  for (const scenario& s : one_for_each_kernel()) check_both_paths<TestType>(s);
}

TEMPLATE_TEST_CASE("fft_conv: the smallest case of every kernel", "[fft_conv][gpu][sanitize]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  const tw::precision precision = GENERATE(tw::precision::fp32, tw::precision::tf32);
  for (scenario s : {scenario{1500, 37}, scenario{700}, scenario{1000}, scenario{1027}, scenario{5001},
                     scenario{3001, 150}, scenario{23301}}) {
    s.precision = precision;
    s.channels = s.groups = 1;
    s.portable = s.length > 10000;  // so that the row is a long one
    s.lengths = {static_cast<int>(s.length), 501};
    CHECK((kernel_of<TestType>(s).find("long FFT") == 0) == s.portable);
    check<TestType>(s);
    s.placements[0] = {{}, 2, 1};
    if (!s.portable) check<TestType>(s);
  }
  for (scenario s : {scenario{200}, scenario{504}, scenario{301}}) {
    s.precision = precision;
    check_both_paths<TestType>(s);
  }
}

TEST_CASE("fft_conv: the smallest case in double", "[fft_conv][gpu][sanitize]") {
  REQUIRE_GPU();
  check_both_paths<double>(scenario{700, GENERATE(0, 9), 0, 2, 1, 1});
}

TEMPLATE_TEST_CASE("fft_conv: every transform size up to 2^17, full", "[fft_conv][gpu]", float, __half) {
  REQUIRE_GPU();
  namespace fft = tw::detail::fft_conv;
  const tw::precision precision = GENERATE(tw::precision::fp32, tw::precision::tf32);
  for (int points = 0; points < 1 << 17;) {
    const int length = points + 1;
    points = precision == tw::precision::fp32
                 ? fft::choose_shape(length).points()
                 : fft::choose_half_shape(length, 1 << 16, tw::detail::hopper_shared_bytes).points();
    scenario s{points};
    s.precision = precision;
    s.channels = s.groups = 1;
    s.batch = points < 1 << 12 ? 5 : 1;
    check<TestType>(s);
  }
}

TEMPLATE_TEST_CASE("fft_conv: lengths in the hundreds of thousands", "[fft_conv][gpu]", float, __half) {
  REQUIRE_GPU();
  scenario s{GENERATE(160002, 1 << 18, 300001, 450002, 700000)};
  s.precision = GENERATE(tw::precision::fp32, tw::precision::tf32);
  s.batch = s.channels = s.groups = 1;
  check<TestType>(s);
}

TEMPLATE_TEST_CASE("fft_conv: lengths in the millions", "[fft_conv][gpu][large]", float, __half) {
  REQUIRE_GPU();
  scenario s{GENERATE(1 << 20, (1 << 20) + 2, 2500001, 1 << 22)};
  if (std::is_same_v<TestType, __half>) s = in_fp16(s);
  s.batch = s.channels = s.groups = 1;
  check<TestType>(s);
}

TEMPLATE_TEST_CASE("fft_conv: odd, prime and 2^k + 2 lengths", "[fft_conv][gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  for (const index_t length : {1, 2, 7, 127, 255, 258, 1023, 1026, 2050, 4093, 14113, 16386, 32770}) {
    check_both_paths<TestType>(scenario{length});
    check_both_paths<TestType>(in_fp16({length}));
  }
}

TEMPLATE_TEST_CASE("fft_conv: a causal row overhangs its transform", "[fft_conv][gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  const auto [points, most] = GENERATE(std::pair{256, 8}, std::pair{384, 12}, std::pair{768, 24}, std::pair{1024, 32},
                                       std::pair{2560, 80}, std::pair{5120, 160}, std::pair{10240, 256});
  for (const int overhang : {1, most, most + 1}) {
    scenario s{points + overhang, 0, 0, 4, 4, 2};
    s.lengths = {1 << 30, points + overhang / 2, points, 100};
    CHECK((kernel_of<TestType>(s).find('+') != std::string::npos) == (overhang <= most));
    check<TestType>(s);
  }
  scenario shorter{points + 2};
  shorter.max_length = points + most;
  check<TestType>(shorter);
}

TEMPLATE_TEST_CASE("fft_conv: windows meet at any reach of the filter", "[fft_conv][gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  const index_t taps = GENERATE(129, 130, 700);
  const scenario s{7001, taps, GENERATE_COPY(index_t{0}, taps / 2, taps - 1)};
  CHECK(kernel_of<TestType>(s).find("windowed") == 0);
  check<TestType>(s);
}

TEST_CASE("fft_conv: the longest filter that takes windows", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  const scenario s{7001, GENERATE(993, 994, 1025), 0, 1, 1, 1};
  CHECK((kernel_of<float>(s).find("windowed") == 0) == (s.taps == 993));
  check<float>(s);
}

TEMPLATE_TEST_CASE("fft_conv: a short filter's tiles start early, and the last takes the rest", "[fft_conv][gpu]",
                   float, __nv_bfloat16) {
  REQUIRE_GPU();
  scenario s{GENERATE(1019, 1023, 2047, 2049), 7, GENERATE(0, 3), 3};
  check<TestType>(s);
  s.lengths = {3, 1021, 1 << 30};
  check<TestType>(s);
}

TEMPLATE_TEST_CASE("fft_conv: the shortest rows in fp16", "[fft_conv][gpu]", float, __half, __nv_bfloat16) {
  REQUIRE_GPU();
  const index_t length = GENERATE(136, 256, 264, 301, 512);
  scenario s = in_fp16({length, length + 130, GENERATE(0, 70), 12, 30, 6});
  s.pre_gate = length % 16 == 0;
  s.post_gate = s.skip = s.lead == 0;
  CHECK(kernel_of<TestType>(s).find("block FFT in fp16") == 0);
  check_both_paths<TestType>(s);
}

TEMPLATE_TEST_CASE("fft_conv: filters shorter and longer than the input, causal and two-sided", "[fft_conv][gpu]",
                   float, __half, double) {
  REQUIRE_GPU();
  for (const index_t length : {50, 1024, 2500, std::is_same_v<TestType, __half> ? 57344 : 20480}) {
    for (const index_t taps : {index_t{1}, index_t{7}, index_t{128}, index_t{129}, 2 * length + 3}) {
      for (const index_t lead : {index_t{0}, taps / 2, taps - 1}) {
        scenario s{length, taps, lead};
        s.batch = s.channels = s.groups = 1;
        check<TestType>(std::is_same_v<TestType, __half> ? in_fp16(s) : s);
      }
    }
  }
}

TEMPLATE_TEST_CASE("fft_conv: strided and unaligned rows", "[fft_conv][gpu]", float, __nv_bfloat16) {
  REQUIRE_GPU();
  for (scenario s : one_for_each_kernel()) {
    for (support::placement& each : s.placements) each = {{}, 3, 5};
    check<TestType>(s);
    s.placements[1] = {{}, 2, 1};
    check<TestType>(s);
    s.placements[0] = s.placements[3] = {{0, 2, 1}};
    check<TestType>(s);
  }
}

TEMPLATE_TEST_CASE("fft_conv: aligned rows that end inside a vector, with a late skip", "[fft_conv][gpu]", float,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  for (scenario s : one_for_each_kernel()) {
    s.length -= 1 - s.length % 2;
    for (support::placement& each : s.placements) each = {{}, -s.length & 7};
    setup<TestType> made(s);
    made.weights.skip = made.gpu.template uniform<float>({s.channels}, 2, 3);
    made.check(made.create());
  }
}

TEST_CASE("fft_conv: broadcast gates, reversed inputs and a reversed filter", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  for (const scenario& s : one_for_each_kernel()) {
    setup<float> made(s);
    made.weights.filter = made.weights.filter.flipped(1);
    made.args.pre_gate = made.args.pre_gate.select(0, 0).broadcast(0, s.batch);
    made.check(made.create());
    made.args.u = made.args.u.flipped(2);
    made.args.post_gate = made.args.post_gate.select(2, 0).broadcast(2, s.length);
    made.check(made.create());
  }
}

TEMPLATE_TEST_CASE("fft_conv: a sample is not read past its length", "[fft_conv][gpu]", float, __nv_bfloat16, double) {
  REQUIRE_GPU();
  for (scenario s : one_for_each_kernel()) {
    const int middle = static_cast<int>(s.length) / 2 + 1;
    s.lead = s.taps == 0 ? 20 : s.taps / 2;
    s.batch = 5;
    s.post_gate = s.length % 1000 == 0;
    s.lengths = {middle, -4, 0, 1, 1 << 30};
    setup<TestType> made(s);
    const auto u = made.gpu.template poisoned<TestType>({s.batch, s.channels, s.length});
    support::host_pool cpu;
    support::write(u.slice(2, 0, middle), cpu.normal({s.batch, s.channels, middle}));
    support::write(u.select(0, 4), cpu.normal({s.channels, s.length}));
    made.args.u = u;
    made.check(made.create());
  }
}

TEMPLATE_TEST_CASE("fft_conv: a NaN stays in its row", "[fft_conv][gpu]", float, __half) {
  REQUIRE_GPU();
  for (scenario s : one_for_each_kernel()) {
    s.batch = 3;
    setup<TestType> made(s);
    const auto u = made.gpu.template normal<TestType>({s.batch, s.channels, s.length});
    support::host_pool cpu;
    support::write(u.select(0, 1), cpu.poisoned({s.channels, s.length}));
    made.args.u = u;
    made.run(made.create());
    CHECK(std::isnan(cpu.copy(made.args.y)(1, 0, 0)));
    const auto others = [](auto tensor) { return tensor.slice(0, 0, 2, 2); };
    const tw::fft_conv_args<TestType> rest{
        others(made.args.u), others(made.args.pre_gate), others(made.args.post_gate), others(made.args.y), {}};
    CHECK(error_of(made.weights, made.options, rest) <= made.tolerance());
  }
}

TEMPLATE_TEST_CASE("fft_conv: 16-bit data neither overflows nor vanishes", "[fft_conv][gpu]", __half, __nv_bfloat16) {
  REQUIRE_GPU();
  scenario s =
      GENERATE(scenario{131072}, scenario{4096}, scenario{1024}, scenario{4096, 128}, scenario{512}, scenario{256});
  s.precision = GENERATE(tw::precision::fp32, tw::precision::tf32);
  s.batch = s.channels = s.groups = 1;
  SECTION("an undecayed filter with a large mean") {
    s.filter_mean = 4;
    check<TestType>(s);
  }
  SECTION("inputs near 1e-4, whose gated product no half can hold") {
    s.scale = 1e-4;
    s.filter_mean = 1e4;
    check<TestType>(s);
  }
  SECTION("a constant input, whose whole norm meets in one frequency") {
    setup<TestType> made(s);
    made.args.u = made.gpu.template normal<TestType>({1, 1, s.length}, 0, 1.99);
    made.args.pre_gate = {};
    made.check(made.create());
  }
  SECTION("one impulse in silence, into a filter that passes a single frequency") {
    s.filter_mean = 4;
    setup<TestType> made(s);
    const auto u = made.gpu.template normal<TestType>({1, 1, s.length}, 0);
    support::host_pool cpu;
    support::write(u.slice(2, 200, 1), cpu.normal({1, 1, 1}));
    made.args.u = u;
    made.check(made.create());
  }
}

TEST_CASE("fft_conv: bfloat16 keeps its range", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  for (scenario s : one_for_each_kernel()) {
    for (const double scale : {1e-12, 1e12}) {
      s.scale = scale;
      check<__nv_bfloat16>(s);
    }
  }
}

TEST_CASE("fft_conv: one operator serves every shorter length", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  setup<float> made(scenario{20000, GENERATE(100, 20000)});
  made.options.lengths = {3000, 100, 3001};
  const auto conv = made.create();
  const tw::fft_conv_args<float> full = made.args;
  made.run(conv);
  for (const index_t length : {1, 100, 101, 3001, 3002, 19999}) {
    const auto prefix = [&](auto tensor) { return tensor.slice(2, 0, length); };
    made.args = {
        prefix(full.u), prefix(full.pre_gate), prefix(full.post_gate), made.gpu.poisoned<float>({2, 3, length}), {}};
    made.check(conv);
    support::host_pool cpu;
    CHECK(support::relative_error(cpu.copy(made.args.y), cpu.copy(prefix(full.y))) <= support::tolerance<float>());
    if (length != 100 && length != 3001) continue;
    tw::fft_conv_options alone;
    alone.max_length = length;
    CHECK(conv.describe(made.args).kernel ==
          tw::fft_conv<float>::create(made.weights, alone)->describe(made.args).kernel);
  }
}

TEST_CASE("fft_conv: unasked, a short call takes at most twice its own plan's points", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  setup<float> made(GENERATE(scenario{4096}, scenario{9000}, in_fp16({9000}), scenario{131072}, scenario{160002, 200}));
  const auto points_of = [&](const tw::fft_conv<float>& conv) {
    const std::string kernel = conv.describe(made.args).kernel;
    std::istringstream radices(kernel.substr(kernel.rfind(' ')));
    index_t points = 1;
    for (std::string radix; std::getline(radices, radix, 'x');) points *= std::stoi(radix);
    return points;
  };
  const std::size_t held_alone = made.create().describe(made.args).held_bytes;
  made.options.lengths = {};
  const auto conv = made.create();
  constexpr std::size_t tables_bytes = 1 << 14;
  CHECK(conv.describe(made.args).held_bytes <= 2 * held_alone + tables_bytes);
  const tw::fft_conv_args<float> full = made.args;
  for (const index_t length : {300, 1000, 1025, 4000}) {
    made.args = {full.u.slice(2, 0, length), {}, {}, made.gpu.poisoned<float>({2, 3, length}), {}};
    made.check(conv);
    made.options.max_length = length;
    CHECK(points_of(conv) <= 2 * points_of(made.create()));
    made.options.max_length = full.u.extent(2);
  }
}

TEMPLATE_TEST_CASE("fft_conv: rows in any layout, with and without room for copies", "[fft_conv][gpu]", float, __half,
                   __nv_bfloat16, double) {
  REQUIRE_GPU();
  const support::placement last{{0, 2, 1}};
  const support::placement odd{{}, 1, 3};
  scenario s = GENERATE(scenario{601, 7}, scenario{601, 40, 9}, scenario{601});
  s.channels = s.groups = 19;
  s.lengths = {601, 130};
  s.placements = GENERATE_REF(std::vector{last, last, last, last}, std::vector{last, odd, {}, odd},
                              std::vector{odd, {{2, 1, 0}}, odd, last});
  setup<TestType> made(s);
  const auto conv = made.create();
  made.check(conv);
  support::host_pool cpu;
  const auto with_copies = cpu.copy(made.args.y);
  const std::size_t least_bytes = conv.workspace_bytes({made.args.u, {}, {}, {}, {}});
  made.args.y = made.gpu.template poisoned<TestType>({s.batch, s.channels, s.length}, s.placements[3]);
  REQUIRE_OK(conv.run(made.args, made.gpu.workspace(least_bytes)));
  CHECK(support::relative_error(cpu.copy(made.args.y), with_copies) == 0);
  CHECK(made.gpu.guards_intact());
}

TEMPLATE_TEST_CASE("fft_conv: a workspace serves every smaller call", "[fft_conv][gpu]", float, __half, double) {
  REQUIRE_GPU();
  setup<TestType> made(GENERATE(scenario{300000}, in_fp16({300000})));
  made.options.lengths = {1024, 3072, 65536, 131072, 160002};
  const auto conv = made.create();
  const auto bytes = [&](index_t batch, index_t length) {
    tw::fft_conv_args<TestType> args;
    args.u = made.args.u.select(0, 0).broadcast(0, batch).slice(2, 0, length);
    return conv.workspace_bytes(args);
  };
  CHECK(bytes(1, made.options.max_length) > 0);
  for (const index_t batch : {1, 7, 100, 5000}) {
    for (const index_t length : made.options.lengths) {
      CAPTURE(batch, length);
      CHECK(bytes(batch, length) <= bytes(batch, length + 1));
      CHECK(bytes(batch, length) <= bytes(batch + 1, length));
    }
  }
}

TEST_CASE("fft_conv: 70,000 channels", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  scenario s = GENERATE(scenario{33}, scenario{133}, in_fp16({133}));
  s.batch = 1;
  s.channels = s.groups = 70000;
  check<__half>(s);
}

TEMPLATE_TEST_CASE("fft_conv: long rows reuse the slots of the workspace", "[fft_conv][gpu]", float, __half) {
  REQUIRE_GPU();
  scenario s{24000};
  s.precision = GENERATE(tw::precision::fp32, tw::precision::tf32);
  s.batch = 90;
  s.portable = true;
  setup<TestType> made(s);
  const auto conv = made.create();
  const std::size_t point_bytes = s.precision == tw::precision::fp32 ? 2 * sizeof(float) : 2 * sizeof(__half);
  const std::size_t slots_for_all = point_bytes * static_cast<std::size_t>(made.args.u.size());
  CHECK(conv.workspace_bytes(made.args) > 0);
  CHECK(conv.workspace_bytes(made.args) < slots_for_all);
  made.check(conv);
}

TEST_CASE("fft_conv: a tensor past 2^32 elements", "[fft_conv][gpu][large]") {
  REQUIRE_GPU();
  scenario s = GENERATE(scenario{4096}, scenario{4096, 7}, scenario{65536}, in_fp16({4096}), in_fp16({65536}));
  s.channels = s.groups = 4;
  s.batch = 1;
  s.pre_gate = s.post_gate = false;
  setup<__nv_bfloat16> made(s);
  const index_t shape[] = {(index_t{1} << 32) / s.channels / s.length + 1, s.channels, s.length};
  made.args.u = made.gpu.normal<__nv_bfloat16>(shape);
  made.args.y = made.gpu.poisoned<__nv_bfloat16>(shape);
  const auto conv = made.create();
  CHECK(conv.workspace_bytes(made.args) <= max_workspace_bytes);
  made.run(conv);
  made.args.u = made.args.u.slice(0, 0, 3, shape[0] / 2);
  made.args.y = made.args.y.slice(0, 0, 3, shape[0] / 2);
  CHECK(error_of(made.weights, made.options, made.args) <= support::tolerance<__nv_bfloat16>());
}

TEST_CASE("fft_conv: 4096 channels of a million steps, with filters shared by 16", "[fft_conv][gpu][large]") {
  REQUIRE_GPU();
  scenario s{1 << 20};
  s.batch = 1;
  s.channels = 4096;
  s.groups = s.channels / 16;
  s.skip = false;
  setup<__nv_bfloat16> made(s);
  const auto conv = made.create();
  CHECK(conv.workspace_bytes(made.args) <= max_workspace_bytes);
  made.run(conv);
  // The first channel of the first group, and the last of the last.
  const auto ends = [](auto tensor, int axis) { return tensor.slice(axis, 0, 2, tensor.extent(axis) - 1); };
  const auto& [u, pre_gate, post_gate, y, lengths] = made.args;
  made.options.channels = 2;
  CHECK(error_of<__nv_bfloat16>({ends(made.weights.filter, 0), {}}, made.options,
                                {ends(u, 1), ends(pre_gate, 1), ends(post_gate, 1), ends(y, 1), lengths}) <=
        support::tolerance<__nv_bfloat16>());
}
