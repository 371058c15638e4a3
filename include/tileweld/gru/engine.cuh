// The GRU's packed weights, and the order in which a call launches its kernels.
#pragma once

#include <tileweld/core/calls.cuh>
#include <tileweld/gemm/engine.cuh>
#include <tileweld/gru/launchers/recurrent.cuh>
#include <tileweld/gru/launchers/step.cuh>
#include <tileweld/gru/launchers/tiny.cuh>
#include <tileweld/gru/pack.cuh>

#include <algorithm>
#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline std::string text_of(const segment& part) {
  const kernel_choice& choice = part.choice;
  const auto counted = [](int count, const char* noun) {
    return std::to_string(count) + noun + (count == 1 ? "" : "s");
  };
  const std::string chain = choice.chained ? "wavefront of " + counted(part.layers, " layer") + ", " : "";
  if (choice.kind == kernel_kind::tiny) return "tiny kernel";
  if (choice.kind == kernel_kind::grid) return chain + "grid kernel";
  if (choice.kind == kernel_kind::wide) {
    return "wide kernel on " + counted(choice.wide.blocks, " block") + " for " + counted(choice.wide.rows, " sample");
  }
  const resident_shape& shape = choice.team.shape;
  return chain + (shape.clustered() ? "cluster " : "resident ") + std::to_string(shape.width()) + "/" +
         std::to_string(shape.splits) + " on " + counted(choice.team.blocks, " block") + " for " +
         counted(choice.samples, " sample");
}

template <class T, class Tiles>
class engine : public engine_base<problem> {
 public:
  using engine_base::engine_base;

  status load(const gru_options& options, cudaStream_t /*stream*/) {
    TILEWELD_TRY(projection_.load(options.precision, device));
    TILEWELD_TRY(packed_.load(device));
    TILEWELD_TRY(copier_.load(device));
    if constexpr (std::is_same_v<T, float>) {
      if (options.precision == precision::fp32) return load_for<2>();
    }
    return load_for<1>();
  }

  void carve(arena& places) {
    const kernel_menu& menu = recurrent_.menu();
    const bool can_chain = (menu.grid_chains && 2 * tile_count(problem.hidden) <= device.multiprocessors) ||
                           std::any_of(menu.teams.begin(), menu.teams.end(),
                                       [&](const team_shape& team) { return team.can_chain(device); });
    packed_.carve(places, problem, menu.parts, problem.layers.size() > 1 && can_chain);
  }

  status pack(const std::vector<gru_layer>& layers, cudaStream_t stream) {
    return packed_.pack(layers, problem, stream);
  }

  /// It also covers the grid kernel, for a stream that may use only part of the card.
  result<std::size_t> workspace_bytes(const gru_args<T>& args) const {
    const index_t step_samples = least(args.x.extent(1), most_step_samples(problem, menu()));
    return (std::max)({bytes_for(args, menu(), device), bytes_for(args, menu().for_any_share(), device),
                       step_scratch<T>(nullptr, problem, step_samples).bytes});
  }

  status run(const gru_args<T>& args, void* workspace, cudaStream_t stream) const {
    if constexpr (has_small_kernels) {
      if (takes_step_kernel(args)) return step_.run(problem, packed_, copier_, args, workspace, device, stream);
    }
    const result<std::optional<device_facts>> partition = partition_of(stream, device);
    TILEWELD_TRY(partition);
    const std::optional<device_facts>& share = *partition;
    if (!share) return run(args, plan_for(args, recurrent_.menu(), device), workspace, stream);
    kernel_menu menu = recurrent_.menu();
    TILEWELD_TRY(recurrent_.count_teams(menu, *share, stream));
    if (bytes_for(args, menu, *share) > *workspace_bytes(args)) menu = menu.for_any_share();
    return run(args, plan_for(args, menu, *share), workspace, stream);
  }

  status run(const gru_args<T>& args, const plan<T>& chosen, void* workspace, cudaStream_t stream) const {
    const call job{args, {workspace, chosen, args.x.extent(0)}, stream};
    view<const T, 3> x = args.x;
    int count = 0;
    return chosen.for_each_segment([&](const segment& part) {
      const view<T, 3> stored = rows_in(job.memory.sequences[count++ % 2], x.extent(0), x.extent(1),
                                        part.directions * problem.hidden, job.memory.sequence_pitch);
      return run_segment(
          job, part, std::exchange(x, stored),
          chosen.is_last(part) ? output_of(args, problem.hidden) : split_directions(stored, problem.hidden));
    });
  }

  const kernel_menu& menu() const { return recurrent_.menu(); }

  result<description> describe(const gru_args<T>& args) const {
    description account{path::portable, "", device.why_portable};
    if (takes_step_kernel(args)) {
      account.kernel = "step kernel";
      if (account.note.empty()) account.note = "a single step is fastest on the portable step kernel";
      return account;
    }
    TILEWELD_TRY(plan_for(args, recurrent_.menu(), device).for_each_segment([&](const segment& part) {
      mention(account, text_of(part));
      if (part.is_tiny()) {
        if (account.note.empty()) account.note = "so small an H is fastest on the portable tiny kernel";
      } else if (part.choice.kind != kernel_kind::grid) {
        if (device.hopper || part.choice.team.shape.clustered()) account.path = path::hopper;
      } else if (std::is_same_v<T, double> || problem.reset_before) {
        account.note = "double and reset_before have only the grid kernel";
      } else if (account.note.empty()) {
        account.note = "no other kernel of these tiles holds this H, or none is faster for this batch";
      }
      return status();
    }));
    return account;
  }

 private:
  static constexpr bool has_small_kernels = std::is_same_v<Tiles, automatic_tiles> && !std::is_same_v<T, double>;

