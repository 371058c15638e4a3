// Hopper's copy engine. One thread issues a copy; loads complete on an mbarrier, stores in bulk groups.
#pragma once

#include <cuda.h>

#include <tileweld/arch/barrier.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// How long L2 should keep the lines that a copy touches. The values are what `createpolicy` gives for a fraction of 1.
enum class cache_policy : std::uint64_t {
  normal = 0x1000000000000000,
  evict_first = 0x12f0000000000000,
};

// Issues `cp.async.bulk.tensor` at the rank of `at`. The five operands that precede the coordinates are fixed, so one
// list of names serves every form. The instruction takes its coordinates innermost first.
#define TILEWELD_TMA_AT(rank, names, opcode, before, after, ...)                                                \
  asm volatile(opcode "." #rank "d." before " [%0, {" names "}]" after ";" ::"l"(&map), "r"(tile), "r"(signal), \
               "h"(blocks), "l"(static_cast<std::uint64_t>(policy)), __VA_ARGS__                                \
               : "memory")
#define TILEWELD_TMA(opcode, before, after)                                                                           \
  static_assert(Rank >= 2 && Rank <= 5);                                                                              \
  if constexpr (Rank == 2) TILEWELD_TMA_AT(2, "%5,%6", opcode, before, after, "r"(at[1]), "r"(at[0]));                \
  if constexpr (Rank == 3) TILEWELD_TMA_AT(3, "%5,%6,%7", opcode, before, after, "r"(at[2]), "r"(at[1]), "r"(at[0])); \
  if constexpr (Rank == 4)                                                                                            \
    TILEWELD_TMA_AT(4, "%5,%6,%7,%8", opcode, before, after, "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]));         \
  if constexpr (Rank == 5)                                                                                            \
  TILEWELD_TMA_AT(5, "%5,%6,%7,%8,%9", opcode, before, after, "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]),         \
                  "r"(at[0]))

/// Loads the box that starts at `at`, outermost axis first. `map` is a `__grid_constant__` parameter. The box may reach
/// outside the tensor, but its innermost start must be a multiple of 16 bytes.
template <int Rank>
TILEWELD_DEVICE void tma_load(std::uint32_t tile, const CUtensorMap& map, const int (&at)[Rank], mbarrier& full,
                              cache_policy policy = cache_policy::normal) {
  const std::uint32_t signal = full.address();
  constexpr std::uint16_t blocks = 0;
  TILEWELD_TMA("cp.async.bulk.tensor", "shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%1],",
               ", [%2], %4");
}

/// `tma_load` into the same tile and barrier of every block whose bit is set in `blocks`.
template <int Rank>
TILEWELD_DEVICE void tma_load_multicast(std::uint32_t tile, const CUtensorMap& map, const int (&at)[Rank],
                                        mbarrier& full, std::uint16_t blocks,
                                        cache_policy policy = cache_policy::normal) {
  const std::uint32_t signal = full.address();
  TILEWELD_TMA("cp.async.bulk.tensor",
               "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%1],",
               ", [%2], %3, %4");
}

/// Stores a box, whose start must not be negative.
template <int Rank>
TILEWELD_DEVICE void tma_store(const CUtensorMap& map, const int (&at)[Rank], std::uint32_t tile,
                               cache_policy policy = cache_policy::normal) {
  constexpr std::uint32_t signal = 0;
  constexpr std::uint16_t blocks = 0;
  TILEWELD_TMA("cp.async.bulk.tensor", "global.shared::cta.bulk_group.L2::cache_hint", ", [%1], %4");
}

/// Calls a box to L2.
template <int Rank>
TILEWELD_DEVICE void tma_prefetch(const CUtensorMap& map, const int (&at)[Rank]) {
  constexpr std::uint32_t tile = 0;
  constexpr std::uint32_t signal = 0;
  constexpr std::uint16_t blocks = 0;
  constexpr cache_policy policy = cache_policy::normal;
  TILEWELD_TMA("cp.async.bulk.prefetch.tensor", "L2.global", "");
}

#undef TILEWELD_TMA
#undef TILEWELD_TMA_AT

TILEWELD_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Contiguous copies. Addresses and sizes are multiples of 16 bytes.
TILEWELD_DEVICE void bulk_load(std::uint32_t to, const void* from, int bytes, mbarrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(full.address())
               : "memory");
}

TILEWELD_DEVICE void bulk_prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

/// Closes a group of this thread's stores.
TILEWELD_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but `Pending` of this thread's groups have read their shared memory, which is then free.
template <int Pending = 0>
TILEWELD_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// Waits until all but `Pending` of this thread's groups are written.
template <int Pending = 0>
TILEWELD_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Orders the global memory that this thread has written or acquired before its later TMA loads. Hopper.
TILEWELD_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
