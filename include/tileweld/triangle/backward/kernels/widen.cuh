// Saves scaled planes of __half as plain floats, which costs less than computing them again.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/tile/runs.cuh>
#include <tileweld/triangle/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// kernels/scaling.cuh says what the scales mean.
struct widening {
  workspace_planes from;
  view<float, 3> to[3];  // a, b and t, as [entry, channel, position]
  plane_shape shape;
  basic_divisor<int> pitch;
  packed_weights<float> weights;
};

/// A grid's x counts the planes of all entries, its y shares out their positions, and its z picks a, b or t.
template <class Plane>
__global__ void __launch_bounds__(tile::run_threads) widen_planes(const __grid_constant__ widening job) {
  constexpr int length = tile::vector_length<float>;
  const int which = static_cast<int>(blockIdx.z);
  const bool is_t = which == 2;
  const side_planes& side = which == 1 ? job.from.held : job.from.streamed;
  const widths width = job.weights.width;
  const int entry = static_cast<int>(blockIdx.x) / width.hidden;
  const int channel = static_cast<int>(blockIdx.x) % width.hidden;
  const Plane* from =
      static_cast<const Plane*>(is_t ? job.from.contracted : side.data) + blockIdx.x * job.shape.stride();
  float* to = &job.to[which](entry, channel, 0);
  const outer_factors units{side.row_units, job.from.held.row_units, job.shape.rows, job.shape.columns};
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  const float lead =
      is_t ? 1 : job.weights.plane_units[which * side_channels(width) + channel] / *job.weights.side_unit;
  const int step = static_cast<int>(gridDim.y) * tile::run_threads * length;
  for (int position = static_cast<int>(blockIdx.y * tile::run_threads + threadIdx.x) * length;
       position < job.shape.positions(); position += step) {
    const int row = job.pitch.quotient(position);
    const int column = position - row * job.shape.pitch;
    float values[length];
    tile::load_vector(values, from + position);
    const float of_row = units.of_row(entry, row) * side.row_factors[entry * job.shape.rows + row] * lead;
#pragma unroll
    for (int i = 0; i < length; ++i) values[i] *= is_t ? units.at(entry, row, column + i) : of_row;
    tile::store_vector(to + position, values);
  }
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
