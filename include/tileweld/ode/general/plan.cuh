// The general kernel's shared memory, and how it shares out a batch. It runs without a GPU.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/ode/problem.cuh>
#include <tileweld/tile/shapes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

inline constexpr int threads = 256;
inline constexpr int resident_blocks = 2;  // on a multiprocessor, so that one works while the other is at a barrier
inline constexpr int tile_outputs = 16;
inline constexpr int row_lanes = 4;  // that share a row between products, and a sample in the solver
inline constexpr int warp_samples = warp_size / row_lanes;
inline constexpr int most_rows = threads / row_lanes;

/// A lane's 16 bytes of a chunk hold this many neighbouring numbers: doubles, or floats as two planes of fp16.
template <class Real>
inline constexpr int run_of = 16 / static_cast<int>(sizeof(Real));

/// A sample's place in its solve.
struct progress {
  double t;
  double length;    // of the step in hand
  double proposal;  // the size that the error asks for
  int mark;         // the next time to land on
  int steps;
  bool is_clipped;  // the step ends on that
  bool is_live;
};

/// Where the arrays start in shared memory, in bytes. A row is a sample, or the tangent that follows its sample.
struct layout {
  layout() = default;

  layout(const network_shape& shape, int row_count, int real_bytes) : rows(row_count) {
    const int widest = (std::max)({shape.widest_hidden(), shape.outputs(), static_cast<int>(shape.all_columns()),
                                   shape.has_time_biases() ? shape.time_features : 0});
    const auto operand_bytes = [&](int width) {
      return ceil_div(width * real_bytes, tile::chunk_bytes) * chunk_pitch();
    };
    pitch = round_up(widest, tile_outputs) + 4;
    operand = rows * pitch * real_bytes;
    time_operand = operand + operand_bytes(widest);
    unscales = time_operand + operand_bytes(shape.has_time_biases() ? shape.time_features : 0);
    samples = unscales + 2 * rows * real_bytes;
    order = samples + rows * static_cast<int>(sizeof(progress));
    bytes = order + (rows + 1) * static_cast<int>(sizeof(int));
  }

  TILEWELD_HOST_DEVICE int chunk_pitch() const { return rows * tile::chunk_bytes; }

  int rows = 0;
  int pitch = 0;    // of the values, which come first: [rows, pitch]
  int operand = 0;  // [chunks, rows, 64 bytes]
  int time_operand = 0;
  int unscales = 0;  // of each row of both operands
  int samples = 0;
  int order = 0;  // the live samples' numbers, after their count
  int bytes = 0;
};

/// Within a block's share of a multiprocessor, or else one warp's samples and tangents within all of it, or else 0.
inline int fitting_rows(const network_shape& shape, int real_bytes, const device_facts& device) {
  constexpr int fewest = 2 * warp_samples;
  int rows = most_rows;
  while (rows > fewest && layout(shape, rows, real_bytes).bytes > device.shared_bytes / resident_blocks)
    rows -= warp_samples;
  return layout(shape, rows, real_bytes).bytes <= device.shared_bytes ? rows : 0;
}

/// The fewest samples of a block, in whole warps', that take no more waves than `fitting` would.
inline int samples_for(index_t batch, int fitting, const device_facts& device) {
  const index_t blocks =
      round_up(ceil_div(batch, fitting / warp_samples * warp_samples), resident_blocks * device.multiprocessors);
  return static_cast<int>(round_up(ceil_div(batch, blocks), warp_samples));
}

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
