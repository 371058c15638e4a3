// The throughput kernel's way from a layer's sums through the fast SiLU to the next layer's operands.
//
// A branch ahead of the activations would leave the special-function units idle, and amaxes behind them the tensor
// cores. But the sums outlast the operands' making. So their extremes are found meanwhile, and give the scales; and
// where they show a shut unit, the warp makes its operands again.
#pragma once

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/ode/kernels/warpgroup_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Of the inputs that a thread holds of one sample. Hopper compares three integers at once, and floats of one sign are
/// ordered as their bits are.
class silu_extremes {
 public:
  TILEWELD_DEVICE void add(float half) {
    lowest_ = greatest(lowest_, __float_as_uint(half));
    highest_ = greatest(highest_, __float_as_int(half));
  }

  TILEWELD_DEVICE float lowest() const { return __uint_as_float(lowest_); }

  /// At least the activations' amax; and at most 70 times that, if none is below `shut_silu`.
  TILEWELD_DEVICE float bound() const {
    constexpr float deepest_silu = 0.28F;
    return fmaxf(2 * __int_as_float(highest_), fminf(-lowest(), deepest_silu));
  }

 private:
  std::uint32_t lowest_ = 0x80000000;  // minus zero
  int highest_ = 0;
};

/// Overwrites `halves`, the inputs times their scale, and returns the two samples' scales. No sample's bits depend on
/// another's. The whole warp calls it.
template <class Arithmetic, bool HasScales, int Count>
TILEWELD_DEVICE float2 silu_to_operands(std::uint32_t (&a)[Count / 8][1][4], float (&halves)[Count]) {
  constexpr float shut = shut_silu_of<Arithmetic>;
  const auto scales_over_lanes = [](float2 amaxes) {
    return HasScales ? scales_for(__bfloat1622float2(amaxes_over_lanes<1, 4>(amaxes))) : float2{1, 1};
  };
  silu_extremes samples[2];
#pragma unroll
  for (int i = 0; i < Count; ++i) samples[HasScales ? i / 2 % 2 : 0].add(halves[i]);
  const float2 bounds{samples[0].bound(), samples[1].bound()};
  const bool is_shut[] = {samples[0].lowest() < shut, samples[1].lowest() < shut};
  float2 scales = scales_over_lanes(bounds);
#pragma unroll
  for (int block = 0; block < Count / 8; ++block) {
    float open[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) open[i] = scaled_silu<tile::accuracy::fast>{}(halves[8 * block + i]);
    round_block<Arithmetic>(a[block], open, 0, scales);
  }
  arch::pin(a);
  if (__builtin_expect(!__any_sync(all_lanes, is_shut[0] || is_shut[1]), true)) return scales;

  // In a loop, or the compiler would keep the results above for it.
#pragma unroll
  for (int first = 0; first < Count; first += all_unrolled)
    apply_each<all_unrolled>(guarded_silu<all_unrolled / 2>{shut}, halves + first);
  const float2 amaxes = lane_amaxes(halves);
  scales = scales_over_lanes({is_shut[0] ? amaxes.x : bounds.x, is_shut[1] ? amaxes.y : bounds.y});
#pragma unroll
  for (int block = 0; block < Count / 8; ++block) round_block<Arithmetic>(a[block], halves, block, scales);
  return scales;
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
