// What the fused kernels share: their parameters, and the solve of one tile of samples around any network code.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/kernels/activation.cuh>
#include <tileweld/ode/kernels/geometry.cuh>
#include <tileweld/ode/kernels/second_solve.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// Equal steps of a one-stage method, of which only the end is wanted, skip the integrator's bookkeeping.
struct plain_steps {
  bool applies = false;
  float first_time = 0;
  float weight = 0;  // of the velocity
};

struct solve_params {
  view<const float, 2> x;  // at most `most_fused_samples`
  view<float, 2> y;
  view<float, 3> trajectory;
  float clamp_low = 0;
  float clamp_high = 0;
  goal wanted = goal::solution;
  even_grid grid;
  plain_steps plain;
  const listed_step* listed = nullptr;  // takes the place of the even grid's times
  first_layer_terms<float> terms;
  float* slopes = nullptr;
  int cluster = 1;
  packed_network network;
  ode_integrator method;
};

struct integrator_access {
  TILEWELD_DEVICE static float time_of(const ode_integrator& method, int stage, interval span) {
    return method.time_of(stage, span);
  }

  template <class... Args>
  TILEWELD_DEVICE static void finish_stage(const ode_integrator& method, Args&&... args) {
    method.finish_stage(args...);
  }
};

/// Hides a value's origin, so that the compiler derives addresses from it here and does not keep them in registers
/// through the whole solve.
TILEWELD_DEVICE unsigned computed_here(unsigned value) { return __shfl_xor_sync(all_lanes, value, 0); }

TILEWELD_DEVICE float2 load_pair(const float* constants) { return __ldg(reinterpret_cast<const float2*>(constants)); }

/// This lane's first vector of a unit.
template <class T>
TILEWELD_DEVICE const uint4* lane_of_unit(const packed_network& network, int unit) {
  return network.units + (unit * unit_vectors<T> + arch::lane_index());
}

/// The whole grid asks for weights in L2. Without this, the first step would wait for memory once in every layer.
TILEWELD_DEVICE void prefetch(const void* start, std::size_t bytes) {
  constexpr int line_bytes = arch::cache_line_bytes;
  for_each_index(static_cast<index_t>(ceil_div(bytes, line_bytes)),
                 [&](index_t line) { arch::prefetch_to_l2(static_cast<const char*>(start) + line * line_bytes); });
}

/// What the first layer adds, for all samples, to two neighbouring features.
TILEWELD_DEVICE float2 first_biases(const first_layer_terms<float>& terms, float t, index_t feature, float scale = 1) {
  const float2 bias = load_pair(terms.row + feature);
  const float2 slope = load_pair(terms.time_weights + feature);
  return {scale * fmaf(t, slope.x, bias.x), scale * fmaf(t, slope.y, bias.y)};
}

/// Carries x through all steps. `field(point, t, velocity)` is called from one place only; `record(slot)` follows the
/// steps that the trajectory asks for. Only the first `used` values matter.
template <int Threads, int Count, class Field, class Record>
TILEWELD_DEVICE void take_steps(const solve_params& p, float (&x)[Count], int used, const Field& field,
                                const Record& record) {
  const auto listing = [&](int step) { return p.listed != nullptr ? p.listed[step] : listed_step{p.grid[step], -1}; };
  float point[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) point[i] = x[i], x[i] = p.wanted == goal::field ? 0 : x[i];
  float t = integrator_access::time_of(p.method, 0, listing(0).span);
  int stage = 0;
  int step = 0;
#pragma unroll 1
  do {
    float velocity[Count];
    field(point, t, velocity);
    if (__builtin_expect(p.plain.applies, true)) {
#pragma unroll
      for (int i = 0; i < Count; ++i) point[i] = x[i] = fmaf(p.plain.weight, velocity[i], x[i]);
      t = fmaf(static_cast<float>(++step), p.grid.length, p.plain.first_time);
      continue;
    }
    listed_step now = listing(step);
    const index_t block_slopes = index_t{p.method.stages() - 1} * used * Threads;
    const ode_slopes slopes{p.slopes + blockIdx.x * block_slopes + arch::fresh_thread_index(), Threads};
    integrator_access::finish_stage(p.method, stage, velocity, now.span.length, x, point, slopes, used);
    if (++stage == p.method.stages()) {
      if (now.slot >= 0) record(now.slot);
      stage = 0;
      now = listing(least(++step, p.grid.steps - 1));
    }
    t = integrator_access::time_of(p.method, stage, now.span);
  } while (step < p.grid.steps);
}

/// The part of the state that a block or a warpgroup holds.
struct state_tile {
  int first;
  int live;  // samples
  int first_feature = 0;
  bool writes = true;                              // false where another block holds the same
  int values = (std::numeric_limits<int>::max)();  // that a thread uses, at most
};

/// Runs `evaluate`. A kernel that `Parks` keeps a few values of `x` in shared memory meanwhile. In a generic lambda,
/// CUDA 12.1 would compile these branches for the other kernels too.
template <bool Parks, class Mlp, class Evaluate>
TILEWELD_DEVICE void beside_state(float (&x)[Mlp::values], const Evaluate& evaluate) {
  if constexpr (Parks) Mlp::park(x);
  evaluate();
  if constexpr (Parks) Mlp::unpark(x);
}

