// The kernel for double, at plain speed. A block computes 64 steps of 32 output channels, 16 steps for each warp. For
// each chunk and tap it activates the input into shared memory, and multiplies on the tensor cores.
#pragma once

#include <tileweld/dilated_conv/kernels/schedule.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/mma_double.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int double_tile_steps = 64;

TILEWELD_DEVICE double activate(const activation& function, double x) {
  double value[] = {x};
  tile::activate_each<tile::accuracy::full>(function, value);
  return value[0];
}

TILEWELD_DEVICE double normalise(const packed_norm<double>& norm, int channel, double x) {
  return (x + norm.offset[channel]) * norm.scale[channel] + norm.shift[channel];
}

TILEWELD_DEVICE void write_element(const layer_call<double>& call, int sample, int channel, int t, double value) {
  const bool inside = t < call.output_lengths.of(sample);
  for (int index = 0; index < call.step_count; ++index) {
    const output_step<double>& step = call.steps[index];
    value = step.scale * activate(step.first, value);
    if (inside && step.addend.data() != nullptr) value += step.addend(sample, channel, t);
    value = activate(step.last, value);
    if (step.to.data() != nullptr) step.to(sample, channel, t) = inside ? value : 0;
  }
}

template <class T>
__global__ void __launch_bounds__(warpgroup_size) convolve_double(const __grid_constant__ layer_call<T> call) {
  if constexpr (arch::has_sm80) {
    constexpr int depth = row_bytes / sizeof(T);
    constexpr int length = vector_bytes / sizeof(T);
    constexpr int pitch = tile::padded_pitch<T>(depth);
    __shared__ T inputs[double_tile_steps * pitch];
    __shared__ T weights[block_channels * pitch];
    __shared__ T results[double_tile_steps * block_channels];

    const filter_layout& layout = call.filter.layout;
    const auto thread = static_cast<int>(threadIdx.x);
    const auto channel_tile = static_cast<int>(blockIdx.y);
    const int tiles_per_sample = ceil_div(call.output_length, double_tile_steps);
    const int sample = static_cast<int>(blockIdx.x) / tiles_per_sample;
    const int first_step = static_cast<int>(blockIdx.x) % tiles_per_sample * double_tile_steps;
    const int input_length = call.input_lengths.of(sample);

    T sums[block_channels / 8][4] = {};
    for (int chunk = 0; chunk < layout.chunks(); ++chunk) {
      for (int tap = 0; tap < layout.taps; ++tap) {
#pragma unroll 1
        for (int row = thread / depth; row < double_tile_steps; row += warpgroup_size / depth) {
          const int channel = chunk * depth + thread % depth;
          const int t = first_step + row + tap * call.filter.dilation - call.left;
          T value = 0;
          if (channel < layout.inputs && t >= 0 && t < input_length) {
            value = activate(call.before, normalise(call.norm, channel, call.x(sample, channel, t)));
          }
          inputs[row * pitch + thread % depth] = value;
        }
        const int column = thread / vectors_per_row;
        const int vector = thread % vectors_per_row;
        const auto* packed =
            reinterpret_cast<const T*>(call.filter.weights + layout.offset(channel_tile, chunk, layout.chunks(), tap) +
                                       vector_offset(column, vector));
        for (int i = 0; i < length; ++i)
          weights[channel_of_column(column, length) * pitch + vector * length + i] = packed[i];
        __syncthreads();
        tile::multiply_doubles(sums, inputs + thread / warp_size * 16 * pitch, weights, pitch, depth);
        __syncthreads();
      }
    }

#pragma unroll
    for (int i = 0; i < block_channels / 2; ++i) {
      results[tile::sum_row(thread, i) * block_channels + tile::sum_column(thread, i)] = sums[i / 4][i % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = thread; i < double_tile_steps * block_channels; i += warpgroup_size) {
      const int t = first_step + i / block_channels;
      const int channel = channel_tile * block_channels + i % block_channels;
      if (t >= call.output_length || channel >= layout.outputs) continue;
      write_element(call, sample, channel, t, normalise(call.filter.finish, channel, results[i]));
    }
  }
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
