// The scale under which a layer's gate gradients become __half, for the GEMMs.
//
// The best one is known only when the recurrence ends. So the recurrence writes them twice: in float, and under a scale
// that is guessed from the gradients that come in. Only where the guess fails are the floats read again.
#pragma once

#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/gru/kernels/cell.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// It starts as zeros.
struct gradient_range {
  float incoming;  // the amax of a few steps of what the layer is given
  float amax;      // of the gates' gradients

  /// Never below 1, so that no gradient has fewer digits than in plain __half.
  TILEWELD_DEVICE float guessed_scale() const { return fmaxf(tile::scale_to_exponent(incoming, 10), 1); }

  /// Nothing overflowed, and 20 binades under the amax are normal.
  TILEWELD_DEVICE bool guess_holds() const {
    return amax * guessed_scale() >= 0x1p6F && amax * guessed_scale() <= 65504;
  }

  TILEWELD_DEVICE float scale() const {
    return guess_holds() ? guessed_scale() : tile::scale_to_exponent(amax, operand_exponent - 1);
  }
};

/// By a whole warp. Magnitudes are ordered as their bits are.
TILEWELD_DEVICE void raise_amax(float& amax, float own) {
  const float largest = arch::warp_amax(own);
  if (arch::lane_index() == 0) atomicMax(reinterpret_cast<unsigned*>(&amax), __float_as_uint(largest));
}

/// The epilogue of a GEMM on what was scaled so.
struct unscaled : gemm::identity {
  TILEWELD_DEVICE float row_term(int /*batch*/, int /*row*/) const { return exact_inverse(range->scale()); }
  TILEWELD_DEVICE float operator()(float sum, const gemm::element<float>& at) const { return sum * at.row_term; }

  const gradient_range* range;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
