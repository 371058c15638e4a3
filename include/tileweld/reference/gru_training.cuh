// The GRU and its gradients, in float64 on the host. A call makes both passes.
#pragma once

#include <tileweld/gru/backward/problem.cuh>
#include <tileweld/reference/tape.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace reference {
namespace detail {

namespace layout = tileweld::detail::gru;

class taped_cell {
 public:
  taped_cell(tape& on, const gru_weights& weights, const gru_gradients& wanted, bool accumulate,
             const gru_options& options)
      : on_(on),
        of_x_(on.input({weights.w_ih, weights.b_ih}, {wanted.w_ih, wanted.b_ih}, accumulate)),
        of_h_(on.input({weights.w_hh, weights.b_hh}, {wanted.w_hh, wanted.b_hh}, accumulate)),
        hidden_(weights.w_hh.extent(1)),
        options_(options) {}

  variable operator()(variable x, variable h) const {
    const variable from_x = on_.apply(of_x_, x);
    const variable from_h = on_.apply(of_h_, h);
    const auto open = [&](int gate) {
      return on_.apply(activation_kind::sigmoid, on_.add(part(from_x, gate), part(from_h, gate)));
    };
    const variable reset = open(layout::reset_gate);
    const variable recurrent = options_.reset_before ? part(on_.apply(of_h_, on_.multiply(reset, h)), layout::new_gate)
                                                     : on_.multiply(reset, part(from_h, layout::new_gate));
    const variable fresh = on_.apply(activation_kind::tanh, on_.add(part(from_x, layout::new_gate), recurrent));
    return on_.add(fresh, on_.multiply(open(layout::update_gate), on_.add(h, fresh, -1)));
  }

 private:
  variable part(variable all, int gate) const {
    return on_.slice(all, layout::stored_gate(options_.gate_order, gate) * hidden_, hidden_);
  }

  tape& on_;
  tape::layer of_x_;
  tape::layer of_h_;
  index_t hidden_;
  const gru_options& options_;
};

}  // namespace detail

inline status gru_training(const std::vector<gru_layer>& layers, const gru_options& options,
                           const gru_backward_args<double>& back) {
  using detail::line_of;
  using detail::variable;
  using detail::training::entry_or_empty;
  const auto stack = detail::checked_step<detail::gru::backward::problem>(layers, options, back);
  TILEWELD_TRY(stack);
  const gru_training_args<double>& args = back.forward;
  const index_t steps = args.x.extent(0);
  const index_t hidden = stack->hidden;
  detail::tape on;
  std::vector<detail::taped_cell> cells;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    for (int direction = 0; direction < stack->layers[i].directions; ++direction) {
      cells.emplace_back(
          on, detail::gru::cell_of(layers[i], direction),
          detail::gru::backward::gradients_of(entry_or_empty(back.d_weights, i), stack->layers[i], direction),
          back.accumulate, options);
    }
  }

  for (index_t sample = 0; sample < args.x.extent(1); ++sample) {
    const index_t length = args.lengths.present() ? std::clamp<index_t>(args.lengths(sample), 0, steps) : steps;
    std::vector<variable> sequence;
    sequence.reserve(static_cast<std::size_t>(steps));
    for (index_t t = 0; t < steps; ++t)
      sequence.push_back(on.input<const double, 1>(line_of(args.x, t, sample), line_of(back.d_x, t, sample)));
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const detail::gru::layer_shape& shape = stack->layers[i];
      std::vector<std::vector<variable>> units(sequence.size());  // of each step: the state that each output lies in
      for (int direction = 0; direction < shape.directions; ++direction) {
        const int row = shape.first_cell + direction;
        variable h = on.input(line_of(args.initial_state, row, sample), line_of(back.d_initial_state, row, sample),
                              false, hidden);
        for (index_t step = 0; step < length; ++step) {
          const index_t t = shape.reverse || direction == 1 ? length - 1 - step : step;
          if (args.resets.present() && args.resets(t, sample)) h = on.constant(hidden, 0);
          h = cells.data()[row](sequence.data()[t], h);
          units.data()[t].insert(units.data()[t].end(), static_cast<std::size_t>(hidden), h);
        }
        on.output(h, line_of(args.final_state, row, sample), line_of(back.d_final_state, row, sample));
      }
      const index_t width = shape.directions * hidden;
      for (index_t t = 0; t < steps; ++t) {
        variable& y = sequence.data()[t];
        y = t < length ? on.gather(
                             units.data()[t], width, [&](index_t unit) { return unit % hidden; })
                       : on.constant(width, 0);
        if (i < args.dropout.size()) y = on.multiply(y, on.input(line_of(args.dropout[i], t, sample)));
      }
    }
    for (index_t t = 0; t < steps; ++t) {
      on.output(sequence.data()[t], detail::gru::output_of<double>(args, hidden).select(0, t).select(0, sample),
                detail::gru::backward::output_gradient(back, hidden).select(0, t).select(0, sample));
    }
  }
  on.finish();
  return {};
}

}  // namespace reference
TILEWELD_END_NAMESPACE
