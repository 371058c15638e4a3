// The convolution's tiles, and the ways to cut time and taps.
#include <dilated_conv_instances.cuh>

#include "refit.hpp"

namespace refit {
namespace {

namespace conv = tw::detail::dilated_conv;

template <class T>
race race_on(int channels, int taps, int dilation, int length, bool channels_first) {
  using engine = conv::engine<T, tw::automatic_tiles>;
  constexpr int elements = 1 << 24;
  support::device_pool gpu;
  tw::dilated_conv_weights weights;
  weights.weight = gpu.normal<T>({channels, channels, taps}, 0.1);
  tw::dilated_conv_options options;
  options.precision = tw::precision::tf32;
  options.dilation = dilation;
  const auto made = example::unwrap(tw::detail::create<tw::detail::owner<engine>, engine>(weights, options, nullptr));

  const tw::index_t extents[] = {elements / channels / length, channels, length};
  const support::placement where{channels_first ? std::vector{0, 1, 2} : std::vector{0, 2, 1}};
  tw::dilated_conv_args<T> args;
  args.x = args.residual = gpu.normal<T>(extents, 1, 0, where);
  args.y = gpu.poisoned<T>(extents, where);
  const conv::layer_call<T> call = made->call_for(args);
  const conv::call_shape shape = conv::shape_of(call);
  const tw::detail::device_facts device = made->device;
  const double best = choose_plan(shape, device).cost;

  race cuts;
  for_each_candidate(shape, device, [&](int tile, const conv::cut& how) {
    const conv::plan plan = evaluate(shape, device, tile, how);
    if (plan.cost > hopeless * best) return;
    cuts.push_back(time_candidate<conv::costs>(
        [&](cudaStream_t stream) { return made->launcher().enqueue(0, call, plan, {stream, nullptr}); },
        [=](const conv::costs& costs) { return evaluate(shape, device, tile, how, costs).cost; }));
  });
  return cuts;
}

}  // namespace

sweep sweep_dilated_conv() {
  sweep timed = start_sweep<conv::costs>("include/tileweld/dilated_conv/plan.cuh");
  for (const auto& [channels, taps] : {std::pair{32, 9}, {32, 31}, {64, 5}, {128, 7}, {384, 3}}) {
    for (const int dilation : {3, 20, 128}) {
      for (const auto& [length, channels_first] : {std::pair{6000, false}, {6000, true}, {3001, true}}) {
        timed.races.push_back(race_on<__nv_bfloat16>(channels, taps, dilation, length, channels_first));
        if (dilation == 20) timed.races.push_back(race_on<float>(channels, taps, dilation, length, channels_first));
      }
    }
  }
  return timed;
}

}  // namespace refit
