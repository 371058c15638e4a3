// The kernels for small batches: a block, or a cluster, takes one tile of samples after another through the whole
// solve. resident_mlp.cuh and shared_mlp.cuh say who holds what.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/core/launch.cuh>
#include <tileweld/ode/resident_mlp.cuh>
#include <tileweld/ode/shared_mlp.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

/// Without this, the first step would wait for memory once in every layer.
template <class T>
TILEWELD_DEVICE void prefetch_network(const packed_network& network, int first_layer) {
  constexpr int line_bytes = 128;
  const auto prefetch = [](const void* start, std::size_t bytes) {
    for_each_index(static_cast<index_t>(ceil_div(bytes, line_bytes)),
                   [&](index_t line) { arch::prefetch_to_l2(static_cast<const char*>(start) + line * line_bytes); });
  };
  prefetch(network.biases, sizeof(float) * network.first_bias[network.layers]);
  prefetch(network.time_weights, sizeof(float) * unit_width * network.blocks[1]);
  prefetch(network.units + network.first_unit[first_layer] * unit_vectors<T>,
           sizeof(uint4) * unit_vectors<T> * (network.first_unit[network.layers] - network.first_unit[first_layer]));
}

template <int Samples, class Mlp>
TILEWELD_DEVICE void solve_tiles(Mlp& mlp, const solve_params& p, unsigned cluster) {
  const auto batch = static_cast<int>(p.x.extent(0));
#pragma unroll 1
  for (auto first = static_cast<int>(blockIdx.x / cluster * Samples); first < batch;
       first += static_cast<int>(gridDim.x / cluster * Samples)) {
    solve_tile<block_threads>(mlp, p, first, least(batch - first, Samples), blockIdx.x % cluster == 0);
  }
  if constexpr (arch::has_sm90a) {
    if (cluster > 1) arch::sync_cluster();
  }
}

template <class Arithmetic, int Samples>
__global__ void __launch_bounds__(block_threads, 1) block_kernel(const __grid_constant__ solve_params p) {
  if constexpr (arch::has_sm80) {
    prefetch_network<typename Arithmetic::element>(p.network, 0);
    shared_mlp<Arithmetic, Samples> mlp(p.network, arch::dynamic_shared(), static_cast<int>(blockIdx.x) % p.cluster,
                                        p.cluster);
    solve_tiles<Samples>(mlp, p, static_cast<unsigned>(p.cluster));
  }
}

template <class Arithmetic, int State, int Hidden, int Cluster>
__global__ void __launch_bounds__(block_threads, 1) resident_kernel(const __grid_constant__ solve_params p) {
  if constexpr (Cluster == 1 ? arch::has_sm80 : arch::has_sm90a) {
    prefetch_network<typename Arithmetic::element>(p.network, 2);
    resident_mlp<Arithmetic, State, Hidden, Cluster> mlp(p.network, static_cast<int>(blockIdx.x % Cluster));
    solve_tiles<mma_samples>(mlp, p, Cluster);
  }
}

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
