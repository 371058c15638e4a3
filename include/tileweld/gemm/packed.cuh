// A float layer's weights, split for kernels/packed_sm90.cuh, and the launch of that kernel.
#pragma once

#include <tileweld/core/memory.cuh>
#include <tileweld/gemm/engine.cuh>
#include <tileweld/gemm/kernels/packed_sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

/// c[p, i, j] = bias[j] + sum over k of a[p, i, k] weight[j, k]. Unless it is `Wanted`, it compiles no kernel.
template <major AMajor, bool Wanted>
class packed_linear {
 public:
  /// Leaves it unused if the card or the weights do not suit it. A product is good to 2^-20, which is what a float sum
  /// of a few hundred loses anyway.
  status load(index_t outputs, index_t inputs, const device_facts& device) {
    constexpr index_t least_inputs = 256;
    if constexpr (Wanted) {
      if (!device.hopper || inputs < least_inputs || outputs < packed_columns) return {};
      pack_ = {pack_split_weights<float>};
      kernel_ = {packed_gemm_sm90<AMajor>,
                 {hopper_threads, sizeof(typename packed_consumer<AMajor>::storage), launch_mode::overlapped, 2}};
      TILEWELD_TRY(load_kernels(device, pack_, kernel_));
      const result<int> blocks = kernel_.resident_blocks(device);
      TILEWELD_TRY(blocks);
      pairs_ = greatest(*blocks / 2, 1);
      columns_ = round_up(outputs, packed_columns);
      depth_ = round_up(inputs, packed_depth);
    }
    return {};
  }

  void carve(arena& memory) {
    if (!kernel_) return;
    weights_ = {memory.take<float>(2 * columns_ * depth_), 2 * columns_, depth_};
    bias_ = memory.take<float>(columns_);
  }

  status pack(const view<const float, 2>& weight, const float* bias, cudaStream_t stream) const {
    return pack_.for_each(columns_ * depth_, stream, weights_, bias_, weight, bias);
  }

  /// Of a result that the Hopper GEMM could store. Few rows would wait for weights of twice the size.
  bool takes(const view<float, 3>& c, const device_facts& device) const {
    return kernel_ && c.extent(1) >= tile_m &&
           2 * c.size() >= index_t{tile_m} * packed_columns * device.multiprocessors;
  }

  static std::string text() { return "wgmma GEMM of split weights"; }

  status run(const view<const float, 3>& a, const view<float, 3>& c, const device_facts& device,
             cudaStream_t stream) const {
    constexpr index_t many_tiles_down = 6;  // an odd last one then hardly matters
    const index_t down = ceil_div(c.extent(1), tile_m);
    const plan chosen{true, packed_rows, down % 2 == 0 || down > many_tiles_down};
    const schedule order(c.extent(0), c.extent(1), 2 * columns_, chosen);
    hopper_params<packed_traits<AMajor>> params{{},
                                                {},
                                                {},
                                                order,
                                                static_cast<int>(c.extent(1)),
                                                static_cast<int>(2 * columns_),
                                                static_cast<int>(count_stages(a)),
                                                a.stride(0) != 0,
                                                false,
                                                {c, bias_}};
    TILEWELD_TRY(map_operand<AMajor>(params.a, device, a, false));
    TILEWELD_TRY(map_operand<major::k>(params.b, device, view<const float, 3>(weights_.broadcast(0)), false));
    const index_t clusters = least<index_t>(order.units, chosen.paired ? pairs_ : device.multiprocessors);
    return kernel_.in_clusters_of(chosen.cluster()).launch(clusters * chosen.cluster(), stream, params);
  }

 private:
  kernel<void (*)(view<float, 2>, float*, view<const float, 2>, const float*)> pack_;
  kernel<void (*)(hopper_params<packed_traits<AMajor>>)> kernel_;
  int pairs_ = 0;  // of blocks, resident at once
  index_t columns_ = 0;
  index_t depth_ = 0;
  view<float, 2> weights_;
  float* bias_ = nullptr;
};

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