  struct call {
    const gru_args<T>& args;
    scratch<T> memory;
    cudaStream_t stream;
  };

  template <int Parts>
  status load_for() {
    if constexpr (has_small_kernels) {
      TILEWELD_TRY(step_.template load<Parts>(device));
      if (problem.hidden <= tiny_hidden) TILEWELD_TRY(tiny_.load(problem.hidden, device));
    }
    return recurrent_.template load<Tiles, Parts>(problem, device);
  }

  plan<T> plan_for(const gru_args<T>& args, const kernel_menu& menu, const device_facts& share) const {
    return {problem, menu, share, static_cast<int>(args.x.extent(1))};
  }

  std::size_t bytes_for(const gru_args<T>& args, const kernel_menu& menu, const device_facts& share) const {
    return scratch<T>(nullptr, plan_for(args, menu, share), args.x.extent(0)).bytes;
  }

  bool takes_step_kernel(const gru_args<T>& args) const {
    return args.x.extent(0) == 1 && args.x.extent(1) <= most_step_samples(problem, menu());
  }

  /// Takes each chunk of steps through all of a segment's layers before the next.
  status run_segment(const call& job, const segment& part, const view<const T, 3>& x, const view<T, 4>& y) const {
    const index_t steps = x.extent(0);
    const int batch = static_cast<int>(job.args.x.extent(1));
    const view<sum_t<T>, 3> carried(job.memory.carried, problem.cells, batch, problem.hidden);
    const index_t chunks = greatest<index_t>(ceil_div(steps, part.chunk_steps), 1);
    for (index_t chunk = 0, done = 0; chunk < chunks; ++chunk) {
      const index_t count = ceil_div(steps - done, chunks - chunk);
      const view<T, 3> between = rows_in(job.memory.inputs, count, batch, problem.hidden, row_pitch<T>(problem.hidden));
      for (int first = 0; first < part.layers; first += part.pass_layers()) {
        const layer_shape& layer = problem.layers[static_cast<std::size_t>(part.first_layer + first)];
        const auto rows_of = [&](const auto& state) {
          return state.present() ? state.slice(0, layer.first_cell, part.pass_cells()) : state;
        };
        pass<T> work = make_pass(job, part, layer, static_cast<int>(count));
        work.final_state = rows_of(chunk + 1 == chunks ? job.args.final_state : any_mutable_view<3>(carried));
        const any_view<3> initial_state = rows_of(chunk == 0 ? job.args.initial_state : any_view<3>(carried));
        tiny_sources<T> sources{{}, {}, initial_state, menu().parts, problem.reset_before};
        for (int direction = 0; direction < part.directions; ++direction) {
          sources.projections[direction] = packed_.projection(layer.first_cell + direction);
          if (count == 0) continue;
          sweep<T>& walk = work.sweeps[direction];
          walk.reverse = layer.reverse || direction == 1;
          walk.begin = walk.reverse ? steps - done - count : done;
          if (first + part.pass_layers() < part.layers) {
            walk.y = between;
          } else if (y.present()) {
            walk.y = y.select(2, direction).slice(0, walk.begin, count);
          }
          sources.x[direction] = first == 0 ? x.slice(0, walk.begin, count) : view<const T, 3>(between);
          if (part.is_tiny()) continue;
          TILEWELD_TRY(
              project(job, sources.x[direction], sources.projections[direction], work.projection(direction, 0, 0)));
        }
        TILEWELD_TRY(part.is_tiny() ? tiny_.run(work, sources, job.stream)
                                    : recurrent_.run(work, part, initial_state, job.memory.rescue, job.stream));
      }
      done += count;
    }
    return {};
  }

  pass<T> make_pass(const call& job, const segment& part, const layer_shape& layer, int steps) const {
    pass<T> work;
    work.weights = packed_.cells(layer.first_cell);
    work.cells = part.pass_cells();
    work.chained = part.choice.chained;
    work.hidden = problem.hidden;
    work.batch = static_cast<int>(job.args.x.extent(1));
    work.steps = steps;
    work.projections = job.memory.projections;
    work.states = job.memory.states;
    work.state_scales = job.memory.state_scales;
    work.operands = job.memory.operands;
    work.lengths = job.args.lengths;
    work.resets = job.args.resets;
    if (work.resets.present()) work.words = job.memory.words;
    work.counters = job.memory.counters;
    return work;
  }

  /// W_ih x for a chunk, as one GEMM.
  status project(const call& job, view<const T, 3> x, const view<const T, 2>& weights, T* to) const {
    const index_t steps = x.extent(0);
    const index_t batch = x.extent(1);
    if (!fits_tma(x)) TILEWELD_TRY(align_rows(copier_, x, job.memory.inputs, job.stream));
    const index_t width = weights.extent(0);
    gemm::arguments<T, T> operands;
    operands.a = x;
    operands.c = view(to, steps, batch, width);
    if (x.stride(0) == batch * x.stride(1)) {
      operands.a = {x.data(), {1, steps * batch, x.extent(2)}, {0, x.stride(1), x.stride(2)}};
      operands.c = view(to, 1, steps * batch, width);
    } else if (steps > batch) {
      operands.a = operands.a.transposed(0, 1);
      operands.c = operands.c.transposed(0, 1);
    }
    operands.b = weights.broadcast(0, operands.a.extent(0));
    return projection_.run(operands, {}, job.stream);
  }

  gemm::by_precision<T> projection_;
  copier<T> copier_;
  recurrent_launcher<T> recurrent_;
  step_launcher<T> step_;
  tiny_launcher<T> tiny_;
  packed_stack<T> packed_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
