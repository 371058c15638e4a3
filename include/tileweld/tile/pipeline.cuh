// A ring of shared-memory stages between a producer and its consumers. Hopper.
#pragma once

#include <tileweld/arch/barrier.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// A role's own place in a ring. Producer and consumers all start from the default.
struct ring_position {
  int stage = 0;
  int parity = 0;

  TILEWELD_DEVICE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

/// The barriers of a ring of at most `Stages` stages; it lives in shared memory.
///
///     producer: tma_load(..., ring.acquire(at, bytes));        at.advance(stages);
///     consumer: ring.wait(at);  ...read...  ring.release(at);  at.advance(stages);
template <int Stages>
struct ring {
  arch::mbarrier full[Stages];
  arch::mbarrier empty[Stages];

  /// By one thread, before a block or cluster barrier. The counts are arrivals for each use of a stage.
  TILEWELD_DEVICE void init(int producers, int consumers) {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers);
    }
    arch::fence_barrier_init();
  }

  TILEWELD_DEVICE void wait_until_free(ring_position at) { empty[at.stage].wait(at.parity ^ 1); }

  /// Waits until the stage is free and announces `bytes`; the loads complete on the barrier that it returns.
  TILEWELD_DEVICE arch::mbarrier& acquire(ring_position at, int bytes) {
    wait_until_free(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  TILEWELD_DEVICE void wait(ring_position at) { full[at.stage].wait(at.parity); }
  TILEWELD_DEVICE void release(ring_position at) { empty[at.stage].arrive(); }
};

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
