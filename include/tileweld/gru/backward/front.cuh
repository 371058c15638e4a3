// The backward pass of one front of layers, in three stages:
//
//     GEMMs over all steps   W_hh h again, from the states
//     the recurrence         the gradients of the gates, the biases and the initial states
//     GEMMs over all steps   the gradients of the matrices and of the inputs
#pragma once

#include <tileweld/gru/backward/launchers/matrices.cuh>
#include <tileweld/gru/backward/launchers/recurrence.cuh>
#include <tileweld/gru/backward/launchers/rows.cuh>
#include <tileweld/gru/backward/pack.cuh>
#include <tileweld/gru/backward/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// Its members are the engine's and the call's. A level is a layer of the front, counted from its lowest.
template <class T>
struct front_pass {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;

  const problem& stack;
  const gru::packed_stack<T>& forward_weights;
  const packed_stack<T>& weights;
  const row_launcher<T>& rows;
  const recurrence_launcher<T>& recurrent;
  const matrix_launcher<T>& matrices;
  const training::transfer_kernel& transfer;
  const gru_backward_args<T>& back;
  const room<T>& at;
  const front_room<T>& part;
  cudaStream_t stream;

  status run() const {
    for (int level = 0; level < part.layers; ++level) TILEWELD_TRY(prepare(level));
    TILEWELD_TRY(multiply_states());
    TILEWELD_TRY(fill_carried());
    if (at.steps > 0) TILEWELD_TRY(recur());
    for (int level = 0; level < part.layers; ++level) {
      const bool hands_on = level == 0 && (part.first_layer > 0 || back.d_x.present());
      const result<view<const T, 2>> d_gates = hands_on || !back.d_weights.empty() ? narrow(level) : view<const T, 2>();
      TILEWELD_TRY(d_gates);
      TILEWELD_TRY(give(level, *d_gates));
      if (hands_on) TILEWELD_TRY(differentiate_inputs(*d_gates));
    }
    return {};
  }

 private:
  int padded() const { return padded_hidden(stack.hidden); }
  bool is_reverse(int direction) const { return backward::is_reverse(stack.layer(part.first_layer), direction); }
  bool is_last(int level) const { return part.first_layer + level + 1 == static_cast<int>(stack.layers.size()); }
  result<view<const T, 3>> inputs_of(int level) const {
    return rows.inputs_of(stack, part.first_layer + level, back.forward, at, stream);
  }

  /// W_ih x and the state before each step, unless they were kept.
  status prepare(int level) const {
    const gru_training_args<T>& args = back.forward;
    const result<view<const T, 3>> x = at.projections.present() ? view<const T, 3>() : inputs_of(level);
    TILEWELD_TRY(x);
    for (int direction = 0; direction < part.directions; ++direction) {
      const int cell = level * part.directions + direction;
      if (!at.projections.present()) {
        TILEWELD_TRY(matrices.project(by_position(*x).broadcast(0),
                                      forward_weights.projection(part.first_cell + cell).broadcast(0),
                                      part.of_x.slice(0, cell, 1), stream));
      }
      if (at.shifts_outputs) continue;
      const staging<T> shifted{args.lengths,
                               {},
                               is_reverse(direction) ? 1 : -1,
                               args.initial_state.select(0, part.first_cell + cell),
                               args.resets};
      const view<T, 3> states = at.outputs_of(stack, part.first_layer + level).chunk(2, direction, part.directions);
      TILEWELD_TRY(rows.copy(at.by_step(part.previous.select(0, cell)), states, shifted, stream));
    }
    return {};
  }

  status multiply_states() const {
    const auto project = [&](const view<T, 3>& states, int first, int count) {
      const view<const T, 3> w_hh = forward_weights.plain().slice(0, part.first_cell, part.cells);
      return matrices.project(states.slice(2, 0, stack.hidden), w_hh.slice(1, first * padded(), count * padded()),
                              part.of_h.slice(2, first * padded(), count * padded()), stream);
    };
    if (!stack.reset_before) return project(part.previous, 0, gates);
    TILEWELD_TRY(project(part.previous, 0, new_gate));
    for (int cell = 0; cell < part.cells; ++cell) {
      TILEWELD_TRY(rows.reset(part, cell, stored_gate(stack.gate_order, reset_gate),
                              &forward_weights.cells(part.first_cell + cell).constant(reset_gate, 0), stream));
    }
    return project(part.reset_previous, new_gate, 1);
  }

