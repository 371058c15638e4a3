// A warp's product of 16 rows by 8, over a chunk of 64 bytes of k.
//
// The order along k is free as long as both operands agree, so a lane's 16 bytes of a row serve two `mma`s as they lie.
#pragma once

#include <tileweld/arch/math.cuh>
#include <tileweld/tile/mma_double.cuh>
#include <tileweld/tile/shapes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// Of floats, the tf32 value or what that leaves. Other words stay as they are.
template <class Operand>
TILEWELD_DEVICE std::uint32_t part_of(std::uint32_t word, bool is_low) {
  if constexpr (!std::is_same_v<Operand, float>) return word;
  const std::uint32_t high = arch::pack_tf32<false>(__uint_as_float(word));
  return is_low ? __float_as_uint(__uint_as_float(word) - __uint_as_float(high)) : high;
}

/// `weights` are the two A operands. Floats that are not split must be rounded there already.
template <class Operand, bool IsSplit>
TILEWELD_DEVICE void multiply_chunk(sum_t<Operand> (&sum)[4], const uint4 (&weights)[2], const uint4& row) {
  if constexpr (std::is_same_v<Operand, double>) {
    double a[2][2];
    double b[2];
    memcpy(a, weights, sizeof a);
    memcpy(b, &row, sizeof b);
    multiply_doubles(sum, a[0][0], a[0][1], b[0]);
    multiply_doubles(sum, a[1][0], a[1][1], b[1]);
  } else {
    const auto add_parts = [&](float (&to)[4], bool low_weights, bool low_row) {
      const auto a = [&](std::uint32_t word) { return IsSplit ? part_of<Operand>(word, low_weights) : word; };
      const auto b = [&](std::uint32_t word) { return part_of<Operand>(word, low_row); };
      arch::mma<Operand>(to, {a(weights[0].x), a(weights[0].y), a(weights[0].z), a(weights[0].w)}, b(row.x), b(row.y));
      arch::mma<Operand>(to, {a(weights[1].x), a(weights[1].y), a(weights[1].z), a(weights[1].w)}, b(row.z), b(row.w));
    };
    if constexpr (IsSplit) {
      float step[4] = {};  // added outside the tensor cores, which would truncate the sum
      add_parts(step, true, false);
      add_parts(step, false, true);
      add_parts(step, false, false);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] += step[i];
    } else {
      add_parts(sum, false, false);
    }
  }
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
