// The GRU in training. `forward` runs the inference engine, and saves each layer's outputs, which are its states, and
// under `keep::activations` its W_ih x. `backward` takes the layers in fronts, from the last to the first.
#pragma once

#include <tileweld/gru/backward/front.cuh>
#include <tileweld/gru/engine.cuh>
#include <tileweld/training/calls.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class T>
class engine : public training::engine_base<problem> {
  using inference = gru::engine<T, automatic_tiles>;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const gru_options& options, cudaStream_t stream) {
    result<owner<inference>> made = load_engine<inference>(problem, device, options, stream);
    TILEWELD_TRY(made);
    forward_ = *std::move(made);
    const kernel_menu& menu = forward_->menu();
    keeps_projections_ = options.keep == keep::activations && !menu.tiny;
    TILEWELD_TRY(recurrent_.load(problem, menu.parts));
    const int team_parts = recurrent_.menu().size() > 0 ? menu.parts : 0;
    TILEWELD_TRY(packed_.load(team_parts, recurrent_.may_take_grid(), menu.parts == 2, device));
    TILEWELD_TRY(matrices_.load(options.precision, forward_->projection(), device));
    TILEWELD_TRY(rows_.load());
    return transfer.load(device);
  }

  void carve(arena& places) {
    forward_->carve(places, true);
    packed_.carve(places, problem);
  }

  status pack(const std::vector<gru_layer>& given, cudaStream_t stream) {
    TILEWELD_TRY(forward_->pack(given, stream));
    training::transfers copies(transfer, stream);
    return packed_.pack(given, problem, forward_->packed().cells(0), copies, stream);
  }

  room<T> carve_call(training::call_memory& places, const gru_training_args<T>& args) const {
    using training::take_matrix;
    const index_t padded = padded_hidden(problem.hidden);
    room<T> at;
    at.steps = static_cast<int>(args.x.extent(0));
    at.batch = static_cast<int>(args.x.extent(1));
    at.shifts_outputs = padded == problem.hidden && at.steps > 0 && !args.lengths.present() && !args.resets.present();
    if (keeps_projections_) at.projections = at.template take_stack<T>(places.saved, problem.cells, gates * padded);
    at.outputs = places.saved;
    at.take_outputs(places.saved, problem, layers() - 1);
    index_t width = problem.hidden;
    index_t directions = 1;
    index_t partials = 0;
    for (const layer_shape& shape : problem.layers) {
      width = greatest<index_t>(width, shape.inputs);
      directions = greatest<index_t>(directions, shape.directions);
      partials = greatest(partials, count_partials(shape, at.positions()));
    }

    arena& scratch = places.workspace;
    at.inputs = take_matrix<T>(scratch, at.positions(), width);
    arena forward = scratch;
    at.forward = forward.take<char>(static_cast<index_t>(forward_->bytes_in_any_share(args, menu_for(args))));
    at.turned = take_matrix<T>(scratch, matrix_launcher<T>::turns(gates * padded) ? width : 0, at.positions());
    at.d_inputs =
        take_matrix<tile::gradient_t<T>>(scratch, at.positions(), greatest(width, directions * padded)).data();
    at.partials = scratch.take<sum_t<T>>(partials);
    at.marks = scratch.take<step_mark>(at.positions());
    at.counters = scratch.take<unsigned>(index_t{most_cells} * ceil_div(at.batch, task_samples) * counter_pitch);
    at.fronts = scratch;
    scratch.cover(forward);
    for (int end = layers(); end > 0;) {
      arena own = at.fronts;
      end = carve_front(own, end, at).first_layer;
      scratch.cover(own);
    }
    return at;
  }

  status forward(const gru_training_args<T>& args, const room<T>& at, cudaStream_t stream) const {
    if (at.shifts_outputs) TILEWELD_TRY(save_initial_states(args, at, stream));
    TILEWELD_TRY(forward_->with_plan(args, menu_for(args), stream, [&](const plan<T>& chosen) {
      const typename inference::call job{args, {at.forward, chosen, at.steps}, stream};
      return chosen.for_each_segment([&](const segment& part) { return run_segment(job, part, args, at); });
    }));
    const view<T, 3> last = at.outputs_of(problem, layers() - 1);
    if (args.y.joined().present()) return rows_.copy(args.y.joined(), last, {}, stream);
    const view<T, 4> output = args.y.by_direction();
    const int directions = problem.output_directions();
    for (int direction = 0; output.present() && direction < directions; ++direction)
      TILEWELD_TRY(rows_.copy(output.select(2, direction), last.chunk(2, direction, directions), {}, stream));
    return {};
  }

  status backward(const gru_backward_args<T>& back, const room<T>& at, cudaStream_t stream) const {
    TILEWELD_TRY(rows_.mark(back.forward, at, stream));
    for (int end = layers(); end > 0;) {
      arena places = at.fronts;
      const front_room<T> part = carve_front(places, end, at);
      const front_pass<T> own{
          problem, forward_->packed(), packed_, rows_, recurrent_, matrices_, transfer, back, at, part, stream};
      TILEWELD_TRY(own.run());
      end = part.first_layer;
    }
    return {};
  }

 private:
  int layers() const { return static_cast<int>(problem.layers.size()); }

  front_room<T> carve_front(arena& places, int end_layer, const room<T>& at) const {
    return {choose_front(problem, end_layer, at.steps, at.batch, recurrent_.menu(), device), places, problem, at};
  }

  /// Of all of a layer's matrices, which are added up together.
  index_t count_partials(const layer_shape& shape, index_t positions) const {
    const int hidden = problem.hidden;
    const auto count = [&](int places, int columns) {
      return matrices_.count_partials(index_t{places} * padded_hidden(hidden), columns, positions);
    };
    const index_t of_h = problem.reset_before ? count(new_gate, hidden) + count(1, hidden) : count(gates, hidden);
    return shape.directions * (count(gates, shape.inputs) + of_h);
  }

  status save_initial_states(const gru_training_args<T>& args, const room<T>& at, cudaStream_t stream) const {
    training::transfers copies(transfer, stream);
    for (int i = 0; i < layers(); ++i) {
      const layer_shape& layer = problem.layer(i);
      for (int direction = 0; direction < layer.directions; ++direction) {
        copies.copy(
            at.shifted_outputs(problem, i, direction).select(0, is_reverse(layer, direction) ? at.steps - 1 : 0),
            args.initial_state.select(0, layer.first_cell + direction));
      }
    }
    return copies.launch();
  }

  /// Dropout comes between the layers, so they go one by one.
  kernel_menu menu_for(const gru_training_args<T>& args) const {
    kernel_menu menu = forward_->menu();
    menu.single_layers = !args.dropout.empty();
    return menu;
  }

  status run_segment(const typename inference::call& job, const segment& part, const gru_training_args<T>& args,
                     const room<T>& at) const {
    const result<view<const T, 3>> x =
        part.first_layer == 0 ? args.x : rows_.inputs_of(problem, part.first_layer, args, at, job.stream);
    TILEWELD_TRY(x);
    const view<T, 3> y = at.outputs_of(problem, part.end_layer() - 1);
    const index_t stride = part.layers == 1 ? 0 : y.data() - at.outputs_of(problem, part.end_layer() - 2).data();
    TILEWELD_TRY(
        forward_->run_segment(job, part, *x, split_directions(y, problem.hidden), {stride, at.projections.data()}));
    // The grid kernel's wavefront stores only its first layer's projections.
    const bool lacks = keeps_projections_ && part.choice.chained && part.choice.kind == kernel_kind::grid;
    for (int layer = part.first_layer + 1; lacks && layer < part.end_layer(); ++layer) {
      const int cell = problem.layer(layer).first_cell;
      TILEWELD_TRY(matrices_.project(by_position(at.outputs_of(problem, layer - 1)).broadcast(0),
                                     forward_->packed().projection(cell).broadcast(0), at.projections.slice(0, cell, 1),
                                     job.stream));
    }
    return {};
  }

  owner<inference> forward_{nullptr, nullptr};
  bool keeps_projections_ = false;
  packed_stack<T> packed_;
  row_launcher<T> rows_{device};
  recurrence_launcher<T> recurrent_{device};
  matrix_launcher<T> matrices_;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
