// The base form at order 2: short filters of three taps on the gates, and a filter from the SiLU network.
#include <tileweld/hyena.cuh>
#include <tileweld/reference/hyena.cuh>

#include <memory>

#include "trial.hpp"

namespace bench {
namespace {

constexpr tw::index_t order = 2;
constexpr tw::index_t short_taps = 3;
constexpr tw::index_t network_width = 64;
constexpr tw::index_t checked_tokens = 4096;  // and at least one whole sample

template <class T>
struct hyena_state {
  support::device_pool gpu;
  tw::hyena_weights weights;
  tw::hyena_options options;
  tw::hyena_args<T> args;
  tw::device_span workspace;

  explicit hyena_state(const workload& row) {
    const tw::index_t channels = row.size("D");
    const tw::index_t shape[] = {row.size("B"), row.size("L"), channels};
    weights.in_proj = gpu.linear<T>((order + 1) * channels, channels);
    weights.out_proj = gpu.linear<T>(channels, channels);
    for (tw::index_t gate = 0; gate < order; ++gate) {
      const tw::linear_weights filter = gpu.linear<T>(channels, short_taps);
      weights.mixer.gate_filters.push_back({filter.weight, filter.bias});
    }
    // The taps hardly decay, so they are scaled by their number, to keep the output within fp16's range.
    const double scale = 1 / std::sqrt(static_cast<double>(network_width * shape[1]));
    weights.mixer.long_filters.emplace_back().taps = tw::hyena_silu_filter{
        gpu.linear<float>(network_width, 1), {gpu.normal<float>({channels, network_width}, scale), {}}};
    row.configure(options);
    options.max_length = shape[1];
    args.x = gpu.normal<T>(shape);
    args.y = gpu.poisoned<T>(shape);
  }

  /// Of samples spread evenly back from the last.
  double error() const {
    support::host_pool cpu;
    tw::hyena_weights host{cpu.copy(weights.in_proj), {}, cpu.copy(weights.out_proj)};
    for (const tw::hyena_short_filter& filter : weights.mixer.gate_filters) {
      host.mixer.gate_filters.push_back({cpu.copy(filter.weight), cpu.copy(filter.bias)});
    }
    const auto& network = std::get<tw::hyena_silu_filter>(weights.mixer.long_filters[0].taps);
    host.mixer.long_filters.emplace_back().taps =
        tw::hyena_silu_filter{cpu.copy(network.hidden), cpu.copy(network.output)};

    const tw::index_t batch = args.x.extent(0);
    const tw::index_t count = std::clamp<tw::index_t>(checked_tokens / args.x.extent(1), 1, batch);
    const auto sample = [&](const auto& tensor) {
      return cpu.copy(tensor.slice(0, batch - 1, count, -(batch / count)));
    };
    const tw::hyena_args<double> want{sample(args.x), cpu.poisoned({count, args.y.extent(1), args.y.extent(2)})};
    example::check(tw::reference::hyena(host, options, want));
    return support::relative_error(sample(args.y), want.y);
  }
};

}  // namespace

trial make_hyena(const workload& row) {
  return with_element_type(row, [&](auto element) -> trial {
    using T = decltype(element);
    const auto state = std::make_shared<hyena_state<T>>(row);
    const auto hyena =
        std::make_shared<tw::hyena<T>>(example::unwrap(tw::hyena<T>::create(state->weights, state->options)));
    state->workspace = state->gpu.workspace(hyena->workspace_bytes(state->args));
    return {[state, hyena](cudaStream_t stream) { return hyena->run(state->args, state->workspace, stream); },
            [state] { return state->error(); }, state->workspace.bytes, hyena->describe(state->args).kernel};
  });
}

}  // namespace bench
