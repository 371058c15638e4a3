// The public device function in a kernel of the test's own, and fixed tiles.
#include <tileweld/fft_conv/block.cuh>

#include "plain.hpp"
#include "support/launch.hpp"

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

template <class Conv>
void convolve_in_blocks(fft_conv_test::setup<float>& made, const tw::view<float, 2>& filter) {
  using spectrum = typename Conv::spectrum;
  auto* spectra = static_cast<spectrum*>(made.gpu.workspace(sizeof(spectrum) * filter.extent(0)).data);
  const auto blocks = static_cast<unsigned>(filter.extent(0));
  support::launch(convolve_channels<Conv>, {blocks, Conv::threads}, filter, spectra, made.args);
}

struct short_rows : tw::fft_conv_tiles {
  static constexpr int block_points = 8192;
  static constexpr int direct_taps = 0;
  static constexpr bool long_rows = false;
  static constexpr bool small_transforms = false;
};

}  // namespace

TEMPLATE_TEST_CASE("block_fft_conv", "[fft_conv][gpu][sanitize]", tw::block_fft_conv<1024>, tw::block_fft_conv<3072>) {
  REQUIRE_GPU();
  fft_conv_test::scenario s{TestType::points - GENERATE(0, 101), GENERATE(1, 37, 128, 129, TestType::points)};
  s.pre_gate = s.post_gate = s.skip = false;
  fft_conv_test::setup<float> made(s);
  const auto filter = made.gpu.normal<float>({s.channels, s.taps});
  convolve_in_blocks<TestType>(made, filter);
  CHECK(fft_conv_test::error_of({filter, {}}, made.options, made.args) <= support::tolerance<float>());
  CHECK(made.gpu.guards_intact());
}

TEST_CASE("block_fft_conv keeps an outlier and a NaN within a short filter's reach", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  fft_conv_test::scenario s{3000, GENERATE(4, 128)};
  s.pre_gate = s.post_gate = s.skip = false;
  fft_conv_test::setup<float> made(s);
  const auto filter = made.gpu.normal<float>({s.channels, s.taps});
  made.weights.filter = filter;
  fft_conv_test::rewrite(made.args.u, [](tw::index_t t, double u) {
    return t == 500 ? 1e10 : t == 2001 ? std::nan("") : u;
  });
  convolve_in_blocks<tw::block_fft_conv<3072>>(made, filter);
  support::host_pool cpu;
  const auto want = fft_conv_test::reference_of(cpu, made.weights, made.options, made.args);
  CHECK_STRETCHES(support::find_worst_stretch<float>(cpu.copy(made.args.y), want, 2, made.tolerance(),
                                                     fft_conv_test::plain_result(cpu, made)));
}

TEST_CASE("fft_conv: fixed tiles", "[fft_conv][gpu]") {
  REQUIRE_GPU();
  using conv = tw::fft_conv<__half, short_rows>;
  fft_conv_test::setup<__half> made(fft_conv_test::scenario{8192, 7});
  const auto created = conv::create(made.weights, made.options);
  REQUIRE_OK(created);
  CHECK(created->describe(made.args).kernel.find("block FFT") == 0);
  REQUIRE_OK(created->run(made.args));
  CHECK(fft_conv_test::error_of(made.weights, made.options, made.args) <= support::tolerance<__half>());

  made.options.max_length = 8500;
  REQUIRE_ERROR(conv::create(made.weights, made.options), "a length of 8500 does not fit a block");
}
