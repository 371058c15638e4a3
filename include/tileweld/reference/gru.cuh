// The GRU in float64 on the host.
#pragma once

#include <tileweld/gru/problem.cuh>
#include <tileweld/reference/common.cuh>

#include <utility>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

class gru_cell {
 public:
  gru_cell(const gru_weights& weights, const gru_options& options)
      : input_({weights.w_ih, weights.b_ih}), recurrent_({weights.w_hh, weights.b_hh}), options_(options) {}

  void project(const double* x, double* from_x) const { input_.apply(x, from_x); }

  void step(const double* from_x, std::vector<double>& h) const {
    namespace names = tileweld::detail::gru;
    const std::size_t hidden = h.size();
    const auto row = [&](int gate, std::size_t unit) {
      return static_cast<std::size_t>(names::stored_gate(options_.gate_order, gate)) * hidden + unit;
    };
    std::vector<double> from_h(names::gates * hidden);
    recurrent_.apply(h.data(), from_h.data());
    const auto logit = [&](int gate, std::size_t unit) { return from_x[row(gate, unit)] + from_h[row(gate, unit)]; };

    std::vector<double> from_reset_h = from_h;
    if (options_.reset_before) {
      std::vector<double> reset_h(hidden);
      for (std::size_t unit = 0; unit < hidden; ++unit)
        reset_h[unit] = sigmoid(logit(names::reset_gate, unit)) * h[unit];
      recurrent_.apply(reset_h.data(), from_reset_h.data());
    }
    for (std::size_t unit = 0; unit < hidden; ++unit) {
      const std::size_t at = row(names::new_gate, unit);
      const double reset = options_.reset_before ? 1 : sigmoid(logit(names::reset_gate, unit));
      const double update = logit(names::update_gate, unit);
      h[unit] = sigmoid(-update) * std::tanh(from_x[at] + reset * from_reset_h[at]) + sigmoid(update) * h[unit];
    }
  }

 private:
  dense_layer input_;
  dense_layer recurrent_;
  gru_options options_;
};

/// Takes dense [steps, batch, inputs] to [steps, batch, directions, H], and writes the layer's final states.
template <class Cell>
std::vector<double> gru_layer_outputs(const gru_layer& layer, const tileweld::detail::gru::layer_shape& shape,
                                      const gru_options& options, const gru_args<double>& args,
                                      const std::vector<double>& inputs) {
  namespace names = tileweld::detail::gru;
  const index_t steps = args.x.extent(0);
  const index_t batch = args.x.extent(1);
  const index_t hidden = names::cell_of(layer, 0).w_hh.extent(1);
  const index_t directions = shape.directions;
  std::vector<Cell> cells;
  cells.reserve(static_cast<std::size_t>(directions));
  for (int direction = 0; direction < directions; ++direction)
    cells.emplace_back(names::cell_of(layer, direction), options);

  std::vector<double> outputs(static_cast<std::size_t>(steps * batch * directions * hidden));
  std::vector<double> projections(names::gates * outputs.size());
  parallel_for(steps * batch * directions, [&](index_t i) {
    cells.data()[i % directions].project(inputs.data() + i / directions * shape.inputs,
                                         projections.data() + i * names::gates * hidden);
  });

  parallel_for(batch * directions, [&](index_t i) {
    const index_t sample = i / directions;
    const index_t direction = i % directions;
    const index_t row = shape.first_cell + direction;
    const index_t length = args.lengths.present() ? std::clamp<index_t>(args.lengths(sample), 0, steps) : steps;
    std::vector<double> h(static_cast<std::size_t>(hidden));
    for (index_t unit = 0; args.initial_state.present() && unit < hidden; ++unit) {
      h.data()[unit] = args.initial_state.load<double>(row, sample, unit);
    }
    for (index_t step = 0; step < length; ++step) {
      const index_t time = shape.reverse || direction == 1 ? length - 1 - step : step;
      const index_t at = (time * batch * directions + i) * hidden;
      if (args.resets.present() && args.resets(time, sample)) h.assign(h.size(), 0);
      cells.data()[direction].step(projections.data() + names::gates * at, h);
      std::copy(h.begin(), h.end(), outputs.begin() + at);
    }
    for (index_t unit = 0; args.final_state.present() && unit < hidden; ++unit) {
      args.final_state.store(h.data()[unit], row, sample, unit);
    }
  });
  return outputs;
}

template <class Cell>
status run_gru(const std::vector<gru_layer>& layers, const gru_options& options, const gru_args<double>& args) {
  const auto stack = checked_problem<detail::gru::problem>(layers, options, args);
  TILEWELD_TRY(stack);

  const index_t batch = args.x.extent(1);
  const index_t hidden = stack->hidden;
  std::vector<double> sequence;  // [steps, batch, the next layer's inputs]
  for (index_t i = 0; i < args.x.size(); ++i) {
    const index_t position = i / stack->inputs();
    sequence.push_back(args.x(position / batch, position % batch, i % stack->inputs()));
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    sequence = gru_layer_outputs<Cell>(layers[i], stack->layers[i], options, args, sequence);
  }

  const view<double, 4> y = detail::gru::output_of(args, hidden);
  for (index_t i = 0; i < y.size(); ++i) {
    const index_t position = i / hidden / y.extent(2);
    y(position / batch, position % batch, i / hidden % y.extent(2), i % hidden) = sequence.data()[i];
  }
  return {};
}

}  // namespace detail

/// What `tileweld::gru` computes. All views are of host memory.
inline status gru(const std::vector<gru_layer>& layers, const gru_options& options, const gru_args<double>& args) {
  return detail::run_gru<detail::gru_cell>(layers, options, args);
}

}  // namespace reference
TILEWELD_END_NAMESPACE
