// The way back through a stream's short filter, in one pass over memory.
//
// With d the gradient of the filter's output, tap k meets d at the offset left - k:
//
//     d_input[t] = the sum over k of taps[k] d[t + left - k]
//     d_taps[k]  = the sum over t of input[t] d[t + left - k]
//
// So a thread needs one window of d around its run of the input. A warp keeps to one channel, and to one band of
// offsets, whose sums it holds in registers. The first band's warps also walk the other bands, for d_input.
//
// Where the stream gates a `factor`, d is a product with that, and the same pass makes the factor's gradient.
#pragma once

#include <tileweld/fft_conv/problem.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::backward {

inline constexpr int band_offsets = 8;

template <class G>
struct stream_pass {
  using real = sum_t<G>;
  static constexpr int run = tile::vector_length<G>;
  static constexpr int piece = least(run, 4);  // a window is loaded in such pieces

  view<const G, 3> d;
  view<const G, 3> factor;  // of d. It and the next three are optional
  view<const G, 3> input;
  view<G, 3> d_input;
  view<G, 3> d_factor;
  fft_conv::short_filter<real> filter;  // without taps, a single one of 1
  view<real, 3> sums;                   // [channels, slices, the taps' gradients and the sums of d and of d_input]

  TILEWELD_HOST_DEVICE int first_offset() const { return (filter.left - filter.size + 1) & -piece; }
  TILEWELD_HOST_DEVICE int bands() const { return (filter.left - first_offset()) / band_offsets + 1; }
  /// Whether all that is left to do is the sum of d, for a bias.
  TILEWELD_HOST_DEVICE bool only_sums() const {
    return filter.taps == nullptr && factor.data() == nullptr && input.data() == nullptr && d_input.data() == nullptr;
  }
  TILEWELD_HOST_DEVICE int length() const { return static_cast<int>(d.extent(2)); }
};

/// A thread's run of a row of a pass. With `Even`, every row is whole, aligned vectors.
template <class G, bool Even>
struct stream_run {
  using real = sum_t<G>;
  static constexpr int run = stream_pass<G>::run;
  static constexpr int piece = stream_pass<G>::piece;

  const stream_pass<G>& pass;
  int sample;
  int channel;
  int t;

  /// The positions from `offset` on, with zeros outside the row.
  template <int Count>
  TILEWELD_DEVICE tile::fetched_vector<G, Count> fetch(const view<const G, 3>& tensor, int offset, bool wanted) const {
    const G* start = tensor.data() + tensor.offset(sample, channel, 0);
    const auto is_read = [&](int at) { return wanted && tensor.data() != nullptr && is_inside(at, pass.length()); };
    tile::fetched_vector<G, Count> raw{};
    if constexpr (Even) {
      if (is_read(t + offset)) raw = raw.from(start + t + offset);
    } else {
      G items[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i)
        items[i] = is_read(t + offset + i) ? start[(t + offset + i) * tensor.stride(2)] : G{};
      memcpy(&raw, items, sizeof raw);
    }
    return raw;
  }

  /// What the run meets at the band from `offset` on, as far as offset `last`. The `factor` may be absent.
  TILEWELD_DEVICE void load_window(real (&window)[run + band_offsets], const view<const G, 3>& tensor,
                                   const view<const G, 3>& factor, int offset, int last) const {
    constexpr int pieces = (run + band_offsets) / piece;
    tile::fetched_vector<G, piece> raw[2][pieces];
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const int at = offset + i * piece;
      raw[0][i] = fetch<piece>(tensor, at, at < run + last);
      raw[1][i] = fetch<piece>(factor, at, at < run + last);
    }
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      real values[2][piece];
      raw[0][i].widen(values[0]);
      raw[1][i].widen(values[1]);
#pragma unroll
      for (int k = 0; k < piece; ++k) window[i * piece + k] = values[0][k];
      if (factor.data() == nullptr) continue;
#pragma unroll
      for (int k = 0; k < piece; ++k) window[i * piece + k] *= values[1][k];
    }
  }

  TILEWELD_DEVICE void prefetch() const {
    for (const view<const G, 3>* each : {&pass.d, &pass.factor, &pass.input}) {
      if (each->data() != nullptr) arch::prefetch_to_l2(each->data() + each->offset(sample, channel, 0) + t);
    }
  }

  TILEWELD_DEVICE real tap(int k) const {
    return pass.filter.taps == nullptr ? 1 : pass.filter.taps[index_t{channel} * pass.filter.size + k];
  }

  /// The filter's output, times `pass.d`.
  TILEWELD_DEVICE void store_d_factor() const {
    const fft_conv::short_filter<real>& filter = pass.filter;
    const auto raw = fetch<run>(pass.d, 0, true);
    const int last = filter.size - 1 - filter.left;
    const real bias = filter.bias == nullptr ? 0 : filter.bias[channel];
    real sums[run];
#pragma unroll
    for (real& sum : sums) sum = bias;
#pragma unroll 1
    for (int offset = -filter.left & -piece; offset <= last; offset += band_offsets) {
      real window[run + band_offsets];
      load_window(window, pass.input, {}, offset, last);
#pragma unroll
      for (int j = 0; j < band_offsets; ++j) {
        if (!is_inside(filter.left + offset + j, filter.size)) continue;
        const real weight = tap(filter.left + offset + j);
#pragma unroll
        for (int i = 0; i < run; ++i) sums[i] += weight * window[j + i];
      }
    }
    real d[run];
    raw.widen(d);
#pragma unroll
    for (int i = 0; i < run; ++i) sums[i] *= d[i];
    store(pass.d_factor, sums);
  }

  /// Returns their sum.
  TILEWELD_DEVICE real store(const view<G, 3>& to, const real (&values)[run]) const {
    const bool is_wanted = to.data() != nullptr;
    G* start = to.data() + to.offset(sample, channel, 0);
    if (Even && is_wanted) tile::store_vector(start + t, values);
    real sum = 0;
#pragma unroll
    for (int i = 0; i < run; ++i) {
      if (!Even && t + i >= pass.length()) break;
      if (!Even && is_wanted) start[(t + i) * to.stride(2)] = convert<G>(values[i]);
      sum += values[i];
    }
    return sum;
  }
};

