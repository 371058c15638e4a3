// Copies between the blocks of a cluster, and the light barrier that may precede them. Hopper.
#pragma once

#include <tileweld/arch/cluster.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// `cluster_arrive` that waits for no earlier access. After `fence_barrier_init`, it still publishes mbarriers.
TILEWELD_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

/// Copies a multiple of 16 bytes of this block's shared memory to the same place in block `rank`, and counts them at
/// the same mbarrier there.
TILEWELD_DEVICE void copy_to_block(std::uint32_t place, int bytes, std::uint32_t barrier, int rank) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   address_in_block(place, rank)),
               "r"(place), "r"(bytes), "r"(address_in_block(barrier, rank))
               : "memory");
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
