// The convolution of rows that fit one block's shared memory, and its public form.
#pragma once

#include <tileweld/fft_conv/kernels/passes.cuh>
#include <tileweld/fft_conv/kernels/taps.cuh>
#include <tileweld/fft_conv/kernels/warp_transform.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Whether rows are warps' own from end to end, with no outer pass and no barrier.
template <int Lines, class Radices>
inline constexpr bool is_row_per_warp = Lines == line_points && std::is_same_v<Radices, radices<1>>;

/// The block holds `rows` rows of reals, each of `radix` segments of `Lines` lines, and has a thread for each line.
/// `Radices` lists what `radix` may be. Steps are those of the thread's own row.
template <int Lines, class Radices>
class block_rows {
  static constexpr bool row_per_warp = is_row_per_warp<Lines, Radices>;

 public:
  TILEWELD_DEVICE block_rows(lines tile, int rows, int radix, int rank_in_row)
      : tile_(tile),
        own_(tile + static_cast<int>(threadIdx.x / warp_size * warp_size)),
        rows_(rows),
        radix_(radix),
        segment_(row_per_warp ? 0 : rank_in_row / Lines),
        warp_(own_, row_per_warp ? row_angle : child_angle(row_angle, segment_, radix)) {}

  /// It starts with a barrier. A step that merges leaves the rows as reals, times their length, before another.
  /// `before_last_pass` may read `imaginary_part`, if it then synchronises.
  template <class Step, class BeforeLastPass>
  TILEWELD_DEVICE void convolve(const Step& step, const BeforeLastPass& before_last_pass) {
    if (step.splits()) split();
    warp_.convolve(columns{own_}, step, segment_start());
    if (!step.merges()) return;
    synchronize();
    before_last_pass();
    if constexpr (!row_per_warp) {
      real_pass<inverse, Radices>(tile_, rows_, radix_, Lines);
      synchronize();
    }
  }

  template <class Step>
  TILEWELD_DEVICE void convolve(const Step& step) {
    convolve(step, [] {});
  }

  /// Of one of a row's first points, for which there are threads. The last pass would add up that of each segment.
  TILEWELD_DEVICE float imaginary_part(lines row, int point) const {
    if constexpr (row_per_warp) return row.at<float>(0, line_points + point);
    float sum = 0;
#pragma unroll 1
    for (int segment = 0; segment < radix_; ++segment) sum += (row + segment * Lines).point(point)->im;
    return sum;
  }

  TILEWELD_DEVICE int segment_start() const { return segment_ * Lines * line_points; }
  TILEWELD_DEVICE static void synchronize() { row_per_warp ? __syncwarp() : __syncthreads(); }

 private:
  using columns = columns_of<std::conditional_t<row_per_warp, real_lines, lines>>;

  TILEWELD_DEVICE void split() const {
    synchronize();
    if constexpr (!row_per_warp) {
      real_pass<forward, Radices>(tile_, rows_, radix_, Lines);
      synchronize();
    }
  }

  lines tile_;
  lines own_;  // the warp's
  int rows_;
  int radix_;
  int segment_;
  float_warp<Lines, row_per_warp> warp_;
};

template <int... Radices>
constexpr bool is_one_of(int radix, radices<Radices...> /*choices*/) {
  return ((radix == Radices) || ...);
}

}  // namespace detail::fft_conv

/// A causal convolution of up to `Points` samples by one block, in float. All of a one-dimensional block of `threads`
/// threads call each member together. `Points` is 1024 times 1, 2, 3, 4, 5, 6, 8, 10, 12 or 16. Filters of up to 128
/// taps are applied directly, so that an output depends only on the inputs within their reach.
template <int Points>
class block_fft_conv {
  static constexpr int radix = Points / detail::fft_conv::warp_points;
  static constexpr int direct_taps = detail::fft_conv::max_direct_taps;
  static constexpr int present_tap = detail::fft_conv::direct_reach::margin + direct_taps;
  static_assert(Points % detail::fft_conv::warp_points == 0 &&
                    (radix == 1 || detail::fft_conv::is_one_of(radix, detail::fft_conv::first_radices{})),
                "Points must be 1024 times 1, 2, 3, 4, 5, 6, 8, 10, 12 or 16");

