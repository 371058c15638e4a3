// cp.async: one thread's copies from global to shared memory, past its registers.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Copies the first `valid_bytes` of 4, 8 or 16 aligned bytes, and writes zeros for the rest.
template <int Bytes = 16>
TILEWELD_DEVICE void copy_async(std::uint32_t to, const void* from, int valid_bytes = Bytes) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid_bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes), "r"(valid_bytes)
                 : "memory");
  }
}

/// Closes a group of this thread's copies.
TILEWELD_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's groups are in flight.
template <int Pending = 0>
TILEWELD_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

TILEWELD_DEVICE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

/// `copy_async` of 16 bytes, or nothing. It brings the rest of the 128-byte line to L2.
///
/// It takes no cache policy: ptxas 13.0 turns that, with a uniform part in `to`, into an illegal instruction.
TILEWELD_DEVICE void copy_async_if(bool wanted, std::uint32_t to, const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(to),
               "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
