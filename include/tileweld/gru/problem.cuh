// The sizes of a GRU stack and the checks of its arguments, shared with the reference.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/gru/types.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline constexpr int gates = 3;
inline constexpr int reset_gate = 0;
inline constexpr int update_gate = 1;
inline constexpr int new_gate = 2;

inline constexpr index_t max_hidden = 1 << 13;
inline constexpr index_t max_inputs = 1 << 24;
inline constexpr index_t max_batch = 1 << 24;
inline constexpr index_t max_state_rows = 1 << 26;
inline constexpr index_t max_layers = 1 << 10;

/// Where a gate's rows lie in the caller's weights, in units of H.
TILEWELD_HOST_DEVICE constexpr int stored_gate(gru_gate_order order, int gate) {
  return order == gru_gate_order::zrn && gate != new_gate ? 1 - gate : gate;
}

/// A cell is one layer in one direction. Cells are numbered as the rows of the state are.
struct layer_shape {
  int first_cell = 0;
  int directions = 1;
  bool reverse = false;  // of the first cell; a second one always runs in reverse
  int inputs = 0;
};

struct stack_shape {
  int hidden = 0;
  int cells = 0;
  std::vector<layer_shape> layers;

  const layer_shape& layer(int index) const { return layers[static_cast<std::size_t>(index)]; }
  int inputs() const { return layers.front().inputs; }
  int output_directions() const { return layers.back().directions; }
};

inline bool is_given(const gru_weights& cell) {
  return cell.w_ih.present() || cell.w_hh.present() || cell.b_ih.present() || cell.b_hh.present();
}

inline const gru_weights& cell_of(const gru_layer& layer, int direction) {
  return direction == 0 && is_given(layer.forward) ? layer.forward : layer.reverse;
}

struct problem : stack_shape {
  gru_gate_order gate_order = gru_gate_order::rzn;
  bool reset_before = false;

  /// The first cell's matrices set the sizes.
  static result<problem> of(const std::vector<gru_layer>& given, const gru_options& options) {
    field_list check;
    check.require(options.gate_order == gru_gate_order::rzn || options.gate_order == gru_gate_order::zrn,
                  "gate_order is %d; expected rzn or zrn", static_cast<int>(options.gate_order));
    check.size("the number of layers", static_cast<index_t>(given.size()), 1, max_layers);
    TILEWELD_TRY(check.verdict());

    const gru_weights& first = cell_of(given.front(), 0);
    const index_t rows = first.w_hh.extent(0);
    check.enter("layer", 0);
    check.require(rows >= gates && rows % gates == 0, "w_hh is [%lld, %lld]; expected [3 H, H]", rows,
                  first.w_hh.extent(1));
    check.size("H", rows / gates, 1, max_hidden);
    check.size("the number of columns of w_ih", first.w_ih.extent(1), 1, max_inputs);
    TILEWELD_TRY(check.verdict());

    problem made{{static_cast<int>(rows / gates), 0, {}}, options.gate_order, options.reset_before};
    auto width = static_cast<int>(first.w_ih.extent(1));
    for (const gru_layer& layer : given) {
      const int directions = is_given(layer.forward) && is_given(layer.reverse) ? 2 : 1;
      made.layers.push_back({made.cells, directions, !is_given(layer.forward), width});
      made.cells += directions;
      width = directions * made.hidden;
    }
    return made;
  }

  void fields(field_list& list, const std::vector<gru_layer>& given) const {
    list.entries("layers", given.size(), layers.size());
    for (std::size_t i = 0; i < given.size() && !list.failed(); ++i) {
      const bool forward = is_given(given[i].forward);
      const bool reverse = is_given(given[i].reverse);
      list.enter("layer", static_cast<index_t>(i));
      list.require(forward || reverse, "no weights are given; expected forward, reverse or both");
      list.require(forward != layers[i].reverse && (forward && reverse) == (layers[i].directions == 2),
                   "the directions differ from those given to create");
      if (forward) cell_fields(list, "", given[i].forward, layers[i].inputs);
      if (reverse) cell_fields(list, "reverse", given[i].reverse, layers[i].inputs);
    }
    list.leave();
  }

  template <class T>
  void fields(field_list& list, const gru_args<T>& args) const {
    const index_t steps = args.x.extent(0);
    const index_t batch = args.x.extent(1);
    const index_t directions = output_directions();
    list.input("x", args.x, {any_extent, any_extent, inputs()});
    list.size("the batch of x", batch, 0, least(max_batch, max_state_rows / cells));
    list.optional_output("y", args.y.joined(), {steps, batch, directions * hidden});
    list.optional_output("y", args.y.by_direction(), {steps, batch, directions, hidden});
    list.optional_input("initial_state", args.initial_state, {cells, batch, hidden});
    list.optional_output("final_state", args.final_state, {cells, batch, hidden}, {"initial_state"});
    list.optional_input("lengths", args.lengths, {batch});
    list.optional_input("resets", args.resets, {steps, batch});
  }

  /// A call without steps still writes the final state.
  template <class T>
  static bool is_empty(const gru_args<T>& args) {
    return args.x.extent(1) == 0;
  }

 private:
  void cell_fields(field_list& list, const field_name& name, const gru_weights& cell, index_t columns) const {
    const index_t rows = index_t{gates} * hidden;
    list.input(name / "w_hh", cell.w_hh, {rows, hidden});
    list.input(name / "w_ih", cell.w_ih, {rows, columns});
    list.optional_input(name / "b_ih", cell.b_ih, {rows});
    list.optional_input(name / "b_hh", cell.b_hh, {rows});
  }
};

/// [steps, batch, directions * hidden] as [steps, batch, directions, hidden].
template <class T>
view<T, 4> split_directions(const view<T, 3>& joined, index_t hidden) {
  return {joined.data(),
          {joined.extent(0), joined.extent(1), joined.extent(2) / hidden, hidden},
          {joined.stride(0), joined.stride(1), joined.stride(2) * hidden, joined.stride(2)}};
}

template <class T>
view<T, 4> output_of(const gru_args<T>& args, index_t hidden) {
  return args.y.joined().present() ? split_directions(args.y.joined(), hidden) : args.y.by_direction();
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
