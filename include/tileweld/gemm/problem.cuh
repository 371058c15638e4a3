// The batched GEMM that several operators share: c[p, i, j] = epilogue(sum over k of a[p, i, k] b[p, j, k]).
#pragma once

#include <tileweld/core/view.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

/// The axis of an operand that a kernel expects to be contiguous. Other strides work too, more slowly.
enum class major { k, mn };

/// A result that is `Turned` is contiguous along m rather than n.
template <major A, major B, bool Turned = false>
struct layout {
  static constexpr major a = A;
  static constexpr major b = B;
  static constexpr bool turned = Turned;
};

using k_major = layout<major::k, major::k>;

enum class math {
  /// One tensor-core product of the operands' own type; floats are rounded to tf32.
  native,
  /// Float accuracy from three. Floats are split as they are read.
  split,
  /// Nearly that in the time of two, on Hopper alone. b is the two parts of `split_weights`, for the whole batch.
  packed,
};

/// The widths of tile that a GEMM's Hopper kernels are compiled for: any of 64, 128 and 256. Split operands need a
/// second set of sums, which leaves no registers for 256: they take 128 in its place.
template <int... Widths>
struct widths {
  static_assert(sizeof...(Widths) > 0 && ((Widths == 64 || Widths == 128 || Widths == 256) && ...),
                "a GEMM's tiles are 64, 128 or 256 wide");

  static constexpr int widest(bool split) { return split ? 128 : 256; }
  static constexpr bool has(int width, bool split) { return ((least(Widths, widest(split)) == width) || ...); }
};
using all_widths = widths<64, 128, 256>;

/// The batch, m and n are below 2^31. A batch stride of 0 shares an operand.
template <class In, class Out>
struct arguments {
  view<const In, 3> a;  // [batch, m, k]
  view<const In, 3> b;  // [batch, n, k]
  view<Out, 3> c;       // [batch, m, n]
  // TMA writes whole units of 16 bytes, so it overwrites the padding after a row of c that ends inside one. Where that
  // is not scratch, this sends such rows to the portable kernel.
  bool keeps_padding = false;
};

/// What a GEMM's kernels are compiled for.
template <class In, class Out, class Epilogue, class Layout, math Math>
struct traits {
  static_assert(is_real<In> && is_real<Out>, "a GEMM reads and writes float, __half, __nv_bfloat16 or double");
  static_assert(Math == math::native || std::is_same_v<In, float>, "only floats are split");
  static_assert(!Layout::turned || std::is_same_v<Out, float>, "only a result of floats is turned");

  using in = In;
  using out = Out;
  using sum = sum_t<In>;
  using epilogue = Epilogue;
  using args = arguments<In, Out>;
  static constexpr major a_major = Layout::a;
  static constexpr major b_major = Layout::b;
  static constexpr bool turned = Layout::turned;
  static constexpr bool split = Math != math::native;
  static constexpr bool packed = Math == math::packed;
  static constexpr bool has_hopper_kernel = sizeof(In) <= sizeof(float) && sizeof(Out) <= sizeof(float);
  // wgmma reads b from shared memory, and can neither transpose nor split floats.
  static constexpr bool transposes_b = !is_16_bit<In> && b_major == major::mn;
  static constexpr bool prepares_b = (split && !packed) || transposes_b;

  /// With its axes in memory order.
  static view<Out, 3> stored_result(const args& of) { return turned ? of.c.transposed() : of.c; }
};

/// An operand with its axes in memory order: [batch, m or n, k], or [batch, k, m or n].
template <major Major, class In>
TILEWELD_HOST_DEVICE view<const In, 3> as_stored(const view<const In, 3>& operand) {
  constexpr int outer = Major == major::k ? 1 : 2;
  constexpr int inner = 3 - outer;
  return {operand.data(),
          {operand.stride(0) == 0 ? 1 : operand.extent(0), operand.extent(outer), operand.extent(inner)},
          {operand.stride(0), operand.stride(outer), operand.stride(inner)}};
}

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
