// Streams that have a past: a reader of their rows, their elementwise product, and the past that they leave.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

/// `past` holds the inputs before step 0, from the newest back. Without it they are zeros.
template <class T>
struct stream : fft_conv::operand<T> {
  view<const sum_t<T>, 3> past = {};
};

struct row_place {
  int sample;
  int channel;
  int length;
};

TILEWELD_DEVICE row_place place_of(unsigned row, index_t channels, index_t length, const view<const int, 1>& lengths) {
  const auto sample = static_cast<int>(row / static_cast<unsigned>(channels));
  const auto most = static_cast<int>(length);
  return {sample, static_cast<int>(row % static_cast<unsigned>(channels)),
          lengths.data() == nullptr ? most : clamped(lengths(sample), 0, most)};
}

template <class T>
class stream_row {
  using real = sum_t<T>;
  static constexpr int vector = tile::vector_length<T>;
  // The taps that are applied from registers, which covers the common filters of both forms.
  static constexpr int near_before = 3;
  static constexpr int near_after = 1;

 public:
  TILEWELD_DEVICE stream_row(const stream<T>& source, const row_place& row)
      : source_(source), row_(row), start_(&source.data(row.sample, row.channel, 0)) {}

  /// Before the short filter, at any step.
  TILEWELD_DEVICE real input(int t) const {
    if (t >= 0) return t < row_.length ? convert<real>(start_[t * source_.data.stride(2)]) : 0;
    return -t <= source_.past.extent(2) ? source_.past(row_.sample, row_.channel, -1 - t) : 0;
  }

  TILEWELD_DEVICE void prefetch(int t) const {
    if (source_.present() && t >= 0 && t < row_.length) arch::prefetch_to_l2(start_ + t * source_.data.stride(2));
  }

  /// By the filtered steps from `t` on, unless the stream is absent. What that leaves outside the row is of no use.
  template <int Count>
  TILEWELD_DEVICE void multiply(real (&values)[Count], int t) const {
    if (!source_.present()) return;
    tile::vector<T, Count> raw;
    if (source_.data.stride(2) == 1 && t >= 0 && t + Count <= row_.length &&
        is_aligned(start_ + t, tile::vector_bytes)) {
      raw = *reinterpret_cast<const tile::vector<T, Count>*>(start_ + t);
    } else {
      const T* element = start_ + t * source_.data.stride(2);
#pragma unroll
      for (int i = 0; i < Count; ++i, element += source_.data.stride(2))
        raw.items[i] = t + i >= 0 && t + i < row_.length ? *element : T{};
    }
    const fft_conv::short_filter<real>& filter = source_.filter;
    const bool is_filtered = filter.taps != nullptr;
    const auto has_tap = [&](int offset) {
      return is_filtered ? offset >= -filter.left && offset < filter.size - filter.left : offset == 0;
    };
    const auto tap = [&](int offset) {
      return filter.taps[index_t{row_.channel} * filter.size + filter.left + offset];
    };
    const real bias = is_filtered ? filter.bias[row_.channel] : 0;
    real taps[near_before + 1 + near_after];
    real beside[near_before + near_after];
#pragma unroll
    for (int k = -near_before; k <= near_after; ++k) {
      taps[near_before + k] = is_filtered && has_tap(k) ? tap(k) : 1;
      if (k < 0) beside[near_before + k] = has_tap(k) ? input(t + k) : 0;
      if (k > 0) beside[near_before + k - 1] = has_tap(k) ? input(t + Count - 1 + k) : 0;
    }
    const bool has_far_taps = has_tap(-near_before - 1) || has_tap(near_after + 1);
#pragma unroll
    for (int first = 0; first < Count; first += vector) {
      real window[near_before + vector + near_after];
#pragma unroll
      for (int i = -near_before; i < vector + near_after; ++i) {
        const int at = first + i;
        window[near_before + i] = at < 0        ? beside[greatest(near_before + at, 0) % (near_before + near_after)]
                                  : at >= Count ? beside[near_before + at % Count % near_after]
                                                : convert<real>(raw.items[clamped(at, 0, Count - 1)]);
      }
      real sums[vector];
#pragma unroll
      for (int i = 0; i < vector; ++i) sums[i] = bias;
#pragma unroll
      for (int k = 0; k <= near_before + near_after; ++k) {
        if (!has_tap(k - near_before)) continue;  // a zero in its place would carry a NaN past the filter's reach
#pragma unroll
        for (int i = 0; i < vector; ++i) sums[i] = ::fma(taps[k], window[i + k], sums[i]);
      }
#pragma unroll 1
      for (int k = -filter.left; has_far_taps && k < filter.size - filter.left; ++k) {
        if (k >= -near_before && k <= near_after) continue;
#pragma unroll
        for (int i = 0; i < vector; ++i) sums[i] = ::fma(tap(k), input(t + first + i + k), sums[i]);
      }
#pragma unroll
      for (int i = 0; i < vector; ++i) values[first + i] *= sums[i];
    }
  }

