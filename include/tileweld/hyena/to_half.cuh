// Floats as __half operands: 11 bits like tf32, at twice its rate. A power of two for each token keeps them in range.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/launch.cuh>
#include <tileweld/core/view.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas {

/// The scale for values up to `largest`. Those down to 2^-22 of it keep all their bits.
TILEWELD_DEVICE float half_scale(float largest) {
  constexpr int exponent = 8;
  return tile::scale_to_exponent(largest, exponent);
}

struct half_tokens {
  view<__half, 3> values;  // [batch, length, inputs], in rows that are padded to 16 bytes
  view<float, 2> units;    // what 1 in a token stands for, with a margin of zeros on either side of each sample
};

inline constexpr int to_half_threads = 256;
inline constexpr int lane_inputs = 24;

/// The lanes that share a token: 8, 16 or 32.
constexpr int lanes_for(index_t inputs) {
  return inputs <= 8 * lane_inputs ? 8 : inputs <= 16 * lane_inputs ? 16 : warp_size;
}

inline launch_shape to_half_shape(const half_tokens& to) {
  launch_shape shape{
      dim3(static_cast<unsigned>(ceil_div(to.units.size() * lanes_for(to.values.extent(2)), to_half_threads))),
      to_half_threads};
  shape.overlap_previous = true;
  return shape;
}

/// `Lanes` neighbouring lanes hold one token in registers. `margin` units come before a sample's first.
template <int Lanes>
__global__ void __launch_bounds__(to_half_threads)
    tokens_to_half(const view<const float, 3> x, const half_tokens to, int margin) {
  if constexpr (arch::has_sm90a) {
    constexpr int run = tile::vector_length<float>;
    constexpr int runs = lane_inputs / run;
    const auto lane = static_cast<int>(threadIdx.x % Lanes);
    const unsigned unit = blockIdx.x * (to_half_threads / Lanes) + threadIdx.x / Lanes;
    const unsigned sample = unit / static_cast<unsigned>(to.units.extent(1));
    const unsigned token = unit % static_cast<unsigned>(to.units.extent(1)) - margin;
    const int inputs = sample < x.extent(0) && token < x.extent(1) ? static_cast<int>(x.extent(2)) : 0;
    const float* from = x.data() + x.offset(sample, token, 0);
    const auto start = [lane](int i) { return (i * Lanes + lane) * run; };
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();

    float values[runs][run] = {};
    if (x.stride(2) == 1 && inputs % run == 0 && is_aligned(from, tile::vector_bytes)) {
#pragma unroll
      for (int i = 0; i < runs; ++i) {
        if (start(i) >= inputs) continue;
        const float4 loaded = __ldcs(reinterpret_cast<const float4*>(from + start(i)));
        memcpy(values[i], &loaded, sizeof loaded);
      }
    } else {
#pragma unroll
      for (int i = 0; i < lane_inputs; ++i) {
        if (const int input = start(i / run) + i % run; input < inputs)
          values[i / run][i % run] = from[input * x.stride(2)];
      }
    }
    float largest = 0;
#pragma unroll
    for (int i = 0; i < lane_inputs; ++i) largest = fmaxf(largest, fabsf(values[i / run][i % run]));
    const float scale = half_scale(tile::max_over_lanes<Lanes>(largest));
#pragma unroll
    for (int i = 0; i < runs; ++i) {
#pragma unroll
      for (int k = 0; k < run; ++k) values[i][k] *= scale;
      if (start(i) < inputs)
        tile::store_vector(to.values.data() + to.values.offset(sample, token, 0) + start(i), values[i]);
    }
    if (lane == 0 && sample < x.extent(0)) to.units.data()[unit] = inputs > 0 ? 1 / scale : 0;
  }
}

}  // namespace detail::hyenas
TILEWELD_END_NAMESPACE
