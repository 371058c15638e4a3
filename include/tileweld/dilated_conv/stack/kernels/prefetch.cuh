// Brings a stack's packed weights to L2 ahead of its first stage.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv::stack {

/// A small call would otherwise wait for memory at each stage. The next launch waits for this one alone, so it ends
/// only after the one before it. One block does that, and the others leave their room to the next launch.
template <int LineBytes>
__global__ void prefetch_weights(const char* weights, index_t lines) {
  arch::let_next_grid_start();
  for_each_index(lines, [&](index_t line) { arch::prefetch_to_l2(weights + line * LineBytes); });
  if (blockIdx.x == 0) arch::wait_for_previous_grid();
}

}  // namespace detail::dilated_conv::stack
TILEWELD_END_NAMESPACE
