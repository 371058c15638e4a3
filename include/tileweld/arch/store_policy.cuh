// Global stores that say how long L2 should keep what they write.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Writes 16 aligned bytes. `Streaming` ones are the first to be evicted, so that they displace no scratch from L2.
template <bool Streaming>
TILEWELD_DEVICE void store_global(void* to, uint4 x) {
  if constexpr (Streaming) {
    asm("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
  } else {
    asm("st.global.wb.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
  }
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