  /// With the final state's gradient, and sums of zero.
  status fill_carried() const {
    const view<real, 3> d_state = part.carried.select(2, carried_state);
    const view<real, 3> all(part.carried.data(), part.cells, at.batch, carried_kinds * padded());
    training::transfers copies(transfer, stream);
    copies.copy(d_state.slice(2, 0, stack.hidden), back.d_final_state.slice(0, part.first_cell, part.cells));
    copies.copy(d_state.slice(2, stack.hidden, padded() - stack.hidden), any_view<3>());
    copies.copy(all.slice(2, 0, gradient_kinds * padded()), any_view<3>());
    copies.copy(view<float, 1>(&part.ranges->incoming, part.layers * sizeof(gradient_range) / sizeof(float)),
                any_view<1>());
    return copies.launch();
  }

  /// A layer's `cell_walk::factor`, of its first direction: the caller's tensor, or else a copy.
  result<const T*> factors_of(int level) const {
    const auto layer = static_cast<std::size_t>(part.first_layer) + static_cast<std::size_t>(level);
    const view<const T, 4> given =
        is_last(level) ? output_gradient(back, stack.hidden)
                       : split_directions(training::entry_or_empty(back.forward.dropout, layer), stack.hidden);
    const view<T, 4> copy = split_directions(at.by_step(part.factors.select(0, level)), padded());
    bool serves = stack.hidden == padded() && is_aligned(given.data(), tile::vector_bytes);
    for (int axis = 0; axis < 4; ++axis)
      serves = serves && (given.extent(axis) == 1 || given.stride(axis) == copy.stride(axis));
    if (serves || given.data() == nullptr) return given.data();
    for (int direction = 0; direction < part.directions; ++direction)
      TILEWELD_TRY(rows.copy(copy.select(2, direction), given.select(2, direction), {}, stream));
    return copy.data();
  }

  /// A whole cell, without its steps.
  cell_walk<T> walk_of(int level, int direction, const T* factors) const {
    const int cell = level * part.directions + direction;
    const gradient* handed =
        level + 1 < part.layers ? part.handed.select(0, level).data() : at.d_inputs + direction * padded();
    cell_walk<T> walk{};
    walk.of_x = part.of_x.select(0, cell).data();
    walk.of_h = part.of_h.select(0, cell).data();
    walk.previous = part.previous.select(0, cell).data();
    walk.handed = is_last(level) ? nullptr : handed;
    walk.factor = factors == nullptr ? nullptr : factors + direction * padded();
    walk.d_gates = part.d_gates.select(0, level).chunk(1, direction, part.directions).data();
    walk.carried = part.carried.select(0, cell).data();
    walk.narrowed = part.narrowed.select(0, level).chunk(1, direction, part.directions).data();
    walk.range = part.ranges + level;
    walk.packed = forward_weights.cells(part.first_cell + cell);
    walk.fragments = weights.fragments(part.first_cell + cell);
    walk.chunks = weights.chunks(part.first_cell + cell);
    walk.direction = is_reverse(direction) ? 1 : -1;
    return walk;
  }

