// The launches of a call that is a single step.
#pragma once

#include <tileweld/gru/kernels/step.cuh>
#include <tileweld/gru/pack.cuh>
#include <tileweld/gru/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
class step_launcher {
 public:
  template <int Parts>
  status load(const device_facts& device) {
    step_ = {step_kernel<T, Parts>};
    commit_ = {commit_state<T>, {step_threads, 0, launch_mode::overlapped}};
    return load_kernels(device, step_, commit_);
  }

  /// One launch for each layer, and one more to put back a state that is carried in place.
  status run(const stack_shape& stack, const packed_stack<T>& packed, const gru_args<T>& args, const scratch<T>& memory,
             cudaStream_t stream) const {
    const index_t batch = args.x.extent(1);
    const int hidden = stack.hidden;
    const view<float, 3> carried(memory.carried, stack.cells, batch, hidden);
    const bool in_place = args.final_state.present() && args.final_state.data() == args.initial_state.data();

    view<const T, 2> x = args.x.select(0, 0);
    for (const layer_shape& layer : stack.layers) {
      const auto rows_of = [&](const auto& state) {
        return state.present() ? state.slice(0, layer.first_cell, layer.directions) : state;
      };
      T* outputs = memory.step_outputs + layer.first_cell * batch * hidden;
      view<T, 3> y(outputs, batch, layer.directions, hidden);
      if (&layer == &stack.layers.back()) {
        const view<T, 4> wanted = output_of(args, hidden);
        y = wanted.present() ? wanted.select(0, 0) : view<T, 3>();
      }
      const single_step<T> work{
          packed.cells(layer.first_cell),
          {packed.projection(layer.first_cell), packed.projection(layer.first_cell + layer.directions - 1)},
          x,
          y,
          rows_of(args.initial_state),
          rows_of(in_place ? any_mutable_view<3>(carried) : args.final_state),
          args.lengths,
          hidden};
      const auto shared_bytes = static_cast<int>(step_shared_bytes(hidden, work.projections[0].stride(0)));
      TILEWELD_TRY(step_.reshaped({step_threads, shared_bytes, launch_mode::overlapped})
                       .launch({ceil_div(hidden, tile_units), batch, layer.directions}, stream, work));
      x = view<T, 2>(outputs, batch, layer.directions * hidden);
    }
    if (!in_place) return {};
    return commit_.launch({ceil_div(hidden, step_threads), batch, stack.cells}, stream, carried, args.final_state);
  }

 private:
  kernel<void (*)(single_step<T>)> step_;
  kernel<void (*)(view<const float, 3>, any_mutable_view<3>)> commit_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
