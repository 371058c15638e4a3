// All of a narrow block's sums over the batch, in one pass over x and the two gradients.
//
//     x, d_activated --> loaders --activated input, two stages--> multipliers --> each tap's products
//     d_normed       -->         --a ring that reaches back-->
//
// A block walks through its share of the rows of plan.cuh, in their natural order. While the loaders fill one stage,
// each multiplying warp adds the one before to three taps of 32 by 32 channels. Further channels take further blocks.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/dilated_conv/backward/kernels/passes.cuh>
#include <tileweld/dilated_conv/kernels/accumulators.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::backward {

template <class T>
struct correlation {
  input_pass<T> input;
  view<const tile::gradient_t<T>, 3> d_normed;  // [batch, steps, outputs]
  sample_lengths output_lengths;
  correlation_plan plan;
  bool has_whole_runs;
  bool is_time_major;
  // Each block's part of `batch_sums`, along the first axis.
  view<sum_t<T>, 4> products;
  view<sum_t<T>, 3> of_input;
  view<sum_t<T>, 3> of_output;  // may be absent
};

template <class T>
class correlating_block {
  using gradient = tile::gradient_t<T>;
  static constexpr int length = run_length<T>;
  static constexpr int depth = 2 * length;  // the rows of one product
  static constexpr int loaders = correlation_plan::loading_threads;
  static constexpr int block_barrier = 1;
  static constexpr int loaders_barrier = 2;

 public:
  TILEWELD_DEVICE explicit correlating_block(const correlation<T>& job)
      : job_(job), plan_(job.plan), ring_(arch::held_shared_address()) {}

  /// By the first `loaders` threads.
  TILEWELD_DEVICE void load() const {
    float sums[3][length] = {};
    // A long function would leave 16-bit runs too few registers for their rows in flight.
    if (length > 4 && job_.has_whole_runs && is_linear_in_parts(job_.input.before)) {
      fill_stages<true, true>(sums);
    } else {
      tile::with_runs(job_.has_whole_runs, [&](auto whole) { fill_stages<decltype(whole)::value, false>(sums); });
    }
    arch::meet_threads(block_barrier, correlation_plan::threads);
    store_sums(sums);
  }

