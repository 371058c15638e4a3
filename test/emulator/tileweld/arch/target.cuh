// The twin of the target's facts and a thread's place.
#pragma once

#include <tileweld/core/config.cuh>

#include "emulator/language.hpp"

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline constexpr bool has_sm80 = true;
inline constexpr bool has_sm90 = TILEWELD_EMULATED_ARCH >= 90;
inline constexpr bool has_sm90a = TILEWELD_EMULATED_ARCH == 90;

using emulator::shared_address;

template <class Storage = unsigned char>
Storage* dynamic_shared() {
  return reinterpret_cast<Storage*>(emulator::dynamic_shared());
}

inline int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }
inline int warp_index() { return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0); }
inline int warpgroup_index() { return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warpgroup_size), 0); }

inline bool elect_one() {
  emulator::require_sm90("elect.sync");
  __syncwarp();
  return lane_index() == 0;
}

template <int Count>
void release_registers() {
  if constexpr (!has_sm90a) return;
  emulator::require_hopper("setmaxnreg");
  __syncwarp();
}

template <int Count>
void claim_registers() {
  release_registers<Count>();
}

inline int fresh_thread_index() { return static_cast<int>(threadIdx.x); }
inline unsigned fresh_block_index() { return blockIdx.x; }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
