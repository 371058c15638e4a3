// Single-instruction arithmetic that C++ has no name for.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/core/element.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Good to 11 bits: keep it out of the fp32 mode.
TILEWELD_DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Good to 22 bits.
TILEWELD_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Good to 23 bits.
TILEWELD_DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The larger of two, or NaN if either is, where fmaxf would drop it.
TILEWELD_DEVICE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// The largest of the whole warp's magnitudes, in every lane. They are ordered as their bits are.
TILEWELD_DEVICE float warp_amax(float magnitude) {
  std::uint32_t bits = __float_as_uint(magnitude);
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(bits));
  return __uint_as_float(bits);
}

/// Rounds to tf32. The tensor cores truncate the bits that this clears.
TILEWELD_DEVICE std::uint32_t round_to_tf32(float x) {
  std::uint32_t bits = 0;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

/// Two floats rounded to a 16-bit type, `low` at the lower address.
template <class T>
TILEWELD_DEVICE std::uint32_t pack(float low, float high) {
  static_assert(is_16_bit<T>);
  std::uint32_t pair = 0;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// `pack` of the two ReLUs, at no extra cost. NaN stays NaN.
template <class T>
TILEWELD_DEVICE std::uint32_t pack_relu(float low, float high) {
  static_assert(is_16_bit<T>);
  std::uint32_t pair = 0;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
TILEWELD_DEVICE float2 unpack(std::uint32_t pair) {
  static_assert(is_16_bit<T>);
  if constexpr (std::is_same_v<T, __half>) {
    float2 both;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(both.x), "=f"(both.y)
        : "r"(pair));
    return both;
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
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
