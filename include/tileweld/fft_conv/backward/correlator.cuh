// The gradients of short filters and skips.
#pragma once

#include <tileweld/fft_conv/backward/kernels/correlate.cuh>
#include <tileweld/training/plan.cuh>
#include <tileweld/training/transfers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// Where a correlation goes. Each row sums as many neighbouring channels.
struct correlation {
  any_mutable_view<2> taps;  // [groups, taps]
  index_t lead = 0;
  bool accumulate = false;
};

template <class T>
class correlator {
  using real = sum_t<T>;

 public:
  status load(const device_facts& device) {
    blocks_ = 12 * device.multiprocessors;
    return kernel_.load(device);
  }

  real* take_room(arena& memory, index_t channels, index_t taps) const {
    return memory.take<real>(greatest<index_t>(channels, blocks_) * taps);
  }

  status run(const call<T>& of_d, const call<T>& of_w, const correlation& to, real* room,
             const training::transfer_kernel& transfer, cudaStream_t stream) const {
    const index_t channels = of_d.y.extent(1);
    const index_t tiles = of_d.y.extent(0) * ceil_div(of_d.length(), correlate_tile);
    const auto slices = static_cast<int>(clamped<index_t>(blocks_ / channels, 1, tiles));
    const auto taps = static_cast<int>(to.taps.extent(1));
    correlate_work<real> work{taps, static_cast<int>(to.lead), slices, 1, view(room, channels * slices, taps)};
    while (work.runs * tap_run < least(taps, block_taps)) work.runs *= 2;
    TILEWELD_TRY(
        kernel_.launch({channels * slices, ceil_div(taps, block_taps)}, stream, launched(of_d), launched(of_w), work));

    training::transfers totals(transfer, stream);
    totals.sum(to.taps, training::split_axis(work.sums, 0, to.taps.extent(0)).transposed(0, 1), to.accumulate);
    return totals.launch();
  }

 private:
  kernel<decltype(&correlate_kernel<T>)> kernel_{correlate_kernel<T>, {correlate_threads, 0, launch_mode::overlapped}};
  int blocks_ = 1;
};

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
