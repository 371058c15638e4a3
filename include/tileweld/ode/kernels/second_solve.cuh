// How the fastest kernels find the samples that their shortcuts fail.
//
// Scales would cost a small __half network a quarter to a half of its time, and a branch for the fast SiLU's shut units
// 5% of a step with the weights in registers. So an `Mlp` that `may_repeat` first solves a tile with its `first_silu`,
// and then again for the samples that were `out_of_range`: with the exact SiLU, and only then with scales if it
// `scales_on_request`. The others keep their first result, so no sample's bits depend on another's.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/tile/fragment.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// An unscaled operand that overflowed has made all its sample's sums infinite, which an activation may turn finite.
/// This makes NaN of one sum for each of two samples, so that the state shows it.
template <class Mlp, class Choice>
TILEWELD_DEVICE void mark_overflow(float& sum, float& other_sum) {
  if constexpr (Mlp::scales_on_request && Choice::hides_infinity) sum += 0 * sum, other_sum += 0 * other_sum;
}

/// Not 0 if any thread of an aligned run of `Warps` warps says so; a ballot, which the compiler knows to be uniform.
/// The warps meet at `barrier`, and each writes a float of shared memory, `stride` apart.
template <int Warps>
TILEWELD_DEVICE unsigned any_of_warps(bool vote, float* votes, int stride, int barrier) {
  const int thread = arch::fresh_thread_index();
  const bool in_warp = __any_sync(all_lanes, vote);
  if (thread % warp_size == 0) votes[thread / warp_size % Warps * stride] = in_warp ? 1 : 0;
  arch::sync_threads(barrier, Warps * warp_size);
  const unsigned any = __ballot_sync(all_lanes, votes[thread % Warps * stride] != 0);
  arch::sync_threads(barrier, Warps * warp_size);
  return any;
}

/// Some of a warp's samples. Lanes 2j and 2j + 1 hold the same two, whose bits are 2j and 2j + 1; so it is the same
/// word in all lanes, and takes none of their registers.
using sample_set = unsigned;

/// The samples whose state shows a shut unit, or that unscaled operands overflowed or may have underflowed. The whole
/// warp calls it.
template <class Mlp>
TILEWELD_DEVICE sample_set out_of_range(const float (&x)[Mlp::values], unsigned thread, int live) {
  constexpr float least_size = Mlp::scales_on_request ? 0x1p-10F : 0;
  constexpr int second_sample = Mlp::sample(0, 1) + Mlp::sample(0, 2);
  float sizes[2] = {};
#pragma unroll
  for (int i = 0; i < Mlp::values; ++i) sizes[Mlp::sample(0, i) == 0 ? 0 : 1] += fabsf(x[i]);
#pragma unroll
  for (int i = 0; i < 2; ++i) sizes[i] = tile::sum_over_lanes<Mlp::sample_lanes>(sizes[i]);
  const float size = thread % 2 == 0 ? sizes[0] : sizes[1];
  const bool is_live = Mlp::sample(thread, 0) + static_cast<int>(thread % 2) * second_sample < live;
  return __ballot_sync(all_lanes, is_live && !(isfinite(size) && size >= least_size));
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
