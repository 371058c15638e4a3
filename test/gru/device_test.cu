// The GRU's device function, fixed tiles, and calls beside another kernel.
#include <tileweld/gru.cuh>

#include "gru/model.hpp"
#include "support/launch.hpp"
#include "support/plain.hpp"
#include "support/testing.hpp"

extern template class tileweld::gru<float>;
extern template class tileweld::gru<__half>;

namespace {

using namespace gru_fixture;

struct narrow_tiles : tw::gru_resident_tiles {
  static constexpr int max_hidden = 96;
  static constexpr int splits = 1;
};

struct paired_tiles : tw::gru_resident_tiles {
  static constexpr int max_hidden = 64;
  static constexpr int splits = 2;
};

/// Runs a call in place, and requires that it takes the kernel named wherever the card has it.
template <class T, class Tiles = tw::automatic_tiles>
void check_kernel(const std::string& name, const shape& sizes, const tw::gru_options& options = {}) {
  CAPTURE(name, sizes.text());
  support::device_pool gpu;
  const auto layers = random_layers<T>(gpu, sizes);
  tw::gru_args<T> args = random_args<T>(gpu, sizes);
  args.final_state = gpu.normal<T>({sizes.cells(), sizes.batch, sizes.hidden});
  args.initial_state = args.final_state;
  expectation expected(layers, options, args);
  const auto gru = tw::gru<T, Tiles>::create(layers, options);
  REQUIRE_OK(gru);
  const auto device = tw::detail::inspect_device<narrow_tiles>({});
  REQUIRE_OK(device);
  const std::string kernel = gru->describe(args).kernel;
  CAPTURE(kernel);
  CHECK((kernel.find(name) != std::string::npos || !device->hopper));
  REQUIRE_OK(gru->run(args, gpu.workspace(gru->workspace_bytes(args))));
  CHECK(expected.output_error(args) <= support::tolerance<T>());
  CHECK(expected.state_error(args) <= support::tolerance<T>());
  CHECK(gpu.guards_intact());
}

template <int Hidden, tw::precision Precision>
__global__ void __launch_bounds__(tw::block_gru<Hidden, Precision>::threads)
    step_through(tw::gru_weights weights, tw::gru_args<float> args, tw::view<float, 4> y) {
  using cell = tw::block_gru<Hidden, Precision>;
  cell gru(*tw::detail::arch::dynamic_shared<typename cell::storage>());
  gru.load_weights([&](int row, int k) { return weights.w_hh.load<float>(row, k); },
                   [&](int row) { return weights.b_hh.load<float>(row); });
  gru.set_state([&](int sample, int unit) { return args.initial_state.load<float>(0, sample, unit); });
  for (int t = 0; t < args.x.extent(0); ++t) {
    gru.step(
        [&](int sample, int row) {
          return weights.w_ih.load<float>(row, 0) * args.x(t, sample, 0) + weights.b_ih.load<float>(row);
        },
        [&](int sample, int unit, float h) { y(t, sample, 0, unit) = h; });
  }
}

template <int Hidden, tw::precision Precision>
void check_device_function(double size = 1) {
  using cell = tw::block_gru<Hidden, Precision>;
  const shape sizes{10, cell::samples, 1, Hidden, "f"};
  support::device_pool gpu;
  const auto layers = random_layers<float>(gpu, sizes);
  const tw::gru_args<float> args = random_args<float>(gpu, sizes);
  for (const auto& bias : {layers[0].forward.b_ih, layers[0].forward.b_hh}) support::rescale(bias, size);
  support::rescale(args.x, size);
  support::rescale(args.initial_state, size);
  // Unit 0 keeps its state, and has a row of weights that must not take the others' bits.
  support::rescale(layers[0].forward.b_ih.slice(0, Hidden, 1), 0, 40);
  support::rescale(layers[0].forward.w_hh.select(0, 0), 1e11);
  const auto kernel = step_through<Hidden, Precision>;
  constexpr int bytes = sizeof(typename cell::storage);
  support::check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  support::launch(kernel, {1, cell::threads, bytes}, layers[0].forward, args, args.y.by_direction());
  support::check_cuda(cudaGetLastError());
  CHECK(expectation(layers, {}, args).output_error(args) <= support::tolerance<float>(Precision));
  CHECK(gpu.guards_intact());
}

/// Holds its multiprocessor for some milliseconds, longer in later blocks, so that they come free one by one.
__global__ void occupy(long long cycles_per_block) {
  const long long end = clock64() + cycles_per_block * (blockIdx.x + 1);
  while (clock64() < end) {
  }
}

}  // namespace

