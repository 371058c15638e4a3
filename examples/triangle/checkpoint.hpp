// Views of a triangle update's weights, as two families of checkpoints store them.
#pragma once

#include <tileweld/triangle.cuh>

#include <string>

#include "common/safetensors.hpp"

namespace example {

/// Reads OpenFold's separate layers, or Boltz's halves, under `prefix`. `place` is given each host tensor as it is
/// stored, and returns the view to use for it.
template <class Place>
tileweld::triangle_weights triangle_weights_in(const safetensors& file, const std::string& prefix, const Place& place) {
  const auto optional = [&](const std::string& name) {
    return file.has(prefix + name) ? tileweld::any_view<1>(place(file.tensor<1>(prefix + name)))
                                   : tileweld::any_view<1>();
  };
  const auto norm = [&](const std::string& name) {
    return tileweld::layer_norm_weights{place(file.tensor<1>(prefix + name + ".weight")), optional(name + ".bias")};
  };
  const auto linear = [&](const std::string& name) {
    return tileweld::linear_weights{place(file.tensor<2>(prefix + name + ".weight")), optional(name + ".bias")};
  };

  tileweld::triangle_weights weights;
  if (file.has(prefix + "p_in.weight")) {
    const tileweld::any_view<2> projections = linear("p_in").weight;
    const tileweld::any_view<2> gates = linear("g_in").weight;
    weights.norm_in = norm("norm_in");
    weights.proj_a.weight = projections.chunk(0, 0, 2);
    weights.proj_b.weight = projections.chunk(0, 1, 2);
    weights.gate_a.weight = gates.chunk(0, 0, 2);
    weights.gate_b.weight = gates.chunk(0, 1, 2);
    weights.norm_out = norm("norm_out");
    weights.proj_out = linear("p_out");
    weights.gate_out = linear("g_out");
  } else {
    weights.norm_in = norm("layer_norm_in");
    weights.proj_a = linear("linear_a_p");
    weights.gate_a = linear("linear_a_g");
    weights.proj_b = linear("linear_b_p");
    weights.gate_b = linear("linear_b_g");
    weights.norm_out = norm("layer_norm_out");
    weights.proj_out = linear("linear_z");
    weights.gate_out = linear("linear_g");
  }
  return weights;
}

}  // namespace example
