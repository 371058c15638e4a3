// Loads the step kernels, and picks one by the length and the layout of the states.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/hyena/kernels/step.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

template <class T>
class step_launcher {
 public:
  status load(const device_facts& device) {
    for (by_layout& each : kernels_) TILEWELD_TRY(load_kernels(device, each.dense, each.strided));
    return {};
  }

  status run(const step_call<T>& call, cudaStream_t stream) const {
    int longest = 0;
    for (int i = 0; i < call.filter_count; ++i) longest = greatest(longest, call.filters[i].entries);
    const int team = step_team(longest);
    const by_layout& of_team = kernels_[team == least_team ? 0 : team == step_lanes ? 1 : 2];
    const auto is_dense = [](const auto& state) { return !state.present() || state.stride(2) == 1; };
    const step_kernel& chosen =
        is_dense(call.initial_state) && is_dense(call.final_state) ? of_team.dense : of_team.strided;
    return chosen.launch(ceil_div(call.rows, step_threads / team), stream, call);
  }

 private:
  using step_kernel = kernel<void (*)(step_call<T>)>;

  struct by_layout {
    step_kernel dense;
    step_kernel strided;
  };

  template <int Team>
  static by_layout for_team() {
    constexpr launch_shape shape{step_threads, 0, launch_mode::overlapped};
    return {{mix_step<T, Team, true>, shape}, {mix_step<T, Team, false>, shape}};
  }

  by_layout kernels_[3] = {for_team<least_team>(), for_team<step_lanes>(), for_team<step_threads>()};
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
