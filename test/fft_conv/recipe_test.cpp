// The manual's recipes, each against its model's own formula.
#include "fixture.hpp"

using namespace fft_conv_test;

namespace {

constexpr index_t batch = 2;
constexpr index_t channels = 4;
constexpr index_t length = 300;

/// Requires that the operator gives `formula(sample, channel, t)`.
template <class Formula>
void check_formula(setup<float>& made, const Formula& formula) {
  support::host_pool cpu;
  const auto want = cpu.poisoned({batch, channels, length});
  for (index_t i = 0; i < want.size(); ++i) {
    want.data()[i] = formula(i / length / channels, i / length % channels, i % length);
  }
  made.compare(made.create(), want);
}

/// torch.nn.functional.conv1d of one row, with `padding` zeros before it: a cross-correlation.
template <class Row>
double conv1d_at(index_t t, const Row& row, const tw::view<double, 1>& weight, index_t padding) {
  double sum = 0;
  for (index_t k = 0; k < weight.extent(0); ++k) {
    const index_t from = t + k - padding;
    if (from >= 0 && from < length) sum += weight(k) * row(from);
  }
  return sum;
}

}  // namespace

TEST_CASE("fft_conv: the recipe for a depthwise nn.Conv1d", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  const index_t taps = GENERATE(4, 31, 200);
  const index_t padding = GENERATE_COPY(index_t{0}, (taps - 1) / 2, taps - 1);
  scenario s{length, taps, taps - 1 - padding, batch, channels, channels};
  s.pre_gate = s.post_gate = s.skip = false;
  setup<float> made(s);
  const auto weight = made.gpu.normal<float>({channels, 1, taps});
  made.weights.filter = weight.select(1, 0).flipped(1);

  support::host_pool cpu;
  const auto u = cpu.copy(made.args.u);
  const auto host_weight = cpu.copy(weight);
  check_formula(made, [&](index_t sample, index_t channel, index_t t) {
    return conv1d_at(t, u.select(0, sample).select(0, channel), host_weight.select(0, channel).select(0, 0), padding);
  });
}

// Evo 2 repeats each filter `h` over neighbouring channels, and gates with x1 before it and x2 after.
TEST_CASE("fft_conv: the recipes for Evo 2's filters of 7 and 128 taps", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  constexpr index_t groups = 2;
  const index_t taps = GENERATE(7, 128);
  const bool is_medium = taps == 128;
  scenario s{length, taps, 0, batch, channels, groups};
  s.skip = is_medium;
  setup<float> made(s);
  const auto h = made.gpu.normal<float>({groups, 1, taps});
  made.weights.filter = is_medium ? h.select(1, 0) : h.select(1, 0).flipped(1);

  support::host_pool cpu;
  const auto v = cpu.copy(made.args.u);
  const auto x1 = cpu.copy(made.args.pre_gate);
  const auto x2 = cpu.copy(made.args.post_gate);
  const auto d = cpu.copy(made.weights.skip);
  const auto host_h = cpu.copy(h);
  check_formula(made, [&](index_t sample, index_t channel, index_t t) {
    const auto gated = [&](index_t at) { return x1(sample, channel, at) * v(sample, channel, at); };
    const auto filter = host_h.select(0, channel / (channels / groups)).select(0, 0);
    // The short filter goes through conv1d. The medium one goes through an FFT, which is a true convolution, and adds
    // D.
    if (!is_medium) return x2(sample, channel, t) * conv1d_at(t, gated, filter, taps - 1);
    double sum = d(channel) * gated(t);
    for (index_t k = 0; k <= std::min(t, taps - 1); ++k) sum += filter(k) * gated(t - k);
    return x2(sample, channel, t) * sum;
  });
}
