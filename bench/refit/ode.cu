// The sampler's kernels and clusters.
#include <ode_instances.cuh>

#include "refit.hpp"

namespace refit {
namespace {

namespace ode = tw::detail::ode;

template <class T>
void add_races(sweep& timed, tw::precision mode, int state, int hidden, int layers, void* workspace) {
  using engine = ode::engine<T, tw::automatic_tiles>;
  support::device_pool gpu;
  tw::ode_weights weights;
  for (int i = 0; i <= layers; ++i)
    weights.layers.push_back({gpu.linear<T>(i == layers ? state : hidden, i == 0 ? state + 1 : hidden)});
  tw::ode_options options;
  options.precision = mode;
  const auto made = example::unwrap(tw::detail::create<tw::detail::owner<engine>, engine>(weights, options, nullptr));
  const int planes = std::is_same_v<T, float> && mode == tw::precision::fp32 ? 2 : 1;

  for (const int batch : {4, 12, 100, 700, 3000, 16384}) {
    tw::ode_args<T> args;
    args.x = gpu.normal<float>({batch, state});
    args.y = gpu.poisoned<float>({batch, state});
    args.steps = 16;
    const ode::candidate_list& kernels = made->candidates();
    const auto estimate_of = [&](std::size_t index) {
      return [=, kernel = kernels[index], shape = ode::network_shape(made->problem), device = made->device](
                 const ode::costs& costs) { return ode::estimate(kernel, shape, planes, costs).cycles(batch, device); };
    };
    const double best = estimate_of(choose(kernels, made->problem, planes, batch, made->device))({});
    race& candidates = timed.races.emplace_back();
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      if (estimate_of(i)({}) > hopeless * best) continue;
      candidates.push_back(time_candidate<ode::costs>(
          [&](cudaStream_t stream) { return made->run(ode::problem::call_of(args), i, workspace, stream); },
          estimate_of(i)));
    }
  }
}

}  // namespace

sweep sweep_ode(void* workspace) {
  sweep timed = start_sweep<ode::costs>("include/tileweld/ode/kernels/costs.cuh");
  for (const auto& [state, hidden] :
       {std::pair{8, 64}, {24, 128}, {48, 256}, {16, 512}, {128, 512}, {200, 1024}, {600, 1536}}) {
    for (const int layers : {2, 4}) {
      add_races<__nv_bfloat16>(timed, tw::precision::fp32, state, hidden, layers, workspace);
      add_races<float>(timed, tw::precision::tf32, state, hidden, layers, workspace);
      add_races<float>(timed, tw::precision::fp32, state, hidden, layers, workspace);
    }
  }
  return timed;
}

}  // namespace refit
