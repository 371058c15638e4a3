// The ODE sampler in float64 on the host. It takes the operator's own structs, over host memory.
#pragma once

#include <tileweld/ode/problem.cuh>
#include <tileweld/reference/common.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// The network, from all of its first layer's columns to its outputs.
class ode_mlp {
 public:
  ode_mlp(const ode_weights& weights, const ode_options& options) : function_(options.activation) {
    for (const ode_layer& layer : weights.layers) layers_.emplace_back(layer.linear);
  }

  std::vector<double> operator()(std::vector<double> values) const {
    for (const dense_layer& layer : layers_) {
      std::vector<double> next(layer.outputs());
      layer.apply(values.data(), next.data());
      if (&layer != &layers_.back()) {
        for (double& value : next) value = activate(function_, value);
      }
      values = std::move(next);
    }
    return values;
  }

 private:
  activation function_;
  std::vector<dense_layer> layers_;
};

/// Those columns, for one sample of a call.
inline std::vector<double> ode_inputs(const detail::ode::network_shape& shape, const detail::ode::call<double>& args,
                                      index_t sample, index_t evaluation, const std::vector<double>& x, double t) {
  const auto& [state, time, conditioning] = shape.columns;
  std::vector<double> values(shape.all_columns());
  std::copy(x.begin(), x.end(), values.begin() + state.first);
  for (index_t i = 0; i < time.count; ++i) {
    values[time.first + i] = args.time_features.present() ? args.time_features(evaluation, i) : t;
  }
  for (index_t i = 0; i < conditioning.count; ++i) {
    values[conditioning.first + i] = args.conditioning(args.conditioning.extent(0) == 1 ? 0 : sample, i);
  }
  return values;
}

template <class Field>
void solve_sample(const Field& field, const detail::ode::call<double>& args, index_t sample, std::vector<double>& x) {
  const auto record = [&](index_t step) {
    const int slot = detail::ode::trajectory_slot(args, step);
    for (std::size_t i = 0; slot >= 0 && i < x.size(); ++i) args.trajectory(slot, sample, i) = x[i];
  };
  record(0);
  index_t evaluation = 0;
  for (index_t step = 0; step < detail::ode::step_count(args); ++step) {
    const double t = detail::ode::time_after(args, step);
    const double dt = detail::ode::time_after(args, step + 1) - t;
    std::vector<std::vector<double>> slopes;
    const auto advanced = [&] {
      std::vector<double> point = x;
      for (std::size_t j = 0; j < slopes.size(); ++j) {
        const double weight = dt * detail::ode::slope_weight(args.method, slopes.size(), j);
        for (std::size_t i = 0; i < x.size(); ++i) point[i] += weight * slopes[j][i];
      }
      return point;
    };
    for (const double offset : args.method.c) {
      slopes.push_back(field(evaluation++, advanced(), t + offset * dt));
    }
    x = advanced();
    record(step + 1);
  }
}

template <class Mlp = ode_mlp, class Args>
status run_ode(const ode_weights& weights, const ode_options& options, const Args& given) {
  const auto shape = checked_problem<detail::ode::problem>(weights, options);
  TILEWELD_TRY(shape);
  const detail::ode::call<double> args = shape->call_of(given);
  TILEWELD_TRY(check_tensors(fields_of(*shape, weights, args)));
  const Mlp mlp(weights, options);
  parallel_for(args.x.extent(0), [&](index_t sample) {
    const auto field = [&](index_t evaluation, const std::vector<double>& point, double t) {
      return mlp(ode_inputs(*shape, args, sample, evaluation, point, t));
    };
    std::vector<double> x = values_or(args.x.select(0, sample), shape->state(), 0);
    if (args.wanted == detail::ode::goal::field) {
      x = field(0, x, args.t0);
    } else {
      solve_sample(field, args, sample, x);
    }
    for (std::size_t i = 0; i < x.size(); ++i) args.y(sample, i) = clamped(x[i], args.clamp_low, args.clamp_high);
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
