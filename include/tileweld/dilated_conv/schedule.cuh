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
// A pairing kernel gives each row two steps, t and t + dilation, in the two parts of its slab. Shift s of its taps + 1
// multiplies the input at t + s * dilation by taps s - 1 and s side by side, so one product serves both outputs.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/dilated_conv/layout.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

/// Divides numbers from 0 to 2^31 - 1 by a multiplication and a shift.
class divisor {
 public:
  divisor() = default;
  explicit divisor(int by) : value_(by) {
    while (index_t{1} << shift_ < by) ++shift_;
    multiplier_ = static_cast<std::uint32_t>((((index_t{1} << shift_) - by) << 32) / by + 1);
  }

  TILEWELD_HOST_DEVICE int value() const { return value_; }

  TILEWELD_HOST_DEVICE int quotient(int of) const {
    const auto n = static_cast<std::uint32_t>(of);
    return static_cast<int>((static_cast<std::uint32_t>(std::uint64_t{n} * multiplier_ >> 32) + n) >> shift_);
  }

 private:
  int value_ = 1;
  std::uint32_t multiplier_ = 1;
  int shift_ = 0;
};

/// How a kernel reads or writes a tensor.
enum class access {
  rows,      // 16 bytes of channels at a time
  columns,   // 16 bytes of time steps at a time
  elements,  // one by one: any strides, and in the epilogue any activation
};

struct tile_place {
  int sample;
  int first_row;    // in its strip
  int first_phase;  // the time of the strip's row 0
};

struct schedule {
  int tiles = 0;  // for each tile of output channels
  bool backwards = false;
  divisor tiles_per_sample;
  divisor strips;  // of a sample
  divisor run;
  int phases = 1;      // that have outputs
  int gap = 0;         // the steps that a strip skips after each run
  int shift_rows = 1;  // between neighbouring taps, or pairs of them

  // A chunk's shifts are cut into pieces, each one copy of weights. A slab serves all of them, or one piece.
  int chunks = 0;
  int shifts = 0;
  int piece_shifts = 0;
  int slab_shifts = 0;
  divisor pieces_per_chunk;
  int slab_rows = 0;  // of each part; a multiple of 8
  int lead_mask = 0;  // with `access::columns` a slab starts up to this many steps early, on a 16-byte boundary
  access load = access::elements;
  access store = access::elements;

  // Shared memory: the slabs, the slots for pieces, and the epilogue's scratch.
  int slab_bytes = 0;
  int slab_slots = 0;
  int piece_bytes = 0;
  int piece_slots = 0;
  int scratch_bytes = 0;
  int head_start = 0;  // the pieces by which the first of two teams leads

  TILEWELD_HOST_DEVICE int part_bytes() const { return slab_rows * row_bytes; }
  TILEWELD_HOST_DEVICE int pieces() const { return chunks * pieces_per_chunk.value(); }

  /// Neighbouring tiles take neighbouring strips, so that together they read whole pages of memory.
  TILEWELD_HOST_DEVICE tile_place place(int tile, int tile_rows) const {
    const int index = backwards ? tiles - 1 - tile : tile;
    const int sample = tiles_per_sample.quotient(index);
    const int in_sample = index - sample * tiles_per_sample.value();
    const int in_strip = strips.quotient(in_sample);
    return {sample, in_strip * tile_rows, (in_sample - in_strip * strips.value()) * run.value()};
  }

  TILEWELD_HOST_DEVICE int time(const tile_place& at, int row) const {
    return at.first_phase + at.first_row + row + run.quotient(at.first_row + row) * gap;
  }

  /// False in the last strip for the phases past the dilation, whose steps belong to the first.
  TILEWELD_HOST_DEVICE bool owns(const tile_place& at, int row) const {
    return at.first_phase + at.first_row + row - run.quotient(at.first_row + row) * run.value() < phases;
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

/// One block of one call. Its tensors are [batch, channels, length].
template <class T>
struct layer_call {
  packed_filter filter;
  packed_norm<sum_t<T>> norm;
  activation before;
  int left = 0;
  view<const T, 3> x;
  sample_lengths input_lengths;
  sample_lengths output_lengths;
  int output_length = 0;
  int step_count = 1;
  output_step<T> steps[2];  // the block's own epilogue, and then a stack's scaled output
};

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
