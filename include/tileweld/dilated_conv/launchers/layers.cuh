// Plain convolutions: their kernels, their packed weights, and the launches of one.
#pragma once

#include <tileweld/core/calls.cuh>
#include <tileweld/core/tensor_map.cuh>
#include <tileweld/dilated_conv/kernels/activate.cuh>
#include <tileweld/dilated_conv/kernels/double.cuh>
#include <tileweld/dilated_conv/kernels/sm80.cuh>
#include <tileweld/dilated_conv/kernels/sm90.cuh>
#include <tileweld/dilated_conv/kernels/statistics.cuh>
#include <tileweld/dilated_conv/planner.cuh>

#include <algorithm>
#include <bitset>
#include <string>
#include <utility>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

template <class T>
struct packed_layer : problem {
  packed_filter<sum_t<T>> filter;
  input_norm<sum_t<T>> norm;

  /// A call on `x`, which is `growth` longer than the operator's input. The caller adds the outputs.
  layer_call<T> call_on(const view<const T, 3>& x, const view<const int, 1>& lengths, int growth) const {
    const auto length = static_cast<int>(x.extent(2));
    layer_call<T> call;
    call.filter = filter;
    call.norm = norm;
    call.before = layer.before;
    call.left = shape.left;
    call.x = x;
    call.input_lengths = {lengths, length - growth, growth};
    call.output_lengths = {lengths, length - growth, growth + shape.growth()};
    call.output_length = length + shape.growth();
    call.steps[0].first = layer.after;
    call.steps[0].last = layer.last;
    return call;
  }
};

template <class Real>
packed_norm<Real> take_norm(arena& memory, int channels) {
  return {memory.take<Real>(channels), memory.take<Real>(channels), memory.take<Real>(channels)};
}

/// Where a launch stands in its call.
struct launch_context {
  cudaStream_t stream;
  void* statistics_workspace;
  bool follows_own_launch = false;  // so the weights are complete, and may be read before the previous launch ends
  bool backwards = false;
  any_mutable_view<1> mean = {};
  any_mutable_view<1> variance = {};
  void* copy_room = nullptr;                // for an `activated_copy`
  std::bitset<tile_count> used_tiles = {};  // by earlier launches, which have brought their code to L2
};

inline std::string name_of(const plan& chosen) {
  constexpr const char* accesses[] = {"rows", "columns", "elements"};
  const tile_shape tile = tile_at(chosen.tile);
  const schedule& order = chosen.order;
  return std::string(tile.hopper ? "wgmma " : "mma ") + std::to_string(tile.rows() * tile.pairing) + 'x' +
         std::to_string(tile.channels) + (tile.pairing > 1 ? " paired" : "") + (tile.split ? " split" : "") +
         (tile.loaders > 1 ? " with " + std::to_string(tile.loaders) + " loaders" : "") + ", " +
         (order.pair_bits > 0  ? "shared boxes"
          : order.box_rows > 0 ? "boxes"
          : order.copies_words ? "words"
                               : accesses[static_cast<int>(order.load)]) +
         " to " + accesses[static_cast<int>(order.store)] + ", shift " + std::to_string(order.shift_rows) +
         (order.is_streaming() ? ", streamed weights" : "");
}

template <class T, class Tiles>
class layer_launcher {
  static_assert(is_real<T>, "dilated_conv takes float, __half, __nv_bfloat16 or double");
  static constexpr bool is_double = std::is_same_v<T, double>;

  static constexpr int fixed_channels() {
    if constexpr (std::is_same_v<Tiles, automatic_tiles>) {
      return 0;
    } else {
      static_assert(std::is_base_of_v<dilated_conv_tiles, Tiles>, "Tiles must derive from dilated_conv_tiles");
      static_assert(Tiles::channels >= 32 && Tiles::channels <= 128 && Tiles::channels % 32 == 0,
                    "a tile has 32, 64, 96 or 128 output channels");
      return Tiles::channels;
    }
  }

 public:
  status load(const std::vector<problem>& blocks, precision mode, const device_facts& device) {
    device_ = device;
    const bool split = std::is_same_v<T, float> && mode == precision::fp32;
    for (const problem& block : blocks) {
      packed_filter<sum_t<T>> filter{};
      filter.layout = choose_layout(block.shape, sizeof(T), split, device.hopper && !is_double,
                                    is_double ? block_channels : fixed_channels());
      filter.dilation = block.shape.dilation;
      layers_.push_back({block, filter, {}});
    }
    if constexpr (is_double) {
      double_ = {convolve_double<T>, {warpgroup_size}};
    } else {
      offer_tiles(std::make_integer_sequence<int, tile_count>());
    }
    for (auto& each : tiled_) TILEWELD_TRY(each.load(device));
    return load_kernels(device, double_, activate_, sum_moments_, finish_moments_, pack_);
  }

  void carve(arena& memory) {
    for (packed_layer<T>& each : layers_) {
      const filter_layout& layout = each.filter.layout;
      each.filter.weights = memory.take<unsigned char>(layout.bytes());
      each.filter.finish = take_norm<sum_t<T>>(memory, layout.padded_outputs());
      each.norm = {take_norm<sum_t<T>>(memory, layout.padded_inputs()), memory.take<int>(1)};
    }
  }

