// Runs GRU calls and checks them against the reference.
#pragma once

#include <random>

#include "gru/model.hpp"
#include "gru/plain.hpp"
#include "support/testing.hpp"

namespace gru_fixture {

using support::rescale;

inline tw::gru_options options_for(bool portable, tw::precision mode = tw::precision::fp32) {
  tw::gru_options options;
  options.precision = mode;
  options.force_portable = portable;
  if (portable) options.shared_memory_limit = tw::detail::portable_shared_bytes;
  return options;
}

/// Runs a call with a poisoned workspace, and returns the kernel's description.
template <class T>
std::string run(const tw::gru<T>& gru, const tw::gru_args<T>& args) {
  support::device_pool scratch;
  REQUIRE_OK(gru.run(args, scratch.workspace(gru.workspace_bytes(args))));
  support::check_cuda(cudaDeviceSynchronize());
  CHECK(scratch.guards_intact());
  return gru.describe(args).kernel;
}

template <class T>
std::string run(const std::vector<tw::gru_layer>& layers, const tw::gru_options& options, const tw::gru_args<T>& args) {
  const auto gru = tw::gru<T>::create(layers, options);
  REQUIRE_OK(gru);
  return run(*gru, args);
}

template <class T>
void check_outputs(expectation& expected, const tw::gru_options& options, const tw::gru_args<T>& args) {
  CHECK(expected.output_error(args) <= support::tolerance<T>(options.precision));
  CHECK(expected.state_error(args) <= support::tolerance<T>(options.precision));
}

/// Holds the outputs to the accuracy rule: along the units, and along the steps.
template <class T>
void check_stretches(const expectation& expected, const expectation& plain, tw::precision mode,
                     const tw::gru_args<T>& args) {
  support::host_pool cpu;
  const double bound = support::tolerance<T>(mode);
  if (const tw::view<T, 4> y = tw::detail::gru::output_of(args, expected.y.extent(3)); y.present()) {
    for (const int axis : {3, 0})
      CHECK_STRETCHES(support::find_worst_stretch<T>(cpu.copy(y), expected.y, axis, bound, plain.y));
  }
  if (args.final_state.present()) {
    CHECK_STRETCHES(support::find_worst_stretch<T>(cpu.copy(args.final_state), expected.state, 2, bound, plain.state));
  }
}

template <class T>
void check_call(const support::device_pool& gpu, const std::vector<tw::gru_layer>& layers,
                const tw::gru_options& options, const tw::gru_args<T>& args) {
  expectation expected(layers, options, args);
  const std::string kernel = run(layers, options, args);
  CAPTURE(kernel, options.force_portable, tw::name_of(options.precision));
  check_outputs(expected, options, args);
  CHECK(gpu.guards_intact());
}

/// One reference serves both paths and, for float, both precisions.
template <class T>
void check_shape(const shape& sizes, bool reset_before = false) {
  INFO(sizes.text());
  support::device_pool gpu(static_cast<std::uint64_t>(sizes.hidden));
  const auto layers = random_layers<T>(gpu, sizes);
  tw::gru_args<T> args = random_args<T>(gpu, sizes);
  tw::gru_options options;
  options.reset_before = reset_before;
  expectation expected(layers, options, args);
  for (int variant = 0; variant < (std::is_same_v<T, float> ? 4 : 2); ++variant) {
    options = options_for(variant % 2 == 1, variant < 2 ? tw::precision::fp32 : tw::precision::tf32);
    options.reset_before = reset_before;
    args.y = gpu.poisoned<T>({sizes.steps, sizes.batch, sizes.directions(), sizes.hidden});
    args.final_state = gpu.poisoned<T>({sizes.cells(), sizes.batch, sizes.hidden});
    const std::string kernel = run(layers, options, args);
    CAPTURE(kernel, variant);
    check_outputs(expected, options, args);
  }
  CHECK(gpu.guards_intact());
}

inline std::vector<int> random_lengths(std::mt19937& random, const shape& sizes) {
  std::vector<int> lengths(static_cast<std::size_t>(sizes.batch));
  for (int& length : lengths) length = static_cast<int>(random() % static_cast<unsigned>(sizes.steps + 5)) - 2;
  return lengths;
}

}  // namespace gru_fixture
