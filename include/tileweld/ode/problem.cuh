// Sizes, the time grid and argument checks, shared by the operator and its reference.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/ode/types.cuh>

#include <algorithm>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr int max_layers = 9;
inline constexpr index_t max_width = 1 << 16;
inline constexpr index_t max_steps = 1 << 24;    // a step's number is exact in float
inline constexpr int max_exact_divergence = 16;  // of the state's width

/// What a hidden layer does after its activation.
struct layer_parts {
  bool time_bias = false;
  bool skip = false;
  bool norm = false;

  TILEWELD_HOST_DEVICE bool any() const { return time_bias || skip || norm; }
};

struct network_shape {
  int layers = 0;                   // the output layer included
  int widths[max_layers + 1] = {};  // the state's, then each layer's outputs
  ode_columns columns;
  layer_parts parts[max_layers] = {};
  int time_features = 0;  // how many the first layer and the time biases read
  int frequencies = 0;
  bool has_shift = false;
  bool has_variance = false;
  double epsilon = 0;

  bool has_time_biases() const {
    return std::any_of(parts, parts + layers, [](const layer_parts& each) { return each.time_bias; });
  }

  /// Whether it is linear layers and activations alone.
  bool is_plain() const {
    return frequencies == 0 && !has_shift && !has_variance &&
           std::none_of(parts, parts + layers, [](const layer_parts& each) { return each.any(); });
  }

  int state() const { return widths[0]; }
  int outputs() const { return widths[layers]; }
  int widest_hidden() const { return *std::max_element(widths + 1, widths + layers); }
  index_t all_columns() const { return columns.state.count + columns.time.count + columns.conditioning.count; }
};

/// The weight of slope `column` in the input of stage `row`. The row after the last stage is the step's result.
inline double slope_weight(const ode_tableau& method, std::size_t row, std::size_t column) {
  const std::vector<double>& weights = row < method.a.size() ? method.a[row] : method.b;
  return column < weights.size() ? weights[column] : 0;
}

inline void check_tableau(field_list& check, const ode_tableau& method) {
  const std::size_t stages = method.b.size();
  check.size("the number of stages of method", static_cast<index_t>(stages), 1, ode_tableau::max_stages);
  check.require(method.a.size() == stages && method.c.size() == stages,
                "method has %zu rows in a and %zu entries in c; expected %zu, as in b", method.a.size(),
                method.c.size(), stages);
  for (std::size_t i = 0; i < stages && !check.failed(); ++i) {
    check.require(std::isfinite(method.b[i]) && std::isfinite(method.c[i]),
                  "method.b[%zu] is %g and method.c[%zu] is %g; expected finite numbers", i, method.b[i], i,
                  method.c[i]);
    for (std::size_t j = 0; j < method.a[i].size(); ++j) {
      const double weight = method.a[i][j];
      check.require(std::isfinite(weight), "method.a[%zu][%zu] is %g; expected a finite number", i, j, weight);
      check.require(j < i || weight == 0,
                    "method.a[%zu][%zu] is %g; expected an explicit tableau, zero on and above the diagonal", i, j,
                    weight);
    }
  }
}

