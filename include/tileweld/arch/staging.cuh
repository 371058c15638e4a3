// Steps of a loop that stages operands in shared memory, each in the fewest instructions.
#pragma once

#include <tileweld/arch/math.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// `copy_async` of 16 bytes, or nothing. It brings the rest of the 128-byte line to L2.
///
/// It takes no cache policy: ptxas 13.0 turns that, with a uniform part in `to`, into an illegal instruction.
TILEWELD_DEVICE void copy_async_if(bool wanted, std::uint32_t to, const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(to),
               "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
}

/// A global address `count` times `bytes` further on, in one instruction.
template <class T>
TILEWELD_DEVICE T* add_product(T* start, std::uint32_t bytes, std::uint32_t count) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(start) : "r"(bytes), "r"(count));
  __builtin_assume(__isGlobal(start));
  return start;
}

/// Stores 16 bytes, or zeros: two predicated stores, where C++ would select each word.
TILEWELD_DEVICE void store_shared_or_zero(std::uint32_t to, const uint4& bits, bool keep) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.b32 [%0], {%1,%2,%3,%4};"
      " @!p st.shared.v4.b32 [%0], {0,0,0,0};}" ::"r"(to),
      "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(static_cast<int>(keep))
      : "memory");
}

/// 16 bytes of global memory, or zeros, without a branch.
TILEWELD_DEVICE uint4 load_or_zero(const void* from, bool wanted) {
  uint4 bits{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
               : "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
  return bits;
}

/// Stores 16 bytes in global memory, or nothing. C++ would branch round the arithmetic that makes them too.
TILEWELD_DEVICE void store_if(bool wanted, void* to, const uint4& bits) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1,%2,%3,%4};}" ::"l"(to), "r"(bits.x),
               "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(static_cast<int>(wanted))
               : "memory");
}

/// Four floats in one instruction, even where the compiler would rather read them one by one.
TILEWELD_DEVICE void load_shared(float* to, std::uint32_t from) {
  asm volatile("ld.volatile.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
               : "r"(from)
               : "memory");
}

/// The inverse of `shared_address`.
template <class T>
TILEWELD_DEVICE T* shared_pointer(std::uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// The address of `dynamic_shared`, as a value that the compiler holds on to rather than reading it again from a
/// special register at every use. The whole warp must call it.
TILEWELD_DEVICE std::uint32_t held_shared_address() {
  return __shfl_sync(all_lanes, shared_address(dynamic_shared()), 0);
}

/// Rounds to tf32, after a ReLU if asked. On Hopper that is one instruction, and ties go to even.
template <bool Relu>
TILEWELD_DEVICE std::uint32_t pack_tf32(float x) {
  std::uint32_t bits = 0;
  if constexpr (!has_sm90a) {
    bits = round_to_tf32(Relu ? max_keeping_nan(x, 0) : x);
  } else if constexpr (Relu) {
    asm("cvt.rn.relu.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  } else {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  }
  return bits;
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
