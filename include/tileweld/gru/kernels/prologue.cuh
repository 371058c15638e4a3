// The small kernel that comes before a recurrent one, and puts the state in the form that it reads.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/cell.cuh>
#include <tileweld/tile/reduce.cuh>

#include <cfloat>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline constexpr int begin_threads = 256;

/// Whether a sample's state starts out too faint for its operands. The new gate's biases and first inputs count too,
/// but in a chain only the first cell's inputs are known.
template <class T>
TILEWELD_DEVICE bool starts_faint(const pass<T>& work, int cell, int sample, float state_amax) {
  constexpr float faint = 0x1p-26F;
  if (state_amax >= faint) return false;
  const packed_cells<float> packed = work.weights.from(cell);
  const int hidden = work.hidden;
  float amax = fmaxf(state_amax, tile::amax_by_block<begin_threads>(hidden, [&](int unit) {
                       return fabsf(packed.constant(new_gate, unit)) + fabsf(packed.constant(recurrent_bias, unit));
                     }));
  // Runs of the live steps, in the order of the sweep, each twice as long as the last: up to the first that is not
  // silent.
  const int live = work.chained && cell > 0 ? 0 : work.end_of(cell, sample);
  for (int first = 0; first < live && amax < (first == 0 ? faint : FLT_MIN); first = 2 * first + 1) {
    amax = fmaxf(
        amax, tile::amax_by_block<begin_threads>(index_t{least(first + 1, live - first)} * hidden, [&](index_t i) {
          const int step = first + static_cast<int>(i / hidden);
          const T* inputs = work.projection(cell, work.sweep_of(cell).reverse ? live - 1 - step : step, sample);
          return inputs[projection_column(new_gate, static_cast<int>(i % hidden))];
        }));
  }
  return amax >= FLT_MIN && amax < faint;
}

/// By a whole block.
template <class T>
TILEWELD_DEVICE void pack_resets(const pass<T>& work, int cell, int sample) {
  const int lane = arch::lane_index();
  const step_word end = step_word::ending_at(work.end_of(cell, sample));
  for (auto step = static_cast<int>(threadIdx.x); step - lane <= work.steps; step += begin_threads) {
    const unsigned resets = __ballot_sync(all_lanes, step < work.steps && work.is_reset(cell, step, sample)) >> lane;
    if (step % step_word::steps == 0 && step <= work.steps)
      work.word_of(work.row_of(cell, sample), step) = {end.bits | resets % (1U << step_word::steps)};
  }
}

/// Zeroes a pass's counters, packs its resets, widens its initial state, finds each sample's scale, and lists the
/// samples that no scale suits. A block takes a sample at a time. A state never exceeds the larger of 1 and its initial
/// amax.
template <class T>
__global__ void __launch_bounds__(begin_threads)
    begin_pass(const __grid_constant__ pass<T> work, const __grid_constant__ any_view<3> initial_state,
               index_t counters, const rescue_list list) {
  constexpr bool is_scaled = !std::is_same_v<T, double>;
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for_each_index(counters, [&](index_t i) { work.counters[i] = 0; });
  for (index_t row = blockIdx.x; row < work.row_of(work.cells, 0); row += gridDim.x) {
    const auto cell = static_cast<int>(row / work.batch);
    const auto sample = static_cast<int>(row % work.batch);
    if (work.words != nullptr) pack_resets(work, cell, sample);
    const float amax = tile::amax_by_block<begin_threads>(work.weights.padded, [&](int unit) {
      const sum_t<T> h = unit < initial_state.extent(2) ? initial_state.load<sum_t<T>>(cell, sample, unit) : 0;
      if constexpr (is_scaled) list.states[row * work.weights.padded + unit] = h;
      return work.state(cell, sample)[unit] = h;
    });
    if (threadIdx.x == 0) work.state_scales[row] = operand_scale(fmaxf(amax, 1));
    if constexpr (is_scaled) {
      constexpr float huge = 0x1p20F;
      constexpr float overflowing = 0x1p96F;  // in a sum with weights at their packed scale
      const bool wanted = (amax > huge && amax < overflowing) || starts_faint(work, cell, sample, amax);
      if (threadIdx.x == 0) list.wanted[row] = wanted;
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
