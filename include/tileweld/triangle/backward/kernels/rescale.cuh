// The kernels between the forward pass's scaled planes of __half, which kernels/scaling.cuh describes, and the GEMMs
// that take d_t back through them.
//
// The fused last stage leaves d_t as __half too, with a unit for each position. A GEMM's operand can have one only for
// each of its rows, so d_t is written twice more: for d_a with a unit for each row, and for d_b for each column. Each
// takes in the units of the side that it is multiplied by.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/runs.cuh>
#include <tileweld/triangle/plan.cuh>

#include <cfloat>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// What a stored 1 of a or b stands for: a number from its row, times one from its channel.
struct side_units {
  side_planes side;
  int rows;
  const float* plane_units;
  const float* side_unit;

  TILEWELD_DEVICE float of_row(int entry, int row) const {
    return side.row_units[entry * rows + row] * side.row_factors[entry * rows + row];
  }
  TILEWELD_DEVICE float of_channel(int channel) const { return plane_units[channel] / *side_unit; }
};

/// What the fused last stage reads and writes. The planes are [B, H, N, N].
struct scaled_contraction {
  view<const __half, 4> t;
  outer_factors t_units;
  view<__half, 4> d_t;
  view<float, 3> d_t_units;
};

struct rescaling {
  scaled_contraction contraction;
  side_units sides[2];
  plane_shape shape;
  basic_divisor<int> pitch{1};
  view<__half, 3> operands[2];  // for d_a, in the place of d_t, and for d_b; as [entry, channel, position]
  view<float, 3> line_units;    // [operand, entry, row or column]

  /// What a 1 of d_t stands for in that operand's terms.
  TILEWELD_DEVICE float unit_in(int operand, int entry, int row, int column) const {
    return contraction.d_t_units(entry, row, column) * sides[1 - operand].of_row(entry, operand == 0 ? column : row);
  }
};

/// A warp for each row or column, which takes the largest unit along it. A grid's y is the entry, and its z the
/// operand.
template <class Job>
__global__ void __launch_bounds__(tile::run_threads) measure_lines(const __grid_constant__ Job job) {
  const int line = static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) / warp_size);
  const auto entry = static_cast<int>(blockIdx.y);
  const auto operand = static_cast<int>(blockIdx.z);
  arch::let_next_grid_start();
  arch::wait_for_previous_grid();
  if (line >= job.shape.rows) return;
  float largest = FLT_MIN;
#pragma unroll 8
  for (int along = arch::lane_index(); along < job.shape.rows; along += warp_size)
    largest = fmaxf(largest, job.unit_in(operand, entry, operand == 0 ? line : along, operand == 0 ? along : line));
  largest = tile::max_by_warp(largest);
  if (arch::lane_index() == 0) job.line_units(operand, entry, line) = largest;
}

inline constexpr int rescaled_channels = 8;  // by one thread

/// A grid's x shares out the positions, its y is the entry, and its z shares out the channels.
template <class Plane>
__global__ void __launch_bounds__(tile::run_threads) rescale_lines(const __grid_constant__ rescaling job) {
  constexpr int length = tile::vector_length<Plane>;
  const int position = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x) * length;
  const auto entry = static_cast<int>(blockIdx.y);
  const int first = static_cast<int>(blockIdx.z) * rescaled_channels;
  const int row = job.pitch.quotient(position);
  const int start = position - row * job.shape.pitch;
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  if (row >= job.shape.rows || start >= job.shape.columns) return;
  tile::vector<Plane, length> stored[rescaled_channels];
#pragma unroll
  for (int i = 0; i < rescaled_channels; ++i)
    stored[i] = reinterpret_cast<const tile::vector<Plane, length>&>(job.operands[0](entry, first + i, position));
#pragma unroll
  for (int operand = 0; operand < 2; ++operand) {
    float factors[length];
#pragma unroll
    for (int j = 0; j < length; ++j) {
      const int column = least(start + j, job.shape.columns - 1);
      factors[j] = job.unit_in(operand, entry, row, column) *
                   arch::reciprocal_approx(job.line_units(operand, entry, operand == 0 ? row : column));
    }
#pragma unroll
    for (int i = 0; i < rescaled_channels; ++i) {
      float values[length];
#pragma unroll
      for (int j = 0; j < length; ++j) values[j] = convert<float>(stored[i].items[j]) * factors[j];
      tile::store_vector(&job.operands[operand](entry, first + i, position), values);
    }
  }
}

/// The epilogue of those GEMMs.
struct restore_units : gemm::identity {
  TILEWELD_DEVICE float row_term(int plane, int row) const {
    return line_units(hidden.quotient(plane), row) * other_side.of_channel(hidden.remainder(plane));
  }
  TILEWELD_DEVICE float operator()(float sum, const gemm::element<float>& at) const { return sum * at.row_term; }

  view<const float, 2> line_units;
  side_units other_side;
  basic_divisor<int> hidden;
};

/// a, b and t as [entry, channel, position].
struct widened_planes {
  view<float, 3> all[3];
};

/// For the strips, which take plain floats. A grid's x counts the planes of all entries, its y shares out their
/// positions, and its z picks a, b or t.
template <class Plane>
__global__ void __launch_bounds__(tile::run_threads)
    widen_planes(const __grid_constant__ rescaling job, const __grid_constant__ widened_planes wide) {
  constexpr int length = tile::vector_length<float>;
  const int which = static_cast<int>(blockIdx.z);
  const bool is_t = which == 2;
  const side_units& units = job.sides[which % 2];
  const auto hidden = static_cast<int>(wide.all[0].extent(1));
  const int entry = static_cast<int>(blockIdx.x) / hidden;
  const int channel = static_cast<int>(blockIdx.x) % hidden;
  const Plane* from =
      (is_t ? job.contraction.t.data() : static_cast<const Plane*>(units.side.data)) + blockIdx.x * job.shape.stride();
  float* to = &wide.all[which](entry, channel, 0);
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  const float lead = units.of_channel(channel);
  const int step = static_cast<int>(gridDim.y) * tile::run_threads * length;
  for (int position = static_cast<int>(blockIdx.y * tile::run_threads + threadIdx.x) * length;
       position < job.shape.positions(); position += step) {
    const int row = job.pitch.quotient(position);
    const int column = position - row * job.shape.pitch;
    float values[length];
    tile::load_vector(values, from + position);
    const float of_row = units.of_row(entry, row) * lead;
#pragma unroll
    for (int i = 0; i < length; ++i) values[i] *= is_t ? job.contraction.t_units.at(entry, row, column + i) : of_row;
    tile::store_vector(to + position, values);
  }
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
