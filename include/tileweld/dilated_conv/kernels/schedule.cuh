// One launch: its tensors, and how its time steps are cut into tiles.
//
// Steps a dilation apart form an undilated problem of their own, a phase. A strip takes `run` neighbouring phases of a
// sample and numbers their steps as rows. With dilation 6 and a run of 2:
//
//     time    0 1 2 3 4 5 6 7 8 9 10 11 12 13
//     row     0 1 . . . . 2 3 . .  .  .  4  5      the first of three strips
//
// The next tap is then `run` rows on, whatever the dilation. A tile is a range of rows of one strip. Its slab is those
// rows and the halo after them, for one chunk of channels, activated, in shared memory: every tap reads the same slab.
//
// Short samples are joined in their activated copy, with the padding between them, and so share tiles. The input is
// then one sample in its own order. A run of rows is a sample of the output, and the gap after it leads to the next
// one.
//
// A pairing kernel gives each row two steps, t and t + dilation, in the two parts of its slab. Shift s of its taps + 1
// multiplies the input at t + s * dilation by taps s - 1 and s side by side, so one product serves both outputs.
// The first and the last shift have one tap and serve one output: a zero tap would carry a NaN beyond its reach.
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/core/layers.cuh>
#include <tileweld/dilated_conv/kernels/layout.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

using divisor = basic_divisor<int>;

/// How a kernel reads or writes a tensor.
enum class access {
  rows,      // 16 bytes of channels at a time
  columns,   // 16 bytes of time steps at a time
  elements,  // one by one: any strides
};

/// The ReLU, the leaky one, or none.
TILEWELD_HOST_DEVICE constexpr bool is_linear_in_parts(const activation& function) {
  return function.kind == activation_kind::relu || function.kind == activation_kind::none ||
         function.kind == activation_kind::leaky_relu;
}

/// Whether a stride, in bytes, is a factor for a multiplication of 32-bit numbers.
template <class T>
TILEWELD_HOST_DEVICE constexpr bool is_small_stride(index_t stride) {
  return stride >= 0 && stride < (index_t{1} << 31) / static_cast<index_t>(sizeof(T));
}

/// A row of a strip, from which a schedule tells the next 1024 rows' times in a few instructions.
struct row_mark {
  int time;      // as if the run that holds the row went on for ever
  int phase;     // likewise
  int position;  // in that run, as a fixed-point fraction of it
};

struct tile_place {
  int sample;
  row_mark first;
};

enum class side { input, output };

struct schedule {
  static constexpr int fraction_bits = 20;

  int tiles = 0;            // for each tile of output channels
  divisor packed_channels;  // of a tile of weights, which may have another width
  bool backwards = false;
  divisor tiles_per_sample;
  int tile_steps = 0;  // the length over that, rounded up
  divisor strips;      // of a sample
  divisor run;
  int row_fraction = 0;  // 1 / run in fixed point, rounded up
  int phases = 1;        // that have outputs
  int gap = 0;           // the steps that a strip skips after each run
  int input_gap = 0;     // the same in the input
  int shift_rows = 1;    // between neighbouring taps, or pairs of them

  // A chunk's shifts are cut into pieces, each one copy of weights. A slab serves all of them, or one piece.
  int chunks = 0;
  int shifts = 0;
  int piece_shifts = 0;
  int slab_shifts = 0;
  divisor pieces_per_chunk;
  int pieces = 0;     // of a tile
  int slabs = 0;      // likewise
  int slab_rows = 0;  // of each part; a multiple of 8
  int read_rows = 0;  // those that the products read
  int lead_mask = 0;  // with `access::columns` a slab starts up to this many steps early, on a 16-byte boundary
  int box_rows = 0;   // of each TMA copy that fills a slab with activated input; 0 where the loaders do
  int pair_bits = 0;  // 1 where two blocks, on neighbouring tiles of channels, copy half of those boxes each for both
  bool stacks_chunks = false;  // a lone tap's chunks count as the shifts of one, and lie one above another in a slab
  bool copies_words = false;   // `access::columns` loads floats one by one, and so from any address
  access load = access::elements;
  access store = access::elements;
  bool output_is_time_major = false;
  bool output_is_regular = false;  // see `tensor_form`
  bool output_is_simple = false;   // one step, with no activation but ReLU
  bool output_is_gelu = false;     // the same, but for a GELU as its first

