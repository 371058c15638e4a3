// What the single block and the stack share: the kernels, the packed layers, and the launches of one layer.
#pragma once

#include <tileweld/core/inspect.cuh>
#include <tileweld/dilated_conv/kernel_double.cuh>
#include <tileweld/dilated_conv/kernel_sm80.cuh>
#include <tileweld/dilated_conv/kernel_sm90.cuh>
#include <tileweld/dilated_conv/plan.cuh>
#include <tileweld/dilated_conv/statistics.cuh>

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

template <class T>
struct packed_layer {
  dilated_conv_layer options;
  layer_shape shape;
  packed_filter<sum_t<T>> filter;
  input_norm<sum_t<T>> norm;

  /// A call on `x`, which is `growth` longer than the operator's input. The caller adds the outputs.
  layer_call<T> call_on(const view<const T, 3>& x, const view<const int, 1>& lengths, int growth) const {
    const auto length = static_cast<int>(x.extent(2));
    layer_call<T> call;
    call.filter = filter;
    call.norm = norm;
    call.before = options.before;
    call.left = shape.left;
    call.x = x;
    call.input_lengths = {lengths, length - growth, growth};
    call.output_lengths = {lengths, length - growth, growth + shape.growth()};
    call.output_length = length + shape.growth();
    call.steps[0].first = options.after;
    call.steps[0].last = options.last;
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
};

template <class T, class Tiles>
class engine {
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
  /// Loads the kernels and allocates the layers, whose weights are still to be packed.
  status prepare(const device_facts& device, const common_options& options, std::vector<packed_layer<T>> layers,
                 cudaStream_t stream) {
    device_ = device;
    layers_ = std::move(layers);
    const bool split = std::is_same_v<T, float> && options.precision == precision::fp32;
    for (packed_layer<T>& layer : layers_) {
      layer.filter.layout = choose_layout(layer.shape, sizeof(T), split, device.hopper && !is_double,
                                          is_double ? block_channels : fixed_channels());
      layer.filter.dilation = layer.shape.dilation;
    }
    TILEWELD_TRY(prepare_kernels());
    result<buffer> memory = buffer::allocate(carve_layers(nullptr), options.allocator, stream);
    TILEWELD_TRY(memory);
    memory_ = *std::move(memory);
    carve_layers(memory_.data());
    return {};
  }

  const device_facts& device() const { return device_; }
  const packed_layer<T>& layer(int index) const { return layers_[static_cast<std::size_t>(index)]; }

  status pack(int index, const dilated_conv_weights& weights, cudaStream_t stream) const {
    const packed_layer<T>& to = layer(index);
    return launch(pack_, {dim3(static_cast<unsigned>(to.filter.layout.padded_outputs())), pack_threads}, device_,
                  stream, weights, to.options.epsilon, to.filter, to.norm);
  }

  std::size_t statistics_bytes(int index) const {
    arena memory;
    if (layer(index).options.batch_statistics) carve_statistics(memory, layer(index).filter.layout);
    return memory.bytes();
  }

  /// A plan without blocks where there is no output.
  result<plan> plan_for(const layer_call<T>& call) const {
    plan chosen;
    if (call.x.extent(0) == 0 || call.output_length == 0) return chosen;
    if constexpr (is_double) {
      const index_t tiles = call.x.extent(0) * ceil_div(call.output_length, double_tile_steps);
      if (tiles <= max_tiles) chosen.blocks = static_cast<int>(tiles);
    } else {
      chosen = choose_plan(shape_of(call), device_);
    }
    if (chosen.blocks > 0) return chosen;
    return fail(errc::unsupported, "x has a batch of %lld and an output length of %d, which need over 2^30 tiles",
                call.x.extent(0), call.output_length);
  }

  status enqueue(int index, layer_call<T> call, plan chosen, const launch_context& context) const {
    if (layer(index).options.batch_statistics) TILEWELD_TRY(measure(call, layer(index).options.epsilon, context));
    launch_shape shape{
        dim3(static_cast<unsigned>(chosen.blocks), static_cast<unsigned>(call.filter.layout.channel_tiles()))};
    if constexpr (is_double) {
      shape.threads = warpgroup_size;
      return launch(double_kernel_, shape, device_, context.stream, call);
    } else {
      shape.threads = tile_at(chosen.tile).threads();
      shape.shared_bytes = chosen.shared_bytes;
      shape.overlap_previous = device_.hopper && context.follows_own_launch;
      chosen.order.backwards = context.backwards;
      return launch(kernels_[static_cast<std::size_t>(chosen.tile)], shape, device_, context.stream, call,
                    chosen.order);
    }
  }

  /// The part of a description that does not depend on the call.
  description blank_description() const {
    description about;
    about.path = device_.hopper && !is_double ? path::hopper : path::portable;
    about.note = is_double ? "double has only a portable kernel" : device_.why_portable;
    about.held_bytes = memory_.bytes();
    return about;
  }

