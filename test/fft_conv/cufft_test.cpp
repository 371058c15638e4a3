// cuFFT's share of the work, and the library's own kernels in its place.
#include <tileweld/fft_conv/launchers/cufft.cuh>

#include "fixture.hpp"

#if __has_include(<cufft.h>)
#include <cufft.h>
static_assert(tw::detail::fft_conv::cufft_plan::float_points == CUFFT_C2C);
static_assert(tw::detail::fft_conv::cufft_plan::double_points == CUFFT_Z2Z);
static_assert(std::is_same_v<cufftHandle, int> && sizeof(cufftResult) == sizeof(int) && CUFFT_SUCCESS == 0);
#endif

using namespace fft_conv_test;

TEST_CASE("fft_conv: cuFFT serves double, unless it is turned off", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  if (tw::detail::fft_conv::find_in_cufft("cufftCreate") == nullptr) SKIP("cuFFT is not installed");
  setup<double> made(scenario{3000});
  CHECK(made.create().describe(made.args).kernel == "cuFFT, 3072 points");
  made.options.use_cufft = false;
  CHECK(made.create().describe(made.args).kernel.find("plain FFT") == 0);
}

TEMPLATE_TEST_CASE("fft_conv: filters and rows fill several batches, and part of one more", "[fft_conv][gpu]", float,
                   __half, double) {
  REQUIRE_GPU();
  scenario s{4096};
  s.batch = 1;
  s.channels = s.groups = 515;
  check_both_paths<TestType>(s);
}

TEST_CASE("fft_conv: double stays within the workspace's bound at the longest length", "[fft_conv][gpu][large]") {
  REQUIRE_GPU();
  scenario s{tw::detail::fft_conv::max_length};
  s.batch = s.channels = s.groups = 1;
  setup<double> made(s);
  const auto conv = made.create();
  made.check(conv);
  made.args.u = made.args.u.select(0, 0).broadcast(0, 1000);
  CHECK(conv.workspace_bytes(made.args) <= max_workspace_bytes);
}

TEMPLATE_TEST_CASE("fft_conv: set_weights and create can be captured", "[fft_conv][gpu]", float, __half, double) {
  REQUIRE_GPU();
  const auto through_graph = [](const support::enqueue_function& enqueue) {
    const support::unique_stream stream = support::make_stream();
    support::check_cuda(cudaGraphLaunch(support::capture(enqueue, stream.get()).get(), stream.get()));
    support::check_cuda(cudaStreamSynchronize(stream.get()));
  };
  setup<TestType> made(scenario{3000});
  auto conv = made.create();
  made.weights.filter = made.gpu.template normal<float>({3, 3000});
  through_graph([&](cudaStream_t stream) { return conv.set_weights(made.weights, stream); });
  made.check(conv);

  const tw::device_span memory = made.gpu.workspace(conv.describe(made.args).held_bytes);
  made.options.allocator = {[](std::size_t, cudaStream_t, void* context) { return context; },
                            [](void*, std::size_t, void*) {}, memory.data};
  tw::result<tw::fft_conv<TestType>> captured = tw::status();
  through_graph([&](cudaStream_t stream) {
    captured = tw::fft_conv<TestType>::create(made.weights, made.options, stream);
    return captured.error();
  });
  made.args.y = made.gpu.template poisoned<TestType>({2, 3, 3000});
  made.check(*captured);
}
