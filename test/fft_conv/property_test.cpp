// Random calls: ordinary ones in any precision, and awkward ones under the default.
#include <array>

#include "plain.hpp"

using namespace fft_conv_test;

namespace {

scenario random_scenario(std::mt19937& random) {
  const auto below = [&](index_t limit) { return static_cast<index_t>(random()) % limit; };
  const auto any_size = [&] { return 1 + below(index_t{32} << (below(16) == 0 ? 11 : below(10))); };
  scenario s{any_size(), any_size()};
  s.lead = below(2) * below(s.taps);
  s.batch = 1 + below(3);
  s.groups = 1 + below(2);
  s.channels = s.groups * (1 + below(3));
  s.max_length = s.length + below(2) * any_size();
  for (bool* option : {&s.pre_gate, &s.post_gate, &s.skip}) *option = below(2) == 0;
  const bool placed_alike = below(2) == 0;
  for (support::placement& each : s.placements) each = support::random_placement(random, 3);
  if (placed_alike) std::fill(s.placements.begin() + 1, s.placements.end(), s.placements[0]);
  if (below(3) == 0) {
    for (index_t i = 0; i < s.batch; ++i) s.lengths.push_back(static_cast<int>(below(s.length + 2)));
  }
  return s;
}

template <class T>
void check_awkward(scenario s, std::mt19937& random) {
  // Past 128 taps the reference is itself a transform in double, and no judge of one.
  if (std::is_same_v<T, double> && s.taps > 128) s.taps = 1 + s.taps % 128;
  s.lead %= s.taps;
  setup<T> made(s, random());
  const double largest_factor = std::is_same_v<T, __half> ? 1e4 : 1e10;
  INFO("u has " << support::make_awkward(support::footprint::of(made.args.u), largest_factor, 2, random));
  if (s.pre_gate && random() % 2 == 0) {
    const auto shut = static_cast<index_t>(random()) % s.length;
    rewrite(made.args.pre_gate,
            [&](index_t t, double gate) { return t >= shut && t <= shut + s.length / 3 ? 0 : gate; });
  }
  if (random() % 2 == 0) {
    const double span = 1 + static_cast<double>(random() % s.taps);
    rewrite(made.weights.filter,
            [&](index_t k, double tap) { return tap * std::exp(-static_cast<double>(std::abs(k - s.lead)) / span); });
  }
  CAPTURE(s.length, s.max_length, s.taps, s.lead, s.skip, sizeof(T));
  check_rule(made);
}

}  // namespace

TEST_CASE("fft_conv: random shapes, strides and options", "[fft_conv][gpu][property]") {
  REQUIRE_GPU();
  for (int seed = 0; seed < support::property_cases(100); ++seed) {
    CAPTURE(seed);
    std::mt19937 random(static_cast<unsigned>(seed));
    const scenario s = random_scenario(random);
    const std::array checks{check_both_paths<float>, check_both_paths<__half>, check_both_paths<__nv_bfloat16>,
                            check_both_paths<double>};
    const auto check = checks[random() % checks.size()];
    check(random() % 2 == 0 ? in_fp16(s) : s, static_cast<std::uint64_t>(seed));
  }
}

TEST_CASE("fft_conv: outliers, offsets and shut gates, on every stretch", "[fft_conv][gpu][property]") {
  REQUIRE_GPU();
  for (int seed = 0; seed < support::property_cases(100); ++seed) {
    CAPTURE(seed);
    std::mt19937 random(static_cast<unsigned>(seed));
    const scenario s = random_scenario(random);
    const std::array checks{check_awkward<float>, check_awkward<__half>, check_awkward<__nv_bfloat16>,
                            check_awkward<double>};
    checks[random() % checks.size()](s, random);
  }
}