  /// What all the launches of the recurrence share.
  recurrence<T> describe_rows() const {
    const auto pitch_of = [](const auto& all) { return static_cast<unsigned>(all.stride(1) * size_of(all.type())); };
    const auto offset_of = [&](int place, std::size_t size) { return static_cast<unsigned>(place * padded() * size); };
    recurrence<T> job{};
    job.batch = at.batch;
    job.padded = padded();
    job.marks = at.marks;
    job.counters = at.counters;
    job.order = stack.gate_order;
    job.reset_before = stack.reset_before;
    job.pitches = {pitch_of(part.of_x),     pitch_of(part.of_h),
                   pitch_of(part.previous), offset_of(part.directions, sizeof(gradient)),
                   pitch_of(part.factors),  pitch_of(part.d_gates),
                   pitch_of(part.narrowed)};
    for (int gate = 0; gate < gates; ++gate)
      job.of_h_offsets[gate] = offset_of(stored_gate(job.order, gate), sizeof(T));
    for (int kind = 0; kind < gradient_kinds; ++kind) {
      job.d_gate_offsets[kind] = offset_of(gradient_place(job.order, kind), sizeof(gradient));
      job.narrowed_offsets[kind] = offset_of(gradient_place(job.order, kind), sizeof(T));
    }
    return job;
  }

  /// In launch i the top layer takes chunk i, the one below it chunk i - 1, and so on.
  status recur() const {
    cell_walk<T> walks[most_cells];
    for (int level = 0; level < part.layers; ++level) {
      const result<const T*> factors = factors_of(level);
      TILEWELD_TRY(factors);
      for (int direction = 0; direction < part.directions; ++direction)
        walks[level * part.directions + direction] = walk_of(level, direction, *factors);
    }
    recurrence<T> job = describe_rows();
    const int chunks = ceil_div(at.steps, part.chunk_steps);
    const int top = part.layers - 1;
    for (int i = 0; i < chunks + top; ++i) {
      const int lowest = greatest(top - i, 0);
      job.cells = (least(top, top - i + chunks - 1) + 1 - lowest) * part.directions;
      for (int cell = 0; cell < job.cells; ++cell) {
        cell_walk<T>& walk = job.walks[cell] = walks[lowest * part.directions + cell];
        const int done = (i - top + lowest + cell / part.directions) * part.chunk_steps;
        walk.first_time = walk.direction > 0 ? done : at.steps - 1 - done;
        walk.steps = least(part.chunk_steps, at.steps - done);
      }
      if (narrows_gradients<T> && i <= top) TILEWELD_TRY(rows.survey(job, part.directions, stream));
      TILEWELD_TRY(recurrent.run(job, part, stream));
      if (top > 0) TILEWELD_TRY(hand_down(job, lowest));
    }
    return {};
  }

  /// Gives each layer the gradient of the chunk that the one above has just walked. Chunks of one length are evenly
  /// spaced, and so a GEMM's batch.
  status hand_down(const recurrence<T>& job, int lowest) const {
    for (int first = lowest == 0 ? 1 : 0, end = first; first < job.cells; first = end) {
      const cell_walk<T>& walk = job.walks[first];
      while (end < job.cells && job.walks[end].steps == walk.steps) ++end;
      const index_t start = walk.direction > 0 ? walk.first_time : walk.first_time + 1 - walk.steps;
      const index_t lag = index_t{walk.direction} * part.chunk_steps * at.batch;
      const auto chunks_of = [&](const view<gradient, 3>& all, int level) {
        return view(&all(level, start * at.batch, 0), {end - first, index_t{walk.steps} * at.batch, all.extent(2)},
                    {all.stride(0) + lag * all.stride(1), all.stride(1), 1});
      };
      const int level = lowest + first;
      TILEWELD_TRY(matrices.multiply(
          {chunks_of(d_projections(part.d_gates), level),
           weights.to_lower_layers().of(part.first_layer + level, end - first), chunks_of(part.handed, level - 1)},
          stream));
    }
    return {};
  }

  /// Of a layer's gradients, the columns that `input_weights` has.
  template <class Element>
  view<Element, 3> d_projections(const view<Element, 3>& d_gates) const {
    return d_gates.slice(2, padded(), d_gates.extent(2) - padded());
  }

  /// A layer's `d_gates` in T.
  result<view<const T, 2>> narrow(int level) const {
    const view<gradient, 2> d_gates = part.d_gates.select(0, level);
    if constexpr (narrows_gradients<T>) {
      const view<T, 2> to = part.narrowed.select(0, level);
      TILEWELD_TRY(rows.narrow(at.by_step(to), at.by_step(d_gates), part.ranges + level, stream));
      return view<const T, 2>(to);
    } else {
      return view<const T, 2>(d_gates);
    }
  }

