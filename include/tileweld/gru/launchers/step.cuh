// The launches of a call that is a single step.
#pragma once

#include <tileweld/gru/kernels/large_step.cuh>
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
    if constexpr (std::is_same_v<T, float>) {
      const launch_shape large{gemm::hopper_threads, sizeof(typename large_step_block<Parts>::storage),
                               launch_mode::overlapped};
      if (device.hopper) large_ = {large_step_kernel<Parts>, large};
    }
    rounds_operands_ = Parts == 1;
    return load_kernels(device, few_, many_, large_, copy_);
  }

  /// One launch for each layer, or if it `is_large` for each cell, after any that put operands into whole vectors.
  status run(const problem& stack, const packed_stack<T>& packed, const copier<T>& copy, bool is_large,
             const gru_args<T>& args, void* workspace, const device_facts& device, cudaStream_t stream) const {
    const index_t batch = args.x.extent(1);
    const int hidden = stack.hidden;
    const step_scratch<T> memory(workspace, stack, batch);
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
          i > 0,
          hidden % 2 == 0 && holds_pairs(y) && holds_pairs(args.final_state)};
      x = outputs;
      if constexpr (std::is_same_v<T, float>) {
        if (is_large) {
          TILEWELD_TRY(run_large({{}, {}, work, 0, stack.gate_order}, packed, layer, device, stream));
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

  template <class View>
  static bool holds_pairs(const View& rows) {
    if (!rows.present()) return true;
    bool holds = rows.type() == view<T, 1>().type() && is_aligned(rows.data(), 2 * sizeof(T));
    for (int axis = 0; axis + 1 < View::rank; ++axis) holds = holds && rows.stride(axis) % 2 == 0;
    return holds && rows.stride(View::rank - 1) == 1;
  }

  status run_large(large_step job, const packed_stack<T>& packed, const layer_shape& layer, const device_facts& device,
                   cudaStream_t stream) const {
    const auto map = [&](large_step::product& to, const view<const T, 2>& samples, const view<const T, 2>& weights) {
      constexpr int depth = gemm::line_bytes / sizeof(T);
      to.stages = static_cast<int>(ceil_div(weights.extent(1), depth));
      TILEWELD_TRY(make_tensor_map(to.samples, device, samples.slice(1, 0, weights.extent(1)), {gemm::tile_m, depth},
                                   gemm::line_bytes, rounds_operands_, CU_TENSOR_MAP_L2_PROMOTION_L2_256B));
      return make_tensor_map(to.weights, device, weights, {large_step_units, depth}, gemm::line_bytes, rounds_operands_,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    };
    const single_step<T>& work = job.work;
    const index_t blocks = ceil_div(work.x.extent(0), gemm::tile_m) * ceil_div(work.hidden, large_step_units);
    for (; job.direction < layer.directions; ++job.direction) {
      TILEWELD_TRY(map(job.of_input, work.x, work.projections[job.direction]));
      if (work.initial_state.present()) {
        const any_view<2> state = work.initial_state.select(0, job.direction);
        TILEWELD_TRY(
            map(job.of_state,
                {static_cast<const T*>(state.data()), {state.extent(0), state.extent(1)}, {state.stride(0), 1}},
                packed.plain().select(0, layer.first_cell + job.direction)));
      }
      TILEWELD_TRY(large_.launch(blocks, stream, job));
      job.work.follows_layer = true;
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
  kernel<void (*)(large_step)> large_;
  kernel<void (*)(any_view<3>, view<float, 3>)> copy_;
  bool rounds_operands_ = false;  // to tf32
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
