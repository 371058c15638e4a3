// One thread's share of a row: loading it, applying gates and short filters, and storing it.
#pragma once

#include <tileweld/fft_conv/rows.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

/// `Runs` runs of `Width` neighbouring positions, `step` apart. A run is one element, or 16 aligned bytes; then the
/// row's first and last run may be ragged.
template <class T, int Width, int Runs>
class thread_runs {
  using bits = std::conditional_t<is_16_bit<T>, std::uint16_t, std::uint32_t>;
  static constexpr int per_word = is_16_bit<T> ? 2 : 1;

 public:
  using values = float[Runs][Width];

  /// Runs as they were loaded. Nothing waits for them until they are widened.
  struct fetched {
    std::uint32_t words[Runs][ceil_div(Width, per_word)] = {};
  };

  /// Runs that start at `end` or later are not wanted.
  TILEWELD_DEVICE thread_runs(const row_place& row, int first, int step, int end) : row_(row), first_(first), step_(step), end_(end) {}

  template <class F>
  TILEWELD_DEVICE static void for_each_run(const F& f) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) f(run);
  }

  template <class F>
  TILEWELD_DEVICE static void for_each(const F& f) {
#pragma unroll
    for (int i = 0; i < Runs * Width; ++i) f(i / Width, i % Width);
  }

  /// Zeros outside the row, and for an absent operand.
  TILEWELD_DEVICE fetched fetch(const operand<T>& source) const {
    fetched raw;
    const addresses<const bits> at(row_, source.data);
    const int length = source.present() ? least(row_.length, end_) : 0;
    for_each_run([&](int run) {
      if (!whole(position(run), length)) return;
      if constexpr (Width == 1) {
        raw.words[run][0] = *at(position(run));
      } else {
        // As a stream, so that the spectra stay in the caches.
        const uint4 loaded = __ldcs(reinterpret_cast<const uint4*>(at(position(run))));
        memcpy(raw.words[run], &loaded, sizeof loaded);
      }
    });
    for_each_ragged_run(length, [&](int run) {
      std::uint32_t each[Width];
#pragma unroll
      for (int i = 0; i < Width; ++i) each[i] = inside(position(run) + i, length) ? at(position(run))[i] : 0;
#pragma unroll
      for (int i = 0; i < Width; ++i) raw.words[run][i / per_word] |= each[i] << (i % per_word * 16);
    });
    return raw;
  }

  /// Calls f(run, i, value) with the operand's values, which outside the row are 0 only if it has no filter.
  template <class F>
  TILEWELD_DEVICE void evaluate(const operand<T>& source, const fetched& raw, const F& f) const {
    if (source.filter.taps == nullptr) return for_each([&](int run, int i) { f(run, i, widen(raw, run, i)); });
    values sums;
    filter(sums, source, raw);
    for_each([&](int run, int i) { f(run, i, sums[run][i]); });
  }

  TILEWELD_DEVICE void clear_outside(values& x) const {
    if (first_ >= 0 && position(Runs - 1) + Width <= row_.length) return;
    for_each([&](int run, int i) { x[run][i] = inside(position(run) + i, row_.length) ? x[run][i] : 0.0F; });
  }

  template <bool Streaming>
  TILEWELD_DEVICE void write(const view<T, 3>& y, const values& x) const {
    const addresses<T> at(row_, y);
    for_each_run([&](int run) {
      if constexpr (Width == 1) {
        if (whole(position(run), row_.extent)) *at(position(run)) = convert<T>(x[run][0]);
      } else {
        uint4 rounded;
        tile::store_vector(reinterpret_cast<T*>(&rounded), x[run]);
        auto* to = reinterpret_cast<uint4*>(at(position(run)));
        if (whole(position(run), row_.extent)) Streaming ? __stcs(to, rounded) : __stwb(to, rounded);
      }
    });
    for_each_ragged_run(row_.extent, [&](int run) {
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        if (inside(position(run) + i, row_.extent)) at(position(run))[i] = convert<T>(x[run][i]);
      }
    });
  }

 private:
  /// The taps from two before the centre to one after it are applied from registers: that covers both common forms of size 3.
  static constexpr int near_before = Width > 1 ? 2 : 0;
  static constexpr int near_after = Width > 1 ? 1 : 0;
  static constexpr int near_taps = near_before + 1 + near_after;

  template <class Item>
  struct addresses {
    Item* start;
    index_t stride;

    template <class U>
    TILEWELD_DEVICE addresses(const row_place& row, const view<U, 3>& tensor) : start(reinterpret_cast<Item*>(row.start(tensor))), stride(tensor.stride(2)) {}
    TILEWELD_DEVICE Item* operator()(int t) const { return Width > 1 ? start + t : start + static_cast<unsigned>(t) * stride; }
  };

  TILEWELD_DEVICE int position(int run) const { return first_ + run * step_; }
  TILEWELD_DEVICE static bool inside(int t, int length) { return static_cast<unsigned>(t) < static_cast<unsigned>(length); }
  TILEWELD_DEVICE static bool whole(int t, int length) { return inside(t, greatest(length - (Width - 1), 0)); }

  template <class F>
  TILEWELD_DEVICE void for_each_ragged_run(int length, const F& f) const {
    if (((first_ | length) & (Width - 1)) == 0 || length == 0) return;
    for_each_run([&](int run) {
      if (!whole(position(run), length) && position(run) > -Width && position(run) < length) f(run);
    });
  }

  TILEWELD_DEVICE static float widen(const fetched& raw, int run, int i) {
    if constexpr (is_16_bit<T>) {
      const float2 pair = arch::unpack<T>(raw.words[run][i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return __uint_as_float(raw.words[run][i]);
    }
  }

  /// Whatever lies outside a run is read element by element, and is mostly in L1: the neighbours have just loaded it.
  TILEWELD_DEVICE void filter(values& sums, const operand<T>& source, const fetched& raw) const {
    const short_filter<float>& weights = source.filter;
    const float* centre = weights.taps + std::size_t{row_.channel} * static_cast<unsigned>(weights.size) + weights.left;
    const int right = weights.size - 1 - weights.left;
    const addresses<const T> at(row_, source.data);
    const auto element = [&](int t, int offset, int length) {
      return convert<float>(inside(t + offset, length) ? (Width > 1 ? at(t)[offset] : *at(t + offset)) : T{});
    };

    const float bias = weights.bias == nullptr ? 0.0F : weights.bias[row_.channel];
    float taps[near_taps];
    int lengths[near_taps];  // 0 where the filter has no such tap
#pragma unroll
    for (int k = 0; k < near_taps; ++k) {
      const bool used = k - near_before >= -weights.left && k - near_before <= right;
      taps[k] = used ? centre[k - near_before] : 0.0F;
      lengths[k] = used ? row_.length : 0;
    }
    for_each_run([&](int run) {
      float window[Width + near_taps - 1];
#pragma unroll
      for (int j = 0; j < Width + near_taps - 1; ++j) {
        const int i = j - near_before;
        window[j] = i >= 0 && i < Width ? widen(raw, run, clamped(i, 0, Width - 1)) : element(position(run), i, lengths[i < 0 ? j : near_taps - 1]);
      }
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        sums[run][i] = bias;
#pragma unroll
        for (int k = 0; k < near_taps; ++k) sums[run][i] = fmaf(taps[k], window[i + k], sums[run][i]);
      }
    });

    if (weights.left <= near_before && right <= near_after) return;
#pragma unroll 1
    for (int k = -weights.left; k <= right; ++k) {
      if (k >= -near_before && k <= near_after) continue;
      const float tap = centre[k];
      for_each([&](int run, int i) { sums[run][i] = fmaf(tap, element(position(run) + k, i, row_.length), sums[run][i]); });
    }
  }

  row_place row_;
  int first_;
  int step_;
  int end_;
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
