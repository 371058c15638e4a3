// What the single block and the stack share: any block as plain convolutions, between optional passes.
//
//     stride      The activated copy lays the windows out as rows, which overlap where their taps adjoin. The block is
//                 then one tap on those rows.
//     upsample    Step q * upsample + r of the uncut result takes taps r, r + upsample, ... So each r is a plain
//                 convolution, and channels last they are one, with `upsample` times the outputs. Where the later r
//                 have a tap fewer they are a second one: a zero tap would carry a NaN beyond its reach.
//
// kernels/finish.cuh follows where the convolution cannot write the block's result itself.
#pragma once

#include <tileweld/core/bounded_vector.cuh>
#include <tileweld/dilated_conv/kernels/finish.cuh>
#include <tileweld/dilated_conv/launchers/layers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

template <class T>
struct block_call : layer_call<T> {
  any_view<2> sample_bias = {};
  bool has_room_uncut = false;  // `steps[0].to` is the middle of a dense, channels-last `uncut_length`
};

template <class T, class Tiles>
class block_launcher {
 public:
  /// `blocks` are problems.
  template <class Blocks>
  status load(const Blocks& blocks, precision mode, const device_facts& device) {
    device_ = device;
    std::vector<problem> layers;
    for (const problem& each : blocks) {
      blocks_.push_back({each, static_cast<int>(layers.size()), {}});
      for (int i = 0; i < part_count(each.shape); ++i) layers.push_back(part_of(each, i));
    }
    TILEWELD_TRY(layers_.load(layers, mode, device));
    return load_kernels(device, pack_norm_, finish_, resample_);
  }

  void carve(arena& memory) {
    layers_.carve(memory);
    for (packed_block& each : blocks_) {
      if (each.shape.stride > 1)
        each.norm = {take_norm<sum_t<T>>(memory, input_layout(each.shape).padded_inputs()), memory.take<int>(1)};
    }
  }

  status pack(int index, dilated_conv_weights weights, cudaStream_t stream) const {
    const packed_block& block = at(index);
    const layer_shape& shape = block.shape;
    if (shape.is_transposed()) weights.weight = weights.weight.transposed(0, 1);
    if (shape.stride > 1) {
      TILEWELD_TRY(pack_norm_.launch(1, stream, block.norm, std::exchange(weights.norm, {}), block.layer.epsilon,
                                     input_layout(shape)));
    }
    for (int i = 0; i < part_count(shape); ++i) {
      tap_order order;
      const int taps = layers_.at(block.first_layer + i).shape.taps;
      if (shape.is_transposed()) order = {first_phase(shape, i) + (taps - 1) * shape.upsample, -shape.upsample};
      if (shape.stride > 1) order.input_pitch = pitch_of(shape);
      TILEWELD_TRY(layers_.pack(block.first_layer + i, weights, order, stream));
    }
    return {};
  }

  const layer_launcher<T, Tiles>& layers() const { return layers_; }
  const packed_layer<T>& first_layer(int index) const { return layers_.at(at(index).first_layer); }
  std::size_t statistics_bytes(int index) const { return layers_.statistics_bytes(at(index).first_layer); }

  /// The caller adds the outputs.
  block_call<T> call_on(int index, const view<const T, 3>& x, const sample_lengths& from,
                        const sample_lengths& to) const {
    const packed_block& block = at(index);
    block_call<T> call{layers_.at(block.first_layer).call_on(x, {}, 0)};
    if (block.shape.stride > 1) call.norm = block.norm, call.before = block.layer.before;
    call.input_lengths = from;
    call.output_lengths = to;
    call.output_length = to.longest + to.growth;
    return call;
  }

  /// Fills `to` from the lengths of a tensor with another rate.
  status resample(const sample_lengths& from, const resampling& rule, const view<int, 1>& to,
                  cudaStream_t stream) const {
    return resample_.for_each(to.size(), stream, from, rule, to);
  }

  std::size_t scratch_bytes(int index, const block_call<T>& call) const {
    arena counter;
    take_passes(at(index).shape, call, counter);
    return counter.bytes();
  }

