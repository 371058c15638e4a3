// The widths of the Hopper GEMM's tiles.
#include <tileweld/core/inspect.cuh>
#include <tileweld/gemm/engine.cuh>

#include "refit.hpp"

namespace refit {
namespace {

namespace gemm = tw::detail::gemm;

template <class T>
void add_races(sweep& timed) {
  constexpr bool split = gemm::exact_math<T> == gemm::math::split;
  gemm::engine<T, T, gemm::identity, gemm::k_major, gemm::exact_math<T>> engine;
  const tw::detail::device_facts device = example::unwrap(tw::detail::inspect_device<decltype(engine)>({}));
  if (!device.hopper) throw example::error(std::string("the costs are Hopper's, but ") + device.why_portable);
  example::check(engine.load(device));
  for (const int m : {1024, 5000, 32768}) {
    for (const int n : {96, 320, 768, 1536}) {
      for (const int k : {128, 512, 2048}) {
        support::device_pool gpu;
        const gemm::arguments<T, T> args{gpu.normal<T>({1, m, k}), gpu.normal<T>({1, n, k}),
                                         gpu.poisoned<T>({1, m, n})};
        const gemm::sizes size{1, m, n, gemm::count_stages(args.a), split};
        race& widths = timed.races.emplace_back();
        for (int width = 64; width <= gemm::all_widths::widest(split); width *= 2) {
          widths.push_back(time_candidate<gemm::costs>(
              [&](cudaStream_t stream) { return engine.run(args, {true, width}, {}, stream); },
              [=](const gemm::costs& costs) { return estimate_cycles(size, width, device.multiprocessors, costs); }));
        }
      }
    }
  }
}

}  // namespace

sweep sweep_gemm() {
  sweep timed = start_sweep<gemm::costs>("include/tileweld/gemm/plan.cuh");
  add_races<__nv_bfloat16>(timed);
  add_races<float>(timed);
  return timed;
}

}  // namespace refit
