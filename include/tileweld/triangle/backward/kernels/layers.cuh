// A stage's two layers in shared memory, as 16-bit operands, and the gradients that a block holds for them. Each
// warpgroup has half of the rows of every product.
#pragma once

#include <tileweld/triangle/backward/kernels/piece.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

using weight_layout = tile::swizzled_tile<std::uint16_t, fused_width, fused_width>;

/// Channels by positions.
using piece_sums = float[fused_positions / 2];

/// Of the warpgroup's channels.
TILEWELD_DEVICE int first_row() { return static_cast<int>(fresh_warpgroup()) * band_rows; }

/// Starts to = the weight times a piece, plus `to` where `adds`.
template <class Piece>
TILEWELD_DEVICE void project(piece_sums& to, const unsigned char* weight, const Piece& input, bool adds) {
  const std::uint64_t origin =
      weight_layout::k_major(arch::shared_address(weight) + weight_layout::plain_offset(first_row(), 0));
#pragma unroll
  for (int k = 0; k < fused_width; k += fragment_depth) {
    arch::wgmma<typename Piece::element, arch::contiguous::k, Piece::over_channels>(
        to, tile::advance(origin, weight_layout::plain_offset(0, k)), input.from_channel(k), adds || k > 0);
  }
}

/// The same with the weight transposed.
template <class Piece>
TILEWELD_DEVICE void project_back(piece_sums& to, const unsigned char* weight, const Piece& gradient, bool adds) {
  const std::uint64_t origin =
      weight_layout::mn_major(arch::shared_address(weight) + fresh_warpgroup() * weight_layout::panel_bytes);
#pragma unroll
  for (int k = 0; k < fused_width; k += fragment_depth) {
    arch::wgmma<typename Piece::element, arch::contiguous::mn, Piece::over_channels>(
        to, tile::advance(origin, weight_layout::plain_offset(k, 0)), gradient.from_channel(k), adds || k > 0);
  }
}

/// A thread's share, in two rows of each layer.
struct layer_gradients {
  /// Moves a layer's to the block's sums, in `stored_column`'s order and times the `units` of their rows, or `Adds`
  /// them to those.
  template <bool Adds = false>
  TILEWELD_DEVICE void give_weight(const stage_job& job, int layer, const float (&units)[2] = {1, 1}) {
    const int thread = arch::fresh_thread_index();
    float* const first = sums_of(job, layer) + (tile::sum_row(thread, 0) * fused_width + thread % 4 * 4);
    const auto take = [&](int i) {
      const float sum = weights[layer][i] * units[i / 2 % 2];
      weights[layer][i] = 0;
      return sum;
    };
#pragma unroll
    for (int run = 0; run < fused_width / 8; ++run) {
      const int i = run / 2 * 8 + run % 2 * 2;
      float* const to = first + (tile::sum_row(0, i) * fused_width + tile::sum_column(0, i));
      const float4 sums{take(i), take(i + 1), take(i + 4), take(i + 5)};
      if constexpr (Adds) {
        arch::add_to_global(to, sums);
      } else {
        *reinterpret_cast<float4*>(to) = sums;
      }
    }
  }

  /// By a whole warp, for [layer][row]. Each of the four lanes that share those rows keeps one total.
  TILEWELD_DEVICE void add_to_biases(const float (&terms)[2][2]) {
    const auto exchange = [](int bit, float earlier, float later) {
      const bool is_later = (arch::fresh_thread_index() & bit) != 0;
      return (is_later ? later : earlier) + __shfl_xor_sync(all_lanes, is_later ? earlier : later, bit);
    };
    const float of_value = exchange(1, terms[0][0], terms[0][1]);
    bias += exchange(2, of_value, exchange(1, terms[1][0], terms[1][1]));
  }

  template <bool Adds = false>
  TILEWELD_DEVICE void give_biases(const stage_job& job) {
    const int thread = arch::fresh_thread_index();
    float* const to =
        sums_of(job, thread / 2 % 2) + (fused_width * fused_width + tile::sum_row(thread, thread % 2 * 2));
    if constexpr (Adds) {
      atomicAdd(to, bias);
    } else {
      *to = bias;
    }
    bias = 0;
  }

  TILEWELD_DEVICE static float* sums_of(const stage_job& job, int layer) {
    return job.sums + index_t{2 * arch::fresh_block_index() + layer} * layer_sums;
  }

  float bias = 0;
  float weights[2][fused_width / 2] = {};
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
