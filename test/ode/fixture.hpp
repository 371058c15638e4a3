// A network on the device beside its host copy, and the comparison of a call on both.
#pragma once

#include <tileweld/ode.cuh>
#include <tileweld/reference/ode.cuh>

#include "model.hpp"
#include "plain.hpp"
#include "support/testing.hpp"

namespace ode_test {

inline constexpr std::pair<const char*, tw::ode_method> methods[] = {
    {"centred_euler", tw::ode_method::centred_euler},
    {"euler", tw::ode_method::euler},
    {"midpoint", tw::ode_method::midpoint},
    {"heun", tw::ode_method::heun},
    {"rk4", tw::ode_method::rk4},
    {"rk4_three_eighths", tw::ode_method::rk4_three_eighths}};

inline constexpr std::pair<const char*, tw::activation_kind> activations[] = {
    {"silu", tw::activation_kind::silu}, {"gelu", tw::activation_kind::gelu},
    {"elu", tw::activation_kind::elu},   {"gelu_tanh", tw::activation_kind::gelu_tanh},
    {"selu", tw::activation_kind::selu}, {"tanh", tw::activation_kind::tanh},
    {"relu", tw::activation_kind::relu}, {"gelu_sigmoid", tw::activation_kind::gelu_sigmoid}};

/// An element type and a precision, as one template parameter.
template <class T, tw::precision Mode = tw::precision::fp32>
struct format {
  using type = T;
  static constexpr tw::precision mode = Mode;
  static constexpr double tolerance = support::tolerance<T>(Mode);
};

using fp32 = format<float>;
using tf32 = format<float, tw::precision::tf32>;
using fp16 = format<__half>;
using bf16 = format<__nv_bfloat16>;
using fp64 = format<double>;

/// Every family of kernels on each path that has it.
template <class Format>
std::vector<tw::ode_options> every_kernel() {
  std::vector<tw::ode_options> all;
  for (const tw::ode_kernel family :
       {tw::ode_kernel::throughput, tw::ode_kernel::block, tw::ode_kernel::cluster, tw::ode_kernel::streaming,
        tw::ode_kernel::spread, tw::ode_kernel::wide, tw::ode_kernel::general}) {
    if (std::is_same_v<Format, fp64> && family < tw::ode_kernel::general && family != tw::ode_kernel::wide) continue;
    for (const bool portable : {false, true}) {
      const bool hopper_only = family == tw::ode_kernel::cluster || family == tw::ode_kernel::streaming;
      if (portable ? hopper_only : family == tw::ode_kernel::block) continue;
      tw::ode_options& options = all.emplace_back();
      options.kernel = family;
      options.precision = Format::mode;
      options.force_portable = portable;
      options.shared_memory_limit = portable ? tw::detail::portable_shared_bytes : 0;
    }
  }
  return all;
}

/// Whether this card and build have the kernels that these options insist on.
bool available(const tw::ode_options& options);

inline tw::ode_weights layers_of(const example::safetensors& file) {
  tw::ode_weights weights;
  for (int i = 0; file.has("layer." + std::to_string(i) + ".weight"); ++i) {
    weights.layers.push_back({file.linear("layer." + std::to_string(i))});
  }
  return weights;
}

/// A dense copy, in double, of a host matrix.
inline tw::view<double, 2> widened(support::host_pool& cpu, const tw::any_view<2>& matrix) {
  const tw::view<double, 2> copy = cpu.poisoned({matrix.extent(0), matrix.extent(1)});
  const std::vector<double> values = support::host_values(tw::detail::footprint::of(matrix));
  std::copy(values.begin(), values.end(), copy.data());
  return copy;
}

/// dx/dt = rate x + forcing t, as a network [x, t] -> hidden... -> x. It is exact for SiLU, GELU and ReLU, for which
/// f(z) - f(-z) = z.
inline tw::ode_weights linear_field(support::host_pool& cpu, index_t state, index_t hidden, int hidden_layers,
                                    double rate, double forcing) {
  tw::ode_weights weights;
  for (int layer = 0; layer <= hidden_layers; ++layer) {
    const bool last = layer == hidden_layers;
    const auto weight = cpu.normal({last ? state : hidden, layer == 0 ? state + 1 : hidden}, 0);
    for (index_t row = 0; row < (last ? state : 2 * state); ++row) {
      const index_t feature = last ? row : row / 2;
      const double sign = last || row % 2 == 0 ? 1 : -1;
      // The pairs are spread over the whole layer, so that every part of a kernel carries some.
      const auto unit = [&](index_t number) { return number * (hidden / (2 * state)); };
      const index_t to = last ? row : unit(row);
      weight(to, layer == 0 ? feature : unit(2 * feature)) = sign * (layer == 0 ? rate : 1);
      weight(to, layer == 0 ? state : unit(2 * feature + 1)) = sign * (layer == 0 ? forcing : -1);
    }
    weights.layers.push_back({{weight, {}}});
  }
  return weights;
}

template <class Format>
struct fixture {
  using element = typename Format::type;
  using real = tw::ode_state_t<element>;

  explicit fixture(const tw::ode_options& chosen = {}, std::uint64_t seed = 1) : gpu(seed), options(chosen) {
    options.precision = Format::mode;
  }