  const packed_layer<T>& at(int index) const { return layers_[static_cast<std::size_t>(index)]; }

  status pack(int index, const dilated_conv_weights& weights, const tap_order& order, cudaStream_t stream) const {
    const packed_layer<T>& to = at(index);
    return pack_.launch(to.filter.layout.padded_outputs(), stream, weights, order, to.layer.epsilon, to.filter,
                        to.norm);
  }

  std::size_t statistics_bytes(int index) const {
    arena memory;
    if (at(index).layer.batch_statistics) carve_statistics(memory, at(index).filter.layout);
    return memory.bytes();
  }

  std::size_t copy_bytes(const layer_call<T>& call) const {
    arena counter;
    counter.take<T>(activated_copy(call, device_).tensor.size());
    return counter.bytes();
  }

  /// A plan without blocks where there is no output. `copy_room` is as in the launch's context.
  result<plan> plan_for(layer_call<T> call, void* copy_room) const {
    const sample_joining joined = read_copy(call, copy_room).joined;
    plan chosen;
    if (call.x.extent(0) == 0 || call.output_length == 0) return chosen;
    if constexpr (is_double) {
      const index_t tiles = call.x.extent(0) * ceil_div(call.output_length, double_tile_steps);
      if (tiles <= max_tiles) chosen.blocks = static_cast<int>(tiles);
    } else {
      chosen = planner_.choose(shape_of(call, joined), device_);
    }
    if (chosen.blocks > 0) return chosen;
    return fail(errc::unsupported, "x has a batch of %lld and an output length of %d, which need over 2^30 tiles",
                call.x.extent(0), call.output_length);
  }

  status enqueue(int index, layer_call<T> call, plan chosen, const launch_context& context) const {
    if (at(index).layer.batch_statistics) TILEWELD_TRY(measure(call, at(index).layer.epsilon, context));
    if constexpr (is_double) {
      return double_.launch({chosen.blocks, call.filter.layout.channel_tiles()}, context.stream, call);
    } else {
      const layer_call<T> given = call;
      if (const auto [copy, joined] = read_copy(call, context.copy_room); copy.present()) {
        const window_map rows =
            joined.period > 0 ? window_map{divisor(joined.period), 0, 1, 0, given.x.stride(0)} : window_map{};
        TILEWELD_TRY(activate(given, copy, rows, context.stream));
      }
      const int cluster = 1 << chosen.order.pair_bits;
      const grid_size grid(chosen.blocks * cluster,
                           ceil_div(call.filter.layout.outputs, tile_at(chosen.tile).channels) / cluster);
      chosen.order.backwards = context.backwards || call.is_activated;
      chosen.order.rehearses = !context.used_tiles[static_cast<std::size_t>(chosen.tile)] && has_short_epilogue(call);
      chosen.order.output_is_gelu =
          call.step_count == 1 && call.steps[0].first.kind == activation_kind::gelu && is_clamp(call.steps[0].last);
      CUtensorMap boxes{};
      if (chosen.order.box_rows > 0) {
        TILEWELD_TRY(make_tensor_map(boxes, device_, call.x.transposed(),
                                     {1, chosen.order.box_rows, call.filter.layout.chunk_channels()}, row_bytes));
      }
      // The kernel looks at the norm before it waits, and the launch before this one may have just measured it.
      const bool is_settled = context.follows_own_launch && !at(index).layer.batch_statistics;
      const launch_mode mode = is_settled || call.is_activated ? launch_mode::overlapped : launch_mode::plain;
      return tiled_[chosen.tile]
          .reshaped(launch_shape{tile_at(chosen.tile).threads(), chosen.shared_bytes, mode, cluster})
          .launch(grid, context.stream, call, chosen.order, boxes);
    }
  }

  status activate(const layer_call<T>& call, const view<T, 3>& to, const window_map& windows,
                  cudaStream_t stream) const {
    return activate_.launch(to.extent(0) * ceil_div(to.extent(2), activated_steps) *
                                ceil_div(to.extent(1), activated_vectors * tile::vector_length<T>),
                            stream, call, to, windows, form_of(call.x).rows, form_of(call.x).time_major);
  }

  /// The part of a description that does not depend on the call.
  description blank_description() const {
    description about;
    about.path = device_.hopper && !is_double ? path::hopper : path::portable;
    about.note = is_double ? "double has only a portable kernel" : device_.why_portable;
    return about;
  }

  void describe(description& about, const layer_call<T>& call, const plan& chosen) const {
    const input_copy<T> copy = activated_copy(call, device_);
    if (copy.tensor.present()) mention(about, "activated copy");
    if (copy.joined.period > 0) mention(about, "joined samples");
    mention(about, chosen.blocks == 0 ? "no launch" : is_double ? "mma double" : name_of(chosen));
    if (!is_double && chosen.blocks > 0 && about.note.empty() &&
        (chosen.order.load == access::elements || chosen.order.store == access::elements)) {
      about.note =
          "some elements move one by one: wide accesses need 16-byte aligned rows and, channels first, only ReLU after "
          "the convolution and a single unscaled output";
    }
  }

