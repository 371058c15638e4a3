// The twin of synchronisation between blocks. Launches never overlap here.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline void wait_for_previous_grid() {}
inline void let_next_grid_start() {}

inline unsigned load_acquire(const unsigned* counter) {
  emulator::give_way("a counter in global memory");
  return *counter;
}

inline void store_release(unsigned* counter, unsigned value) { emulator::replace(counter, value); }
inline void add_release(unsigned* counter, unsigned value) { atomicAdd(counter, value); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
