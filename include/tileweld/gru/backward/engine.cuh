// The GRU in training. `forward` runs the inference engine layer by layer, and saves each one's outputs, which are its
// states. `backward` takes a layer through three steps, from the last to the first:
//
//     GEMMs over all steps   the gates again, from the layer's inputs and states
//     the recurrence         the gates' gradients, and the initial state's
//     GEMMs over all steps   the gradients of the weights and of the inputs
#pragma once

#include <tileweld/gru/backward/kernels/rows.cuh>
#include <tileweld/gru/backward/launcher.cuh>
#include <tileweld/gru/backward/pack.cuh>
#include <tileweld/gru/backward/problem.cuh>
#include <tileweld/gru/engine.cuh>
#include <tileweld/training/calls.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class T>
class engine : public training::engine_base<problem> {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;
  using matrix = view<gradient, 2>;
  using biases = training::biases<real>;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const gru_options& options, cudaStream_t stream) {
    for (layer_shape shape : problem.layers) {
      shape.first_cell = 0;
      auto made = load_engine<gru::engine<T, automatic_tiles>>(
          {{problem.hidden, shape.directions, {shape}}, problem.gate_order, problem.reset_before}, device, options,
          stream);
      TILEWELD_TRY(made);
      layers_.push_back({*std::move(made), {}});
    }
    const precision mode = training::gradient_precision<T>(options.precision);
    TILEWELD_TRY(packer_.load(mode == precision::fp32, device));
    TILEWELD_TRY(recur_.load(mode, problem.reset_before));
    TILEWELD_TRY(products_.load(mode, device));
    return load_kernels(device, transfer, summer_, copy_, widen_, narrow_, drop_gradients_, reset_);
  }

  void carve(arena& places) {
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      layers_[i].forward->carve(places);
      layers_[i].packed.carve(places, problem.layers[i], problem.hidden);
    }
  }

  status pack(const std::vector<gru_layer>& given, cudaStream_t stream) {
    training::transfers copies(transfer, stream);
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      if (units() != problem.hidden) TILEWELD_TRY(layers_[i].packed.clear(stream));
      one_layer_[0] = given[i];
      TILEWELD_TRY(layers_[i].forward->pack(one_layer_, stream));
      training::chunk_packings<2> matrices{};
      for (int direction = 0; direction < directions(i); ++direction) {
        layers_[i].packed.pack(cell_of(given[i], direction), direction, copies);
        matrices.items[direction] = layers_[i].packed.packing_of(cell_of(given[i], direction), direction);
      }
      TILEWELD_TRY(packer_.pack(matrices, directions(i), stream));
    }
    return copies.launch();
  }

  struct room {
    index_t steps;
    index_t batch;
    arena outputs;  // of each layer, one after another
    // Of one layer at a time, and as wide as any needs:
    view<T, 2> dropped;
    void* forward;
    matrix x;  // and then its gradient
    matrix d_y;
    matrix previous;
    matrix reset_previous;
    matrix of_x;
    matrix of_h;
    view<real, 3> d_state;
    unsigned* counters;
    real* partials;
    view<real, 3> bias_sums;
  };

  room carve_call(training::call_memory& places, const gru_training_args<T>& args) const {
    using training::take_matrix;
    room at;
    at.steps = args.x.extent(0);
    at.batch = args.x.extent(1);
    at.outputs = places.saved;
    outputs_of(layers_.size() - 1, places.saved, at);
    const index_t positions = at.steps * at.batch;
    index_t directions = 1;
    index_t inputs = 0;
    index_t partials = 0;
    std::size_t forward_bytes = 0;
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const layer_shape& shape = problem.layers[i];
      directions = greatest<index_t>(directions, shape.directions);
      inputs = greatest<index_t>(inputs, shape.inputs);
      partials = greatest(
          partials, products_.count_partials(index_t{shape.directions} * gates * units(), shape.inputs, positions));
      forward_bytes = greatest(forward_bytes, *layers_[i].forward->workspace_bytes(args));
    }
    for (int count = 1; count <= gates; ++count)
      partials = greatest(partials, products_.count_partials(index_t{count} * units(), units(), positions));

    arena forward = places.workspace;
    at.dropped = take_matrix<T>(forward, args.dropout.empty() ? 0 : positions, directions * problem.hidden);
    at.forward = forward.take<char>(static_cast<index_t>(forward_bytes));
    arena& scratch = places.workspace;
    at.x = take_matrix<gradient>(scratch, positions, inputs);
    at.d_y = take_matrix<gradient>(scratch, positions, directions * units());
    at.previous = take_matrix<gradient>(scratch, positions, directions * units());
    at.reset_previous = take_matrix<gradient>(scratch, problem.reset_before ? positions : 0, directions * units());
    at.of_x = take_matrix<gradient>(scratch, positions, directions * gates * units());
    at.of_h = take_matrix<gradient>(scratch, positions, directions * gates * units());
    at.d_state = training::split_axis(take_matrix<real>(scratch, directions * at.batch, units()), 0, directions);
    at.counters = scratch.take<unsigned>(directions * ceil_div(at.batch, task_samples) * counter_pitch);
    at.partials = scratch.take<real>(partials);
    at.bias_sums = training::take_column_sums<real>(scratch, 1, directions * gates * units(), device);
    if (forward.bytes() > scratch.bytes()) scratch = forward;
    return at;
  }

  status forward(const gru_training_args<T>& args, const room& at, cudaStream_t stream) const {
    gru_args<T> layer = args;
    view<T, 3> y;
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      if (i > 0) layer.x = y;
      if (i > 0 && !args.dropout.empty()) {
        const view<T, 3> dropped = by_step(at.dropped.slice(1, 0, y.extent(2)), at);
        TILEWELD_TRY(stage(copy_, {dropped, y, args.lengths, args.dropout[i - 1]}, stream));
        layer.x = dropped;
      }
      layer.y = y = outputs_of(i, arena(at.outputs), at);
      layer.initial_state = rows_of(args.initial_state, i);
      layer.final_state = rows_of(args.final_state, i);
      TILEWELD_TRY(layers_[i].forward->run(layer, at.forward, stream));
    }
    const view<T, 4> output = output_of<T>(args, problem.hidden);
    for (int direction = 0; output.present() && direction < problem.output_directions(); ++direction) {
      TILEWELD_TRY(
          stage(copy_, {output.select(2, direction), y.chunk(2, direction, problem.output_directions()), {}}, stream));
    }
    return {};
  }

  status backward(const gru_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    for (std::size_t i = layers_.size(); i-- > 0;) {
      TILEWELD_TRY(take_output_gradient(i, back, at, stream));
      TILEWELD_TRY(compute_gates(i, back.forward, at, stream));
      TILEWELD_TRY(recur(i, back, at, stream));
      if (!back.d_weights.empty()) TILEWELD_TRY(sum_weights(i, back.d_weights[i], back.accumulate, at, stream));
      if (i == 0 && !back.d_x.present()) return {};
      TILEWELD_TRY(
          products_.multiply(inputs_of(i, at), gates_of(i, at.of_x), layers_[i].packed.of_x.transposed, stream));
    }
    return stage(narrow_, {back.d_x, by_step(inputs_of(0, at), at), {}}, stream);
  }

 private:
  struct layer_parts {
    owner<gru::engine<T, automatic_tiles>> forward;
    packed_layer<gradient> packed;
  };

  int units() const { return gate_pitch(problem.hidden); }
  int directions(std::size_t layer) const { return problem.layers[layer].directions; }
  matrix inputs_of(std::size_t layer, const room& at) const { return at.x.slice(1, 0, problem.layers[layer].inputs); }
  matrix gates_of(std::size_t layer, const matrix& all) const {
    return all.slice(1, 0, directions(layer) * gates * units());
  }
  matrix units_in(const matrix& all, int first, int count = 1) const {
    return all.slice(1, first * units(), count * units());
  }

  template <class Element>
  static view<Element, 3> by_step(const view<Element, 2>& rows, const room& at) {
    return {rows.data(), {at.steps, at.batch, rows.extent(1)}, {at.batch * rows.stride(0), rows.stride(0), 1}};
  }

  template <class State>
  State rows_of(const State& state, std::size_t layer) const {
    return state.present() ? state.slice(0, problem.layers[layer].first_cell, directions(layer)) : state;
  }

  /// It carves the earlier layers' too.
  template <class Arena>
  view<T, 3> outputs_of(std::size_t layer, Arena&& places, const room& at) const {
    view<T, 2> rows;
    for (std::size_t i = 0; i <= layer; ++i)
      rows = training::take_matrix<T>(places, at.steps * at.batch, index_t{directions(i)} * problem.hidden);
    return by_step(rows, at);
  }

  template <class From, class To>
  using stager = kernel<void (*)(staging<T, From, To>, tile::run_grid<run_length<T>>)>;

  template <class From, class To>
  status stage(const stager<From, To>& way, const staging<T, From, To>& job, cudaStream_t stream) const {
    const tile::run_grid<run_length<T>> grid(1, job.to.extent(0) * job.to.extent(1), job.to.extent(2), device);
    return way.launch(grid.size(), stream, job, grid);
  }

  /// From the caller, or from the gradient of the next layer's inputs.
  status take_output_gradient(std::size_t layer, const gru_backward_args<T>& back, const room& at,
                              cudaStream_t stream) const {
    const gru_training_args<T>& args = back.forward;
    for (int direction = 0; direction < directions(layer); ++direction) {
      const view<gradient, 3> to = by_step(units_in(at.d_y, direction), at);
      const auto own = [&](const auto& both) { return both.chunk(2, direction, directions(layer)); };
      if (layer + 1 == layers_.size()) {
        TILEWELD_TRY(
            stage(widen_, {to, output_gradient(back, problem.hidden).select(2, direction), args.lengths}, stream));
      } else {
        TILEWELD_TRY(stage(drop_gradients_,
                           {to, own(by_step(inputs_of(layer + 1, at), at)), args.lengths,
                            own(training::entry_or_empty(args.dropout, layer))},
                           stream));
      }
    }
    return {};
  }

  status compute_gates(std::size_t layer, const gru_training_args<T>& args, const room& at, cudaStream_t stream) const {
    const packed_layer<gradient>& packed = layers_[layer].packed;
    staging<T, T, gradient> inputs{by_step(inputs_of(layer, at), at), args.x, args.lengths};
    if (layer > 0) {
      inputs.from = outputs_of(layer - 1, arena(at.outputs), at);
      inputs.dropout = training::entry_or_empty(args.dropout, layer - 1);
    }
    TILEWELD_TRY(stage(widen_, inputs, stream));
    TILEWELD_TRY(products_.multiply(gates_of(layer, at.of_x), inputs_of(layer, at), packed.of_x.weight, stream,
                                    biases::of_columns(packed.of_x.bias)));

    for (int direction = 0; direction < directions(layer); ++direction) {
      const matrix previous = units_in(at.previous, direction);
      const view<T, 3> states = outputs_of(layer, arena(at.outputs), at).chunk(2, direction, directions(layer));
      const int shift = problem.layers[layer].reverse || direction == 1 ? 1 : -1;
      TILEWELD_TRY(stage(widen_,
                         {by_step(previous, at),
                          states,
                          args.lengths,
                          {},
                          shift,
                          rows_of(args.initial_state, layer).select(0, direction),
                          args.resets},
                         stream));
      const auto project = [&](const matrix& from, int first, int count) {
        const auto rows = [&](const auto& all) { return all.slice(0, first * units(), count * units()); };
        return products_.multiply(units_in(at.of_h, direction * gates + first, count), from,
                                  rows(packed.of_h[direction].weight), stream,
                                  biases::of_columns(rows(packed.of_h[direction].bias)));
      };
      TILEWELD_TRY(project(previous, 0, problem.reset_before ? new_gate : gates));
      if (!problem.reset_before) continue;
      const matrix reset = units_in(at.reset_previous, direction);
      const int place = direction * gates + stored_gate(problem.gate_order, reset_gate);
      const tile::run_grid<run_length<T>> grid(1, reset.extent(0), units(), device);
      TILEWELD_TRY(reset_.launch(grid.size(), stream, reset.broadcast(0), units_in(at.of_x, place).broadcast(0),
                                 units_in(at.of_h, place).broadcast(0), previous.broadcast(0), grid));
      TILEWELD_TRY(project(reset, new_gate, 1));
    }
    return {};
  }

  status recur(std::size_t layer, const gru_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    const view<real, 3> d_state = at.d_state.slice(0, 0, directions(layer));
    training::transfers copies(transfer, stream);
    copies.copy(d_state.slice(2, 0, problem.hidden), rows_of(back.d_final_state, layer));
    copies.copy(d_state.slice(2, problem.hidden, units() - problem.hidden), any_view<3>());
    TILEWELD_TRY(copies.launch());
    if (at.steps > 0) {
      const auto by_direction = [&](const matrix& all, int count) {
        return training::split_axis(by_step(units_in(all, 0, directions(layer) * count), at), 2, directions(layer));
      };
      const auto& weights = layers_[layer].packed.recurrent;
      const recurrence<gradient> job{by_direction(at.of_x, gates),
                                     by_direction(at.of_h, gates),
                                     by_direction(at.previous, 1),
                                     by_direction(at.d_y, 1),
                                     d_state,
                                     {weights[0], weights[1]},
                                     back.forward.lengths,
                                     back.forward.resets,
                                     at.counters,
                                     problem.gate_order,
                                     problem.layers[layer].reverse,
                                     problem.reset_before};
      TILEWELD_TRY(recur_.run(job, stream));
    }
    copies.copy(rows_of(back.d_initial_state, layer), d_state.slice(2, 0, problem.hidden));
    return copies.launch();
  }

  status sum_weights(std::size_t layer, const gru_layer_gradients& wanted, bool accumulate, const room& at,
                     cudaStream_t stream) const {
    const int hidden = problem.hidden;
    const auto cell = [&](int direction) -> const gru_gradients& {
      return gradients_of(wanted, problem.layers[layer], direction);
    };
    const auto is_wanted = [&](auto member) {
      return (cell(0).*member).present() || (cell(directions(layer) - 1).*member).present();
    };
    training::transfers sums(transfer, stream);
    // Every sum reuses the room of the one before, and so is added up at once.
    const auto give = [&](auto member, const auto& terms) {
      for (int direction = 0; terms && direction < directions(layer); ++direction)
        sums.sum(training::split_axis(cell(direction).*member, 0, gates), units_of(*terms, 1, direction, hidden),
                 accumulate);
      return terms ? sums.launch() : terms.error();
    };
    if (is_wanted(&gru_gradients::b_ih))
      TILEWELD_TRY(give(&gru_gradients::b_ih, summer_.run(at.bias_sums, gates_of(layer, at.of_x), device, stream)));
    if (is_wanted(&gru_gradients::b_hh))
      TILEWELD_TRY(give(&gru_gradients::b_hh, summer_.run(at.bias_sums, gates_of(layer, at.of_h), device, stream)));
    if (is_wanted(&gru_gradients::w_ih)) {
      TILEWELD_TRY(give(&gru_gradients::w_ih, products_.gradient(at.partials, gates_of(layer, at.of_x).transposed(),
                                                                 inputs_of(layer, at).transposed(), stream)));
    }
    for (int direction = 0; direction < directions(layer); ++direction) {
      if (!cell(direction).w_hh.present()) continue;
      const auto sum_gates = [&](const matrix& states, int first, int count) {
        const auto terms =
            products_.gradient(at.partials, units_in(at.of_h, direction * gates + first, count).transposed(),
                               units_in(states, direction).transposed(), stream);
        if (!terms) return terms.error();
        sums.sum(training::split_axis(cell(direction).w_hh, 0, gates).slice(0, first, count),
                 training::split_axis(*terms, 1, count).slice(2, 0, hidden).slice(3, 0, hidden), accumulate);
        return sums.launch();
      };
      TILEWELD_TRY(sum_gates(at.previous, 0, problem.reset_before ? new_gate : gates));
      if (problem.reset_before) TILEWELD_TRY(sum_gates(at.reset_previous, new_gate, 1));
    }
    return {};
  }

  std::vector<layer_parts> layers_;
  std::vector<gru_layer> one_layer_{1};  // as an inference engine takes it
  training::products<gradient> products_;
  training::column_summer<gradient> summer_;
  typename packed_layer<gradient>::packer packer_;
  recurrence_launcher<gradient> recur_{problem, device};
  stager<T, T> copy_{stage_rows<T, T, T>, tile::run_launch};
  stager<T, gradient> widen_{stage_rows<T, T, gradient>, tile::run_launch};
  stager<gradient, T> narrow_{stage_rows<T, gradient, T>, tile::run_launch};
  stager<gradient, gradient> drop_gradients_{stage_rows<T, gradient, gradient>, tile::run_launch};
  kernel<decltype(&reset_states<gradient>)> reset_{reset_states<gradient>, tile::run_launch};
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
