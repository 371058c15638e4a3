// How the warps of a `resident_mlp` divide its layers, and one lane's part of their weights.
#pragma once

#include <tileweld/ode/kernels/warp_tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class Arithmetic, int Samples, int State, int Hidden, int Cluster>
class resident_weights {
  using weights = half_unit<Arithmetic>;

 public:
  static constexpr resident_layout layout{
      Arithmetic::planes, Arithmetic::scaled_weights, Samples / mma_samples, State, Hidden, Cluster};
  static constexpr int state_blocks = State / unit_width;
  static constexpr int own_blocks = Hidden / unit_width / Cluster;
  // A warp computes `first_jobs` blocks of the first layer's outputs, and one of `parts` parts of a block of the
  // others.
  static constexpr int first_jobs = Hidden / unit_width / block_warps;
  static constexpr int parts = block_warps / own_blocks;
  static constexpr int middle_depth = Hidden / unit_width / parts;
  // Alone, a warp multiplies its own activations into all of the velocity. In a cluster, it computes 16 features of it.
  static constexpr int state_halves = 2 * state_blocks;
  static constexpr int last_halves = Cluster == 1 ? state_halves : 1;
  static constexpr int last_depth = Cluster == 1 ? 1 : own_blocks;
  /// Of shared memory, for the first and last layers where the registers cannot hold them too.
  static constexpr int parked_bytes = layout.keeps_outer_layers() ? 0 : layout.first_bytes() + layout.last_bytes();

  /// `parking` points at this lane's first vector of those bytes. A block barrier must follow.
  TILEWELD_DEVICE resident_weights(const packed_network& network, int rank, int warp, uint4* parking)
      : network_(network), rank_(rank), warp_(warp), parking_(parking) {
    load(first_, 0, 2 * first_jobs * warp, 0);
    load(last_, network.layers - 1, Cluster == 1 ? 0 : warp % state_halves, Cluster == 1 ? warp : rank * own_blocks);
    const auto park = [](const uint4& held, uint4& parked) { parked = held; };
#pragma unroll
    for (int k = 0; k < state_blocks; ++k) for_each_parked(first_, k, 0, warp, park);
#pragma unroll
    for (int k = 0; k < last_depth && warp == last_owner(); ++k) for_each_parked(last_, k, first_vectors, warp, park);
    load_middle(1);
  }

  // A layer's weights for this warp's block of inputs `k`.
  TILEWELD_DEVICE const auto& first(int k) { return fetch(first_, k, 0, warp_); }
  TILEWELD_DEVICE const auto& middle(int k) const { return middle_[k]; }
  TILEWELD_DEVICE const auto& last(int k) { return fetch(last_, k, first_vectors, last_owner()); }

  template <bool Cached = true>
  TILEWELD_DEVICE void load_middle(int layer) {
    const int warp = arch::fresh_thread_index() / warp_size;
    load<Cached>(middle_, layer, 2 * (rank_ * own_blocks + warp % own_blocks), warp / own_blocks * middle_depth);
  }

  /// Layer 1 has the longest time to arrive. Where L1 cannot hold all middle layers, it leaves that to the others.
  TILEWELD_DEVICE void rewind_middle() {
    constexpr int cached_layers = resident_cache_bytes / layout.middle_bytes();
    const int middles = network_.layers - 2;
    if (__builtin_expect(middles <= 1, true)) return;
    middles <= cached_layers ? load_middle(1) : load_middle<false>(1);
  }

 private:
  static constexpr int first_vectors = layout.first_bytes() / sizeof(uint4);

  /// Loads a rectangle of half units. Several halves start at an even one.
  template <bool Cached = true, int Depth, int Halves>
  TILEWELD_DEVICE void load(weights (&to)[Depth][Halves], int layer, int first_half, int first_input) const {
    const padded_layer units(network_, layer);
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
#pragma unroll
      for (int i = 0; i < Halves; ++i) {
        const int unit = units.unit(first_half / 2 + i / 2, first_input + k);
        to[k][i].template load<Cached>(lane_of_unit<typename Arithmetic::element>(network_, unit),
                                       Halves == 1 ? first_half % 2 : i % 2);
      }
    }
  }

  /// The first warp that multiplies the same part of the last layer as this one.
  TILEWELD_DEVICE int last_owner() const { return Cluster == 1 ? warp_ : warp_ % state_halves; }

  /// Pairs each vector of `layer[k]` with its place in shared memory, if it has one.
  template <int Depth, int Halves, class Body>
  TILEWELD_DEVICE void for_each_parked(weights (&layer)[Depth][Halves], int k, int start, int owner,
                                       const Body& body) const {
    if constexpr (parked_bytes > 0) {
      constexpr int each = sizeof(weights) / sizeof(uint4);
      uint4* parked = parking_ + start + (owner * Depth + k) * (Halves * each * warp_size);
#pragma unroll
      for (int i = 0; i < Halves * each; ++i)
        body(layer[k][i / each].fragments[i % each / 2][i % 2], parked[i * warp_size]);
    }
  }

  template <class Layer>
  TILEWELD_DEVICE const auto& fetch(Layer& layer, int k, int start, int owner) const {
    for_each_parked(layer, k, start, owner, [](uint4& held, const uint4& parked) { held = parked; });
    return layer[k];
  }

  const packed_network& network_;
  int rank_;
  int warp_;
  uint4* parking_;
  weights first_[state_blocks][2 * first_jobs];
  weights middle_[middle_depth][2];
  weights last_[last_depth][last_halves];
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
