// The launches that give W_ih x for a chunk of steps.
#pragma once

#include <tileweld/gemm/engine.cuh>
#include <tileweld/gru/kernels/projection.cuh>
#include <tileweld/gru/launchers/rows.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
class projection_launcher {
 public:
  status load(precision mode, const device_facts& device) {
    if constexpr (std::is_same_v<T, float>) {
      if (mode == precision::fp32) plain_ = {project_plainly<projection_tile>};
    }
    TILEWELD_TRY(gemm_.load(mode, device));
    return plain_.load(device);
  }

  /// `room` is for a copy of x, should its rows not suit the GEMM.
  status run(view<const T, 3> x, const view<const T, 2>& weights, T* to, const copier<T>& copy, T* room,
             cudaStream_t stream) const {
    const index_t steps = x.extent(0);
    const index_t batch = x.extent(1);
    const index_t width = weights.extent(0);
    if (plain_ && x.extent(2) <= projection_tile::most_inputs) {
      const index_t blocks = ceil_div(steps * batch, projection_tile::positions) * (width / projection_tile::columns);
      return plain_
          .reshaped({projection_tile::threads, projection_tile::shared_bytes(x.extent(2)), launch_mode::overlapped})
          .launch(blocks, stream, x, weights, to);
    }

    if (!fits_tma(x)) TILEWELD_TRY(align_rows(copy, x, room, stream));
    gemm::arguments<T, T> operands;
    operands.a = x;
    operands.c = view(to, steps, batch, width);
    if (x.stride(0) == batch * x.stride(1)) {
      operands.a = {x.data(), {1, steps * batch, x.extent(2)}, {0, x.stride(1), x.stride(2)}};
      operands.c = view(to, 1, steps * batch, width);
    } else if (steps > batch) {
      operands.a = operands.a.transposed(0, 1);
      operands.c = operands.c.transposed(0, 1);
    }
    operands.b = weights.broadcast(0, operands.a.extent(0));
    return gemm_.run(operands, {}, stream);
  }

  const gemm::by_precision<T>& multiplier() const { return gemm_; }

 private:
  gemm::by_precision<T> gemm_;
  kernel<void (*)(view<const T, 3>, view<const T, 2>, T*)> plain_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
