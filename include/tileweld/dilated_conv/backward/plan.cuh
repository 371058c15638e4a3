// The order in which the backward pass keeps a batch's steps. It runs without a GPU.
//
// Steps a dilation apart form an undilated problem, a phase. All phases of all samples lie one after another, channels
// last, each with taps - 1 more rows than it has outputs. Output row r then reads the input rows r to r + taps - 1,
// which adjoin. So, with zeros as the gradients of the extra rows:
//
//     the input's gradient    is one causal convolution of one long sequence
//     the weights' gradient   is one GEMM, whose operand has rows of taps x channels that overlap
//
// Narrow layers have a kernel of their own in the place of that GEMM. Their steps keep their natural order.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/core/index.cuh>
#include <tileweld/dilated_conv/kernels/layout.cuh>
#include <tileweld/dilated_conv/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

class phase_order {
 public:
  phase_order(const layer_shape& shape, index_t output_length)
      : dilation_(shape.dilation),
        phases_(static_cast<int>(clamped<index_t>(output_length, 1, shape.dilation))),
        phase_rows_(static_cast<int>(ceil_div(output_length, shape.dilation)) + shape.taps - 1) {}

  /// With a row for each step of the padded input.
  static phase_order natural(const layer_shape& shape, index_t output_length) {
    return {{shape.inputs, shape.outputs, shape.reach() + 1}, output_length};
  }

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

/// For kernels/correlate.cuh.
struct correlation_plan {
  static constexpr int loading_threads = 256;
  static constexpr int multiplying_warps = 4;
  static constexpr int threads = loading_threads + multiplying_warps * warp_size;
  static constexpr int warp_taps = 3;
  static constexpr int stage_passes = 4;  // in each of which a loading thread moves one vector of each tensor
  static constexpr int max_channels = 2 * block_channels;
  static constexpr int max_groups = 4;  // each loads everything again

  int blocks = 0;  // for each group of channels; 0 where the kernel does not serve
  basic_divisor<int> input_groups;
  int output_groups = 0;
  int taps = 0;
  int dilation = 0;
  int input_blocks = 0;  // of `block_channels`
  int output_blocks = 0;
  int channels = 0;  // in a row of either operand
  int pitch = 0;     // in bytes, with what keeps the banks apart
  int stage_rows = 0;
  int lead_stages = 0;  // that the taps reach back
  int block_stages = 0;
  int stages = 0;  // of the batch; none spans two samples
  basic_divisor<int> sample_stages;

  index_t groups() const { return index_t{input_groups.value()} * output_groups; }
  TILEWELD_HOST_DEVICE int stage_bytes() const { return stage_rows * pitch; }
  TILEWELD_HOST_DEVICE int ring_stages() const { return lead_stages + 2; }
  index_t shared_bytes() const { return index_t{ring_stages() + 2} * stage_bytes(); }
};

/// The most blocks for each group, of a layer whose gradients have `element_bytes`, and all that is the same
/// for every call.
inline correlation_plan plan_correlation(const layer_shape& shape, int element_bytes, const device_facts& device) {
  correlation_plan made;
  made.input_groups = basic_divisor<int>(ceil_div(shape.inputs, correlation_plan::max_channels));
  made.output_groups = ceil_div(shape.outputs, correlation_plan::max_channels);
  made.input_blocks = shape.inputs > block_channels ? 2 : 1;
  made.output_blocks = shape.outputs > block_channels ? 2 : 1;
  made.channels = greatest(made.input_blocks, made.output_blocks) * block_channels;
  made.pitch = (made.channels + 8) * element_bytes;
  made.stage_rows = correlation_plan::stage_passes * correlation_plan::loading_threads * vector_bytes /
                    (made.channels * element_bytes);
  const int most_taps =
      correlation_plan::multiplying_warps * correlation_plan::warp_taps / (made.input_blocks * made.output_blocks);
  made.taps = shape.taps;
  made.dilation = shape.dilation;
  made.lead_stages = ceil_div((shape.taps - 1) * shape.dilation, made.stage_rows);
  if (shape.taps > most_taps || made.groups() > correlation_plan::max_groups ||
      made.shared_bytes() > device.shared_bytes)
    return {};
  made.blocks = greatest(device.multiprocessors / static_cast<int>(made.groups()), 1);
  return made;
}

/// A layer's plan for one call. Shorter samples than the dilation would be mostly padding in their natural order.
inline correlation_plan plan_call(correlation_plan made, const layer_shape& shape, index_t batch,
                                  index_t output_length) {
  constexpr index_t deepest = 1 << 17;  // the tensor cores truncate as they accumulate
  const index_t rows = output_length + shape.reach();
  if (made.blocks == 0 || batch == 0 || output_length < shape.dilation) return {};
  const index_t stages = ceil_div(rows, made.stage_rows);
  const bool is_mostly_empty = 2 * rows < made.stage_rows && batch > made.blocks;
  if (is_mostly_empty || batch * stages * made.stage_rows > made.blocks * deepest) return {};
  made.sample_stages = basic_divisor<int>(static_cast<int>(stages));
  made.stages = static_cast<int>(batch * stages);
  made.block_stages = ceil_div(made.stages, made.blocks);
  made.blocks = ceil_div(made.stages, made.block_stages);
  return made;
}

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
