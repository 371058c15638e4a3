// Loads and stores that C++ cannot express: those that say what a cache should keep, and predicated ones.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Reads 16 aligned bytes that are not needed again.
TILEWELD_DEVICE void load_once(std::uint32_t (&to)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from)
               : "memory");
}

/// Reads 16 aligned bytes that other blocks will read too.
TILEWELD_DEVICE void load_and_keep(std::uint32_t (&to)[4], const void* from) {
  asm volatile("ld.global.L1::evict_last.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from)
               : "memory");
}

/// Writes 4, 8 or 16 aligned bytes that this kernel does not read back.
template <int Words>
TILEWELD_DEVICE void store_once(void* to, const std::uint32_t (&from)[Words]) {
  static_assert(Words == 1 || Words == 2 || Words == 4);
  if constexpr (Words == 1) {
    asm volatile("st.global.L1::no_allocate.u32 [%0], %1;" ::"l"(to), "r"(from[0]));
  } else if constexpr (Words == 2) {
    asm volatile("st.global.L1::no_allocate.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(from[0]), "r"(from[1]));
  } else {
    asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(from[0]), "r"(from[1]),
                 "r"(from[2]), "r"(from[3]));
  }
}

/// Writes 16 aligned bytes. `Streaming` ones are the first to be evicted, so that they displace no scratch from L2.
template <bool Streaming>
TILEWELD_DEVICE void store_global(void* to, uint4 x) {
  if constexpr (Streaming) {
    asm("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
  } else {
    asm("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
  }
}

/// Leaves an aligned cache line undefined until it is written again, so that L2 need not write it back.
TILEWELD_DEVICE void discard_line(void* start) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(start) : "memory"); }

/// Adds to four aligned floats of global memory, in L2 and without waiting. Subnormals count as zeros.
TILEWELD_DEVICE void add_to_global(void* to, float4 x) {
  if constexpr (has_sm90) {
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
                 : "memory");
  } else {
    asm volatile(
        "red.global.add.f32 [%0], %1; red.global.add.f32 [%0+4], %2;"
        " red.global.add.f32 [%0+8], %3; red.global.add.f32 [%0+12], %4;" ::"l"(to),
        "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
        : "memory");
  }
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

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
