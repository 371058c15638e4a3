// Random updates, on ordinary and on awkward values.
#include "triangle/fixture.hpp"

using namespace triangle_support;  // NOLINT(google-build-using-namespace): the names of the forms title the tests.

TEMPLATE_TEST_CASE("triangle on random shapes, strides, options and values", "[gpu][property]", fp32, tf32, fp16, bf16,
                   fp64) {
  REQUIRE_GPU();
  using T = typename TestType::type;
  constexpr int forms = 5;
  const auto salt = static_cast<unsigned>(tw::element_type_of<T>) * 2 + static_cast<unsigned>(TestType::mode);
  for (int seed = 0; seed < tw::detail::ceil_div(support::property_cases(60), forms); ++seed) {
    std::mt19937 random(static_cast<unsigned>(seed) * 16 + salt);
    const auto between = [&](index_t low, index_t high) { return std::uniform_int_distribution(low, high)(random); };
    const auto coin = [&] { return between(0, 1) == 1; };
    // A norm over a handful of channels is ill-conditioned in any arithmetic.
    const auto width = [&] { return between(0, 2) > 0 ? 8 * between(2, 18) : between(16, 140); };
    const bool long_rows = between(0, 2) == 0;  // which the resident kernels need
    const sizes size{long_rows ? 1 : between(1, 3), long_rows ? between(40, 46) : between(2, 18), width(), width()};
    CAPTURE(seed, size.batch, size.length, size.channels, size.hidden);
    fixture<TestType> call(size, coin(), random());
    const auto tensor = [&] {
      return call.gpu.template normal<T>(call.shape, 1, 0, support::random_placement(random, 4));
    };
    call.options.gate_reads_raw = coin();
    call.args.z = call.z = tensor();
    call.args.out = coin() ? call.z : call.gpu.template poisoned<T>(call.shape, support::random_placement(random, 4));
    if (coin()) call.args.residual = coin() ? call.z : tensor();
    if (coin()) {
      call.args.mask = call.gpu.template uniform<T>({size.batch, size.length, size.length}, 0, 1,
                                                    support::random_placement(random, 3));
    }
    const bool twisted = between(0, 2) > 0;
    const twist& chosen = twists()[random() % twists().size()];
    const double twist_size = std::pow(10, std::uniform_real_distribution<double>(1, 10)(random));
    CAPTURE(twisted, chosen.name, twist_size);
    if (twisted) call.apply(chosen, twist_size, random());
    if (size.length > 16 && coin()) {
      call.args.workspace_limit =
          call.create().workspace_bytes(call.args) * (size.length < 32 ? 95 : between(55, 95)) / 100;
    }
    if (twisted) {
      call.check_stretches();
    } else {
      call.check();
    }
  }
}
