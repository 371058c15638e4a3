// tileweld_refit, run from the repository's root on an idle card, fits each planner's `costs` to that card. It prints
// how much time the planner's choices lose against the fastest candidates, and rewrites the header if the fit loses
// less.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <regex>
#include <sstream>

#include "common/example.hpp"
#include "refit.hpp"

namespace {

using refit::constants;

/// Means over the races, of logarithms.
struct verdict {
  double loss = 0;     // of the chosen candidate's time over the best
  double scatter = 0;  // the variance of estimate over time within a race, since only their order matters
  double worst_loss = 0;
};

verdict judge(const std::vector<refit::race>& races, const constants& values) {
  verdict total;
  const auto count = static_cast<double>(races.size());
  for (const refit::race& race : races) {
    double fewest_cycles = HUGE_VAL;
    double chosen = 0;
    double fastest = HUGE_VAL;
    double mean = 0;
    double mean_square = 0;
    for (const refit::timing& each : race) {
      const double cycles = each.estimate(values);
      if (cycles < fewest_cycles) fewest_cycles = cycles, chosen = each.microseconds;
      fastest = std::min(fastest, each.microseconds);
      const double ratio = std::log(cycles / each.microseconds);
      mean += ratio / static_cast<double>(race.size());
      mean_square += ratio * ratio / static_cast<double>(race.size());
    }
    total.loss += std::log(chosen / fastest) / count;
    total.scatter += (mean_square - mean * mean) / count;
    total.worst_loss = std::max(total.worst_loss, std::log(chosen / fastest));
  }
  return total;
}

/// Coordinate descent. A weak pull towards the present values keeps the unit, and holds those that no race decides.
constants fit(const refit::sweep& timed) {
  constexpr double pull = 5e-4;
  const auto objective = [&](const constants& values) {
    const verdict found = judge(timed.races, values);
    double sum = found.loss + found.scatter;
    for (std::size_t i = 0; i < values.size(); ++i) sum += pull * std::pow(std::log(values[i] / timed.present[i]), 2);
    return sum;
  };
  constants best = timed.present;
  double lowest = objective(best);
  for (const double step : {1.5, 1.5, 1.25, 1.25, 1.25, 1.1, 1.1, 1.1, 1.04, 1.04}) {
    for (std::size_t i = 0; i < 2 * best.size(); ++i) {
      constants tried = best;
      double& value = tried[i / 2];
      value *= i % 2 == 0 ? step : 1 / step;
      const double unit = std::pow(10, std::floor(std::log10(value)) - 2);  // three digits
      value = std::round(value / unit) * unit;
      if (const double score = objective(tried); score < lowest) best = tried, lowest = score;
    }
  }
  return best;
}

void rewrite(const std::string& header, const constants& values) {
  std::stringstream before;
  before << std::ifstream(header).rdbuf();
  std::string rest = before.str();
  std::ostringstream after;
  std::smatch found;
  for (const double& value : values) {
    const std::regex member(&value == values.data() ? R"((struct costs \{\s+double \w+ = )[\d.]+)"
                                                    : R"((double \w+ = )[\d.]+)");
    if (!std::regex_search(rest, found, member))
      throw example::error(header + " has no costs; run from the repository's root");
    after << found.prefix() << found[1] << value;
    rest = found.suffix();
  }
  std::ofstream(header) << after.str() << rest;
}

void refit_planner(const refit::sweep& timed) {
  const constants fitted = fit(timed);
  const verdict before = judge(timed.races, timed.present);
  const verdict after = judge(timed.races, fitted);
  const auto percent = [](double logarithm) { return 100 * std::expm1(logarithm); };
  std::printf("%s, %zu shapes: loses %.1f%% on average and %.0f%% at worst; refitted, %.1f%% and %.0f%%\n",
              timed.header, timed.races.size(), percent(before.loss), percent(before.worst_loss), percent(after.loss),
              percent(after.worst_loss));
  if (after.loss < before.loss) rewrite(timed.header, fitted);
}

}  // namespace

int main() {
  return example::guarded_main([] {
    const tw::buffer workspace = example::unwrap(tw::buffer::allocate(std::size_t{2} << 30));
    refit_planner(refit::sweep_gemm());
    refit_planner(refit::sweep_dilated_conv());
    refit_planner(refit::sweep_ode(workspace.data()));
    refit_planner(refit::sweep_gru(workspace.data()));
    refit_planner(refit::sweep_gru_backward());
    return 0;
  });
}
