// The checks of the GRU's training calls, shared with the reference.
#pragma once

#include <tileweld/gru/backward/types.cuh>
#include <tileweld/gru/problem.cuh>
#include <tileweld/training/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

inline constexpr index_t max_positions = index_t{1} << 30;  // one axis of a GEMM

inline const gru_gradients& gradients_of(const gru_layer_gradients& layer, const layer_shape& shape, int direction) {
  return direction == 0 && !shape.reverse ? layer.forward : layer.reverse;
}

template <class T>
view<const T, 4> output_gradient(const gru_backward_args<T>& back, index_t hidden) {
  return back.d_y.joined().present() ? split_directions(back.d_y.joined(), hidden) : back.d_y.by_direction();
}

struct problem : gru::problem {
  using gru::problem::fields;

  static result<problem> of(const std::vector<gru_layer>& given, const gru_options& options) {
    return training::extended<problem>(gru::problem::of(given, options));
  }

  template <class T>
  void fields(field_list& list, const gru_training_args<T>& args) const {
    gru::problem::fields<T>(list, args);
    if (!list.failed()) list.size("steps times batch", args.x.extent(0) * args.x.extent(1), 0, max_positions);
    training::entries_or_none(list, "dropout", args.dropout, layers.size() - 1);
    for (std::size_t i = 0; i < args.dropout.size() && !list.failed(); ++i) {
      list.input({"dropout", static_cast<index_t>(i)}, args.dropout[i],
                 {args.x.extent(0), args.x.extent(1), layers[i + 1].inputs});
    }
  }

  void fields(field_list& list, const std::vector<gru_layer_gradients>& gradients) const {
    training::entries_or_none(list, "d_weights", gradients, layers.size());
    for (std::size_t i = 0; i < gradients.size() && !list.failed(); ++i) {
      list.enter("layer", static_cast<index_t>(i));
      cell_fields(list, "d_weights.forward", gradients[i].forward, layers[i], !layers[i].reverse);
      cell_fields(list, "d_weights.reverse", gradients[i].reverse, layers[i],
                  layers[i].reverse || layers[i].directions == 2);
    }
    list.leave();
  }

  template <class T>
  void fields(field_list& list, const gru_backward_args<T>& back) const {
    const index_t steps = back.forward.x.extent(0);
    const index_t batch = back.forward.x.extent(1);
    list.optional_input("d_y", back.d_y.joined(), {steps, batch, index_t{output_directions()} * hidden});
    list.optional_input("d_y", back.d_y.by_direction(), {steps, batch, output_directions(), hidden});
    list.optional_input("d_final_state", back.d_final_state, {cells, batch, hidden});
    list.optional_output("d_x", back.d_x, {steps, batch, inputs()});
    list.optional_output("d_initial_state", back.d_initial_state, {cells, batch, hidden});
  }

 private:
  void cell_fields(field_list& list, const field_name& name, const gru_gradients& cell, const layer_shape& layer,
                   bool exists) const {
    const index_t rows = index_t{gates} * hidden;
    list.require(exists || !(cell.w_ih.present() || cell.w_hh.present() || cell.b_ih.present() || cell.b_hh.present()),
                 "%s is given, but the layer has no such direction", name.word());
    list.optional_output(name / "w_ih", cell.w_ih, {rows, layer.inputs});
    list.optional_output(name / "w_hh", cell.w_hh, {rows, hidden});
    list.optional_output(name / "b_ih", cell.b_ih, {rows});
    list.optional_output(name / "b_hh", cell.b_hh, {rows});
  }
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
