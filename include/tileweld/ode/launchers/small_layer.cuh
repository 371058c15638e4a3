// The launch of a layer that has too few tiles for the GEMM: kernels/cluster_gemm.cuh on Hopper, and otherwise for a
// 16-bit type kernels/small_gemm.cuh. Neither splits its operands.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/kernels/cluster_gemm.cuh>
#include <tileweld/ode/kernels/geometry.cuh>
#include <tileweld/ode/kernels/small_gemm.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class T>
status map_sliced(CUtensorMap& to, const view<const T, 3>& operand, const device_facts& device) {
  return make_tensor_map(to, device, operand, {1, sliced_side, gemm::operand_boxes<T, gemm::major::k>::depth},
                         gemm::line_bytes, !is_16_bit<T>, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

template <class T, class Out, class Epilogue, gemm::math Math>
class small_layer {
  using arguments = gemm::arguments<T, Out>;
  using cluster_params = cluster_gemm::params<Out, Epilogue>;

 public:
  status load(const device_facts& device) {
    if constexpr (Math == gemm::math::native && !std::is_same_v<T, double>) {
      if (device.hopper) {
        in_clusters_ = {cluster_gemm::kernel<T, Out, Epilogue>,
                        {cluster_gemm::threads, sizeof(cluster_gemm::storage), launch_mode::overlapped}};
      } else if constexpr (is_16_bit<T>) {
        in_squares_ = {small_gemm::kernel<T, Out, Epilogue>,
                       {small_gemm::threads, sizeof(small_gemm::storage), launch_mode::overlapped}};
      }
    }
    return load_kernels(device, in_clusters_, in_squares_);
  }

  /// `device` is what the stream may use.
  bool suits(const arguments& args, const device_facts& device) const {
    return in_clusters_ ? tiles_for(args, device).slices > 0 : in_squares_ && side_for(args, device) > 0;
  }

  /// The weights must be older than the previous launch.
  status run(const arguments& args, const Epilogue& epilogue, const device_facts& device, cudaStream_t stream) const {
    const auto along = [&](int axis, int side) { return ceil_div(args.c.extent(axis), side); };
    if (in_squares_) {
      const int side = side_for(args, device);
      return in_squares_.launch({along(2, side * unit_width), along(1, side * unit_width)}, stream, args, side,
                                epilogue);
    }
    const sliced_tiles cut = tiles_for(args, device);
    cluster_params params{{}, {}, args.c, cut.samples, static_cast<int>(gemm::count_stages(args.a)), epilogue};
    TILEWELD_TRY(map_sliced(params.inputs, args.a, device));
    TILEWELD_TRY(map_sliced(params.weights, args.b, device));
    return in_clusters_.in_clusters_of(cut.slices)
        .launch({cut.slices, along(2, sliced_side), along(1, cut.samples)}, stream, params);
  }

 private:
  static_assert(small_gemm::panel_rows == unit_width && cluster_gemm::side == sliced_side);

  static int side_for(const arguments& args, const device_facts& device) {
    return small_squares(args.c.extent(1), args.c.extent(2), device).side;
  }
  static sliced_tiles tiles_for(const arguments& args, const device_facts& device) {
    return {args.c.extent(1), args.c.extent(2), args.a.extent(2) * size_of(args.a.type()), device};
  }

  kernel<void (*)(cluster_params)> in_clusters_;
  kernel<void (*)(arguments, int, Epilogue)> in_squares_;
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
