// The outer passes, which cut a row into a warp's segments and join them again. A thread takes neighbouring columns.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/fft_conv/kernels/lines.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Calls f with `radix`, one of first_radices, as an integral_constant.
template <class F, int... Radices>
TILEWELD_DEVICE void with_radix(int radix, std::integer_sequence<int, Radices...> /*choices*/, const F& f) {
  (void)((radix == Radices && (f(std::integral_constant<int, Radices>{}), true)) || ...);
}

/// Applies `f` to each of Width neighbouring columns of Radix lines.
template <int Radix, int Width, class Read, class Write, class F>
TILEWELD_DEVICE void column_pass(const Read& read, const Write& write, const F& f) {
  complex v[Width][Radix];
#pragma unroll
  for (int n = 0; n < Radix; ++n) {
    const complex_run<Width> run = read(n);
#pragma unroll
    for (int i = 0; i < Width; ++i) v[i][n] = run.points[i];
  }
#pragma unroll
  for (int i = 0; i < Width; ++i) f(v[i]);
#pragma unroll
  for (int n = 0; n < Radix; ++n) {
    complex_run<Width> run;
#pragma unroll
    for (int i = 0; i < Width; ++i) run.points[i] = v[i][n];
    write(n, run);
  }
}

/// Forward, turns `rows` rows of reals into Radix complex pieces of `piece` lines each, in place; backward, undoes that
/// but for a factor of Radix. A line stays within half a warp, and whole warps take part, since `piece` is even.
template <direction Way, int Radix>
TILEWELD_DEVICE void real_pass(lines tile, unsigned rows, unsigned piece) {
  constexpr unsigned pairs = line_points / 2;
  const unsigned thread = arch::fresh_thread_index();
  const int pair = static_cast<int>(thread % pairs);
#pragma unroll 1
  for (unsigned line = thread / pairs; line < rows * piece; line += blockDim.x / pairs) {
    const lines points = tile + static_cast<int>(rows == 1 ? line : line / piece * Radix * piece + line % piece);
    const real_lines reals{points};
    column_pass<Radix, 2>(
        [&](int n) { return Way == forward ? reals.read<2>(n * piece, pair) : points.read<2>(n * piece, pair); },
        [&](int n, complex_run<2> run) {
          if (n == 0) __syncwarp();  // a lane's reals lie over other lanes' points
          Way == forward ? points.write(n * piece, pair, run) : reals.write(n * piece, pair, run);
        },
        [](complex(&v)[Radix]) { Way == forward ? split_real(v) : merge_real(v); });
  }
}

template <direction Way, class Radices>
TILEWELD_DEVICE void real_pass(lines tile, int rows, int radix, int piece) {
  with_radix(radix, Radices{}, [&](auto chosen) { real_pass<Way, decltype(chosen)::value>(tile, rows, piece); });
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
