// What all resident kernels share. They are persistent Hopper blocks that hold all their weights. Work passes through
// them in pieces, each up to 64 neighbouring positions of one row.
//
// TMA reads zeros past every edge and writes nothing there.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/tile/pipeline.cuh>
#include <tileweld/triangle/kernels/scaling.cuh>
#include <tileweld/triangle/kernels/stages.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

inline constexpr int warpgroup_warps = warpgroup_size / warp_size;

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
  int t_bytes;  // of a piece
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
using plane_piece = tile::swizzled_tile<narrow_plane<T>, Planes, piece_positions>;

/// By a whole warp, which waits until the stage is free; then one lane calls `load(barrier)`. Were that lane to wait
/// alone, the compiler could keep nothing in uniform registers afterwards.
template <int Stages, class Load>
TILEWELD_DEVICE void fill_stage(tile::ring<Stages>& ring, tile::ring_position at, int bytes, const Load& load) {
  ring.wait_until_free(at);
  __syncwarp();
  if (arch::elect_one()) {
    ring.full[at.stage].arrive_expecting(bytes);
    load(ring.full[at.stage]);
  }
  __syncwarp();
}

template <int Stages>
TILEWELD_DEVICE void load_t(const resident_last_params& params, piece_place place, unsigned char* to,
                            tile::ring<Stages>& ring, tile::ring_position at) {
  fill_stage(ring, at, params.t_bytes, [&](arch::mbarrier& full) {
    arch::tma_load(arch::shared_address(to), params.t, {place.entry, 0, place.row, place.column}, full,
                   params.read_policy);
  });
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
