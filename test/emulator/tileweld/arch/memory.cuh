// The twins of the loads and stores with a cache policy or a predicate.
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

template <bool Streaming>
void store_global(void* to, uint4 x) {
  *static_cast<uint4*>(to) = x;
}

inline void discard_line(void* start) {
  struct alignas(cache_line_bytes) line {
    unsigned char bytes[cache_line_bytes];
  } undefined{};
  std::memset(&undefined, 0xFF, sizeof undefined);
  *static_cast<line*>(start) = undefined;
}

inline void add_to_global(void* to, float4 x) {
  const auto flushed = [](float value) { return std::isnormal(value) || !std::isfinite(value) ? value : value * 0; };
  const auto add = [&](float a, float b) { return flushed(flushed(a) + flushed(b)); };
  float4& sum = *static_cast<float4*>(to);
  sum = {add(sum.x, x.x), add(sum.y, x.y), add(sum.z, x.z), add(sum.w, x.w)};
}

template <class T>
T* add_product(T* start, std::uint32_t bytes, std::uint32_t count) {
  const auto* first = reinterpret_cast<const char*>(start);
  return reinterpret_cast<T*>(const_cast<char*>(first) + std::uint64_t{bytes} * count);
}

template <class T>
T* shared_pointer(std::uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

inline void store_shared_or_zero(std::uint32_t to, const uint4& bits, bool keep) {
  *shared_pointer<uint4>(to) = keep ? bits : uint4{};
}

inline uint4 load_or_zero(const void* from, bool wanted) { return wanted ? *static_cast<const uint4*>(from) : uint4{}; }

inline void store_if(bool wanted, void* to, const uint4& bits) {
  if (wanted) *static_cast<uint4*>(to) = bits;
}

inline void load_shared(float* to, std::uint32_t from) {
  const float4 values = *shared_pointer<float4>(from);
  std::memcpy(to, &values, sizeof values);
}

inline std::uint32_t held_shared_address() { return __shfl_sync(all_lanes, shared_address(dynamic_shared()), 0); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
