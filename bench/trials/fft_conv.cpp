// fft_conv: causal, both gates. `max_length` defaults to L; K, the filter's length, to that; G, the number of filters,
// to D. With `alone`, no shorter length is prepared.
#include <tileweld/fft_conv.cuh>
#include <tileweld/reference/fft_conv.cuh>

#include "trial.hpp"

namespace {

using tw::index_t;

template <class T>
struct fft_conv_trial {
  support::device_pool gpu;
  tw::fft_conv_weights weights;
  tw::fft_conv_args<T> args;
  tw::fft_conv<T> conv;
  tw::device_span workspace;

  explicit fft_conv_trial(const bench::workload& row) : conv(create(row)) {
    const index_t shape[] = {row.size("B"), row.size("D"), row.size("L")};
    const support::placement layout{row.size("channels_last", 0) != 0 ? std::vector{0, 2, 1} : std::vector<int>()};
    args.u = gpu.normal<T>(shape, 1, 0, layout);
    args.pre_gate = gpu.normal<T>(shape, 1, 0, layout);
    args.post_gate = gpu.normal<T>(shape, 1, 0, layout);
    args.y = gpu.poisoned<T>(shape, layout);
    workspace = gpu.workspace(conv.workspace_bytes(args));
  }

  tw::fft_conv<T> create(const bench::workload& row) {
    tw::fft_conv_options options;
    row.configure(options);
    options.channels = row.size("D");
    options.max_length = row.size("max_length", row.size("L"));
    if (row.size("alone", 0) != 0) options.lengths = {options.max_length};
    const index_t taps = row.size("K", options.max_length);
    weights.filter =
        gpu.normal<float>({row.size("G", options.channels), taps}, 1 / std::sqrt(static_cast<double>(taps)));
    return example::unwrap(tw::fft_conv<T>::create(weights, options));
  }

  /// On whole rows: the last one, and random others.
  double error() const {
    constexpr index_t sampled_elements = 1 << 18;
    const index_t channels = args.u.extent(1);
    const index_t rows = args.u.extent(0) * channels;
    tw::fft_conv_options options;
    options.max_length = args.u.extent(2);
    std::mt19937 random(static_cast<unsigned>(rows));
    support::error_sum sum;
    for (index_t i = 0; i < std::clamp<index_t>(sampled_elements / options.max_length, 1, 32); ++i) {
      const index_t row = i == 0 ? rows - 1 : static_cast<index_t>(random()) % rows;
      support::host_pool cpu;
      const auto row_of = [&](auto tensor) {
        return cpu.copy(tensor.slice(0, row / channels, 1).slice(1, row % channels, 1));
      };
      const auto want = cpu.poisoned({1, 1, options.max_length});
      const auto filter = cpu.copy(weights.filter.slice(0, row % channels / (channels / weights.filter.extent(0)), 1));
      example::check(tw::reference::fft_conv(
          {filter, {}}, options, {row_of(args.u), row_of(args.pre_gate), row_of(args.post_gate), want, {}}));
      sum.add(row_of(args.y), want);
    }
    return sum.relative();
  }
};

}  // namespace

bench::trial bench::make_fft_conv(const workload& row) {
  return with_element_type(row, [&](auto element) -> trial {
    const auto made = std::make_shared<fft_conv_trial<decltype(element)>>(row);
    const tw::description account = made->conv.describe(made->args);
    return {[made](cudaStream_t stream) { return made->conv.run(made->args, made->workspace, stream); },
            [made] { return made->error(); }, made->workspace.bytes, account.kernel, account.held_bytes};
  });
}
