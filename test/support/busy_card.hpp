// The check that finds races: a call must give a quiet card's bits while other streams keep the card busy.
#pragma once

#include "support/testing.hpp"

namespace support {

struct busy_call {
  /// May start with `set_weights`, which puts the packers under the same test.
  enqueue_function run;
  /// What alternates between two sets of values, so that stale data shows. It may include the weights that `run` sets.
  std::vector<footprint> inputs;
  std::vector<footprint> outputs;
};

/// Makes the call TILEWELD_BUSY_REPEATS times, 2000 by default, beside copies and GEMMs. The kernel that writes the
/// inputs lets the call's first one start early, so a read above `wait_for_previous_grid` shows too. The call must also
/// work in green contexts of 2 and 8 multiprocessors.
void require_steady_on_busy_card(const busy_call& call);

}  // namespace support
