// The public device function, in a kernel of the test's own.
#include <tileweld/fft_conv/block.cuh>

#include "scenario.hpp"

namespace {

/// Block c prepares filter c, then convolves channel c of every sample.
template <class Conv>
__global__ void __launch_bounds__(Conv::threads)
    convolve_channels(tw::view<const float, 2> filter, typename Conv::spectrum* spectra,
                      tw::fft_conv_args<float> args) {
  __shared__ typename Conv::storage storage;
  const Conv conv(storage);
  const unsigned channel = blockIdx.x;
  conv.prepare(spectra[channel], static_cast<int>(filter.extent(1)), [&](int k) { return filter(channel, k); });
  for (int sample = 0; sample < args.u.extent(0); ++sample) {
    conv.convolve(
        spectra[channel], static_cast<int>(args.u.extent(2)), [&](int t) { return args.u(sample, channel, t); },
        [&](int t, float y) { args.y(sample, channel, t) = y; });
  }
}

}  // namespace

TEMPLATE_TEST_CASE("block_fft_conv", "[fft_conv][gpu][sanitize]", tw::block_fft_conv<1024>, tw::block_fft_conv<3072>) {
  REQUIRE_GPU();
  fft_conv_test::scenario s{TestType::points - GENERATE(0, 101), GENERATE(200, TestType::points)};
  s.pre_gate = s.post_gate = s.skip = false;
  fft_conv_test::setup<float> made(s);
  const auto filter = made.gpu.normal<float>({s.channels, s.taps});
  using spectrum = typename TestType::spectrum;
  auto* spectra = static_cast<spectrum*>(made.gpu.workspace(sizeof(spectrum) * s.channels).data);
  convolve_channels<TestType><<<static_cast<unsigned>(s.channels), TestType::threads>>>(filter, spectra, made.args);
  support::check_cuda(cudaGetLastError());
  CHECK(fft_conv_test::error_of({filter, {}}, made.options, made.args) <= support::tolerance<float>());
  CHECK(made.gpu.guards_intact());
}
