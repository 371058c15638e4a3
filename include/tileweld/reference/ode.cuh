// The ODE sampler in float64 on the host. It takes the operator's own structs, over host memory.
#pragma once

#include <tileweld/ode/problem.cuh>
#include <tileweld/reference/common.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

/// The network, for one sample of a call at a time.
class ode_field {
 public:
  ode_field(const ode_weights& weights, const ode_options& options, const flow::network_shape& shape)
      : function_(options.activation), shape_(shape) {
    for (const ode_layer& layer : weights.layers) layers_.emplace_back(layer.linear);
  }

  std::vector<double> operator()(const ode_args<double>& args, index_t sample, index_t evaluation,
                                 const std::vector<double>& x, double t) const {
    const auto& [state, time, conditioning] = shape_.columns;
    std::vector<double> values(shape_.all_columns());
    std::copy(x.begin(), x.end(), values.begin() + state.first);
    for (index_t i = 0; i < time.count; ++i) {
      values[time.first + i] = args.time_features.present() ? args.time_features(evaluation, i) : t;
    }
    for (index_t i = 0; i < conditioning.count; ++i) {
      values[conditioning.first + i] = args.conditioning(args.conditioning.extent(0) == 1 ? 0 : sample, i);
    }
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
  flow::network_shape shape_;
  std::vector<dense_layer> layers_;
};

inline void solve_sample(const ode_field& field, const ode_args<double>& args, index_t sample, std::vector<double>& x) {
  const auto record = [&](index_t step) {
    const int slot = flow::trajectory_slot(args, step);
    for (std::size_t i = 0; slot >= 0 && i < x.size(); ++i) args.trajectory(slot, sample, i) = x[i];
  };
  record(0);
  index_t evaluation = 0;
  for (index_t step = 0; step < flow::step_count(args); ++step) {
    const double t = flow::time_after(args, step);
    const double dt = flow::time_after(args, step + 1) - t;
    std::vector<std::vector<double>> slopes;
    const auto advanced = [&] {
      std::vector<double> point = x;
      for (std::size_t j = 0; j < slopes.size(); ++j) {
        const double weight = dt * flow::slope_weight(args.method, slopes.size(), j);
        for (std::size_t i = 0; i < x.size(); ++i) point[i] += weight * slopes[j][i];
      }
      return point;
    };
    for (const double offset : args.method.c) {
      slopes.push_back(field(args, sample, evaluation++, advanced(), t + offset * dt));
    }
    x = advanced();
    record(step + 1);
  }
}

inline status run_ode(const ode_weights& weights, const ode_options& options, const ode_args<double>& args,
                      flow::goal wanted) {
  checker check;
  const result<flow::network_shape> shape = flow::check_network(check, weights, options);
  TILEWELD_TRY(shape);
  TILEWELD_TRY(flow::check_call(check, *shape, args, wanted));
  const ode_field field(weights, options, *shape);
  parallel_for(args.x.extent(0), [&](index_t sample) {
    std::vector<double> x = values_or(args.x.select(0, sample), shape->state(), 0);
    if (wanted == flow::goal::field) {
      x = field(args, sample, 0, x, args.t0);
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
  return detail::run_ode(weights, options, args, detail::flow::goal::solution);
}

/// What `ode::evaluate` computes.
inline status ode(const ode_weights& weights, const ode_options& options, const ode_field_args<double>& args) {
  return detail::run_ode(weights, options, detail::flow::as_one_step(args), detail::flow::goal::field);
}

}  // namespace reference
TILEWELD_END_NAMESPACE
