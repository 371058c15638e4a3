// Sizes and argument checks, shared by the operator and its reference.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/triangle/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

inline constexpr index_t max_width = 1536;    // of C and H: four positions of both, in double, fit 99 KB
inline constexpr index_t max_length = 32768;  // of N: a position within a plane fits an int

struct widths {
  int channels = 0;  // C
  int hidden = 0;    // H
};

struct problem {
  widths width;
  triangle_direction direction = triangle_direction::outgoing;

  /// `proj_a` sets the widths.
  static result<problem> of(const triangle_weights& weights, const triangle_options& options) {
    const index_t hidden = weights.proj_a.weight.extent(0);
    const index_t channels = weights.proj_a.weight.extent(1);
    field_list check;
    check.require(least(hidden, channels) >= 1, "proj_a.weight is [%lld, %lld]; expected [H, C]", hidden, channels);
    check.size("C", channels, 1, max_width);
    check.size("H", hidden, 1, max_width);
    check.require(
        options.direction == triangle_direction::outgoing || options.direction == triangle_direction::incoming,
        "direction is %d; expected outgoing or incoming", static_cast<int>(options.direction));
    check.require(std::isfinite(options.epsilon) && options.epsilon >= 0,
                  "epsilon is %g; expected a finite number, 0 or more", options.epsilon);
    TILEWELD_TRY(check.verdict());
    return problem{{static_cast<int>(channels), static_cast<int>(hidden)}, options.direction};
  }

  void fields(field_list& list, const triangle_weights& weights) const {
    const auto norm = [&](const field_name& name, const layer_norm_weights& given, index_t size) {
      list.optional_input(name / "weight", given.weight, {size});
      list.optional_input(name / "bias", given.bias, {size});
    };
    norm("norm_in", weights.norm_in, width.channels);
    list.linear("proj_a", weights.proj_a, width.hidden, width.channels);
    list.linear("gate_a", weights.gate_a, width.hidden, width.channels);
    list.linear("proj_b", weights.proj_b, width.hidden, width.channels);
    list.linear("gate_b", weights.gate_b, width.hidden, width.channels);
    norm("norm_out", weights.norm_out, width.hidden);
    list.linear("proj_out", weights.proj_out, width.channels, width.hidden);
    list.linear("gate_out", weights.gate_out, width.channels, width.channels);
  }

  template <class T>
  void fields(field_list& list, const triangle_args<T>& args) const {
    const index_t batch = args.z.extent(0);
    const index_t length = args.z.extent(1);
    list.input("z", args.z, {batch, length, length, width.channels});
    list.size("N", length, 0, max_length);
    list.optional_input("mask", args.mask, {batch, length, length}, element_class::mask);
    list.optional_input("residual", args.residual, {batch, length, length, width.channels});
    list.output("out", args.out, {batch, length, length, width.channels}, {"z", "residual"});
  }

  template <class T>
  static bool is_empty(const triangle_args<T>& args) {
    return args.z.size() == 0;
  }
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
