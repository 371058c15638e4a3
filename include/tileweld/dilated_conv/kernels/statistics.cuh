// A batch's own mean and variance, in two launches and a fixed order.
//
// A thread sums in double, about its own first value, so a mean far above the spread cancels nothing. Sums then merge
// as (count, mean, squared deviations), which is exact to rounding too.
#pragma once

#include <tileweld/dilated_conv/kernels/schedule.cuh>
#include <tileweld/dilated_conv/pack.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/run_column.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

inline constexpr int statistics_channels = 4;  // of a thread
using statistics_grid = tile::run_grid<statistics_channels, 16>;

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

/// x is [batch, length, channels]. Each block leaves its moments in partial[channel][blockIdx.y].
template <class T>
__global__ void __launch_bounds__(tile::run_threads, 2)
    sum_moments(const __grid_constant__ view<const T, 3> x, bool has_whole_runs, const sample_lengths lengths,
                moments* partial, int* offset_count, const statistics_grid grid) {
  if constexpr (arch::has_sm80) {
    constexpr int length = statistics_channels;
    __shared__ moments all[tile::run_threads * length];
    if (blockIdx.x + blockIdx.y + threadIdx.x == 0) *offset_count = 0;  // for `finish_moments`
    int count = 0;
    double origin[length] = {};
    double sum[length] = {};
    double squares[length] = {};
    const auto add = [&](int sample, int t, const auto& run) {
      if (t >= lengths.of(sample)) return;
      sum_t<T> values[length];
      run.widen(values);
      if (count == 0) {
#pragma unroll
        for (int i = 0; i < length; ++i) origin[i] = values[i];
      }
      ++count;
#pragma unroll
      for (int i = 0; i < length; ++i) {
        const double deviation = values[i] - origin[i];
        sum[i] += deviation;
        squares[i] += deviation * deviation;
      }
    };
    tile::with_runs(has_whole_runs, [&](auto whole) {
      const tile::run_column<const T, length, decltype(whole)::value> own(x, grid.column());
      const auto fetch = [&](int sample, int t) { return own.fetch(sample, t, t < lengths.of(sample)); };
      constexpr int words = decltype(whole)::value ? length * sizeof(T) / 4 : length * greatest<int>(sizeof(T) / 4, 1);
      grid.for_each_batch<32 / words>(fetch, add);
    });

#pragma unroll
    for (int i = 0; i < length; ++i) {
      const double offset = count == 0 ? 0 : sum[i] / count;
      all[grid.position() * length + i] = {1.0 * count, origin[i] + offset,
                                           greatest(squares[i] - sum[i] * offset, 0.0)};
    }
    // All of the block's channels go down this tree at once; a collective would take them one by one.
    const auto thread = static_cast<int>(threadIdx.x);
    const int width = grid.across() * length;
    for (int half = tile::run_threads * length / 2; half >= width; half /= 2) {
      __syncthreads();
      for (int i = thread; i < half; i += tile::run_threads) all[i] = merged(all[i], all[i + half]);
    }
    const index_t channel = index_t{blockIdx.x} * width + thread;
    if (thread < width && channel < x.extent(2)) partial[channel * gridDim.y + blockIdx.y] = all[thread];
  }
}

template <class T>
struct statistics_results {
  input_norm<sum_t<T>> norm;
  any_mutable_view<1> mean;
  any_mutable_view<1> variance;
};

/// A block finishes one channel. `affine` is the norm as packed: its scale and shift are the norm's weight and bias.
template <class T>
__global__ void __launch_bounds__(tile::run_threads)
    finish_moments(const moments* partial, int slices, int channels, packed_norm<sum_t<T>> affine, double epsilon,
                   statistics_results<T> to) {
  const index_t channel = blockIdx.x;
  if (channel >= channels) {
    if (threadIdx.x == 0) store_norm(to.norm, channel, {});
    return;
  }
  moments total{};
  for (auto slice = static_cast<int>(threadIdx.x); slice < slices; slice += tile::run_threads)
    total = merged(total, partial[channel * slices + slice]);
  total =
      tile::reduce_by_block<tile::run_threads>(total, [](const moments& a, const moments& b) { return merged(a, b); });
  if (threadIdx.x != 0) return;
  const double variance = total.count == 0 ? 0 : total.squares / total.count;
  store_input_norm<T>(to.norm, channel,
                      {total.mean, affine.scale[channel] / sqrt(variance + epsilon), affine.shift[channel]});
  if (to.mean.data() != nullptr) to.mean.store(total.mean, channel);
  if (to.variance.data() != nullptr) to.variance.store(variance, channel);
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
