// The Toeplitz convolution's tables and its launch.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/core/tensor_map.cuh>
#include <tileweld/hyena/problem.cuh>
#include <tileweld/hyena/toeplitz_sm90.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas::toeplitz {

/// A warp for each channel. The skip joins tap 0, and a power of two keeps small taps within the range of __half.
template <class T>
__global__ void make_tables(const view<std::int32_t, 2> tables, float* units, const fft_conv_weights weights) {
  if constexpr (arch::has_sm80) {
    constexpr int largest_exponent = 14;
    for_each_index(tables.extent(0) * warp_size, [&](index_t thread) {
      const index_t channel = thread / warp_size;
      const index_t group = channel * weights.filter.extent(0) / tables.extent(0);
      const auto tap = [&](index_t k) {
        const float value = k >= 0 && k < weights.filter.extent(1) ? weights.filter.load<float>(group, k) : 0;
        return k == 0 && weights.skip.present() ? value + weights.skip.load<float>(channel) : value;
      };
      float largest = 0;
      for (index_t i = thread % warp_size; i < tables.extent(1); i += warp_size)
        largest = fmaxf(largest, fabsf(tap(i - span)));
      const float scale =
          std::is_same_v<T, __half> ? tile::scale_to_exponent(tile::max_over_lanes(largest), largest_exponent) : 1;
      for (index_t i = thread % warp_size; i < tables.extent(1); i += warp_size) {
        tables(channel, i) = static_cast<std::int32_t>(arch::pack<T>(scale * tap(i - span), scale * tap(i - span - 1)));
      }
      if (thread % warp_size == 0) units[channel] = 1 / scale;
    });
  }
}

/// y = gate conv(value), for one long filter.
template <class T, bool Wanted>
class convolution {
 public:
  /// Without this call it takes no shape. Nor does it where float's accuracy is asked for, since it rounds the taps to
  /// T; nor for filters that are short enough to promise a NaN its reach, since it multiplies by the zeros around them.
  status initialize(const sizes& size, precision mode, const device_facts& device) {
    if constexpr (Wanted && is_16_bit<T>) {
      if (mode == precision::fp32 || size.order() != 2 || size.long_filters[0].taps <= fft::max_direct_taps) return {};
      static_assert(sizeof(storage) <= hopper_shared_bytes);
      kernel_ = toeplitz_sm90<T>;
      pack_ = make_tables<T>;
      TILEWELD_TRY(prepare_kernel(kernel_, device));
      TILEWELD_TRY(prepare_kernel(pack_, device));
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

  status pack(const fft_conv_weights& weights, const device_facts& device, cudaStream_t stream) const {
    return launch(pack_, elementwise_shape(channels_ * warp_size, device), device, stream,
                  view(tables_, channels_, table_pitch_), units_, weights);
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
    launch_shape shape{dim3(static_cast<unsigned>(least(call.sheets, device.multiprocessors))), threads,
                       sizeof(storage)};
    shape.overlap_previous = true;
    return launch(kernel_, shape, device, stream, call);
  }

 private:
  void (*kernel_)(params) = nullptr;
  void (*pack_)(view<std::int32_t, 2>, float*, fft_conv_weights) = nullptr;
  index_t channels_ = 0;
  index_t taps_ = 0;
  int table_pitch_ = 0;
  std::int32_t* tables_ = nullptr;
  float* units_ = nullptr;
};

}  // namespace detail::hyenas::toeplitz
TILEWELD_END_NAMESPACE
