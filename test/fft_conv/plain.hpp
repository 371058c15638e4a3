// The accuracy rule for a convolution: every stretch against the reference, beside what plain PyTorch would give.
#pragma once

#include "fixture.hpp"
#include "support/stretches.hpp"

namespace fft_conv_test {

/// PyTorch in T: conv1d with float sums for up to 128 taps, and else an FFT in float. The gates and the skip are
/// operations of their own, each rounded to T.
template <class T>
tw::view<double, 3> plain_result(support::host_pool& cpu, const setup<T>& made) {
  namespace fft = tw::detail::fft_conv;
  using real = tw::detail::sum_t<T>;
  const auto rounded = [](double value) { return support::rounded_to(tw::element_type_of<T>, value); };
  const auto u = cpu.copy(made.args.u);
  const auto pre_gate = cpu.copy(made.args.pre_gate);
  const auto post_gate = cpu.copy(made.args.post_gate);
  const auto filter = cpu.copy(made.weights.filter);
  const auto skip = cpu.copy(made.weights.skip);
  const auto lengths = cpu.copy<int>(made.args.lengths);
  const auto y = cpu.normal({u.extent(0), u.extent(1), u.extent(2)}, 0);
  const bool is_short = filter.extent(1) <= fft::max_direct_taps;
  // A row that meets no more taps than that is held to direct sums too. Others are padded, to reach the transform.
  const fft::used_taps used(*fft::problem::of(made.weights, made.options), static_cast<int>(u.extent(2)));
  const index_t padded = std::max<index_t>(u.extent(2), used.count() > fft::max_direct_taps ? used.count() : 0);

  for (index_t row = 0; row < u.extent(0) * u.extent(1); ++row) {
    const index_t sample = row / u.extent(1);
    const index_t channel = row % u.extent(1);
    const index_t length = lengths.present() ? std::clamp<index_t>(lengths(sample), 0, u.extent(2)) : u.extent(2);
    const auto gated = [&](double value, const tw::view<double, 3>& gate, index_t t) {
      return rounded(gate.present() ? value * gate(sample, channel, t) : value);
    };
    std::vector<real> w(static_cast<std::size_t>(padded));
    for (index_t t = 0; t < length; ++t) w[t] = static_cast<real>(gated(u(sample, channel, t), pre_gate, t));
    std::vector<real> taps(
        static_cast<std::size_t>(std::min(filter.extent(1), made.options.lead + made.options.max_length)));
    for (std::size_t k = 0; k < taps.size(); ++k) {
      const double tap = filter(channel / (u.extent(1) / filter.extent(0)), k);
      taps[k] = static_cast<real>(is_short ? rounded(tap) : tap);
    }
    const std::vector<real> sums = tw::reference::detail::full_convolution(w, taps);
    for (index_t t = 0; t < length; ++t) {
      const double skipped = skip.present() ? rounded(skip(channel) * w[t]) : 0;
      y(sample, channel, t) = gated(rounded(rounded(sums[t + made.options.lead]) + skipped), post_gate, t);
    }
  }
  return y;
}

/// Runs a new operator on each path, and holds every stretch of its output to the rule.
template <class T>
void check_rule(setup<T>& made) {
  support::host_pool cpu;
  const auto want = reference_of(cpu, made.weights, made.options, made.args);
  const auto plain = plain_result(cpu, made);
  for (const bool smallest_card : {false, true}) {
    if (smallest_card) made.keep_to_smallest_card();
    const auto conv = made.create();
    INFO(conv.describe(made.args).kernel);
    support::write(made.args.y, cpu.poisoned({want.extent(0), want.extent(1), want.extent(2)}));
    made.run(conv);
    CHECK_STRETCHES(support::find_worst_stretch<T>(cpu.copy(made.args.y), want, 2, made.tolerance(), plain));
  }
  CHECK(made.gpu.guards_intact());
}

/// Rewrites a tensor of the pool's with `value(position along the last axis, what was there)`.
template <class T, int Rank, class Value>
void rewrite(const tw::view<T, Rank>& tensor, const Value& value) {
  const support::footprint device = support::footprint::of(tensor);
  std::vector<double> values = support::device_values(device);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = value(static_cast<index_t>(i) % tensor.extent(Rank - 1), values[i]);
  support::write_device(device, values.data());
}

}  // namespace fft_conv_test
