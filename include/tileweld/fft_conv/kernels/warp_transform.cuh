// The inner convolution in float: one warp, 1024 points, 32 in the registers of each lane.
#pragma once

#include <tileweld/fft_conv/kernels/lines.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Lines of any kind, moved by columns.
template <class Store>
struct columns_of {
  Store store;

  template <int Lines>
  TILEWELD_DEVICE void read_column(complex (&column)[Lines], int first, int index) const {
#pragma unroll
    for (int n = 0; n < Lines; ++n) column[n] = store.template read<1>(first + n, index).points[0];
  }

  template <int Lines>
  TILEWELD_DEVICE void write_column(const complex (&column)[Lines], int first, int index) const {
#pragma unroll
    for (int n = 0; n < Lines; ++n) store.template write<1>(first + n, index, {column[n]});
  }
};

/// A step is what happens to a spectrum between its split and its merge, and says which of the two it needs. It gets a
/// lane's points, of which k and k + 1 have their place in a stored spectrum at `first + k Lines`.
///
/// This one multiplies by `spectrum` + `constant`. A `Streaming` spectrum is the first to be evicted, so that it
/// displaces no scratch from L2.
template <bool Streaming = false>
struct multiply_step {
  const complex* spectrum;
  float constant;

  TILEWELD_DEVICE static constexpr bool splits() { return true; }
  TILEWELD_DEVICE static constexpr bool merges() { return true; }

  template <int Lines>
  TILEWELD_DEVICE void apply(complex (&v)[line_points], int first) const {
#pragma unroll
    for (int k = 0; k < line_points; k += 2) {
      const auto* from = reinterpret_cast<const float4*>(spectrum + first + k * Lines);
      const float4 pair = Streaming ? __ldcs(from) : *from;
      v[k] = v[k] * complex{pair.x + constant, pair.y};
      v[k + 1] = v[k + 1] * complex{pair.z + constant, pair.w};
    }
  }
};

struct store_step {
  complex* spectrum;
  float scale;

  TILEWELD_DEVICE static constexpr bool splits() { return true; }
  TILEWELD_DEVICE static constexpr bool merges() { return false; }

  template <int Lines>
  TILEWELD_DEVICE void apply(complex (&v)[line_points], int first) const {
#pragma unroll
    for (int k = 0; k < line_points; ++k) spectrum[first + spectrum_index(0, k, Lines)] = v[k] * scale;
  }
};

/// A warp's 32 lines form 32 / Lines segments, each a polynomial modulo x^(32 Lines) - cis(angle).
///
///   a lane holds a column --split by Lines--> transpose --> a lane holds a line --split by 32--> spectrum
///
/// and the same way back. The transposes go through `tile`. `angle` is that of the segment that the lane's own line
/// lies in. With `Real`, the segment is a whole row of reals, whose first line keeps its imaginary parts behind them.
///
/// All columns of a segment meet the same roots, so each lane makes one of each kind, for two tables in the padding of
/// the segment's lines: the twists in the first half of them, and the split's factors in the second.
template <int Lines, bool Real>
class float_warp {
 public:
  TILEWELD_DEVICE float_warp(lines tile, float angle)
      : tile_(tile), angle_(angle), lane_(arch::fresh_thread_index() % warp_size) {
    if constexpr (!Real) {
      const int entry = lane_ % Lines;
      const lines pair = tile + (lane_ - entry + entry / 2);
      pair.at<complex>(0, line_points + entry % 2) = tabled_twist<Lines>(entry, angle);
      pair.at<complex>(Lines / 2, line_points + entry % 2) = tabled_factor(entry, angle);
    }
  }

  /// Takes the lines behind `columns` through a step, and multiplies them by 32 Lines. The lane's segment starts at
  /// point `start` of its row.
  template <class Columns, class Step>
  TILEWELD_DEVICE void convolve(const Columns& columns, const Step& step, int start) {
    if (step.splits()) {
      split(columns);
    } else {
#pragma unroll
      for (int k = 0; k < line_points; ++k) v_[k] = {};  // undefined, they would hold registers throughout a kernel
    }
    step.template apply<Lines>(v_, start + spectrum_index(lane_ % Lines, 0, Lines));
    if (step.merges()) merge(columns);
  }

 private:
  template <class Source>
  TILEWELD_DEVICE void split(const Source& source) {
    // Unrolled, short segments would overflow the instruction cache.
#pragma unroll 1
    for (int first = 0; first < line_points; first += Lines) {
      complex column[Lines];
      source.read_column(column, first, lane_);
      __syncwarp();  // for the tables, or because complex points will lie over other lanes' reals
      if constexpr (Real) {
        split_real(column);
      } else {
        complex factors[Lines / 2];
        read_table(factors, first + Lines / 2);
        transform<forward, Lines>(column, &factors[0]);
      }
      columns_of<lines>{tile_}.write_column(column, first, lane_);
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < line_points; n += 2) {
      const complex_run<2> pair = tile_.read<2>(lane_, n / 2);
      v_[n] = pair.points[0];
      v_[n + 1] = pair.points[1];
    }
    transform<forward, line_points>(v_, child_angle(angle_, lane_ % Lines, Lines));
  }

  /// Undoes `split`, but for a factor of 32 Lines. It is a plain inverse transform and then one twist, rather than the
  /// splits undone in turn: a factor ahead of a butterfly fuses into it, and a factor behind it does not.
  template <class Sink>
  TILEWELD_DEVICE void merge(const Sink& sink) {
    transform<inverse, line_points>(v_);
#pragma unroll
    for (int n = 0; n < line_points; n += 2) tile_.write<2>(lane_, n / 2, {v_[n], v_[n + 1]});
    __syncwarp();
    const float offset = static_cast<float>(lane_) / line_points;
#pragma unroll 1
    for (int first = 0; first < line_points; first += Lines) {
      const complex scale = root<inverse, Lines>(angle_of(first) * offset);
      complex column[Lines];
      columns_of<lines>{tile_}.read_column(column, first, lane_);
      if constexpr (Real) {
        merge_real(column, offset, scale);
        __syncwarp();  // a lane's reals lie over other lanes' points
        tile_.at<float>(0, line_points + lane_) = column[0].im;
      } else {
        transform<inverse, Lines>(column, offset, scale);
        complex twists[Lines];
        read_table(twists, first);
#pragma unroll
        for (int n = 1; n < Lines; ++n) column[n] = column[n] * twists[n];
      }
      sink.write_column(column, first, lane_);
    }
  }

  template <int Count>
  TILEWELD_DEVICE void read_table(complex (&table)[Count], int first) const {
#pragma unroll
    for (int n = 0; n < Count; n += 2) {
      const complex_run<2> pair = tile_.read<2>(first + n / 2, line_points / 2);
      table[n] = pair.points[0];
      table[n + 1] = pair.points[1];
    }
  }

  TILEWELD_DEVICE float angle_of(int line) const {
    return Lines == line_points ? angle_ : __shfl_sync(all_lanes, angle_, line);
  }

  lines tile_;
  float angle_;
  int lane_;
  complex v_[line_points];
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
