// How a backward pass is cut into chunks of steps and blocks of samples. It runs without a GPU.
#pragma once

#include <tileweld/ode/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// A warp multiplies this many samples by as many outputs, and every width is padded to it.
inline constexpr int warp_side = 32;
inline constexpr int walk_threads = 256;
inline constexpr int max_chunk_steps = 64;  // which a kernel's parameters list

/// Of a layer's inputs, or for `layers`, of the network's outputs.
inline int padded_width(const network_shape& shape, int layer) {
  return round_up(layer == 0 ? static_cast<int>(shape.all_columns()) : shape.widths[layer], warp_side);
}

/// Every layer's inputs and gradients are kept for each evaluation of a chunk, until the weights' gradients are summed.
inline int chunk_steps(const network_shape& shape, index_t steps, int stages, index_t batch, int element_bytes) {
  constexpr index_t budget_bytes = index_t{256} << 20;
  index_t elements = 0;
  for (int layer = 0; layer < shape.layers; ++layer)
    elements += padded_width(shape, layer) + padded_width(shape, layer + 1);
  const index_t most = clamped<index_t>(budget_bytes / (elements * element_bytes * stages * batch), 1, max_chunk_steps);
  return static_cast<int>(steps == 0 ? 1 : ceil_div(steps, ceil_div(steps, most)));
}

/// Two warps' worth where that still fills the card, so that narrow layers keep more warps busy.
inline int block_samples(index_t samples, const device_facts& device) {
  return samples >= index_t{2} * warp_side * device.multiprocessors ? 2 * warp_side : warp_side;
}

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
