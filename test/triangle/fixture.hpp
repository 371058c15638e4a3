// One call of the operator on random tensors, held against the reference.
#pragma once

#include <tileweld/triangle.cuh>

#include "support/testing.hpp"
#include "triangle/model.hpp"

namespace triangle_support {

/// Each element type, with each arithmetic that it has.
template <class T, tw::precision Mode = tw::precision::fp32>
struct form {
  using type = T;
  static constexpr tw::precision mode = Mode;
};
using fp32 = form<float>;
using tf32 = form<float, tw::precision::tf32>;
using fp16 = form<__half>;
using bf16 = form<__nv_bfloat16>;
using fp64 = form<double>;

struct sizes {
  index_t batch;
  index_t length;
  index_t channels;
  index_t hidden;
};

/// Change any field, then call `run` or `check`.
template <class Form, class Tiles = tw::automatic_tiles>
struct fixture {
  using T = typename Form::type;

  fixture(const sizes& size, bool portable, bool incoming = false, std::uint64_t seed = 1)
      : gpu(seed),
        shape{size.batch, size.length, size.length, size.channels},
        weights(random_weights<float>(gpu, size.channels, size.hidden, true)) {
    options.precision = Form::mode;
    options.force_portable = portable;
    if (portable) options.shared_memory_limit = tw::detail::portable_shared_bytes;
    if (incoming) options.direction = tw::triangle_direction::incoming;
    args.z = z = gpu.normal<T>(shape);
    args.mask = random_mask(gpu, size.batch, size.length);
    args.out = gpu.poisoned<T>(shape);
  }

  tw::triangle<T, Tiles> create() const {
    auto update = tw::triangle<T, Tiles>::create(weights, options);
    REQUIRE_OK(update);
    return *std::move(update);
  }

  tw::description run() {
    const auto update = create();
    REQUIRE_OK(update.run(args, gpu.workspace(update.workspace_bytes(args))));
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
    REQUIRE(gpu.guards_intact());
    return update.describe(args);
  }

  /// What the reference makes of the inputs as they are now.
  tw::view<double, 4> expected() {
    tw::triangle_args<double> host;
    host.z = cpu.copy(args.z);
    host.mask = cpu.copy(args.mask);
    host.residual = cpu.copy(args.residual);
    host.out = cpu.poisoned(shape);
    REQUIRE_OK(tw::reference::triangle(on_host(cpu, weights), options, host));
    return host.out;
  }

  tw::description check() {
    const tw::view<double, 4> want = expected();
    tw::description told = run();
    INFO(told.kernel);
    REQUIRE(support::relative_error(cpu.copy(args.out), want) <= tolerance);
    return told;
  }

  void check_sample() {
    INFO(run().kernel);
    REQUIRE(sampled_error(weights, options, args) <= tolerance);
  }

  static constexpr double tolerance = support::tolerance<T>(Form::mode);
  support::device_pool gpu;
  support::host_pool cpu;
  index_t shape[4];
  tw::view<T, 4> z;
  tw::triangle_weights weights;
  tw::triangle_options options;
  tw::triangle_args<T> args;
};

}  // namespace triangle_support
