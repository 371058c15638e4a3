// The ODE sampler in float64 on the host. It takes the operator's own structs, over host memory.
#pragma once

#include <tileweld/ode/dopri5.cuh>
#include <tileweld/ode/problem.cuh>
#include <tileweld/reference/ode_inputs.cuh>

#include <numeric>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

using numbers = std::vector<double>;

inline double mean_of(const numbers& x) {
  return std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
}

/// A LayerNorm in place. `tangent` may be empty.
inline void normalise(const layer_norm_weights& norm, double epsilon, numbers& x, numbers& tangent) {
  const auto count = static_cast<index_t>(x.size());
  const double mean = mean_of(x);
  for (double& each : x) each -= mean;
  const double deviation = std::sqrt(dot(x.data(), x.data(), count) / static_cast<double>(count) + epsilon);
  for (double& each : x) each /= deviation;
  const numbers weight = values_or(norm.weight, count, 1);
  const numbers bias = values_or(norm.bias, count, 0);
  const double drift = tangent.empty() ? 0 : mean_of(tangent);
  const double stretch =
      dot(x.data(), tangent.data(), static_cast<index_t>(tangent.size())) / static_cast<double>(count);
  for (std::size_t i = 0; i < tangent.size(); ++i)
    tangent[i] = (tangent[i] - drift - stretch * x[i]) / deviation * weight[i];
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = x[i] * weight[i] + bias[i];
}

/// The network, from all of its first layer's columns and the time's features to its outputs.
class ode_mlp {
 public:
  ode_mlp(const ode_weights& weights, const ode_options& options) : weights_(weights), options_(options) {
    for (const ode_layer& layer : weights.layers)
      layers_.push_back(
          {dense_layer(layer.linear), dense_layer({layer.linear.weight, {}}), dense_layer(layer.time_bias)});
  }

  /// A `tangent` that is not empty goes from the columns' to the outputs'.
  numbers operator()(numbers h, const numbers& features, numbers& tangent) const {
    for (std::size_t number = 0; number < layers_.size(); ++number) {
      const ode_layer& given = weights_.layers[number];
      const activation function = number + 1 < layers_.size() ? options_.activation : activation();
      numbers next(layers_[number].linear.outputs());
      numbers added(next.size());
      numbers next_tangent(tangent.empty() ? 0 : next.size());
      layers_[number].linear.apply(h.data(), next.data());
      layers_[number].time_bias.apply(features.data(), added.data());
      if (!tangent.empty()) layers_[number].without_bias.apply(tangent.data(), next_tangent.data());
      for (std::size_t i = 0; i < next.size(); ++i) {
        if (!tangent.empty())
          next_tangent[i] = next_tangent[i] * slope_of(function, next[i]) + (given.skip ? tangent[i] : 0);
        next[i] = activate(function, next[i]) + added[i] + (given.skip ? h[i] : 0);
      }
      if (given.norm) normalise(*given.norm, options_.epsilon, next, next_tangent);
      h = std::move(next);
      tangent = std::move(next_tangent);
    }
    return h;
  }

 private:
  struct dense_layers {
    dense_layer linear;
    dense_layer without_bias;
    dense_layer time_bias;
  };

  const ode_weights& weights_;
  const ode_options& options_;
  std::vector<dense_layers> layers_;
};

/// The velocity of one sample of a call, followed by its divergence if that is wanted.
template <class Mlp>
numbers ode_field(const Mlp& mlp, const ode_weights& weights, const detail::ode::network_shape& shape,
                  const detail::ode::call<double>& args, index_t sample, index_t evaluation, const numbers& x,
                  double t) {
  const auto& [state, time, conditioning] = shape.columns;
  const numbers features = time_features_of(weights, shape.time_features, args.time_features.select(0, evaluation), t);
  const auto [shifts, factors] = standard_form_of(weights, shape.state(), t);
  numbers columns(shape.all_columns());
  for (int i = 0; i < shape.state(); ++i) columns[state.first + i] = (x[i] - shifts[i]) * factors[i];
  std::copy_n(features.begin(), time.count, columns.begin() + time.first);
  for (index_t i = 0; i < conditioning.count; ++i)
    columns[conditioning.first + i] = conditioning_of_each(args)(sample, i);

  numbers tangent;
  numbers velocity = mlp(columns, features, tangent);
  if (!args.divergence.present()) return velocity;
  velocity.push_back(0);
  for (int pass = 0; pass < (args.noise.present() ? 1 : shape.state()); ++pass) {
    const auto direction = [&](int i) { return args.noise.present() ? args.noise(sample, i) : i == pass ? 1 : 0; };
    tangent.assign(columns.size(), 0);
    for (int i = 0; i < shape.state(); ++i) tangent[state.first + i] = direction(i) * factors[i];
    mlp(columns, features, tangent);
    for (int i = 0; i < shape.state(); ++i) velocity.back() += direction(i) * tangent[i];
  }
  return velocity;
}

/// `start` plus dt times the slopes under a row of the tableau.
inline numbers advanced(numbers start, const ode_tableau& method, std::size_t row, const std::vector<numbers>& slopes,
                        double dt) {
  for (std::size_t j = 0; j < slopes.size(); ++j) {
    const double weight = dt * detail::ode::slope_weight(method, row, j);
    for (std::size_t i = 0; i < start.size(); ++i) start[i] += weight * slopes[j][i];
  }
  return start;
}

/// One sample's adaptive steps. `field(x, t)` gives a slope.
template <class Field>
class adaptive_solver {
 public:
  adaptive_solver(const Field& field, const ode_adaptive& limits, std::size_t state)
      : field_(field), limits_(limits), state_(state) {}

