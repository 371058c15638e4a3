// One warp's tensor-core products in double. Accumulators are laid out as in fragment.cuh.
#pragma once

#include <tileweld/arch/mma.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// A row pitch, in elements, at which loading `columns` of k meets no bank conflict: an odd number of 16-byte pieces.
template <class Operand>
TILEWELD_HOST_DEVICE constexpr int padded_pitch(int columns) {
  constexpr int piece = 16 / static_cast<int>(sizeof(Operand));
  return (ceil_div(columns, piece) | 1) * piece;
}

inline constexpr int double_depth = 4;  // of one product

/// total += a b^T for 16 rows of a, of which a lane holds an upper and a lower element, and 8 rows of b.
TILEWELD_DEVICE void multiply_doubles(double (&total)[4], double upper, double lower, double b) {
  arch::mma(total[0], total[1], upper, b);
  arch::mma(total[2], total[3], lower, b);
}

/// The same for 8 N rows of b, with both operands in shared memory and k contiguous.
template <int N>
TILEWELD_DEVICE void multiply_doubles(double (&total)[N][4], const double* a, const double* b, int pitch, int depth) {
  const auto load = [&](const double* corner) {
    return corner[arch::lane_index() / 4 * pitch + arch::lane_index() % 4];
  };
  for (int k = 0; k < depth; k += double_depth) {
    const double upper = load(a + k);
    const double lower = load(a + k + 8 * pitch);
#pragma unroll
    for (int n = 0; n < N; ++n) multiply_doubles(total[n], upper, lower, load(b + 8 * n * pitch + k));
  }
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
