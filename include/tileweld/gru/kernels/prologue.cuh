// The small kernels that come before a recurrent one: they put its state and its inputs in the form that it reads.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/cell.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// Copies [steps, batch, inputs] into rows `pitch` apart, which TMA can address.
template <class T>
__global__ void align_rows(const __grid_constant__ view<const T, 3> x, T* rows, index_t pitch) {
  // A thread writes 16 bytes, so that their place takes one pair of divisions.
  constexpr int length = tile::vector_length<T>;
  const index_t vectors = pitch / length;
  for_each_index(x.extent(0) * x.extent(1) * vectors, [&](index_t i) {
    const index_t row = i / vectors;
    const index_t first = (i - row * vectors) * length;
    const T* from = &x(row / x.extent(1), row % x.extent(1), first);
    tile::vector<T, length> values{};
#pragma unroll
    for (int k = 0; k < length; ++k) {
      if (first + k < x.extent(2)) values.items[k] = from[k * x.stride(2)];
    }
    reinterpret_cast<decltype(values)*>(rows)[i] = values;
  });
}

inline constexpr int begin_threads = 256;

/// The size of all that feeds a sample's state during a pass: the initial state, and the new gate's biases and inputs.
/// In a chain, the layers below stand in for the inputs. It looks no further once it has found `enough`.
template <class T>
TILEWELD_DEVICE float amax_of_sources(const pass<T>& work, const any_view<3>& initial_state, int cell, int sample,
                                      float enough) {
  constexpr float largest_operand = 1 << operand_exponent;
  const int hidden = work.hidden;
  float amax = 0;
  float gain = 1;
  for (;; --cell) {
    const packed_cells<float> packed = work.weights.from(cell);
    amax = fmaxf(amax, gain * tile::amax_by_block<begin_threads>(hidden, [&](int unit) {
                         const float h = initial_state.present() ? initial_state.load<float>(cell, sample, unit) : 0;
                         return fabsf(h) + fabsf(packed.constant(new_gate, unit)) +
                                fabsf(packed.constant(recurrent_bias, unit));
                       }));
    if (amax >= enough || !work.chained || cell == 0) break;
    gain *= fmaxf(1, largest_operand * tile::amax_by_block<begin_threads>(hidden, [&](int unit) {
                       return packed.constant(input_unscales + new_gate, unit);
                     }));
  }
  for (int first = 0, end = work.end_of(cell, sample); first < end && amax < enough; first = 2 * first + 1) {
    amax = fmaxf(
        amax,
        gain * tile::amax_by_block<begin_threads>(index_t{least(first + 1, end - first)} * hidden, [&](index_t i) {
          return work.projection(cell, first + static_cast<int>(i / hidden),
                                 sample)[projection_column(new_gate, static_cast<int>(i % hidden))];
        }));
  }
  return amax;
}

/// Zeroes a pass's counters, widens its initial state, and finds each sample's scale. A block takes a sample at a time.
///
/// A state never exceeds the larger of 1 and its initial amax. Where all its sources are tiny, that bound would leave
/// it no bits: it is lowered until the operands' `parts` just resolve them, and the rest of the range is room to grow.
template <class T>
__global__ void __launch_bounds__(begin_threads)
    begin_pass(const __grid_constant__ pass<T> work, const __grid_constant__ any_view<3> initial_state,
               index_t counters, int parts) {
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for_each_index(counters, [&](index_t i) { work.counters[i] = 0; });
  for (index_t row = blockIdx.x; row < work.row_of(work.cells, 0); row += gridDim.x) {
    const auto cell = static_cast<int>(row / work.batch);
    const auto sample = static_cast<int>(row % work.batch);
    float bound = tile::amax_by_block<begin_threads>(work.weights.padded, [&](int unit) {
      const bool given = unit < initial_state.extent(2);
      return work.state(cell, sample)[unit] = given ? initial_state.load<sum_t<T>>(cell, sample, unit) : 0;
    });
    if constexpr (!std::is_same_v<T, double>) {
      const float resolved = parts == 1 ? 0x1p-28F : 0x1p-32F;  // under a bound of 1
      const float sources = bound >= resolved ? bound : amax_of_sources(work, initial_state, cell, sample, resolved);
      bound = fmaxf(bound, fminf(1, sources / resolved));
    }
    if (threadIdx.x == 0) work.state_scales[row] = operand_scale(bound);
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
