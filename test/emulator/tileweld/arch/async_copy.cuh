// The twin of cp.async.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

template <int Bytes = 16>
void copy_async(std::uint32_t to, const void* from, int valid_bytes = Bytes) {
  emulator::copy_async(to, from, Bytes, valid_bytes);
}

using emulator::commit_copies;

template <int Pending = 0>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

inline void prefetch_to_l2(const void* /*from*/) {}

inline void copy_async_if(bool wanted, std::uint32_t to, const void* from) {
  if (wanted) emulator::copy_async(to, from, sizeof(uint4), sizeof(uint4));
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
