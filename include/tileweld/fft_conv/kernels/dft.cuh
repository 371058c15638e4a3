// Small Fourier transforms on the registers of one thread.
#pragma once

#include <cmath>
#include <tileweld/core/config.cuh>
#include <type_traits>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

template <class Real>
struct alignas(2 * sizeof(Real)) basic_complex {
  Real re, im;

  TILEWELD_HOST_DEVICE friend basic_complex operator+(basic_complex a, basic_complex b) {
    return {a.re + b.re, a.im + b.im};
  }
  TILEWELD_HOST_DEVICE friend basic_complex operator-(basic_complex a, basic_complex b) {
    return {a.re - b.re, a.im - b.im};
  }
  TILEWELD_HOST_DEVICE friend basic_complex operator*(basic_complex a, basic_complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  TILEWELD_HOST_DEVICE friend basic_complex operator*(basic_complex a, Real b) { return {a.re * b, a.im * b}; }
};
using complex = basic_complex<float>;

/// The sign of the exponent. Angles are in turns throughout, and cis(a) stands for exp(2 pi i a).
enum direction : int { forward = 1, inverse = -1 };

inline constexpr double full_turn = 6.283185307179586;

/// The term of that power in the Taylor series of the cosine, or for an odd power, of the sine.
TILEWELD_HOST_DEVICE constexpr double taylor_term(double radians, int power) {
  double term = power % 4 < 2 ? 1 : -1;
  for (int n = 1; n <= power; ++n) term *= radians / n;
  return term;
}

/// cis(numerator / denominator) for the compiler, for up to one turn.
TILEWELD_HOST_DEVICE constexpr complex constant_cis(int numerator, int denominator) {
  double sums[2] = {};
  for (int power = 0; power < 48; ++power) sums[power % 2] += taylor_term(full_turn * numerator / denominator, power);
  return {static_cast<float>(sums[0]), static_cast<float>(sums[1])};
}

/// Calls f with each of 0 .. Count - 1 as an integral_constant.
template <int Count, class F>
TILEWELD_DEVICE void for_each_constant(const F& f) {
  if constexpr (Count > 0) {
    for_each_constant<Count - 1>(f);
    f(std::integral_constant<int, Count - 1>{});
  }
}

template <direction Sign>
TILEWELD_DEVICE complex quarter_turn(complex a) {
  return Sign == forward ? complex{-a.im, a.re} : complex{a.im, -a.re};
}

/// Every second term from `Power` on, for the angle x / Parts, over x^Power. It ends where float does.
template <int Parts, int Power>
TILEWELD_DEVICE float taylor_series(float x_squared) {
  constexpr auto term = static_cast<float>(taylor_term(full_turn / Parts, Power));
  constexpr double next = taylor_term(full_turn / Parts, Power + 2);
  if constexpr (-0x1p-24 < next && next < 0x1p-24) {
    return term;
  } else {
    return fmaf(taylor_series<Parts, Power + 2>(x_squared), x_squared, term);
  }
}

/// cis(Sign x / Parts) for x from 0 to 1. The special-function unit is too coarse for this: one root serves many
/// points, so its error does not average out.
template <direction Sign, int Parts>
TILEWELD_DEVICE complex root(float x) {
  static_assert(Parts >= 2, "the series is for small angles");
  if constexpr (Parts == 2) {
    return quarter_turn<Sign>(root<Sign, 4>(fmaf(2.0F, x, -1.0F)));
  } else {
    return {taylor_series<Parts, 0>(x * x), taylor_series<Parts, 1>(x * x) * (Sign == forward ? x : -x)};
  }
}

/// (a + w b, a - w b) in six fused multiply-adds.
TILEWELD_DEVICE void butterfly(complex a, complex w, complex b, complex& sum, complex& difference) {
  sum = {fmaf(-w.im, b.im, fmaf(w.re, b.re, a.re)), fmaf(w.im, b.re, fmaf(w.re, b.im, a.im))};
  difference = {fmaf(2.0F, a.re, -sum.re), fmaf(2.0F, a.im, -sum.im)};
}

/// A transform of odd size. Inputs n and Size - n meet conjugate roots, so their sum and difference meet real factors.
template <direction Sign, int Size>
TILEWELD_DEVICE void odd_transform(const complex* in, int stride, complex (&out)[Size]) {
  out[0] = in[0];
  for_each_constant<Size / 2>([&](auto i) {
    constexpr int k = decltype(i)::value + 1;
    complex even = in[0];
    complex odd = {-0.0F, -0.0F};
    for_each_constant<Size / 2>([&](auto j) {
      constexpr int n = decltype(j)::value + 1;
      constexpr complex w = constant_cis(n * k % Size, Size);
      const complex sum = in[n * stride] + in[(Size - n) * stride];
      const complex difference = in[n * stride] - in[(Size - n) * stride];
      even = {fmaf(w.re, sum.re, even.re), fmaf(w.re, sum.im, even.im)};
      odd = {fmaf(w.im, difference.re, odd.re), fmaf(w.im, difference.im, odd.im)};
      if constexpr (k == 1) out[0] = out[0] + sum;
    });
    out[k] = even + quarter_turn<Sign>(odd);
    out[Size - k] = even - quarter_turn<Sign>(odd);
  });
}

/// The factor cis(Sign (K + offset) / Size) of a butterfly, for K below Size / 4 or 0, and times `scale` if there is
/// one.
template <direction Sign, int Size, int K, class... Scale>
TILEWELD_DEVICE complex factor(float offset, Scale... scale) {
  constexpr complex w = constant_cis(Sign * K, Size);
  const complex z = (root<Sign, Size>(offset) * ... * scale);
  return K == 0 ? z : z * complex{w.re, w.im};
}

/// The same from a table, for an offset that many threads share.
template <direction Sign, int Size, int K>
TILEWELD_DEVICE complex factor(const complex* table) {
  static_assert(Sign == forward);
  return Size == 2 ? quarter_turn<Sign>(table[0]) : table[Size / 4 + K];
}

/// An entry of that table. A transform of Size takes the first Size / 2.
TILEWELD_DEVICE complex tabled_factor(int entry, float offset) {
  const float four_over_size = __int_as_float((__clz(entry) + 96) << 23);  // 2^(clz - 31)
  return root<forward, 4>(fmaf(offset, four_over_size, fmaf(static_cast<float>(entry), four_over_size, -1.0F)));
}

/// cis(-n angle / Size), by which `twist` multiplies v[n].
template <int Size>
TILEWELD_DEVICE complex tabled_twist(int n, float angle) {
  const float half_turns = static_cast<float>(n) * (2.0F / Size);
  const bool is_past_half = half_turns * angle >= 1;
  return root<inverse, 2>(fmaf(half_turns, angle, is_past_half ? -1.0F : 0.0F)) * (is_past_half ? -1.0F : 1.0F);
}

struct no_offset {};

/// Decimation in time. The offset rides on the butterflies' own factors, so it costs no multiplication of the data. So
/// does a `scale`, on those along the even branch.
template <direction Sign, int Size, class Offset, class... Scale>
TILEWELD_DEVICE void decimate(const complex* in, int stride, complex (&out)[Size], Offset offset, Scale... scale) {
  constexpr bool has_offset = !std::is_same_v<Offset, no_offset>;
  if constexpr (Size == 1) {
    out[0] = (in[0] * ... * scale);
  } else if constexpr (Size % 2 == 1) {
    static_assert(!has_offset, "only powers of two take an offset");
    odd_transform<Sign>(in, stride, out);
  } else {
    constexpr int half = Size / 2;
    complex even[half];
    complex odd[half];
    decimate<Sign>(in, 2 * stride, even, offset, scale...);
    decimate<Sign>(in + stride, 2 * stride, odd, offset);
    for_each_constant<half>([&](auto i) {
      constexpr int k = decltype(i)::value;
      constexpr bool turned = Size % 4 == 0 && k >= Size / 4;  // shares its factor with k - Size / 4
      constexpr int rest = turned ? k - Size / 4 : k;
      const complex b = turned ? quarter_turn<Sign>(odd[k]) : odd[k];
      if constexpr (has_offset) {
        butterfly(even[k], factor<Sign, Size, rest>(offset, scale...), b, out[k], out[k + half]);
      } else if constexpr (rest != 0) {
        constexpr complex w = constant_cis(Sign * rest, Size);
        butterfly(even[k], {w.re, w.im}, b, out[k], out[k + half]);
      } else {
        out[k] = even[k] + b;
        out[k + half] = even[k] - b;
      }
    });
  }
}

/// v[k] = scale times the sum over n of v[n] cis(Sign n (k + offset) / Size). The offset is from 0 to 1, or its table.
template <direction Sign, int Size, class Offset = no_offset, class... Scale>
TILEWELD_DEVICE void transform(complex* v, Offset offset = {}, Scale... scale) {
  complex out[Size];
  decimate<Sign>(v, 1, out, offset, scale...);
#pragma unroll
  for (int k = 0; k < Size; ++k) v[k] = out[k];
}

/// v[n] *= cis(-n angle / Size), and by `scale` if there is one. Each bit of n contributes a root.
template <int Size, int Count = Size, class... Scale>
TILEWELD_DEVICE void twist(complex* v, [[maybe_unused]] float angle, Scale... scale) {
  if constexpr (Count == 1) {
    ((v[0] = v[0] * scale), ...);
  } else {
    constexpr int half = Count / 2;
    twist<Size, half>(v, angle, scale...);
    twist<Size, half>(v + half, angle, (root<inverse, Size / half>(angle) * ... * scale));
  }
}

// Convolution is multiplication of polynomials, here modulo x^M - cis(angle). Cut such a polynomial into Radix pieces:
// its remainder modulo x^(M / Radix) - cis((angle + k) / Radix) is transform<forward, Radix>(pieces, angle)[k].
// Splitting on down to M = 1 gives the spectrum, in an order that nothing ever needs to undo.

/// A real row starts modulo x^N - i, where the real part of a product holds its first N coefficients, free of
/// wrap-around.
inline constexpr float row_angle = 0.25F;

/// (angle + child) / radix. One of Newton's steps wins back what the fast reciprocal and the sum lose.
TILEWELD_DEVICE float child_angle(float angle, int child, int radix) {
  const auto parts = static_cast<float>(radix);
  const auto whole = static_cast<float>(child);
  const float reciprocal = __fdividef(1.0F, parts);
  const float guess = (angle + whole) * reciprocal;
  return fmaf(fmaf(-guess, parts, whole) + angle, reciprocal, guess);
}

/// Undoes transform<forward, Radix>(v, angle), but for a factor of Radix.
template <int Radix>
TILEWELD_DEVICE void merge(complex* v, float angle) {
  transform<inverse, Radix>(v);
  twist<Radix>(v, angle);
}

/// The first split of a row: its angle is known, and only the real parts count.
template <int Radix>
TILEWELD_DEVICE void split_real(complex (&v)[Radix]) {
  for_each_constant<Radix>([&](auto i) {
    constexpr int n = decltype(i)::value;
    constexpr complex w = constant_cis(n, 4 * Radix);
    v[n] = n == 0 ? complex{v[0].re, -0.0F} : complex{w.re, w.im} * v[n].re;  // adding -0 is no operation
  });
  transform<forward, Radix>(v);
}

/// Undoes split_real, but for a factor of Radix. `more` goes to the transform.
template <int Radix, class... More>
TILEWELD_DEVICE void merge_real(complex (&v)[Radix], More... more) {
  transform<inverse, Radix>(v, more...);
  for_each_constant<Radix - 1>([&](auto i) {
    constexpr int n = decltype(i)::value + 1;
    constexpr complex w = constant_cis(n, 4 * Radix);
    v[n].re = fmaf(v[n].re, w.re, v[n].im * w.im);
  });
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
