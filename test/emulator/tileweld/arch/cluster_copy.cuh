// The twin of copies between blocks, and of their light barrier.
#pragma once

#include <tileweld/arch/cluster.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline void cluster_arrive_relaxed() { cluster_arrive(); }

inline void copy_to_block(std::uint32_t place, int bytes, std::uint32_t barrier, int rank) {
  emulator::copy_between_blocks(address_in_block(place, rank), place, bytes, address_in_block(barrier, rank));
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
