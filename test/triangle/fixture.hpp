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

/// Change any field, then call `check`, which takes both paths.
template <class Form, class Tiles = tw::automatic_tiles>
struct fixture {
  using T = typename Form::type;

  explicit fixture(const sizes& size, bool incoming = false, std::uint64_t seed = 1)
      : gpu(seed),
        shape{size.batch, size.length, size.length, size.channels},
        weights(random_weights<float>(gpu, size.channels, size.hidden, true)) {
    options.precision = Form::mode;
    if (incoming) options.direction = tw::triangle_direction::incoming;
    args.z = z = gpu.normal<T>(shape);
    args.mask = random_mask(gpu, size.batch, size.length);
    args.out = gpu.poisoned<T>(shape);
  }

  void choose_path(bool portable) {
    options.force_portable = portable;
    options.shared_memory_limit = portable ? tw::detail::portable_shared_bytes : 0;
  }

  tw::triangle<T, Tiles> create() const {
    auto update = tw::triangle<T, Tiles>::create(weights, options);
    REQUIRE_OK(update);
    return *std::move(update);
  }

  /// Returns the text of `describe`.
  std::string run() {
    const auto update = create();
    REQUIRE_OK(update.run(args, gpu.workspace(update.workspace_bytes(args))));
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
    const tw::description told = update.describe(args);
    if (options.force_portable) CHECK(told.path == tw::path::portable);
    return told.kernel;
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

  /// Returns the kernels of the faster path.
  std::string check() { return check(expected()); }

  template <class Want>
  std::string check(const Want& want) {
    const tw::view<double, 4> before = cpu.copy(args.out);
    std::string kernels;
    for (const bool portable : {true, false}) {
      choose_path(portable);
      kernels = run();
      INFO(kernels);
      REQUIRE(support::relative_error(cpu.copy(args.out), want) <= support::tolerance<T>(options.precision));
      if (portable) support::write(args.out, before);
    }
    REQUIRE(gpu.guards_intact());
    return kernels;
  }

  /// For large calls that are not in place.
  void check_sample() {
    const sampled_reference want(weights, options, args);
    const tw::device_span workspace = gpu.workspace(create().workspace_bytes(args));
    for (const bool portable : {true, false}) {
      choose_path(portable);
      const auto update = create();
      INFO(update.describe(args).kernel);
      REQUIRE_OK(update.run(args, workspace));
      REQUIRE(want.error(args.out) <= tolerance);
      support::check_cuda(
          cudaMemset(args.out.data(), support::poison, static_cast<std::size_t>(args.out.size()) * sizeof(T)));
      support::check_cuda(cudaMemset(workspace.data, support::poison, workspace.bytes));
    }
    REQUIRE(gpu.guards_intact());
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
