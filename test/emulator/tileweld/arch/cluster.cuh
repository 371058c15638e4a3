// The twin of clusters.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

using emulator::address_in_block, emulator::cluster_arrive, emulator::cluster_rank, emulator::cluster_wait;

inline void sync_cluster() {
  cluster_arrive();
  cluster_wait();
}

inline void store_async(std::uint32_t to, std::uint32_t value, std::uint32_t barrier) {
  emulator::store_async(to, {value, 0, 0, 0}, sizeof value, barrier);
}

inline void store_async(std::uint32_t to, uint2 value, std::uint32_t barrier) {
  emulator::store_async(to, {value.x, value.y, 0, 0}, sizeof value, barrier);
}

inline void store_async(std::uint32_t to, uint4 value, std::uint32_t barrier) {
  emulator::store_async(to, value, sizeof value, barrier);
}

inline void announce_to_block(std::uint32_t barrier, int bytes) { emulator::mbarrier_arrive(barrier, bytes); }

inline void mirror_to_block(std::uint32_t local, int bytes, int rank, std::uint32_t barrier) {
  emulator::copy_between_blocks(address_in_block(local, rank), local, bytes, barrier);
}

inline void cluster_arrive_relaxed() { cluster_arrive(); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
