// Values that random draws miss: outliers, offsets, NaNs, and rows that differ only in where they lie.
#include <limits>

#include "plain.hpp"

using namespace fft_conv_test;

namespace {

/// One row and one filter, without gates or a skip.
scenario bare(index_t length, index_t taps = 0, index_t lead = 0) {
  scenario s{length, taps, lead, 1, 1, 1};
  s.pre_gate = s.post_gate = s.skip = false;
  return s;
}

}  // namespace

TEST_CASE("fft_conv: an outlier leaves the outputs before it alone", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  setup<__nv_bfloat16> made(bare(256));
  rewrite(made.weights.filter, [](index_t k, double) { return std::exp(static_cast<double>(-k) / 8); });
  rewrite(made.args.u, [](index_t t, double) { return t == 128 ? 1e4 : 0.125; });
  check_rule(made);
  support::host_pool cpu;
  CHECK(std::abs(cpu.copy(made.args.y)(0, 0, 2) / 0.3325 - 1) < 1e-2);
}

TEST_CASE("fft_conv: the first outputs of a long, growing sum", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  setup<__half> made(bare(100000));
  made.weights.filter = made.gpu.uniform<float>({1, 100000}, 0, 1);
  made.args.u = made.gpu.uniform<__half>({1, 1, 100000}, 0, 1);
  check_rule(made);
  support::host_pool cpu;
  const auto want = reference_of(cpu, made.weights, made.options, made.args);
  CHECK(support::relative_error(cpu.copy(made.args.y.slice(2, 0, 32)), want.slice(2, 0, 32)) <= made.tolerance());
}

TEST_CASE("fft_conv: a large mean, which gathers the roots' errors in a few stretches", "[fft_conv][gpu][sanitize]") {
  REQUIRE_GPU();
  const index_t length = GENERATE(4096, 12288, 16384, 32768, 40960);
  CAPTURE(length);
  setup<float> made(bare(length));
  rewrite(made.args.u, [](index_t, double value) { return value + 1000; });
  check_rule(made);
}

TEMPLATE_TEST_CASE("fft_conv: a NaN or an infinity stays within a short filter's reach", "[fft_conv][gpu]", float,
                   __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  const double value = GENERATE(std::nan(""), -std::numeric_limits<double>::infinity());
  for (scenario s : {bare(2100, 4), bare(2100, 128), bare(2101, 37, 20), bare(200, 4), bare(120, 500, 3)}) {
    for (const index_t place : {s.length / 2, std::min<index_t>(1023, s.length - 1)}) {
      s.batch = 2;
      s.max_length = s.length + 1000;
      s.skip = s.lead > 0;
      setup<TestType> made(s.lead > 0 ? in_fp16(s) : s);
      rewrite(made.args.u, [&](index_t t, double u) { return t == place ? value : u; });
      check_rule(made);
      support::host_pool cpu;
      const auto y = cpu.copy(made.args.y);
      index_t wrong = 0;
      for (index_t t = 0; t < s.length; ++t) {
        const bool is_reached = t + s.lead >= place && t + s.lead < place + s.taps;
        if (std::isfinite(y(1, 0, t)) == is_reached) ++wrong;
      }
      CAPTURE(s.length, s.taps, place);
      CHECK(wrong == 0);
    }
  }
}

TEMPLATE_TEST_CASE("fft_conv: a short filter forgets an outlier, on rows of any length", "[fft_conv][gpu]", float,
                   __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  const bool is_half = std::is_same_v<TestType, __half>;
  for (scenario s : {bare(64, 3), bare(256, 128), bare(3001, 128, 64), bare(3001, 7)}) {
    s.scale = is_half ? 1e-3 : 1;
    setup<TestType> made(s);
    rewrite(made.args.u, [&](index_t t, double u) { return t == s.length / 3 ? is_half ? 6e4 : 1e10 : u; });
    check_rule(made);
  }
}

TEMPLATE_TEST_CASE("fft_conv: a difference cancels an offset, and leaves a small skip", "[fft_conv][gpu]", float,
                   __half, __nv_bfloat16, double) {
  REQUIRE_GPU();
  scenario s = bare(1500, GENERATE(2, 128));
  s.skip = GENERATE(false, true);
  setup<TestType> made(s);
  const double offset = std::is_same_v<TestType, float> || std::is_same_v<TestType, double> ? 1e6 : 1e3;
  rewrite(made.weights.filter, [](index_t k, double) { return k == 0 ? 1 : k == 1 ? -1 : 0; });
  if (s.skip) rewrite(made.weights.skip, [](index_t, double) { return 0x1p-12; });
  rewrite(made.args.u, [&](index_t, double u) { return u + offset; });
  check_rule(made);
}

TEMPLATE_TEST_CASE("fft_conv: a skip that outweighs its filter spreads no outlier", "[fft_conv][gpu]", float,
                   __nv_bfloat16) {
  REQUIRE_GPU();
  scenario s{GENERATE(301, 1000, 3001, 20001)};
  s.post_gate = false;
  setup<TestType> made(s);
  rewrite(made.weights.filter, [](index_t, double tap) { return tap * 1e-9; });
  rewrite(made.weights.skip, [](index_t channel, double) { return channel == 1 ? 1e-10 : 1; });
  for (const index_t channel : {0, 2}) {
    rewrite(made.args.u.select(1, channel), [](index_t t, double u) { return t == 100 ? 1e8 : u; });
  }
  check_rule(made);
}

TEST_CASE("fft_conv: gated products may leave the range of half", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  const double size = GENERATE(3e3, 1e-4);
  for (scenario s : one_for_each_kernel()) {
    s.scale = size;
    s.skip = false;
    setup<__half> made(s);
    rewrite(made.weights.filter, [&](index_t, double tap) { return tap / (size * size); });
    made.check(made.create());
  }
}

TEMPLATE_TEST_CASE("fft_conv: equal rows give equal bits, wherever they lie", "[fft_conv][gpu]", float, __half,
                   __nv_bfloat16, double) {
  REQUIRE_GPU();
  std::vector<scenario> scenarios = one_for_each_kernel();
  scenarios.insert(scenarios.end(), {{300}, {1023, 7}, in_fp16({300})});
  for (scenario s : scenarios) {
    s.batch = s.channels = s.groups = 1;
    s.lead = s.taps / 3;
    setup<TestType> made(s);
    const auto conv = made.create();
    made.run(conv);
    support::host_pool cpu;
    const tw::fft_conv_args<TestType> alone = made.args;
    // An odd pitch takes the rows through every alignment. With the samples innermost, they are strided.
    for (const support::placement& where :
         {support::placement{{}, 1 - s.length % 2, 0}, support::placement{{2, 1, 0}}}) {
      const index_t batch = where.order.empty() ? 8 : 2;
      const auto repeated = [&](const tw::view<const TestType, 3>& row) {
        return made.gpu.template upload<TestType>(cpu.copy(row).select(0, 0).broadcast(0, batch), where);
      };
      made.args = {repeated(alone.u),
                   repeated(alone.pre_gate),
                   repeated(alone.post_gate),
                   made.gpu.template poisoned<TestType>({batch, 1, s.length}, where),
                   {}};
      made.run(conv);
      INFO(conv.describe(made.args).kernel << ", for " << batch << " rows of " << s.length);
      CHECK(support::same_bits(made.args.y, alone.y.select(0, 0).broadcast(0, batch)));
    }
    CHECK(made.gpu.guards_intact());
  }
}
