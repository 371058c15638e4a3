#include "support/contract.hpp"

#include "ode/fixture.hpp"

namespace {

using contract::stretched;

template <tw::ode_kernel Family>
struct network : contract::subject<tw::ode<float>> {
  static tw::ode_weights weights(support::device_pool& gpu) {
    return {{{gpu.linear<float>(32, 6)}, {gpu.linear<float>(3, 32)}}};
  }

  static tw::ode_options options() {
    tw::ode_options made;
    made.columns = tw::ode_columns{{0, 3}, {3, 1}, {4, 2}};
    made.kernel = Family;
    return made;
  }

  template <class Args>
  static Args tensors(support::device_pool& gpu) {
    Args made;
    made.x = gpu.normal<float>({5, 3});
    made.y = gpu.poisoned<float>({5, 3});
    made.conditioning = gpu.normal<float>({5, 2});
    return made;
  }

  template <class Args, class Visit>
  static void each_tensor(Args& call, const Visit& visit) {
    visit("x", call.x, 0), visit("y", call.y, 0), visit("conditioning", call.conditioning, 0);
  }

  template <class Change>
  static const char* spoil_weight(tw::ode_weights& given, const Change& change) {
    given.layers[1].linear.weight = change(given.layers[1].linear.weight);
    return "layer 1: linear.weight";
  }

  template <class Args>
  static std::vector<tw::status> past_limits(const op& solver, const Args& /*call*/, tw::ode_weights given) {
    tw::ode_args<float> endless;
    endless.steps = (1 << 24) + 1;
    const tw::ode_weights deep{std::vector(10, given.layers[0])};
    given.layers[0].linear.weight = stretched(given.layers[0].linear.weight, 0, 65537);
    return {solver.run(endless), op::create(deep).error(), op::create(given).error()};
  }
};

template <tw::ode_kernel Family>
struct solve : network<Family> {
  static auto args(support::device_pool& gpu) {
    auto made = network<Family>::template tensors<tw::ode_args<float>>(gpu);
    made.method = tw::ode_method::midpoint;
    made.times = {0, 0.5};
    return made;
  }
};

struct field : network<tw::ode_kernel::automatic> {
  static auto args(support::device_pool& gpu) { return tensors<tw::ode_field_args<float>>(gpu); }

  static tw::status run(const op& solver, const tw::ode_field_args<float>& call, tw::device_span workspace,
                        cudaStream_t stream) {
    return solver.evaluate(call, workspace, stream);
  }
};

struct adaptive : network<tw::ode_kernel::automatic> {
  static auto args(support::device_pool& gpu) {
    auto made = tensors<tw::ode_args<float>>(gpu);
    made.adaptive = {1e-2, 1e-2};
    made.arrived = gpu.poisoned<bool>({5});
    made.step_counts = gpu.poisoned<int>({5});
    return made;
  }

  template <class Args, class Visit>
  static void each_tensor(Args& call, const Visit& visit) {
    network::each_tensor(call, visit);
    visit("step_counts", call.step_counts, 0), visit("arrived", call.arrived, 0);
  }
};

using subjects = std::tuple<solve<tw::ode_kernel::automatic>, solve<tw::ode_kernel::wide>, field, adaptive>;

}  // namespace

CONTRACT_CASES(subjects)
