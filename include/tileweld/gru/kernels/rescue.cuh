// The GRU kernel that takes some samples through a pass again, in plain float.
//
// The other kernels hold a state as __half operands under one scale for the whole pass. That has too few bits for a
// sample that starts faint, which may stay so or grow by any factor, and for the rest of a state with a huge element.
// The prologue lists such samples. They are rare, so a block takes one by itself; otherwise this kernel ends at once.
#pragma once

#include <tileweld/gru/kernels/cell.cuh>
#include <tileweld/gru/kernels/geometry.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// One cell of one sample. Shared memory holds three vectors of the padded H.
template <class T, int Parts>
class float_cell {
 public:
  TILEWELD_DEVICE float_cell(const pass<T>& work, int cell, int sample)
      : work_(work), packed_(work.weights.from(cell)), cell_(cell), sample_(sample) {}

  TILEWELD_DEVICE void run(const float* initial_state, bool reset_before) const {
    float* h = arch::dynamic_shared<float>();
    float* next = h + packed_.padded;
    float* gated = next + packed_.padded;
    const bool feeds = work_.chained && cell_ + 1 < work_.cells;
    const index_t outputs = work_.has_outputs(cell_) ? work_.sweep_of(cell_).y.extent(2) : 0;
    for_each_unit([&](int unit) { h[unit] = initial_state[unit]; });
    for (int step = 0; step < work_.steps; ++step) {
      const int time = work_.time_of(cell_, step);
      if (time >= work_.end_of(cell_, sample_)) continue;
      if (work_.is_reset(cell_, step, sample_)) for_each_unit([&](int unit) { h[unit] = 0; });
      if (reset_before) {
        for_each_gate(time, h, [&](int unit, const unit_terms<Parts>& terms) {
          gated[unit] = terms.reset() * h[unit];
          next[unit] = terms.exponent(update_gate);
        });
      }
      for_each_gate(time, reset_before ? gated : h, [&](int unit, const unit_terms<Parts>& terms) {
        next[unit] = reset_before ? terms.next_state(h[unit], 1, next[unit]) : terms.next_state(h[unit]);
      });
      for_each_unit([&](int unit) {
        h[unit] = next[unit];
        if (unit < outputs) *work_.output(cell_, time, sample_, unit) = convert<T>(h[unit]);
      });
      if (feeds) project_for_next_cell(time, h);
    }
    for_each_unit([&](int unit) { work_.finish(h[unit], cell_, sample_, unit); });
  }

 private:
  // The three loops over units each end with a barrier.
  template <class Body>
  TILEWELD_DEVICE void for_each_unit(const Body& body) const {
    for (auto unit = static_cast<int>(threadIdx.x); unit < packed_.padded; unit += rescue_threads) body(unit);
    __syncthreads();
  }

  /// Calls `body(unit, terms)` with the sums of the matrix times x, at the weights' scale. A warp takes a tile, and
  /// four lanes share two units, as they do a fragment's rows.
  template <class Body>
  TILEWELD_DEVICE void multiply(const uint4* matrix, const float* x, const Body& body) const {
    const int lane = arch::lane_index();
    for (int tile = arch::warp_index(); tile < tile_count(work_.hidden); tile += rescue_threads / warp_size) {
      const unit_pair rows(matrix + tile * tile_fragments(Parts, work_.hidden), Parts, fragment_unit(lane, 0),
                           lane % 4 * 4);
      float sums[gates][2] = {};
#pragma unroll 2
      for (int depth = 0; depth < tile_count(work_.hidden); ++depth) {
        float values[4];
        tile::load_vector(values, x + depth * fragment_depth + lane % 4 * 4);
#pragma unroll
        for (int i = 0; i < 2 * gates; ++i) {
          const float4 weights = rows.unpack(depth, i / 2, i % 2);
          sums[i / 2][0] += weights.x * values[i % 2 * 2] + weights.z * values[i % 2 * 2 + 1];
          sums[i / 2][1] += weights.y * values[i % 2 * 2] + weights.w * values[i % 2 * 2 + 1];
        }
      }
      unit_terms<Parts> terms{};
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        const float totals[] = {tile::sum_over_lanes<4>(sums[gate][0]), tile::sum_over_lanes<4>(sums[gate][1])};
        terms.sum[gate] = lane % 2 == 0 ? totals[0] : totals[1];
      }
      if (lane % 4 < 2) body(tile * tile_units + fragment_unit(lane, lane), terms);
    }
    __syncthreads();
  }

  template <class Body>
  TILEWELD_DEVICE void for_each_gate(int time, const float* state, const Body& body) const {
    multiply(packed_.recurrent, state, [&](int unit, unit_terms<Parts>& terms) {
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        terms.input[gate] = convert<float>(work_.projection(cell_, time, sample_)[projection_column(gate, unit)]);
      }
#pragma unroll
      for (int kind = 0; kind < step_constants; ++kind) terms.constants[kind] = packed_.constant(kind, unit);
      terms.unscale = 1;
      body(unit, terms);
    });
  }

  TILEWELD_DEVICE void project_for_next_cell(int time, const float* h) const {
    const packed_cells<float> above = packed_.from(1);
    multiply(above.input, h, [&](int unit, const unit_terms<Parts>& terms) {
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        work_.projection(cell_ + 1, time, sample_)[projection_column(gate, unit)] =
            convert<T>(terms.sum[gate] * above.constant(input_unscales + gate, unit));
      }
    });
  }

  const pass<T>& work_;
  packed_cells<float> packed_;
  int cell_;
  int sample_;
};

/// Block b has samples b, b + gridDim.x and so on. It runs all cells of one that any cell has listed.
template <class T, int Parts>
__global__ void __launch_bounds__(rescue_threads, 1)
    rescue_kernel(const __grid_constant__ pass<T> work, const rescue_list list, bool reset_before) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const auto stride = static_cast<int>(gridDim.x);
    const auto lists_any = [&](int first, int samples) {
      return tile::amax_by_block<rescue_threads>(samples * work.cells, [&](int i) {
               return list.wanted[work.row_of(i / samples, first + i % samples * stride)] ? 1.F : 0.F;
             }) > 0;
    };
    const auto own = static_cast<int>(blockIdx.x);
    if (!lists_any(own, ceil_div(work.batch - own, stride))) return;
    for (int sample = own; sample < work.batch; sample += stride) {
      if (!lists_any(sample, 1)) continue;
      for (int cell = 0; cell < work.cells; ++cell) {
        float_cell<T, Parts>(work, cell, sample)
            .run(list.states + work.row_of(cell, sample) * work.weights.padded, reset_before);
      }
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