 private:
  const stream<T>& source_;
  row_place row_;
  const T* start_;
};

/// Writes those of the steps from `t` on that the tensor has.
template <class T, int Count>
TILEWELD_DEVICE void store_run(const view<T, 3>& to, const row_place& row, int t, const sum_t<T> (&values)[Count]) {
  T* element = &to(row.sample, row.channel, t);
  const auto extent = static_cast<int>(to.extent(2));
  if (to.stride(2) == 1 && t >= 0 && t + Count <= extent && is_aligned(element, tile::vector_bytes))
    return tile::store_vector(element, values);
#pragma unroll
  for (int i = 0; i < Count; ++i, element += to.stride(2)) {
    if (t + i >= 0 && t + i < extent) *element = convert<T>(values[i]);
  }
}

/// `to` is `lead` steps of `past`, and then the factors' product, which is zero after a sample's length. A factor
/// without a filter may be `to`.
template <class T>
struct stream_product {
  static constexpr int run = 8;

  stream<T> factors[3];
  view<T, 3> to;
  view<const int, 1> lengths = {};
  view<const sum_t<T>, 3> past = {};
  int lead = 0;
  bool is_across = false;  // whether neighbouring threads take neighbouring channels

  index_t runs() const { return to.extent(0) * to.extent(1) * ceil_div(to.extent(2), run); }
};

template <class T>
__global__ void __launch_bounds__(256, 2)
    multiply_streams(const __grid_constant__ stream_product<T> job, index_t count) {
  if constexpr (arch::has_sm80) {
    constexpr int run = stream_product<T>::run;
    const index_t channels = job.to.extent(1);
    const index_t runs = ceil_div(job.to.extent(2), run);
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    for_each_index(count, [&](index_t i) {
      const index_t outer = i / (job.is_across ? channels : runs);
      const index_t inner = i - outer * (job.is_across ? channels : runs);
      const index_t sample = job.is_across ? outer / runs : 0;
      const row_place row = place_of(static_cast<unsigned>(job.is_across ? sample * channels + inner : outer), channels,
                                     job.to.extent(2) - job.lead, job.lengths);
      const int t = static_cast<int>(job.is_across ? outer - sample * runs : inner) * run - job.lead;
      sum_t<T> values[run];
#pragma unroll
      for (int k = 0; k < run; ++k)
        values[k] = t >= 0 ? 1 : -t - k <= job.past.extent(2) ? job.past(row.sample, row.channel, -1 - t - k) : 0;
#pragma unroll 1
      for (int k = 0; k < 3 && t >= 0; ++k) stream_row<T>(job.factors[k], row).multiply(values, t);
#pragma unroll
      for (int k = 0; k < run; ++k) values[k] = t + k < row.length ? values[k] : 0;
      store_run(job.to, row, t + job.lead, values);
    });
  }
}

/// `to` becomes the past of the step after each sample's last, in a source whose first `lead` steps do not count
/// towards `lengths`. A thread takes `span` entries from the oldest on, so with a whole row's, `to` may be the source's
/// own past.
template <class T>
__global__ void keep_past(const __grid_constant__ stream<T> source, const view<const int, 1> lengths, int lead,
                          const view<sum_t<T>, 3> to, int span) {
  const index_t spans = to.extent(2) / span;
  arch::let_next_grid_start();
  arch::wait_for_previous_grid();
  for_each_index(to.size() / span, [&](index_t i) {
    row_place row = place_of(static_cast<unsigned>(i / spans), to.extent(1), source.data.extent(2) - lead, lengths);
    row.length += lead;
    const auto first = static_cast<int>(i % spans) * span;
    for (int k = first + span - 1; k >= first; --k)
      to(row.sample, row.channel, k) = stream_row<T>(source, row).input(row.length - 1 - k);
  });
}

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
