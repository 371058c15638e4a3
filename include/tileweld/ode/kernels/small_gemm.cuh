// A 16-bit layer of the `wide` kernel, where the portable GEMM's tiles of 128 x 128 would leave most of the card idle.
//
// A block takes a square of 32 or 64 outputs and samples, and its warps divide the depth. A stage is eight panels of 32
// rows and 128 bytes, one fetched by each warp. At the end the warps add up their sums through shared memory.
//
//     side 2    two slices of depth, each [a, a, b, b];  a warp has a quarter of the square, and one slice
//     side 1    four slices, each [a, b];                a warp has the whole square, and half a slice
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/gemm/problem.cuh>
#include <tileweld/ode/kernels/fragment_finisher.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::small_gemm {

inline constexpr int warps = 8;
inline constexpr int panel_rows = 32;
inline constexpr int panel_depth = 64;
inline constexpr int ring_size = 3;
using panel = tile::swizzled_tile<__half, panel_rows, panel_depth>;
inline constexpr int stage_bytes = warps * panel::bytes;

/// A thread's part of 16 rows of a quarter.
using fragment = float[fragment_sums];

/// One warp's panel of each stage. What lies outside the matrix becomes zeros.
template <class T>
class panel_fetcher {
  static constexpr int run = tile::vector_length<T>;
  static constexpr int row_lanes = panel_depth / run;
  static constexpr int rows_at_once = warp_size / row_lanes;

 public:
  TILEWELD_DEVICE panel_fetcher(const view<const T, 3>& matrix, int first_row, int first_column)
      : start_(matrix.data()),
        pitch_(matrix.stride(1)),
        rows_left_(static_cast<int>(matrix.extent(1)) - first_row - row()),
        columns_left_(static_cast<int>(matrix.extent(2)) - first_column - column()),
        offset_((first_row + row()) * pitch_ + first_column + column()) {}

  TILEWELD_DEVICE void fetch(std::uint32_t to, int step) {
    const int row_bytes = clamped(columns_left_, 0, +run) * static_cast<int>(sizeof(T));
#pragma unroll
    for (int i = 0; i < panel_rows; i += rows_at_once) {
      const int bytes = i < rows_left_ ? row_bytes : 0;
      arch::copy_async(to + panel::offset(row() + i, column()), start_ + (bytes > 0 ? offset_ + i * pitch_ : 0), bytes);
    }
    offset_ += step;
    columns_left_ -= step;
  }

 private:
  TILEWELD_DEVICE static int row() { return arch::lane_index() / row_lanes; }
  TILEWELD_DEVICE static int column() { return arch::lane_index() % row_lanes * run; }

  const T* start_;
  index_t pitch_;
  int rows_left_;
  int columns_left_;
  index_t offset_;
};

/// Adds the product of two panels over 32 columns from `first` on.
template <class T>
TILEWELD_DEVICE void multiply(fragment (&sums)[2], std::uint32_t a_panel, std::uint32_t b_panel, int first) {
  const int lane = arch::lane_index();
#pragma unroll
  for (int k = 0; k < panel_depth / 2; k += 16) {
    std::uint32_t a[2][4];
    std::uint32_t b[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t offset = panel::offset(16 * i + lane % 16, first + k + lane / 16 * 8);
      arch::load_matrices(a[i], a_panel + offset);
      arch::load_matrices(b[i], b_panel + offset);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      arch::mma<T>(reinterpret_cast<float (&)[4]>(sums[i / 4][i % 4 * 4]), a[i / 4], b[i / 2 % 2][i % 2],
                   b[i / 2 % 2][i % 2 + 2]);
    }
  }
}

/// Block (x, y) takes the square of outputs x and samples y. All rows start on 16 bytes, and those of c have room for
/// an even length.
template <class T, class Out, class Epilogue>
__global__ void __launch_bounds__(warps* warp_size, 2)
    kernel(const __grid_constant__ gemm::arguments<T, Out> args, int side, const __grid_constant__ Epilogue epilogue) {
  if constexpr (arch::has_sm80) {
    const int warp = arch::warp_index();
    const int lane = arch::lane_index();
    const int quarters = side * side;
    const int slice = warp / (2 * side);
    const int step = warps / (2 * side) * panel_depth;
    const auto first_row = static_cast<int>(blockIdx.y) * side * panel_rows;
    const auto first_column = static_cast<int>(blockIdx.x) * side * panel_rows;
    const bool fetches_a = warp / side % 2 == 0;
    panel_fetcher<T> fetcher(fetches_a ? args.a : args.b,
                             (fetches_a ? first_row : first_column) + warp % side * panel_rows, slice * panel_depth);
    const std::uint32_t ring = arch::shared_address(arch::dynamic_shared());
    const int stages = ceil_div(static_cast<int>(args.a.extent(2)), step);
    const auto fetch = [&](int stage) {
      if (stage < stages) fetcher.fetch(ring + stage % ring_size * stage_bytes + warp * panel::bytes, step);
      arch::commit_copies();
    };
    arch::wait_for_previous_grid();
#pragma unroll
    for (int stage = 0; stage < ring_size - 1; ++stage) fetch(stage);

    // The first warps each finish one fragment of a quarter.
    const int quarter = warp % quarters;
    const int half = warp / quarters;
    const fragment_finisher<Out, Epilogue> finisher(args.c, epilogue,
                                                    first_row + quarter / 2 * panel_rows + half * fragment_rows,
                                                    first_column + quarter % 2 * panel_rows, half < 2);

    fragment sums[2] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      arch::wait_for_copies<ring_size - 2>();
      __syncthreads();
      fetch(stage + ring_size - 1);
      const std::uint32_t panels = ring + stage % ring_size * stage_bytes + slice * 2 * side * panel::bytes;
      const std::uint32_t a = panels + quarter / 2 * panel::bytes;
      const std::uint32_t b = panels + (side + quarter % 2) * panel::bytes;
      multiply<T>(sums, a, b, warp % 2 * panel_depth / 2);
      if (side == 2) multiply<T>(sums, a, b, (1 - warp % 2) * panel_depth / 2);
    }
    arch::let_next_grid_start();  // any sooner, its blocks would crowd on the few free multiprocessors

    auto& parts = *arch::dynamic_shared<float[warps][2][panel_rows / 2][warp_size]>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < panel_rows; ++i) parts[warp][i / 16][i % 16][lane] = sums[i / 16][i % 16];
    __syncthreads();
    if (half >= 2) return;
    fragment results = {};
#pragma unroll 2
    for (int other = quarter; other < warps; other += quarters) {
#pragma unroll
      for (int i = 0; i < panel_rows / 2; ++i) results[i] += parts[other][half][i][lane];
    }
    finisher.finish(args.c, epilogue, results);
  }
}

}  // namespace detail::ode::small_gemm
TILEWELD_END_NAMESPACE
