// Hopper's clusters: blocks that run together and write each other's shared memory.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

TILEWELD_DEVICE int cluster_rank() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread of the cluster takes part. A block must not exit while another may still access its shared memory.
TILEWELD_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
TILEWELD_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
TILEWELD_DEVICE void sync_cluster() {
  cluster_arrive();
  cluster_wait();
}

/// Where a shared address of this block lies in block `rank`. Offsets can be added to the result.
TILEWELD_DEVICE std::uint32_t address_in_block(std::uint32_t local, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(local) : "r"(rank));
  return local;
}

// Stores into a block of the cluster, and counts the bytes at an mbarrier there. Both come from `address_in_block`.
TILEWELD_DEVICE void store_async(std::uint32_t to, std::uint32_t value, std::uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to), "r"(value),
               "r"(barrier)
               : "memory");
}

TILEWELD_DEVICE void store_async(std::uint32_t to, uint2 value, std::uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1,%2}, [%3];" ::"r"(to),
               "r"(value.x), "r"(value.y), "r"(barrier)
               : "memory");
}

TILEWELD_DEVICE void store_async(std::uint32_t to, uint4 value, std::uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(barrier)
               : "memory");
}

/// `mbarrier::arrive_expecting` at a barrier from `address_in_block`.
TILEWELD_DEVICE void announce_to_block(std::uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Copies `bytes` of this block's shared memory to the same place in block `rank`, and counts them at a barrier there.
/// The address and the size are multiples of 16.
TILEWELD_DEVICE void mirror_to_block(std::uint32_t local, int bytes, int rank, std::uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   address_in_block(local, rank)),
               "r"(local), "r"(bytes), "r"(barrier)
               : "memory");
}

/// `cluster_arrive` that waits for no earlier access. After `fence_barrier_init`, it still publishes mbarriers.
TILEWELD_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
