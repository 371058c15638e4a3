// The GRU kernel for H up to 16: a lane for each unit, in plain float, with no launch before or after it.
#pragma once

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/gru/kernels/cell.cuh>
#include <tileweld/gru/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// What the other kernels get from a GEMM and from their prologue.
template <class T>
struct tiny_sources {
  view<const T, 3> x[2];  // of each direction, from its sweep's `begin` on
  view<const T, 2> projections[2];
  any_view<3> initial_state;
  int parts;
  bool reset_before;
};

/// One unit's rows of both matrices.
template <int Lanes, int Inputs>
class unit_rows {
 public:
  template <class T>
  TILEWELD_DEVICE unit_rows(const packed_cells<float>& packed, const view<const T, 2>& w_ih, int parts, int unit) {
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      const T* row = &w_ih(projection_column(gate, unit), 0);
#pragma unroll
      for (int k = 0; k < Inputs; ++k) of_input_[gate][k] = k < w_ih.extent(1) ? convert<float>(row[k]) : 0;
      const float unscale = packed.constant(recurrent_unscales + gate, unit);
#pragma unroll
      for (int k = 0; k < Lanes; k += 2) {
        const float4 both = unit_pair(packed.recurrent, parts, unit / 2 * 2, k).unpack(0, gate);
        of_state_[gate][k] = (unit % 2 == 0 ? both.x : both.y) * unscale;
        of_state_[gate][k + 1] = (unit % 2 == 0 ? both.z : both.w) * unscale;
      }
    }
  }

  TILEWELD_DEVICE void multiply_input(float (&sums)[gates], const float* x) const {
    float values[Inputs];
    tile::load_vector(values, x);
    multiply(sums, of_input_, values);
  }

  /// `h` is the lane's unit.
  TILEWELD_DEVICE void multiply_state(float (&sums)[gates], float h) const {
    float values[Lanes];
#pragma unroll
    for (int k = 0; k < Lanes; ++k) values[k] = __shfl_sync(all_lanes, h, k, Lanes);
    multiply(sums, of_state_, values);
  }

 private:
  template <int Count>
  TILEWELD_DEVICE static void multiply(float (&sums)[gates], const float (&rows)[gates][Count],
                                       const float (&x)[Count]) {
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      sums[gate] = rows[gate][0] * x[0];
#pragma unroll
      for (int k = 1; k < Count; ++k) sums[gate] = fmaf(rows[gate][k], x[k], sums[gate]);
    }
  }

  float of_input_[gates][Inputs];
  float of_state_[gates][Lanes];
};

// `Lanes` neighbouring lanes take one sample in one direction (blockIdx.y) through all its steps, and pass its state
// by shuffles. They fetch its inputs a run of steps ahead, and share them through shared memory. A run is read before
// its outputs are written, so y may be x.
template <class T, int Lanes, int Inputs>
__global__ void __launch_bounds__(tiny_threads)
    tiny_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ tiny_sources<T> from) {
  if constexpr (arch::has_sm80) {
    constexpr int run_steps = 8;
    constexpr int lane_inputs = Inputs / Lanes;
    alignas(tile::vector_bytes) __shared__ float runs[tiny_threads / Lanes][run_steps + 1][Inputs];
    auto& run = runs[threadIdx.x / Lanes];
    const auto cell = static_cast<int>(blockIdx.y);
    const auto sample = static_cast<int>(blockIdx.x * (tiny_threads / Lanes) + threadIdx.x / Lanes);
    const auto unit = static_cast<int>(threadIdx.x % Lanes);
    const bool owned = sample < work.batch && unit < work.hidden;
    const view<const T, 3>& x = from.x[cell];
    const view<T, 3>& y = work.sweeps[cell].y;
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();

    // The compiler would look these up again in every step.
    int walk[] = {work.steps, work.sweeps[cell].reverse ? -1 : 1, owned && y.data() != nullptr ? 1 : 0};
    arch::pin(walk);
    const int steps = walk[0];
    const int direction = walk[1];
    const int writes = walk[2];
    int time = work.time_of(cell, 0);
    const T* input = x.data() + x.offset(time, least(sample, work.batch - 1), unit);
    T* output = writes != 0 ? y.data() + y.offset(time, sample, unit) : nullptr;
    const index_t input_stride = x.stride(0) * direction;
    const index_t output_stride = y.stride(0) * direction * writes;

    T coming[run_steps][lane_inputs] = {};
    unsigned coming_reset = 0;  // of the run's `unit`-th step; a bool would wait for its load
    const auto fetch = [&](int first) {
      if (work.resets.data() != nullptr && first + unit < steps && sample < work.batch)
        coming_reset = reinterpret_cast<const std::uint8_t&>(work.reset_of(cell, first + unit, sample));
#pragma unroll
      for (int step = 0; step < run_steps; ++step, input += input_stride) {
#pragma unroll
        for (int i = 0; i < lane_inputs; ++i) {
          if (first + step < steps && unit + i * Lanes < x.extent(2)) coming[step][i] = input[i * Lanes * x.stride(2)];
        }
      }
    };
    fetch(0);
    const packed_cells<float> packed = work.weights.from(cell);
    const unit_rows<Lanes, Inputs> rows(packed, from.projections[cell], from.parts, unit);
    unit_terms<2> terms{{}, {}, {}, 1};
#pragma unroll
    for (int kind = 0; kind < step_constants; ++kind)
      terms.constants[kind] = kind < recurrent_unscales ? packed.constant(kind, unit) : 1;
    const int end = owned ? work.end_of(cell, sample) : 0;
    float h = owned && from.initial_state.present() ? from.initial_state.template load<float>(cell, sample, unit) : 0;
    // A step that waited for this load would wait for the next run's inputs too, since they share a scoreboard.
    h = __shfl_sync(all_lanes, h, unit, Lanes);

#pragma unroll 1
    for (int first = 0; first < steps; first += run_steps) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < run_steps * lane_inputs; ++i)
        run[i / lane_inputs][unit + i % lane_inputs * Lanes] = convert<float>(coming[i / lane_inputs][i % lane_inputs]);
      __syncwarp();
      unsigned resets = __ballot_sync(all_lanes, coming_reset != 0) >> (arch::lane_index() - unit);
      fetch(first + run_steps);
      rows.multiply_input(terms.input, run[0]);
      float start = resets % 2 != 0 ? 0 : h;
#pragma unroll 1
      for (int step = 0; step < least(run_steps, steps - first); ++step, time += direction) {
        rows.multiply_state(terms.sum, start);
        float reset = terms.reset();
        const float update_exponent = terms.exponent(update_gate);
        if (from.reset_before) {
          rows.multiply_state(terms.sum, owned ? reset * start : 0);
          reset = 1;
        }
        const unit_terms<2> now = terms;
        rows.multiply_input(terms.input, run[least(step + 1, run_steps - 1)]);  // in the gates' shadow
        const float next = now.next_state(start, reset, update_exponent);
        h = time < end ? next : h;
        resets /= 2;
        start = resets % 2 != 0 ? 0 : h;
        if (writes != 0) *output = convert<T>(time < end ? h : 0);
        output += output_stride;
      }
    }
    work.finish(h, cell, sample, unit);
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
