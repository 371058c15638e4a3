// The general kernel's shared memory, and how it shares out a batch. It runs without a GPU.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/ode/problem.cuh>
#include <tileweld/tile/shapes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

inline constexpr int threads = 256;        // that solve
inline constexpr int resident_blocks = 2;  // on a multiprocessor, so that one works while the other is at a barrier
inline constexpr int solver_barrier = 1;
inline constexpr int tile_outputs = 16;
inline constexpr int row_lanes = 4;  // that share a row between products, and a sample in the solver
inline constexpr int warp_samples = warp_size / row_lanes;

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

// A narrow network stays in the registers of two warpgroups, and its weights pass through a ring of slabs.
inline constexpr int widest_narrow = 128;
inline constexpr int narrow_widths[] = {112, widest_narrow};
inline constexpr int narrow_threads = threads + warpgroup_size;
inline constexpr int narrow_warp_rows = 16;
inline constexpr int narrow_rows = threads / warp_size * narrow_warp_rows;
inline constexpr int most_first_parts = 4;  // of a first layer that is wider than the others
inline constexpr int ring_slabs = 12;

/// Both planes of 16 inputs.
TILEWELD_HOST_DEVICE constexpr int slab_bytes(int outputs) { return outputs * tile::chunk_bytes; }

/// The least of `narrow_widths` that holds the network, or 0.
inline int narrow_width(const network_shape& shape) {
  const bool can_divide_first = shape.layers > 2 && !shape.parts[0].any();
  const int widest = (std::max)({*std::max_element(shape.widths + 2, shape.widths + shape.layers + 1),
                                 ceil_div(shape.widths[1], can_divide_first ? most_first_parts : 1),
                                 static_cast<int>(shape.all_columns()), shape.time_features});
  for (const int width : narrow_widths) {
    if (widest <= width) return width;
  }
  return 0;
}

/// Where the arrays start in shared memory, in bytes. A row is a sample, or the tangent that follows its sample.
struct layout {
  layout() = default;

  /// `narrow` is the network's narrow width, or 0.
  layout(const network_shape& shape, int narrow, int row_count, int real_bytes) : rows(row_count) {
    const auto columns = static_cast<int>(shape.all_columns());
    const int features = shape.has_time_biases() ? shape.time_features : 0;
    const int widest = (std::max)({shape.widest_hidden(), shape.outputs(), columns, features});
    const auto chunks = [&](int width) { return ceil_div(width * real_bytes, tile::chunk_bytes); };
    pitch = (narrow > 0 ? narrow : round_up(widest, tile_outputs)) + 4;
    values = ring_slabs * slab_bytes(narrow);
    operand = values + rows * pitch * real_bytes;
    time_operand = operand + chunks(narrow > 0 ? columns : widest) * chunk_pitch();
    unscales = time_operand + chunks(features) * (narrow > 0 ? slab_bytes(narrow_rows) : chunk_pitch());
    samples = unscales + 2 * rows * real_bytes;
    barriers = samples + rows * static_cast<int>(sizeof(progress));
    order = barriers + (narrow > 0 ? barrier_bytes : 0);
    bytes = order + (rows + 1) * static_cast<int>(sizeof(int));
  }

  TILEWELD_HOST_DEVICE int chunk_pitch() const { return rows * tile::chunk_bytes; }

  static constexpr int barrier_bytes = 256;

  int rows = 0;
  int pitch = 0;
  int values = 0;        // [rows, pitch], after a narrow network's ring
  int operand = 0;       // [chunks, rows, 64 bytes]
  int time_operand = 0;  // likewise, or slabs of `narrow_rows`
  int unscales = 0;      // of each row of both operands
  int samples = 0;
  int barriers = 0;  // of the ring
  int order = 0;     // the live samples' numbers, after their count
  int bytes = 0;
};

/// How a network's batches are shared out.
struct tiling {
  tiling() = default;

  tiling(const network_shape& shape, int real_bytes, const device_facts& device)
      : narrow(device.hopper && real_bytes == sizeof(float) ? narrow_width(shape) : 0),
        blocks((narrow > 0 ? 1 : resident_blocks) * device.multiprocessors),
        rows(threads / warp_size * warp_rows()) {
    // Within a block's share of a multiprocessor, or else one warp's samples and tangents within all of it.
    const auto bytes = [&] { return layout(shape, narrow, rows, real_bytes).bytes; };
    while (rows > 2 * warp_samples && bytes() > device.shared_bytes / (blocks / device.multiprocessors))
      rows -= warp_rows();
    if (bytes() > device.shared_bytes) rows = 0;
  }

  /// The fewest samples of a block, in whole warps', that take no more waves than the most would.
  int samples_for(index_t batch, int sample_rows) const {
    const int unit = greatest(warp_rows() / sample_rows, +warp_samples);
    const index_t tiles = round_up(ceil_div(batch, rows / sample_rows / unit * unit), blocks);
    return static_cast<int>(round_up(ceil_div(batch, tiles), unit));
  }

  int narrow = 0;
  int blocks = 0;  // that the card holds at once
  int rows = 0;    // the most of a block; 0 if the network is too wide

 private:
  int warp_rows() const { return narrow > 0 ? narrow_warp_rows : warp_samples; }
};

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
