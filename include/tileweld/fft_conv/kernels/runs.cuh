// The operands of one row, read in runs of neighbouring positions, with their short filters applied.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/fft_conv/kernels/rows.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// The same address, of which the compiler knows nothing. Otherwise it adds up a row's start anew for each access.
template <class T>
TILEWELD_DEVICE T* held(T* address) {
  return arch::add_product(address, 0, 0);
}

/// A run is one element, or 16 aligned bytes, wholly inside the row. Only with `Filtered` may the operand have a
/// filter, and only without `Dense` a stride.
template <class T, int Width, bool Filtered, bool Dense = (Width > 1 || !Filtered)>
class run_reader {
 protected:
  // These taps around the centre are applied from registers: that covers both common forms of size 3. They come first
  // at either width, since the width that a position gets depends on the row's address.
  static constexpr int near_before = Filtered ? 2 : 0;
  static constexpr int near_after = Filtered ? 1 : 0;
  static constexpr int near_taps = near_before + 1 + near_after;

 public:
  using bits = std::conditional_t<is_16_bit<T>, std::uint16_t, std::uint32_t>;

  /// A run as it was loaded. Nothing waits for it until it is evaluated.
  struct fetched {
    std::uint32_t run[Width == 1 ? 1 : 4] = {};
    std::uint32_t beside[near_taps] = {};  // its neighbours; the centre's entry is unused
  };

  TILEWELD_DEVICE run_reader(const operand<T>& source, const row_place& row)
      : source_(source),
        start_(reinterpret_cast<const bits*>(Dense ? held(row.start(source.data)) : row.start(source.data))),
        length_(row.length),
        channel_(row.channel) {
    if (!is_filtered()) return;
    if (source.filter.bias != nullptr) bias_ = source.filter.bias[channel_];
    const float* const centre = held(centre_tap());
#pragma unroll
    for (int k = 0; k < near_taps; ++k) taps_[k] = has_tap(k - near_before) ? centre[k - near_before] : 0.0F;
  }

  TILEWELD_DEVICE bool present() const { return source_.present(); }

  TILEWELD_DEVICE void fetch(fetched& raw, int t, bool wanted) const {
    const bits* from = address(t);
    if constexpr (Width == 1) {
      raw.run[0] = !wanted ? 0U : Dense ? __ldcs(from) : *from;
    } else {
      // As a stream, so that the spectra stay in the caches.
      const uint4 loaded = wanted ? __ldcs(reinterpret_cast<const uint4*>(from)) : uint4{};
      raw = {{loaded.x, loaded.y, loaded.z, loaded.w}};
    }
#pragma unroll
    for (int k = -near_before; k <= near_after; ++k) {
      const int i = k < 0 ? k : Width - 1 + k;
      const bool is_read = wanted & is_filtered() & is_inside(t + i, length_);
      if (k != 0) raw.beside[near_before + k] = is_read ? from[Dense ? i : i * source_.data.stride(2)] : 0;
    }
  }

  TILEWELD_DEVICE void evaluate(float (&values)[Width], const fetched& raw, int t) const {
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = is_16_bit<T> ? widen(raw.run[i / 2], i % 2) : widen(raw.run[i % 4]);
    if (is_filtered()) filter(values, raw.beside, t);
  }

  TILEWELD_DEVICE void multiply(float (&values)[Width], const fetched& raw, int t) const {
    if (!present()) return;
    float factors[Width];
    evaluate(factors, raw, t);
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] *= factors[i];
  }

  TILEWELD_DEVICE static float widen(std::uint32_t word, int half = 0) {
    if constexpr (is_16_bit<T>) {
      return half == 0 ? arch::unpack<T>(word).x : arch::unpack<T>(word).y;
    } else {
      return __uint_as_float(word);
    }
  }

 protected:
  TILEWELD_DEVICE bool is_filtered() const { return Filtered && source_.filter.taps != nullptr; }
  TILEWELD_DEVICE bool has_tap(int k) const { return is_inside(source_.filter.left + k, source_.filter.size); }
  TILEWELD_DEVICE const float* centre_tap() const {
    const short_filter<float>& filter = source_.filter;
    return filter.taps +
           (std::size_t{channel_} * static_cast<unsigned>(filter.size) + static_cast<unsigned>(filter.left));
  }
  TILEWELD_DEVICE const bits* address(int t) const {
    return start_ + (Dense ? t : static_cast<unsigned>(t) * source_.data.stride(2));
  }
  TILEWELD_DEVICE float element(int t) const { return widen(is_inside(t, length_) ? *address(t) : 0); }

  /// Further taps read element by element, and mostly from L1: the neighbours have just loaded the same lines.
  TILEWELD_DEVICE void filter(float (&values)[Width], const std::uint32_t (&beside)[near_taps], int t) const {
    float window[near_before + Width + near_after];
#pragma unroll
    for (int i = 0; i < Width; ++i) window[near_before + i] = values[i];
#pragma unroll
    for (int k = 0; k < near_taps; ++k) {
      if (k != near_before) window[k < near_before ? k : Width - 1 + k] = widen(beside[k]);
    }
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = bias_;
#pragma unroll
    for (int k = 0; k < near_taps; ++k) {
      if (!has_tap(k - near_before)) continue;  // a zero in its place would carry a NaN past the filter's reach
#pragma unroll
      for (int i = 0; i < Width; ++i) values[i] = fmaf(taps_[k], window[i + k], values[i]);
    }

    const int first = -source_.filter.left;
    const int last = first + source_.filter.size - 1;
    if (first >= -near_before && last <= near_after) return;
#pragma unroll 1
    for (int k = first; k <= last; ++k) {
      if (k >= -near_before && k <= near_after) continue;
      const float weight = centre_tap()[k];
#pragma unroll
      for (int i = 0; i < Width; ++i) values[i] = fmaf(weight, element(t + k + i), values[i]);
    }
  }

  const operand<T>& source_;
  const bits* start_;
  int length_;
  unsigned channel_;
  float taps_[near_taps] = {};
  float bias_ = 0;
};

