// The twin of bulk copies between blocks.
#pragma once

#include <tileweld/arch/cluster.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline void announce_to_block(std::uint32_t barrier, int bytes) { emulator::mbarrier_arrive(barrier, bytes); }

inline void mirror_to_block(std::uint32_t local, int bytes, int rank, std::uint32_t barrier) {
  emulator::copy_between_blocks(address_in_block(local, rank), local, bytes, barrier);
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
