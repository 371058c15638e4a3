// A solve in training, whose `forward` is the inference engine and saves the state after every step; and one call of
// the network, which saves nothing.
#pragma once

#include <tileweld/ode/backward/network.cuh>
#include <tileweld/ode/engine.cuh>
#include <tileweld/training/calls.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

template <class T>
class engine : public training::engine_base<problem> {
  using gradient = tile::gradient_t<T>;
  using real = sum_t<T>;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const ode_options& options, cudaStream_t stream) {
    auto made = load_engine<ode::engine<T, automatic_tiles>>(problem, device, options, stream);
    TILEWELD_TRY(made);
    forward_ = *std::move(made);
    forward_->keep_to_plain_calls();
    TILEWELD_TRY(load_kernels(device, transfer, through_clamp_));
    if constexpr (std::is_same_v<T, gradient>)
      TILEWELD_TRY(network_.load_resident(options.precision, forward_->weights()));
    return network_.load(training::gradient_precision<T>(options.precision), options.activation);
  }

  void carve(arena& places) { forward_->carve(places), network_.carve(places); }

  status pack(const ode_weights& weights, cudaStream_t stream) {
    TILEWELD_TRY(forward_->pack(weights, stream));
    return network_.pack(weights, stream);
  }

  struct room {
    view<real, 3> states;  // [steps + 1, batch, state]
    void* forward;
    typename network<gradient>::room chunk;
  };

  room carve_call(training::call_memory& places, const ode_args<T>& args) const {
    const index_t batch = args.x.extent(0);
    const index_t steps = step_count(problem.call_of(args));
    const view<real, 3> states(places.saved.take<real>((steps + 1) * batch * problem.state()), steps + 1, batch,
                               problem.state());
    arena forward = places.workspace;
    room at{states, forward.take<char>(static_cast<index_t>(*forward_->workspace_bytes(keeping(states, args)))),
            network_.take_room(places.workspace, steps, args.method.stages(), batch, false)};
    if (forward.bytes() > places.workspace.bytes()) places.workspace = forward;
    return at;
  }

  status forward(const ode_args<T>& args, const room& at, cudaStream_t stream) const {
    TILEWELD_TRY(forward_->run(keeping(at.states, args), at.forward, stream));
    training::transfers copies(transfer, stream);
    index_t slot = 0;
    for (const index_t step : args.trajectory_steps)
      copies.copy(args.trajectory.select(0, slot++), at.states.select(0, step));
    return copies.launch();
  }

  status backward(const ode_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    const call<T> args = problem.call_of(back.forward);
    const index_t steps = step_count(args);
    const auto slot_after = [&](index_t step) {
      return back.d_trajectory.present() ? trajectory_slot(args, step) : -1;
    };
    TILEWELD_TRY(through_clamp_.for_each(at.chunk.d_state.size(), stream, at.chunk.d_state, back.d_y,
                                         at.states.select(0, steps), static_cast<real>(args.clamp_low),
                                         static_cast<real>(args.clamp_high)));
    walk<gradient> all = network_.walk_for(args, at.chunk);
    training::transfers sums(transfer, stream);
    for (index_t end = steps; end > 0 || end == steps; end -= at.chunk.steps) {
      all.steps = static_cast<int>(least<index_t>(at.chunk.steps, end));
      const index_t first = end - all.steps;
      for (int i = 0; i < all.steps; ++i) {
        const double begin = time_after(args, first + i);
        all.step[i] = {static_cast<real>(begin), static_cast<real>(time_after(args, first + i + 1) - begin),
                       slot_after(first + i + 1)};
      }
      all.states = at.states.slice(0, first, all.steps);
      if (args.time_features.size() > 0) {
        all.time_features =
            args.time_features.slice(0, first * all.method.stages, index_t{all.steps} * all.method.stages)
                .broadcast(1, all.batch);
      }
      TILEWELD_TRY(
          network_.retrace_chunk(all, {{}, back.d_trajectory, {}, {}}, back, end == steps, at.chunk, sums, stream));
    }
    training::transfers start(transfer, stream);
    if (slot_after(0) == 0) start.copy_or_add(at.chunk.d_state, back.d_trajectory.select(0, 0), true);
    TILEWELD_TRY(start.launch());
    return network_.report(back, at.chunk, sums);
  }

 private:
  call<T> keeping(const view<real, 3>& states, const ode_args<T>& args) const {
    call<T> every = problem.call_of(args);
    every.trajectory = states;
    every.keeps_every_step = true;
    return every;
  }

  owner<ode::engine<T, automatic_tiles>> forward_{nullptr, nullptr};
  network<gradient> network_{problem, device, transfer};
  kernel<decltype(&through_clamp<real>)> through_clamp_{through_clamp<real>};
};

template <class T>
class field_engine : public training::engine_base<problem> {
  using gradient = tile::gradient_t<T>;
  using room = typename network<gradient>::room;

 public:
  using training::engine_base<backward::problem>::engine_base;

  status load(const ode_options& options, cudaStream_t /*stream*/) {
    if (options.kernel != ode_kernel::automatic) {
      return {errc::unsupported, "kernel is set; ode_field_training has only one, so leave it automatic"};
    }
    TILEWELD_TRY(transfer.load(device));
    return network_.load(training::gradient_precision<T>(options.precision), options.activation);
  }

  void carve(arena& places) { network_.carve(places); }
  status pack(const ode_weights& weights, cudaStream_t stream) { return network_.pack(weights, stream); }

  room carve_call(training::call_memory& places, const ode_field_args<T>& args) const {
    return network_.take_room(places.workspace, 1, 1, args.x.extent(0), true);
  }

  status forward(const ode_field_args<T>& args, const room& at, cudaStream_t stream) const {
    walk<gradient> all = walk_for(args, at);
    all.outputs = args.y.broadcast(0);
    all.output_stages = 1;
    return network_.evaluate(all, at, stream);
  }

  status backward(const ode_field_backward_args<T>& back, const room& at, cudaStream_t stream) const {
    training::transfers sums(transfer, stream);
    sums.copy(at.d_state, any_view<2>());
    TILEWELD_TRY(
        network_.retrace_chunk(walk_for(back.forward, at), {back.d_y, {}, {}, {}}, back, true, at, sums, stream));
    return network_.report(back, at, sums);
  }

 private:
  walk<gradient> walk_for(const ode_field_args<T>& args, const room& at) const {
    walk<gradient> all = network_.walk_for(problem.template call_of<T>(args), at);
    all.steps = 1;
    all.step[0] = {static_cast<sum_t<T>>(args.t), 0, -1};
    all.states = args.x.broadcast(0);
    all.times = args.times;
    const view<const sum_t<T>, 2>& features = args.time_features;
    if (features.size() > 0)
      all.time_features = features.slice(0, 0, all.batch, features.extent(0) == 1 ? 0 : 1).broadcast(0);
    return all;
  }

  network<gradient> network_{problem, device, transfer};
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
