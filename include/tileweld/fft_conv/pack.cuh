// The kernels that turn filters into spectra or tables of taps. Those of the transform in fp16 are in
// kernels/half_pack.cuh.
#pragma once

#include <tileweld/fft_conv/kernels/plain.cuh>
#include <tileweld/fft_conv/kernels/skips.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Tap `lead + j` goes to x^j. Modulo x^N - i, the taps of the future, with j below 0, go to -i x^(N + j).
template <class Real>
__global__ void wrap_filter_kernel(basic_complex<Real>* spectra, const any_view<2> filter, index_t lead, int length,
                                   const transform_form form) {
  const int points = form.points;
  for_each_index(filter.extent(0) * points, [&](index_t i) {
    const auto tap = [&](index_t j) {
      const bool used = j > -length && j < length && lead + j >= 0 && lead + j < filter.extent(1);
      return used ? filter.load<Real>(i / points, lead + j) : 0;
    };
    const auto t = static_cast<int>(i % points);
    spectra[i] = basic_complex<Real>{tap(t), -tap(t - points)} * form.weight<Real>(t, forward);
  });
}

/// Scales spectra by 1 / N. Those in double keep their order; those in float take that of the warps' segments.
template <class Real>
__global__ void arrange_spectra_kernel(basic_complex<Real>* arranged, const basic_complex<Real>* spectra,
                                       index_t filters, const transform_form form, int segment_lines) {
  for_each_index(filters * form.points, [&](index_t i) {
    const auto point = static_cast<int>(i % form.points);
    int from = point;
    int to = point;
    if constexpr (std::is_same_v<Real, float>) {
      const int line = point / line_points % segment_lines;
      from = form.place_of(point);
      to = (point / line_points - line) * line_points + spectrum_index(line, point % line_points, segment_lines);
    }
    arranged[i - point + to] = spectra[i - point + from] * (Real{1} / static_cast<Real>(form.points));
  });
}

/// Row g of `tables` is filter g backwards, from tap `last` on, with zeros outside it.
template <class Real>
__global__ void reverse_filter_kernel(Real* tables, const any_view<2> filter, index_t last, int pitch) {
  for_each_index(filter.extent(0) * pitch, [&](index_t i) {
    const index_t tap = last - i % pitch;
    tables[i] = tap >= 0 && tap < filter.extent(1) ? filter.load<Real>(i / pitch, tap) : 0;
  });
}

inline constexpr int place_skips_threads = warp_size * warp_size;

/// A block finds one filter's norm, in a fixed order, and places the skips of that filter's channels.
template <class Real>
__global__ void __launch_bounds__(place_skips_threads)
    place_skips_kernel(Real* in_spectra, Real* late, const Real* skips, const any_view<2> filter, int group_channels,
                       Real scale) {
  double squares = 0;
  for (index_t k = threadIdx.x; k < filter.extent(1); k += place_skips_threads) {
    const auto tap = filter.load<double>(blockIdx.x, k);
    squares += tap * tap;
  }
  squares = tile::sum_by_block<place_skips_threads>(squares);
  for (index_t i = threadIdx.x; i < group_channels; i += place_skips_threads) {
    const index_t channel = index_t{group_channels} * blockIdx.x + i;
    const Real skip = skips[channel];
    const bool is_late = static_cast<double>(skip) * skip > squares;
    in_spectra[channel] = is_late ? 0 : skip * scale;
    late[channel] = is_late ? skip : 0;
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
