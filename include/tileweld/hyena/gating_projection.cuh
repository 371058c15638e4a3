// The gating projection's packed weights and its launch.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/hyena/gating_copy.cuh>
#include <tileweld/hyena/gating_sm90.cuh>
#include <tileweld/hyena/pack.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas::gating {

/// One stream's share of the packed weights, and where it goes.
template <class T>
struct stream_packing {
  row_order order;
  int stream;
  view<const T, 2> weight;  // [channels, inputs]
  const float* bias;
  view<const float, 2> taps;  // [channels, up to `window`]; none pass the stream on
  const float* tap_bias;
  int first_tap;  // its place in the window
  view<operand_t<T>, 2> rows;
  row_filter* filters;

  TILEWELD_DEVICE row_filter filter_of(int channel, float unit) const {
    const bool filtered = taps.extent(1) > 0;
    row_filter filter{{}, filtered ? tap_bias[channel] : 0, -bias[channel] / unit};
#pragma unroll
    for (int k = 0; k < window; ++k) {
      const int tap = k - first_tap;
      filter.taps[k] = filtered ? (tap >= 0 && tap < taps.extent(1) ? taps(channel, tap) : 0) : (tap == 0 ? 1 : 0);
      filter.offset += filter.taps[k] * bias[channel];
      filter.taps[k] *= unit;
    }
    return filter;
  }
};

/// A warp for each row. Rows past the last channel become zeros.
template <class T>
__global__ void pack_stream(const stream_packing<T> job) {
  for_each_index(job.rows.extent(0) * warp_size, [&](index_t thread) {
    const auto row = static_cast<int>(thread / warp_size);
    const strip place = job.order.strip_of(row / warp_rows, row % warp_rows / strip_rows);
    if (place.stream != job.stream) return;
    const int channel = place.first_channel + row % strip_rows;
    const bool inside = channel < job.weight.extent(0);
    const auto weight = [&](index_t input) { return inside ? convert<float>(job.weight(channel, input)) : 0; };
    float largest = 0;
    for (index_t i = thread % warp_size; i < job.rows.extent(1); i += warp_size)
      largest = fmaxf(largest, fabsf(weight(i)));
    const float scale = is_16_bit<T> ? 1 : half_scale(tile::max_over_lanes(largest));
    for (index_t i = thread % warp_size; i < job.rows.extent(1); i += warp_size)
      job.rows(row, i) = convert<operand_t<T>>(scale * weight(i));
    if (thread % warp_size == 0) job.filters[row] = inside ? job.filter_of(channel, 1 / scale) : row_filter{};
  });
}

template <class T, bool Wanted>
class projection {
 public:
  /// Leaves it unused if the card, the arithmetic or the weights do not suit it.
  status initialize(const sizes& size, precision mode, const device_facts& device) {
    if constexpr (has_kernel) {
      if (!device.hopper || (!is_16_bit<T> && mode == precision::fp32)) return {};
      kernel_ = gating_projection_sm90<T>;
      pack_ = pack_stream<T>;
      TILEWELD_TRY(prepare_kernel(kernel_, device));
      TILEWELD_TRY(prepare_kernel(pack_, device));
      if constexpr (!is_16_bit<T>) {
        constexpr int step = copy_inputs_step;
        copy_ = size.inputs <= step       ? copy_to_half<step>
                : size.inputs <= 2 * step ? copy_to_half<2 * step>
                                          : copy_to_half<3 * step>;
        TILEWELD_TRY(prepare_kernel(copy_, device));
      }
      const result<int> blocks = resident_blocks(kernel_, shape_of(1), device);
      TILEWELD_TRY(blocks);
      if (!takes_weights(size, *blocks / cluster_blocks)) return {};
      order_ = row_order(size);
      most_copies_ = *blocks / cluster_blocks / order_.clusters;
    }
    return {};
  }

  bool is_used() const { return most_copies_ > 0; }
  bool takes(const view<const T, 3>& x) const { return is_used() && takes_input(x); }

  void carve(arena& memory, index_t inputs) {
    const index_t rows = index_t{order_.clusters} * cluster_rows;
    const index_t pitch = aligned_pitch<operand>(inputs);
    weights_ = {memory.take<operand>(rows * pitch), {rows, inputs}, {pitch, 1}};
    filters_ = memory.take<row_filter>(rows);
  }

  /// Takes one stream's rows of the in-projection, and its short filter.
  status pack(const sizes& size, index_t which, const packed_layer<T>& in_proj, const packed_layer<sum_t<T>>& filter,
              const device_facts& device, cudaStream_t stream) const {
    if constexpr (has_kernel) {
      const index_t first_tap = size.left_taps(window) - size.left_taps(greatest<index_t>(filter.weight.extent(1), 1));
      return launch(pack_, elementwise_shape(weights_.extent(0) * warp_size, device), device, stream,
                    {order_, static_cast<int>(which), in_proj.weight.chunk(0, which, size.streams()),
                     in_proj.bias.data() + which * size.channels, filter.weight, filter.bias.data(),
                     static_cast<int>(first_tap), weights_, filters_});
    } else {
      return {};
    }
  }

