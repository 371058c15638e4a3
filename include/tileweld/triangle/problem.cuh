// Sizes and argument checks, shared by the operator and its reference.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/triangle/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

inline constexpr index_t max_width = 1536;    // of C and H: four positions of both, in double, fit 99 KB
inline constexpr index_t max_length = 32768;  // of N: a position within a plane fits an int

struct widths {
  int channels = 0;  // C
  int hidden = 0;    // H
};

inline void check_norm(checker& check, const std::string& name, const layer_norm_weights& norm, index_t width) {
  check.optional_input((name + ".weight").c_str(), norm.weight, {width});
  check.optional_input((name + ".bias").c_str(), norm.bias, {width});
}

inline void check_weights(checker& check, const triangle_weights& weights, widths width) {
  check_norm(check, "norm_in", weights.norm_in, width.channels);
  check.linear("proj_a", weights.proj_a, width.hidden, width.channels);
  check.linear("gate_a", weights.gate_a, width.hidden, width.channels);
  check.linear("proj_b", weights.proj_b, width.hidden, width.channels);
  check.linear("gate_b", weights.gate_b, width.hidden, width.channels);
  check_norm(check, "norm_out", weights.norm_out, width.hidden);
  check.linear("proj_out", weights.proj_out, width.channels, width.hidden);
  check.linear("gate_out", weights.gate_out, width.channels, width.channels);
}

/// Checks all that `create` is given, and reads the widths off `proj_a`.
inline result<widths> check_model(checker& check, const triangle_weights& weights, const triangle_options& options) {
  TILEWELD_TRY(check_options(options));
  const index_t hidden = weights.proj_a.weight.extent(0);
  const index_t channels = weights.proj_a.weight.extent(1);
  if (hidden < 1 || channels < 1 || hidden > max_width || channels > max_width) {
    return fail(least(hidden, channels) < 1 ? errc::invalid_argument : errc::unsupported,
                "proj_a.weight is [%lld, %lld]; expected [H, C], each from 1 to %lld", hidden, channels, max_width);
  }
  const widths width{static_cast<int>(channels), static_cast<int>(hidden)};
  check_weights(check, weights, width);
  check.require(options.direction == triangle_direction::outgoing || options.direction == triangle_direction::incoming,
                "direction is %d; expected outgoing or incoming", static_cast<int>(options.direction));
  check.require(std::isfinite(options.epsilon) && options.epsilon >= 0,
                "epsilon is %g; expected a finite number, 0 or more", options.epsilon);
  TILEWELD_TRY(check.verdict());
  return width;
}

/// Whether the shape of z alone is valid and not empty.
template <class T>
bool has_work(const view<T, 4>& z, widths width) {
  return z.extent(0) > 0 && z.extent(1) > 0 && z.extent(1) <= max_length && z.extent(2) == z.extent(1) &&
         z.extent(3) == width.channels && footprint::of(z).within_limits();
}

template <class T>
status check_args(checker& check, const triangle_args<T>& args, widths width) {
  const index_t batch = args.z.extent(0);
  const index_t length = args.z.extent(1);
  check.input("z", args.z, {batch, length, length, width.channels});
  check.optional_input("mask", args.mask, {batch, length, length}, element_class::mask);
  check.optional_input("residual", args.residual, {batch, length, length, width.channels});
  check.output("out", args.out, {batch, length, length, width.channels});
  check.allow_in_place("out", "z");
  check.allow_in_place("out", "residual");
  TILEWELD_TRY(check.verdict());
  if (length <= max_length) return {};
  return fail(errc::unsupported, "z has N = %lld; the limit is %lld", length, max_length);
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