  /// For `launch_context::copy_room`. `aligned` is any address that a workspace could have.
  std::size_t copy_bytes(int index, const block_call<T>& call, void* aligned) const {
    return layers_.copy_bytes(layer_of(at(index), 0, call, passes_in(index, call, aligned)));
  }

  using plans = bounded_vector<plan, 2>;

  result<plans> plans_for(int index, const block_call<T>& call, void* scratch, void* copy_room) const {
    const passes around = passes_in(index, call, scratch);
    if (around.windows.extent(0) * around.windows.extent(2) > max_tiles)
      return fail(errc::unsupported, "the windows of x have over 2^30 steps in all");
    plans chosen;
    for (int i = 0; i < part_count(at(index).shape); ++i) {
      const result<plan> each = layers_.plan_for(layer_of(at(index), i, call, around), i == 0 ? copy_room : nullptr);
      TILEWELD_TRY(each);
      chosen.push_back(*each);
    }
    return chosen;
  }

  /// Moves the context on.
  status enqueue(int index, const block_call<T>& call, const plans& chosen, void* scratch,
                 launch_context& context) const {
    const packed_block& block = at(index);
    const passes around = passes_in(index, call, scratch);
    if (around.windows.present())
      TILEWELD_TRY(layers_.activate(call, around.windows, windows_of(block.shape), context.stream));
    launch_context own = context;
    for (int i = 0; i < part_count(block.shape); ++i, own.copy_room = nullptr) {
      const plan& each = chosen[static_cast<std::size_t>(i)];
      TILEWELD_TRY(layers_.enqueue(block.first_layer + i, layer_of(block, i, call, around), each, own));
      context.used_tiles.set(static_cast<std::size_t>(each.tile));
      own.follows_own_launch = context.follows_own_launch = context.follows_own_launch || each.blocks > 0;
    }
    context.backwards = !context.backwards;  // the next block starts where this one ends, on what is still in L2
    return around.sums.present() && chosen[0].blocks > 0 ? finish(block.shape, call, around.sums, context.stream)
                                                         : status();
  }

  void describe(description& account, int index, const block_call<T>& call, const plans& chosen, void* scratch) const {
    const passes around = passes_in(index, call, scratch);
    if (around.windows.present()) mention(account, "activated windows");
    int part = 0;
    for (const plan& each : chosen) layers_.describe(account, layer_of(at(index), part++, call, around), each);
    if (around.sums.present()) mention(account, "finishing pass");
  }

 private:
  struct packed_block : problem {
    int first_layer;
    input_norm<sum_t<T>> norm;  // with a stride; that of its layer then does nothing
  };

  /// The tensors on either side of the plain convolutions, where those are not the call's.
  struct passes {
    view<T, 3> windows;
    view<T, 3> sums;
  };

  const packed_block& at(int index) const { return blocks_[static_cast<std::size_t>(index)]; }

  static int pitch_of(const layer_shape& shape) { return round_up(shape.inputs, tile::vector_length<T>); }
  static filter_layout input_layout(const layer_shape& shape) { return {shape.inputs, 0, 0, sizeof(T)}; }
  static int part_count(const layer_shape& shape) { return shape.taps % shape.upsample == 0 ? 1 : 2; }
  static int first_phase(const layer_shape& shape, int part) { return part * (shape.taps % shape.upsample); }

  static window_map windows_of(const layer_shape& shape) {
    const int new_taps = shape.dilation == 1 ? least(shape.stride, shape.taps) : shape.taps;
    return {divisor(new_taps), shape.stride, shape.dilation, shape.left};
  }

  static problem part_of(problem block, int part) {
    const layer_shape& shape = block.shape;
    if (shape.stride > 1) {
      block.layer.before = activation_kind::none;
      return {block.layer, {shape.taps * pitch_of(shape), shape.outputs, 1}};
    }
    if (!shape.is_transposed()) return block;
    const int most_taps = ceil_div(shape.taps, shape.upsample);
    const int end = part + 1 < part_count(shape) ? first_phase(shape, 1) : shape.upsample;
    return {block.layer,
            {shape.inputs, (end - first_phase(shape, part)) * shape.outputs, most_taps - part, 1, most_taps - part - 1,
             most_taps - 1}};
  }

