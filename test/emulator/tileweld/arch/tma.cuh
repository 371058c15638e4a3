// The twin of Hopper's copy engine.
#pragma once

#include <tileweld/arch/barrier.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

enum class cache_policy { normal, evict_first };

template <int Rank>
void tma_load(std::uint32_t tile, const CUtensorMap& map, const int (&at)[Rank], mbarrier& full,
              cache_policy /*policy*/ = {}) {
  emulator::tensor_load(tile, map, at, Rank, full.address());
}

template <int Rank>
void tma_load_multicast(std::uint32_t tile, const CUtensorMap& map, const int (&at)[Rank], mbarrier& full,
                        std::uint16_t blocks, cache_policy /*policy*/ = {}) {
  using emulator::address_in_block;
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) == 0) continue;
    emulator::tensor_load(address_in_block(tile, rank), map, at, Rank, address_in_block(full.address(), rank));
  }
}

template <int Rank>
void tma_store(const CUtensorMap& map, const int (&at)[Rank], std::uint32_t tile, cache_policy /*policy*/ = {}) {
  emulator::tensor_store(map, at, Rank, tile);
}

template <int Rank>
void tma_prefetch(const CUtensorMap& /*map*/, const int (& /*at*/)[Rank]) {
  emulator::require_sm90("cp.async.bulk.prefetch.tensor");
}

inline void prefetch_tensor_map(const CUtensorMap& /*map*/) { emulator::require_sm90("prefetch.tensormap"); }

inline void bulk_load(std::uint32_t to, const void* from, int bytes, mbarrier& full) {
  emulator::bulk_load(to, from, bytes, full.address());
}

inline void bulk_prefetch_to_l2(const void* from, int bytes) { emulator::bulk_prefetch(from, bytes); }

using emulator::commit_stores;

template <int Pending = 0>
void wait_for_store_reads() {
  emulator::wait_for_stores(Pending, true);
}

template <int Pending = 0>
void wait_for_stores() {
  emulator::wait_for_stores(Pending, false);
}

inline void fence_async_global() { emulator::require_sm90("fence.proxy.async"); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
