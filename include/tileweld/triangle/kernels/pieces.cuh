// What the resident kernels share: persistent Hopper blocks that keep their weights in registers. Work passes through
// them in pieces, each up to 64 neighbouring positions of one row.
//
//     loader       one thread     TMA from global memory
//     normaliser   a warpgroup    z to x                                      --> the ready ring
//     factors      two warps      the mask, or the units of t                 --> the ready ring
//     multipliers  2 warpgroups   products and gates, then a TMA store
//
// TMA reads zeros past every edge and writes nothing there, so no role looks at one.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/tile/pipeline.cuh>
#include <tileweld/triangle/kernels/scaling.cuh>
#include <tileweld/triangle/kernels/stages.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

inline constexpr int resident_threads = (2 + multipliers) * warpgroup_size;
inline constexpr int warpgroup_warps = warpgroup_size / warp_size;
inline constexpr int factor_warps = piece_positions / warp_size;

// Named barriers.
inline constexpr int store_barriers = 1;                            // one for each multiplier
inline constexpr int turn_barriers = store_barriers + multipliers;  // likewise
inline constexpr int normaliser_barrier = turn_barriers + multipliers;

struct resident_first_params {
  CUtensorMap z;
  CUtensorMap sides[2];
  packed_weights<float> weights;
  any_view<3> mask;
  piece_order order;
  band_division division;
  plane_shape shape;
  std::uint8_t* amaxes[2];  // of each side's cells
  arch::cache_policy read_policy = arch::cache_policy::normal;
};

struct resident_last_params {
  CUtensorMap z;
  CUtensorMap t;
  CUtensorMap residual;
  CUtensorMap out;
  packed_weights<float> weights;
  piece_order order;
  outer_factors t_units;
  bool has_residual;
  arch::cache_policy read_policy = arch::cache_policy::normal;
};

template <class T>
using piece_traits = stage_traits<T, false, piece_positions, true>;

template <class T, contiguous Major>
using piece_operand = operand_tile<piece_traits<T>, Major>;

/// A piece of z or of the output, as TMA moves it.
template <class T, int Channels>
using pair_piece = tile::swizzled_tile<T, piece_positions, Channels>;

/// A piece of a, b or t.
template <class T, int Planes>
using plane_piece = tile::swizzled_tile<operand_t<T>, Planes, piece_positions>;

/// Calls `body(piece)` for each of this cluster's pieces.
template <class Body>
TILEWELD_DEVICE void for_each_piece(const piece_order& order, const Body& body) {
#pragma unroll 1
  for (unsigned piece = blockIdx.y; piece < order.count; piece += gridDim.y) body(piece);
}

TILEWELD_DEVICE int cluster_blocks() { return static_cast<int>(gridDim.x); }

/// Counts the multipliers through the cluster.
TILEWELD_DEVICE int multiplier_number(int in_block) { return static_cast<int>(blockIdx.x) * multipliers + in_block; }

/// The row that a group of lanes normalises. Neighbours take rows four apart, whose swizzles use different banks.
TILEWELD_DEVICE int spread_row(int group) { return (group & ~0b101) | (group & 0b001) << 2 | (group & 0b100) >> 2; }

/// Pieces that are ready to be multiplied. A stage is free once every multiplier of the cluster has released it. It
/// starts on a 1024-byte boundary.
template <class T, int Span, int Stages>
struct ready_ring {
  static constexpr int stages = Stages;

  alignas(tile::vector_bytes) unsigned char x_data[Stages][piece_positions * Span * sizeof(operand_t<T>)];
  float factors[Stages][piece_positions];
  float x_units[Stages][piece_positions];
  piece_place places[Stages];
  tile::ring<Stages> ring;

  TILEWELD_DEVICE void init(int normaliser_arrivals, int busy_multipliers) {
    ring.init(normaliser_arrivals + factor_warps * warp_size, busy_multipliers * warpgroup_warps);
  }

  TILEWELD_DEVICE piece_operand<T, contiguous::k> x(tile::ring_position at, widths width) {
    return {x_data[at.stage], width.channels};
  }

  /// By a whole warp of a multiplier.
  TILEWELD_DEVICE void release(tile::ring_position at) { ring.release_as_warp(at, cluster_blocks()); }

  /// By each thread of the factor warps, once it has written its factors.
  TILEWELD_DEVICE void publish_factors(tile::ring_position& at, piece_place place) {
    if (threadIdx.x == 0) places[at.stage] = place;
    ring.full[at.stage].arrive();
    at.advance(Stages);
  }
};

struct do_nothing {
  template <class... Arguments>
  TILEWELD_DEVICE void operator()(const Arguments&... /*unused*/) const {}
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

  /// sum = the band times as many of the piece's positions as `sum` has room for, from `first` on. `meanwhile` is
  /// called once the products are under way. Each depth has a run of products of its own, because a branch among them
  /// would wait for those before it.
  template <int Used = Depth, int Sums, contiguous Major, class Meanwhile = do_nothing>
  TILEWELD_DEVICE void multiply(float (&sum)[Sums], const piece_operand<T, Major>& x, int first = 0,
                                const Meanwhile& meanwhile = {}) {
    static_assert(Major == contiguous::k || Sums == piece_traits<T>::sums, "only x can be taken in parts");
    if constexpr (Used > LeastDepth) {
      if (x.width <= Used - slab_depth) return multiply<Used - slab_depth>(sum, x, first, meanwhile);
    }
    const std::uint64_t start = tile::advance(x.descriptor(0, 0, 0), x.row_distance(first));
    arch::wgmma_fence(sum);
#pragma unroll
    for (int k = 0; k < Used; k += fragment_depth) {
      arch::wgmma<operand_t<T>, Major>(sum, fragments_[k / fragment_depth],
                                       tile::advance(start, x.slab_start(k) + x.depth_distance(k % slab_depth)), k > 0);
    }
    arch::wgmma_commit();
    meanwhile();
    arch::wgmma_wait<0>(sum);
  }

 private:
  static constexpr int slab_fragments = slab_depth / fragment_depth;

  std::uint32_t fragments_[Depth / fragment_depth][4] = {};
};

/// Makes a multiplier's writes visible to TMA, and is then true in the one thread that stores them.
TILEWELD_DEVICE bool gather_for_store(int multiplier) {
  arch::fence_async_shared();
  arch::sync_threads(store_barriers + multiplier, warpgroup_size);
  return threadIdx.x % warpgroup_size == 0;
}

/// Gives each warp its role. All but the normaliser are told which of their role's warps or warpgroups they are; the
/// loader has two, with one thread each. The normaliser has the registers that the others leave.
template <int MultiplierRegisters = 200, class Load, class FindFactors, class Normalise, class Multiply>
TILEWELD_DEVICE void take_roles(const Load& load, const FindFactors& find_factors, const Normalise& normalise,
                                const Multiply& multiply) {
  constexpr int all_registers = 64 * 1024 / warpgroup_size;
  constexpr int loader_registers = 40;
  if (const int warpgroup = arch::warpgroup_index(); warpgroup == 0) {
    arch::release_registers<loader_registers>();
    if (const int warp = arch::warp_index(); warp < factor_warps) {
      find_factors(warp);
    } else if (arch::elect_one()) {
      load(warp - factor_warps);
    }
  } else if (warpgroup == 1) {
    arch::release_registers<all_registers - loader_registers - multipliers * MultiplierRegisters>();
    normalise();
  } else {
    arch::claim_registers<MultiplierRegisters>();
    multiply(warpgroup - 2);
  }
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
