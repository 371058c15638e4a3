// A solve, one call of the network, and their gradients, in float64 on the host. A call makes both passes.
#pragma once

#include <tileweld/ode/backward/problem.cuh>
#include <tileweld/reference/ode_inputs.cuh>
#include <tileweld/reference/tape.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

class taped_network {
 public:
  template <class Back>
  taped_network(tape& on, const tileweld::detail::ode::network_shape& shape, const ode_weights& weights,
                const ode_options& options, const Back& back)
      : on_(on), shape_(shape), weights_(weights), function_(options.activation) {
    for (std::size_t i = 0; i < weights.layers.size(); ++i) {
      const ode_layer& given = weights.layers[i];
      const ode_layer_gradients wanted = tileweld::detail::training::entry_or_empty(back.d_weights.layers, i);
      const layer_norm_weights norm = given.norm.value_or(layer_norm_weights{});
      layers_.push_back({on.input(given.linear, wanted.linear, back.accumulate),
                         on.input(given.time_bias, wanted.time_bias, back.accumulate),
                         {on, norm, wanted.norm, back.accumulate, shape.widths[i + 1], shape.epsilon}});
    }
    for (index_t row = 0; row < back.forward.conditioning.extent(0); ++row)
      conditions_.push_back(
          on.input<const double, 1>(back.forward.conditioning.select(0, row), back.d_conditioning.select(0, row)));
  }

  /// `given` has no data unless the caller brings the time's features.
  variable operator()(index_t sample, variable x, const view<const double, 1>& given, double t) const {
    const ode_columns& columns = shape_.columns;
    std::vector<variable> sources(static_cast<std::size_t>(shape_.all_columns()));
    std::vector<index_t> places(sources.size());
    const auto place = [&](const column_range& range, variable from) {
      for (index_t i = 0; i < range.count; ++i)
        sources.data()[range.first + i] = from, places.data()[range.first + i] = i;
    };
    const auto [shifts, factors] = standard_form_of(weights_, shape_.state(), t);
    const variable features = on_.constant(time_features_of(weights_, shape_.time_features, given, t));
    place(columns.state, on_.multiply(on_.add(x, on_.constant(shifts), -1), on_.constant(factors)));
    place(columns.time, features);
    if (!conditions_.empty()) place(columns.conditioning, conditions_.data()[conditions_.size() == 1 ? 0 : sample]);
    variable h = on_.gather(sources, shape_.all_columns(), [&](index_t i) { return places.data()[i]; });
    for (std::size_t i = 0; i + 1 < layers_.size(); ++i) {
      variable next = on_.apply(function_, on_.apply(layers_[i].linear, h));
      if (shape_.parts[i].time_bias) next = on_.add(next, on_.apply(layers_[i].time_bias, features));
      if (shape_.parts[i].skip) next = on_.add(next, h);
      h = shape_.parts[i].norm ? layers_[i].norm(next) : next;
    }
    return on_.apply(layers_.back().linear, h);
  }

 private:
  struct taped_layer {
    tape::layer linear;
    tape::layer time_bias;
    taped_layer_norm norm;
  };

  tape& on_;
  const tileweld::detail::ode::network_shape& shape_;
  const ode_weights& weights_;
  activation function_;
  std::vector<taped_layer> layers_;
  std::vector<variable> conditions_;
};

}  // namespace detail

inline status ode_training(const ode_weights& weights, const ode_options& options,
                           const ode_backward_args<double>& back) {
  using detail::variable;
  const auto problem = detail::checked_step<detail::ode::backward::problem>(weights, options, back);
  TILEWELD_TRY(problem);
  const detail::ode::call<double> args = problem->call_of(back.forward);
  detail::tape on;
  const detail::taped_network network(on, *problem, weights, options, back);
  for (index_t sample = 0; sample < args.x.extent(0); ++sample) {
    variable x = on.input<const double, 1>(args.x.select(0, sample), back.d_x.select(0, sample));
    index_t evaluation = 0;
    for (index_t step = 0;; ++step) {
      if (const int slot = trajectory_slot(args, step); slot >= 0)
        on.output(x, detail::line_of(args.trajectory, slot, sample), detail::line_of(back.d_trajectory, slot, sample));
      if (step == step_count(args)) break;
      const double t = time_after(args, step);
      const double dt = time_after(args, step + 1) - t;
      std::vector<variable> slopes;
      const auto advanced = [&] {
        variable point = x;
        for (std::size_t j = 0; j < slopes.size(); ++j)
          point = on.add(point, slopes[j], dt * detail::ode::slope_weight(args.method, slopes.size(), j));
        return point;
      };
      for (const double offset : args.method.c)
        slopes.push_back(network(sample, advanced(), args.time_features.select(0, evaluation++), t + offset * dt));
      x = advanced();
    }
    on.output(on.clamp(x, args.clamp_low, args.clamp_high), args.y.select(0, sample), back.d_y.select(0, sample));
  }
  on.finish();
  return {};
}

inline status ode_field_training(const ode_weights& weights, const ode_options& options,
                                 const ode_field_backward_args<double>& back) {
  const auto problem = detail::checked_step<detail::ode::backward::problem>(weights, options, back);
  TILEWELD_TRY(problem);
  const ode_field_args<double>& args = back.forward;
  detail::tape on;
  const detail::taped_network network(on, *problem, weights, options, back);
  for (index_t sample = 0; sample < args.x.extent(0); ++sample) {
    const detail::variable x = on.input<const double, 1>(args.x.select(0, sample), back.d_x.select(0, sample));
    const auto features = args.time_features.select(0, args.time_features.extent(0) == 1 ? 0 : sample);
    on.output(network(sample, x, features, args.times.present() ? args.times(sample) : args.t),
              args.y.select(0, sample), back.d_y.select(0, sample));
  }
  on.finish();
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
