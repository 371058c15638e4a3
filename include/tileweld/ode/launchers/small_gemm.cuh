// The launch of kernels/small_gemm.cuh.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/kernels/geometry.cuh>
#include <tileweld/ode/kernels/small_gemm.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::small_gemm {

template <class T, class Out, class Epilogue>
class launcher {
 public:
  status load(const device_facts& device) {
    device_ = device;
    if constexpr (is_16_bit<T>)
      kernel_ = {kernel<T, Out, Epilogue>, {warps * warp_size, ring_size * stage_bytes, launch_mode::overlapped}};
    return kernel_.load(device);
  }

  bool suits(const view<Out, 3>& c) const { return is_16_bit<T> && side_for(c) > 0; }

  status run(const gemm::arguments<T, Out>& args, const Epilogue& epilogue, cudaStream_t stream) const {
    const int side = side_for(args.c);
    const auto along = [&](int axis) { return ceil_div(args.c.extent(axis), side * panel_rows); };
    return kernel_.launch({along(2), along(1)}, stream, args, side, epilogue);
  }

 private:
  static_assert(panel_rows == unit_width);
  int side_for(const view<Out, 3>& c) const { return small_squares(c.extent(1), c.extent(2), device_).side; }

  detail::kernel<void (*)(gemm::arguments<T, Out>, int, Epilogue)> kernel_;
  device_facts device_;
};

}  // namespace detail::ode::small_gemm
TILEWELD_END_NAMESPACE
