// All that the seed decides.
#include <random>

#include "emulator/machine.hpp"

namespace emulator {
namespace {

enum class timing { early, late, mixed };

std::mt19937 source;  // the standard fixes its numbers
timing timings[3];    // for each `async_work`

}  // namespace

void draw_launch_timing() {
  // Each host thread counts its own launches, since the order between threads differs from run to run.
  thread_local unsigned launches = 0;
  source.seed(settings.seed << 20 ^ launches++);
  for (timing& each : timings) each = static_cast<timing>(settings.seed <= 1 ? settings.seed : draw_below(3));
}

bool is_late(async_work kind) {
  const timing chosen = timings[static_cast<int>(kind)];
  return chosen == timing::mixed ? draw_below(2) == 0 : chosen == timing::late;
}

std::size_t draw_below(std::size_t count) { return source() * count >> 32; }

}  // namespace emulator