TEST_CASE("block_gru matches the reference", "[gru][gpu][sanitize]") {
  REQUIRE_GPU();
  check_device_function<5, tw::precision::fp32>();
  check_device_function<100, tw::precision::fp32>();
  check_device_function<128, tw::precision::tf32>();
  check_device_function<128, tw::precision::tf32>(1e-20);
}

TEST_CASE("gru takes fixed tiles, and the grid kernel where they do not fit", "[gru][gpu][sanitize]") {
  REQUIRE_GPU();
  check_kernel<__half, narrow_tiles>("resident 96/1", {10, 2, 6, 90, "f"});
  check_kernel<__half, narrow_tiles>("grid", {2, 2, 6, 97, "f"});
  check_kernel<__half, paired_tiles>("wavefront of 2 layers, cluster 64/2", {10, 2, 8, 20, "rr"});
  check_kernel<__half, tw::gru_grid_tiles>("grid", {1, 2, 8, 20, "f"});
  check_kernel<__half, tw::gru_wide_tiles>("wide", {3, 9, 8, 20, "f"});
  check_kernel<__half, tw::gru_wide_tiles>("wavefront of 3 layers, wide", {7, 9, 8, 70, "rrr"});
}

TEST_CASE("gru picks each kind of kernel for some small call", "[gru][gpu][sanitize]") {
  REQUIRE_GPU();
  check_kernel<float>("resident", {6, 1, 3, 20, "b"});
  check_kernel<float>("cluster 256/4", {3, 1, 4, 130, "f"});
  check_kernel<float>("step", {1, 2, 5, 20, "bf"});
  tw::gru_options options;
  options.reset_before = true;
  check_kernel<float>("grid", {2, 3, 4, 20, "f"}, options);
}

TEST_CASE("two GRUs on two streams finish beside a kernel that holds the card", "[gru][gpu][busy]") {
  REQUIRE_GPU();
  const shape sizes =
      GENERATE(shape{30, 12, 8, 256, "ffffffff"}, shape{30, 40, 8, 64, "rrrrrr"}, shape{4, 256, 8, 640, "b"});
  INFO(sizes.text());
  support::device_pool gpu;
  const auto layers = random_layers<__half>(gpu, sizes);
  tw::gru_options options;
  options.force_portable = GENERATE(false, true);
  const tw::result<tw::gru<__half>> grus[] = {tw::gru<__half>::create(layers, options),
                                              tw::gru<__half>::create(layers)};
  const tw::gru_args<__half> args[] = {random_args<__half>(gpu, sizes), random_args<__half>(gpu, sizes)};
  std::vector<tw::device_span> workspaces;
  for (int i = 0; i < 2; ++i) {
    REQUIRE_OK(grus[i]);
    workspaces.push_back(gpu.workspace(grus[i]->workspace_bytes(args[i])));
  }
  const auto device = tw::detail::inspect_device<narrow_tiles>({});
  REQUIRE_OK(device);
  tw::detail::kernel<decltype(&occupy)> occupier(occupy, {32, device->shared_bytes});
  REQUIRE_OK(occupier.load(*device));
  const support::unique_stream streams[] = {support::make_stream(), support::make_stream(), support::make_stream()};
  support::check_cuda(cudaDeviceSynchronize());

  REQUIRE_OK(occupier.launch(device->multiprocessors * 3 / 4, streams[2].get(), 100'000));
  for (std::size_t i = 0; i < 2; ++i) REQUIRE_OK(grus[i]->run(args[i], workspaces[i], streams[i].get()));
  support::check_cuda(cudaDeviceSynchronize());
  for (const tw::gru_args<__half>& each : args) {
    const auto part = some_samples(each, 0, 2, sizes.batch - 1);
    CHECK(expectation(layers, {}, part).output_error(part) <= support::tolerance<__half>());
  }
}
