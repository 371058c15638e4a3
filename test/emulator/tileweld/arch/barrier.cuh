// The twin of named barriers, mbarriers and proxy fences.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline void sync_threads(int id, int threads) { emulator::arrive_at_barrier(id, threads, true); }
inline void meet_threads(int id, int threads) { sync_threads(id, threads); }
inline void arrive_threads(int id, int threads) { emulator::arrive_at_barrier(id, threads, false); }

using emulator::fence_async_shared;
inline void fence_barrier_init() { emulator::require_sm90("fence.mbarrier_init"); }

class mbarrier {
 public:
  std::uint32_t address() const { return shared_address(&state_); }
  void init(int arrivals) { emulator::mbarrier_init(address(), arrivals); }
  void arrive() { emulator::mbarrier_arrive(address()); }
  void arrive_expecting(int bytes) { emulator::mbarrier_arrive(address(), bytes); }
  void arrive_in_block(int rank) { emulator::mbarrier_arrive(emulator::address_in_block(address(), rank)); }
  void wait(int parity) { emulator::mbarrier_wait(address(), parity); }

 private:
  std::uint64_t state_;
};

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
