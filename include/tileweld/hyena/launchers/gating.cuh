// The gating projection's packed weights and its launch.
#pragma once

#include <tileweld/hyena/kernels/gating_pack.cuh>
#include <tileweld/hyena/kernels/gating_sm90.cuh>
#include <tileweld/hyena/pack.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::gating {

template <class T, bool Wanted>
class projection {
 public:
  /// Leaves it unused if the card, the arithmetic or the weights do not suit it.
  status load(const problem& size, precision mode, const device_facts& device) {
    if constexpr (has_kernel) {
      if (!device.hopper || (!is_16_bit<T> && mode == precision::fp32)) return {};
      kernel_ = {gating_projection_sm90<T>, {threads, sizeof(storage), launch_mode::overlapped, cluster_blocks}};
      pack_ = {pack_stream<T>};
      if constexpr (!is_16_bit<T>) {
        constexpr int step = copy_inputs_step;
        copy_ = {size.inputs <= step       ? copy_to_half<step>
                 : size.inputs <= 2 * step ? copy_to_half<2 * step>
                                           : copy_to_half<3 * step>,
                 {copy_threads, 0, launch_mode::overlapped}};
        find_scales_ = {find_input_scales<T>};
      }
      TILEWELD_TRY(load_kernels(device, kernel_, pack_, copy_, find_scales_));
      const result<int> blocks = kernel_.resident_blocks(device);
      TILEWELD_TRY(blocks);
      const row_order order(size, stores_product<T>(size.form));
      if (!takes_weights(size, order, *blocks / cluster_blocks)) return {};
      order_ = order;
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
    if (is_used() && !is_16_bit<T>) input_scales_ = memory.take<float>(max_inputs);
  }

  /// `filter_of(i)` is the short filter of the in-projection's i-th stream.
  template <class FilterOf>
  status pack(const sizes& size, const packed_layer<T>& in_proj, const FilterOf& filter_of, cudaStream_t stream) const {
    if (!is_used()) return {};
    if constexpr (has_kernel) {
      if constexpr (!is_16_bit<T>) {
        TILEWELD_TRY(from_cuda(cudaMemsetAsync(input_scales_, 0, max_inputs * sizeof(float), stream),
                               "clearing the inputs' scales"));
        TILEWELD_TRY(
            find_scales_.for_each(in_proj.weight.extent(0) * warp_size, stream, in_proj.weight, input_scales_));
      }
      for (int i = 0; i < order_.streams; ++i) {
        const packed_layer<float>& filter = filter_of(i);
        const index_t taps = greatest<index_t>(filter.weight.extent(1), 1);
        TILEWELD_TRY(
            pack_.for_each(weights_.extent(0) * warp_size, stream,
                           {order_, i, in_proj.weight.chunk(0, i, size.streams()),
                            in_proj.bias.data() + i * size.channels, input_scales_, filter.weight, filter.bias.data(),
                            static_cast<int>(size.left_taps(window) - size.left_taps(taps)), weights_, filters_}));
      }
    }
    return {};
  }

  half_copy carve_copy(arena& workspace, const view<const T, 3>& x) const {
    if (is_16_bit<T> || !takes(x)) return {};
    const index_t batch = x.extent(0);
    const index_t tiles = ceil_div(x.extent(1), tile_tokens);
    const index_t pitch = aligned_pitch<__half>(x.extent(2));
    const index_t rows = tiles * loaded_tokens;
    const index_t planes = 2 * batch;
    return {{workspace.take<__half>(planes * rows * pitch), {planes, rows, x.extent(2)}, {rows * pitch, pitch, 1}},
            workspace.take<run_unit>(batch * tiles * tile_runs),
            static_cast<int>(batch),
            static_cast<int>(tiles * tile_runs)};
  }

  /// Writes the filtered streams, with any product of two in the place of the first. Their rows are padded to 16 bytes,
  /// or for floats to 128.
  status run(const problem& size, const view<const T, 3>& x, const half_copy& copy, const view<T, 3>& streams,
             const device_facts& device, cudaStream_t stream) const {
    constexpr int spare_stages = 3;  // of the ring, which the producer can fill while the consumers are a lead apart
    params call{};
    call.filters = filters_;
    call.copy = copy;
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
      TILEWELD_TRY(map_x(copy.planes));
      TILEWELD_TRY(copy_.launch(index_t{copy.batch} * copy.runs, stream, x, input_scales_, copy, call.left));
    }
    return kernel_.launch(index_t{copies} * order_.clusters * cluster_blocks, stream, call);
  }

 private:
  using operand = operand_t<T>;
  static constexpr bool has_kernel = Wanted && sizeof(T) <= sizeof(float);

  kernel<void (*)(params)> kernel_;
  kernel<void (*)(view<const float, 3>, const float*, half_copy, int)> copy_;
  kernel<void (*)(view<const T, 2>, float*)> find_scales_;
  kernel<void (*)(stream_packing<T>)> pack_;
  row_order order_;
  int most_copies_ = 0;  // of the weights, resident at once
  view<operand, 2> weights_;
  row_filter* filters_ = nullptr;
  float* input_scales_ = nullptr;
};

}  // namespace detail::hyena::gating
TILEWELD_END_NAMESPACE
