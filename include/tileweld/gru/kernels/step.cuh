// The GRU kernel for one step of a few samples, as in streaming and decoding. It is bound by latency alone.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/fragment_pair.cuh>
#include <tileweld/gru/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// One step of one layer.
template <class T>
struct single_step {
  packed_cells<float> weights;
  view<const T, 2> projections[2];  // W_ih of each direction, with rows that are padded with zeros
  view<const T, 2> x;               // [batch, inputs]
  view<T, 3> y;                     // [batch, directions, H]; may be absent
  any_view<3> initial_state;        // [directions, batch, H]; may be absent
  any_mutable_view<3> final_state;  // likewise, and never the initial one, which other blocks still read
  view<const int, 1> lengths;
  int hidden;
};

/// The rows of W_ih for a warp's two neighbouring units, spread over the lanes by depth.
template <class T, int Parts>
class input_pair {
  static constexpr int length = tile::vector_length<T>;

 public:
  TILEWELD_DEVICE input_pair(const view<const T, 2>& matrix, int unit)
      : rows_(&matrix(projection_column(0, unit), 0)), pitch_(static_cast<int>(matrix.stride(0))) {}

  /// Adds this lane's share of W_ih x.
  TILEWELD_DEVICE void add(unit_terms<Parts> (&terms)[2], const float* x) const {
    for_each_vector([&](int k, int u, int gate) {
      float weights[length];
      float inputs[length];
      tile::load_vector(weights, row(u, gate) + k);
      tile::load_vector(inputs, x + k);
#pragma unroll
      for (int i = 0; i < length; ++i) terms[u].input[gate] += weights[i] * inputs[i];
    });
  }

 private:
  TILEWELD_DEVICE const T* row(int u, int gate) const { return rows_ + index_t{gate * tile_units + u} * pitch_; }

  template <class Body>
  TILEWELD_DEVICE void for_each_vector(const Body& body) const {
#pragma unroll 2
    for (int k = arch::lane_index() * length; k < pitch_; k += warp_size * length) {
#pragma unroll
      for (int i = 0; i < 2 * gates; ++i) body(k, i / gates, i % gates);
    }
  }

  const T* rows_;
  int pitch_;
};

/// By a block.
template <int Parts, class T>
TILEWELD_DEVICE void prefetch_tile(const single_step<T>& work, int direction, int tile) {
  constexpr int fetched_bytes = 64;
  const auto prefetch = [](const void* from, index_t bytes) {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x) * fetched_bytes; i < bytes; i += step_threads * fetched_bytes) {
      arch::prefetch_to_l2(static_cast<const unsigned char*>(from) + i);
    }
  };
  const packed_cells<float> packed = work.weights.from(direction);
  const view<const T, 2>& input = work.projections[direction];
  const index_t fragments = tile_fragments(Parts, work.hidden);
  prefetch(packed.recurrent + tile * fragments, fragments * sizeof(uint4));
  prefetch(&input(tile * tile_rows, 0), tile_rows * input.stride(0) * sizeof(T));
  prefetch(packed.constants, step_constants * packed.padded * sizeof(float));
}

// A block takes a tile, and a warp two units, of one sample (blockIdx.y) in one direction (blockIdx.z), and multiplies
// in plain float. Shared memory holds the sample's state and input. On Hopper all the layers' launches start together,
// and fetch their weights into L2 while they wait for their turn.
template <class T, int Parts>
__global__ void __launch_bounds__(step_threads, 1) step_kernel(const __grid_constant__ single_step<T> work) {
  if constexpr (arch::has_sm80) {
    const int thread = static_cast<int>(threadIdx.x);
    const int sample = static_cast<int>(blockIdx.y);
    const int direction = static_cast<int>(blockIdx.z);
    const int first_unit = static_cast<int>(blockIdx.x) * tile_units + thread / warp_size * 2;
    const int unit = first_unit + thread % 2;
    const packed_cells<float> packed = work.weights.from(direction);
    const fragment_pair<Parts> w_hh(packed.recurrent, work.hidden, first_unit);
    const input_pair<T, Parts> w_ih(work.projections[direction], first_unit);
    arch::let_next_grid_start();
    if (sample == 0) prefetch_tile<Parts>(work, direction, static_cast<int>(blockIdx.x));
    arch::wait_for_previous_grid();

    unit_terms<Parts> mine{};
#pragma unroll
    for (int kind = 0; kind < step_constants; ++kind) mine.constants[kind] = packed.constant(kind, unit);
    mine.unscale = 1;
    const bool live = !work.lengths.present() || work.lengths(sample) > 0;

    auto* h = arch::dynamic_shared<float>();
    float* x = h + packed.padded;
    const int pitch = static_cast<int>(work.projections[0].stride(0));
#pragma unroll 1
    for (int i = thread; i < greatest(packed.padded, pitch); i += step_threads) {
      const T input = i < work.x.extent(1) ? work.x(sample, i) : T{};
      const float state =
          i < work.initial_state.extent(2) ? work.initial_state.template load<float>(direction, sample, i) : 0;
      if (i < pitch) x[i] = convert<float>(input);
      if (i < packed.padded) h[i] = state;
    }
    __syncthreads();

    unit_terms<Parts> shares[2] = {};
    w_hh.add(shares, h);
    w_ih.add(shares, x);
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      mine.sum[gate] = total_of_pair(shares[0].sum[gate], shares[1].sum[gate]);
      mine.input[gate] = total_of_pair(shares[0].input[gate], shares[1].input[gate]);
    }

    if (arch::lane_index() >= 2 || unit >= work.hidden) return;
    const float next = live ? mine.next_state(h[unit]) : h[unit];
    if (work.y.present()) work.y(sample, direction, unit) = convert<T>(live ? next : 0);
    if (work.final_state.present()) work.final_state.store(next, direction, sample, unit);
  }
}

/// Ends a step whose state is carried in place.
template <class T>
__global__ void commit_state(const __grid_constant__ view<const float, 3> from,
                             const __grid_constant__ any_mutable_view<3> to) {
  arch::let_next_grid_start();
  arch::wait_for_previous_grid();
  const int sample = static_cast<int>(blockIdx.y);
  const int cell = static_cast<int>(blockIdx.z);
  for_each_index(from.extent(2), [&](index_t unit) { to.store(from(cell, sample, unit), cell, sample, unit); });
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
