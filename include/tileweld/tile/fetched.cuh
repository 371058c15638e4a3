// A load whose result is not needed yet.
#pragma once

#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// Elements as they were loaded. Nothing waits for whole words, where 16-bit items would be taken apart at once.
template <class T, int Count>
struct fetched_vector {
  vector<std::uint32_t, Count * sizeof(T) / sizeof(std::uint32_t)> words;

  TILEWELD_DEVICE static fetched_vector from(const T* start) { return *reinterpret_cast<const fetched_vector*>(start); }

  TILEWELD_DEVICE void widen(sum_t<T> (&to)[Count]) const {
    if constexpr (is_16_bit<T>) {
      load_vector(to, reinterpret_cast<const T*>(words.items));
    } else {
      memcpy(to, words.items, sizeof to);
    }
  }
};

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
