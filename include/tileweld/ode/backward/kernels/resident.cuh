// `retrace` for a small batch, with the weights in registers.
//
// On the way back a network is a network too: the transposed layers in reverse order, without biases, and with a
// product by the slope for each activation. So this is `resident_mlp`, between the steps of the tableau's adjoint.
//
// The slopes lie one evaluation before the gradients that they become. Both blocks of a cluster read those of the first
// layer, and one would otherwise overwrite what the other has yet to read.
#pragma once

#include <tileweld/ode/backward/kernels/walker.cuh>
#include <tileweld/ode/kernels/resident_mlp.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// What stands for the activation, in one evaluation of a tile. The block stores `Own` features of each hidden layer.
template <class G, int Own>
struct slope_choice {
  static constexpr float input_scale = 1;
  static constexpr bool hides_infinity = false;
  const walk<G>& all;
  weight_traits traits;
  int rank;
  int first_row;  // of the chunk's matrices
  int live;
};

}  // namespace detail::ode::backward

namespace detail::ode {

template <int Count, class G, int Own>
class activation_job<Count, backward::slope_choice<G, Own>> {
  using choice = backward::slope_choice<G, Own>;
  using pair = tile::fetched_vector<G, 2>;

 public:
  template <class Find>
  TILEWELD_DEVICE void prepare(const choice& own, const Find& find) {
    const quad_place place = find();
    const backward::walked_layer<G>& layer = own.all.layer[own.all.layers - 2 - place.layer];
    const int pitch = own.all.gradient_pitch;
    gradients_ = layer.gradients + ((own.first_row + place.sample) * pitch + place.feature);
    samples_ = place.feature < layer.width ? own.live - place.sample : 0;
    const G* slopes = gradients_ - own.all.batch * pitch;
    // One instruction asks for all of the warp's slopes in the next evaluation.
    const int wanted = place.feature / 2 % (Count / 2);
    if (wanted % 2 < samples_ && own.first_row >= own.all.batch)
      arch::prefetch_to_l2(slopes + (offset(wanted, pitch) - own.all.batch * pitch));
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) slopes_[i] = i % 2 < samples_ ? pair::from(slopes + offset(i, pitch)) : pair{};
    if (Own < backward::resident::hidden && place.feature / Own != own.rank) samples_ = 0;
  }

  TILEWELD_DEVICE void finish(const choice& own, float* values) const {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      float products[2];
      slopes_[i].widen(products);
#pragma unroll
      for (int k = 0; k < 2; ++k) products[k] = values[i / 2 * 4 + 2 * k + i % 2] *= products[k];
      if (i % 2 < samples_) tile::store_vector(gradients_ + offset(i, own.all.gradient_pitch), products);
    }
  }

 private:
  /// Of the pair of features in quad i / 2 and sample i % 2.
  TILEWELD_DEVICE static int offset(int i, int pitch) { return i % 2 * pitch + i / 2 * 16; }

  pair slopes_[Count / 2];
  G* gradients_;
  int samples_;  // of the two, those whose gradients the thread stores
};

}  // namespace detail::ode

namespace detail::ode::backward {

/// A cluster for each tile. `reversed` is the network on the way back.
template <class Arithmetic, class G = typename Arithmetic::element>
__global__ void __launch_bounds__(Arithmetic::split ? cluster_bound(block_threads) : block_threads, 1)
    retrace_resident(const __grid_constant__ walk<G> all, const __grid_constant__ adjoint<float> back,
                     const __grid_constant__ packed_network reversed) {
  if constexpr (Arithmetic::split ? arch::has_sm90 : arch::has_sm80) {
    constexpr resident_layout layout = resident::layout_of(Arithmetic::planes, Arithmetic::scaled);
    constexpr int samples = layout.groups * mma_samples;
    using mlp_type = resident_mlp<Arithmetic, samples, resident::state, resident::hidden, layout.cluster>;
    const auto rank = static_cast<int>(blockIdx.x % layout.cluster);
    const auto first = static_cast<int>(blockIdx.x / layout.cluster * samples);
    const int live = least(all.batch - first, +samples);
    const int stages = all.method.stages;
    slope_choice<G, resident::hidden / layout.cluster> slopes{all, activation_of<Arithmetic>(reversed).traits, rank,
                                                              first + all.steps * stages * all.batch, live};
    mlp_type mlp(reversed, rank);

    // Calls `body(i, sample, feature)` for the thread's part of the state.
    const auto for_each_held = [&](const auto& body) {
      const auto thread = static_cast<unsigned>(arch::fresh_thread_index());
#pragma unroll
      for (int i = 0; i < mlp_type::values; ++i) {
        if (mlp_type::sample(thread, i) < live && mlp_type::feature(thread, i) < back.d_state.extent(1))
          body(i, first + mlp_type::sample(thread, i), mlp_type::feature(thread, i));
      }
    };
    const auto store_last_gradients = [&](const quad& values) {
      const walked_layer<G>& last = all.layer[all.layers - 1];
      const auto thread = static_cast<unsigned>(arch::fresh_thread_index());
      const int sample = mlp_type::sample(thread, 0);
      const int feature = mlp_type::feature(thread, 0);
      const int left = rank == 0 && feature < last.width ? live - sample : 0;
      G* to = last.gradients + ((slopes.first_row + sample) * all.gradient_pitch + feature);
      if (left > 0) tile::store_vector(to, {values[0], values[2]});
      if (left > 1) tile::store_vector(to + all.gradient_pitch, {values[1], values[3]});
    };

    // The inputs' gradients at the step's later stages, and then `d_state`, which the last row of the tableau weighs.
    float4 kept[ode_tableau::max_stages + 1];
    quad d_state = {};
    for_each_held([&](int i, int sample, int feature) { d_state[i] = back.d_state(sample, feature); });
#pragma unroll 1
    for (int index = all.steps - 1; index >= 0; --index) {
      const walked_step<float>& step = all.step[index];
      if (__builtin_expect(step.slot >= 0, false))
        for_each_held(
            [&](int i, int sample, int feature) { d_state[i] += back.d_trajectory(step.slot, sample, feature); });
      const auto weighted = [&](float4 term, int row, int stage) {
        const float weight = step.length * all.method.weight(row, stage);
        return float4{weight * term.x, weight * term.y, weight * term.z, weight * term.w};
      };
      kept[stages] = as_vector(d_state);
      const float4 last = weighted(kept[stages], stages, stages - 1);
      quad d_outputs = {last.x, last.y, last.z, last.w};
#pragma unroll 1
      for (int stage = stages - 1;; --stage) {
        slopes.first_row -= all.batch;
        store_last_gradients(d_outputs);
        mlp(slopes, d_outputs, 0, {reversed.biases, reversed.biases}, live, d_state);
        if (__builtin_expect(stage == 0, true)) break;
        kept[stage] = as_vector(d_state);
        d_outputs[0] = d_outputs[1] = d_outputs[2] = d_outputs[3] = 0;
#pragma unroll 1
        for (int later = stage; later <= stages; ++later)
          add_vector(d_outputs, weighted(kept[later], later, stage - 1));
      }
#pragma unroll 1
      for (int later = 1; later < stages; ++later) add_vector(d_state, kept[later]);
      add_vector(d_state, kept[stages]);
    }
    if (rank == 0) for_each_held([&](int i, int sample, int feature) { back.d_state(sample, feature) = d_state[i]; });
  }
}

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
