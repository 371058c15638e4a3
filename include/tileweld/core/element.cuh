// The element types that a tensor may have, and conversions between them that need no operator of __half.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <tileweld/core/config.cuh>

#include <type_traits>

TILEWELD_BEGIN_NAMESPACE

/// An element type as a run-time value. Later releases may append types.
enum class element_type { float32, float16, bfloat16, float64, boolean, uint8, int32, int64 };

TILEWELD_HOST_DEVICE constexpr int size_of(element_type type) {
  switch (type) {
    case element_type::boolean:
    case element_type::uint8:
      return 1;
    case element_type::float16:
    case element_type::bfloat16:
      return 2;
    case element_type::float32:
    case element_type::int32:
      return 4;
    default:
      return 8;
  }
}

constexpr const char* name_of(element_type type) {
  constexpr const char* names[] = {"float32", "float16", "bfloat16", "float64", "bool", "uint8", "int32", "int64"};
  return type >= element_type::float32 && type <= element_type::int64 ? names[static_cast<int>(type)] : "no known type";
}

namespace detail {

template <class T>
TILEWELD_HOST_DEVICE constexpr element_type find_element_type() {
  if constexpr (std::is_same_v<T, float>) {
    return element_type::float32;
  } else if constexpr (std::is_same_v<T, __half>) {
    return element_type::float16;
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return element_type::bfloat16;
  } else if constexpr (std::is_same_v<T, double>) {
    return element_type::float64;
  } else if constexpr (std::is_same_v<T, bool>) {
    return element_type::boolean;
  } else if constexpr (std::is_same_v<T, std::uint8_t>) {
    return element_type::uint8;
  } else {
    static_assert(std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4,
                  "a tensor holds float, __half, __nv_bfloat16, double, bool, uint8_t, int32_t or int64_t");
    return sizeof(T) == 4 ? element_type::int32 : element_type::int64;
  }
}

}  // namespace detail

template <class T>
inline constexpr element_type element_type_of = detail::find_element_type<std::remove_cv_t<T>>();

namespace detail {

template <class T>
inline constexpr bool is_16_bit = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

/// The types that an operator can be instantiated for.
template <class T>
inline constexpr bool is_real = is_16_bit<T> || std::is_same_v<T, float> || std::is_same_v<T, double>;

/// The type in which sums of T are kept.
template <class T>
using sum_t = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Rounds to nearest. It goes through intrinsics because PyTorch's build flags remove the 16-bit types' conversions.
template <class To, class From>
TILEWELD_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, __half>) {
    return convert<To>(__half2float(value));
  } else if constexpr (std::is_same_v<From, __nv_bfloat16>) {
    return convert<To>(__bfloat162float(value));
  } else if constexpr (std::is_same_v<To, __half>) {
    return __float2half_rn(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, __nv_bfloat16>) {
    return __float2bfloat16_rn(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

template <class To>
TILEWELD_HOST_DEVICE To load_element(const void* data, element_type type, index_t at) {
  switch (type) {
    case element_type::float32:
      return convert<To>(static_cast<const float*>(data)[at]);
    case element_type::float16:
      return convert<To>(static_cast<const __half*>(data)[at]);
    case element_type::bfloat16:
      return convert<To>(static_cast<const __nv_bfloat16*>(data)[at]);
    case element_type::float64:
      return convert<To>(static_cast<const double*>(data)[at]);
    case element_type::int32:
      return convert<To>(static_cast<const std::int32_t*>(data)[at]);
    case element_type::int64:
      return convert<To>(static_cast<const std::int64_t*>(data)[at]);
    default:
      return convert<To>(static_cast<const std::uint8_t*>(data)[at]);
  }
}

template <class From>
TILEWELD_HOST_DEVICE void store_element(void* data, element_type type, index_t at, From value) {
  switch (type) {
    case element_type::float32:
      static_cast<float*>(data)[at] = convert<float>(value);
      break;
    case element_type::float16:
      static_cast<__half*>(data)[at] = convert<__half>(value);
      break;
    case element_type::bfloat16:
      static_cast<__nv_bfloat16*>(data)[at] = convert<__nv_bfloat16>(value);
      break;
    case element_type::float64:
      static_cast<double*>(data)[at] = convert<double>(value);
      break;
    case element_type::boolean:
      static_cast<bool*>(data)[at] = convert<float>(value) != 0;
      break;
    case element_type::uint8:
      static_cast<std::uint8_t*>(data)[at] = convert<std::uint8_t>(value);
      break;
    case element_type::int32:
      static_cast<std::int32_t*>(data)[at] = convert<std::int32_t>(value);
      break;
    case element_type::int64:
      static_cast<std::int64_t*>(data)[at] = convert<std::int64_t>(value);
      break;
  }
}

}  // namespace detail
TILEWELD_END_NAMESPACE
