// The card's narrow floating types.
#include <immintrin.h>

#include <cmath>

#include "emulator/instructions.hpp"

namespace emulator {

u32 round_fraction(float value, int kept, bool to_even) {
  const u32 bits = bit_cast<u32>(value);
  const u32 unit = 1U << (23 - kept);
  const u32 half = unit / 2 - (to_even && (bits & unit) == 0 ? 1 : 0);
  return (std::isnan(value) ? 0x7fffffff : bits + half) & -unit;
}

std::uint16_t narrow(format type, float value) {
  if (type == format::bf16) return round_fraction(value, 7, true) >> 16;
  return std::isnan(value) ? 0x7fff : _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

float widen(format type, std::uint16_t bits) {
  return type == format::f16 ? _cvtsh_ss(bits) : bit_cast<float>(u32{bits} << 16);
}

u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  const auto half_at = [&](int shift) -> u32 {
    const auto of = [&](u32 pair) -> double { return widen(format::f16, pair >> shift); };
    // On the way through float, the last bit stands for all that are cut off, so the second rounding is right.
    constexpr u64 cut = (u64{1} << 29) - 1;
    const u64 exact = bit_cast<u64>(of(a) * of(b) + of(c));
    const u64 sticky = (exact & cut) == 0 ? exact : (exact & ~cut) | (cut + 1);
    return narrow(format::f16, static_cast<float>(bit_cast<double>(sticky)));
  };
  return half_at(0) | half_at(16) << 16;
}

}  // namespace emulator