  // Shared memory: the slabs, the slots for pieces, and the epilogue's scratch.
  int slab_bytes = 0;
  int slab_slots = 0;
  int first_slot_bytes = 0;  // from the start
  int piece_bytes = 0;
  int piece_slots = 0;
  int head_start = 0;      // the pieces by which the first of two teams leads
  bool rehearses = false;  // a team with several loaders fetches its epilogue's code while it waits for a slab

  TILEWELD_HOST_DEVICE bool is_streaming() const { return piece_slots < pieces; }
  TILEWELD_HOST_DEVICE int part_bytes() const { return slab_rows * row_bytes; }

  TILEWELD_HOST_DEVICE int gap_in(side in) const { return in == side::input ? input_gap : gap; }
  TILEWELD_HOST_DEVICE int index_of(int tile) const { return backwards ? tiles - 1 - tile : tile; }

  /// Neighbouring tiles take neighbouring strips, so that together they read whole pages of memory.
  TILEWELD_HOST_DEVICE tile_place place(int tile, int tile_rows, side in = side::output) const {
    const int index = index_of(tile);
    const int sample = tiles_per_sample.quotient(index);
    const int in_sample = index - sample * tiles_per_sample.value();
    const int in_strip = strips.quotient(in_sample);
    const int first_phase = (in_sample - in_strip * strips.value()) * run.value();
    const int row = in_strip * tile_rows;
    const int runs = run.quotient(row);
    const int in_run = row - runs * run.value();
    return {sample, {first_phase + row + runs * gap_in(in), first_phase + in_run, in_run * row_fraction}};
  }

  /// A tile that owns no row.
  TILEWELD_HOST_DEVICE tile_place nowhere() const { return {0, {0, phases, 0}}; }

  TILEWELD_HOST_DEVICE row_mark after(const row_mark& mark, int rows) const {
    return {mark.time + rows, mark.phase + rows, mark.position + rows * row_fraction};
  }

  TILEWELD_HOST_DEVICE int runs_to(const row_mark& mark, int row) const {
    return (mark.position + row * row_fraction) >> fraction_bits;
  }

  TILEWELD_HOST_DEVICE int time(const row_mark& mark, int row, side in = side::output) const {
    return mark.time + row + runs_to(mark, row) * gap_in(in);
  }

  /// False in the last strip for the phases past the dilation, whose steps belong to the first.
  TILEWELD_HOST_DEVICE bool owns(const row_mark& mark, int row) const {
    return mark.phase + row - runs_to(mark, row) * run.value() < phases;
  }
};

/// The samples' lengths in one tensor.
struct sample_lengths {
  view<const int, 1> given;  // in the operator's input; optional
  int longest = 0;           // that input's length
  int growth = 0;            // this tensor's length less that

  TILEWELD_HOST_DEVICE int of(int sample) const {
    return greatest((given.data() == nullptr ? longest : clamped(given(sample), 0, longest)) + growth, 0);
  }
};

/// to = last(scale * first(value) + addend), which is also the value of the next step. Either tensor may be absent.
template <class T>
struct output_step {
  activation first;
  sum_t<T> scale = 1;
  view<const T, 3> addend;
  activation last;
  view<T, 3> to;
};

/// The block's own epilogue, and then a stage's addend and its scaled output.
inline constexpr int max_output_steps = 3;

/// One block of one call. Its tensors are [batch, channels, length].
template <class T>
struct layer_call {
  packed_filter<sum_t<T>> filter;
  input_norm<sum_t<T>> norm;
  activation before;
  bool is_activated = false;  // x holds operands already: see activate.cuh
  int left = 0;
  view<const T, 3> x;
  sample_lengths input_lengths;
  sample_lengths output_lengths;
  int output_length = 0;
  int step_count = 1;
  output_step<T> steps[max_output_steps];
};

/// The ReLU, or none.
constexpr bool is_clamp(const activation& function) {
  return function.kind == activation_kind::none || function.kind == activation_kind::relu;
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
