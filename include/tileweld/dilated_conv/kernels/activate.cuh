// Norm and activation as a pass of their own, into a channels-last copy of the input.
//
// The convolution's loaders do that work once for each tile of output channels. A wide layer has many, so where the
// work is long, with a transposition or a GELU, it is cheaper to go through memory once more. A layer with
// a stride always does, since the copy also lays its windows side by side. Short samples gain by it too: it joins them.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/dilated_conv/kernels/load.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int activating_threads = 256;
inline constexpr int activated_steps = 128;
inline constexpr int activated_vectors = activating_threads / warp_size;

/// Row r of the copy is step r / `taps` * `stride` + r % `taps` * `dilation` - `left`, or zeros outside the sample.
/// Where it joins samples, r / `taps` is the sample.
struct window_map {
  divisor taps;
  int stride = 1;
  int dilation = 0;
  int left = 0;
  index_t sample_stride = 0;  // of x, where it does

  TILEWELD_DEVICE int step_of(int row) const {
    return taps.quotient(row) * stride + taps.remainder(row) * dilation - left;
  }
};

/// A block takes `activated_steps` rows of a sample, and `activated_vectors` vectors of channels. They pass through
/// shared memory, so that both x and `to` move along their finer axes. Neighbouring blocks complete their rows.
template <class T>
__global__ void __launch_bounds__(activating_threads, 4)
    activate_input(const __grid_constant__ layer_call<T> call, const __grid_constant__ view<T, 3> to,
                   const window_map windows, bool in_rows, bool is_time_major) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    constexpr int length = tile::vector_length<T>;
    constexpr int passes = activated_steps / warp_size;
    __shared__ tile::vector<T, length> raw[activated_steps][activated_vectors + 1];
    const auto steps = static_cast<int>(to.extent(2));
    const auto tiles = static_cast<unsigned>(ceil_div(steps, activated_steps));
    const auto across = static_cast<unsigned>(ceil_div(static_cast<int>(to.extent(1)), activated_vectors * length));
    const auto sample = static_cast<int>(blockIdx.x / across / tiles);
    const int first_step = static_cast<int>(blockIdx.x / across % tiles) * activated_steps;
    const auto inputs = static_cast<int>(call.x.extent(1));
    const int end = call.input_lengths.of(sample);
    const auto thread = static_cast<int>(threadIdx.x);
    const auto channel_of = [&](int vector) {
      return (static_cast<int>(blockIdx.x % across) * activated_vectors + vector) * length;
    };
    arch::let_next_grid_start();

    const int vector = is_time_major ? thread / warp_size : thread % activated_vectors;
    const int step = is_time_major ? thread % warp_size : thread / activated_vectors;
    const int channels = inputs - channel_of(vector);
    const T* own = call.x.data() + call.x.offset(sample, channel_of(vector), 0);
    tile::vector<T, length> loaded[passes] = {};
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int row = first_step + step + pass * warp_size;
      const int nearest = least(row, steps - 1);
      const int t = windows.step_of(nearest);
      if (channels <= 0 || row >= steps || !is_inside(t, end)) continue;
      const T* from = own + (t * call.x.stride(2) + windows.taps.quotient(nearest) * windows.sample_stride);
      if (in_rows) {
        loaded[pass] = *reinterpret_cast<const tile::vector<T, length>*>(from);
      } else if (call.x.stride(1) == 1 && channels >= length) {
#pragma unroll
        for (int i = 0; i < length; ++i) loaded[pass].items[i] = from[i];
      } else {
#pragma unroll
        for (int i = 0; i < length; ++i) loaded[pass].items[i] = from[least(i, channels - 1) * call.x.stride(1)];
      }
    }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) raw[step + pass * warp_size][vector] = loaded[pass];
    __syncthreads();

    const int channel = channel_of(thread % activated_vectors);
    if (channel >= to.extent(1)) return;
    real offset[length];
    real scale[length];
    real shift[length];
    tile::load_vector(offset, call.norm.offset + channel);
    tile::load_vector(scale, call.norm.scale + channel);
    tile::load_vector(shift, call.norm.shift + channel);
#pragma unroll 1
    for (int row = thread / activated_vectors; row < least(activated_steps, steps - first_step); row += warp_size) {
      real x[length];
      tile::load_vector(x, raw[row][thread % activated_vectors].items);
#pragma unroll
      for (int i = 0; i < length; ++i) x[i] = ::fma(x[i] + offset[i], scale[i], shift[i]);
      tile::activate_for<T>(call.before, x);
      const int kept = is_inside(windows.step_of(first_step + row), end) ? inputs - channel : 0;
#pragma unroll
      for (int i = 0; i < length; ++i) {
        if constexpr (std::is_same_v<T, float>) {
          if (call.filter.layout.parts == 1) x[i] = __uint_as_float(arch::pack_tf32<false>(x[i]));
        }
        if (i >= kept) x[i] = 0;
      }
      tile::store_vector(&to(sample, channel, first_step + row), x);
    }
  }
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
