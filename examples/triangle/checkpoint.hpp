// Views of a triangle update's weights, as the models' checkpoints store them.
//
// `place` is given each host tensor as it is stored, and returns the view to use for it.
#pragma once

#include <tileweld/triangle.cuh>

#include <string>
#include <tuple>
#include <utility>

#include "common/safetensors.hpp"

namespace example {

/// The tensors under one prefix. A bias that the file lacks is absent.
template <class Place>
struct stored_layers {
  template <int Rank>
  tileweld::any_view<Rank> tensor(const std::string& name) const {
    return place(file.tensor<Rank>(prefix + name));
  }

  tileweld::any_view<1> bias(const std::string& name) const {
    return file.has(prefix + name) ? tensor<1>(name) : tileweld::any_view<1>();
  }

  const safetensors& file;
  const std::string& prefix;
  const Place& place;
};

/// The two layers that one of 2 H outputs holds: in halves, or interleaved.
inline std::pair<tileweld::linear_weights, tileweld::linear_weights> unfused(const tileweld::linear_weights& fused,
                                                                             bool interleaved = false) {
  const auto part = [&](int which) {
    const auto cut = [&](const auto& all) {
      return interleaved ? all.slice(0, which, all.extent(0) / 2, 2) : all.chunk(0, which, 2);
    };
    return tileweld::linear_weights{cut(fused.weight), fused.bias.present() ? cut(fused.bias) : fused.bias};
  };
  return {part(0), part(1)};
}

/// Reads PyTorch's names: OpenFold's, separate or fused, or Boltz's.
template <class Place>
tileweld::triangle_weights triangle_weights_in(const safetensors& file, const std::string& prefix, const Place& place) {
  const stored_layers<Place> stored{file, prefix, place};
  const auto norm = [&](const std::string& name) {
    return tileweld::layer_norm_weights{stored.template tensor<1>(name + ".weight"), stored.bias(name + ".bias")};
  };
  const auto linear = [&](const std::string& name) {
    return tileweld::linear_weights{stored.template tensor<2>(name + ".weight"), stored.bias(name + ".bias")};
  };

  const bool boltz = file.has(prefix + "p_in.weight");
  tileweld::triangle_weights weights;
  weights.norm_in = norm(boltz ? "norm_in" : "layer_norm_in");
  if (boltz || file.has(prefix + "linear_ab_p.weight")) {
    std::tie(weights.proj_a, weights.proj_b) = unfused(linear(boltz ? "p_in" : "linear_ab_p"));
    std::tie(weights.gate_a, weights.gate_b) = unfused(linear(boltz ? "g_in" : "linear_ab_g"));
  } else {
    weights.proj_a = linear("linear_a_p");
    weights.gate_a = linear("linear_a_g");
    weights.proj_b = linear("linear_b_p");
    weights.gate_b = linear("linear_b_g");
  }
  weights.norm_out = norm(boltz ? "norm_out" : "layer_norm_out");
  weights.proj_out = linear(boltz ? "p_out" : "linear_z");
  weights.gate_out = linear(boltz ? "g_out" : "linear_g");
  return weights;
}

/// The last two have the same names and shapes, and differ in their order.
enum class deepmind_model { alphafold_2, multimer_v3, alphafold_3 };

/// Reads Haiku's names, for the update in one direction.
template <class Place>
tileweld::triangle_weights deepmind_weights_in(const safetensors& file, const std::string& prefix, deepmind_model model,
                                               tileweld::triangle_direction direction, const Place& place) {
  const stored_layers<Place> stored{file, prefix, place};
  const auto norm = [&](const std::string& name) {
    return tileweld::layer_norm_weights{stored.template tensor<1>(name + "/scale"), stored.bias(name + "/offset")};
  };
  const auto linear = [&](const std::string& name) {
    return tileweld::linear_weights{stored.template tensor<2>(name + "/weights").transposed(),
                                    stored.bias(name + "/bias")};
  };

  const bool fused = model != deepmind_model::alphafold_2;
  tileweld::triangle_weights weights;
  weights.norm_in = norm(fused ? "left_norm_input" : "layer_norm_input");
  if (fused) {
    std::tie(weights.proj_a, weights.proj_b) = unfused(linear("projection"), model == deepmind_model::alphafold_3);
    std::tie(weights.gate_a, weights.gate_b) = unfused(linear("gate"), model == deepmind_model::alphafold_3);
  } else {
    weights.proj_a = linear("left_projection");
    weights.gate_a = linear("left_gate");
    weights.proj_b = linear("right_projection");
    weights.gate_b = linear("right_gate");
  }
  if (direction == tileweld::triangle_direction::incoming) {
    std::swap(weights.proj_a, weights.proj_b);
    std::swap(weights.gate_a, weights.gate_b);
  }
  weights.norm_out = norm(fused ? "center_norm" : "center_layer_norm");
  weights.proj_out = linear("output_projection");
  weights.gate_out = linear("gating_linear");
  return weights;
}

}  // namespace example
