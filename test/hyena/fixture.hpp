// A Hyena operator with random weights and arguments, and the check of its output.
#pragma once

#include "model.hpp"

namespace hyena_test {

inline constexpr auto base = tw::hyena_form::base;
inline constexpr auto causal = tw::hyena_form::causal;
inline constexpr auto fp32 = tw::precision::fp32;
inline constexpr auto tf32 = tw::precision::tf32;

struct call {
  index_t batch = 2;
  index_t length = 300;
  bool portable = false;
  tw::precision mode = tw::precision::fp32;
  support::placement x = {};
  support::placement y = {};
};

/// With which a float projection to so many `outputs` fills half of the card.
inline index_t batch_for_split_weights(index_t length, index_t outputs) {
  const int multiprocessors = support::multiprocessors();
  return tw::detail::ceil_div(index_t{multiprocessors} * 128 * 64, length * outputs);
}

template <class T, class Tiles = tw::automatic_tiles>
struct fixture {
  support::device_pool gpu;
  tw::hyena_weights weights;
  tw::hyena_options options;
  tw::hyena<T, Tiles> layer;
  tw::hyena_args<T> args;
  tw::device_span workspace;

  fixture(const model& shape, const call& how, std::uint64_t seed = 1)
      : gpu(seed),
        weights(shape.weights<T>(gpu)),
        options(shape.options(how.portable, how.mode)),
        layer(example::unwrap(tw::hyena<T, Tiles>::create(weights, options))),
        args{gpu.normal<T>({how.batch, how.length, shape.features()}, 1, 0, how.x),
             gpu.poisoned<T>({how.batch, how.length, shape.features()}, how.y)},
        workspace(gpu.workspace(layer.workspace_bytes(args))) {}

  void check_output(const tw::view<const T, 3>& x, const tw::view<const T, 3>& y) {
    support::host_pool cpu;
    const tw::hyena_args<double> want{cpu.copy(x), cpu.poisoned({y.extent(0), y.extent(1), y.extent(2)})};
    REQUIRE_OK(tw::reference::hyena(on_host(weights, cpu), options, want));
    INFO(layer.describe(args).kernel);
    CHECK(support::relative_error(cpu.copy(y), want.y) < support::tolerance<T>(options.precision));
    CHECK(gpu.guards_intact());
  }

  bool uses(const char* kernel) const { return layer.describe(args).kernel.find(kernel) != std::string::npos; }
  bool is_hopper() const { return layer.describe(args).path == tw::path::hopper; }

  void run_and_check() {
    REQUIRE_OK(layer.run(args, workspace));
    check_output(args.x, args.y);
  }
};

template <class T>
void check_mixer(const model& shape, const tw::hyena_mixer_args<T>& args, support::device_pool& gpu, bool portable) {
  const tw::hyena_weights weights = shape.weights<float>(gpu);
  const auto mixer = example::unwrap(tw::hyena_mixer<T>::create(weights.mixer, shape.options(portable)));
  REQUIRE_OK(mixer.run(args, gpu.workspace(mixer.workspace_bytes(args))));

  support::host_pool cpu;
  const tw::hyena_mixer_args<double> want = on_host(args, cpu);
  REQUIRE_OK(tw::reference::hyena_mixer(on_host(weights, cpu).mixer, shape.options(), want));
  INFO(mixer.describe(args).kernel);
  CHECK(support::relative_error(cpu.copy(args.y), want.y) < support::tolerance<T>());
  CHECK(gpu.guards_intact());
}

}  // namespace hyena_test
