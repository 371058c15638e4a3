// How the streaming kernel divides a network's layers, and its shared memory. It runs without a GPU.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/ode/kernels/network.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr int warpgroup_samples = 64;
inline constexpr int streaming_consumers = 2;
inline constexpr int most_streaming_blocks = 8;

/// A consumer's outputs of a layer: the least multiple of `step` that covers it, up to `widest`.
struct slice_widths {
  int step;
  int widest;
};

/// A kernel is compiled either for hidden slices of one `width`, or for any that its registers hold.
inline constexpr int any_width = 0;

TILEWELD_HOST_DEVICE constexpr slice_widths hidden_slices(int width, int planes) {
  if (width != any_width) return {width, width};
  return {32, planes == 1 ? 288 : 160};
}
TILEWELD_HOST_DEVICE constexpr slice_widths state_slices(int width) {
  if (width != any_width) return {round_up(width / 4, slab_depth), round_up(width / 4, slab_depth)};
  return {slab_depth, 80};
}

/// A stage of the ring holds a block's rows of the weights for 2^`stage_bits` slabs of inputs.
TILEWELD_HOST_DEVICE constexpr int stage_bits(int slice, int planes) {
  constexpr int wanted_bytes = 16 * 1024;
  constexpr int most_bits = 3;
  int bits = 0;
  while (bits < most_bits && planes * streaming_consumers * slice * slab_row_bytes << (bits + 1) <= wanted_bytes)
    ++bits;
  return bits;
}

struct alignas(8) streamed_layer {
  int slice;
  int input_slice;
  int slabs;  // of inputs
  int stages;
  int stage_bits;
  int stage_bytes;
};

struct stream_layout {
  static constexpr int fewest_stages = 3;
  static constexpr int most_stages = 12;
  static constexpr int barrier_bytes = 256;  // which come first
  static constexpr int bias_run = 64;        // the biases of a slice go on with zeros to a multiple of this
  static constexpr int amax_bytes = 2 * warpgroup_samples;  // of a slice

  stream_layout(const network_shape& shape, int planes, int cluster, int width = any_width) {
    const int slices = cluster * streaming_consumers;
    int widest_slice = 0;
    bool has_registers = true;
    const auto slice_for = [&](int outputs, slice_widths widths) {
      const int slice = round_up(ceil_div(round_up(outputs, unit_width), slices), widths.step);
      has_registers = has_registers && slice <= widths.widest;
      widest_slice = greatest(widest_slice, slice);
      return slice;
    };
    state_slice = slice_for(greatest(shape.state(), shape.outputs()), state_slices(width));
    for (int i = 0; i < shape.layers; ++i) {
      const int slice =
          i == shape.layers - 1 ? state_slice : slice_for(shape.widths[i + 1], hidden_slices(width, planes));
      const int bits = stage_bits(slice, planes);
      const int slabs = round_up(shape.widths[i], unit_width) / slab_depth;
      layers[i] = {slice, i == 0 ? state_slice : layers[i - 1].slice,
                   slabs, ceil_div(slabs, 1 << bits),
                   bits,  planes * streaming_consumers * slice * slab_row_bytes << bits};
      stage_bytes = greatest(stage_bytes, layers[i].stage_bytes);
    }
    bias_width = round_up(widest_slice, bias_run);
    amaxes = barrier_bytes + streaming_consumers * bias_width * static_cast<int>(sizeof(float));
    inputs = amaxes + slices * amax_bytes;
    ring = inputs + slices * widest_slice * planes * 2 * warpgroup_samples;
    stages = has_registers ? least((hopper_shared_bytes - ring) / stage_bytes, +most_stages) : 0;
  }

  bool fits() const { return stages >= fewest_stages; }

  streamed_layer layers[max_layers] = {};
  int state_slice = 0;
  int bias_width = 0;  // of each consumer
  int amaxes = 0;      // this and the next two are where the arrays start, in bytes
  int inputs = 0;
  int ring = 0;
  int stage_bytes = 0;
  int stages = 0;
};

/// A block takes a layer's stages from `own_first` to the last, then those before. Up to `own_end`, it made their
/// inputs itself.
struct alignas(8) stage_order {
  stage_order() = default;
  stage_order(const streamed_layer& layer, int rank) {
    const int share = streaming_consumers * layer.input_slice / slab_depth;
    const int end = (rank + 1) * share;
    own_first = least(ceil_div(rank * share, 1 << layer.stage_bits), layer.stages);
    own_end = end >= layer.slabs ? layer.stages : greatest(end >> layer.stage_bits, own_first);
  }

  int own_first = 0;
  int own_end = 0;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