  /// By the other warps.
  TILEWELD_DEVICE void multiply() const {
    constexpr int taps = correlation_plan::warp_taps;
    const int warp = arch::warp_index() - loaders / warp_size;
    const int first_input = warp % plan_.input_blocks * block_channels;
    const int first_output = warp / plan_.input_blocks % plan_.output_blocks * block_channels;
    const int first_tap = warp / (plan_.input_blocks * plan_.output_blocks) * taps;
    const auto ring_bytes = static_cast<std::uint32_t>(plan_.ring_stages() * plan_.stage_bytes());

    std::uint32_t cursors[taps][lane_rows];
#pragma unroll
    for (int i = 0; i < taps * lane_rows; ++i) {
      const int tap = least(first_tap + i / lane_rows, plan_.taps - 1);
      const int row = plan_.lead_stages * plan_.stage_rows - tap * plan_.dilation;
      cursors[i / lane_rows][i % lane_rows] = row * plan_.pitch + output_offset(i % lane_rows, first_output);
    }
    float sums[taps][2][4][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < plan_.block_stages; ++stage) {
      arch::meet_threads(block_barrier, correlation_plan::threads);
      std::uint32_t rows = activated(stage) + input_offset(first_input);
#pragma unroll 1
      for (int row = 0; row < plan_.stage_rows; row += 4 * depth) {
#pragma unroll
        for (int k = 0; k < 4; ++k, rows += depth * plan_.pitch) {
          std::uint32_t inputs[2][4];
          load_inputs(inputs, rows);
#pragma unroll
          for (int tap = 0; tap < taps; ++tap) {
            std::uint32_t outputs[2][4];
            load_outputs(outputs, cursors[tap]);
#pragma unroll
            for (std::uint32_t& each : cursors[tap]) each += depth * plan_.pitch, each = least(each, each - ring_bytes);
#pragma unroll
            for (int i = 0; i < 8; ++i)
              arch::mma<gradient>(sums[tap][i / 4][i % 4], outputs[i / 4], inputs[i / 2 % 2][i % 2 * 2],
                                  inputs[i / 2 % 2][i % 2 * 2 + 1]);
          }
        }
      }
    }
    arch::meet_threads(block_barrier, correlation_plan::threads);

    const int lane = arch::fresh_thread_index() % warp_size;
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) {
      if (first_tap + tap >= plan_.taps) return;
      float* to = &job_.products(blockIdx.x, first_tap + tap, block_input(), block_output());
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int output =
            first_output + i / 16 * 16 + (is_16_bit<gradient> ? i / 2 % 2 * 8 + lane / 4 : lane / 4 * 2 + i / 2 % 2);
        const int input = first_input + i / 4 % 4 * 8 + lane % 4 * 2 + i % 2;
        to[input * static_cast<int>(job_.products.stride(2)) + output] = sums[tap][i / 16][i / 4 % 4][i % 4];
      }
    }
  }

 private:
  static constexpr int lane_rows = is_16_bit<gradient> ? 1 : 2;  // whose addresses a lane gives for a product

  // The block's first of each.
  TILEWELD_DEVICE int block_stage() const { return static_cast<int>(blockIdx.x) * plan_.block_stages; }
  TILEWELD_DEVICE int block_input() const {
    return plan_.input_groups.remainder(static_cast<int>(blockIdx.y)) * plan_.channels;
  }
  TILEWELD_DEVICE int block_output() const {
    return plan_.input_groups.quotient(static_cast<int>(blockIdx.y)) * plan_.channels;
  }

  /// A row's loads start once an earlier one has left their registers. The sums are `of_input` and `of_output`.
  template <bool Whole, bool Short>
  TILEWELD_DEVICE void fill_stages(float (&sums)[3][length]) const {
    using channels_t = input_channels<T, Whole>;
    constexpr int passes = correlation_plan::stage_passes;
    constexpr int batch = pass_batch<T, Short>;
    const int own_row = own_position() / plan_.channels;
    const int column = own_position() % plan_.channels;
    const int pass_rows = plan_.stage_rows / passes;
    const channels_t channels(job_.input, block_input() + column);
    const column_of<T, const T, Whole> x(job_.input.x, block_input() + column);
    const column_of<T, const gradient> d_activated(job_.input.d_activated, block_input() + column);
    const column_of<T, const gradient, Whole> d_normed(job_.d_normed, block_output() + column);
    const bool has_input = block_input() + column < job_.input.x.extent(2);
    const bool has_output = block_output() + column < job_.d_normed.extent(2);
    const bool has_d_activated = block_output() == 0 && d_activated.present();

    int sample = -1;
    int input_end = 0;
    int output_end = 0;
    struct {
      int row;
      int input_end;
      int output_end;
      const T* x;
      const gradient* d_activated;
      const gradient* d_normed;
    } first{};  // of a batch
    const auto seek = [&](int stage, int pass) {
      const int number = block_stage() + stage;
      const bool exists = is_inside(number, plan_.stages) && stage < plan_.block_stages;
      if (const int next = plan_.sample_stages.quotient(exists ? number : 0); next != sample) {
        sample = next;
        input_end = has_input ? job_.input.lengths.of(sample) : 0;
        output_end = has_output ? job_.output_lengths.of(sample) : 0;
      }
      const int row = (number - sample * plan_.sample_stages.value()) * plan_.stage_rows + pass * pass_rows + own_row;
      first = {row,
               exists && stage >= 0 ? input_end : 0,
               exists ? output_end : 0,
               x.locate(sample, row - job_.input.left),
               d_activated.locate(sample, row),
               d_normed.locate(sample, row)};
    };
    typename channels_t::fetched inputs[batch];
    typename column_of<T, const gradient, Whole>::fetched outputs[batch];
    const auto fetch = [&](int i) {
      const int rows = i * pass_rows;
      const bool is_live = is_inside(first.row + rows - job_.input.left, first.input_end);
      inputs[i] = {x.fetch_after(first.x, rows, is_live),
                   d_activated.fetch_after(first.d_activated, rows, is_live && has_d_activated), is_live};
      outputs[i] = d_normed.fetch_after(first.d_normed, rows, is_inside(first.row + rows, first.output_end));
    };

    seek(-plan_.lead_stages, 0);
#pragma unroll
    for (int i = 0; i < batch; ++i) fetch(i);
#pragma unroll 1
    for (int stage = -plan_.lead_stages, slot = 0; stage < plan_.block_stages; ++stage) {
      std::uint32_t offset = offset_of(own_row, column);
#pragma unroll 1
      for (int next = batch; next <= passes; next += batch) {
        seek(stage + next / passes, next % passes);
#pragma unroll
        for (int i = 0; i < batch; ++i, offset += pass_rows * plan_.pitch) {
          float gradients[length];
          outputs[i].widen(gradients);
          store_operand(ring_ + slot * plan_.stage_bytes() + offset, gradients, true);
          if (stage >= 0) {
#pragma unroll
            for (int j = 0; j < length; ++j) sums[2][j] += gradients[j];
            const auto own = channels.template of_live<Short>(inputs[i]);
            store_operand(activated(stage) + offset, own.activated, inputs[i].is_live);
            own.add_to(sums[0], sums[1]);
          }
          fetch(i);
        }
      }
      slot = slot + 1 == plan_.ring_stages() ? 0 : slot + 1;
      if (stage >= 0) arch::meet_threads(block_barrier, correlation_plan::threads);
    }
  }

  /// Of a loading thread's run, in the rows of a pass. Where steps adjoin, a warp takes 16 of them.
  TILEWELD_DEVICE int own_position() const {
    const int thread = arch::fresh_thread_index();
    if (!job_.is_time_major) return thread * length;
    const int run = thread / warp_size * 2 + thread % 2;
    return run * length % plan_.channels +
           (run * length / plan_.channels * 16 + thread % warp_size / 2) * plan_.channels;
  }

  TILEWELD_DEVICE std::uint32_t activated(int stage) const {
    return ring_ + (plan_.ring_stages() + stage % 2) * plan_.stage_bytes();
  }

  TILEWELD_DEVICE static void store_operand(std::uint32_t to, const float (&x)[length], bool keep) {
    if constexpr (is_16_bit<gradient>) {
      arch::store_shared_or_zero(to, narrow<gradient>(x), keep);
    } else {
      arch::store_shared_or_zero(to, split_vector(x).high, keep);
    }
  }

  // The products' operands are 32 channels of `depth` rows: the gradients as two of `mma`'s A, and the input as four of
  // its B. Of float gradients, a lane takes neighbouring channels as A's rows g and g + 8.

  TILEWELD_DEVICE std::uint32_t offset_of(int row, int channel) const {
    return row * plan_.pitch + channel * sizeof(gradient);
  }

  TILEWELD_DEVICE std::uint32_t output_offset(int which, int first) const {
    const int lane = arch::lane_index();
    return is_16_bit<gradient> ? offset_of(lane / 16 * 8 + lane % 8, first + lane / 8 % 2 * 8)
                               : offset_of(4 * which + lane % 4, first + lane / 4 * 2);
  }

  TILEWELD_DEVICE std::uint32_t input_offset(int first) const {
    const int lane = arch::lane_index();
    return is_16_bit<gradient> ? offset_of(lane % 16, first + lane / 16 * 8) : offset_of(lane % 4, first + lane / 4);
  }

  TILEWELD_DEVICE void load_outputs(std::uint32_t (&to)[2][4], const std::uint32_t (&offsets)[lane_rows]) const {
#pragma unroll
    for (int i = 0; i < 2 * lane_rows; ++i) {
      const std::uint32_t from = ring_ + offsets[i / 2] + offset_of(0, i % 2 * 16);
      if constexpr (is_16_bit<gradient>) {
        arch::load_matrices<true>(to[i], from);
      } else {
        const uint2 pair = *arch::shared_pointer<const uint2>(from);
        to[i % 2][i / 2 * 2] = pair.x, to[i % 2][i / 2 * 2 + 1] = pair.y;
      }
    }
  }

  TILEWELD_DEVICE void load_inputs(std::uint32_t (&to)[2][4], std::uint32_t from) const {
#pragma unroll
    for (int i = 0; i < (is_16_bit<gradient> ? 2 : 8); ++i) {
      if constexpr (is_16_bit<gradient>) {
        arch::load_matrices<true>(to[i], from + offset_of(0, 16 * i));
      } else {
        to[i / 4][i % 4] = *arch::shared_pointer<const std::uint32_t>(from + offset_of(i % 2 * 4, i / 2 * 8));
      }
    }
  }

  /// Adds up the loaders' sums in a fixed order, through the stages, which are free by now.
  TILEWELD_DEVICE void store_sums(const float (&sums)[3][length]) const {
    const int rows = plan_.stage_rows / correlation_plan::stage_passes;
    float* all = arch::shared_pointer<float>(ring_);
#pragma unroll
    for (int which = 0; which < 3; ++which)
      tile::store_vector(all + which * loaders * length + own_position(), sums[which]);
    arch::sync_threads(loaders_barrier, loaders);
    const int which = static_cast<int>(threadIdx.x) / plan_.channels;
    const int channel = static_cast<int>(threadIdx.x) % plan_.channels;
    const view<float, 3>& to = which < 2 ? job_.of_input : job_.of_output;
    const int first = which < 2 ? block_input() : block_output();
    if (which >= 3 || first != block_input() + block_output() || first + channel >= to.extent(2)) return;
    float total = 0;
    for (int row = 0; row < rows; ++row) total += all[which * loaders * length + row * plan_.channels + channel];
    to(blockIdx.x, which % 2, first + channel) = total;
  }

  const correlation<T>& job_;
  const correlation_plan& plan_;
  std::uint32_t ring_;
};

template <class T>
__global__ void __launch_bounds__(correlation_plan::threads, 1) correlate(const __grid_constant__ correlation<T> job) {
  if constexpr (arch::has_sm80) {
    const correlating_block<T> block(job);
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    arch::warp_index() < correlation_plan::loading_threads / warp_size ? block.load() : block.multiply();
  }
}

}  // namespace detail::dilated_conv::backward
TILEWELD_END_NAMESPACE
