// The largest magnitude that a block holds.
#pragma once

#include <tileweld/tile/fragment.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// The largest `|value(i)|` for i below `count`, in all threads of a one-dimensional block. NaN is passed over.
template <class Index, class Value>
TILEWELD_DEVICE float block_peak(Index count, const Value& value) {
  constexpr int most_warps = 32;
  __shared__ float peaks[most_warps];
  float peak = 0;
  for (auto i = static_cast<Index>(threadIdx.x); i < count; i += static_cast<Index>(blockDim.x)) {
    peak = fmaxf(peak, fabsf(convert<float>(value(i))));
  }
  peak = max_over_lanes(peak);
  if (arch::lane_index() == 0) peaks[threadIdx.x / warp_size] = peak;
  __syncthreads();
  peak = max_over_lanes(peaks[threadIdx.x % warp_size % (blockDim.x / warp_size)]);
  __syncthreads();
  return peak;
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
