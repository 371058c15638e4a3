// One random convolution on the device, and its comparison with the reference.
#pragma once

#include <tileweld/fft_conv.cuh>
#include <tileweld/reference/fft_conv.cuh>

#include "support/testing.hpp"

namespace fft_conv_test {

using tw::index_t;

/// What the manual promises.
inline constexpr std::size_t max_workspace_bytes = std::size_t{256} << 20;

struct scenario {
  index_t length = 0;
  index_t taps = 0;  // 0 for as many as the length
  index_t lead = 0;
  index_t batch = 2;
  index_t channels = 3;
  index_t groups = 3;
  index_t max_length = 0;  // 0 for the length
  bool pre_gate = true;
  bool post_gate = true;
  bool skip = true;
  bool portable = false;  // with the shared memory of the smallest card
  tw::precision precision = tw::precision::fp32;
  double scale = 1;  // of u and pre_gate
  double filter_mean = 0;
  std::vector<int> lengths = {};  // NOLINT(readability-redundant-member-init): lets callers leave it out.
  std::vector<support::placement> placements = std::vector<support::placement>(4);  // u, pre_gate, post_gate, y
};

template <class T>
tw::view<double, 3> reference_of(support::host_pool& cpu, const tw::fft_conv_weights& weights,
                                 const tw::fft_conv_options& options, const tw::fft_conv_args<T>& args) {
  const auto want = cpu.poisoned({args.y.extent(0), args.y.extent(1), args.y.extent(2)});
  REQUIRE_OK(tw::reference::fft_conv(
      {cpu.copy(weights.filter), cpu.copy(weights.skip)}, options,
      {cpu.copy(args.u), cpu.copy(args.pre_gate), cpu.copy(args.post_gate), want, cpu.copy<int>(args.lengths)}));
  return want;
}

template <class T>
double error_of(const tw::fft_conv_weights& weights, const tw::fft_conv_options& options,
                const tw::fft_conv_args<T>& args) {
  support::host_pool cpu;
  return support::relative_error(cpu.copy(args.y), reference_of(cpu, weights, options, args));
}

template <class T>
struct setup {
  support::device_pool gpu;
  tw::fft_conv_weights weights;
  tw::fft_conv_options options;
  tw::fft_conv_args<T> args;

  explicit setup(const scenario& s, std::uint64_t seed = 1) : gpu(seed) {
    const index_t taps = s.taps == 0 ? s.length : s.taps;
    weights.filter = gpu.normal<float>({s.groups, taps}, 1 / std::sqrt(static_cast<double>(taps)), s.filter_mean);
    if (s.skip) weights.skip = gpu.normal<T>({s.channels});
    options.max_length = s.max_length == 0 ? s.length : s.max_length;
    options.lengths = {options.max_length};
    options.channels = s.channels;
    options.lead = s.lead;
    options.precision = s.precision;
    if (s.portable) keep_to_smallest_card();
    const index_t shape[] = {s.batch, s.channels, s.length};
    args.u = gpu.normal<T>(shape, s.scale, 0, s.placements[0]);
    if (s.pre_gate) args.pre_gate = gpu.normal<T>(shape, s.scale, 0, s.placements[1]);
    if (s.post_gate) args.post_gate = gpu.normal<T>(shape, 1, 0, s.placements[2]);
    args.y = gpu.poisoned<T>(shape, s.placements[3]);
    if (!s.lengths.empty()) args.lengths = gpu.upload(s.lengths);
  }

  double tolerance() const { return support::tolerance<T>(options.precision); }

  void keep_to_smallest_card() {
    options.force_portable = true;
    options.shared_memory_limit = tw::detail::portable_shared_bytes;
  }

  tw::fft_conv<T> create() const {
    auto conv = tw::fft_conv<T>::create(weights, options);
    REQUIRE_OK(conv);
    return *std::move(conv);
  }

  void run(const tw::fft_conv<T>& conv) { REQUIRE_OK(conv.run(args, gpu.workspace(conv.workspace_bytes(args)))); }

  void check(const tw::fft_conv<T>& conv) {
    support::host_pool cpu;
    compare(conv, reference_of(cpu, weights, options, args));
    CHECK(gpu.guards_intact());
  }

  void compare(const tw::fft_conv<T>& conv, const tw::view<double, 3>& want) {
    const tw::description account = conv.describe(args);
    INFO(account.kernel << "; " << account.note);
    CAPTURE(args.u.extent(0), args.u.extent(1), args.u.extent(2), weights.filter.extent(1), options.lead,
            options.force_portable);
    run(conv);
    support::host_pool cpu;
    CHECK(support::relative_error(cpu.copy(args.y), want) <= tolerance());
  }
};

template <class T>
void check(const scenario& s, std::uint64_t seed = 1) {
  setup<T> made(s, seed);
  made.check(made.create());
}

template <class T>
std::string kernel_of(const scenario& s) {
  const setup<T> made(s);
  return made.create().describe(made.args).kernel;
}

/// With all that the machine has, and then as on the smallest card without cuFFT.
template <class T>
void check_both_paths(const scenario& s, std::uint64_t seed = 1) {
  setup<T> made(s, seed);
  support::host_pool cpu;
  const auto want = reference_of(cpu, made.weights, made.options, made.args);
  made.compare(made.create(), want);
  made.keep_to_smallest_card();
  made.options.use_cufft = false;
  made.args.y = made.gpu.template poisoned<T>({s.batch, s.channels, s.length}, s.placements[3]);
  made.compare(made.create(), want);
  CHECK(made.gpu.guards_intact());
}

inline scenario in_fp16(scenario s) {
  s.precision = tw::precision::tf32;
  return s;
}

/// A small scenario for each kernel. Direct: tap by tap, for 16-bit types as a product, and in bundles. In float: short
/// segments, a row for each warp, a block, with an overhang, in windows, and long. In fp16: one square, one and two
/// passes in a block, and long.
inline std::vector<scenario> one_for_each_kernel() {
  return {{1501, 7},
          {1500, 37},
          {203, 37},
          {700},
          {1000},
          {5001},
          {2057},
          {5001, 150},
          {20001, 0, 0, 2, 1, 1},
          in_fp16({200}),
          in_fp16({700}),
          in_fp16({5001}),
          in_fp16({54301, 0, 0, 2, 1, 1})};
}

}  // namespace fft_conv_test
