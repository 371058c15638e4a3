// Under fixed steps, all samples share the time. So before a narrow network's solve, this kernel works out what depends
// on nothing else, once for each evaluation: the time biases, and what the second layer gets from those parts of a wide
// first layer that read no state, such as a branch for shared conditioning.
#pragma once

#include <tileweld/ode/general/kernels/solve.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

/// An output's product with `count` inputs from `first` on, and its bias.
TILEWELD_DEVICE float affine_output(const packed_matrix<float>& matrix, int output, const float* inputs, int first,
                                    int count) {
  float sums[run_of<float>] = {};
#pragma unroll 4
  for (int k = first; k < first + count; k += run_of<float>) {
    float weights[run_of<float>];
    decode(weights, matrix, output, k / run_of<float>);
#pragma unroll
    for (int i = 0; i < run_of<float>; ++i)
      sums[i] = fmaf(weights[i], inputs[k + i] * (matrix.factors == nullptr ? 1 : matrix.factors[k + i]), sums[i]);
  }
  return fmaf(sums[0] + sums[1] + (sums[2] + sums[3]), matrix.constant(output_constant::unscale)[output],
              matrix.constant(output_constant::bias)[output]);
}

/// Block (x, y) writes row y of evaluation x. It has a thread for each feature of the narrow width.
template <class Real>
__global__ void tabulate_shared_terms(const __grid_constant__ solve_call<Real> call,
                                      const __grid_constant__ packed_network<Real> network, const shared_terms terms) {
  if constexpr (arch::has_sm90a) {
    __shared__ float inputs[widest_narrow];
    __shared__ float hidden[most_first_parts * widest_narrow];
    const auto evaluation = static_cast<int>(blockIdx.x);
    const auto index = static_cast<int>(blockIdx.y);
    const auto own = static_cast<int>(threadIdx.x);
    const auto width = static_cast<int>(blockDim.x);
    const double begin = call.mark_at(evaluation / call.method.stages).time;
    const double length = call.mark_at(evaluation / call.method.stages + 1).time - begin;
    const double t = begin + call.method.offsets[evaluation % call.method.stages] * length;
    const auto feature = [&](index_t i) {
      return call.given_features.data() == nullptr ? call.inputs.template time_feature<float>(t, static_cast<int>(i))
                                                   : call.given_features(evaluation, i);
    };
    float& result = terms.row(evaluation, index, width)[own];

    if (index + 1 < network.layers) {
      if (!network.layer[index].parts.time_bias) return;
      inputs[own] = own < terms.time_features ? feature(own) : 0;
      __syncthreads();
      result = affine_output(network.layer[index].time_bias, own, inputs, 0, terms.time_features);
    } else if (terms.stateful_outputs != nullptr) {
      const ode_columns& columns = call.columns;
      inputs[own] = is_among(columns.time, own)           ? feature(own - columns.time.first)
                    : is_among(columns.conditioning, own) ? call.conditioning(0, own - columns.conditioning.first)
                                                          : 0;
      __syncthreads();
      const packed_matrix<float>& first = network.layer[0].linear;
      const int stateless = terms.stateful_parts(width) * width;
      for (int output = stateless + own; output < first.pitch(); output += width) {
        float value[] = {affine_output(first, output, inputs, 0, call.all_columns)};
        tile::activate_each<tile::accuracy::full>(network.function, value);
        hidden[output] = value[0];
      }
      __syncthreads();
      result = affine_output(network.layer[1].linear, own, hidden, stateless, first.outputs - stateless);
    }
  }
}

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
