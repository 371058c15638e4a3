// The inner convolution for 16-bit data: one warp, 1024 points, as four products with scaled fp16 on the tensor cores.
#pragma once

#include <tileweld/arch/mma.cuh>
#include <tileweld/fft_conv/lines.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

/// Two complex numbers in fp16.
struct half_pair {
  std::uint32_t re, im;

  TILEWELD_DEVICE static half_pair of(complex a, complex b) { return {arch::pack<__half>(a.re, b.re), arch::pack<__half>(a.im, b.im)}; }
  TILEWELD_DEVICE static std::uint32_t negated(std::uint32_t x) { return x ^ 0x80008000U; }
  TILEWELD_DEVICE static __half2 halves(std::uint32_t x) { return reinterpret_cast<const __half2&>(x); }
  TILEWELD_DEVICE static std::uint32_t word(__half2 x) { return reinterpret_cast<const std::uint32_t&>(x); }

  /// Times w, or backward, times its conjugate.
  template <direction Way = forward>
  TILEWELD_DEVICE half_pair times(half_pair w) const {
    const __half2 w_im = Way == forward ? halves(w.im) : __hneg2(halves(w.im));
    return {word(__hfma2(halves(re), halves(w.re), __hmul2(__hneg2(halves(im)), w_im))),
            word(__hfma2(halves(im), halves(w.re), __hmul2(halves(re), w_im)))};
  }
};

/// A segment is a 32 x 32 matrix, held as 4 x 4 tiles of 8 x 8. This is the line or column behind place `place` of tile
/// `tile`. A tile keeps to one parity, which lets a product take even and odd inputs apart; the order within it keeps
/// shared memory free of bank conflicts and fills whole sectors of global memory.
TILEWELD_HOST_DEVICE constexpr int tile_place(int tile, int place) {
  return tile / 2 * 16 + 2 * (((place / 2) ^ (place % 2)) + place % 2 * 4) + tile % 2;
}

/// A lane's share of two tiles: one access.
struct alignas(16) two_tiles {
  half_pair pairs[2];
};

/// A segment's spectrum, in the order of the lanes' registers, over the start of its float form.
struct half_spectrum {
  /// 32 products with values under 2^15 must sum to no more than that.
  static constexpr int peak_exponent = -6;

  two_tiles tiles[4][2][warp_size];  // scaled to bring `peak` to 2^peak_exponent
  float peak;                        // no magnitude is larger

  /// By one warp, in place.
  TILEWELD_DEVICE static void compress(complex* spectrum) {
    const int lane = arch::lane_index();
    complex points[4][4][2];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < line_points; ++i) {
      const complex point = spectrum[spectrum_index(tile_place(i / 8, lane / 4), tile_place(i / 2 % 4, lane % 4 * 2 + i % 2), line_points)];
      points[i / 8][i / 2 % 4][i % 2] = point;
      largest = fmaxf(largest, fabsf(point.re) + fabsf(point.im));
    }
    largest = tile::max_over_lanes(largest);
    const float scale = tile::scale_to_exponent(largest, peak_exponent);
    __syncwarp();
    auto& compressed = *reinterpret_cast<half_spectrum*>(spectrum);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const complex(&pair)[2] = points[i / 4][i % 4];
      compressed.tiles[i / 4][i / 2 % 2][lane].pairs[i % 2] = half_pair::of(pair[0] * scale, pair[1] * scale);
    }
    if (lane == 0) compressed.peak = largest;
  }
};

/// The counterpart of float_warp for one segment, x[line][column]. With F the transform of 32 points:
///
///   X = ((F x) . twiddles) F        y = F* (((X . spectrum) F*) . twiddles*)
///
/// The sums of one product are the operand of the next without changing lanes, but for one transpose before the last.
/// Each F is done as a 16 x 16 product for the even inputs and one for the odd, whose sum and difference are the two
/// halves of the result. The segment is scaled by the sum of its magnitudes, which bounds every value on the way.
template <bool Real>
class half_warp {
 public:
  static constexpr int spectrum_bytes = sizeof(half_spectrum);

  TILEWELD_DEVICE half_warp(lines tile, float angle) : parked_(tile.at<parking>(0, 0)), angle_(angle) {}

