// A 16-bit layer of the `wide` kernel, where the portable GEMM's tiles of 128 x 128 would leave most of the card idle.
//
// A block takes a square of 32 or 64 outputs and samples. Eight warps fetch, each one panel of 32 rows and 128 bytes of
// every stage, and as many multiply: all samples by 32 outputs, over half a panel's depth. At the end the fetching
// warps, which hold the epilogue's terms, add up the others' sums.
//
//     side 2    a stage is two slices of depth, each [a, a, b, b]
//     side 1    it is four slices, each [a, b]
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/gemm/problem.cuh>
#include <tileweld/ode/kernels/fragment_finisher.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::small_gemm {

inline constexpr int warps = 8;  // of each role
inline constexpr int threads = 2 * warps * warp_size;
inline constexpr int panel_rows = 32;
inline constexpr int panel_depth = 64;
inline constexpr int panel_fragments = panel_rows / fragment_rows;
inline constexpr int ring_size = 3;
using panel = tile::swizzled_tile<__half, panel_rows, panel_depth>;

union storage {
  unsigned char stages[ring_size][warps][panel::bytes];
  fragment_part parts[warps][2 * panel_fragments];
};

TILEWELD_DEVICE std::uint32_t panel_at(int stage, int which) {
  return arch::shared_address(arch::dynamic_shared<storage>()->stages[stage % ring_size][which]);
}

/// The two roles meet here.
TILEWELD_DEVICE void sync() { arch::meet_threads(1, threads); }

/// One warp's panel of each stage. The matrix's last row stands in for those after it, and zeros for such columns.
template <class T>
class panel_fetcher {
  static constexpr int run = tile::vector_length<T>;
  static constexpr int row_lanes = panel_depth / run;
  static constexpr int rows_at_once = warp_size / row_lanes;

 public:
  TILEWELD_DEVICE panel_fetcher(const view<const T, 3>& matrix, int first_row, int first_column)
      : columns_left_(static_cast<int>(matrix.extent(2)) - first_column - column()) {
    const T* start = matrix.data() + (columns_left_ > 0 ? first_column + column() : 0);
    const auto pitch = static_cast<std::uint32_t>(matrix.stride(1) * sizeof(T));
    const int last_row = static_cast<int>(matrix.extent(1)) - 1;
#pragma unroll
    for (int i = 0; i < panel_rows / rows_at_once; ++i)
      rows_[i] = arch::add_product(start, pitch, least(first_row + row(i), last_row));
  }

  TILEWELD_DEVICE void fetch(std::uint32_t to, int step) {
    const int bytes = clamped(columns_left_, 0, +run) * static_cast<int>(sizeof(T));
    columns_left_ -= step;
#pragma unroll
    for (int i = 0; i < panel_rows / rows_at_once; ++i) {
      // The swizzle repeats after eight rows.
      arch::copy_async(to + panel::offset(row(i % 2), column()) + panel::offset(i / 2 * 8, 0), rows_[i], bytes);
      rows_[i] = arch::add_product(rows_[i], sizeof(T), columns_left_ > 0 ? step : 0);
    }
  }

 private:
  TILEWELD_DEVICE static int row(int i) { return i * rows_at_once + arch::lane_index() / row_lanes; }
  TILEWELD_DEVICE static int column() { return arch::lane_index() % row_lanes * run; }

  const T* rows_[panel_rows / rows_at_once];
  int columns_left_;
};

/// By the warps that multiply. Warp w has the outputs of panel w % Side.
template <class T, int Side>
TILEWELD_DEVICE void multiply(int warp, int stages) {
  constexpr int fragments = Side * panel_fragments;
  const int lane = arch::lane_index();
  const int first_panel = warp / (2 * Side) * (2 * Side);
  const int first_column = warp / Side % 2 * (panel_depth / 2);
  float sums[fragments][fragment_sums] = {};
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    sync();
#pragma unroll
    for (int k = 0; k < panel_depth / 2; k += 16) {
      const auto load = [&](std::uint32_t (&to)[4], int from, int fragment, int row, int column) {
        arch::load_matrices(to, panel_at(stage, first_panel + from + fragment / panel_fragments) +
                                    panel::offset(fragment % panel_fragments * 16 + row, first_column + k + column));
      };
      std::uint32_t b[panel_fragments][4];
#pragma unroll
      for (int j = 0; j < panel_fragments; ++j)
        load(b[j], Side + warp % Side, j, lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
#pragma unroll
      for (int i = 0; i < fragments; ++i) {
        std::uint32_t a[4];
        load(a, 0, i, lane % 16, lane / 16 * 8);
#pragma unroll
        for (int j = 0; j < fragment_sums / 4; ++j)
          arch::mma<T>(reinterpret_cast<float (&)[4]>(sums[i][4 * j]), a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
  sync();
#pragma unroll
  for (int i = 0; i < fragments; ++i) store_part(arch::dynamic_shared<storage>()->parts[warp][i], sums[i]);
  sync();
}

/// Block (x, y) takes the square of outputs x and samples y. All rows start on 16 bytes, and those of c have room for
/// an even length.
template <class T, class Out, class Epilogue>
__global__ void __launch_bounds__(threads, 1)
    kernel(const __grid_constant__ gemm::arguments<T, Out> args, int side, const __grid_constant__ Epilogue epilogue) {
  if constexpr (arch::has_sm80) {
    const int warp = arch::warp_index() % warps;
    const int step = warps / (2 * side) * panel_depth;
    const int stages = ceil_div(static_cast<int>(args.a.extent(2)), step);
    arch::let_next_grid_start();
    if (arch::warp_index() >= warps) return side == 1 ? multiply<T, 1>(warp, stages) : multiply<T, 2>(warp, stages);

    const auto first_row = static_cast<int>(blockIdx.y) * side * panel_rows;
    const auto first_column = static_cast<int>(blockIdx.x) * side * panel_rows;
    const int panel_of_square = warp & (side - 1);
    const bool fetches_a = (warp & side) == 0;
    panel_fetcher<T> fetcher(fetches_a ? args.a : args.b,
                             (fetches_a ? first_row : first_column) + panel_of_square * panel_rows,
                             (warp >> side) * panel_depth);
    const auto fetch = [&](int stage) {
      if (stage < stages) fetcher.fetch(panel_at(stage, warp), step);
      arch::commit_copies();
    };
    if (fetches_a) arch::wait_for_previous_grid();  // the weights are older
#pragma unroll
    for (int stage = 0; stage < ring_size - 1; ++stage) fetch(stage);
    arch::wait_for_previous_grid();

    const int fragment = warp >> (side - 1);  // down the square
    const bool finishes = fragment < side * panel_fragments;
    const fragment_finisher<Out, Epilogue> finisher(args.c, epilogue, first_row + fragment * fragment_rows,
                                                    first_column + panel_of_square * panel_rows, finishes);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      arch::wait_for_copies<ring_size - 2>();
      sync();
      fetch(stage + ring_size - 1);
    }
    sync();  // the ring is free
    sync();  // the parts are in it
    if (!finishes) return;
    float totals[fragment_sums] = {};
#pragma unroll 4
    for (int other = panel_of_square; other < warps; other += side)
      add_part(totals, arch::dynamic_shared<storage>()->parts[other][fragment]);
    finisher.finish(args.c, epilogue, totals);
  }
}

}  // namespace detail::ode::small_gemm
TILEWELD_END_NAMESPACE
