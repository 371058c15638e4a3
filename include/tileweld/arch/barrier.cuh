// Synchronisation inside a block: named barriers, and Hopper's mbarriers, which also count bytes in flight.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Waits for `threads` arrivals at barrier `id`, from 1 to 15; __syncthreads uses 0.
TILEWELD_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// The same for warps that wait at different places in the code, which `bar.sync` does not allow.
TILEWELD_DEVICE void meet_threads(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts towards `sync_threads` without waiting.
TILEWELD_DEVICE void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Orders this thread's plain accesses to shared memory before later ones by TMA or wgmma. Every writing thread calls
/// it, before the barrier.
TILEWELD_DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Publishes `mbarrier::init` to TMA and to the cluster. A block or cluster barrier follows it.
TILEWELD_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Lives in shared memory. A phase completes once all its arrivals, and all the bytes that they announced, are in.
class mbarrier {
 public:
  TILEWELD_DEVICE std::uint32_t address() const { return shared_address(&state_); }

  TILEWELD_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  TILEWELD_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  TILEWELD_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Arrives at the same barrier in block `rank` of the cluster. It frees a buffer; it does not publish plain stores.
  TILEWELD_DEVICE void arrive_in_block(int rank) {
    asm volatile(
        "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  /// Waits for the end of the phase with this parity; the first has parity 0. On a new barrier, 1 passes at once.
  TILEWELD_DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  std::uint64_t state_;
};

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
