// What the fused kernels share: their parameters, and the solve of one tile of samples around any network code.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/ode/integrator.cuh>
#include <tileweld/ode/network.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

struct alignas(16) listed_step {
  interval span;
  int slot;  // where the state after it goes in the trajectory, or -1
};

struct solve_params {
  view<const float, 2> x;  // at most `most_fused_samples`
  view<float, 2> y;
  view<float, 3> trajectory;
  float clamp_low = 0;
  float clamp_high = 0;
  goal wanted = goal::solution;
  even_grid grid;
  const listed_step* listed = nullptr;  // takes the place of the even grid's times
  first_layer_terms<float> terms;
  int row_pitch = 0;  // from one stage's `terms.row` to the next one's
  float* slopes = nullptr;
  int cluster = 1;
  packed_network network;
  ode_integrator method;
};

struct integrator_access {
  template <int Count, class Field>
  TILEWELD_DEVICE static void advance(const ode_integrator& method, float (&x)[Count], interval span, Field& field,
                                      ode_slopes slopes) {
    method.advance(x, span, field, slopes);
  }
};

/// Hides a value's origin, so that the compiler derives addresses from it here and does not keep them in registers
/// through the whole solve.
TILEWELD_DEVICE unsigned computed_here(unsigned value) { return __shfl_sync(all_lanes, value, arch::lane_index()); }

TILEWELD_DEVICE float2 load_pair(const float* constants) { return __ldg(reinterpret_cast<const float2*>(constants)); }

/// This lane's first vector of a unit.
template <class T>
TILEWELD_DEVICE const uint4* lane_of_unit(const packed_network& network, int unit) {
  return network.units + (unit * unit_vectors<T> + arch::lane_index());
}

/// What the first layer adds, for all samples, to two neighbouring features.
TILEWELD_DEVICE float2 first_biases(const first_layer_terms<float>& terms, float t, index_t feature) {
  const float2 bias = load_pair(terms.row + feature);
  const float2 slope = load_pair(terms.time_weights + feature);
  return {fmaf(t, slope.x, bias.x), fmaf(t, slope.y, bias.y)};
}

/// Solves the `live` samples from `first` on. An `Mlp` says which values a thread holds, through `sample` and
/// `feature`, and evaluates the network on them. The state stays in registers from the load to the store.
template <int Threads, class Mlp>
TILEWELD_DEVICE void solve_tile(Mlp& mlp, const solve_params& p, int first, int live, bool writes) {
  constexpr int values = Mlp::values;
  // A value's place is the sum of its thread's and its own, which is a constant.
  const auto for_each_held = [&](const auto& tensor, index_t start, const auto& body) {
    constexpr int axis = std::decay_t<decltype(tensor)>::rank - 2;
    const unsigned thread = computed_here(threadIdx.x);
    const int sample = Mlp::sample(thread, 0);
    const int feature = Mlp::feature(thread, 0);
    const int features_left = static_cast<int>(tensor.extent(axis + 1)) - feature;
    index_t at = start + index_t{first + sample} * tensor.stride(axis) + feature * tensor.stride(axis + 1);
#pragma unroll
    for (int i = 0; i < values; ++i) {
      if (Mlp::sample(0, i) < live - sample && Mlp::feature(0, i) < features_left) body(i, tensor.data()[at]);
      at += (Mlp::sample(0, i + 1) - Mlp::sample(0, i)) * tensor.stride(axis) +
            (Mlp::feature(0, i + 1) - Mlp::feature(0, i)) * tensor.stride(axis + 1);
    }
  };

  float x[values] = {};
  for_each_held(p.x, 0, [&](int i, const float& element) { x[i] = element; });

  const auto store = [&](const auto& tensor, index_t start) {
    for_each_held(tensor, start, [&](int i, float& element) { element = x[i]; });
  };

  first_layer_terms<float> terms = p.terms;
  if (terms.sample_rows != nullptr) terms.sample_rows += first * terms.pitch;
  auto field = [&](const float (&point)[values], float t, float (&velocity)[values]) {
    mlp(point, t, terms, live, velocity);
    terms.row += p.row_pitch;
    if (p.wanted == goal::field) {
#pragma unroll
      for (int i = 0; i < values; ++i) x[i] = 0;
    }
  };
  const index_t block_slopes = static_cast<index_t>(p.method.stages() - 1) * values * Threads;
  const ode_slopes slopes{p.slopes + blockIdx.x * block_slopes + threadIdx.x, Threads};

#pragma unroll 1
  for (int step = 0; step < p.grid.steps; ++step) {
    const listed_step now = p.listed != nullptr ? p.listed[step] : listed_step{p.grid[step], -1};
    integrator_access::advance(p.method, x, now.span, field, slopes);
    if (now.slot >= 0 && writes) store(p.trajectory, now.slot * p.trajectory.stride(0));
  }
#pragma unroll
  for (int i = 0; i < values; ++i) x[i] = clamped(x[i], p.clamp_low, p.clamp_high);
  if (writes) store(p.y, 0);
}

/// The exact inverse of a power of two.
TILEWELD_DEVICE float inverse_power_of_two(float scale) {
  return __uint_as_float(2 * __float_as_uint(1) - __float_as_uint(scale));
}

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
