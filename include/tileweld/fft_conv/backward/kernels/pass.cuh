// What the transforms do with each row's spectrum in training: besides a filter's, it meets one that is kept for it.
//
// The roots of x^N - i lie on the unit circle, so a conjugate spectrum is that of the reversed row. It turns a
// convolution into a correlation, whose lags from 0 on come back as the real parts.
#pragma once

#include <tileweld/fft_conv/kernels/plain.cuh>
#include <tileweld/fft_conv/kernels/warp_transform.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// Between a row's spectrum v and the kept one. Those that are `reversed` take the conjugate.
enum class exchange {
  none,
  store,         // kept = scale v
  add_reversed,  // kept += scale v
  correlate,     // kept = v times the partner, reversed
  load,          // v = scale times the sum of some kept ones, in the place of an input
  load_reversed,
};

/// The `Filters` of the fused kernels, as `float_filters` is: the exchange, and then a filter if there is one.
template <class T>
struct pass {
  using real = sum_t<T>;
  using point = basic_complex<real>;

  static constexpr int short_segment_threads = 512;

  exchange what = exchange::none;
  real scale = 1;
  point* kept = nullptr;
  index_t kept_pitch = 0;           // from one row's spectrum to the next
  const point* partners = nullptr;  // of `correlate`, laid out as the kept spectra
  int terms = 1;                    // of `load`
  index_t term_pitch = 0;
  int batch = 1;
  filter_bank<point, real> spectra{};  // without skips; empty for no filter
  real filter_sign = 1;                // of its imaginary parts: -1 reverses it
  const real* late_skips = nullptr;
  bool has_output = false;
  launched_call<T> second{};  // takes the result too, if it has rows

  TILEWELD_HOST_DEVICE bool splits() const { return what < exchange::load; }
  TILEWELD_HOST_DEVICE bool merges() const { return has_output; }

  /// It finds its spectra only when it needs them, which keeps their addresses out of the transforms' registers.
  struct step {
    const pass& all;
    row_place row;

    TILEWELD_DEVICE bool splits() const { return all.splits(); }
    TILEWELD_DEVICE bool merges() const { return all.merges(); }

    /// Points k to k + Width - 1 have their places from `first + k Lines` on.
    template <int Lines, int Width = 2, int Count>
    TILEWELD_DEVICE void apply(point (&v)[Count], int first) const {
      using run = tile::vector<point, Width>;
      const auto for_each = [&](const point* spectrum, const auto& update) {
#pragma unroll
        for (int k = 0; k < Count; k += Width)
          update(*reinterpret_cast<run*>(const_cast<point*>(spectrum) + first + k * Lines), v + k);
      };
      const auto times = [](point z, real re, real im) { return point{z.re * re, z.im * im}; };
      if (!splits()) {
        const real im = all.what == exchange::load ? all.scale : -all.scale;
#pragma unroll
        for (int k = 0; k < Count; ++k) v[k] = {};
#pragma unroll 1
        for (int term = 0; term < all.terms; ++term) {
          for_each(all.kept_of(row) + term * all.term_pitch, [&](const run other, point* own) {
#pragma unroll
            for (int i = 0; i < Width; ++i) own[i] = own[i] + times(other.items[i], all.scale, im);
          });
        }
        return;
      }
      // Past the last row there is nothing to keep.
      if (all.what != exchange::none && row.extent > 0) {
        const real im = all.what == exchange::store ? all.scale : -all.scale;
        const point* partners = all.what == exchange::correlate ? all.partners : all.kept;
        for_each(all.kept_of(row), [&](run& place, const point* own) {
          run other =
              all.what == exchange::store ? run{} : *reinterpret_cast<const run*>(partners + (place.items - all.kept));
#pragma unroll
          for (int i = 0; i < Width; ++i) {
            other.items[i] = all.what == exchange::correlate ? own[i] * times(other.items[i], 1, -1)
                                                             : other.items[i] + times(own[i], all.scale, im);
          }
          place = other;
        });
      }
      if (all.spectra.items == nullptr) return;
      for_each(all.spectra.of(row), [&](const run other, point* own) {
#pragma unroll
        for (int i = 0; i < Width; ++i) own[i] = own[i] * times(other.items[i], 1, all.filter_sign);
      });
    }
  };

  template <bool Streaming>
  TILEWELD_DEVICE step step_of(const row_place& row) const {
    return {*this, row};
  }

  TILEWELD_DEVICE point* kept_of(const row_place& row) const {
    return kept + (index_t{batch} * row.channel + row.sample) * kept_pitch;
  }

  template <class Prefetch>
  TILEWELD_DEVICE void for_each_new_spectrum(const row_place& row, const Prefetch& prefetch) const {
    if (spectra.items != nullptr && row.sample == 0) prefetch(spectra.of(row));
    if (what == exchange::correlate) prefetch(partners + (kept_of(row) - kept));
  }

  template <class Store>
  TILEWELD_DEVICE void for_each_output(const launched_call<T>& x, const Store& store) const {
#pragma unroll 1
    for (int i = 0; i < (second.row_count > 0 ? 2 : 1); ++i) store(i == 0 ? x : second);
  }
};

/// The step of a pass in double, a point for each thread, between the plain transforms of some rows.
template <class Real>
__global__ void plain_exchange_kernel(const launched_call<Real> x, const pass<Real> work, basic_complex<Real>* scratch,
                                      index_t first_row, index_t rows, int points) {
  for_each_index(rows * points, [&](index_t i) {
    const row_place row(x, static_cast<unsigned>(first_row + i / points));
    basic_complex<Real> v[] = {work.splits() ? scratch[i] : basic_complex<Real>{}};
    work.template step_of<false>(row).template apply<1, 1>(v, static_cast<int>(i % points));
    scratch[i] = v[0];
  });
}

/// The spectra that one launch of `sum_spectra_kernel` adds up.
inline constexpr int summed_spectra = 64;

/// Each filter has `rows` neighbouring spectra, of which every `step`-th still counts. Each run of those is added into
/// its first.
template <class Real>
__global__ void sum_spectra_kernel(basic_complex<Real>* spectra, index_t filters, index_t rows, index_t step,
                                   int points) {
  const index_t runs = ceil_div(rows, step * summed_spectra);
  for_each_index(filters * runs * points, [&](index_t i) {
    const index_t run = i / points;
    const index_t first = run % runs * step * summed_spectra;
    basic_complex<Real>* to = spectra + (run / runs * rows + first) * points + (i - run * points);
    const auto count = static_cast<int>(least<index_t>(ceil_div(rows - first, step), summed_spectra));
    basic_complex<Real> sum{};
#pragma unroll 8
    for (int term = 0; term < count; ++term) sum = sum + to[term * step * points];
    *to = sum;
  });
}

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