  /// Of the lowest layer.
  status differentiate_inputs(const view<const T, 2>& d_gates) const {
    const view<const T, 3> w_ih = weights.to_inputs().of(part.first_layer, 1);
    const auto multiply = [&](const view<gradient, 2>& to) {
      return matrices.multiply({d_projections(d_gates.broadcast(0)), w_ih, to.broadcast(0)}, part.ranges, stream);
    };
    if constexpr (std::is_same_v<T, gradient>) {
      if (part.first_layer == 0 && is_matrix(back.d_x) && stack.inputs() % tile::vector_length<T> == 0)
        return multiply(by_position(back.d_x));
    }
    const view<gradient, 2> d_inputs(at.d_inputs, {at.positions(), w_ih.extent(1)},
                                     {row_pitch<gradient>(w_ih.extent(1)), 1});
    TILEWELD_TRY(multiply(d_inputs));
    return part.first_layer > 0 ? status() : rows.narrow(back.d_x, at.by_step(d_inputs), nullptr, stream);
  }

  /// The gradients of a layer's weights and initial states.
  status give(int level, const view<const T, 2>& d_gates) const {
    const int layer = part.first_layer + level;
    const gru_layer_gradients all = training::entry_or_empty(back.d_weights, static_cast<std::size_t>(layer));
    const bool wants_w_ih = all.forward.w_ih.present() || all.reverse.w_ih.present();
    const result<view<const T, 3>> x = wants_w_ih ? inputs_of(level) : view<const T, 3>();
    TILEWELD_TRY(x);

    training::transfers sums(transfer, stream);
    // `terms` are [count, places, H, ...], from `gradient_place` `first` on.
    const auto add_up = [&](const auto& wanted, int first, const auto& terms) {
      const auto to = training::split_axis(wanted, 0, gates);
      const int rotated = first == 0 ? 1 : 0;
      if (rotated == 1) sums.sum(to.slice(0, new_gate, 1), terms.slice(1, 0, 1), back.accumulate);
      const index_t count = terms.extent(1) - rotated;
      sums.sum(to.slice(0, 0, count), terms.slice(1, rotated, count), back.accumulate);
    };
    real* partials = at.partials;
    for (int direction = 0; direction < part.directions; ++direction) {
      const auto multiply = [&](const any_mutable_view<2>& wanted, int first, int count, const view<const T, 2>& by) {
        if (!wanted.present()) return status();
        const result<view<real, 3>> terms = matrices.gradient(
            partials, d_gates.chunk(1, direction, part.directions).slice(1, first * padded(), count * padded()),
            part.ranges + level, by, at.turned, stream);
        if (!terms) return terms.error();
        partials += terms->extent(0) * terms->stride(0);
        add_up(wanted, first, units_of(*terms, 1, count, stack.hidden));
        return status();
      };
      const int cell = level * part.directions + direction;
      const gru_gradients& wanted = gradients_of(all, stack.layer(layer), direction);
      const view<real, 3> carried = part.carried.select(0, cell).slice(2, 0, stack.hidden);
      sums.copy(back.d_initial_state.select(0, part.first_cell + cell), carried.select(1, carried_state));
      add_up(wanted.b_hh, 0, carried.slice(1, 0, gates));
      add_up(wanted.b_ih, 1, carried.slice(1, 1, gates));
      TILEWELD_TRY(multiply(wanted.w_ih, 1, gates, by_position(*x)));
      const int first = stack.reset_before ? 1 : 0;
      TILEWELD_TRY(
          multiply(wanted.w_hh, first, gates - first, part.previous.select(0, cell).slice(1, 0, stack.hidden)));
      if (stack.reset_before) TILEWELD_TRY(multiply(wanted.w_hh, 0, 1, part.reset_previous.select(0, cell)));
    }
    return sums.launch();
  }
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
