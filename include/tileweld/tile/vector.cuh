// Neighbouring elements moved by one instruction.
#pragma once

#include <tileweld/arch/math.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

inline constexpr int vector_bytes = 16;

template <class T>
inline constexpr int vector_length = vector_bytes / static_cast<int>(sizeof(T));

template <class T, int Count>
struct alignas(least<std::size_t>(sizeof(T) * Count, vector_bytes)) vector {
  T items[Count];
};

/// Reads and widens `Count` elements, a power of two. The address is aligned to their size, or to 16 bytes.
template <class T, int Count>
TILEWELD_DEVICE void load_vector(sum_t<T> (&to)[Count], const T* from) {
  if constexpr (is_16_bit<T> && Count > 1) {
    const auto pairs = *reinterpret_cast<const vector<std::uint32_t, Count / 2>*>(from);
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const float2 pair = arch::unpack<T>(pairs.items[i / 2]);
      to[i] = pair.x;
      to[i + 1] = pair.y;
    }
  } else {
    const auto loaded = *reinterpret_cast<const vector<T, Count>*>(from);
#pragma unroll
    for (int i = 0; i < Count; ++i) to[i] = convert<sum_t<T>>(loaded.items[i]);
  }
}

/// Rounds and writes `Count` elements, under the same rule.
template <class T, int Count>
TILEWELD_DEVICE void store_vector(T* to, const sum_t<T> (&from)[Count]) {
  if constexpr (is_16_bit<T> && Count > 1) {
    vector<std::uint32_t, Count / 2> pairs;
#pragma unroll
    for (int i = 0; i < Count; i += 2) pairs.items[i / 2] = arch::pack<T>(from[i], from[i + 1]);
    *reinterpret_cast<decltype(pairs)*>(to) = pairs;
  } else {
    vector<T, Count> rounded;
#pragma unroll
    for (int i = 0; i < Count; ++i) rounded.items[i] = convert<T>(from[i]);
    *reinterpret_cast<decltype(rounded)*>(to) = rounded;
  }
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
