// A packed matrix times one vector, in plain float. A warp takes two neighbouring units.
#pragma once

#include <tileweld/gru/kernels/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// Adds this lane's share of the rows of `unit` and the next one times h, at the weights' scale. Eight lanes share a
/// fragment.
template <int Parts>
TILEWELD_DEVICE void multiply_pair(unit_terms<Parts> (&terms)[2], const uint4* matrix, int hidden, int unit,
                                   const float* h) {
  const unit_pair rows(matrix + unit / tile_units * tile_fragments(Parts, hidden), Parts, unit % tile_units,
                       2 * arch::lane_index() % fragment_depth);
#pragma unroll 4
  for (int k = 2 * arch::lane_index(); k < padded_hidden(hidden); k += 2 * warp_size) {
    float state[2];
    tile::load_vector(state, h + k);
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      const float4 weights = rows.unpack(k / fragment_depth, gate);
      terms[0].sum[gate] += weights.x * state[0] + weights.z * state[1];
      terms[1].sum[gate] += weights.y * state[0] + weights.w * state[1];
    }
  }
}

/// Adds up the lanes' shares: even lanes get the first unit's total, and odd lanes the second's.
TILEWELD_DEVICE float total_of_pair(float first, float second) {
  const bool even = static_cast<int>(threadIdx.x) % 2 == 0;
  float sum = (even ? first : second) + __shfl_xor_sync(all_lanes, even ? second : first, 1);
#pragma unroll
  for (int distance = 2; distance < warp_size; distance *= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
  return sum;
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