 public:
  static constexpr int points = Points;
  static constexpr int threads = Points / detail::fft_conv::line_points;

  /// Goes in shared memory. It takes a barrier before it is used for anything else.
  class alignas(16) storage {
    friend class block_fft_conv;
    float floats_[detail::fft_conv::shared_bytes_for(Points) / sizeof(float)];
  };

  /// A prepared filter, in global or shared memory.
  class alignas(16) spectrum {
    friend class block_fft_conv;
    union {
      detail::fft_conv::complex points[Points];
      float table[present_tap + 1];  // tap k is at present_tap - k
    } form_;
    int taps_;
  };

  TILEWELD_DEVICE explicit block_fft_conv(storage& shared) : tile_{shared.floats_} {}

  /// Prepares the filter whose tap k is `tap(k)`, for k below `taps`. This block may use it at once.
  template <class Tap>
  TILEWELD_DEVICE void prepare(spectrum& filter, int taps, const Tap& tap) const {
    if (taps <= direct_taps) {
      for (int k = static_cast<int>(threadIdx.x); k < taps; k += threads)
        filter.form_.table[present_tap - k] = static_cast<float>(tap(k));
    } else {
      rows row(tile_, 1, radix, static_cast<int>(threadIdx.x));
      fill(taps, tap);
      row.convolve(detail::fft_conv::store_step{filter.form_.points, 1.0F / Points});
    }
    if (threadIdx.x == 0) filter.taps_ = detail::greatest(taps, 0);
    __syncthreads();
  }

  /// Calls `store(t, sum over k of tap(k) load(t - k))` for each t below `length`, which is at most `Points`.
  /// Neighbouring threads take neighbouring t, and all loads come before the first store.
  template <class Load, class Store>
  TILEWELD_DEVICE void convolve(const spectrum& filter, int length, const Load& load, const Store& store) const {
    const int taps = filter.taps_;
    fill(length, load);
    if (taps <= direct_taps) {
      convolve_directly(filter.form_.table + detail::fft_conv::direct_reach::margin, taps);
    } else {
      rows(tile_, 1, radix, static_cast<int>(threadIdx.x))
          .convolve(detail::fft_conv::multiply_step<>{filter.form_.points, 0.0F});
    }
    for_each_position([&](int t) {
      if (t < length) store(t, *tile_.real(t));
    });
  }

 private:
  using rows = detail::fft_conv::block_rows<detail::fft_conv::line_points, detail::fft_conv::radices<radix>>;

  template <class F>
  TILEWELD_DEVICE static void for_each_position(const F& f) {
#pragma unroll 8
    for (int i = 0; i < Points / threads; ++i) f(i * threads + static_cast<int>(threadIdx.x));
  }

  template <class Load>
  TILEWELD_DEVICE void fill(int length, const Load& load) const {
    for_each_position([&](int t) { *tile_.real(t) = t < length ? static_cast<float>(load(t)) : 0.0F; });
  }

  /// A thread sums one line of the tile, in place, between two barriers.
  TILEWELD_DEVICE void convolve_directly(const float* table, int taps) const {
    const int first = static_cast<int>(threadIdx.x) * detail::fft_conv::line_points;
    float sums[detail::fft_conv::line_points] = {};
    __syncthreads();
    detail::fft_conv::add_taps(sums, table, direct_taps + 1 - taps, direct_taps + 1, [&](auto& run, int c) {
      const int t = first + c - direct_taps;
      for (float& input : run) input = 0;
      if (detail::is_inside(t, Points)) detail::tile::load_vector(run, tile_.real(t));
    });
    __syncthreads();
    detail::tile::store_vector(tile_.real(first), sums);
    __syncthreads();
  }

  detail::fft_conv::lines tile_;
};

TILEWELD_END_NAMESPACE
