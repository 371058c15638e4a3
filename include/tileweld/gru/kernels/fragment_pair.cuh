// A packed matrix times one vector, in plain float. A warp takes two neighbouring units.
#pragma once

#include <tileweld/gru/kernels/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The two units' rows, spread over the lanes by depth.
template <int Parts>
class fragment_pair {
  static constexpr int quad = 4;  // the lanes of a fragment that hold these units

 public:
  TILEWELD_DEVICE fragment_pair(const uint4* matrix, int hidden, int unit)
      : fragments_(matrix + unit / tile_units * tile_fragments(Parts, hidden) + unit % tile_units / 2 * quad +
                   arch::lane_index() % quad),
        depths_(tile_count(hidden)) {}

  /// Adds this lane's share of the matrix times h, at the weights' scale.
  TILEWELD_DEVICE void add(unit_terms<Parts> (&terms)[2], const float* h) const {
    for_each_fragment([&](int k, int part, int gate) {
      const uint4 loaded = *fragment(k, part, gate);
      const std::uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 weights = arch::unpack<__half>(words[word]);
        float state[2];
        tile::load_vector(state, h + k * fragment_depth + fragment_k(arch::lane_index(), word));
        terms[word % 2].sum[gate] +=
            (weights.x * state[0] + weights.y * state[1]) * (part == 0 ? 1 : 1 / low_part_scale);
      }
    });
  }

 private:
  TILEWELD_DEVICE const uint4* fragment(int k, int part, int gate) const {
    return fragments_ + fragment_index(Parts, k, part, gate);
  }

  template <class Body>
  TILEWELD_DEVICE void for_each_fragment(const Body& body) const {
#pragma unroll 2
    for (int k = arch::lane_index() / quad; k < depths_; k += warp_size / quad) {
#pragma unroll
      for (int i = 0; i < Parts * gates; ++i) body(k, i / gates, i % gates);
    }
  }

  const uint4* fragments_;
  int depths_;
};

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
