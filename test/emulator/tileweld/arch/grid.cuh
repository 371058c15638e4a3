// The twin of synchronisation between blocks and between launches.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

using emulator::let_next_grid_start;
using emulator::wait_for_previous_grid;

inline unsigned load_acquire(const unsigned* counter) {
  emulator::give_way("a counter in global memory");
  return *counter;
}

inline void store_release(unsigned* counter, unsigned value) { emulator::replace(counter, value); }
inline void add_release(unsigned* counter, unsigned value) { atomicAdd(counter, value); }

inline void store_relaxed(std::uint32_t* to, std::uint32_t word) { emulator::replace(to, word); }

template <int Words>
void load_relaxed(std::uint32_t (&to)[Words], const std::uint32_t* from) {
  std::memcpy(to, from, sizeof to);
}

inline void keep_waiting() { emulator::give_way("words in global memory"); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