/// Of d, over the thread's next few runs, whose loads overlap.
template <class G, class TakeRun>
TILEWELD_DEVICE sum_t<G> sum_of_runs(const stream_pass<G>& pass, const TakeRun& take_run) {
  constexpr int run = stream_pass<G>::run;
  constexpr int in_flight = 6;
  tile::fetched_vector<G, run> raw[in_flight];
#pragma unroll
  for (auto& each : raw) {
    const auto own = take_run();
    each = own.template fetch<run>(pass.d, 0, own.sample < pass.d.extent(0));
  }
  sum_t<G> sum = 0;
#pragma unroll
  for (const auto& each : raw) {
    sum_t<G> values[run];
    each.widen(values);
#pragma unroll
    for (const sum_t<G> value : values) sum += value;
  }
  return sum;
}

template <class G, bool Even>
__global__ void __launch_bounds__(tile::run_threads, Even && !std::is_same_v<G, double> ? 3 : 2)
    stream_kernel(const __grid_constant__ stream_pass<G> pass) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    constexpr int run = stream_pass<G>::run;
    const fft_conv::short_filter<real>& filter = pass.filter;
    const auto slices = static_cast<int>(pass.sums.extent(1));
    const unsigned warp = blockIdx.x * (tile::run_threads / warp_size) + arch::warp_index();
    const auto channel = static_cast<int>(warp / slices);
    const auto slice = static_cast<int>(warp % slices);
    const int own_offset = pass.first_offset() + static_cast<int>(blockIdx.y) * band_offsets;
    const int last_offset = blockIdx.y == 0 ? filter.left : own_offset;
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (channel >= pass.sums.extent(0)) return;

    real d_taps[band_offsets] = {};
    real sum_of_d = 0;
    real sum_of_d_input = 0;
    const int runs = ceil_div(pass.length(), run);
    const int first = slice * warp_size + arch::lane_index();
    const int sample_step = slices * warp_size / runs;
    const int run_step = slices * warp_size % runs;
    int sample = first / runs;
    int place = first % runs;
    const auto take_run = [&] {
      const stream_run<G, Even> own{pass, sample, channel, place * run};
      sample += sample_step;
      place += run_step;
      if (place >= runs) place -= runs, ++sample;
      return own;
    };
    while (Even && pass.only_sums() && sample < pass.d.extent(0))
      sum_of_d_input = sum_of_d += sum_of_runs<G>(pass, take_run);
    while (sample < pass.d.extent(0)) {
      const stream_run<G, Even> own = take_run();
      const auto raw_input = own.template fetch<run>(pass.input, 0, true);
      if (Even && sample < pass.d.extent(0)) stream_run<G, Even>{pass, sample, channel, place * run}.prefetch();
      real d_input[run] = {};
#pragma unroll 1
      for (int offset = own_offset; offset <= last_offset; offset += band_offsets) {
        real window[run + band_offsets];
        real input[run];
        own.load_window(window, pass.d, pass.factor, offset, filter.left);
        raw_input.widen(input);
#pragma unroll
        for (int j = 0; j < band_offsets; ++j) {
          const int k = filter.left - offset - j;
          if (!is_inside(k, filter.size)) continue;  // a zero in its place would carry a NaN past the filter's reach
          const real weight = own.tap(k);
          real sum = 0;
#pragma unroll
          for (int i = 0; i < run; ++i) {
            d_input[i] += weight * window[j + i];
            sum += input[i] * window[j + i];
            if (j % stream_pass<G>::piece == 0 && k == filter.left) sum_of_d += window[j + i];
          }
          if (offset == own_offset) d_taps[j] += sum;
        }
      }
      if (blockIdx.y > 0) continue;
      sum_of_d_input += own.store(pass.d_input, d_input);
      if (pass.d_factor.data() != nullptr) own.store_d_factor();
    }

    const auto store_total = [&](int column, real own) {
      const real total = tile::sum_to_first_lane(own);
      if (arch::lane_index() == 0) pass.sums(channel, slice, column) = total;
    };
#pragma unroll
    for (int j = 0; j < band_offsets; ++j) {
      if (const int k = filter.left - own_offset - j; is_inside(k, filter.size)) store_total(k, d_taps[j]);
    }
    if (blockIdx.y > 0) return;
    store_total(filter.size, sum_of_d);
    store_total(filter.size + 1, sum_of_d_input);
  }
}

}  // namespace detail::hyena::backward
TILEWELD_END_NAMESPACE
