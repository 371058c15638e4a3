// A stage's two layers in shared memory, as 16-bit operands, and the gradients that a block holds for them. Each
// warpgroup has half of the rows of every product.
#pragma once

#include <tileweld/triangle/backward/kernels/piece.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

using weight_layout = tile::swizzled_tile<std::uint16_t, fused_width, fused_width>;

/// Channels by positions.
using piece_sums = float[fused_positions / 2];

/// Of the warpgroup's channels. Asking anew keeps a loop from holding every descriptor in a register.
TILEWELD_DEVICE int first_row() { return arch::warpgroup_index() * band_rows; }

/// Starts to = the weight times a piece, plus `to` where `adds`.
template <class Piece>
TILEWELD_DEVICE void project(piece_sums& to, const unsigned char* weight, const Piece& input, bool adds) {
  const int row = first_row();
#pragma unroll
  for (int k = 0; k < fused_width; k += fragment_depth) {
    arch::wgmma<typename Piece::element, arch::contiguous::k, Piece::over_channels>(
        to, weight_layout::k_major(arch::shared_address(weight), row, k), input.from_channel(k), adds || k > 0);
  }
}

/// The same with the weight transposed.
template <class Piece>
TILEWELD_DEVICE void project_back(piece_sums& to, const unsigned char* weight, const Piece& gradient, bool adds) {
  const int row = first_row();
#pragma unroll
  for (int k = 0; k < fused_width; k += fragment_depth) {
    arch::wgmma<typename Piece::element, arch::contiguous::mn, Piece::over_channels>(
        to, weight_layout::mn_major(arch::shared_address(weight), k, row), gradient.from_channel(k), adds || k > 0);
  }
}

/// A thread's share, in two rows of each layer.
struct layer_gradients {
  TILEWELD_DEVICE void write(const stage_job& job) const {
    const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll
    for (int layer = 0; layer < 2; ++layer) {
      float* const to = &job.sums(blockIdx.x, layer, tile::sum_row(thread, 0), tile::sum_column(thread, 0));
#pragma unroll
      for (int i = 0; i < fused_width / 2; i += 2) {
        tile::store_vector(to + tile::sum_row(0, i) * fused_width + tile::sum_column(0, i),
                           {weights[layer][i], weights[layer][i + 1]});
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        job.sums(blockIdx.x, layer, fused_width, tile::sum_row(thread, 2 * i)) =
            tile::sum_over_lanes<4>(biases[layer][i]);
    }
  }

  float biases[2][2] = {};
  float weights[2][fused_width / 2] = {};
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
