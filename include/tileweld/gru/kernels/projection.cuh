// The input projection of few inputs in fp32, by plain float products.
//
// Split operands lose a fixed share of each product, while a float sum's error grows with its length. For a short sum
// they are thus less accurate, and hardly faster: the stores take most of the time.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/gru/kernels/geometry.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// A block's share of the projection. Eight lanes share some positions, and take the columns in runs.
struct projection_tile {
  static constexpr int element_bytes = sizeof(float);
  static constexpr int run = tile::vector_length<float>;
  static constexpr int lanes_across = 8;
  static constexpr int most_inputs = lanes_across * run;
  static constexpr int lane_positions = 8;
  static constexpr int lane_columns = gates * run;
  static constexpr int threads = 128;
  static constexpr int positions = threads / lanes_across * lane_positions;
  static constexpr int columns = lanes_across * lane_columns;

  /// A lane's `i`-th column, whose weights are row `i * lanes_across + lane` in shared memory.
  TILEWELD_DEVICE static int column(int lane, int i) { return (i / run * lanes_across + lane) * run + i % run; }

  /// Of a row in shared memory. An odd number of vectors spreads neighbouring rows over the banks.
  TILEWELD_HOST_DEVICE static int pitch(index_t inputs) { return (static_cast<int>(ceil_div(inputs, run)) | 1) * run; }
  static int shared_bytes(index_t inputs) { return (columns + positions) * pitch(inputs) * element_bytes; }
};

/// to[step, sample, :] = weights x[step, sample, :]. The rows of `weights` end in zeros, to a whole vector.
template <class Tile>
__global__ void __launch_bounds__(Tile::threads, 3)
    project_plainly(const __grid_constant__ view<const float, 3> x,
                    const __grid_constant__ view<const float, 2> weights, float* to) {
  if constexpr (arch::has_sm80) {
    const auto batch = static_cast<int>(x.extent(1));
    const auto inputs = static_cast<int>(x.extent(2));
    const auto width = static_cast<int>(weights.extent(0));
    const int depth = round_up(inputs, Tile::run);
    const int pitch = Tile::pitch(inputs);
    const unsigned across = width / Tile::columns;
    const auto first_column = static_cast<int>(blockIdx.x % across) * Tile::columns;
    const auto first = static_cast<int>(blockIdx.x / across) * Tile::positions;
    const auto lane = static_cast<int>(threadIdx.x % Tile::lanes_across);
    const auto down = static_cast<int>(threadIdx.x / Tile::lanes_across);
    constexpr int step_down = Tile::threads / Tile::lanes_across;
    const int count =
        ceil_div(static_cast<int>(x.extent(0)) * batch - first - down, step_down);  // of the lane's positions
    float* shared_weights = arch::dynamic_shared<float>();
    float* shared_x = shared_weights + (Tile::columns + down) * pitch;

    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for (int row = down; row < Tile::columns; row += step_down) {
      const float* from = &weights(first_column + Tile::column(row % Tile::lanes_across, row / Tile::lanes_across), 0);
      if (const int k = lane * Tile::run; k < depth)
        arch::copy_async(arch::shared_address(shared_weights + row * pitch + k), from + k);
    }
    for (int i = 0; i < least(count, Tile::lane_positions); ++i) {
      const int position = first + down + i * step_down;
      const float* from = &x(position / batch, position % batch, 0);
      for (int k = lane; k < depth; k += Tile::lanes_across) {
        arch::copy_async<Tile::element_bytes>(arch::shared_address(shared_x + i * step_down * pitch + k),
                                              from + least(k, inputs - 1) * x.stride(2),
                                              k < inputs ? Tile::element_bytes : 0);
      }
    }
    arch::commit_copies();
    arch::wait_for_copies();
    __syncthreads();

    float sums[Tile::lane_positions][gates][Tile::run] = {};
#pragma unroll 1
    for (int k = 0; k < depth; k += Tile::run) {
      float of_position[Tile::lane_positions][Tile::run];
#pragma unroll
      for (int i = 0; i < Tile::lane_positions; ++i)
        tile::load_vector(of_position[i], shared_x + i * step_down * pitch + k);
#pragma unroll
      for (int column = 0; column < Tile::lane_columns; ++column) {
        float of_column[Tile::run];
        tile::load_vector(of_column, shared_weights + (column * Tile::lanes_across + lane) * pitch + k);
#pragma unroll
        for (int i = 0; i < Tile::run * Tile::lane_positions; ++i) {
          const int position = i % Tile::lane_positions;
          float& sum = sums[position][column / Tile::run][column % Tile::run];
          sum = fmaf(of_column[i / Tile::lane_positions], of_position[position][i / Tile::lane_positions], sum);
        }
      }
    }

    to += index_t{first + down} * width + first_column;
#pragma unroll
    for (int i = 0; i < Tile::lane_positions && i < count; ++i, to += step_down * width) {
#pragma unroll
      for (int run = 0; run < gates; ++run) tile::store_vector(to + Tile::column(lane, run * Tile::run), sums[i][run]);
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
