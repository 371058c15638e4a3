// The sizes of a GRU stack and the checks of its arguments, shared with the reference.
#pragma once

#include <tileweld/core/check.cuh>
#include <tileweld/gru/types.cuh>

#include <string>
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
inline constexpr index_t max_positions = index_t{1} << 40;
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

  int inputs() const { return layers.front().inputs; }
  int output_directions() const { return layers.back().directions; }
};

inline bool is_given(const gru_weights& cell) {
  return cell.w_ih.present() || cell.w_hh.present() || cell.b_ih.present() || cell.b_hh.present();
}

inline const gru_weights& cell_of(const gru_layer& layer, int direction) {
  return direction == 0 && is_given(layer.forward) ? layer.forward : layer.reverse;
}

inline void check_cell(checker& check, const std::string& prefix, const gru_weights& cell, index_t inputs,
                       index_t hidden) {
  check.input((prefix + "w_hh").c_str(), cell.w_hh, {gates * hidden, hidden});
  check.input((prefix + "w_ih").c_str(), cell.w_ih, {gates * hidden, inputs});
  check.optional_input((prefix + "b_ih").c_str(), cell.b_ih, {gates * hidden});
  check.optional_input((prefix + "b_hh").c_str(), cell.b_hh, {gates * hidden});
}

/// The first cell's matrices set the sizes.
inline result<stack_shape> check_layers(checker& check, const std::vector<gru_layer>& layers,
                                        const gru_options& options) {
  TILEWELD_TRY(check_options(options));
  check.require(options.gate_order == gru_gate_order::rzn || options.gate_order == gru_gate_order::zrn,
                "gate_order is %d; expected rzn or zrn", static_cast<int>(options.gate_order));
  check.require(!layers.empty() && layers.size() <= max_layers, "there are %zu layers; expected 1 to %lld",
                layers.size(), max_layers);
  TILEWELD_TRY(check.verdict());

  const gru_weights& first = cell_of(layers.front(), 0);
  const index_t rows = first.w_hh.extent(0);
  index_t inputs = first.w_ih.extent(1);
  check.enter("layer", 0);
  check.require(rows >= gates && rows % gates == 0 && rows <= gates * max_hidden,
                "w_hh is [%lld, %lld]; expected [3 H, H] with H from 1 to %lld", rows, first.w_hh.extent(1),
                max_hidden);
  check.require(inputs >= 1 && inputs <= max_inputs, "w_ih is [%lld, %lld]; expected 1 to %lld inputs",
                first.w_ih.extent(0), inputs, max_inputs);
  TILEWELD_TRY(check.verdict());

  stack_shape stack;
  stack.hidden = static_cast<int>(rows / gates);
  for (const gru_layer& layer : layers) {
    const bool forward = is_given(layer.forward);
    const bool reverse = is_given(layer.reverse);
    check.enter("layer", static_cast<index_t>(stack.layers.size()));
    check.require(forward || reverse, "no weights are given; expected forward, reverse or both");
    if (forward) check_cell(check, "", layer.forward, inputs, stack.hidden);
    if (reverse) check_cell(check, "reverse ", layer.reverse, inputs, stack.hidden);
    const int directions = forward && reverse ? 2 : 1;
    stack.layers.push_back({stack.cells, directions, !forward, static_cast<int>(inputs)});
    stack.cells += directions;
    inputs = index_t{directions} * stack.hidden;
  }
  check.leave();
  TILEWELD_TRY(check.verdict());
  return stack;
}

/// New weights must fit the stack that `create` was given.
inline status check_same_stack(const stack_shape& given, const stack_shape& created) {
  if (given.layers.size() != created.layers.size() || given.hidden != created.hidden ||
      given.inputs() != created.inputs()) {
    return fail(errc::invalid_argument, "the weights have %zu layers, %d inputs and H = %d; expected %zu, %d and %d",
                given.layers.size(), given.inputs(), given.hidden, created.layers.size(), created.inputs(),
                created.hidden);
  }
  for (std::size_t i = 0; i < given.layers.size(); ++i) {
    if (given.layers[i].directions != created.layers[i].directions ||
        given.layers[i].reverse != created.layers[i].reverse) {
      return fail(errc::invalid_argument, "layer %zu: the directions differ from those given to create", i);
    }
  }
  return {};
}

/// Whether x has a shape that a call can have. The scratch depends on nothing else.
template <class T>
bool has_valid_sizes(const stack_shape& stack, const gru_args<T>& args) {
  const index_t steps = args.x.extent(0);
  const index_t batch = args.x.extent(1);
  return steps >= 0 && batch >= 0 && batch <= max_batch && args.x.extent(2) == stack.inputs() &&
         steps <= max_positions / greatest<index_t>(batch, 1);
}

template <class T>
status check_call(checker& check, const stack_shape& stack, const gru_args<T>& args) {
  const index_t steps = args.x.extent(0);
  const index_t batch = args.x.extent(1);
  const index_t directions = stack.output_directions();
  check.input("x", args.x, {any_extent, any_extent, stack.inputs()});
  check.require(has_valid_sizes(stack, args),
                "x has %lld steps of %lld samples; expected at most 2^24 samples and 2^40 in all", steps, batch);
  check.require(batch <= 4 * max_batch / stack.cells,
                "x has %lld samples; expected at most 2^26 for all %d cells together", batch, stack.cells);
  check.optional_output("y", args.y.joined(), {steps, batch, directions * stack.hidden});
  check.optional_output("y", args.y.by_direction(), {steps, batch, directions, stack.hidden});
  check.optional_input("initial_state", args.initial_state, {stack.cells, batch, stack.hidden});
  check.optional_output("final_state", args.final_state, {stack.cells, batch, stack.hidden});
  check.optional_input("lengths", args.lengths, {batch});
  check.allow_in_place("final_state", "initial_state");
  return check.verdict();
}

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
