// The weights of the fused kernels that multiply scaled __half.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/tile/runs.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/triangle/backward/kernels/scales.cuh>
#include <tileweld/triangle/kernels/scaling.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// One stage's two weights as they lie in shared memory, each row scaled by a power of two to fill __half. A second
/// part holds what the first has rounded off.
template <int Parts>
struct alignas(tile::vector_bytes) scaled_weights {
  unsigned char rows[2][Parts][weight_layout::bytes];
  std::uint8_t exponents[2][fused_width];  // of what a 1 of each row stands for
};

/// A warp for each row. A grid's y picks the layer, and its z the stage.
template <class Weights>
__global__ void __launch_bounds__(tile::run_threads) scale_weights(const __grid_constant__ packing<Weights> job) {
  if constexpr (arch::has_sm90a) {
    constexpr int length = fused_width / warp_size;
    const int row = static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) / warp_size);
    const int first = arch::lane_index() * length;
    const view<const float, 2>& weight = job.weights[blockIdx.z][blockIdx.y];
    Weights& to = job.to[blockIdx.z];
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    float values[length];
#pragma unroll
    for (int i = 0; i < length; ++i)
      values[i] = row < weight.extent(0) && first + i < weight.extent(1) ? weight(row, first + i) : 0;
    const float scale = tile::scale_to_exponent(arch::warp_amax(amax_of(values)), top_exponent);
#pragma unroll
    for (int i = 0; i < length; ++i) values[i] *= scale;
#pragma unroll
    for (unsigned char* part : to.rows[blockIdx.y]) {
      tile::store_vector(reinterpret_cast<__half*>(part + weight_layout::offset(row, first)), values);
      keep_remainders(values);
    }
    if (first == 0) to.exponents[blockIdx.y][row] = cell_amax(tile::exact_inverse(scale)).exponent();
  }
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