inline void check_columns(field_list& check, const ode_columns& columns, index_t count) {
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

/// What a call computes from its steps.
enum class goal {
  solution,
  field,  // the network's output at t0: one Euler step of length 1 that forgets where it started
};

/// Either kind of arguments, with the fields of `ode_args`. It refers to their vectors.
template <class T>
struct call {
  goal wanted;
  view<const ode_state_t<T>, 2> x;
  view<ode_state_t<T>, 2> y;
  view<const ode_state_t<T>, 2> time_features;
  view<const ode_state_t<T>, 2> conditioning;
  const ode_tableau& method;
  std::optional<index_t> steps;
  double t0;
  double t1;
  const std::vector<double>& times;
  const std::vector<index_t>& trajectory_steps;
  view<ode_state_t<T>, 3> trajectory;
  double clamp_low;
  double clamp_high;
  view<ode_state_t<T>, 1> divergence;
  view<const ode_state_t<T>, 2> noise;
  view<const ode_state_t<T>, 1> sample_times = {};
  std::optional<ode_adaptive> adaptive = {};
  view<int, 1> step_counts = {};
  view<bool, 1> arrived = {};
  bool keeps_every_step = false;  // in `trajectory`, for a backward pass
};

/// Adaptive steps divide each of these.
template <class T>
index_t step_count(const call<T>& args) {
  return args.times.empty() ? args.steps.value_or(1) : static_cast<index_t>(args.times.size()) - 1;
}

/// The time after `step` steps.
template <class T>
double time_after(const call<T>& args, index_t step) {
  if (!args.times.empty()) return args.times[static_cast<std::size_t>(step)];
  if (step == step_count(args)) return args.t1;
  return args.t0 + (args.t1 - args.t0) / static_cast<double>(step_count(args)) * static_cast<double>(step);
}

template <class T>
view<const ode_state_t<T>, 2> conditioning_of_each(const call<T>& args) {
  return args.conditioning.extent(0) == 1 ? args.conditioning.slice(0, 0, args.x.extent(0), 0) : args.conditioning;
}

/// Where the state after `step` steps goes in the trajectory, or -1.
template <class T>
int trajectory_slot(const call<T>& args, index_t step) {
  if (args.keeps_every_step) return static_cast<int>(step);
  const std::vector<index_t>& wanted = args.trajectory_steps;
  const auto found = std::lower_bound(wanted.begin(), wanted.end(), step);
  return found != wanted.end() && *found == step ? static_cast<int>(found - wanted.begin()) : -1;
}

template <class T>
void check_times(field_list& check, const call<T>& args) {
  // Half of the range, so that the difference of two times is finite too.
  const auto finite = [](double t) { return std::abs(t) <= (std::numeric_limits<ode_state_t<T>>::max)() / 2; };
  check.require(args.adaptive || args.steps.has_value() == args.times.empty(), "%s; expected one of the two",
                args.steps ? "both steps and times are set" : "neither steps nor times is set");
  check.size("steps", step_count(args), 0, max_steps);
  check.require(finite(args.t0), "%s is %g; expected a finite time", args.wanted == goal::field ? "t" : "t0", args.t0);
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
void adaptive_fields(field_list& list, const call<T>& args) {
  list.require(args.adaptive || (!args.step_counts.present() && !args.arrived.present()),
               "step_counts or arrived is given; expected neither without adaptive");
  if (!args.adaptive) return;
  const auto [rtol, atol, limit] = *args.adaptive;
  const bool has_default_method = args.method.c.size() == 1 && args.method.c[0] == 0.5;
  list.require(!args.steps && has_default_method && !args.time_features.present(),
               "adaptive is set; expected no steps, method or time_features");
  list.require(std::isfinite(rtol + atol) && rtol >= 0 && atol > 0,
               "rtol is %g and atol is %g; expected finite numbers, from 0 and above 0", rtol, atol);
  list.size("adaptive.max_steps", limit, 1, max_steps);
  list.optional_output("step_counts", args.step_counts, {args.x.extent(0)});
  list.optional_output("arrived", args.arrived, {args.x.extent(0)});
}

class problem : public network_shape {
 public:
  static result<problem> of(const ode_weights& weights, const ode_options& options) {
    using kind = activation_kind;
    const kind known[] = {kind::silu, kind::gelu, kind::gelu_tanh, kind::gelu_sigmoid,
                          kind::elu,  kind::selu, kind::tanh,      kind::relu};
    field_list check;
    check.require(std::count(std::begin(known), std::end(known), options.activation.kind) != 0,
                  "activation is kind %d; expected silu, gelu, gelu_tanh, gelu_sigmoid, elu, selu, tanh or relu",
                  static_cast<int>(options.activation.kind));
    check.require(options.kernel >= ode_kernel::automatic && options.kernel <= ode_kernel::general,
                  "kernel is %d; expected an ode_kernel", static_cast<int>(options.kernel));
    check.require(std::isfinite(options.epsilon) && options.epsilon >= 0,
                  "epsilon is %g; expected a finite number, 0 or more", options.epsilon);
    check.size("the number of time_frequencies", weights.time_frequencies.extent(0),
               weights.time_frequencies.present() ? 1 : 0, max_width / 2);
    check.size("the number of layers, the output layer included,", static_cast<index_t>(weights.layers.size()), 2,
               max_layers);
    TILEWELD_TRY(check.verdict());

    problem made;
    for (const ode_layer& layer : weights.layers) {
      const index_t rows = layer.linear.weight.extent(0);
      const index_t inputs = layer.linear.weight.extent(1);
      check.enter("layer", made.layers);
      check.require(least(rows, inputs) >= 1, "linear.weight is [%lld, %lld]; expected no empty axis", rows, inputs);
      check.size("the width of linear.weight", greatest(rows, inputs), 1, max_width);
      made.parts[made.layers] = {layer.time_bias.weight.present(), layer.skip, layer.norm.has_value()};
      check.require(&layer != &weights.layers.back() || !made.parts[made.layers].any(),
                    "time_bias, skip or norm is set; expected none in the output layer");
      check.require(!layer.skip || (made.layers > 0 && rows == inputs),
                    "skip is set; expected a layer after the first, with as many outputs as inputs");
      if (layer.time_bias.weight.present()) {
        check.size("the number of columns of time_bias.weight", layer.time_bias.weight.extent(1), 1, max_width);
        made.time_features = static_cast<int>(layer.time_bias.weight.extent(1));
      }
      made.widths[++made.layers] = static_cast<int>(rows);
    }
    check.leave();
    TILEWELD_TRY(check.verdict());
    const index_t inputs = weights.layers[0].linear.weight.extent(1);
    made.frequencies = static_cast<int>(weights.time_frequencies.extent(0));
    const index_t last = greatest(2 * made.frequencies, 1);
    made.columns = options.columns.value_or(ode_columns{{0, inputs - last}, {inputs - last, last}, {}});
    check_columns(check, made.columns, inputs);
    if (made.columns.time.count > 0) made.time_features = static_cast<int>(made.columns.time.count);
    check.require(made.frequencies == 0 || made.time_features == 2 * made.frequencies,
                  "time_frequencies gives %d features; the time's columns or the time biases take %d",
                  2 * made.frequencies, made.time_features);
    TILEWELD_TRY(check.verdict());
    made.widths[0] = static_cast<int>(made.columns.state.count);
    made.has_shift = weights.input_shift.present();
    made.has_variance = weights.input_variance.present();
    made.epsilon = options.epsilon;
    made.one_step_.method = ode_method::euler;
    return made;
  }

  template <class T>
  static call<T> call_of(const ode_args<T>& args) {
    return {goal::solution,
            args.x,
            args.y,
            args.time_features,
            args.conditioning,
            args.method,
            args.steps,
            args.t0,
            args.t1,
            args.times,
            args.trajectory_steps,
            args.trajectory,
            args.clamp_low,
            args.clamp_high,
            args.divergence,
            args.noise,
            {},
            args.adaptive,
            args.step_counts,
            args.arrived};
  }

  template <class T>
  call<T> call_of(const ode_field_args<T>& args) const {
    return {goal::field,
            args.x,
            args.y,
            args.time_features,
            args.conditioning,
            one_step_.method,
            1,
            args.t,
            args.t,
            one_step_.times,
            one_step_.trajectory_steps,
            {},
            one_step_.clamp_low,
            one_step_.clamp_high,
            args.divergence,
            args.noise,
            args.times};
  }

  void fields(field_list& list, const ode_weights& weights) const {
    list.entries("layers", weights.layers.size(), static_cast<std::size_t>(layers));
    for (int i = 0; i < layers && !list.failed(); ++i) {
      list.enter("layer", i);
      const ode_layer& layer = weights.layers[i];
      list.linear("linear", layer.linear, widths[i + 1], i == 0 ? all_columns() : widths[i]);
      list.require(layer.skip == parts[i].skip && layer.norm.has_value() == parts[i].norm &&
                       layer.time_bias.weight.present() == parts[i].time_bias,
                   "time_bias, skip or norm differs from what create was given");
      if (parts[i].time_bias || layer.time_bias.bias.present())
        list.linear("time_bias", layer.time_bias, widths[i + 1], time_features);
      if (!layer.norm) continue;
      list.optional_input("norm.weight", layer.norm->weight, {widths[i + 1]});
      list.optional_input("norm.bias", layer.norm->bias, {widths[i + 1]});
    }
    list.leave();
    list.fixed_optional_input("time_frequencies", weights.time_frequencies, {frequencies}, frequencies > 0);
    list.fixed_optional_input("input_shift", weights.input_shift, {2, state()}, has_shift);
    list.fixed_optional_input("input_variance", weights.input_variance, {3, state()}, has_variance);
  }

  /// `feature_rows` of `time_features` belong to each evaluation.
  template <class T>
  void fields(field_list& list, const call<T>& args, index_t feature_rows = 1) const {
    list.require((args.wanted == goal::field && !args.divergence.present()) || outputs() == state(),
                 "the network has %d outputs for a state of %d; a %s needs them equal", outputs(), state(),
                 args.wanted == goal::field ? "divergence" : "solve");
    check_times(list, args);
    list.require(args.clamp_low <= args.clamp_high, "clamp_low is %g and clamp_high is %g; expected them in order",
                 args.clamp_low, args.clamp_high);
    check_tableau(list, args.method);
    list.input("x", args.x, {any_extent, state()});
    if (list.failed()) return;

    const index_t batch = args.x.extent(0);
    list.output("y", args.y, {batch, outputs()}, {"x"});
    if (args.trajectory.present() || !args.trajectory_steps.empty()) {
      list.output("trajectory", args.trajectory, {static_cast<index_t>(args.trajectory_steps.size()), batch, state()});
    }
    adaptive_fields(list, args);
    list.optional_output("divergence", args.divergence, {batch});
    list.require(args.divergence.present() || !args.noise.present(),
                 "noise is given; expected it only with divergence");
    if (args.noise.present() || (args.divergence.present() && state() > max_exact_divergence))
      list.input("noise", args.noise, {batch, state()});
    list.optional_input("times", args.sample_times, {batch});
    list.require(!args.sample_times.present() || has_shift || has_variance ||
                     (time_features > 0 && !args.time_features.present()),
                 "times is given; expected it only where the network reads the time, and not time_features");
    list.require(frequencies == 0 || !args.time_features.present(),
                 "time_features is given; expected none with time_frequencies");
    if (args.time_features.present() || (time_features > 1 && frequencies == 0)) {
      list.input("time_features", args.time_features,
                 {step_count(args) * args.method.stages() * feature_rows, time_features});
    }
    if (args.conditioning.present() || columns.conditioning.count > 0) {
      list.input("conditioning", args.conditioning,
                 {args.conditioning.extent(0) == 1 ? 1 : batch, columns.conditioning.count});
    }
  }

  template <class T>
  static bool is_empty(const call<T>& args) {
    return args.x.extent(0) == 0;
  }

 private:
  ode_args<float> one_step_;  // lends its vectors to calls of the field, which then allocate none
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
