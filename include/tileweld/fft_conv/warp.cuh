// Which inner convolution serves an element type.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/fft_conv/warp_float.cuh>
#include <tileweld/fft_conv/warp_half.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

template <class T>
TILEWELD_HOST_DEVICE constexpr bool uses_tensor_cores(int segment_lines) {
  return is_16_bit<T> && segment_lines == line_points;
}

template <class T, int Lines, bool Real>
using warp_for = std::conditional_t<uses_tensor_cores<T>(Lines), half_warp<Real>, float_warp<Lines, Real>>;

/// Brings float spectra into the form that T's inner convolution reads, a warp for each segment.
template <class T>
__global__ void compress_kernel(complex* spectra, index_t segments) {
  if constexpr (is_16_bit<T> && arch::has_sm80) {
    for_each_index(segments * warp_size, [&](index_t i) { half_spectrum::compress(spectra + i / warp_size * warp_points); });
  }
}

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