  /// Carries x from t to `end`; false if it does not get there.
  bool advance(numbers& x, double t, double end) {
    namespace dopri5 = detail::ode::dopri5;
    if (t != end && slope_.empty()) begin(x, t, end);
    while (t != end) {
      if (steps == limits_.max_steps || !dopri5::can_step(t, size_, end - t)) return false;
      const bool is_clipped = size_ >= std::abs(end - t);
      const double dt = is_clipped ? end - t : std::copysign(size_, end - t);
      std::vector<numbers> slopes{slope_};
      numbers next;
      for (std::size_t stage = 1; stage <= dopri5::last_stage; ++stage) {
        next = advanced(x, method_, stage, slopes, dt);
        slopes.push_back(field_(next, t + method_.c[stage] * dt));
      }
      const double error = norm(advanced(numbers(x.size()), method_, method_.a.size(), slopes, dt), x, next);
      ++steps;
      size_ = std::fmax(std::abs(dt) * dopri5::growth(error), is_clipped && error <= 1 ? size_ : 0);
      if (error <= 1) x = next, slope_ = slopes.back(), t = is_clipped ? end : t + dt;
    }
    return true;
  }

  int steps = 0;

 private:
  void begin(const numbers& x, double t, double end) {
    namespace dopri5 = detail::ode::dopri5;
    slope_ = field_(x, t);
    const double dt = std::copysign(dopri5::probe_size(norm(x, x, x), norm(slope_, x, x)), end - t);
    const numbers probed = field_(advanced(x, method_, dopri5::probe, {slope_}, dt), t + dt);
    size_ = dopri5::first_size(std::abs(dt), norm(slope_, x, x),
                               norm(advanced(probed, method_, dopri5::probe, {slope_}, -1), x, x));
  }

  /// In units of the tolerance between two states.
  double norm(numbers change, const numbers& before, const numbers& after) const {
    for (std::size_t i = 0; i < change.size(); ++i)
      change[i] /= limits_.atol + limits_.rtol * std::fmax(std::abs(before[i]), std::abs(after[i]));
    const double of_state =
        std::sqrt(dot(change.data(), change.data(), static_cast<index_t>(state_)) / static_cast<double>(state_));
    return change.size() == state_ || std::isnan(of_state) || std::abs(change.back()) <= of_state
               ? of_state
               : std::abs(change.back());
  }

  const Field& field_;
  ode_adaptive limits_;
  std::size_t state_;
  ode_tableau method_ = detail::ode::dopri5::tableau();
  numbers slope_;
  double size_ = 0;
};

template <class Field>
void solve_sample(const Field& field, const detail::ode::call<double>& args, index_t sample, numbers& x) {
  const auto state = static_cast<std::size_t>(args.x.extent(1));
  const auto record = [&](index_t step) {
    const int slot = detail::ode::trajectory_slot(args, step);
    for (std::size_t i = 0; slot >= 0 && i < state; ++i) args.trajectory(slot, sample, i) = x[i];
  };
  record(0);
  index_t evaluation = 0;
  const auto slope_at = [&](const numbers& point, double t) { return field(evaluation++, point, t); };
  adaptive_solver solver(slope_at, args.adaptive.value_or(ode_adaptive{}), state);
  bool is_on_course = true;
  for (index_t step = 0; step < detail::ode::step_count(args); ++step) {
    const double t = detail::ode::time_after(args, step);
    const double end = detail::ode::time_after(args, step + 1);
    if (args.adaptive) {
      is_on_course = is_on_course && solver.advance(x, t, end);
      if (!is_on_course) x.assign(x.size(), std::nan(""));
    } else {
      std::vector<numbers> slopes;
      slopes.reserve(args.method.c.size());
      for (const double offset : args.method.c)
        slopes.push_back(slope_at(advanced(x, args.method, slopes.size(), slopes, end - t), t + offset * (end - t)));
      x = advanced(x, args.method, slopes.size(), slopes, end - t);
    }
    record(step + 1);
  }
  if (args.step_counts.present()) args.step_counts(sample) = solver.steps;
  if (args.arrived.present()) args.arrived(sample) = is_on_course;
}

template <class Mlp = ode_mlp, class Args>
status run_ode(const ode_weights& weights, const ode_options& options, const Args& given) {
  const auto shape = checked_problem<detail::ode::problem>(weights, options);
  TILEWELD_TRY(shape);
  const detail::ode::call<double> args = shape->call_of(given);
  TILEWELD_TRY(check_tensors(fields_of(*shape, weights, args)));
  const Mlp mlp(weights, options);
  parallel_for(args.x.extent(0), [&](index_t sample) {
    const auto field = [&](index_t evaluation, const numbers& point, double t) {
      return ode_field(mlp, weights, *shape, args, sample, evaluation, point, t);
    };
    numbers x = values_or(args.x.select(0, sample), shape->state(), 0);
    if (args.divergence.present()) x.push_back(0);
    if (args.wanted == detail::ode::goal::field) {
      x = field(0, x, args.sample_times.present() ? args.sample_times(sample) : args.t0);
    } else {
      solve_sample(field, args, sample, x);
    }
    for (int i = 0; i < shape->outputs(); ++i) args.y(sample, i) = clamped(x[i], args.clamp_low, args.clamp_high);
    if (args.divergence.present()) args.divergence(sample) = x.back();
  });
  return {};
}

}  // namespace detail

/// What `ode::run` computes.
inline status ode(const ode_weights& weights, const ode_options& options, const ode_args<double>& args) {
  return detail::run_ode(weights, options, args);
}

/// What `ode::evaluate` computes.
inline status ode(const ode_weights& weights, const ode_options& options, const ode_field_args<double>& args) {
  return detail::run_ode(weights, options, args);
}

}  // namespace reference
TILEWELD_END_NAMESPACE
