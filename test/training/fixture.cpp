#include "fixture.hpp"

#include <catch2/generators/catch_generators_range.hpp>
#include <sstream>

namespace training_test {

using tw::element_type;

double setting::bound() const {
  double found = 0;
  with_type(type, [&](auto element) { found = support::tolerance<decltype(element)>(mode); });
  return found;
}

std::string setting::text() const {
  std::ostringstream told;
  told << name_of(type) << " in " << name_of(mode) << (is_portable ? ", portable" : "")
       << (keep == tw::keep::nothing ? ", keeping nothing" : "") << (drawing.accumulates ? ", accumulating" : "")
       << ", gradients of " << drawing.incoming_scale << ", seed " << drawing.seed;
  return told.str();
}

std::vector<setting> every_format() {
  return {{element_type::bfloat16},
          {},
          {element_type::float16},
          {element_type::float32, tw::precision::tf32},
          {element_type::float64}};
}

setting next_setting() {
  setting how = GENERATE(Catch::Generators::from_range(every_format()));
  const int turn = GENERATE(0, 1);
  how.is_portable = turn == 1;
  how.keep =
      (turn == 1) == (how.type == element_type::bfloat16 || how.is_exact()) ? tw::keep::nothing : tw::keep::activations;
  return how;
}

setting random_setting(std::mt19937& random) {
  setting how = every_format()[random() % every_format().size()];
  how.is_portable = random() % 3 == 0;
  how.keep = random() % 2 == 0 ? tw::keep::nothing : tw::keep::activations;
  how.drawing = {random() % 1000, 1, random() % 3 == 0, true};
  return how;
}

void check_results(const book& got, const book& want, bool want_is_on_host, const setting& how) {
  constexpr double gradient_allowance = 3;
  int compared = 0;
  for (std::size_t i = 0; i < got.entries().size(); ++i) {
    const support::entry& result = got.entries()[i];
    if (!result.is_result() || result.tensor.data == nullptr) continue;
    const std::vector<double> values = support::device_values(result.tensor);
    const footprint& other = want.entries()[i].tensor;
    const std::vector<double> exact = want_is_on_host ? support::host_values(other) : support::device_values(other);
    support::error_sum error;
    support::error_sum rounding;  // which counts where __half underflows
    std::size_t lost_zeros = 0;
    for (std::size_t k = 0; k < values.size(); ++k) {
      error.add(values[k], exact[k]);
      if (std::abs(exact[k]) < 0x1p-14) rounding.add(support::rounded_to(result.tensor.type, exact[k]), exact[k]);
      if (result.part == role::gradient && exact[k] == 0 && values[k] != 0) ++lost_zeros;
    }
    INFO(result.name << " has an error of " << error.relative());
    const double bound = how.bound() * (result.part >= role::gradient ? gradient_allowance : 1);
    CHECK(error.absolute() <= bound * error.reference() + 2 * rounding.absolute());
    CHECK(lost_zeros == 0);
    ++compared;
  }
  CHECK(compared > 0);
}

}  // namespace training_test
