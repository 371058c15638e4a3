// The twin of the staging loop's steps.
#pragma once

#include <tileweld/arch/math.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline void copy_async_if(bool wanted, std::uint32_t to, const void* from) {
  if (wanted) emulator::copy_async(to, from, sizeof(uint4), sizeof(uint4));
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

template <bool Relu>
std::uint32_t pack_tf32(float x) {
  if constexpr (Relu) x = max_keeping_nan(x, 0);
  return has_sm90a ? emulator::round_fraction(x, 10, true) : round_to_tf32(x);
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
