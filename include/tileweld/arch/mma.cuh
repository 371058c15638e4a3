// One warp's tensor-core products, and the 8 x 8 matrix moves that feed them.
//
// With g = lane / 4 and t = lane % 4, a lane holds
//   of a 16 x 8 sum:            (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
//   of a 16-bit A, 16 x 16:     the pairs at (g, 2t) (g + 8, 2t) (g, 2t + 8) (g + 8, 2t + 8)
//   of a 16-bit B, as [n, k]:   the pairs at (g, 2t) (g, 2t + 8)
//   of a tf32 A, 16 x 8:        (g, t) (g + 8, t) (g, t + 4) (g + 8, t + 4)
//   of a tf32 B, as [n, k]:     (g, t) (g, t + 4)
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/core/element.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

#define TILEWELD_MMA(shape_and_types)                                                              \
  asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// sum += a b, 32 bytes deep: 16 of __half or __nv_bfloat16, or 8 of float, which means tf32.
template <class Operand>
TILEWELD_DEVICE void mma(float (&sum)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  if constexpr (std::is_same_v<Operand, __half>) {
    TILEWELD_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<Operand, __nv_bfloat16>) {
    TILEWELD_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    static_assert(std::is_same_v<Operand, float>, "mma takes __half, __nv_bfloat16 or float");
    TILEWELD_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#undef TILEWELD_MMA

/// An 8 x 8 sum, 4 deep, in double. A lane holds the sums (g, 2t) and (g, 2t + 1), A's (g, t) and B's [n, k] = (g, t).
TILEWELD_DEVICE void mma(double& even, double& odd, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+d"(even), "+d"(odd)
      : "d"(a), "d"(b));
}

#define TILEWELD_LDMATRIX(modifier)                                                          \
  if constexpr (Count == 4) {                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                        \
                 : "r"(row)                                                                  \
                 : "memory");                                                                \
  } else {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0,%1}, [%2];"       \
                 : "=r"(to[0]), "=r"(to[1])                                                  \
                 : "r"(row)                                                                  \
                 : "memory");                                                                \
  }

/// Loads two or four matrices of 8 rows of 16 bytes. Lane 8m + r gives the shared address of matrix m's row r.
template <bool Transpose = false, int Count>
TILEWELD_DEVICE void load_matrices(std::uint32_t (&to)[Count], std::uint32_t row) {
  static_assert(Count == 2 || Count == 4);
  if constexpr (Transpose) {
    TILEWELD_LDMATRIX(".trans")
  } else {
    TILEWELD_LDMATRIX("")
  }
}

#undef TILEWELD_LDMATRIX

#define TILEWELD_STMATRIX(modifier)                                                                                  \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(from[0]), \
               "r"(from[1]), "r"(from[2]), "r"(from[3])                                                              \
               : "memory")

/// The inverse of `load_matrices`. Hopper.
template <bool Transpose = false>
TILEWELD_DEVICE void store_matrices(std::uint32_t row, const std::uint32_t (&from)[4]) {
  if constexpr (Transpose) {
    TILEWELD_STMATRIX(".trans");
  } else {
    TILEWELD_STMATRIX("");
  }
}

#undef TILEWELD_STMATRIX

/// Transposes an 8 x 8 matrix of 16-bit elements held by the warp.
TILEWELD_DEVICE std::uint32_t transpose_matrix(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
