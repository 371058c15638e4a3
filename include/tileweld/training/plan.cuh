// Scratch matrices, and how the long axis of a weight gradient is shared out. It runs without a GPU.
#pragma once

#include <tileweld/core/memory.cuh>
#include <tileweld/gemm/plan.cuh>
#include <tileweld/tile/shapes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

/// In rows that start on multiples of 16 bytes.
template <class T>
view<T, 2> take_matrix(arena& memory, index_t rows, index_t columns) {
  const index_t pitch = round_up(columns, tma_alignment / static_cast<index_t>(sizeof(T)));
  return {memory.take<T>(rows * pitch), {rows, columns}, {pitch, 1}};
}

template <class T>
view<T, 1> take_vector(arena& memory, index_t count) {
  return {memory.take<T>(count), count};
}

/// With one axis cut in two, of which the first has `outer` positions.
template <class T, int Rank>
view<T, Rank + 1> split_axis(const view<T, Rank>& tensor, int axis, index_t outer) {
  index_t extents[Rank + 1];
  index_t strides[Rank + 1];
  for (int from = 0; from < Rank; ++from) {
    if (from <= axis) extents[from] = tensor.extent(from), strides[from] = tensor.stride(from);
    if (from >= axis) extents[from + 1] = tensor.extent(from), strides[from + 1] = tensor.stride(from);
  }
  extents[axis] = outer;
  extents[axis + 1] /= greatest<index_t>(outer, 1);
  strides[axis] *= extents[axis + 1];
  if constexpr (std::is_void_v<T>) {
    return {tensor.data(), tensor.type(), extents, strides};
  } else {
    return {tensor.data(), extents, strides};
  }
}

// What `warp_product` multiplies at a time. Its operands are padded to that with zeros.
inline constexpr int warp_outputs = 32;
using tile::chunk_bytes;
using tile::group_samples;

inline constexpr int tile_side = gemm::tile_m;

/// The most slices that k is cut into. It never falls as k grows.
inline index_t most_slices(index_t m, index_t n, index_t k, int multiprocessors) {
  constexpr index_t shallowest = 256;
  constexpr index_t deepest = 1 << 16;  // the tensor cores truncate as they accumulate
  constexpr double wave_cost = 0.05;    // for writing and reading its partial sums
  const index_t tiles = ceil_div(m, tile_side) * ceil_div(n, tile_side);
  index_t filling = 1;
  double best = 0;
  for (int waves = 1; waves <= 3; ++waves) {
    const index_t slices = waves * multiprocessors / tiles;
    const double use = static_cast<double>(slices * tiles) / (waves * multiprocessors) - wave_cost * waves;
    if (use > best) filling = slices, best = use;
  }
  return greatest(clamped<index_t>(k / shallowest, 1, filling), ceil_div(k, deepest));
}

/// Split-K: `slices` slices of one depth, and a last one with what is left over.
struct k_slices {
  index_t slices;
  index_t depth;
  index_t rest;

  index_t count() const { return slices + (rest > 0 ? 1 : 0); }
};

/// Depths are multiples of `step`. A rest takes a launch of its own, so a few slices are given up to avoid one.
inline k_slices slice_k(index_t k, index_t most, index_t step) {
  for (index_t slices = most; k > 0 && 8 * slices >= 7 * most; --slices) {
    if (slices == 1 || k % (slices * step) == 0) return {slices, k / slices, 0};
  }
  const index_t depth = k / most / step * step;
  return {depth == 0 ? 0 : most, depth, k - most * depth};
}

}  // namespace detail::training
TILEWELD_END_NAMESPACE
