// One warp's matrix product in every arithmetic, behind one interface, so that a portable kernel is written once.
//
// An arithmetic names the `operand` type kept in shared memory, the `sum` type, the `depth` of one step and the
// `level` of accuracy that its activations need. `round` makes an operand of a value; `load_a` reads 16 rows and
// `load_b` 8 rows of one step, both with k contiguous; `multiply` adds their product to a 16 x 8 sum laid out as in
// fragment.cuh.
#pragma once

#include <tileweld/arch/mma.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// A row pitch, in elements, at which loading `columns` of k meets no bank conflict: an odd number of 16-byte pieces.
template <class Operand>
TILEWELD_HOST_DEVICE constexpr int padded_pitch(int columns) {
  constexpr int piece = 16 / static_cast<int>(sizeof(Operand));
  return (ceil_div(columns, piece) | 1) * piece;
}

/// One tensor-core product a step: __half, __nv_bfloat16, or float rounded to tf32.
template <class Operand>
struct plain_arithmetic {
  using operand = Operand;
  using sum = float;
  static constexpr int depth = 32 / static_cast<int>(sizeof(Operand));
  static constexpr accuracy level = accuracy::fast;

  struct a_fragment {
    std::uint32_t bits[4];
  };
  struct b_fragment {
    std::uint32_t bits[2];
  };

  TILEWELD_DEVICE static operand round(float x) {
    if constexpr (is_16_bit<Operand>) {
      return convert<Operand>(x);
    } else {
      return __uint_as_float(arch::round_to_tf32(x));
    }
  }

  TILEWELD_DEVICE static a_fragment load_a(const operand* corner, int pitch) {
    const int lane = arch::lane_index();
    a_fragment a;
    arch::load_matrices(a.bits, arch::shared_address(corner + lane % 16 * pitch + lane / 16 * (depth / 2)));
    return a;
  }

  TILEWELD_DEVICE static b_fragment load_b(const operand* corner, int pitch) {
    const int lane = arch::lane_index();
    b_fragment b;
    arch::load_matrices(b.bits, arch::shared_address(corner + lane % 8 * pitch + lane / 8 % 2 * (depth / 2)));
    return b;
  }

  TILEWELD_DEVICE static void multiply(sum (&total)[4], const a_fragment& a, const b_fragment& b) {
    arch::mma<Operand>(total, a.bits, b.bits[0], b.bits[1]);
  }
};

/// Float accuracy from three tf32 products a step, added to the sum outside the tensor cores, which would truncate it.
struct split_arithmetic {
  using operand = float;
  using sum = float;
  static constexpr int depth = 8;
  static constexpr accuracy level = accuracy::full;

  template <int Count>
  struct fragment {
    std::uint32_t high[Count];
    std::uint32_t low[Count];
  };
  using a_fragment = fragment<4>;
  using b_fragment = fragment<2>;

  TILEWELD_DEVICE static operand round(float x) { return x; }

  template <int Count>
  TILEWELD_DEVICE static fragment<Count> split(const std::uint32_t (&floats)[Count]) {
    fragment<Count> parts;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const halves both = split_tf32(__uint_as_float(floats[i]));
      parts.high[i] = both.high;
      parts.low[i] = both.low;
    }
    return parts;
  }

  TILEWELD_DEVICE static a_fragment load_a(const operand* corner, int pitch) {
    return split(plain_arithmetic<float>::load_a(corner, pitch).bits);
  }

  TILEWELD_DEVICE static b_fragment load_b(const operand* corner, int pitch) {
    return split(plain_arithmetic<float>::load_b(corner, pitch).bits);
  }

  TILEWELD_DEVICE static void multiply(sum (&total)[4], const a_fragment& a, const b_fragment& b) {
    float step[4] = {};
    arch::mma<float>(step, a.low, b.high[0], b.high[1]);
    arch::mma<float>(step, a.high, b.low[0], b.low[1]);
    arch::mma<float>(step, a.high, b.high[0], b.high[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += step[i];
  }
};

struct double_arithmetic {
  using operand = double;
  using sum = double;
  static constexpr int depth = 4;
  static constexpr accuracy level = accuracy::full;

  struct a_fragment {
    double upper;
    double lower;
  };
  using b_fragment = double;

  TILEWELD_DEVICE static operand round(double x) { return x; }

  TILEWELD_DEVICE static a_fragment load_a(const operand* corner, int pitch) {
    return {load_b(corner, pitch), load_b(corner + 8 * pitch, pitch)};
  }

  TILEWELD_DEVICE static b_fragment load_b(const operand* corner, int pitch) {
    return corner[arch::lane_index() / 4 * pitch + arch::lane_index() % 4];
  }

  TILEWELD_DEVICE static void multiply(sum (&total)[4], const a_fragment& a, b_fragment b) {
    arch::mma(total[0], total[1], a.upper, b);
    arch::mma(total[2], total[3], a.lower, b);
  }
};

/// The arithmetic for tensors of T. `Exact` is the fp32 mode, which concerns float alone.
template <class T, bool Exact>
using arithmetic_for =
    std::conditional_t<std::is_same_v<T, double>, double_arithmetic,
                       std::conditional_t<std::is_same_v<T, float> && Exact, split_arithmetic, plain_arithmetic<T>>>;

/// total += a b^T, for 16 M rows of a and 8 N rows of b in shared memory. `depth` is a multiple of the arithmetic's.
template <class Math, int M, int N>
TILEWELD_DEVICE void warp_product(typename Math::sum (&total)[M][N][4], const typename Math::operand* a, int a_pitch,
                                  const typename Math::operand* b, int b_pitch, int depth) {
  for (int k = 0; k < depth; k += Math::depth) {
    typename Math::a_fragment rows[M];
#pragma unroll
    for (int m = 0; m < M; ++m) rows[m] = Math::load_a(a + 16 * m * a_pitch + k, a_pitch);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const typename Math::b_fragment columns = Math::load_b(b + 8 * n * b_pitch + k, b_pitch);
#pragma unroll
      for (int m = 0; m < M; ++m) Math::multiply(total[m][n], rows[m], columns);
    }
  }
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
