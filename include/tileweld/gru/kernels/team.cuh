// What the resident and the cluster kernel share. In both, a team of blocks runs one cell for up to eight samples.
#pragma once

#include <tileweld/gru/kernels/geometry.cuh>
#include <tileweld/gru/kernels/owned_state.cuh>
#include <tileweld/gru/kernels/partials.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

struct team_launch {
  int tiles;    // of each block
  int blocks;   // of each team
  int samples;  // of each team
  team_memory memory;
};

/// The work of the team with this number. Neighbouring teams run the cells of the same samples, in order.
struct assignment {
  int number;
  int cell;
  int first_sample;
  int count;

  template <class T>
  TILEWELD_DEVICE assignment(const pass<T>& work, const team_launch& team, unsigned team_number)
      : number(static_cast<int>(team_number)),
        cell(number % work.cells),
        first_sample(number / work.cells * team.samples),
        count(least(team.samples, work.batch - first_sample)) {}

  /// A thread whose sample lies past the team's last shadows the first one.
  TILEWELD_DEVICE int sample(int in_team) const { return first_sample + (in_team < count ? in_team : 0); }
};

/// Zeroes the state buffers, whose padding and spare columns enter every product.
TILEWELD_DEVICE void clear_states(const team_launch& team) {
  auto* words = arch::dynamic_shared<uint4>();
  for (unsigned i = resident_shape::header_bytes / sizeof(uint4) + threadIdx.x; i < team.memory.ring / sizeof(uint4);
       i += blockDim.x) {
    words[i] = {};
  }
}

/// Fills the first state buffer. It takes `threads` threads, of which this is number `thread`.
template <int Parts, int Width, class T>
TILEWELD_DEVICE void stage_state(const pass<T>& work, const assignment& job, int thread, int threads) {
  using layout = state_tile<Parts, Width>;
  constexpr int units = 4;
#pragma unroll 1
  for (int i = thread * units; i < job.count * Width; i += threads * units) {
    const int sample = job.first_sample + i / Width;
    if (i % Width >= work.weights.padded) continue;
    float h[units];
    tile::load_vector(h, work.state(job.cell, sample) + i % Width);
    store_operands<Parts>(arch::dynamic_shared() + resident_shape::header_bytes + layout::offset(i / Width, i % Width),
                          layout::part_bytes, h, work.state_scales[work.row_of(job.cell, sample)]);
  }
}

/// Loads the `Depth` fragments from `first_depth` on of a tile of a packed matrix. A block's warps park in order.
template <int Parts, int Depth, int Held>
TILEWELD_DEVICE void load_share(warp_weights<Parts, Depth, Held>& weights, const team_launch& team, int warp,
                                const uint4* matrix, int hidden, int tile, int first_depth) {
  const uint4* mine =
      matrix + tile * tile_fragments(Parts, hidden) + fragment_index(Parts, first_depth, 0, 0) + arch::lane_index();
  const int depths = tile_count(hidden) - first_depth;
  auto* parking = reinterpret_cast<uint4*>(arch::dynamic_shared() + team.memory.parking);
  weights.load(parking + warp * weights.parked_fragments, [&](int k, int part, int gate) {
    return k < depths ? mine[fragment_index(Parts, k, part, gate)] : uint4{};
  });
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
