// Where the transform in float adds the skip connection.
//
// A skip is an impulse, so it costs nothing as a constant in the spectrum. But there it makes rounding noise in
// proportion to its size, all along the row. One that outweighs its filter is therefore added late, to the result.
#pragma once

#include <tileweld/fft_conv/kernels/dft.cuh>
#include <tileweld/fft_conv/kernels/rows.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// A channel's skip is in one of the two places, and the other holds 0. Without skips both are null.
struct float_filters {
  filter_bank<complex> spectra;  // with their skips, both scaled by 1 / points
  const float* late_skips;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
