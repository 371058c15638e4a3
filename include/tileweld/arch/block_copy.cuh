// Bulk copies between the shared memories of a cluster's blocks. Hopper.
#pragma once

#include <tileweld/arch/cluster.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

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

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
