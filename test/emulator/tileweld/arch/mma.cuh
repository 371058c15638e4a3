// The twin of a warp's products and matrix moves.
#pragma once

#include <tileweld/arch/math.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

template <class Operand>
void mma(float (&sum)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  emulator::mma(format_of<Operand>, sum, a, b0, b1);
}

inline void mma(double& even, double& odd, double a, double b) { emulator::mma(even, odd, a, b); }

template <bool Transpose = false, int Count>
void load_matrices(std::uint32_t (&to)[Count], std::uint32_t row) {
  emulator::load_matrices(to, Count, row, Transpose);
}

template <bool Transpose = false>
void store_matrices(std::uint32_t row, const std::uint32_t (&from)[4]) {
  emulator::store_matrices(row, from, 4, Transpose);
}

using emulator::transpose_matrix;

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
