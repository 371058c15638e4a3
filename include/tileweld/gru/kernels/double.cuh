// The GRU kernel for double: a cooperative grid without tensor cores, a thread for each unit of each sample.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/cell.cuh>
#include <tileweld/gru/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The terms of one unit's gates, with the product of one copy of the state.
template <class T>
TILEWELD_DEVICE unit_terms<1, T> plain_terms(const pass<T>& work, int cell, int time, int sample, int unit, int copy) {
  const packed_cells<T> packed = work.weights.from(cell);
  unit_terms<1, T> terms{{}, {}, {}, 1};
#pragma unroll
  for (int kind = 0; kind < step_constants; ++kind) terms.constants[kind] = packed.constant(kind, unit);
#pragma unroll
  for (int gate = 0; gate < gates; ++gate)
    terms.input[gate] = work.projection(cell, time, sample)[projection_column(gate, unit)];
  const auto* matrix = reinterpret_cast<const T*>(packed.recurrent);
  const T* h = work.state(cell, sample, copy);
  for (int k = 0; k < work.hidden; ++k, matrix += work.projection_width()) {
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) terms.sum[gate] += matrix[projection_column(gate, unit)] * h[k];
  }
  return terms;
}

// The state lies in global memory, in two copies taken in turn, and a grid barrier ends each step. With the reset gate
// before the product a step has two halves: the first leaves r h in a third copy, and z's exponent in the next state.
template <class T>
__global__ void __launch_bounds__(block_threads, 1)
    double_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ grid_shape grid) {
  constexpr int reset_copy = 2;
  unsigned arrivals = 0;
  const auto for_each_unit = [&](const auto& body) {
    for_each_index(work.row_of(work.cells, 0) * work.hidden, [&](index_t i) {
      const index_t row = i / work.hidden;
      body(static_cast<int>(row / work.batch), static_cast<int>(row % work.batch), static_cast<int>(i % work.hidden));
    });
    __syncthreads();
    if (threadIdx.x == 0) {
      arch::add_release(work.counters, 1);
      wait_until_reached(work.counters, arrivals += gridDim.x);
    }
    __syncthreads();
  };

  for (int step = 0; step < work.steps; ++step) {
    for (int turn = 1; turn <= grid.turns_per_step(); ++turn) {
      for_each_unit([&](int cell, int sample, int unit) {
        const int time = work.time_of(cell, step);
        const T before = work.state(cell, sample, step % 2)[unit];
        T& next = work.state(cell, sample, 1 - step % 2)[unit];
        auto terms = plain_terms(work, cell, time, sample, unit, turn == 2 ? reset_copy : step % 2);
        const T h = terms.start_from(before, work.is_reset(cell, step, sample));
        if (turn < grid.turns_per_step()) {
          work.state(cell, sample, reset_copy)[unit] = terms.reset() * h;
          next = terms.exponent(update_gate);
          return;
        }
        const bool live = time < work.end_of(cell, sample);
        next = !live ? before : grid.reset_before ? terms.next_state(h, 1, next) : terms.next_state(h);
        const view<T, 3>& y = work.sweep_of(cell).y;
        if (y.data() != nullptr) y(time, sample, unit) = live ? next : 0;
      });
    }
  }
  for_each_unit([&](int cell, int sample, int unit) {
    work.finish(work.state(cell, sample, work.steps % 2)[unit], cell, sample, unit);
  });
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