/// Solves one tile of samples. An `Mlp` says which values a thread holds, through `sample` and `feature`, and evaluates
/// the network on them; if it `takes_activation`, the solve is compiled for each choice that `any_activation` narrows
/// to. The state stays in registers from the load to the store. second_solve.cuh says when it takes a second solve.
template <int Threads, bool Parks = false, class Mlp>
TILEWELD_DEVICE void solve_tile(Mlp& mlp, const solve_params& p, state_tile own) {
  constexpr int values = Mlp::values;
  const int used = least(own.values, +values);
  const auto unsolved = [&] {
    sample_set samples = all_lanes;
    if constexpr (Mlp::may_repeat) samples = mlp.unsolved();
    return samples;
  };
  // A value's place is the sum of its thread's and its own, which is a constant.
  const auto for_each_held = [&](const auto& tensor, index_t start, sample_set samples, const auto& body) {
    constexpr int axis = std::decay_t<decltype(tensor)>::rank - 2;
    const unsigned thread = computed_here(threadIdx.x);
    const int sample = Mlp::sample(thread, 0);
    const int feature = own.first_feature + Mlp::feature(thread, 0);
    const unsigned own_bits = Mlp::may_repeat ? samples >> thread % warp_size / 2 * 2 : all_lanes;
    const int features_left = static_cast<int>(tensor.extent(axis + 1)) - feature;
    index_t at = start + index_t{own.first + sample} * tensor.stride(axis) + feature * tensor.stride(axis + 1);
#pragma unroll
    for (int i = 0; i < values; ++i) {
      const bool wanted = i / 4 * 4 < used && (own_bits >> (Mlp::sample(0, i) == 0 ? 0 : 1) & 1) != 0;
      if (wanted && Mlp::sample(0, i) < own.live - sample && Mlp::feature(0, i) < features_left)
        body(i, tensor.data()[at]);
      at += (Mlp::sample(0, i + 1) - Mlp::sample(0, i)) * tensor.stride(axis) +
            (Mlp::feature(0, i + 1) - Mlp::feature(0, i)) * tensor.stride(axis + 1);
    }
  };

#pragma unroll 1
  while (true) {
    float x[values] = {};
    for_each_held(p.x, 0, unsolved(), [&](int i, const float& element) { x[i] = element; });

    const auto store = [&](const auto& tensor, index_t start, sample_set samples) {
      if (own.writes) for_each_held(tensor, start, samples, [&](int i, float& element) { element = x[i]; });
    };

    first_layer_terms<float> terms = p.terms;
    terms.first_sample = own.first;
    const auto solve = [&](auto... activation) {
      const auto field = [&](const float (&point)[values], float t, float (&velocity)[values]) {
        beside_state<Parks, Mlp>(x, [&] { mlp(activation..., point, t, terms, own.live, velocity); });
        terms.row += terms.row_pitch;
      };
      take_steps<Threads>(p, x, used, field,
                          [&](int slot) { store(p.trajectory, slot * p.trajectory.stride(0), unsolved()); });
    };
    if constexpr (Mlp::may_repeat) {
      activation_of<typename Mlp::arithmetic>(p.network).template narrow<typename Mlp::first_silu>(solve,
                                                                                                   mlp.repeats());
    } else if constexpr (Mlp::takes_activation) {
      activation_of<typename Mlp::arithmetic>(p.network).narrow(solve);
    } else {
      solve();
    }

    sample_set left = 0;
    if constexpr (Mlp::may_repeat)
      left = mlp.repeats() ? 0 : out_of_range<Mlp>(x, computed_here(threadIdx.x), own.live);
#pragma unroll
    for (int i = 0; i < values; ++i) x[i] = clamped(x[i], p.clamp_low, p.clamp_high);
    store(p.y, 0, unsolved() & ~left);
    if constexpr (Mlp::may_repeat) {
      mlp.repeat_for(left);
      if (mlp.repeats()) continue;
    }
    return;
  }
}

/// Calls `body(first, live)` for each tile of samples that this block's cluster solves.
template <int Samples, class Body>
TILEWELD_DEVICE void for_each_tile(const solve_params& p, unsigned cluster, const Body& body) {
  const auto batch = static_cast<int>(p.x.extent(0));
#pragma unroll 1
  for (auto first = static_cast<int>(blockIdx.x / cluster * Samples); first < batch;
       first += static_cast<int>(gridDim.x / cluster * Samples)) {
    body(first, least(batch - first, Samples));
  }
}

/// Steps travel to the device as kernel parameters, which a graph captures by value.
template <class Step>
struct step_batch {
  static constexpr int capacity = 224;
  Step steps[capacity];
};

template <class Step>
__global__ void store_steps(const __grid_constant__ step_batch<Step> batch, Step* to) {
  to[threadIdx.x] = batch.steps[threadIdx.x];
}

template <class Step>
class step_lister {
 public:
  status load(const device_facts& device) { return store_.load(device); }

  /// to[i] = step_at(i), for i below `count`.
  template <class StepAt>
  status run(Step* to, index_t count, const StepAt& step_at, cudaStream_t stream) const {
    for (index_t first = 0; first < count; first += step_batch<Step>::capacity) {
      const auto size = static_cast<int>(least<index_t>(count - first, step_batch<Step>::capacity));
      step_batch<Step> batch{};
      for (int i = 0; i < size; ++i) batch.steps[i] = step_at(first + i);
      TILEWELD_TRY(store_.reshaped({size}).launch(1, stream, batch, to + first));
    }
    return {};
  }

 private:
  kernel<void (*)(step_batch<Step>, Step*)> store_{store_steps<Step>};
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