/// Reads runs of single elements, which start inside the row and end anywhere. Their stride in bytes fits an int.
template <class T, int Width>
class gathering_reader : run_reader<T, Width, true, false> {
  using base = run_reader<T, Width, true, false>;
  using base::near_before;
  using base::near_taps;

 public:
  struct fetched {
    std::uint32_t run[Width];
    std::uint32_t beside[near_taps];
  };

  using base::base;

  /// Past the row's ends it reads the last element again, which takes fewer instructions than to leave it out.
  TILEWELD_DEVICE void fetch(fetched& raw, int t) const {
    if (!this->present()) return;
    const auto stride = static_cast<int>(this->source_.data.stride(2) * sizeof(T));
    const auto at = [&](int position) {
      const char* address = reinterpret_cast<const char*>(this->start_) + static_cast<index_t>(position) * stride;
      return *reinterpret_cast<const typename base::bits*>(address);
    };
#pragma unroll
    for (int i = 0; i < Width; ++i) raw.run[i] = at(least(t + i, this->length_ - 1));
    if (!this->is_filtered()) return;
#pragma unroll
    for (int k = 0; k < near_taps; ++k) {
      if (k != near_before) raw.beside[k] = at(clamped(t + offset_of(k), 0, this->length_ - 1));
    }
  }

  /// What this leaves past the row's end is of no use.
  TILEWELD_DEVICE void multiply(float (&values)[Width], fetched& raw, int t) const {
    if (!this->present()) return;
    if (this->is_filtered() && (t < near_before || t + offset_of(near_taps - 1) >= this->length_)) {
#pragma unroll
      for (int i = 0; i < Width; ++i) raw.run[i] = t + i < this->length_ ? raw.run[i] : 0;
#pragma unroll
      for (int k = 0; k < near_taps; ++k) {
        if (k != near_before && !is_inside(t + offset_of(k), this->length_)) raw.beside[k] = 0;
      }
    }
    float factors[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) factors[i] = base::widen(raw.run[i]);
    if (this->is_filtered()) this->filter(factors, raw.beside, t);
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] *= factors[i];
  }

 private:
  TILEWELD_DEVICE static int offset_of(int k) { return k - near_before + (k > near_before ? Width - 1 : 0); }
};

/// Two operands, read in runs of one width. Without `UsesB`, the second is absent.
template <class T, int Width, bool Filtered, bool UsesB>
struct run_pair {
  static constexpr int width = Width;
  using reader = run_reader<T, Width, Filtered>;
  using fetched = typename reader::fetched[2];
  reader a;
  reader b;
  int starts;     // of whole runs
  int limits[2];  // of those that are fetched

  /// Runs from position `end` on are not fetched.
  TILEWELD_DEVICE run_pair(const operand<T>& first, const operand<T>& second, const row_place& row, int end)
      : a(first, row), b(second, row), starts(greatest(row.length - (Width - 1), 0)) {
    const int limit = least(starts, end);
    limits[0] = a.present() ? limit : 0;
    limits[1] = b.present() ? limit : 0;
  }

  TILEWELD_DEVICE bool is_whole(int t) const { return is_inside(t, starts); }

  TILEWELD_DEVICE void fetch(fetched& raw, int t) const {
    a.fetch(raw[0], t, is_inside(t, limits[0]));
    if constexpr (UsesB) b.fetch(raw[1], t, is_inside(t, limits[1]));
  }

  TILEWELD_DEVICE void multiply_by_b(float (&values)[Width], const typename reader::fetched& raw, int t) const {
    if constexpr (UsesB) b.multiply(values, raw, t);
  }

  TILEWELD_DEVICE void evaluate_product(float (&values)[Width], const fetched& raw, int t) const {
    a.evaluate(values, raw[0], t);
    multiply_by_b(values, raw[1], t);
  }
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
