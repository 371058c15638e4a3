// The launch of a pass of tiny cells.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/tiny.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
class tiny_launcher {
 public:
  status load(int hidden, const device_facts& device) {
    hidden <= tiny_hidden / 2 ? choose<tiny_hidden / 2>() : choose<tiny_hidden>();
    return load_kernels(device, narrow_, wide_);
  }

  status run(const pass<T>& work, const tiny_sources<T>& from, cudaStream_t stream) const {
    return (from.projections[0].extent(1) <= tiny_inputs / 2 ? narrow_ : wide_)
        .launch({ceil_div(work.batch, samples_), work.cells}, stream, work, from);
  }

 private:
  template <int Lanes>
  void choose() {
    constexpr launch_shape shape{tiny_threads, 0, launch_mode::overlapped};
    narrow_ = {tiny_kernel<T, Lanes, tiny_inputs / 2>, shape};
    wide_ = {tiny_kernel<T, Lanes, tiny_inputs>, shape};
    samples_ = tiny_threads / Lanes;
  }

  kernel<void (*)(pass<T>, tiny_sources<T>)> narrow_;
  kernel<void (*)(pass<T>, tiny_sources<T>)> wide_;
  int samples_ = 1;  // of a block
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
