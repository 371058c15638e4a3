// Where the transform in float adds the skip connection.
//
// A skip is an impulse, so it costs nothing as a constant in the spectrum. But there it makes rounding noise in
// proportion to its size, all along the row. One that outweighs its filter is therefore added late, to the result.
#pragma once

#include <tileweld/fft_conv/dft.cuh>
#include <tileweld/fft_conv/rows.cuh>
#include <tileweld/tile/fragment.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

/// A channel's skip is in one of the two places, and the other holds 0. Without skips both are null.
struct float_filters {
  filter_bank<complex> spectra;  // with their skips, both scaled by 1 / points
  const float* late_skips;
};

inline constexpr int place_skips_threads = warp_size * warp_size;

/// A block finds one filter's norm, in a fixed order, and places the skips of that filter's channels.
template <class Real>
__global__ void __launch_bounds__(place_skips_threads)
    place_skips_kernel(Real* in_spectra, Real* late, const Real* skips, const any_view<2> filter, int group_channels,
                       Real scale) {
  __shared__ double warp_squares[warp_size];
  double squares = 0;
  for (index_t k = threadIdx.x; k < filter.extent(1); k += place_skips_threads) {
    const auto tap = filter.load<double>(blockIdx.x, k);
    squares += tap * tap;
  }
  squares = tile::sum_over_lanes(squares);
  if (arch::lane_index() == 0) warp_squares[threadIdx.x / warp_size] = squares;
  __syncthreads();
  squares = tile::sum_over_lanes(warp_squares[arch::lane_index()]);
  for (index_t i = threadIdx.x; i < group_channels; i += place_skips_threads) {
    const index_t channel = index_t{group_channels} * blockIdx.x + i;
    const Real skip = skips[channel];
    const bool is_late = static_cast<double>(skip) * skip > squares;
    in_spectra[channel] = is_late ? 0 : skip * scale;
    late[channel] = is_late ? skip : 0;
  }
}

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
