// The GRU with an initial state, writing every output and the last state. Optional size: `resets`, their mean
// distance in steps.
#include <algorithm>
#include <memory>

#include "gru/model.hpp"
#include "trial.hpp"

namespace bench {
namespace {

template <class T>
struct gru_trial {
  gru_trial(const gru_fixture::shape& sizes, const tw::gru_options& chosen)
      : options(chosen),
        layers(gru_fixture::random_layers<T>(gpu, sizes)),
        args(gru_fixture::random_args<T>(gpu, sizes)),
        gru(example::unwrap(tw::gru<T>::create(layers, options))),
        workspace(gpu.workspace(gru.workspace_bytes(args))) {}

  /// Over all the steps of the first and the last sample.
  double error() const {
    const tw::index_t batch = args.x.extent(1);
    const tw::index_t count = std::min<tw::index_t>(batch, 2);
    const tw::gru_args<T> part = gru_fixture::some_samples(args, 0, count, std::max<tw::index_t>(batch - 1, 1));
    gru_fixture::expectation expected(layers, options, part);
    const double outputs = expected.output_error(part);
    const double state = expected.state_error(part);
    return std::isnan(state) || state > outputs ? state : outputs;
  }

  support::device_pool gpu;
  tw::gru_options options;
  std::vector<tw::gru_layer> layers;
  tw::gru_args<T> args;
  tw::gru<T> gru;
  tw::device_span workspace;
};

}  // namespace

trial make_gru(const workload& row) {
  const gru_fixture::shape sizes{
      row.size("T"), row.size("B"), row.size("I"), row.size("H"),
      std::string(static_cast<std::size_t>(row.size("layers")), row.size("directions", 1) == 2 ? 'b' : 'f')};
  tw::gru_options options;
  row.configure(options);
  return with_element_type(row, [&](auto element) -> trial {
    const auto made = std::make_shared<gru_trial<decltype(element)>>(sizes, options);
    if (const tw::index_t spacing = row.size("resets", 0); spacing > 0)
      made->args.resets = gru_fixture::random_resets(made->gpu, sizes, static_cast<double>(spacing));
    return {[made](cudaStream_t stream) { return made->gru.run(made->args, made->workspace, stream); },
            [made] { return made->error(); }, made->workspace.bytes, made->gru.describe(made->args).kernel};
  });
}

}  // namespace bench