  /// Adds a launch to a description, unless one like it is there already.
  static void describe(description& about, const plan& chosen) {
    std::string text = chosen.blocks == 0 ? "no launch" : is_double ? "mma double" : name_of(chosen);
    if (about.kernel.find(text) == std::string::npos) about.kernel += (about.kernel.empty() ? "" : "; ") + text;
    if (!is_double && chosen.blocks > 0 && about.note.empty() &&
        (chosen.order.load == access::elements || chosen.order.store == access::elements)) {
      about.note =
          "some elements move one by one: wide accesses need 16-byte aligned rows, only ReLU after the convolution, "
          "and a single unscaled output";
    }
  }

 private:
  using kernel = void (*)(layer_call<T>, schedule);

  template <int Index>
  static kernel kernel_at() {
    constexpr tile_shape tile = tile_at(Index);
    constexpr bool wanted =
        fixed_channels() == 0 || tile.channels == least(fixed_channels(), widest_tile(tile.hopper, tile.split));
    if constexpr (is_double || !wanted || (tile.split && is_16_bit<T>)) {
      return nullptr;
    } else if constexpr (tile.hopper) {
      return convolve_sm90<T, Index>;
    } else {
      return convolve_sm80<T, Index>;
    }
  }

  template <int... Indices>
  static std::array<kernel, tile_count> all_kernels(std::integer_sequence<int, Indices...> /*indices*/) {
    return {kernel_at<Indices>()...};
  }

  status prepare_kernels() {
    if constexpr (is_double) {
      double_kernel_ = convolve_double_sm80<T>;
      TILEWELD_TRY(prepare_kernel(double_kernel_, device_));
    }
    for (int index = 0; !is_double && index < tile_count; ++index) {
      const auto serves = [&](const packed_layer<T>& each) {
        return can_serve(tile_at(index), each.filter.layout, device_);
      };
      if (std::none_of(layers_.begin(), layers_.end(), serves)) continue;
      TILEWELD_TRY(prepare_kernel(kernels_[static_cast<std::size_t>(index)], device_));
    }
    TILEWELD_TRY(prepare_kernel(sum_moments_, device_));
    TILEWELD_TRY(prepare_kernel(finish_moments_, device_));
    return prepare_kernel(pack_, device_);
  }

  std::size_t carve_layers(void* base) {
    arena memory(base);
    for (packed_layer<T>& each : layers_) {
      const filter_layout& layout = each.filter.layout;
      each.filter.weights = memory.take<unsigned char>(layout.bytes());
      each.filter.finish = take_norm<sum_t<T>>(memory, layout.padded_outputs());
      each.norm = {take_norm<sum_t<T>>(memory, layout.padded_inputs()), memory.take<int>(1)};
    }
    return memory.bytes();
  }

  int slices_for(int channel_groups) const {
    constexpr int blocks_per_multiprocessor = 8;
    return ceil_div(blocks_per_multiprocessor * device_.multiprocessors, channel_groups);
  }

  std::pair<packed_norm<sum_t<T>>, moments*> carve_statistics(arena& memory, const filter_layout& layout) const {
    const packed_norm<sum_t<T>> norm = take_norm<sum_t<T>>(memory, layout.padded_inputs());
    return {norm, memory.take<moments>(index_t{layout.inputs} * slices_for(ceil_div(layout.inputs, warp_size)))};
  }

  /// Enqueues the batch's statistics, and points the call at the norm that they give.
  status measure(layer_call<T>& call, double epsilon, const launch_context& context) const {
    const filter_layout& layout = call.filter.layout;
    arena memory(context.statistics_workspace);
    const auto [norm, partial] = carve_statistics(memory, layout);
    int width = 1;
    while (!form_of(call.x).time_major && width < least(layout.inputs, warp_size)) width *= 2;
    const int groups = ceil_div(layout.inputs, width);
    const int slices = slices_for(groups);
    TILEWELD_TRY(launch(sum_moments_,
                        {dim3(static_cast<unsigned>(groups), static_cast<unsigned>(slices)), statistics_threads},
                        device_, context.stream, call.x, call.input_lengths, width, partial));
    const packed_norm<sum_t<T>> affine = std::exchange(call.norm, input_norm<sum_t<T>>{norm});
    return launch(finish_moments_, {dim3(static_cast<unsigned>(layout.padded_inputs())), warp_size}, device_,
                  context.stream, partial, slices, layout.inputs, affine, epsilon,
                  {norm, context.mean, context.variance});
  }

  device_facts device_;
  std::vector<packed_layer<T>> layers_;
  buffer memory_;
  std::array<kernel, tile_count> kernels_ = all_kernels(std::make_integer_sequence<int, tile_count>());
  void (*double_kernel_)(layer_call<T>) = nullptr;
  void (*pack_)(dilated_conv_weights, double, packed_filter<sum_t<T>>, input_norm<sum_t<T>>) = pack_layer<T>;
  void (*sum_moments_)(view<const T, 3>, sample_lengths, int, moments*) = sum_moments<T>;
  void (*finish_moments_)(const moments*, int, int, packed_norm<sum_t<T>>, double,
                          statistics_results<T>) = finish_moments<T>;
};

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
