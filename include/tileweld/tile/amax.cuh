// The largest magnitude that a block holds.
#pragma once

#include <tileweld/tile/fragment.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// The largest `|value(i)|` for i below `count`, in all threads of a one-dimensional block. NaN is passed over.
template <class Index, class Value>
TILEWELD_DEVICE float block_amax(Index count, const Value& value) {
  constexpr int most_warps = 32;
  __shared__ float amaxes[most_warps];
  float amax = 0;
  for (auto i = static_cast<Index>(threadIdx.x); i < count; i += static_cast<Index>(blockDim.x)) {
    amax = fmaxf(amax, fabsf(convert<float>(value(i))));
  }
  amax = max_over_lanes(amax);
  if (arch::lane_index() == 0) amaxes[threadIdx.x / warp_size] = amax;
  __syncthreads();
  amax = max_over_lanes(amaxes[threadIdx.x % warp_size % (blockDim.x / warp_size)]);
  __syncthreads();
  return amax;
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
