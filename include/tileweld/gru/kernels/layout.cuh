// Where the GRU's packed weights, input projections and states lie. Host and device code share these maps.
//
// A tile is 16 units with all three of their gates: the rows of three mma A operands. Samples are the product's
// columns, eight to a group.
#pragma once

#include <tileweld/gru/problem.cuh>
#include <tileweld/tile/shapes.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline constexpr int tile_units = 16;
inline constexpr int tile_rows = gates * tile_units;
using tile::group_samples;
inline constexpr int half_group = group_samples / 2;
inline constexpr int fragment_depth = 16;
inline constexpr int fragment_bytes = 512;
inline constexpr int half_bytes = 2;

/// A sample's `end_of`, above a bit for each of `steps` steps that says whether it is reset. One register holds both.
struct step_word {
  static constexpr unsigned steps = 16;
  static constexpr int max_end = (1 << (31 - steps)) - 1;

  unsigned bits;

  TILEWELD_HOST_DEVICE static step_word ending_at(int end) { return {static_cast<unsigned>(end) << steps}; }
  TILEWELD_HOST_DEVICE bool is_live(int time) const { return static_cast<unsigned>(time + 1) << steps <= bits; }
  TILEWELD_HOST_DEVICE bool is_reset(int step) const { return (bits & bit_of(step)) != 0; }
  TILEWELD_HOST_DEVICE static unsigned bit_of(int step) { return 1U << step % steps; }
};

/// The cluster kernel asks for one step past the last.
TILEWELD_HOST_DEVICE constexpr index_t words_for(index_t steps) { return steps / step_word::steps + 1; }

/// Each unit has these constants: the three gates' input biases, the first two with their recurrent ones; b_hn; and
/// for each of its rows of W_hh, and then of W_ih, the inverse of the power of two that it was packed with.
inline constexpr int recurrent_bias = gates;
inline constexpr int recurrent_unscales = recurrent_bias + 1;
inline constexpr int input_unscales = recurrent_unscales + gates;
inline constexpr int unit_constants = input_unscales + gates;
inline constexpr int step_constants = input_unscales;  // those that the gates need

/// H is padded with zero weights to two tiles, the depth of one ldmatrix.
TILEWELD_HOST_DEVICE constexpr int padded_hidden(int hidden) { return round_up(hidden, 2 * tile_units); }
TILEWELD_HOST_DEVICE constexpr int tile_count(int hidden) { return padded_hidden(hidden) / tile_units; }

/// A gate's place in one sample's input projection. A tile's 48 values are contiguous.
TILEWELD_HOST_DEVICE constexpr int projection_column(int gate, int unit) {
  return unit / tile_units * tile_rows + gate * tile_units + unit % tile_units;
}

/// Packed H x H weights are fragments of one uint4 a lane, ordered [tile][depth / 16][part][gate][lane]. Part 0 is the
/// value rounded to half; float accuracy adds the remainder as part 1.
TILEWELD_HOST_DEVICE constexpr int fragment_index(int parts, int k, int part, int gate) {
  return ((k * parts + part) * gates + gate) * warp_size;
}

TILEWELD_HOST_DEVICE constexpr index_t tile_fragments(int parts, int hidden) {
  return fragment_index(parts, tile_count(hidden), 0, 0);
}

/// The unit and the first of two depths in word `word` of a lane's fragment. Rows g and g + 8 of the operand are units
/// 2g and 2g + 1, so that a lane's sums are of neighbouring units.
TILEWELD_HOST_DEVICE constexpr int fragment_unit(int lane, int word) { return lane / 4 * 2 + word % 2; }
TILEWELD_HOST_DEVICE constexpr int fragment_k(int lane, int word) { return lane % 4 * 2 + word / 2 * 8; }

/// Samples s and s + 4 share a lane's sums, so that a group of four or fewer leaves half of them unused.
TILEWELD_HOST_DEVICE constexpr int column_of(int sample) { return sample % half_group * 2 + sample / half_group; }
TILEWELD_HOST_DEVICE constexpr int sample_of(int column) { return column % 2 * half_group + column / 2; }

/// The weights of consecutive cells, as the recurrent kernels read them.
template <class Real>
struct packed_cells {
  const uint4* recurrent = nullptr;  // fragments; for double, plain [depth][projection_column]
  const uint4* input = nullptr;      // fragments of W_ih, where a cell can be fed by the one before it
  const Real* constants = nullptr;   // [unit_constants][padded H]
  index_t matrix_size = 0;           // in uint4
  int padded = 0;

  TILEWELD_HOST_DEVICE packed_cells from(int cell) const {
    return {recurrent + cell * matrix_size, input == nullptr ? nullptr : input + cell * matrix_size,
            constants + index_t{cell} * unit_constants * padded, matrix_size, padded};
  }

