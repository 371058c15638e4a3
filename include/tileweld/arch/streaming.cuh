// Global accesses that say what L1 should keep: data that passes once must not evict data that every block rereads.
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

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
