// Random layers and mixers on ordinary values. awkward_test.cpp draws the awkward ones.
#include "fixture.hpp"

namespace hyena_test {
namespace {

template <class T>
void check_random_case(std::mt19937& random) {
  const auto pick = [&](index_t low, index_t high) {
    return std::uniform_int_distribution<index_t>(low, high)(random);
  };
  model shape{pick(0, 1) == 0 ? base : causal, pick(2, 4)};
  shape.group_size = pick(0, 1) == 0 ? 1 : pick(2, 4);
  shape.channels = shape.group_size * (pick(0, 1) == 0 ? 8 * pick(1, 4) : pick(8, 40));
  shape.extra_features = pick(0, 2) == 0 ? pick(-3, 8) : 0;
  shape.max_length = pick(40, pick(0, 7) == 0 ? 3000 : 500);
  shape.short_taps = pick(0, 1) == 0 ? pick(0, 3) : pick(0, 6);
  shape.source = pick(0, 2) == 0 ? taps_from::view : static_cast<taps_from>(pick(0, 3));
  shape.long_taps = pick(1, pick(0, 1) == 0 ? 128 : 2 * shape.max_length);
  shape.network_width = pick(1, 12);
  shape.biased = pick(0, 3) != 0;
  const call how{pick(1, 4),
                 pick(0, 1) == 0 ? shape.max_length : pick(40, shape.max_length),
                 pick(0, 2) == 0,
                 pick(0, 1) == 0 ? tw::precision::fp32 : tw::precision::tf32,
                 support::random_placement(random, 3),
                 support::random_placement(random, 3)};
  CAPTURE(shape.form, shape.order, shape.channels, shape.max_length, shape.short_taps, how.batch, how.length,
          how.portable, how.mode);
  if (pick(0, 2) != 0) return fixture<T>(shape, how, random()).run_and_check();

  support::device_pool gpu(random());
  const index_t extents[] = {how.batch, shape.channels, how.length};
  tw::hyena_mixer_args<T> args{gpu.normal<T>(extents, 1, 0, how.x), {}, gpu.poisoned<T>(extents, how.y)};
  for (index_t i = 0; i < shape.order; ++i)
    args.gates.push_back(gpu.normal<T>(extents, 1, 0, pick(0, 3) == 0 ? how.y : how.x));
  check_mixer(shape, args, gpu, how.portable);
}

TEMPLATE_TEST_CASE("hyena and its mixer match the reference on random cases", "[gpu][property]", float, __half,
                   __nv_bfloat16, double) {
  REQUIRE_GPU();
  constexpr int types = 4;
  for (int seed = static_cast<int>(tw::element_type_of<TestType>); seed < support::property_cases(60); seed += types) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    check_random_case<TestType>(random);
  }
}

}  // namespace
}  // namespace hyena_test
