// What the fused kernels share. Each takes one gated pair of layers backwards, in one pass over memory: the last stage,
// or one side of the first.
//
// With x the normalised z, and u the same x or else the normalised t, both compute (W_v u + b_v) sigmoid(W_g x + b_g).
// A persistent block holds the two weights' gradients in registers. For each piece:
//
//     by position   normalise
//     by channel    both layers again, and their gradients from the masked incoming one, into shared memory
//     by channel    those times the weights, for x and u; and times x and u, for the weights
//     by position   back through the norms
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/triangle/backward/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

inline constexpr int layer_sums = (fused_width + 1) * fused_width;  // of one block

struct stage_job {
  piece_order order;
  int length;
  widths width;
  float epsilon;
  const float* biases[2];  // of the value, and of the gate
  any_view<3> mask;        // in the first stage
  float* sums;             // see `block_sums`
  bool is_raw;             // z stands for x
  bool adds;               // to d_z: the incoming gradient in the last stage, and what it holds in the first

  TILEWELD_DEVICE float mask_at(const piece_place& at) const {
    if (mask.data() == nullptr) return 1;
    return at.column < length ? mask.load<float>(at.entry, at.row, at.column) : 0;
  }
};

inline constexpr int fused_stages = 3;  // a's side, b's side, and the last

/// For a kernel that turns float weights into each stage's operands.
template <class Weights>
struct packing {
  view<const float, 2> weights[fused_stages][2];  // of the value, and of the gate
  Weights* to;
};

/// Turns a value and its gate's logit into their gradients.
TILEWELD_DEVICE void differentiate_gate(float gradient, float& value, float& logit) {
  // Finite odds keep `shut` a number. Neither it nor `open` cancels.
  const float odds = arch::exp2_approx(-arch::max_keeping_nan(logit * tile::log2_e, -126));
  const float open = arch::reciprocal_approx(1 + odds);
  const float shut = odds * open;
  logit = gradient * open * value * shut;
  value = gradient * open;
}

/// From plain accesses to TMA and `wgmma`.
TILEWELD_DEVICE void hand_over() {
  arch::fence_async_shared();
  __syncthreads();
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
