// The launches of a call that is a single step.
#pragma once

#include <tileweld/gru/kernel_step.cuh>
#include <tileweld/gru/pack.cuh>
#include <tileweld/gru/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
class stepper {
 public:
  template <int Parts>
  status prepare(const device_facts& device) {
    step_ = step_kernel_portable<T, Parts>;
    commit_ = commit_state_portable<T>;
    TILEWELD_TRY(prepare_kernel(step_, device));
    return prepare_kernel(commit_, device);
  }

  /// One launch for each layer, and one more to put back a state that is carried in place.
  status run(const stack_shape& stack, const packed_stack<T>& packed, const gru_args<T>& args, const scratch<T>& memory,
             const device_facts& device, cudaStream_t stream) const {
    const index_t batch = args.x.extent(1);
    const int hidden = stack.hidden;
    const view<float, 3> carried(memory.carried, stack.cells, batch, hidden);
    const bool in_place = args.final_state.present() && args.final_state.data() == args.initial_state.data();
    const auto overlapped = [&](int blocks, int depth, index_t shared_bytes) {
      launch_shape shape{
          dim3(static_cast<unsigned>(blocks), static_cast<unsigned>(batch), static_cast<unsigned>(depth)), step_threads,
          static_cast<int>(shared_bytes)};
      shape.overlap_previous = device.hopper;
      return shape;
    };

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
      TILEWELD_TRY(launch(step_,
                          overlapped(ceil_div(hidden, tile_units), layer.directions,
                                     step_shared_bytes(hidden, work.projections[0].stride(0))),
                          device, stream, work));
      x = view<T, 2>(outputs, batch, layer.directions * hidden);
    }
    if (!in_place) return {};
    return launch(commit_, overlapped(ceil_div(hidden, step_threads), stack.cells, 0), device, stream, carried,
                  args.final_state);
  }

 private:
  void (*step_)(single_step<T>) = nullptr;
  void (*commit_)(view<const float, 3>, any_mutable_view<3>) = nullptr;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
