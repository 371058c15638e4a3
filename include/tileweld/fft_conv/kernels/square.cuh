// A complex 16 x 16 matrix in fp16, held by one warp: what the tensor cores' transform is made of.
#pragma once

#include <tileweld/arch/mma.cuh>
#include <tileweld/fft_conv/kernels/dft.cuh>
#include <tileweld/fft_conv/kernels/half_shape.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

TILEWELD_DEVICE __half2 as_halves(std::uint32_t word) { return reinterpret_cast<const __half2&>(word); }
TILEWELD_DEVICE std::uint32_t as_word(const __half2& halves) { return reinterpret_cast<const std::uint32_t&>(halves); }

/// Real or imaginary parts, as an A operand of arch::mma: word i + 2 j lies in the 8 x 8 quarter (i, j).
struct plane {
  std::uint32_t words[4];

  /// The row and the column of the `half`-th element of a lane's word.
  TILEWELD_DEVICE static int row(int lane, int word) { return lane / 4 + word % 2 * 8; }
  TILEWELD_DEVICE static int column(int lane, int word, int half) { return lane % 4 * 2 + word / 2 * 8 + half; }

  TILEWELD_DEVICE plane operator-() const {
    constexpr std::uint32_t signs = 0x80008000U;
    return {{words[0] ^ signs, words[1] ^ signs, words[2] ^ signs, words[3] ^ signs}};
  }

  TILEWELD_DEVICE plane operator+(const plane& other) const {
    plane sum;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.words[i] = as_word(__hadd2(as_halves(words[i]), as_halves(other.words[i])));
    return sum;
  }
  TILEWELD_DEVICE plane operator-(const plane& other) const { return *this + -other; }

  TILEWELD_DEVICE plane transposed() const {
    plane result = quarters<true>();
#pragma unroll
    for (std::uint32_t& word : result.words) word = arch::transpose_matrix(word);
    return result;
  }

  /// Lane l names the shared address of the l / 16-th eight halves of row l % 16.
  template <bool Transpose>
  TILEWELD_DEVICE static plane load(std::uint32_t address) {
    plane loaded;
    arch::load_matrices<Transpose>(loaded.words, address);
    return loaded.quarters<Transpose>();
  }

  template <bool Transpose>
  TILEWELD_DEVICE void store(std::uint32_t address) const {
    const plane stored = quarters<Transpose>();
    if constexpr (arch::has_sm90a) {
      arch::store_matrices<Transpose>(address, stored.words);
    } else {
      const int lane = arch::lane_index();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto* to =
            static_cast<std::uint32_t*>(__cvta_shared_to_generic(__shfl_sync(all_lanes, address, 8 * i + lane / 4)));
        to[lane % 4] = Transpose ? arch::transpose_matrix(stored.words[i]) : stored.words[i];
      }
    }
  }

  /// Transposed, the quarters are in the order of two B operands.
  template <bool Transpose>
  TILEWELD_DEVICE plane quarters() const {
    return {{words[0], words[Transpose ? 2 : 1], words[Transpose ? 1 : 2], words[3]}};
  }
};

/// The index that lies at `place` along a side of a square. It gives a lane's columns neighbouring indices.
TILEWELD_HOST_DEVICE constexpr int index_at(int place) { return place % 8 / 2 * 4 + place / 8 * 2 + place % 2; }

/// Float sums of a real 16 x 16 product: `columns[j]` is arch::mma's sum for columns 8 j to 8 j + 7.
struct plane_sums {
  float columns[2][4] = {};

  /// Adds a times the transpose of b.
  TILEWELD_DEVICE plane_sums& add(const plane& a, const plane& b) {
#pragma unroll
    for (int j = 0; j < 2; ++j) arch::mma<__half>(columns[j], a.words, b.words[j], b.words[j + 2]);
    return *this;
  }

  TILEWELD_DEVICE plane rounded() const {
    plane result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.words[i] = arch::pack<__half>(columns[i / 2][i % 2 * 2], columns[i / 2][i % 2 * 2 + 1]);
    return result;
  }
};

struct square {
  /// In shared memory, a row's imaginary parts follow its real parts.
  static constexpr int imaginary_offset = square_side * sizeof(__half);

  plane re;
  plane im;

  /// The matrix whose entries are `entry(row, column)`.
  template <class Entry>
  TILEWELD_DEVICE static square of(int lane, const Entry& entry) {
    square made;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const complex low = entry(plane::row(lane, i), plane::column(lane, i, 0));
      const complex high = entry(plane::row(lane, i), plane::column(lane, i, 1));
      made.re.words[i] = arch::pack<__half>(low.re, high.re);
      made.im.words[i] = arch::pack<__half>(low.im, high.im);
    }
    return made;
  }

  template <bool Transpose>
  TILEWELD_DEVICE static square load(std::uint32_t address) {
    return {plane::load<Transpose>(address), plane::load<Transpose>(address + imaginary_offset)};
  }

  template <bool Transpose>
  TILEWELD_DEVICE void store(std::uint32_t address) const {
    re.store<Transpose>(address);
    im.store<Transpose>(address + imaginary_offset);
  }

  TILEWELD_DEVICE square with_quarters_transposed() const { return {re.quarters<true>(), im.quarters<true>()}; }

  /// Entry by entry: times w, or backward, times its conjugate.
  template <direction Way>
  TILEWELD_DEVICE square times(const square& w) const {
    square result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 x_re = as_halves(re.words[i]);
      const __half2 x_im = as_halves(im.words[i]);
      const __half2 w_re = as_halves(w.re.words[i]);
      const __half2 w_im = Way == forward ? as_halves(w.im.words[i]) : __hneg2(as_halves(w.im.words[i]));
      result.re.words[i] = as_word(__hfma2(x_re, w_re, __hmul2(__hneg2(x_im), w_im)));
      result.im.words[i] = as_word(__hfma2(x_im, w_re, __hmul2(x_re, w_im)));
    }
    return result;
  }
};

/// A square in global memory, in the order of the lanes' registers. No kernel that reads one writes it.
struct stored_square {
  uint4 planes[2][warp_size];

  TILEWELD_DEVICE square load(int lane) const {
    const uint4 re = planes[0][lane];
    const uint4 im = planes[1][lane];
    return {{{re.x, re.y, re.z, re.w}}, {{im.x, im.y, im.z, im.w}}};
  }

  TILEWELD_DEVICE void store(int lane, const square& value) {
    const auto joined = [](const plane& x) { return uint4{x.words[0], x.words[1], x.words[2], x.words[3]}; };
    planes[0][lane] = joined(value.re);
    planes[1][lane] = joined(value.im);
  }
};

// Products with a matrix F that serves many squares; backward, with its conjugate. They negate x, where negating F
// would hold more registers.

/// F times the transpose of x.
template <direction Way>
TILEWELD_DEVICE square product_from_left(const square& f, const square& x) {
  return {plane_sums().add(f.re, x.re).add(f.im, Way == forward ? -x.im : x.im).rounded(),
          plane_sums().add(f.re, x.im).add(f.im, Way == forward ? x.re : -x.re).rounded()};
}

/// x times the transpose of F.
template <direction Way>
TILEWELD_DEVICE square product_from_right(const square& x, const square& f) {
  return {plane_sums().add(x.re, f.re).add(Way == forward ? -x.im : x.im, f.im).rounded(),
          plane_sums().add(x.im, f.re).add(Way == forward ? x.re : -x.re, f.im).rounded()};
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
