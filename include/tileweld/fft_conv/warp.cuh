// The inner convolution in float: one warp, 1024 points, 32 in the registers of each lane.
#pragma once

#include <tileweld/fft_conv/lines.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

/// A warp's 32 lines form 32 / Lines segments, each a polynomial modulo x^(32 Lines) - cis(angle).
///
///   a lane holds a column --split by Lines--> transpose --> a lane holds a line --split by 32--> spectrum
///
/// and the same way back. The transposes go through `tile`. `angle` and `spectrum` are those of the segment that the
/// lane's own line lies in. With `Real`, the segment is a whole row of reals.
template <int Lines, bool Real>
class float_warp {
 public:
  TILEWELD_DEVICE float_warp(lines tile, float angle) : tile_(tile), angle_(angle), lane_(arch::fresh_thread_index() % warp_size) {}

  template <class Source>
  TILEWELD_DEVICE void read(const Source& source) {
#pragma unroll
    for (int n = 0; n < line_points; ++n) v_[n] = source.template read<1>(n, lane_).points[0];
  }

  template <class Sink>
  TILEWELD_DEVICE void write(const Sink& sink) const {
    if constexpr (!std::is_same_v<Sink, lines>) __syncwarp();  // a lane's reals lie over other lanes' points
#pragma unroll
    for (int n = 0; n < line_points; ++n) sink.template write<1>(n, lane_, {v_[n]});
  }

  /// Multiplies by the polynomial with the spectrum `spectrum` + `constant`, and by 32 Lines.
  TILEWELD_DEVICE void convolve(const complex* spectrum, float constant) {
    split();
#pragma unroll
    for (int k = 0; k < line_points; k += 2) {
      const auto pair = *reinterpret_cast<const complex_run<2>*>(spectrum + spectrum_index(lane_ % Lines, k, Lines));
      v_[k] = v_[k] * complex{pair.points[0].re + constant, pair.points[0].im};
      v_[k + 1] = v_[k + 1] * complex{pair.points[1].re + constant, pair.points[1].im};
    }
    merge();
  }

  TILEWELD_DEVICE void write_spectrum(complex* spectrum, float scale) {
    split();
#pragma unroll
    for (int k = 0; k < line_points; ++k) spectrum[spectrum_index(lane_ % Lines, k, Lines)] = {v_[k].re * scale, v_[k].im * scale};
  }

 private:
  TILEWELD_DEVICE float angle_of(int line) const { return Lines == line_points ? angle_ : __shfl_sync(all_lanes, angle_, line); }

  TILEWELD_DEVICE void split() {
    if constexpr (Real) {
      split_real(v_);
      __syncwarp();  // the complex points will lie over other lanes' reals
    } else {
#pragma unroll
      for (int first = 0; first < line_points; first += Lines) transform<forward, Lines>(v_ + first, angle_of(first));
    }
    write(tile_);
    __syncwarp();
#pragma unroll
    for (int n = 0; n < line_points; n += 2) {
      const complex_run<2> pair = tile_.read<2>(lane_, n / 2);
      v_[n] = pair.points[0];
      v_[n + 1] = pair.points[1];
    }
    transform<forward, line_points>(v_, child_angle(angle_, lane_ % Lines, Lines));
  }

  /// A plain inverse transform and then one twist, rather than the splits undone in turn: a factor ahead of a butterfly
  /// fuses into it, and a factor behind it does not.
  TILEWELD_DEVICE void merge() {
    transform<backward, line_points>(v_);
#pragma unroll
    for (int n = 0; n < line_points; n += 2) tile_.write<2>(lane_, n / 2, {v_[n], v_[n + 1]});
    __syncwarp();
    read(tile_);
    const float offset = static_cast<float>(lane_) / line_points;
#pragma unroll
    for (int first = 0; first < line_points; first += Lines) {
      const float step = angle_of(first) / -Lines;
      transform<backward, Lines>(v_ + first, offset);
      twist<Lines>(v_ + first, step * offset, step);
    }
  }

  lines tile_;
  float angle_;
  int lane_;
  complex v_[line_points];
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
