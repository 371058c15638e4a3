// Evo 2's mixer: short filters of three taps on three streams, and G long filters of K taps, or with `modal` of K
// modes. The streams are thirds of one projection, or with `interleaved` every third of its channels; with
// `channels_last`, so is y. With `stateful` the call starts from a state and returns one.
#include <tileweld/hyena.cuh>
#include <tileweld/reference/hyena.cuh>

#include <numeric>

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
    if (options.stateful) {
      args.initial_state = gpu.normal<float>({row.size("B"), channels, mixer.state_size()});
      args.final_state = gpu.poisoned<float>({row.size("B"), channels, mixer.state_size()});
    }
    workspace = gpu.workspace(mixer.workspace_bytes(args));
  }

  tw::hyena_mixer<T> create(const workload& row) {
    row.configure(options);
    options.form = tw::hyena_form::causal;
    options.channels = row.size("D");
    options.max_length = row.size("L");
    options.stateful = row.size("stateful", 0) != 0;
    const auto short_filter = [&] { return tw::hyena_short_filter{gpu.normal<T>({options.channels, short_taps}), {}}; };
    const index_t taps = row.size("K");
    weights = {short_filter(),
               {short_filter(), short_filter()},
               {{gpu.normal<float>({row.size("G"), taps}, 1 / std::sqrt(static_cast<double>(taps))), {}}}};
    if (auto& filter = weights.long_filters[0].taps; row.size("modal", 0) != 0)
      filter =
          tw::hyena_modal_filter{gpu.uniform<float>({row.size("G"), taps}, -0.1, 0), std::get<tw::any_view<2>>(filter)};
    return example::unwrap(tw::hyena_mixer<T>::create(weights, options));
  }

  /// On the channels of the last filters, in the last sample.
  double error() const {
    support::host_pool cpu;
    const auto* modal = std::get_if<tw::hyena_modal_filter>(&weights.long_filters[0].taps);
    const auto& filters = modal != nullptr ? modal->residues : std::get<tw::any_view<2>>(weights.long_filters[0].taps);
    const index_t groups = std::gcd(filters.extent(0), index_t{256});
    const auto last = [&](const auto& tensor, int axis) { return cpu.copy(tensor.chunk(axis, groups - 1, groups)); };
    const auto rows = [&](const auto& tensor) { return last(tensor.slice(0, tensor.extent(0) - 1, 1), 1); };
    const auto part = [&](const tw::hyena_short_filter& all) {
      return tw::hyena_short_filter{last(all.weight, 0), {}};
    };
    tw::hyena_mixer_options few = options;
    few.channels /= groups;
    const auto want = cpu.poisoned({1, few.channels, few.max_length});
    tw::hyena_filter filter{tw::any_view<2>(last(filters, 0)), {}};
    if (modal != nullptr) filter.taps = tw::hyena_modal_filter{last(modal->log_poles, 0), last(filters, 0)};
    const auto state = options.stateful ? rows(args.initial_state) : tw::view<double, 3>();
    example::check(tw::reference::hyena_mixer(
        {part(weights.value_filter), {part(weights.gate_filters[0]), part(weights.gate_filters[1])}, {filter}}, few,
        {rows(args.value), {rows(args.gates[0]), rows(args.gates[1])}, want, state}));
    return support::relative_error(rows(args.y), want);
  }
};

}  // namespace

trial make_hyena_mixer(const workload& row) {
  return with_element_type(row, [&](auto element) -> trial {
    const auto made = std::make_shared<mixer_trial<decltype(element)>>(row);
    const tw::description account = made->mixer.describe(made->args);
    return {[made](cudaStream_t stream) { return made->mixer.run(made->args, made->workspace, stream); },
            [made] { return made->error(); }, made->workspace.bytes, account.kernel, account.held_bytes};
  });
}

}  // namespace bench
