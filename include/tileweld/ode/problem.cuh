// Sizes, the time grid and argument checks, shared by the operator and its reference.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/ode/types.cuh>

#include <algorithm>

TILEWELD_BEGIN_NAMESPACE
namespace detail::flow {

inline constexpr int max_layers = 9;
inline constexpr index_t max_width = 1 << 16;
inline constexpr index_t max_steps = 1 << 24;  // a step's number is exact in float

struct network_shape {
  int layers = 0;                   // the output layer included
  int widths[max_layers + 1] = {};  // the state's, then each layer's outputs
  ode_columns columns;

  int state() const { return widths[0]; }
  int outputs() const { return widths[layers]; }
  int widest_hidden() const { return *std::max_element(widths + 1, widths + layers); }
  index_t all_columns() const { return columns.state.count + columns.time.count + columns.conditioning.count; }
};

inline void check_columns(checker& check, const ode_columns& columns, index_t count) {
  const std::pair<const char*, column_range> ranges[] = {
      {"state", columns.state}, {"time", columns.time}, {"conditioning", columns.conditioning}};
  index_t covered = 0;
  for (const auto& [name, range] : ranges) {
    const bool inside = range.first >= 0 && range.count >= 0 && range.count <= count - range.first;
    check.require(inside, "columns.%s is %lld from column %lld on; layer 0 has %lld columns", name, range.count,
                  range.first, count);
    if (!inside) return;
    covered += range.count;
  }
  for (int i = 0; i < 3; ++i) {
    const auto& [name, range] = ranges[i];
    const auto& [other_name, other] = ranges[(i + 1) % 3];
    check.require(least(range.first + range.count, other.first + other.count) <= greatest(range.first, other.first),
                  "columns.%s overlaps columns.%s; expected separate ranges", name, other_name);
  }
  check.require(columns.state.count > 0, "columns.state is empty; expected at least one column");
  check.require(covered == count, "columns covers %lld of layer 0's %lld columns; expected all", covered, count);
}

/// Holds weights to a known shape.
inline void check_weights(checker& check, const ode_weights& weights, const network_shape& shape) {
  const auto layers = static_cast<index_t>(weights.layers.size());
  check.require(layers == shape.layers, "layers has %lld entries; expected %d", layers, shape.layers);
  for (int i = 0; i < least<index_t>(layers, shape.layers); ++i) {
    check.enter("layer", i);
    check.linear("linear", weights.layers[i].linear, shape.widths[i + 1],
                 i == 0 ? shape.all_columns() : shape.widths[i]);
  }
  check.leave();
}

/// Reads the shape off the weights, and checks them and the options.
inline result<network_shape> check_network(checker& check, const ode_weights& weights, const ode_options& options) {
  using kind = activation_kind;
  const kind known[] = {kind::silu, kind::gelu, kind::gelu_tanh, kind::gelu_sigmoid,
                        kind::elu,  kind::selu, kind::tanh,      kind::relu};
  check.require(std::count(std::begin(known), std::end(known), options.activation.kind) != 0,
                "activation is kind %d; expected silu, gelu, gelu_tanh, gelu_sigmoid, elu, selu, tanh or relu",
                static_cast<int>(options.activation.kind));
  check.require(options.kernel >= ode_kernel::automatic && options.kernel <= ode_kernel::streaming,
                "kernel is %d; expected an ode_kernel", static_cast<int>(options.kernel));
  check.require(weights.layers.size() >= 2 && weights.layers.size() <= max_layers,
                "layers has %zu entries; expected 1 to %d hidden layers and the output layer", weights.layers.size(),
                max_layers - 1);
  TILEWELD_TRY(check_options(options));
  TILEWELD_TRY(check.verdict());

  network_shape shape;
  for (const ode_layer& layer : weights.layers) {
    const index_t rows = layer.linear.weight.extent(0);
    const index_t columns = layer.linear.weight.extent(1);
    if (least(rows, columns) < 1 || greatest(rows, columns) > max_width) {
      return fail(errc::invalid_argument, "layer %d: linear.weight is [%lld, %lld]; expected extents from 1 to %lld",
                  shape.layers, rows, columns, max_width);
    }
    shape.widths[++shape.layers] = static_cast<int>(rows);
  }
  const index_t columns = weights.layers[0].linear.weight.extent(1);
  shape.columns = options.columns.value_or(ode_columns{{0, columns - 1}, {columns - 1, 1}, {}});
  check_columns(check, shape.columns, columns);
  TILEWELD_TRY(check.verdict());
  shape.widths[0] = static_cast<int>(shape.columns.state.count);
  check_weights(check, weights, shape);
  TILEWELD_TRY(check.verdict());
  return shape;
}

/// What a call computes from its steps.
enum class goal {
  solution,
  field,  // the network's output at t0: one Euler step of length 1 that forgets where it started
};

template <class T>
ode_args<T> as_one_step(const ode_field_args<T>& field) {
  ode_args<T> args;
  args.x = field.x;
  args.y = field.y;
  args.method = ode_method::euler;
  args.steps = 1;
  args.t0 = args.t1 = field.t;
  args.time_features = field.time_features;
  args.conditioning = field.conditioning;
  return args;
}

template <class T>
index_t step_count(const ode_args<T>& args) {
  return args.steps.value_or(static_cast<index_t>(args.times.size()) - 1);
}

/// The time after `step` steps.
template <class T>
double time_after(const ode_args<T>& args, index_t step) {
  if (!args.steps) return args.times[static_cast<std::size_t>(step)];
  if (step == *args.steps) return args.t1;
  return args.t0 + (args.t1 - args.t0) / static_cast<double>(*args.steps) * static_cast<double>(step);
}

/// Where the state after `step` steps goes in the trajectory, or -1.
template <class T>
int trajectory_slot(const ode_args<T>& args, index_t step) {
  const std::vector<index_t>& wanted = args.trajectory_steps;
  const auto found = std::lower_bound(wanted.begin(), wanted.end(), step);
  return found != wanted.end() && *found == step ? static_cast<int>(found - wanted.begin()) : -1;
}

template <class T>
void check_times(checker& check, const ode_args<T>& args, goal wanted) {
  // Half of the range, so that the difference of two times is finite too.
  const auto finite = [](double t) { return std::abs(t) <= (std::numeric_limits<ode_state_t<T>>::max)() / 2; };
  check.require(args.steps.has_value() == args.times.empty(), "%s; expected one of the two",
                args.steps ? "both steps and times are set" : "neither steps nor times is set");
  check.require(step_count(args) >= 0 && step_count(args) <= max_steps, "steps is %lld; expected 0 to %lld",
                step_count(args), max_steps);
  check.require(finite(args.t0), "%s is %g; expected a finite time", wanted == goal::field ? "t" : "t0", args.t0);
  check.require(finite(args.t1), "t1 is %g; expected a finite time", args.t1);
  for (std::size_t i = 0; i < args.times.size(); ++i) {
    check.require(finite(args.times[i]), "times[%zu] is %g; expected a finite time", i, args.times[i]);
  }
  index_t earliest = 0;
  for (const index_t step : args.trajectory_steps) {
    check.require(step >= earliest && step <= step_count(args),
                  "trajectory_steps holds %lld; expected increasing counts from 0 to %lld", step, step_count(args));
    earliest = least(step, max_steps) + 1;
  }
}

template <class T>
status check_call(checker& check, const network_shape& shape, const ode_args<T>& args, goal wanted) {
  check.require(wanted == goal::field || shape.outputs() == shape.state(),
                "the network has %d outputs for a state of %d; a solve needs them equal", shape.outputs(),
                shape.state());
  check_times(check, args, wanted);
  check.require(args.clamp_low <= args.clamp_high, "clamp_low is %g and clamp_high is %g; expected them in order",
                args.clamp_low, args.clamp_high);
  check.input("x", args.x, {any_extent, shape.state()});
  TILEWELD_TRY(check.verdict());
  TILEWELD_TRY(check_tableau(args.method));

  const index_t batch = args.x.extent(0);
  check.output("y", args.y, {batch, shape.outputs()});
  check.allow_in_place("y", "x");
  if (args.trajectory.present() || !args.trajectory_steps.empty()) {
    check.output("trajectory", args.trajectory,
                 {static_cast<index_t>(args.trajectory_steps.size()), batch, shape.state()});
  }
  if (args.time_features.present() || shape.columns.time.count > 1) {
    check.input("time_features", args.time_features,
                {step_count(args) * args.method.stages(), shape.columns.time.count});
  }
  if (args.conditioning.present() || shape.columns.conditioning.count > 0) {
    check.input("conditioning", args.conditioning,
                {args.conditioning.extent(0) == 1 ? 1 : batch, shape.columns.conditioning.count});
  }
  return check.verdict();
}

}  // namespace detail::flow
TILEWELD_END_NAMESPACE
