// One call of the operator on random tensors, held against the reference.
#pragma once

#include <tileweld/triangle.cuh>

#include "support/testing.hpp"
#include "triangle/model.hpp"
#include "triangle/plain.hpp"
#include "triangle/twists.hpp"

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

/// The `z` and `mask` of a file, for the reference.
inline tw::triangle_args<double> host_args_in(const example::safetensors& file, support::host_pool& cpu) {
  const tw::any_view<4> z = file.tensor<4>("z");
  const auto wide = cpu.poisoned({z.extent(0), z.extent(1), z.extent(2), z.extent(3)});
  const std::vector<double> values = support::host_values(tw::detail::footprint::of(z));
  std::copy(values.begin(), values.end(), wide.data());
  tw::triangle_args<double> args;
  args.z = wide;
  args.mask = file.tensor<3>("mask");
  args.out = cpu.poisoned({z.extent(0), z.extent(1), z.extent(2), z.extent(3)});
  return args;
}

/// Change any field, then call `check`, which takes both paths.
template <class Form, class Tiles = tw::automatic_tiles>
struct fixture {
  using T = typename Form::type;

  explicit fixture(const sizes& size, bool incoming = false, std::uint64_t seed = 1)
      : gpu(seed),
        hidden(size.hidden),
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

  /// Draws weights and a mask of T, which is how PyTorch would hold them, and then twists the call.
  void apply(const twist& chosen, double size, unsigned seed) {
    std::mt19937 random(seed);
    weights = random_weights<T>(gpu, shape[3], hidden, true);
    args.mask = gpu.uniform<T>({shape[0], shape[1], shape[2]}, 0, 1, support::random_placement(random, 3));
    const subject call{weights, z, args.mask, options, random};
    chosen.apply(call, size);
  }

  /// The inputs as they are now, and room for a result.
  tw::triangle_args<double> host_args() {
    return {cpu.copy(args.z), cpu.copy(args.mask), cpu.copy(args.residual), cpu.poisoned(shape)};
  }

  /// What the reference makes of them.
  tw::view<double, 4> expected() {
    const tw::triangle_args<double> host = host_args();
    REQUIRE_OK(tw::reference::triangle(on_host(cpu, weights), options, host));
    return host.out;
  }

  /// Gives `judge` the output of each path, and returns the kernels of the faster one.
  template <class Judge>
  std::string on_both_paths(const Judge& judge) {
    const tw::view<double, 4> before = cpu.copy(args.out);
    std::string kernels;
    for (const bool portable : {true, false}) {
      choose_path(portable);
      kernels = run();
      INFO(kernels);
      judge(cpu.copy(args.out));
      if (portable) support::write(args.out, before);
    }
    REQUIRE(gpu.guards_intact());
    return kernels;
  }

  std::string check() { return check(expected()); }

  template <class Want>
  std::string check(const Want& want) {
    return on_both_paths([&](const auto& got) {
      REQUIRE(support::relative_error(got, want) <= support::tolerance<T>(options.precision));
    });
  }

  /// Returns a judge that holds an output to the accuracy rule, along the channels and along a row.
  auto accuracy_rule() {
    const tw::triangle_args<double> plain = host_args();
    const tw::view<double, 4> want = expected();
    run_plain<T>(on_host(cpu, weights), options, plain, want);
    return [want, plain = plain.out](const tw::view<double, 4>& got) {
      for (const int axis : {2, 3}) CHECK_STRETCHES(support::find_worst_stretch<T>(got, want, axis, tolerance, plain));
    };
  }

  void check_stretches() { on_both_paths(accuracy_rule()); }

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
  index_t hidden;
  index_t shape[4];
  tw::view<T, 4> z;
  tw::triangle_weights weights;
  tw::triangle_options options;
  tw::triangle_args<T> args;
};

}  // namespace triangle_support
