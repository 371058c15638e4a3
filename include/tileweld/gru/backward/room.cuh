// Where the arrays of a training call lie. A position is one step of one sample.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/gru/backward/kernels/narrowing.cuh>
#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/gru/launchers/rows.cuh>
#include <tileweld/tile/gradient.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// Whether a GEMM can take the sequence as it lies, by `by_position`.
template <class T>
bool is_matrix(const view<T, 3>& sequence) {
  return fits_tma(sequence) && sequence.extent(1) > 1 && sequence.stride(0) == sequence.extent(1) * sequence.stride(1);
}

template <class T>
view<T, 2> by_position(const view<T, 3>& sequence) {
  return {sequence.data(), {sequence.extent(0) * sequence.extent(1), sequence.extent(2)}, {sequence.stride(1), 1}};
}

inline bool is_reverse(const layer_shape& layer, int direction) { return layer.reverse || direction == 1; }

template <class T>
struct room {
  int steps = 0;
  int batch = 0;
  /// The states before the steps are the outputs, one step off. Those then lie between two steps of initial states.
  bool shifts_outputs = false;
  // What is saved:
  view<T, 3> projections;  // [cells, positions, projection_column], if they are kept
  arena outputs;           // of each layer, one after another
  // Of one layer at a time, and as wide as any needs:
  view<T, 2> inputs;
  view<T, 2> turned;
  tile::gradient_t<T>* d_inputs = nullptr;
  sum_t<T>* partials = nullptr;
  // Of the whole call:
  void* forward = nullptr;
  step_mark* marks = nullptr;
  unsigned* counters = nullptr;
  arena fronts;  // for one at a time

  index_t positions() const { return index_t{steps} * batch; }

  template <class Element>
  view<Element, 3> by_step(const view<Element, 2>& rows) const {
    return rows_in(rows.data(), steps, batch, rows.extent(1), rows.stride(0));
  }

  /// As [count, positions, columns].
  template <class Element>
  view<Element, 3> take_stack(arena& places, int count, index_t columns) const {
    return training::split_axis(training::take_matrix<Element>(places, count * positions(), columns), 0, count);
  }

  /// With any step before and after them. It carves the earlier layers' too.
  view<T, 3> take_outputs(arena& places, const stack_shape& stack, int layer) const {
    view<T, 3> all;
    for (int i = 0; i <= layer; ++i) {
      const int count = steps + (shifts_outputs ? 2 : 0);
      const view<T, 2> rows =
          training::take_matrix<T>(places, index_t{count} * batch, index_t{stack.layer(i).directions} * stack.hidden);
      all = rows_in(rows.data(), count, batch, rows.extent(1), rows.stride(0));
    }
    return all;
  }

  view<T, 3> outputs_of(const stack_shape& stack, int layer, int shift = 0) const {
    arena places = outputs;
    return take_outputs(places, stack, layer).slice(0, shifts_outputs ? 1 + shift : 0, steps);
  }

  /// A cell's states before each step, where it `shifts_outputs`.
  view<T, 3> shifted_outputs(const stack_shape& stack, int layer, int direction) const {
    const layer_shape& shape = stack.layer(layer);
    return outputs_of(stack, layer, is_reverse(shape, direction) ? 1 : -1).chunk(2, direction, shape.directions);
  }
};

/// The first axis of each tensor is the front's cells or layers, from its lowest on. The second is the positions.
template <class T>
struct front_room : front {
  using gradient = tile::gradient_t<T>;

  front_room(const front& chosen, arena& places, const gru::problem& stack, const room<T>& at)
      : front(chosen),
        directions(stack.layer(first_layer).directions),
        first_cell(stack.layer(first_layer).first_cell),
        cells(layers * directions) {
    const int padded = padded_hidden(stack.hidden);
    of_x = at.projections.present() ? at.projections.slice(0, first_cell, cells)
                                    : at.template take_stack<T>(places, cells, gates * padded);
    of_h = at.template take_stack<T>(places, cells, gates * padded);
    if (at.shifts_outputs) {
      const view<T, 3> first = at.shifted_outputs(stack, first_layer, 0);
      const T* next = at.shifted_outputs(stack, first_layer + least(layers - 1, 1), directions - 1).data();
      previous = {first.data(), {cells, at.positions(), padded}, {next - first.data(), first.stride(1), 1}};
    } else {
      previous = at.template take_stack<T>(places, cells, padded);
    }
    reset_previous = at.template take_stack<T>(places, stack.reset_before ? cells : 0, stack.hidden);
    factors = at.template take_stack<T>(places, layers, directions * padded);
    d_gates = at.template take_stack<gradient>(places, layers, directions * gradient_kinds * padded);
    narrowed = at.template take_stack<T>(places, layers, narrows_gradients<T> ? d_gates.extent(2) : 0);
    handed = at.template take_stack<gradient>(places, layers - 1, padded);
    carried = {places.take<sum_t<T>>(index_t{cells} * at.batch * carried_kinds * padded), cells, at.batch,
               carried_kinds, padded};
    ranges = places.take<gradient_range>(layers);
  }

  int directions;
  int first_cell;
  int cells;
  view<T, 3> of_x;
  view<T, 3> of_h;
  view<T, 3> previous;
  view<T, 3> reset_previous;
  view<T, 3> factors;         // of each layer, where the caller's do not serve
  view<gradient, 3> d_gates;  // of each layer
  view<T, 3> narrowed;        // likewise
  view<gradient, 3> handed;   // to each layer but the top one
  view<sum_t<T>, 4> carried;  // [cells, batch, carried_kinds, padded H]
  gradient_range* ranges;     // of each layer
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
