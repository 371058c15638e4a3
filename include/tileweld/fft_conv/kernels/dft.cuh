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
enum direction : int { forward = 1, backward = -1 };

inline constexpr double full_turn = 6.283185307179586;

/// From the special-function unit: within 5e-7 for up to one turn, and cheaper than reading a table.
TILEWELD_DEVICE complex cis_radians(float radians) { return {__cosf(radians), __sinf(radians)}; }
TILEWELD_DEVICE complex cis(float turns) { return cis_radians(turns * static_cast<float>(full_turn)); }

/// cis(numerator / denominator) for the compiler, by its Taylor series, for up to one turn.
TILEWELD_HOST_DEVICE constexpr complex constant_cis(int numerator, int denominator) {
  const double radians = full_turn * numerator / denominator;
  double sums[2] = {};
  double term = 1;
  for (int n = 0; n < 48; ++n) {
    sums[n % 2] += n % 4 < 2 ? term : -term;
    term *= radians / (n + 1);
  }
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

/// Decimation in time. The offset rides on the butterflies' own factors, so it costs no multiplication of the data.
template <direction Sign, bool Offset, int Size>
TILEWELD_DEVICE void decimate(const complex* in, int stride, float offset, complex (&out)[Size]) {
  if constexpr (Size % 2 == 1) {
    static_assert(Size == 1 || !Offset, "only powers of two take an offset");
    odd_transform<Sign>(in, stride, out);
  } else {
    constexpr int half = Size / 2;
    complex even[half];
    complex odd[half];
    decimate<Sign, Offset>(in, 2 * stride, offset, even);
    decimate<Sign, Offset>(in + stride, 2 * stride, offset, odd);
    for_each_constant<half>([&](auto i) {
      constexpr int k = decltype(i)::value;
      constexpr bool turned = Size % 4 == 0 && k >= Size / 4;  // shares its factor with k - Size / 4
      constexpr int rest = turned ? k - Size / 4 : k;
      constexpr complex root = constant_cis(Sign * rest, Size);
      const complex b = turned ? quarter_turn<Sign>(odd[k]) : odd[k];
      if constexpr (Offset) {
        const complex z = cis(offset * (static_cast<float>(Sign) / Size));
        butterfly(even[k], rest == 0 ? z : z * complex{root.re, root.im}, b, out[k], out[k + half]);
      } else if constexpr (rest != 0) {
        butterfly(even[k], {root.re, root.im}, b, out[k], out[k + half]);
      } else {
        out[k] = even[k] + b;
        out[k + half] = even[k] - b;
      }
    });
  }
}

/// v[k] = sum over n of v[n] cis(Sign n k / Size).
template <direction Sign, int Size>
TILEWELD_DEVICE void transform(complex* v) {
  complex out[Size];
  decimate<Sign, false>(v, 1, 0.0F, out);
#pragma unroll
  for (int k = 0; k < Size; ++k) v[k] = out[k];
}

/// v[k] = sum over n of v[n] cis(Sign n (k + offset) / Size).
template <direction Sign, int Size>
TILEWELD_DEVICE void transform(complex* v, float offset) {
  complex out[Size];
  decimate<Sign, true>(v, 1, offset, out);
#pragma unroll
  for (int k = 0; k < Size; ++k) v[k] = out[k];
}

/// v[n] *= cis(start + n step). Most factors are a product of two, which spares the special-function unit.
template <int Size>
TILEWELD_DEVICE void twist(complex* v, float start, float step) {
  constexpr int run = Size < 8 ? Size : 8;
#pragma unroll
  for (int n = 0; n < Size; ++n) {
    const complex in_run = cis(fmaf(static_cast<float>(n % run), step, start));
    v[n] = v[n] * (n < run ? in_run : in_run * cis(static_cast<float>(n - n % run) * step));
  }
}

// Convolution is multiplication of polynomials, here modulo x^M - cis(angle). Cut such a polynomial into Radix pieces:
// its remainder modulo x^(M / Radix) - cis((angle + k) / Radix) is transform<forward, Radix>(pieces, angle)[k].
// Splitting on down to M = 1 gives the spectrum, in an order that nothing ever needs to undo.

/// A real row starts modulo x^N - i, where the real part of a product holds its first N coefficients, free of
/// wrap-around.
inline constexpr float row_angle = 0.25F;

TILEWELD_DEVICE float child_angle(float angle, int child, int radix) {
  return (angle + static_cast<float>(child)) * __fdividef(1.0F, static_cast<float>(radix));
}

/// Undoes transform<forward, Radix>(v, angle), but for a factor of Radix.
template <int Radix>
TILEWELD_DEVICE void merge(complex* v, float angle) {
  transform<backward, Radix>(v);
  if constexpr (Radix > 1) twist<Radix - 1>(v + 1, angle / -Radix, angle / -Radix);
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

/// Undoes split_real, but for a factor of Radix.
template <int Radix>
TILEWELD_DEVICE void merge_real(complex (&v)[Radix]) {
  transform<backward, Radix>(v);
  for_each_constant<Radix - 1>([&](auto i) {
    constexpr int n = decltype(i)::value + 1;
    constexpr complex w = constant_cis(n, 4 * Radix);
    v[n].re = fmaf(v[n].re, w.re, v[n].im * w.im);
  });
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
