// What a warp of the gating projection does with a tile's sums: the short filters, and the way out.
//
// Four lanes share a row. In a 16-bit x, which is loaded as it lies, they hold pairs of tokens in turn and pass each
// other the neighbours. The copy of a float x is ordered so that each holds one run of tokens, with its halo.
#pragma once

#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/hyena/kernels/gating_geometry.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::gating {

inline constexpr int slot_bytes = strip_rows * tile_tokens * static_cast<int>(sizeof(float));

using tile_sums = float[loaded_tokens / 2];

/// Where a lane keeps its n-th sum of the row that it has in strip `half`.
TILEWELD_DEVICE constexpr int sum_index(int half, int n) { return n / 2 * 4 + 2 * half + n % 2; }

/// Filters the lane's row of strip `half`, whose first sum is token `first`. Each result takes the place of the first
/// sum of its window. `token_unit` is what 1 in the lane's tokens stands for.
template <class T>
TILEWELD_DEVICE void filter_row(tile_sums& sums, int half, const row_filter& filter, float token_unit, int first,
                                int length) {
  const int lane = arch::lane_index();
  const auto sum = [&](int n) -> float& { return sums[sum_index(half, n)]; };
  const float unit = is_16_bit<T> ? 1 : filter.unit * token_unit;
#pragma unroll
  for (int n = 0; n < loaded_run_tokens; ++n) sum(n) = fmaf(sum(n), unit, filter.bias);
  if (first < 0 || first + tile_tokens + window - 1 > length) {
#pragma unroll
    for (int n = 0; n < loaded_run_tokens; ++n) {
      const int token =
          first + (is_16_bit<T> ? tile::sum_column(lane, sum_index(0, n)) : lane % tile_runs * run_tokens + n);
      if (static_cast<unsigned>(token) >= static_cast<unsigned>(length)) sum(n) = 0;
    }
  }

#pragma unroll
  for (int n = 0; n < run_tokens; n += 2) {
    float inputs[] = {sum(n), sum(n + 1), sum(n + 2), sum(n + 3)};
    if constexpr (is_16_bit<T>) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        inputs[2 + i] = __shfl_sync(all_lanes, lane % tile_runs == 0 ? inputs[2 + i] : inputs[i], lane + 1, tile_runs);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sum(n + i) = filter.offset;
#pragma unroll
      for (int k = 0; k < window; ++k) sum(n + i) = fmaf(filter.taps[k], inputs[i + k], sum(n + i));
    }
  }
}

/// A warp's way out. Its slot holds two 16-bit strips, in panels of 64 tokens, or one of floats, a line for each lane.
template <class T>
class strip_writer {
 public:
  TILEWELD_DEVICE strip_writer(const CUtensorMap& map, unsigned char* slot) : map_(map), slot_(slot) {}

  TILEWELD_DEVICE void write(const tile_sums& sums, int half, tile_place tile, strip place) {
    const int lane = arch::lane_index();
    const auto sum = [&](int n) { return sums[sum_index(half, n)]; };
    unsigned char* to = slot_ + next_;
    next_ = (next_ + layout::bytes) % slot_bytes;
    arch::wait_for_store_reads<slot_bytes / layout::bytes - 1>();
    __syncwarp();
    if constexpr (is_16_bit<T>) {
      const auto pair = [&](int n) { return arch::pack<T>(sum(n), sum(n + 1)); };
#pragma unroll
      for (int n = 0; n < run_tokens; n += 8) {
        arch::store_matrices(arch::shared_address(to) + layout::offset(lane % 8, n * tile_runs + lane / 8 * 8),
                             {pair(n), pair(n + 2), pair(n + 4), pair(n + 6)});
      }
    } else {
#pragma unroll
      for (int n = 0; n < run_tokens; n += 4) {
        *reinterpret_cast<float4*>(to + layout::offset(lane, n)) = {sum(n), sum(n + 1), sum(n + 2), sum(n + 3)};
      }
    }
    arch::fence_async_shared();
    __syncwarp();
    if (!arch::elect_one()) return;
    if constexpr (is_16_bit<T>) {
#pragma unroll
      for (int token = 0; token < tile_tokens; token += layout::panel_columns) {
        arch::tma_store(map_, {tile.sample, place.stream, place.first_channel, tile.token + token},
                        arch::shared_address(to) + layout::plain_offset(0, token));
      }
    } else {
      arch::tma_store(map_, {tile.sample, place.stream, place.first_channel, tile.token / run_tokens, 0},
                      arch::shared_address(to));
    }
    arch::commit_stores();
  }

 private:
  using layout = std::conditional_t<is_16_bit<T>, tile::swizzled_tile<T, strip_rows, tile_tokens>,
                                    tile::swizzled_tile<T, warp_size, run_tokens>>;

  const CUtensorMap& map_;
  unsigned char* slot_;
  unsigned next_ = 0;
};

}  // namespace detail::hyena::gating
TILEWELD_END_NAMESPACE
