// How the streams lie between the projections, and how the kernels with a state share out their rows. Both projections
// see them as [channels, tokens], so that the in-projection writes what the convolutions read, and the out-projection
// reads what they write. All of it runs without a GPU.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/gemm/problem.cuh>
#include <tileweld/hyena/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

/// Rows start on cache lines, which the projections' stores then fill whole.
inline constexpr int row_alignment_bytes = 128;
inline constexpr index_t gemm_tokens = 256;  // in the widest tile
inline constexpr index_t short_length = gemm_tokens;
inline constexpr index_t max_joined_tokens = index_t{1} << 30;

template <class T>
constexpr index_t aligned_pitch(index_t elements) {
  return round_up(elements, row_alignment_bytes / static_cast<index_t>(sizeof(T)));
}

/// Whether a [batch, length, features] tensor is also one run of tokens, which a single GEMM can take.
template <class T>
bool can_join_samples(const view<T, 3>& tensor) {
  return (tensor.extent(0) == 1 || tensor.stride(0) == tensor.extent(1) * tensor.stride(1)) &&
         tensor.extent(0) * tensor.extent(1) <= max_joined_tokens;
}

template <class T>
view<T, 3> join_samples(const view<T, 3>& tensor) {
  return {tensor.data(),
          {1, tensor.extent(0) * tensor.extent(1), tensor.extent(2)},
          {0, tensor.stride(1), tensor.stride(2)}};
}

/// Samples with no gap between them save the projections each one's last, ragged tile. At an odd length that also
/// leaves their rows unaligned, so it must then save a tenth of the work. `joinable` tells whether the tensors on the
/// far side of the projections can join their samples.
template <class T>
constexpr bool prefers_gapless(index_t length, bool joinable) {
  return length < short_length || length * static_cast<index_t>(sizeof(T)) % tma_alignment == 0 ||
         (joinable && 10 * round_up(length, gemm_tokens) > 11 * length);
}

/// Carves [batch, channels, length] streams, in a size that does not depend on `gapless`. Short samples always are.
template <class T>
view<T, 3> carve_streams(arena& memory, index_t batch, index_t channels, index_t length, bool gapless) {
  const bool is_short = length < short_length;
  const index_t channel_stride = is_short ? aligned_pitch<T>(batch * length) : batch * aligned_pitch<T>(length);
  return {memory.take<T>(channels * channel_stride),
          {batch, channels, length},
          {gapless || is_short ? length : aligned_pitch<T>(length), channel_stride, 1}};
}

inline constexpr int least_team = 4;
inline constexpr int scan_threads = 128;

/// The warps of the scan that fill a card twice.
constexpr index_t scan_warps(int multiprocessors) { return index_t{32} * multiprocessors; }

/// See kernels/scan.cuh.
struct scan_shape {
  int team = least_team;  // lanes
  int segments = 1;
  int tiles = 1;      // of a segment
  bool starts_early;  // each row at the 16-byte boundary before it, so that its runs are whole vectors

  constexpr scan_shape(index_t rows, index_t length, int run, bool early, int multiprocessors) : starts_early(early) {
    constexpr index_t most_segments = 128;  // each adds up those before it
    const index_t steps = length + (early ? tma_alignment / 2 - 1 : 0);
    while (team < warp_size && team * run < steps) team *= 2;
    const index_t all_tiles = ceil_div(steps, team * run);
    // Summing costs half as much again, so it must at least double the warps.
    const index_t wanted = scan_warps(multiprocessors) / 2 / rows;
    tiles = static_cast<int>(ceil_div(all_tiles, clamped<index_t>(wanted, 1, most_segments)));
    segments = static_cast<int>(ceil_div(all_tiles, tiles));
  }
};

inline constexpr int step_threads = 256;
inline constexpr int step_lanes = 16;
inline constexpr int step_entries = 8;  // of a state, that a thread has in flight

/// The threads that share a row in a single step: a part of a warp, or a whole block.
constexpr int step_team(index_t longest_state) {
  if (longest_state <= least_team * step_entries) return least_team;
  return longest_state <= 4 * step_lanes * step_entries ? step_lanes : step_threads;
}

template <class Tiles>
using tiles_or_default = std::conditional_t<std::is_same_v<Tiles, automatic_tiles>, hyena_tiles, Tiles>;

template <class Tiles>
struct projection_widths {
  using type = gemm::widths<Tiles::projection_columns>;
};

template <>
struct projection_widths<automatic_tiles> {
  using type = gemm::all_widths;
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
