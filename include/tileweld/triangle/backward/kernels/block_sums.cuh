// Adds up the gradients that the blocks of a fused stage hold, in a fixed order.
#pragma once

#include <tileweld/tile/runs.cuh>
#include <tileweld/triangle/backward/pack.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// The column that a block stores at this place of a weight's row. Each of its threads then has runs of four.
TILEWELD_HOST_DEVICE constexpr int stored_column(int place) {
  return place / 16 * 16 + place % 4 / 2 * 8 + place % 16 / 4 * 2 + place % 2;
}

struct block_sums {
  view<const float, 4> terms;         // [blocks, layer, rows + 1, columns]; the last row is the bias's
  folded_gradients<float> totals[4];  // of one stage's layers, or of both sides'
};

/// Block (row, layer) has all of its row's terms in flight at once, since they come from L2. Each warp takes some
/// blocks.
template <int Width>
__global__ void __launch_bounds__(tile::run_threads) add_block_sums(const __grid_constant__ block_sums job) {
  constexpr int length = Width / warp_size;
  constexpr int warps = tile::run_threads / warp_size;
  constexpr int batch = 18;
  __shared__ float of_warp[warps][Width];
  const auto row = static_cast<int>(blockIdx.x);
  const int warp = static_cast<int>(threadIdx.x) / warp_size;
  const int first = arch::lane_index() * length;
  const bool is_bias = row == Width;
  float sums[length] = {};
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for (int start = warp; start < job.terms.extent(0); start += batch * warps) {
    float terms[batch][length] = {};
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int block = start + i * warps;
      if (block < job.terms.extent(0)) tile::load_vector(terms[i], &job.terms(block, blockIdx.y, row, first));
    }
#pragma unroll
    for (int i = 0; i < batch * length; ++i) sums[i % length] += terms[i / length][i % length];
  }
#pragma unroll
  for (int i = 0; i < length; ++i) of_warp[warp][is_bias ? first + i : stored_column(first + i)] = sums[i];
  __syncthreads();

  const folded_gradients<float>& to = job.totals[blockIdx.y];
  const auto column = static_cast<int>(threadIdx.x);
  if (is_bias ? column >= to.bias.extent(0) : row >= to.weight.extent(0) || column >= to.weight.extent(1)) return;
  float total = 0;
#pragma unroll
  for (const auto& sum : of_warp) total += sum[column];
  (is_bias ? to.bias(column) : to.weight(row, column)) = total;
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