  template <class Source>
  TILEWELD_DEVICE void read(const Source& source) {
    locate();
    complex_run<2> runs[4][2][2];  // by row of tiles, pair of tiles, and line
    float totals[2] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      complex_run<2>& run = runs[i / 4][i / 2 % 2][i % 2];
      run = source.template read<2>(tile_place(i / 4, pair_ + i % 2), tile_place(i / 2 % 2 * 2, row_) / 2);
#pragma unroll
      for (int k = 0; k < 2; ++k) totals[k] += Real ? fabsf(run.points[k].re) : fabsf(run.points[k].re) + fabsf(run.points[k].im);
    }
    const float scale = tile::scale_to_exponent(tile::sum_over_lanes(totals[0] + totals[1]), sum_exponent);
    unscale_ = inverse(scale);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const auto& both = runs[i / 4][i / 2 % 2];
      z_[i / 4][i % 4] = half_pair::of(both[0].points[i % 2] * scale, both[1].points[i % 2] * scale);
    }
  }

  /// Multiplies by the polynomial with the spectrum `compressed` + `constant`, and by 1024, but for the last product.
  TILEWELD_DEVICE void convolve(const complex* compressed, float constant) {
    const auto& spectrum = *reinterpret_cast<const half_spectrum*>(compressed);
    const float stored_scale = tile::scale_to_exponent(spectrum.peak, half_spectrum::peak_exponent);
    const float scale = tile::scale_to_exponent(spectrum.peak + fabsf(constant), half_spectrum::peak_exponent);
    const __half2 ratio = __float2half2_rn(scale * inverse(stored_scale));
    const __half2 offset = __float2half2_rn(scale * constant);
    unscale_ *= inverse(scale);

    split_columns();
    locate();
    const matrix plain = matrix_of([&](int tile) { return place_of(tile); }, no_shift);
    // Registers hold the roots for 16 lines and no more, so the others wait in shared memory.
#pragma unroll 1
    for (int top = 0; top < 4; top += 2) {
      half_pair z[2][4];
      half_pair twiddles[2][4];
      for_each_tile([&](int r, int c) {
        twiddles[r][c] = wave((place_of(r) + static_cast<float>(8 * top) + angle_) / warp_points, no_shift, c);
        z[r][c] = two_tiles(parked_.split[top + r][c / 2][lane_]).pairs[c % 2].times(twiddles[r][c]);
      });
      transform_lines<forward>(z, plain);
      for_each_tile([&](int r, int c) {
        const half_pair h = two_tiles(spectrum.tiles[top + r][c / 2][lane_]).pairs[c % 2];
        z[r][c] = z[r][c].times({half_pair::word(__hfma2(half_pair::halves(h.re), ratio, offset)),
                                 half_pair::word(__hmul2(half_pair::halves(h.im), ratio))});
      });
      transform_lines<backward>(z, plain);
      for_each_tile([&](int r, int c) {
        const half_pair turned = z[r][c].template times<backward>(twiddles[r][c]);
        parked_.merged[c][r][0][top / 2][lane_] = turned.re;
        parked_.merged[c][r][1][top / 2][lane_] = turned.im;
      });
    }
  }

  /// Does the last product, whose float sums go straight to `sink`.
  template <class Sink>
  TILEWELD_DEVICE void write(const Sink& sink) {
    locate();
    __syncwarp();
    for_each_tile([&](int parity, int c) {
      std::uint32_t words[4];
      arch::load_matrices<true>(words, arch::shared_address(parked_.merged[c][parity]) + lane_ * tile::vector_bytes);
      z_[parity][c] = {words[0], words[2]};
      z_[2 + parity][c] = {words[1], words[3]};
    });
    const matrix shifted = matrix_of([&](int tile) { return static_cast<float>(-output_line(tile)); }, angle_);
    const complex turned_unscale = cis(angle_ / -2) * unscale_;  // 16 lines on, the angle has added half of itself
    __syncwarp();  // lanes write where others read
#pragma unroll
    for (int c = 0; c < 4; c += 2) {
      sums halves[2][2];
      transform_columns<false>(halves[0], shifted, c);
      transform_columns<false>(halves[1], shifted, c + 1);
      for_each_tile([&](int i, int r) {
        const auto point = [&](int k) { return r < 2 ? halves[k][0].at(r, i) * unscale_ : halves[k][1].at(r - 2, i) * turned_unscale; };
        sink.template write<2>(output_line(r), tile_place(c, pair_ + i) / 2, {point(0), point(1)});
      });
    }
  }

 private:
  static constexpr int sum_exponent = 14;
  static constexpr float no_shift = -0.0F;  // adding -0 is no operation

  /// The segment after the first product, and before the last: over the warp's lines, a place for each lane.
  struct parking {
    two_tiles split[4][2][warp_size];
    std::uint32_t merged[4][2][2][2][warp_size];  // by column of tiles, parity, re or im, and half: as B operands
  };
  static_assert(sizeof(parking) <= shared_bytes_for(warp_points));

  /// Outputs 0 to 15 of a transform, from its even and from its odd inputs: each is an A operand, or two B operands.
  struct matrix {
    half_pair parities[2][4];
  };

  /// 16 x 8 complex sums: two tiles, one above the other.
  struct sums {
    float re[4] = {};
    float im[4] = {};

    TILEWELD_DEVICE complex at(int tile, int i) const { return {re[2 * tile + i], im[2 * tile + i]}; }
    TILEWELD_DEVICE half_pair rounded(int tile) const { return half_pair::of(at(tile, 0), at(tile, 1)); }

    /// Adds a b, or backward, a times the conjugate of b.
    template <direction Way, bool RealB = false>
    TILEWELD_DEVICE void add(const half_pair (&a)[4], half_pair b0, half_pair b1) {
      const std::uint32_t a_re[] = {a[0].re, a[1].re, a[2].re, a[3].re};
      const std::uint32_t a_im[] = {a[0].im, a[1].im, a[2].im, a[3].im};
      arch::mma<__half>(re, a_re, b0.re, b1.re);
      arch::mma<__half>(im, a_im, b0.re, b1.re);
      if constexpr (!RealB) {
        const std::uint32_t b_im[2][2] = {{b0.im, b1.im}, {half_pair::negated(b0.im), half_pair::negated(b1.im)}};
        arch::mma<__half>(re, a_im, b_im[Way == forward][0], b_im[Way == forward][1]);
        arch::mma<__half>(im, a_re, b_im[Way == backward][0], b_im[Way == backward][1]);
      }
    }
  };

  /// Outputs 0 to 15 and 16 to 31, where `add(sums, parity)` adds the share of the inputs of one parity.
  template <class Add>
  TILEWELD_DEVICE static void both_halves(sums (&halves)[2], const Add& add) {
    sums even;
    add(even, 0);
    halves[0] = even;
    add(halves[0], 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      halves[1].re[i] = fmaf(2.0F, even.re[i], -halves[0].re[i]);
      halves[1].im[i] = fmaf(2.0F, even.im[i], -halves[0].im[i]);
    }
  }

  /// The lane's entry for input n, in output tile `tile`, is cis(frequency(tile) (n + shift) / 32).
  template <class Frequency>
  TILEWELD_DEVICE matrix matrix_of(const Frequency& frequency, float shift) const {
    matrix made;
    for_each_tile([&](int out, int in) { made.parities[in % 2][in / 2 * 2 + out] = wave(frequency(out) / line_points, shift, in); });
    return made;
  }

  /// cis(step (n + shift)) at the lane's two columns n of a tile.
  TILEWELD_DEVICE half_pair wave(float step, float shift, int tile) const {
    const float radians = step * static_cast<float>(full_turn);
    return half_pair::of(cis_radians(radians * (place_of(tile, 0) + shift)), cis_radians(radians * (place_of(tile, 1) + shift)));
  }

  /// Transforms the 8 columns of one column of tiles.
  template <bool RealInput>
  TILEWELD_DEVICE void transform_columns(sums (&halves)[2], const matrix& shifted, int c) const {
    both_halves(halves, [&](sums& sum, int parity) { sum.template add<forward, RealInput>(shifted.parities[parity], z_[parity][c], z_[2 + parity][c]); });
  }

  TILEWELD_DEVICE void split_columns() const {
    const matrix shifted = matrix_of([&](int tile) { return place_of(tile) + angle_; }, no_shift);
    __syncwarp();  // the parked tiles lie where other lanes read
#pragma unroll
    for (int c = 0; c < 4; c += 2) {
      sums halves[2][2];
      transform_columns<Real>(halves[0], shifted, c);
      transform_columns<Real>(halves[1], shifted, c + 1);
#pragma unroll
      for (int r = 0; r < 4; ++r) parked_.split[r][c / 2][lane_] = {{halves[0][r / 2].rounded(r % 2), halves[1][r / 2].rounded(r % 2)}};
    }
  }

  /// Transforms the 16 lines of two rows of tiles.
  template <direction Way>
  TILEWELD_DEVICE static void transform_lines(half_pair (&z)[2][4], const matrix& plain) {
    const half_pair inputs[2][4] = {{z[0][0], z[1][0], z[0][2], z[1][2]}, {z[0][1], z[1][1], z[0][3], z[1][3]}};
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      sums halves[2];
      both_halves(halves, [&](sums& sum, int parity) { sum.template add<Way>(inputs[parity], plain.parities[parity][c], plain.parities[parity][2 + c]); });
#pragma unroll
      for (int i = 0; i < 4; ++i) z[i % 2][i / 2 * 2 + c] = halves[i / 2].rounded(i % 2);
    }
  }

  /// Done anew for each stage, or the compiler would keep what it derived in one stage for the next, and spill it.
  TILEWELD_DEVICE void locate() {
    lane_ = arch::fresh_thread_index() % warp_size;
    row_ = lane_ / 4;
    pair_ = lane_ % 4 * 2;
  }

  /// Of a power of two.
  TILEWELD_DEVICE static float inverse(float scale) { return __int_as_float(2 * __float_as_int(1.0F) - __float_as_int(scale)); }

  /// The lane's row of a tile, and its i-th column.
  TILEWELD_DEVICE float place_of(int tile) const { return static_cast<float>(tile_place(0, row_)) + tile_place(tile, 0); }
  TILEWELD_DEVICE float place_of(int tile, int i) const { return static_cast<float>(tile_place(0, pair_ + i)) + tile_place(tile, 0); }
  /// Neighbouring rows of the last product are four lines apart, which puts their stores in different banks.
  TILEWELD_DEVICE int output_line(int tile) const { return 8 * tile + row_ / 2 + row_ % 2 * 4; }

  template <class F>
  TILEWELD_DEVICE static void for_each_tile(const F& f) {
#pragma unroll
    for (int i = 0; i < 8; ++i) f(i / 4, i % 4);
  }

  parking& parked_;
  float angle_;
  int lane_ = 0;
  int row_ = 0; // of a tile
  int pair_ = 0;  // the first of the lane's two columns of a tile
  float unscale_ = 1;
  half_pair z_[4][4];
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