  static passes take_passes(const layer_shape& shape, const block_call<T>& call, arena& memory) {
    const index_t batch = call.x.extent(0);
    const auto take = [&](index_t length, index_t channels) {
      return view(memory.take<T>(batch * length * channels), batch, length, channels).transposed();
    };
    passes around;
    if (shape.stride > 1 && call.output_length > 0) {
      const index_t new_taps = windows_of(shape).taps.value();  // whole windows apart, samples can be joined
      around.windows = take((call.output_length - 1) * new_taps + round_up(shape.taps, new_taps), pitch_of(shape));
    }
    const bool is_bare = call.step_count == 1 && !call.steps[0].addend.present();
    if (shape.is_transposed() && (!call.has_room_uncut || !is_bare || shape.is_gated || call.sample_bias.present())) {
      around.sums = take(shape.uncut_length(call.x.extent(2)), shape.outputs).slice(2, shape.left, call.output_length);
    } else if (shape.is_gated || call.sample_bias.present()) {
      around.sums = take(call.output_length, shape.outputs);
    }
    return around;
  }

  passes passes_in(int index, const block_call<T>& call, void* scratch) const {
    arena memory(scratch);
    return take_passes(at(index).shape, call, memory);
  }

  layer_call<T> layer_of(const packed_block& block, int part, const block_call<T>& call, const passes& around) const {
    const layer_shape& shape = block.shape;
    const packed_layer<T>& packed = layers_.at(block.first_layer + part);
    const index_t batch = call.x.extent(0);
    layer_call<T> own = call;
    own.filter = packed.filter;
    own.norm = packed.norm;
    own.before = packed.layer.before;
    own.left = packed.shape.left;
    if (around.sums.present()) {
      own.step_count = 1;
      own.steps[0] = {};
      own.steps[0].to = around.sums;
    }
    if (shape.stride > 1) {
      own.x = {around.windows.data(),
               {batch, packed.shape.inputs, call.output_length},
               {around.windows.stride(0), 1, index_t{windows_of(shape).taps.value()} * pitch_of(shape)}};
      own.input_lengths = call.output_lengths;
      own.is_activated = true;
    } else if (shape.is_transposed() && call.output_length > 0) {
      view<T, 3>& to = own.steps[0].to;
      own.output_lengths = call.input_lengths;
      own.output_lengths.growth += packed.shape.growth();
      own.output_length = static_cast<int>(call.x.extent(2)) + packed.shape.growth();
      to = {to.data() + index_t{first_phase(shape, part) - shape.left} * shape.outputs,
            {batch, packed.shape.outputs, own.output_length},
            {to.stride(0), 1, index_t{shape.upsample} * shape.outputs}};
    }
    return own;
  }

  status finish(const layer_shape& shape, const block_call<T>& call, const view<T, 3>& sums,
                cudaStream_t stream) const {
    const int halves = shape.is_gated ? 2 : 1;
    finishing<T> job{};
    for (int half = 0; half < halves; ++half) {
      job.sums[half] = sums.chunk(1, half, halves).transposed();
      if (call.sample_bias.present()) job.sample_biases[half] = call.sample_bias.chunk(1, half, halves);
    }
    job.lengths = call.output_lengths;
    job.step_count = call.step_count;
    for (int i = 0; i < call.step_count; ++i) {
      const output_step<T>& step = call.steps[i];
      job.steps[i] = {{step.first, step.last}, step.scale, step.addend.transposed(), step.to.transposed()};
    }
    const tile::run_grid<finishing<T>::length> grid(
        sums.extent(0), sums.extent(2), shape.result_channels(), device_,
        form_of(call.steps[call.step_count - 1].to).time_major ? tile::close_rows::written : tile::close_rows::none);
    return finish_.launch(grid.size(), stream, job, grid);
  }

  device_facts device_;
  std::vector<packed_block> blocks_;
  layer_launcher<T, Tiles> layers_;
  kernel<decltype(&pack_norm<T>)> pack_norm_{pack_norm<T>, {pack_threads}};
  kernel<decltype(&finish_sums<T>)> finish_{finish_sums<T>, tile::run_launch};
  kernel<void (*)(sample_lengths, resampling, view<int, 1>)> resample_{resample_lengths<resampling>};
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
