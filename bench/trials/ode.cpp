// The `ode` rows: a SiLU network of [x, t]. Optional sizes: `stages` (1, 2 or 4), `conditioning` for each sample,
// `features` (sinusoids for time biases, with skips and norms), `divergence`, and `steps=0` for adaptive steps.
#include <tileweld/ode.cuh>
#include <tileweld/reference/ode.cuh>

#include "ode/model.hpp"
#include "trial.hpp"

namespace {

using tw::index_t;

template <class T>
struct ode_trial {
  support::device_pool gpu;
  tw::ode_weights weights;
  tw::ode_options options;
  tw::ode_args<T> args;

  explicit ode_trial(const bench::workload& row) {
    const index_t batch = row.size("B");
    const index_t dim = row.size("dim");
    const index_t conditioning = row.size("conditioning", 0);
    const index_t features = row.size("features", 0);
    const index_t time = features > 0 ? 0 : 1;
    index_t inputs = dim + time + conditioning;
    for (index_t layer = 0; layer < row.size("layers"); ++layer, inputs = row.size("hidden")) {
      weights.layers.push_back({gpu.linear<T>(row.size("hidden"), inputs)});
    }
    weights.layers.push_back({gpu.linear<T>(dim, inputs)});
    if (features > 0) ode_test::add_parts<T>(gpu, weights, {features, true, true, true, true});
    row.configure(options);
    options.columns = tw::ode_columns{{0, dim}, {dim, time}, {dim + time, conditioning}};

    args.x = gpu.normal<float>({batch, dim});
    args.y = gpu.poisoned<float>({batch, dim});
    if (row.size("steps") > 0) {
      args.steps = row.size("steps");
    } else {
      args.adaptive.emplace();
    }
    if (row.size("divergence", 0) != 0) args.divergence = gpu.poisoned<float>({batch});
    if (conditioning > 0) args.conditioning = gpu.normal<float>({batch, conditioning});
    const index_t stages = row.size("stages", 1);
    if (stages != 1 && stages != 2 && stages != 4) throw example::error(row.name + ": stages must be 1, 2 or 4");
    if (stages > 1) args.method = stages == 2 ? tw::ode_method::midpoint : tw::ode_method::rk4;
  }

  /// Samples are independent, so the reference solves a few, spread over the batch with an odd stride.
  double error() const {
    constexpr index_t most_samples = 24;
    const index_t batch = args.x.extent(0);
    const index_t stride = batch / most_samples | 1;
    const index_t count = (batch + stride - 1) / stride;
    const auto some = [&](const auto& tensor) { return tensor.slice(0, batch - 1, count, -stride); };

    support::host_pool cpu;
    tw::ode_args<double> host;
    host.x = cpu.copy(some(args.x));
    host.y = cpu.poisoned({count, args.x.extent(1)});
    host.steps = args.steps;
    host.method = args.method;
    host.adaptive = args.adaptive;
    if (args.divergence.present()) host.divergence = cpu.poisoned({count});
    if (args.conditioning.present()) host.conditioning = cpu.copy(some(args.conditioning));
    example::check(tw::reference::ode(ode_test::on_host(cpu, weights), options, host));
    support::error_sum sum;
    sum.add(cpu.copy(some(args.y)), host.y);
    if (args.divergence.present()) sum.add(cpu.copy(some(args.divergence)), host.divergence);
    return sum.relative();
  }
};

}  // namespace

bench::trial bench::make_ode(const workload& row) {
  return with_element_type(row, [&](auto element) {
    using T = decltype(element);
    const auto made = std::make_shared<ode_trial<T>>(row);
    const auto solver = std::make_shared<tw::ode<T>>(example::unwrap(tw::ode<T>::create(made->weights, made->options)));
    const tw::device_span workspace = made->gpu.workspace(solver->workspace_bytes(made->args));
    return trial{[=](cudaStream_t stream) { return solver->run(made->args, workspace, stream); },
                 [=] { return made->error(); }, workspace.bytes, solver->describe(made->args).kernel};
  });
}
