// The twin of global accesses with a hint for L1. Their vector types let UBSan check the alignment.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline void load_once(std::uint32_t (&to)[4], const void* from) {
  const uint4 words = *static_cast<const uint4*>(from);
  std::memcpy(to, &words, sizeof words);
}

inline void load_and_keep(std::uint32_t (&to)[4], const void* from) { load_once(to, from); }

template <int Words>
void store_once(void* to, const std::uint32_t (&from)[Words]) {
  struct alignas(sizeof from) vector {
    std::uint32_t words[Words];
  };
  *static_cast<vector*>(to) = emulator::bit_cast<vector>(from);
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