  half_copy carve_copy(arena& workspace, const view<const T, 3>& x) const {
    if (is_16_bit<T> || !takes(x)) return {};
    const index_t batch = x.extent(0);
    const index_t tiles = ceil_div(x.extent(1), tile_tokens);
    const index_t pitch = aligned_pitch<__half>(x.extent(2));
    const index_t rows = tiles * loaded_tokens;
    return {{workspace.take<__half>(batch * rows * pitch), {batch, rows, x.extent(2)}, {rows * pitch, pitch, 1}},
            {workspace.take<float>(batch * tiles * tile_runs), batch, tiles * tile_runs}};
  }

  /// Writes the filtered streams, with the product of two in the place of the first. Their rows are padded to 16 bytes,
  /// or for floats to 128.
  status run(const sizes& size, const view<const T, 3>& x, const half_copy& copy, const view<T, 3>& streams,
             const device_facts& device, cudaStream_t stream) const {
    constexpr int spare_stages = 3;  // of the ring, which the producer can fill while the consumers are a lead apart
    params call{};
    call.filters = filters_;
    call.units = copy.units;
    call.order = order_;
    call.batch = static_cast<int>(x.extent(0));
    call.length = static_cast<int>(x.extent(1));
    call.padded_length = round_up(call.length, tile_tokens);
    call.left = static_cast<int>(size.left_taps(window));
    call.stages = static_cast<int>(ceil_div(size.inputs, stage_depth));
    call.ring_start = greatest(call.stages - register_stages, 0) * weight_stage_bytes;
    call.ring_size = (pool_bytes - call.ring_start) / token_stage_bytes;
    const int copies = least(most_copies_, call.batch * call.padded_length / tile_tokens);
    call.step = call.place_of(copies);
    call.lead = least(call.stages, call.ring_size - spare_stages);

    [[maybe_unused]] const index_t stream_stride = size.channels * streams.stride(1);
    [[maybe_unused]] const auto map_x = [&](const view<const operand, 3>& tokens) {
      return make_tensor_map(call.x, device, tokens, {1, loaded_tokens, stage_depth}, line_bytes, false,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    };
    TILEWELD_TRY(make_tensor_map(call.weights, device, weights_, {block_rows, stage_depth}, line_bytes));
    if constexpr (is_16_bit<T>) {
      const view<T, 4> to(streams.data(), {x.extent(0), size.streams(), size.channels, x.extent(1)},
                          {streams.stride(0), stream_stride, streams.stride(1), 1});
      TILEWELD_TRY(make_tensor_map(call.streams, device, to, {1, 1, strip_rows, stage_depth}, line_bytes));
      TILEWELD_TRY(map_x(x));
    } else if constexpr (std::is_same_v<T, float>) {
      const view<T, 5> to(streams.data(),
                          {x.extent(0), size.streams(), size.channels, ceil_div(x.extent(1), run_tokens), run_tokens},
                          {streams.stride(0), stream_stride, streams.stride(1), run_tokens, 1});
      TILEWELD_TRY(make_tensor_map(call.streams, device, to, {1, 1, strip_rows, tile_runs, run_tokens}, line_bytes));
      TILEWELD_TRY(map_x(copy.values));
      launch_shape runs{dim3(static_cast<unsigned>(copy.units.size())), copy_threads};
      runs.overlap_previous = true;
      TILEWELD_TRY(launch(copy_, runs, device, stream, x, copy, call.left));
    }
    return launch(kernel_, shape_of(copies * order_.clusters), device, stream, call);
  }

 private:
  using operand = operand_t<T>;
  static constexpr bool has_kernel = Wanted && sizeof(T) <= sizeof(float);

  static launch_shape shape_of(int clusters) {
    launch_shape shape{dim3(static_cast<unsigned>(clusters * cluster_blocks)), threads, sizeof(storage),
                       cluster_blocks};
    shape.overlap_previous = true;
    return shape;
  }

  void (*kernel_)(params) = nullptr;
  void (*copy_)(view<const float, 3>, half_copy, int) = nullptr;
  void (*pack_)(stream_packing<T>) = nullptr;
  row_order order_;
  int most_copies_ = 0;  // of the weights, resident at once
  view<operand, 2> weights_;
  row_filter* filters_ = nullptr;
};

}  // namespace detail::hyenas::gating
TILEWELD_END_NAMESPACE
