// The kernels for small batches: a block, or a cluster, takes one tile of samples after another through the whole
// solve. resident_mlp.cuh and shared_mlp.cuh say who holds what.
#pragma once

#include <tileweld/ode/kernels/resident_mlp.cuh>
#include <tileweld/ode/kernels/shared_mlp.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

template <class T>
TILEWELD_DEVICE void prefetch_network(const packed_network& network, int first_layer) {
  prefetch(network.biases, sizeof(float) * network.first_bias[network.layers]);
  prefetch(network.time_weights, sizeof(float) * unit_width * network.blocks[1]);
  prefetch(network.units + network.first_unit[first_layer] * unit_vectors<T>,
           sizeof(uint4) * unit_vectors<T> * (network.first_unit[network.layers] - network.first_unit[first_layer]));
}

/// Asks for the first tile's state, which then arrives together with the weights.
TILEWELD_DEVICE void prefetch_state(const solve_params& p, int first, int samples) {
  constexpr unsigned sector_floats = 8;
  const unsigned sample = threadIdx.x % samples + first;
  const unsigned feature = threadIdx.x / samples * sector_floats;
  if (sample < p.x.extent(0) && feature < p.x.extent(1)) arch::prefetch_to_l2(&p.x(sample, feature));
}

/// The last round's tiles have only `Short` samples, if that is enough. Only single blocks have any.
template <int Samples, int Short = Samples, class Mlp>
TILEWELD_DEVICE void solve_tiles(Mlp& mlp, const solve_params& p, unsigned cluster) {
  const auto solve = [&](int first, int live) {
    solve_tile<block_threads>(mlp, p, {first, live, 0, blockIdx.x % cluster == 0});
  };
  if constexpr (Short == Samples) {
    for_each_tile<Samples>(p, cluster, solve);
  } else {
    const auto batch = static_cast<int>(p.x.extent(0));
    const auto blocks = static_cast<int>(gridDim.x);
#pragma unroll 1
    for (int start = 0;; start += blocks * Samples) {
      const int size = batch - start <= blocks * Short ? Short : Samples;
      const int first = start + static_cast<int>(blockIdx.x) * size;
      if (first >= batch) return;
      solve(first, least(batch - first, size));
    }
  }
}

template <class Arithmetic, int Samples>
__global__ void __launch_bounds__(block_threads, 1) block_kernel(const __grid_constant__ solve_params p) {
  if constexpr (arch::has_sm80) {
    prefetch_network<typename Arithmetic::element>(p.network, 0);
    shared_mlp<Arithmetic, Samples, true> mlp(p.network, arch::dynamic_shared(),
                                              static_cast<int>(blockIdx.x) % p.cluster, p.cluster);
    solve_tiles<Samples>(mlp, p, static_cast<unsigned>(p.cluster));
  }
}

template <class Arithmetic, int Samples, int State, int Hidden, int Cluster>
__global__ void __launch_bounds__(Cluster == 1 ? block_threads : cluster_bound(block_threads), 1)
    resident_kernel(const __grid_constant__ solve_params p) {
  if constexpr (Cluster == 1 ? arch::has_sm80 : arch::has_sm90) {
    prefetch_network<typename Arithmetic::element>(p.network, 2);
    prefetch_state(p, static_cast<int>(blockIdx.x / Cluster * Samples), Samples);
    resident_mlp<Arithmetic, Samples, State, Hidden, Cluster> mlp(p.network, static_cast<int>(blockIdx.x % Cluster));
    solve_tiles<Samples, resident_short_samples(Samples, Cluster)>(mlp, p, Cluster);
  }
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