  TILEWELD_HOST_DEVICE const Real& constant(int kind, int unit) const { return constants[kind * padded + unit]; }
};

/// One direction's share of a pass: the times from `begin` on, walked up or down.
template <class T>
struct sweep {
  index_t begin = 0;
  bool reverse = false;
  view<T, 3> y;  // [steps, batch, H] from `begin` on; may be absent
};

/// The work of one launch: some steps of one cell, of a layer's two directions, or of a chain of layers.
template <class T>
struct pass {
  packed_cells<sum_t<T>> weights;
  int cells = 1;
  bool chained = false;  // each cell feeds the next, and y is the last one's
  int hidden = 0;
  int batch = 0;
  int steps = 0;
  sweep<T> sweeps[2];
  index_t layer_stride = 0;       // in a chain, from one cell's outputs to the next one's; 0 if only the last has any
  int cell_steps = 0;             // from one cell's projections to the next one's
  T* projections = nullptr;       // [cells][cell_steps][batch][3 padded H], in order of time and without biases
  sum_t<T>* states = nullptr;     // [cells][batch][padded H] at the start, and room for the grid kernels' two copies
  float* state_scales = nullptr;  // [cells][batch]
  unsigned char* operands = nullptr;  // through which the wide and grid kernels' blocks exchange the state
  any_mutable_view<3> final_state;
  view<const int, 1> lengths;
  view<const bool, 2> resets;
  step_word* words = nullptr;    // [cells][batch][words_for(steps)], in each cell's order of steps; null without resets
  unsigned* counters = nullptr;  // zero at the launch

  TILEWELD_HOST_DEVICE const sweep<T>& sweep_of(int cell) const { return sweeps[chained ? 0 : cell]; }

  /// The time of a cell's `step`-th step, counted from its sweep's `begin`.
  TILEWELD_HOST_DEVICE int time_of(int cell, int step) const {
    return sweep_of(cell).reverse ? steps - 1 - step : step;
  }

  /// A sample is live at the times below this one.
  TILEWELD_HOST_DEVICE int end_of(int cell, int sample) const {
    if (sample >= batch) return 0;
    if (lengths.data() == nullptr) return steps;
    return static_cast<int>(clamped<index_t>(lengths(sample) - sweep_of(cell).begin, 0, steps));
  }

  TILEWELD_HOST_DEVICE const bool& reset_of(int cell, int step, int sample) const {
    return resets(sweep_of(cell).begin + time_of(cell, step), sample);
  }

  TILEWELD_HOST_DEVICE bool is_reset(int cell, int step, int sample) const {
    return resets.data() != nullptr && reset_of(cell, step, sample);
  }

  TILEWELD_HOST_DEVICE step_word& word_of(index_t row, int step) const {
    return words[row * words_for(steps) + step / step_word::steps];
  }

  TILEWELD_HOST_DEVICE int cells_above(int cell) const { return chained ? cells - 1 - cell : 0; }
  TILEWELD_HOST_DEVICE bool has_outputs(int cell) const { return cells_above(cell) == 0 || layer_stride != 0; }

  TILEWELD_HOST_DEVICE T* output(int cell, int time, int sample, int unit) const {
    const view<T, 3>& y = sweep_of(cell).y;
    return y.data() + (y.offset(time, sample, unit) - cells_above(cell) * layer_stride);
  }

  TILEWELD_HOST_DEVICE int projection_width() const { return gates * weights.padded; }

  TILEWELD_HOST_DEVICE T* projection(int cell, int time, int sample) const {
    return projections + ((index_t{cell} * cell_steps + time) * batch + sample) * projection_width();
  }

  /// From one step's projections to the next one's.
  TILEWELD_HOST_DEVICE index_t step_stride(int cell) const {
    return index_t{sweep_of(cell).reverse ? -batch : batch} * projection_width();
  }

  TILEWELD_HOST_DEVICE index_t row_of(int cell, int sample) const { return index_t{cell} * batch + sample; }

  TILEWELD_HOST_DEVICE sum_t<T>* state(int cell, int sample, int copy = 0) const {
    return states + row_of(copy * cells + cell, sample) * weights.padded;
  }

  TILEWELD_HOST_DEVICE void finish(sum_t<T> h, int cell, int sample, int unit) const {
    if (final_state.data() != nullptr && sample < batch && unit < hidden) final_state.store(h, cell, sample, unit);
  }
};

/// What the prologue leaves for kernels/rescue.cuh.
struct rescue_list {
  float* states = nullptr;  // [cells][batch][padded H]: the pass's initial state, which the others may overwrite
  bool* wanted = nullptr;   // [cells][batch]
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
