#include "triangle/twists.hpp"

#include <algorithm>

namespace triangle_support {
namespace {

using support::awkwardness;
using tw::index_t;

double shut_logit(double size) { return -4 * std::log10(size); }

/// For what scales both a and b: past this, the variance of t overflows float.
double for_both_sides(double size) { return std::min(size, 1e8); }

template <class T, int Rank>
void change(const subject& call, const tw::view<T, Rank>& tensor, awkwardness kind, double size, int axis) {
  support::make_awkward(support::footprint::of(tensor), kind, size, axis, call.random);
}

/// Every other output of a layer, from the `first` on.
tw::linear_weights alternate(const tw::linear_weights& layer, index_t first) {
  const index_t count = (layer.weight.extent(0) - first + 1) / 2;
  return {layer.weight.slice(0, first, count, 2), layer.bias.slice(0, first, count, 2)};
}

void scale_layer(const tw::linear_weights& layer, double scale) {
  rescale(layer.weight, scale);
  rescale(layer.bias, scale);
}

/// The first third of the rows and of the columns, so that either direction has whole rows of a and b there.
template <class View, class Body>
void for_first_lines(const View& pairs, const Body& body) {
  const index_t count = (pairs.extent(1) + 2) / 3;
  body(pairs.slice(1, 0, count));
  body(pairs.slice(1, count, pairs.extent(1) - count).slice(2, 0, count));
}

/// These would hide a small t.
void drop_output_biases(const subject& call) {
  rescale(call.weights.norm_out.bias, 0);
  rescale(call.weights.proj_out.bias, 0);
}

void loud_channel_behind_shut_gates(const subject& call, double size) {
  const auto& weights = call.weights;
  for (const auto& layer : {weights.proj_a, weights.proj_b}) rescale(layer.weight.slice(0, 0, 1), size);
  for (const auto& layer : {weights.gate_a, weights.gate_b}) rescale(layer.bias.slice(0, 0, 1), 0, -40);
}

void every_gate_shut(const subject& call, double size) {
  for (const auto& layer : {call.weights.gate_a, call.weights.gate_b}) rescale(layer.bias, 1, shut_logit(size));
  drop_output_biases(call);
}

void gates_shut_by_turns(const subject& call, double size) {
  rescale(alternate(call.weights.gate_a, 0).bias, 1, shut_logit(size));
  rescale(alternate(call.weights.gate_b, 1).bias, 1, shut_logit(size));
  drop_output_biases(call);
}

/// Channel 0 of z is large at some positions and zero at the others, and the gates read it.
void gates_shut_by_z(const subject& call, double size) {
  const double root = std::sqrt(static_cast<double>(call.z.extent(3)));
  const tw::any_view<4> signal = call.z.slice(3, 0, 1);
  rescale(signal, 0);
  for_first_lines(signal, [&](const auto& lines) { rescale(lines, 0, 2 * root); });
  for (const auto& layer : {call.weights.gate_a, call.weights.gate_b}) {
    rescale(layer.weight.slice(1, 0, 1), 0, shut_logit(size) / root);
  }
  drop_output_biases(call);
}

void output_gate_shut(const subject& call, double size) { rescale(call.weights.gate_out.bias, 1, shut_logit(size)); }

void loud_sides_by_turns(const subject& call, double size) {
  for (const index_t first : {0, 1}) {
    scale_layer(alternate(call.weights.proj_a, first), std::pow(size, first == 0 ? 0.5 : -0.5));
    scale_layer(alternate(call.weights.proj_b, first), std::pow(size, first == 0 ? -0.5 : 0.5));
  }
}

/// Half of the channels keep their size. If one outweighed all, its sum's cancellation would decide every error.
void uneven_channels(const subject& call, double size) {
  for (const auto& layer : {alternate(call.weights.proj_a, 0), alternate(call.weights.proj_b, 0)}) {
    change(call, layer.weight, awkwardness::uneven_scales, size, 0);
    rescale(layer.bias, 0);
  }
  drop_output_biases(call);
}

void large_mask(const subject& call, double size) { rescale(call.mask, for_both_sides(size)); }

void small_mask(const subject& call, double size) {
  rescale(call.mask, 1 / size);
  drop_output_biases(call);
}

void mask_small_in_some_lines(const subject& call, double size) {
  for_first_lines(call.mask, [&](const auto& lines) { rescale(lines, 1 / size); });
  drop_output_biases(call);
}

void outliers_in_mask(const subject& call, double size) {
  // Two rows with outliers in different places are all that a row's one scale cannot serve.
  const bool scaled_rows = call.z.type() == tw::element_type::float32 && call.options.precision != tw::precision::fp32;
  change(call, call.mask, awkwardness::outliers, scaled_rows ? std::min(size, 1e5) : for_both_sides(size), 2);
}

void offset_in_z(const subject& call, double size) { rescale(call.z, 1, std::sqrt(size)); }

void outliers_in_z(const subject& call, double size) { change(call, call.z, awkwardness::outliers, size, 3); }

void z_constant_in_some_lines(const subject& call, double size) {
  for_first_lines(call.z, [&](const auto& lines) { rescale(lines, 0, size); });
}

/// Epsilon outweighs the variance there, and no bias hides what is left.
void z_small_in_some_lines(const subject& call, double size) {
  for_first_lines(call.z, [&](const auto& lines) { rescale(lines, 1 / size); });
  for (const auto& bias : {call.weights.norm_in.bias, call.weights.proj_a.bias, call.weights.proj_b.bias}) {
    rescale(bias, 0);
  }
  drop_output_biases(call);
}

/// The gates are scaled back, since a gate that is a step is ill-conditioned.
void large_norms(const subject& call, double size) {
  const auto& weights = call.weights;
  const double scale = std::sqrt(size);
  for (const auto& norm : {weights.norm_in, weights.norm_out}) {
    rescale(norm.weight, scale);
    rescale(norm.bias, 30 * scale);
  }
  for (const auto& layer : {weights.gate_a, weights.gate_b, weights.gate_out}) rescale(layer.weight, 1 / scale);
}

void uneven_norms(const subject& call, double size) {
  for (const auto& norm : {call.weights.norm_in, call.weights.norm_out}) {
    change(call, norm.weight, awkwardness::uneven_scales, size, 0);
  }
}

/// The gate ignores the one large channel, which would dominate a normalised row.
void raw_gate_beside_an_offset(const subject& call, double size) {
  call.options.gate_reads_raw = true;
  rescale(call.z.slice(3, 0, 1), 1, std::sqrt(size));
  rescale(call.weights.gate_out.weight.slice(1, 0, 1), 0);
}

}  // namespace

void rescale(const support::footprint& tensor, double scale, double shift) {
  const double largest = tensor.type == tw::element_type::float16 ? 65504 : 1e38;
  std::vector<double> values = support::device_values(tensor);
  for (double& value : values) value = std::clamp(scale * value + shift, -largest, largest);
  support::write_device(tensor, values.data());
}

const std::vector<twist>& twists() {
  static const std::vector<twist> all = {
      {"a loud channel behind shut gates", loud_channel_behind_shut_gates},
      {"every gate shut", every_gate_shut},
      {"a shut in some channels, and b in the others", gates_shut_by_turns},
      {"gates that z shuts in some lines", gates_shut_by_z},
      {"the output gate shut", output_gate_shut},
      {"a loud in some channels, and b in the others", loud_sides_by_turns},
      {"uneven channels", uneven_channels},
      {"a large mask", large_mask},
      {"a small mask", small_mask},
      {"a mask that is small in some lines", mask_small_in_some_lines},
      {"outliers in the mask", outliers_in_mask},
      {"an offset in z", offset_in_z},
      {"outliers in z", outliers_in_z},
      {"z constant in some lines", z_constant_in_some_lines},
      {"z small in some lines", z_small_in_some_lines},
      {"large norm weights and biases", large_norms},
      {"uneven norm weights", uneven_norms},
      {"a raw gate beside an offset", raw_gate_beside_an_offset},
  };
  return all;
}

}  // namespace triangle_support
