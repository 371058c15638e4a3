// The Toeplitz convolution's tables and its launch.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/hyena/kernels/toeplitz_sm90.cuh>
#include <tileweld/hyena/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::toeplitz {

/// y = gate conv(value), for one long filter.
template <class T, bool Wanted>
class convolution {
 public:
  /// Without this call it takes no shape. Nor does it where float's accuracy is asked for, since it rounds the taps to
  /// T; nor for filters that are short enough to promise a NaN its reach, since it multiplies by the zeros around them.
  status load(const sizes& size, precision mode, const device_facts& device) {
    if constexpr (Wanted && is_16_bit<T>) {
      if (mode == precision::fp32 || size.order() != 2 || size.long_filters[0].taps <= fft_conv::max_direct_taps)
        return {};
      static_assert(sizeof(storage) <= hopper_shared_bytes);
      kernel_ = {toeplitz_sm90<T>, {threads, sizeof(storage), launch_mode::overlapped}};
      pack_ = {make_tables<T>};
      TILEWELD_TRY(load_kernels(device, kernel_, pack_));
      channels_ = size.channels;
      taps_ = size.long_filters[0].taps;
      table_pitch_ = table_words(diagonals_for(taps_, least<index_t>(size.max_length, max_length)));
    }
    return {};
  }

  void carve(arena& memory) {
    tables_ = memory.take<std::int32_t>(channels_ * table_pitch_);
    units_ = memory.take<float>(channels_);
  }

  status pack(const fft_conv_weights& weights, cudaStream_t stream) const {
    return pack_.for_each(channels_ * warp_size, stream, view(tables_, channels_, table_pitch_), units_, weights);
  }

  schedule plan(index_t batch, index_t length, const device_facts& device) const {
    return channels_ == 0 ? schedule{} : choose_schedule(batch, length, taps_, channels_, device.multiprocessors);
  }

  /// The rows start on multiples of 16 bytes, and those of y are padded to one.
  status run(const schedule& chosen, const view<const T, 3>& value, const view<const T, 3>& gate, const view<T, 3>& y,
             const device_facts& device, cudaStream_t stream) const {
    params call{};
    const int box[] = {chosen.samples, 1, span};
    TILEWELD_TRY(make_tensor_map(call.value, device, value, box, column_bytes));
    TILEWELD_TRY(make_tensor_map(call.gate, device, gate, box, column_bytes));
    TILEWELD_TRY(make_tensor_map(call.y, device, y, box, column_bytes));
    call.tables = tables_;
    call.units = units_;
    call.table_pitch = table_pitch_;
    call.plan = chosen;
    call.channel_sheets = static_cast<int>(ceil_div(y.extent(0), chosen.samples));
    call.sheets = call.channel_sheets * static_cast<int>(channels_);
    return kernel_.launch(least(call.sheets, device.multiprocessors), stream, call);
  }

 private:
  kernel<void (*)(params)> kernel_;
  kernel<void (*)(view<std::int32_t, 2>, float*, fft_conv_weights)> pack_;
  index_t channels_ = 0;
  index_t taps_ = 0;
  int table_pitch_ = 0;
  std::int32_t* tables_ = nullptr;
  float* units_ = nullptr;
};

}  // namespace detail::hyena::toeplitz
TILEWELD_END_NAMESPACE