  /// `widths` starts with the first layer's columns.
  void draw_weights(const std::vector<index_t>& widths, bool biased = true) {
    weights.layers.clear();
    for (std::size_t i = 1; i < widths.size(); ++i) {
      weights.layers.push_back({gpu.linear<element>(widths[i], widths[i - 1], biased)});
    }
  }

  void upload_weights(const tw::ode_weights& host) {
    weights.layers.clear();
    for (const tw::ode_layer& layer : host.layers) weights.layers.push_back({gpu.upload<element>(layer.linear)});
  }

  void draw_state(index_t batch, index_t state, double scale = 1) {
    args.x = gpu.normal<real>({batch, state}, scale);
    args.y = gpu.poisoned<real>({batch, state});
  }

  tw::ode<element> create() const { return example::unwrap(tw::ode<element>::create(weights, options)); }

  tw::ode_weights host_weights() { return on_host(cpu, weights); }

  /// Of a large batch, about this many samples are compared, the last one among them.
  template <class Host = double, class Element, int Rank>
  tw::view<Host, Rank> some_samples(const tw::view<Element, Rank>& tensor) {
    constexpr index_t compared = 20;
    constexpr int axis = std::max(Rank - 2, 0);
    const index_t batch = tensor.extent(axis);
    const index_t stride = batch / compared | 1;
    return cpu.template copy<Host>(batch == 0 ? tensor
                                              : tensor.slice(axis, batch - 1, (batch + stride - 1) / stride, -stride));
  }

  tw::ode_args<double> host_args() {
    tw::ode_args<double> host;
    host.x = some_samples(args.x);
    host.y = some_samples(args.y);
    host.method = args.method;
    host.steps = args.steps, host.t0 = args.t0, host.t1 = args.t1, host.times = args.times;
    host.time_features = cpu.copy(args.time_features);
    host.conditioning = some_samples(args.conditioning);
    host.clamp_low = args.clamp_low, host.clamp_high = args.clamp_high;
    host.trajectory_steps = args.trajectory_steps;
    host.trajectory = some_samples(args.trajectory);
    host.adaptive = args.adaptive;
    host.step_counts = some_samples<int>(args.step_counts);
    host.arrived = some_samples<bool>(args.arrived);
    host.divergence = some_samples(args.divergence);
    host.noise = some_samples(args.noise);
    return host;
  }

  void run(const tw::ode<element>& solver) {
    REQUIRE_OK(solver.run(args, gpu.workspace(solver.workspace_bytes(args))));
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  }

  tw::ode_args<double> solve_on_host() {
    tw::ode_args<double> host = host_args();
    REQUIRE_OK(tw::reference::ode(host_weights(), options, host));
    return host;
  }

  double error(const tw::ode<element>& solver) { return error(solver, solve_on_host()); }

  /// Solves on the device, and gives the error of y, the trajectory and the divergence together.
  double error(const tw::ode<element>& solver, const tw::ode_args<double>& host) {
    run(solver);
    support::error_sum sum;
    sum.add(some_samples(args.y), host.y);
    if (args.trajectory.present()) sum.add(some_samples(args.trajectory), host.trajectory);
    if (args.divergence.present()) sum.add(some_samples(args.divergence), host.divergence);
    return sum.relative();
  }

  void check(double tolerance = Format::tolerance) {
    const tw::ode<element> solver = create();
    const tw::description chosen = solver.describe(args);
    INFO(chosen.kernel << ", " << name_of(chosen.path) << ", batch " << args.x.extent(0));
    CHECK(error(solver) <= tolerance);
    CHECK(gpu.guards_intact());
  }

  /// Holds every stretch of y and of the trajectory to the accuracy rule.
  void check_stretches() {
    const tw::ode<element> solver = create();
    INFO(solver.describe(args).kernel << (options.force_portable ? ", portable" : "") << ", batch "
                                      << args.x.extent(0));
    const tw::ode_args<double> want = solve_on_host();
    const tw::ode_args<double> plain = host_args();
    REQUIRE_OK(solve_plainly<element>(host_weights(), options, plain));
    run(solver);
    CHECK_STRETCHES(support::find_worst_stretch<real>(some_samples(args.y), want.y, 1, Format::tolerance, plain.y));
    if (args.trajectory.present()) {
      CHECK_STRETCHES(support::find_worst_stretch<real>(some_samples(args.trajectory), want.trajectory, 2,
                                                        Format::tolerance, plain.trajectory));
    }
    CHECK(gpu.guards_intact());
  }

  support::device_pool gpu;
  support::host_pool cpu;
  tw::ode_options options;
  tw::ode_weights weights;
  tw::ode_args<element> args;
};

/// Calls `body` with a fresh fixture for every kernel that the card has.
template <class Format, class Body>
void for_every_kernel(const Body& body) {
  for (const tw::ode_options& options : every_kernel<Format>()) {
    if (!available(options)) continue;
    INFO("kernel " << static_cast<int>(options.kernel) << (options.force_portable ? ", portable" : ""));
    fixture<Format> test(options);
    body(test);
  }
}

}  // namespace ode_test
