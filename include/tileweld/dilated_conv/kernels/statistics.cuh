// A batch's own mean and variance, in two launches and a fixed order.
//
// A thread sums in double, about its own first value, so a mean far above the spread cancels nothing. Sums then merge
// as (count, mean, squared deviations), which is exact to rounding too.
#pragma once

#include <tileweld/dilated_conv/kernels/schedule.cuh>
#include <tileweld/dilated_conv/pack.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int statistics_threads = 256;
inline constexpr int statistics_loads = 16;  // of a thread, in flight together

struct moments {
  double count;
  double mean;
  double squares;  // of the deviations from the mean
};

TILEWELD_DEVICE moments merged(const moments& a, const moments& b) {
  const double count = a.count + b.count;
  const double share = count == 0 ? 0 : b.count / count;
  const double difference = b.mean - a.mean;
  return {count, a.mean + difference * share, a.squares + b.squares + difference * difference * a.count * share};
}

/// Block (x, y) sums `width` channels from x * width on, over every gridDim.y-th segment, into partial[channel][y].
/// Neighbouring threads take neighbouring channels, and then neighbouring steps.
template <class T>
__global__ void __launch_bounds__(statistics_threads, is_16_bit<T> ? 4 : 2)
    sum_moments(view<const T, 3> x, sample_lengths lengths, int width, moments* partial) {
  __shared__ moments sums[statistics_threads];
  const auto thread = static_cast<int>(threadIdx.x);
  const int channel = static_cast<int>(blockIdx.x) * width + thread % width;
  const int stride = statistics_threads / width;
  const int segment = statistics_loads * stride;
  const index_t segments = ceil_div(x.extent(2), segment);

  double count = 0;
  double origin = 0;
  double sum = 0;
  double squares = 0;
  for (index_t work = blockIdx.y; channel < x.extent(1) && work < x.extent(0) * segments; work += gridDim.y) {
    const auto sample = static_cast<int>(work / segments);
    const int first = static_cast<int>(work - sample * segments) * segment + thread / width;
    const int remaining = lengths.of(sample) - first;
    if (remaining <= 0) continue;
    const T* from = &x(sample, channel, first);
    T values[statistics_loads];
#pragma unroll
    for (int i = 0; i < statistics_loads; ++i) {
      values[i] = *from;
      if ((i + 1) * stride < remaining) from += stride * x.stride(2);
    }
    if (count == 0) origin = convert<double>(values[0]);
    count += least(ceil_div(remaining, stride), statistics_loads);
#pragma unroll
    for (int i = 0; i < statistics_loads; ++i) {
      const double deviation = i * stride < remaining ? convert<double>(values[i]) - origin : 0;
      sum += deviation;
      squares += deviation * deviation;
    }
  }

  const double offset = count == 0 ? 0 : sum / count;
  sums[thread] = {count, origin + offset, greatest(squares - sum * offset, 0.0)};
  // All `width` channels go down this tree at once; a collective would take them one by one.
  for (int half = statistics_threads / 2; half >= width; half /= 2) {
    __syncthreads();
    if (thread < half) sums[thread] = merged(sums[thread], sums[thread + half]);
  }
  if (thread < width && channel < x.extent(1)) partial[index_t{channel} * gridDim.y + blockIdx.y] = sums[thread];
}

template <class T>
struct statistics_results {
  packed_norm<sum_t<T>> norm;
  any_mutable_view<1> mean;
  any_mutable_view<1> variance;
};

/// A warp finishes one channel. `affine` is the norm as packed: its scale and shift are the norm's weight and bias.
template <class T>
__global__ void __launch_bounds__(warp_size)
    finish_moments(const moments* partial, int slices, int channels, packed_norm<sum_t<T>> affine, double epsilon,
                   statistics_results<T> to) {
  const index_t channel = blockIdx.x;
  if (channel >= channels) {
    if (threadIdx.x == 0) store_norm(to.norm, channel, {});
    return;
  }
  moments total{};
  for (int slice = arch::lane_index(); slice < slices; slice += warp_size) {
    total = merged(total, partial[channel * slices + slice]);
  }
  using collective = cub::WarpReduce<moments>;
  __shared__ collective::TempStorage storage;
  total = collective(storage).Reduce(total, [](const moments& a, const moments& b) { return merged(a, b); });
  if (threadIdx.x != 0) return;
  const double variance = total.count == 0 ? 0 : total.squares / total.count;
  store_norm(to.norm, channel, {total.mean, affine.scale[channel] / sqrt(variance + epsilon), affine.shift[channel]});
  if (to.mean.data() != nullptr) to.mean.store(total.mean, channel);
  if (to.variance.data() != nullptr) to.variance.store(variance, channel);
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
