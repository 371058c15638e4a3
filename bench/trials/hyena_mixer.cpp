// Evo 2's mixer: short filters of three taps on three streams, and G long filters of K taps. The streams are thirds of
// one projection, or with `interleaved` every third of its channels; with `channels_last`, so is y.
#include <tileweld/hyena.cuh>
#include <tileweld/reference/hyena.cuh>

#include "trial.hpp"

namespace bench {
namespace {

using tw::index_t;

constexpr index_t streams = 3;
constexpr index_t short_taps = 3;

template <class T>
struct mixer_trial {
  support::device_pool gpu;
  tw::hyena_mixer_weights weights;
  tw::hyena_mixer_options options;
  tw::hyena_mixer_args<T> args;
  tw::hyena_mixer<T> mixer;
  tw::device_span workspace;

  explicit mixer_trial(const workload& row) : mixer(create(row)) {
    const index_t channels = options.channels;
    const support::placement layout{row.size("channels_last", 0) != 0 ? std::vector{0, 2, 1} : std::vector<int>()};
    const auto all = gpu.normal<T>({row.size("B"), streams * channels, options.max_length}, 1, 0, layout);
    const auto stream = [&](index_t i) {
      return row.size("interleaved", 0) != 0 ? all.slice(1, i, channels, streams) : all.chunk(1, i, streams);
    };
    args = {stream(2), {stream(0), stream(1)}, gpu.poisoned<T>({row.size("B"), channels, options.max_length}, layout)};
    workspace = gpu.workspace(mixer.workspace_bytes(args));
  }

  tw::hyena_mixer<T> create(const workload& row) {
    row.configure(options);
    options.form = tw::hyena_form::causal;
    options.channels = row.size("D");
    options.max_length = row.size("L");
    const auto short_filter = [&] { return tw::hyena_short_filter{gpu.normal<T>({options.channels, short_taps}), {}}; };
    const index_t taps = row.size("K");
    weights = {short_filter(),
               {short_filter(), short_filter()},
               {{gpu.normal<float>({row.size("G"), taps}, 1 / std::sqrt(static_cast<double>(taps))), {}}}};
    return example::unwrap(tw::hyena_mixer<T>::create(weights, options));
  }

  /// On the channels of the last filter, in the last sample.
  double error() const {
    support::host_pool cpu;
    const auto& filters = std::get<tw::any_view<2>>(weights.long_filters[0].taps);
    const index_t groups = filters.extent(0);
    const auto last = [&](const auto& tensor, int axis) { return cpu.copy(tensor.chunk(axis, groups - 1, groups)); };
    const auto rows = [&](const auto& tensor) { return last(tensor.slice(0, tensor.extent(0) - 1, 1), 1); };
    const auto part = [&](const tw::hyena_short_filter& all) {
      return tw::hyena_short_filter{last(all.weight, 0), {}};
    };
    tw::hyena_mixer_options few = options;
    few.channels /= groups;
    const auto want = cpu.poisoned({1, few.channels, few.max_length});
    example::check(tw::reference::hyena_mixer({part(weights.value_filter),
                                               {part(weights.gate_filters[0]), part(weights.gate_filters[1])},
                                               {{tw::any_view<2>(last(filters, 0)), {}}}},
                                              few,
                                              {rows(args.value), {rows(args.gates[0]), rows(args.gates[1])}, want}));
    return support::relative_error(rows(args.y), want);
  }
};

}  // namespace

trial make_hyena_mixer(const workload& row) {
  return with_element_type(row, [&](auto element) -> trial {
    const auto made = std::make_shared<mixer_trial<decltype(element)>>(row);
    return {[made](cudaStream_t stream) { return made->mixer.run(made->args, made->workspace, stream); },
            [made] { return made->error(); }, made->workspace.bytes, made->mixer.describe(made->args).kernel};
  });
}

}  // namespace bench
