// Which lane holds which element of a tensor-core sum, and reductions over lanes.
#pragma once

#include <tileweld/arch/math.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// The row of a thread's i-th sum. `thread` counts within the warp for mma, and within the warpgroup for wgmma.
TILEWELD_HOST_DEVICE constexpr int sum_row(int thread, int i) {
  return thread / warp_size * 16 + thread % warp_size / 4 + i / 2 % 2 * 8;
}

TILEWELD_HOST_DEVICE constexpr int sum_column(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

/// Rounds the 16 columns from 16 `block` on into the A operand of a next product. No element changes lanes.
template <class T, int Count>
TILEWELD_DEVICE void pack_operand(std::uint32_t (&a)[4], const float (&sum)[Count], int block) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = arch::pack<T>(sum[8 * block + 2 * i], sum[8 * block + 2 * i + 1]);
}

/// The total of each `Lanes` neighbouring lanes, in all of them. Four lanes share a row of a tensor-core sum.
template <int Lanes, class Real>
TILEWELD_DEVICE Real sum_over_lanes(Real x) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) x += __shfl_xor_sync(all_lanes, x, distance);
  return x;
}

/// The largest of each `Lanes` neighbouring lanes, in all of them. NaN is passed over.
template <int Lanes>
TILEWELD_DEVICE float max_over_lanes(float x) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) x = fmaxf(x, __shfl_xor_sync(all_lanes, x, distance));
  return x;
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
