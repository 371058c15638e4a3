// Norm and activation as a pass of their own, into a channels-last copy of the input.
//
// The convolution's loaders do that work once for each tile of output channels. A wide layer has many, so where the
// work is long, with a transposition or a GELU, it is cheaper to go through memory once more.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/dilated_conv/kernels/load.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int activating_threads = 256;
inline constexpr int activated_steps = 128;
inline constexpr int activated_vectors = activating_threads / warp_size;

/// Block (x, y) takes `activated_steps` steps of a sample, and `activated_vectors` vectors of channels. They pass
/// through shared memory, so that both x and `to` move along their finer axes.
template <class T>
__global__ void __launch_bounds__(activating_threads, 4)
    activate_input(const __grid_constant__ layer_call<T> call, const __grid_constant__ view<T, 3> to, bool in_rows) {
  if constexpr (arch::has_sm80) {
    constexpr int length = tile::vector_length<T>;
    constexpr int passes = activated_steps / warp_size;
    __shared__ tile::vector<T, length> raw[activated_steps][activated_vectors + 1];
    const auto steps = static_cast<int>(to.extent(2));
    const auto tiles = static_cast<unsigned>(ceil_div(steps, activated_steps));
    const auto sample = static_cast<int>(blockIdx.x / tiles);
    const int first_step = static_cast<int>(blockIdx.x % tiles) * activated_steps;
    const auto thread = static_cast<int>(threadIdx.x);
    const auto channel_of = [](int vector) {
      return (static_cast<int>(blockIdx.y) * activated_vectors + vector) * length;
    };
    arch::let_next_grid_start();

    const int vector = in_rows ? thread % activated_vectors : thread / warp_size;
    const int step = in_rows ? thread / activated_vectors : thread % warp_size;
    const int channels = call.filter.layout.inputs - channel_of(vector);
    const T* from = &call.x(sample, channel_of(vector), first_step + step);
    tile::vector<T, length> loaded[passes] = {};
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (channels <= 0 || first_step + step + pass * warp_size >= steps) continue;
      if (in_rows) {
        loaded[pass] = *reinterpret_cast<const tile::vector<T, length>*>(from + pass * warp_size * call.x.stride(2));
        continue;
      }
#pragma unroll
      for (int i = 0; i < length; ++i)
        loaded[pass].items[i] = from[least(i, channels - 1) * call.x.stride(1) + pass * warp_size];
    }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) raw[step + pass * warp_size][vector] = loaded[pass];
    __syncthreads();

    const int channel = channel_of(thread % activated_vectors);
    if (channel >= to.extent(1)) return;
    float offset[length];
    float scale[length];
    float shift[length];
    tile::load_vector(offset, call.norm.offset + channel);
    tile::load_vector(scale, call.norm.scale + channel);
    tile::load_vector(shift, call.norm.shift + channel);
#pragma unroll 1
    for (int row = thread / activated_vectors; row < least(activated_steps, steps - first_step); row += warp_size) {
      float x[length];
      tile::load_vector(x, raw[row][thread % activated_vectors].items);
#pragma unroll
      for (int i = 0; i < length; ++i) x[i] = fmaf(x[i] + offset[i], scale[i], shift[i]);
      tile::activate_each<tile::accuracy::full>(call.before, x);
#pragma unroll
      for (int i = 0; i < length; ++i) {
        if constexpr (!is_16_bit<T>) x[i] = __uint_as_float(arch::pack_tf32<false>(x[i]));
        if (channel + i >= call.filter.layout.inputs) x[i] = 0;
      }
      tile::store_vector(&to(sample, channel, first_step + row), x);
    }
  }
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
