// The resident kernels' gates, which take one special-function instruction where `gated_value` takes two:
//
//     value x sigmoid(logit) = value / 2 x (1 + tanh(logit / 2))
//
// On Hopper that is within 2e-4 of the true product down to a logit of -8, and 1e-2 off just below. A lower logit
// takes the exponential instead, which only a warp that meets one computes.
#pragma once

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/triangle/kernels/layout.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// Turns one channel's sums into half of its value, and half of its logit.
class halved_terms {
 public:
  halved_terms() = default;
  TILEWELD_DEVICE explicit halved_terms(const channel_terms<float>& terms)
      : terms_{terms.value_scale / 2, terms.value_bias / 2, terms.gate_scale / 2, terms.gate_bias / 2} {}

  TILEWELD_DEVICE float value(float sum) const { return fmaf(sum, terms_.value_scale, terms_.value_bias); }
  TILEWELD_DEVICE float logit(float sum) const { return fmaf(sum, terms_.gate_scale, terms_.gate_bias); }

  /// Always, but a branch on it waits for the load.
  TILEWELD_DEVICE bool is_loaded() const { return !(terms_.gate_scale < 0); }

 private:
  channel_terms<float> terms_{};
};

inline constexpr float lowest_for_tanh = -4;  // of the halved logits

/// Whether any of the warp's halved logits is lower.
template <int Count>
TILEWELD_DEVICE bool any_shut(const float (&logits)[Count]) {
  std::uint32_t bits[2] = {};  // the lower a negative float, the greater its bits
#pragma unroll
  for (int i = 0; i < Count; i += 2)
    bits[i / 2 % 2] = __vimax3_u32(bits[i / 2 % 2], __float_as_uint(logits[i]), __float_as_uint(logits[i + 1]));
  return __any_sync(all_lanes, greatest(bits[0], bits[1]) > __float_as_uint(lowest_for_tanh));
}

// Each gives value x sigmoid(logit), from half of each.

struct gate_by_tanh {
  TILEWELD_DEVICE float operator()(float value, float logit) const {
    return fmaf(value, arch::tanh_approx(logit), value);
  }
};

struct gate_by_exponential {
  TILEWELD_DEVICE float operator()(float value, float logit) const {
    return value * arch::reciprocal_approx(fmaf(arch::exp2_approx(-2 * tile::log2_e * logit), 0.5F, 0.5F));
  }
};

/// A gate's bits do not depend on its neighbours', which may be masked.
struct guarded_gate {
  TILEWELD_DEVICE float operator()(float value, float logit) const {
    const float twice = arch::exp2_approx(fmaf(logit, 2 * tile::log2_e, 1));
    const float open = gate_by_tanh()(value, logit);
    return logit < lowest_for_tanh ? value * twice * fmaf(twice, -0.5F, 1) : open;
  }
};

/// By a whole warp. Calls `body` with the cheaper gate that serves these halved logits. What it does to `sums` stays
/// behind the branch, where it fills the gaps between the slow special functions.
template <int Count, int Sums, class Body>
TILEWELD_DEVICE void with_gate(const float (&logits)[Count], float (&sums)[Sums], const Body& body) {
  if (any_shut(logits)) {
    arch::pin(sums);
    body(guarded_gate());
  } else {
    body(gate_by_tanh());
  }
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