 private:
  /// One with a long activation would outlast the wait that a rehearsal is meant to fill.
  static bool has_short_epilogue(const layer_call<T>& call) {
    return std::all_of(call.steps, call.steps + call.step_count, [](const output_step<T>& step) {
      return is_linear_in_parts(step.first) && is_linear_in_parts(step.last);
    });
  }

  /// Points the call at its activated copy, if it takes one and there is room, and returns that. Its samples are then
  /// joined, if they should be.
  input_copy<T> read_copy(layer_call<T>& call, void* room) const {
    const auto [shape, joined] = activated_copy(call, device_);
    if (!shape.present() && joined.period > 0) join_samples(call, joined, call.x);
    if (!shape.present()) return {{}, joined};
    if (room == nullptr) return {};
    const auto copy = view(static_cast<T*>(room), shape.extent(0), shape.extent(2), shape.extent(1)).transposed();
    if (joined.period > 0) join_samples(call, joined, copy);
    call.x = copy;
    call.before = activation_kind::none;
    call.is_activated = true;
    return {copy, joined};
  }

  static void join_samples(layer_call<T>& call, const sample_joining& joined, const view<const T, 3>& x) {
    const auto before_last = static_cast<int>(call.x.extent(0) - 1);
    const int steps = static_cast<int>((x.extent(0) - 1) * joined.period + x.extent(2));
    call.x = {x.data(), {1, x.extent(1), steps}, {0, x.stride(1), x.stride(2)}};
    call.output_length = before_last * joined.pitch + joined.length;
    call.input_lengths = {{}, steps};
    call.output_lengths = {{}, call.output_length};
  }

  template <int... Indices>
  void offer_tiles(std::integer_sequence<int, Indices...> /*indices*/) {
    (offer_tile<Indices>(), ...);
  }

  template <int Index>
  void offer_tile() {
    constexpr tile_shape tile = tile_at(Index);
    constexpr bool wanted =
        fixed_channels() == 0 ||
        (tile.loaders <= 1 && tile.channels == least(fixed_channels(), widest_tile(tile.hopper, tile.split)));
    if constexpr (wanted && tile.takes_element(sizeof(T))) {
      const auto serves = [&](const packed_layer<T>& each) {
        return can_serve(tile_at(Index), each.filter.layout, device_);
      };
      if (std::none_of(layers_.begin(), layers_.end(), serves)) return;
      if constexpr (tile.hopper) {
        tiled_[Index] = {convolve_sm90<T, Index>};
      } else {
        tiled_[Index] = {convolve_sm80<T, Index>};
      }
    }
  }

  std::pair<input_norm<sum_t<T>>, moments*> carve_statistics(arena& memory, const filter_layout& layout) const {
    const input_norm<sum_t<T>> norm{take_norm<sum_t<T>>(memory, layout.padded_inputs()), memory.take<int>(1)};
    // The widest blocks leave the most slices.
    const statistics_grid grid(max_batch, 1, layout.inputs, device_);
    return {norm, memory.take<moments>(index_t{layout.inputs} * grid.size().blocks.y)};
  }

  /// Enqueues the batch's statistics, and points the call at the norm that they give.
  status measure(layer_call<T>& call, double epsilon, const launch_context& context) const {
    const filter_layout& layout = call.filter.layout;
    arena memory(context.statistics_workspace);
    const auto [norm, partial] = carve_statistics(memory, layout);
    const statistics_grid grid(call.x.extent(0), call.x.extent(2), layout.inputs, device_,
                               form_of(call.x).time_major ? tile::close_rows::read : tile::close_rows::none);
    const auto slices = static_cast<int>(grid.size().blocks.y);
    TILEWELD_TRY(sum_moments_.launch(grid.size(), context.stream, call.x.transposed(),
                                     tile::has_whole_runs<statistics_channels>(call.x.transposed()), call.input_lengths,
                                     partial, norm.offset_count, grid));
    const packed_norm<sum_t<T>> affine = std::exchange(call.norm, norm);
    return finish_moments_.launch(layout.padded_inputs(), context.stream, partial, slices, layout.inputs, affine,
                                  epsilon, {norm, context.mean, context.variance});
  }

  device_facts device_;
  planner planner_;
  std::vector<packed_layer<T>> layers_;
  kernel<void (*)(layer_call<T>, schedule, CUtensorMap)> tiled_[tile_count];
  kernel<void (*)(layer_call<T>)> double_;
  kernel<decltype(&activate_input<T>)> activate_{activate_input<T>, {activating_threads}};
  kernel<decltype(&pack_layer<T>)> pack_{pack_layer<T>, {pack_threads}};
  kernel<decltype(&sum_moments<T>)> sum_moments_{sum_moments<T>, {tile::run_threads}};
  kernel<decltype(&finish_moments<T>)> finish_moments_{finish_moments<T>, {tile::run_threads}};
};

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
