// The gating projection's copy of a float x, in __half: 11 bits like tf32, at twice its rate.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/hyena/gating.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas::gating {

/// The scale for values up to `largest`. Those down to 2^-28 of it keep all their bits.
TILEWELD_DEVICE float half_scale(float largest) {
  constexpr int exponent = 14;
  return tile::scale_to_exponent(largest, exponent);
}

/// Each sample as whole tiles with their halos. A tile's runs take turns by pairs of tokens, as the lanes' sums do.
struct half_copy {
  view<__half, 3> values;  // [batch, tiles * loaded_tokens, inputs], in rows that are padded to 16 bytes
  view<float, 2> units;    // [batch, tiles * tile_runs]: the power of two that 1 in a run stands for
};

inline constexpr int token_lanes = 16;
inline constexpr int copy_threads = loaded_run_tokens * token_lanes;
inline constexpr int copy_inputs_step = max_stages * stage_depth / 3;  // there are three kernels

/// As many as the registers allow.
template <int Inputs>
inline constexpr int resident_copy_blocks = 4 - Inputs / copy_inputs_step;

/// A block holds one run in registers, with 16 lanes for each token of up to `Inputs`. `left` tokens of the halo come
/// before the run.
template <int Inputs>
__global__ void __launch_bounds__(copy_threads, resident_copy_blocks<Inputs>)
    copy_to_half(const view<const float, 3> x, const half_copy to, int left) {
  if constexpr (arch::has_sm90a) {
    constexpr int width = tile::vector_length<float>;
    constexpr int vectors = Inputs / token_lanes / width;
    constexpr int warps = copy_threads / warp_size;
    __shared__ float warp_largest[warps];
    const unsigned sample = blockIdx.x / static_cast<unsigned>(to.units.extent(1));
    const unsigned run = blockIdx.x % static_cast<unsigned>(to.units.extent(1));
    const unsigned n = threadIdx.x / token_lanes;
    const unsigned token = run * run_tokens + n - left;  // wraps to past the end before the sample's start
    const auto inputs = static_cast<int>(x.extent(2));
    const auto start = [](int i) { return (i * token_lanes + static_cast<int>(threadIdx.x % token_lanes)) * width; };
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();

    float values[vectors][width] = {};
    if (token < x.extent(1)) {
      const float* from = &x(sample, token, 0);
      if (x.stride(2) == 1 && inputs % width == 0 && is_aligned(from, tile::vector_bytes)) {
#pragma unroll
        for (int i = 0; i < vectors; ++i) {
          if (start(i) >= inputs) continue;
          const float4 loaded = __ldcs(reinterpret_cast<const float4*>(from + start(i)));
          memcpy(values[i], &loaded, sizeof loaded);
        }
      } else {
#pragma unroll
        for (int i = 0; i < vectors * width; ++i) {
          if (const int input = start(i / width) + i % width; input < inputs)
            values[i / width][i % width] = from[input * x.stride(2)];
        }
      }
    }

    float largest = 0;
#pragma unroll
    for (int i = 0; i < vectors * width; ++i) largest = fmaxf(largest, fabsf(values[i / width][i % width]));
    largest = tile::max_over_lanes(largest);
    if (arch::lane_index() == 0) warp_largest[threadIdx.x / warp_size] = largest;
    __syncthreads();
    const float scale = half_scale(tile::max_over_lanes(warp_largest[arch::lane_index() % warps]));

    __half* row =
        &to.values(sample, run / tile_runs * loaded_tokens + (n / 2 * tile_runs + run % tile_runs) * 2 + n % 2, 0);
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
#pragma unroll
      for (int k = 0; k < width; ++k) values[i][k] *= scale;
      if (start(i) < inputs) tile::store_vector(row + start(i), values[i]);
    }
    if (threadIdx.x == 0) to.units(sample, run) = 1 / scale;
  }
}

}  // namespace detail::hyenas::gating
TILEWELD_END_NAMESPACE
