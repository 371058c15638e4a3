// The roles in a block that keeps its weights in registers, and the ring that joins them.
//
//     helpers      a warpgroup    TMA loads; the mask, or the units of t      --> the ready ring
//     normaliser   a warpgroup    z to x                                      --> the ready ring
//     multipliers  2 warpgroups   products and gates                          --> a TMA store, of planes by a helper
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/triangle/kernels/pieces.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

inline constexpr int resident_threads = (2 + multipliers) * warpgroup_size;
inline constexpr int mask_warps = piece_positions / warp_size;

// Named barriers.
inline constexpr int store_barriers = 1;                            // one for each multiplier
inline constexpr int turn_barriers = store_barriers + multipliers;  // likewise
inline constexpr int normaliser_barrier = turn_barriers + multipliers;
inline constexpr int weights_barrier = normaliser_barrier + 1;

/// Calls `body(piece)` for each of this cluster's pieces.
template <class Body>
TILEWELD_DEVICE void for_each_piece(const piece_order& order, const Body& body) {
#pragma unroll 1
  for (unsigned piece = blockIdx.y; piece < order.count; piece += gridDim.y) body(piece);
}

TILEWELD_DEVICE int cluster_blocks() { return static_cast<int>(gridDim.x); }

/// Counts the multipliers through the cluster.
TILEWELD_DEVICE int multiplier_number(int in_block) { return static_cast<int>(blockIdx.x) * multipliers + in_block; }

/// How many of the cluster's `busy` multipliers are in this block.
TILEWELD_DEVICE int busy_here(int busy) { return least(busy - multiplier_number(0), int{multipliers}); }

/// Pieces that are ready to be multiplied. A stage is free once every multiplier of the cluster has released it. It
/// starts on a 1024-byte boundary.
template <class T, int Span, int Stages>
struct ready_ring {
  static constexpr int stages = Stages;

  alignas(tile::vector_bytes) unsigned char x_data[Stages][piece_positions * Span * sizeof(operand)];
  float factors[Stages][piece_positions];
  float x_units[Stages][piece_positions];
  tile::ring<Stages> ring;

  TILEWELD_DEVICE static int blocks() { return Span == block_span ? 1 : cluster_blocks(); }

  TILEWELD_DEVICE void init(int arrivals, int busy_multipliers) {
    ring.init(arrivals, busy_multipliers * warpgroup_warps);
  }

  TILEWELD_DEVICE piece_operand<T, contiguous::k> x(tile::ring_position at, widths width) {
    return {x_data[at.stage], width.channels};
  }

  /// By a whole warp of a multiplier.
  TILEWELD_DEVICE void release(tile::ring_position at) { ring.release_as_warp(at, blocks()); }

  /// The same without a fence, where no copy overwrites what the warp loaded: all but a cluster's `x_units`.
  TILEWELD_DEVICE void release_after_wgmma(tile::ring_position at) {
    __syncwarp();
    ring.template release_after_wgmma<0>(at, blocks());
  }

  /// By each thread that has a factor, once it has written it.
  TILEWELD_DEVICE void publish_factors(tile::ring_position& at) {
    ring.full[at.stage].arrive();
    at.advance(Stages);
  }
};

/// Up to `Depth` columns of one band of weights, in a warpgroup's registers. At least `LeastDepth` are in use.
template <class T, int Depth, int LeastDepth = slab_depth>
class resident_band {
 public:
  /// Takes `depth` columns, from the packed weights' `first_slab`-th slab on.
  TILEWELD_DEVICE void load(const void* weights, int first_slab, int depth) {
    const uint4* mine = static_cast<const uint4*>(weights) + first_slab * slab_fragments * warpgroup_size +
                        threadIdx.x % warpgroup_size;
#pragma unroll
    for (int i = 0; i < Depth / fragment_depth; ++i) {
      if (i * fragment_depth < depth) arch::load_once(fragments_[i], mine + i * warpgroup_size);
    }
  }

  /// Starts sum = the band times as many of the piece's positions as `sum` has room for, from `first` on. Each depth
  /// has a run of products of its own, because a branch among them would wait for those before it.
  template <int Used = Depth, int Sums, contiguous Major>
  TILEWELD_DEVICE void start(float (&sum)[Sums], const piece_operand<T, Major>& x, int first = 0) {
    static_assert(Major == contiguous::k || Sums == piece_traits<T>::sums, "only x can be taken in parts");
    if constexpr (Used > LeastDepth) {
      if (x.width <= Used - slab_depth) return start<Used - slab_depth>(sum, x, first);
    }
    const std::uint64_t origin = tile::advance(x.descriptor(0, 0, 0), x.row_distance(first));
    arch::wgmma_fence(sum);
#pragma unroll
    for (int k = 0; k < Used; k += fragment_depth) {
      arch::wgmma<operand, Major>(sum, fragments_[k / fragment_depth],
                                  tile::advance(origin, x.slab_start(k) + x.depth_distance(k % slab_depth)), k > 0);
    }
    arch::wgmma_commit();
  }

  template <int Sums, contiguous Major>
  TILEWELD_DEVICE void multiply(float (&sum)[Sums], const piece_operand<T, Major>& x, int first = 0) {
    start(sum, x, first);
    arch::wgmma_wait<0>(sum);
  }

 private:
  static constexpr int slab_fragments = slab_depth / fragment_depth;

  std::uint32_t fragments_[Depth / fragment_depth][4] = {};
};

/// After a fence, waits for a multiplier's writes, and is then true in the one thread that stores them.
TILEWELD_DEVICE bool gather_for_store(int multiplier) {
  arch::sync_threads(store_barriers + multiplier, warpgroup_size);
  return threadIdx.x % warpgroup_size == 0;
}

/// Gives each warp its role. Helpers are told which warp they are, and multipliers which warpgroup. The normaliser has
/// the registers that the others leave.
template <int MultiplierRegisters = 200, int HelperRegisters = 40, class Help, class Normalise, class Multiply>
TILEWELD_DEVICE void take_roles(const Help& help, const Normalise& normalise, const Multiply& multiply) {
  constexpr int all_registers = 64 * 1024 / warpgroup_size;
  if (const int warpgroup = arch::warpgroup_index(); warpgroup == 0) {
    arch::release_registers<HelperRegisters>();
    help(arch::warp_index());
  } else if (warpgroup == 1) {
    arch::release_registers<all_registers - HelperRegisters - multipliers * MultiplierRegisters>();
    normalise();
  } else {
    arch::claim_registers<MultiplierRegisters>();
    multiply(warpgroup - 2);
  }
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
