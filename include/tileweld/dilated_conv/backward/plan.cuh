// The order in which the backward pass keeps a batch's steps. It runs without a GPU.
//
// Steps a dilation apart form an undilated problem, a phase. All phases of all samples lie one after another, channels
// last, each with taps - 1 more rows than it has outputs. Output row r then reads the input rows r to r + taps - 1,
// which adjoin. So, with zeros as the gradients of the extra rows:
//
//     the input's gradient    is one causal convolution of one long sequence
//     the weights' gradient   is one GEMM, whose operand has rows of taps x channels that overlap
#pragma once

#include <tileweld/core/index.cuh>
#include <tileweld/dilated_conv/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

class phase_order {
 public:
  phase_order(const layer_shape& shape, index_t output_length)
      : dilation_(shape.dilation),
        phases_(static_cast<int>(clamped<index_t>(output_length, 1, shape.dilation))),
        phase_rows_(static_cast<int>(ceil_div(output_length, shape.dilation)) + shape.taps - 1) {}

  TILEWELD_HOST_DEVICE index_t sample_rows() const { return index_t{phases_.value()} * phase_rows_; }

  /// A step of the output or of the padded input, and its row in the sample. A step that no output reads has row -1.
  struct place {
    int step;
    int row;
  };

  /// The sample's rows in the order of their steps.
  TILEWELD_HOST_DEVICE place nth(int index) const {
    const int round = phases_.quotient(index);
    const int phase = index - round * phases_.value();
    return {round * dilation_.value() + phase, phase * phase_rows_ + round};
  }

  TILEWELD_HOST_DEVICE place of_step(int step) const {
    const int round = dilation_.quotient(step);
    const int phase = step - round * dilation_.value();
    return {step, phase < phases_.value() && round < phase_rows_ ? phase * phase_rows_ + round : -1};
  }

 private:
  basic_divisor<int> dilation_;
  basic_divisor<int> phases_;
  int phase_rows_;
};

/// Narrow layers would leave most of that GEMM's tiles empty. So this many neighbouring rows of gradients count as one,
/// and meet a window that is longer by all but one of them. Each tap is then the sum of a diagonal of the result.
constexpr int folded_rows(index_t output_pitch) {
  constexpr index_t tile_columns = 128;
  constexpr index_t most = 8;
  return static_cast<int>(clamped<index_t>(tile_columns / output_pitch, 1, most));
}

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
