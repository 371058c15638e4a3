// Loads and launches the elementwise kernels.
#pragma once

#include <tileweld/gru/backward/kernels/rows.cuh>
#include <tileweld/gru/backward/room.cuh>
#include <tileweld/gru/backward/types.cuh>
#include <tileweld/training/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class T>
class row_launcher {
  using gradient = tile::gradient_t<T>;

 public:
  explicit row_launcher(const device_facts& device) : device_(device) {}

  status load() {
    if constexpr (narrows_gradients<T>) survey_ = {survey_incoming<T>, tile::run_launch};
    return load_kernels(device_, copy_, narrow_, survey_, mark_, reset_);
  }

  status copy(const view<T, 3>& to, const view<const T, 3>& from, const staging<T>& how, cudaStream_t stream) const {
    return stage(copy_, to, from, how, stream);
  }

  /// Under the scale of `range`, unless it is null.
  status narrow(const view<T, 3>& to, const view<const gradient, 3>& from, const gradient_range* range,
                cudaStream_t stream) const {
    staging<T> how;
    how.range = range;
    return stage(narrow_, to, from, how, stream);
  }

  /// For the first `cells` of `job`.
  status survey(const recurrence<T>& job, int cells, cudaStream_t stream) const {
    const index_t blocks = ceil_div(index_t{job.batch} * job.padded, tile::run_threads);
    return survey_.launch({least<index_t>(blocks, 4 * device_.multiprocessors), cells}, stream, job);
  }

  /// A layer's inputs as a matrix, with zeros past each sample's length: where they lie, or else a copy.
  result<view<const T, 3>> inputs_of(const stack_shape& stack, int layer, const gru_training_args<T>& args,
                                     const room<T>& at, cudaStream_t stream) const {
    const view<const T, 3> x = layer == 0 ? args.x : at.outputs_of(stack, layer - 1);
    if (layer == 0 ? !args.lengths.present() && is_matrix(x) : args.dropout.empty()) return x;
    const view<T, 3> to = at.by_step(at.inputs.slice(1, 0, x.extent(2)));
    staging<T> how{args.lengths};
    if (layer > 0) how.dropout = args.dropout[static_cast<std::size_t>(layer - 1)];
    TILEWELD_TRY(copy(to, x, how, stream));
    return view<const T, 3>(to);
  }

  status mark(const gru_args<T>& args, const room<T>& at, cudaStream_t stream) const {
    return mark_.for_each(at.positions(), stream, at.marks, at.steps, at.batch, args.lengths, args.resets);
  }

  /// Fills one cell's `reset_previous`. `place` and `bias` are the reset gate's.
  status reset(const front_room<T>& part, int cell, int place, const sum_t<T>* bias, cudaStream_t stream) const {
    const auto own = [&](const view<T, 3>& all) { return all.slice(0, cell, 1); };
    const row_grid<T> grid(1, part.of_x.extent(1), part.reset_previous.extent(2), device_);
    return reset_.launch(grid.size(), stream, own(part.reset_previous), own(part.of_x),
                         own(part.of_h.chunk(2, place, gates)), bias, own(part.previous), grid);
  }

 private:
  template <class From>
  using stager = kernel<void (*)(runs_of<T, T>, runs_of<T, const From>, staging<T>, row_grid<T>)>;

  template <class From>
  status stage(const stager<From>& way, const view<T, 3>& to, const view<const From, 3>& from, const staging<T>& how,
               cudaStream_t stream) const {
    if (to.size() == 0) return {};
    const row_grid<T> grid(1, ceil_div(to.extent(0) * to.extent(1), staged_rows), to.extent(2), device_);
    return way.launch(grid.size(), stream, to, from, how, grid);
  }

  const device_facts& device_;
  stager<T> copy_{stage_rows<T, T>, tile::run_launch};
  stager<gradient> narrow_{stage_rows<T, gradient>, tile::run_launch};
  kernel<void (*)(recurrence<T>)> survey_;
  kernel<void (*)(step_mark*, int, int, view<const int, 1>, view<const bool, 2>)> mark_{mark_steps<step_mark>,
                                                                                        tile::run_launch};
  kernel<decltype(&reset_states<T>)> reset_{reset_states<T>, tile::run_launch};
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
