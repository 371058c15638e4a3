// A ring of shared-memory stages between a producer and its consumers. Hopper.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/wgmma.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// A role's own place in a ring. Producer and consumers all start from the default.
struct ring_position {
  int stage = 0;
  int parity = 0;

  /// Where a ring of `Stages` stands after so many uses.
  template <unsigned Stages>
  TILEWELD_DEVICE static ring_position after(unsigned uses) {
    return {static_cast<int>(uses % Stages), static_cast<int>(uses / Stages % 2)};
  }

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
///
/// A load from shared memory can still be in flight when a later arrival takes effect, even past a block barrier, and
/// TMA would then overwrite what it is about to read. So every release first ends the reads, and the barriers that it
/// arrives at are private.
template <int Stages>
class ring {
 public:
  arch::mbarrier full[Stages];

  /// By one thread, before a block or cluster barrier. The counts are arrivals for each use of a stage.
  TILEWELD_DEVICE void init(int producers, int consumers) {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(producers);
      empty_[stage].init(consumers);
    }
    arch::fence_barrier_init();
  }

  TILEWELD_DEVICE void wait_until_free(ring_position at) { empty_[at.stage].wait(at.parity ^ 1); }

  /// Waits until the stage is free and announces `bytes`; the loads complete on the barrier that it returns.
  TILEWELD_DEVICE arch::mbarrier& acquire(ring_position at, int bytes) {
    wait_until_free(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  TILEWELD_DEVICE void wait(ring_position at) { full[at.stage].wait(at.parity); }

  /// By each thread that read the stage; each is one arrival.
  TILEWELD_DEVICE void release(ring_position at) {
    arch::fence_async_shared();
    empty_[at.stage].arrive();
  }

  /// By a whole warp, which is one arrival: in this block, or in each of the cluster's first `blocks` blocks.
  template <class... Blocks>
  TILEWELD_DEVICE void release_as_warp(ring_position at, Blocks... blocks) {
    arch::fence_async_shared();
    __syncwarp();
    arrive_as_warp(at, blocks...);
  }

  /// The same by a warp whose only reads were `wgmma`s, before its last `Pending` groups. Waiting for those takes the
  /// place of the fence, which costs a mainloop some 5%.
  template <int Pending, class... Blocks>
  TILEWELD_DEVICE void release_after_wgmma(ring_position at, Blocks... blocks) {
    arch::wgmma_wait<Pending>();
    arrive_as_warp(at, blocks...);
  }

 private:
  TILEWELD_DEVICE void arrive_as_warp(ring_position at) {
    if (arch::elect_one()) empty_[at.stage].arrive();
  }

  TILEWELD_DEVICE void arrive_as_warp(ring_position at, int blocks) {
    if (arch::lane_index() < blocks) empty_[at.stage].arrive_in_block(arch::lane_index());
  }

  arch::mbarrier empty_[Stages];
};

struct do_nothing {
  template <class... Arguments>
  TILEWELD_DEVICE void operator()(const Arguments&... /*unused*/) const {}
};

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
