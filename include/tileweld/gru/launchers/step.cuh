// The launches of a call that is a single step.
#pragma once

#include <tileweld/gemm/engine.cuh>
#include <tileweld/gru/kernels/step.cuh>
#include <tileweld/gru/launchers/rows.cuh>
#include <tileweld/gru/pack.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
class step_launcher {
 public:
  template <int Parts>
  status load(const device_facts& device) {
    few_ = instance<Parts, step_shape::few_groups>();
    many_ = instance<Parts, step_shape::many_groups>();
    copy_ = {copy_state<T>, {block_threads, 0, launch_mode::overlapped}};
    if constexpr (std::is_same_v<T, float>)
      gates_ = {gate_products<T, Parts>, {block_threads, 0, launch_mode::overlapped}};
    return load_kernels(device, few_, many_, copy_, gates_);
  }

  /// One launch for each layer, after any that put operands into whole vectors. With `multiplier`, its GEMMs come
  /// first.
  status run(const problem& stack, const packed_stack<T>& packed, const copier<T>& copy,
             const gemm::by_precision<T>* multiplier, const gru_args<T>& args, void* workspace,
             const device_facts& device, cudaStream_t stream) const {
    const index_t batch = args.x.extent(1);
    const int hidden = stack.hidden;
    const step_scratch<T> memory(workspace, stack, batch, multiplier != nullptr);
    const result<any_view<3>> state = initial_state(args, memory.state, stream);
    TILEWELD_TRY(state);

    view<const T, 3> x = args.x;
    for (std::size_t i = 0; i < stack.layers.size(); ++i) {
      const layer_shape& layer = stack.layers[i];
      if (!fits_tma(x) || layer.inputs % tile::vector_length<T> != 0)
        TILEWELD_TRY(align_rows(copy, x, memory.inputs, stream));
      const auto rows_of = [&](const auto& all) {
        return all.present() ? all.slice(0, layer.first_cell, layer.directions) : all;
      };
      const view<T, 3> outputs(memory.outputs[i % 2], 1, batch, layer.directions * hidden);
      const view<T, 4> y = i + 1 < stack.layers.size() ? split_directions(outputs, hidden) : output_of(args, hidden);
      const step_shape shape(hidden, batch, layer.directions, device);
      const single_step<T> work{
          packed.cells(layer.first_cell),
          {packed.projection(layer.first_cell), packed.projection(layer.first_cell + layer.directions - 1)},
          x.select(0, 0),
          y.present() ? y.select(0, 0) : view<T, 3>(),
          rows_of(*state),
          rows_of(args.final_state),
          args.lengths,
          args.resets,
          hidden,
          shape,
          i > 0};
      x = outputs;
      if constexpr (std::is_same_v<T, float>) {
        if (multiplier != nullptr) {
          TILEWELD_TRY(multiply(*multiplier, work, packed, layer, memory.products, stream));
          const index_t blocks = ceil_div(batch * ceil_div(hidden, 2), block_threads);
          TILEWELD_TRY(gates_.launch({blocks, layer.directions}, stream, work, memory.products, stack.gate_order));
          continue;
        }
      }
      TILEWELD_TRY((shape.groups == step_shape::few_groups ? few_ : many_)
                       .launch({shape.across(batch), shape.down(hidden), layer.directions}, stream, work));
    }
    return {};
  }

 private:
  using step = kernel<void (*)(single_step<T>)>;

  template <int Parts, int Groups>
  static step instance() {
    return {step_kernel<T, Parts, Groups>, {block_threads, Groups * group_sum_bytes, launch_mode::overlapped}};
  }

  static status multiply(const gemm::by_precision<T>& multiplier, const single_step<T>& work,
                         const packed_stack<T>& packed, const layer_shape& layer, const view<T, 4>& products,
                         cudaStream_t stream) {
    for (int direction = 0; direction < layer.directions; ++direction) {
      const auto run = [&](int which, const view<const T, 2>& rows, const view<const T, 2>& weights) {
        return multiplier.run({rows.slice(1, 0, weights.extent(1)).broadcast(0), weights.broadcast(0),
                               products.select(0, which).slice(0, direction, 1)},
                              {}, stream);
      };
      TILEWELD_TRY(run(0, work.x, work.projections[direction]));
      if (!work.initial_state.present()) continue;
      const any_view<2> state = work.initial_state.select(0, direction);
      TILEWELD_TRY(run(1,
                       {static_cast<const T*>(state.data()), {state.extent(0), state.extent(1)}, {state.stride(0), 1}},
                       packed.plain().select(0, layer.first_cell + direction)));
    }
    return {};
  }

  result<any_view<3>> initial_state(const gru_args<T>& args, const view<float, 3>& room, cudaStream_t stream) const {
    const any_view<3>& given = args.initial_state;
    if (!given.present()) return any_view<3>();
    const bool has_known_type = given.type() == room.type() || given.type() == args.x.type();
    if (has_known_type && fits_tma(given) && given.extent(2) == room.extent(2) &&
        given.data() != args.final_state.data())
      return given;
    TILEWELD_TRY(copy_.launch({ceil_div(room.stride(0), block_threads), room.extent(0)}, stream, given, room));
    return any_view<3>(room);
  }

  step few_;
  step many_;
  kernel<void (*)(single_step<T>, view<const T, 4>, gru_gate_order)> gates_;
  kernel<void (*)(any_view<3>, view<float, 3>)> copy_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
