// The GRU's packed weights, and the order in which a call launches its kernels.
#pragma once

#include <tileweld/core/calls.cuh>
#include <tileweld/gru/launchers/projection.cuh>
#include <tileweld/gru/launchers/recurrent.cuh>
#include <tileweld/gru/launchers/step.cuh>
#include <tileweld/gru/launchers/tiny.cuh>
#include <tileweld/gru/pack.cuh>

#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

inline std::string text_of(const segment& part) {
  const kernel_choice& choice = part.choice;
  const auto counted = [](int count, const char* noun) {
    return std::to_string(count) + noun + (count == 1 ? "" : "s");
  };
  std::string chain = choice.chained ? "wavefront of " + counted(part.layers, " layer") + ", " : "";
  if (part.takes_turns) chain = "one direction at a time, ";
  if (choice.kind == kernel_kind::tiny) return "tiny kernel";
  if (choice.kind == kernel_kind::grid) return chain + "grid kernel";
  if (choice.kind == kernel_kind::wide) {
    return chain + "wide kernel on " + counted(choice.wide.blocks, " block") + " for " +
           counted(choice.wide.rows, " sample");
  }
  const resident_shape& shape = choice.team.shape;
  return chain + (shape.clustered() ? "cluster " : "resident ") + std::to_string(shape.width()) + "/" +
         std::to_string(shape.splits) + " on " + counted(choice.team.blocks, " block") + " for " +
         counted(choice.samples, " sample");
}

/// What a segment leaves for a backward pass, beside its last layer's outputs.
template <class T>
struct kept_layers {
  index_t layer_stride = 0;  // from one layer's outputs to the next one's; 0 keeps only the last
  T* projections = nullptr;  // [cells][steps][batch][3 padded H], of the whole stack; null keeps none
};

template <class T, class Tiles>
class engine : public engine_base<problem> {
 public:
  using engine_base::engine_base;

  struct call {
    const gru_args<T>& args;
    scratch<T> memory;
    cudaStream_t stream;
  };

  status load(const gru_options& options, cudaStream_t /*stream*/) {
    TILEWELD_TRY(projection_.load(options.precision, device));
    TILEWELD_TRY(packed_.load(device));
    TILEWELD_TRY(copier_.load(device));
    if constexpr (std::is_same_v<T, float>) {
      if (options.precision == precision::fp32) return load_for<2>();
    }
    return load_for<1>();
  }

  /// A backward pass asks for `plain` matrices.
  void carve(arena& places, bool plain = false) {
    const kernel_menu& menu = recurrent_.menu();
    const bool can_chain = problem.layers.size() > 1 && menu.can_chain(problem.hidden, device);
    packed_.carve(places, problem, menu.parts, can_chain, plain || limits().in_large > 0);
  }

  status pack(const std::vector<gru_layer>& layers, cudaStream_t stream) {
    return packed_.pack(layers, problem, stream);
  }

  result<std::size_t> workspace_bytes(const gru_args<T>& args) const {
    const index_t batch = args.x.extent(1);
    const step_limits most = limits();
    const index_t step_samples = least(batch, greatest(most.in_kernel, most.in_large));
    return greatest(bytes_in_any_share(args, menu()), step_scratch<T>(nullptr, problem, step_samples).bytes);
  }

  /// It also covers the grid kernel, for a stream that may use only part of the card.
  std::size_t bytes_in_any_share(const gru_args<T>& args, const kernel_menu& offered) const {
    return greatest(bytes_for(args, offered, device), bytes_for(args, offered.for_any_share(), device));
  }

  status run(const gru_args<T>& args, void* workspace, cudaStream_t stream) const {
    if constexpr (has_small_kernels) {
      if (is_single_step(args))
        return step_.run(problem, packed_, copier_, !takes_step_kernel(args), args, workspace, device, stream);
    }
    return with_plan(args, menu(), stream, [&](const plan<T>& chosen) { return run(args, chosen, workspace, stream); });
  }

  /// Returns `body(plan)`, for the part of the card that `stream` may use.
  template <class Body>
  status with_plan(const gru_args<T>& args, const kernel_menu& offered, cudaStream_t stream, const Body& body) const {
    const result<std::optional<device_facts>> partition = partition_of(stream, device);
    TILEWELD_TRY(partition);
    const std::optional<device_facts>& share = *partition;
    if (!share) return body(plan_for(args, offered, device));
    kernel_menu fitting = offered;
    TILEWELD_TRY(recurrent_.count_teams(fitting, *share, stream));
    if (bytes_for(args, fitting, *share) > bytes_in_any_share(args, offered)) fitting = fitting.for_any_share();
    return body(plan_for(args, fitting, *share));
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

  /// Takes each chunk of steps through all of a segment's layers before the next.
  status run_segment(const call& job, const segment& part, const view<const T, 3>& x, const view<T, 4>& y,
                     const kept_layers<T>& kept = {}) const {
    const index_t steps = x.extent(0);
    const int batch = static_cast<int>(job.args.x.extent(1));
    const view<sum_t<T>, 3> carried(job.memory.carried, problem.cells, batch, problem.hidden);
    const index_t chunks = greatest<index_t>(ceil_div(steps, part.chunk_steps), 1);
    for (index_t chunk = 0, done = 0; chunk < chunks; ++chunk) {
      const index_t count = ceil_div(steps - done, chunks - chunk);
      const view<T, 3> between = rows_in(job.memory.inputs, count, batch, problem.hidden, row_pitch<T>(problem.hidden));
      view<const T, 3> below;
      for (int cell = 0; cell < part.layers * part.directions; cell += part.pass_cells()) {
        const int first = cell / part.directions;
        const int turn = cell % part.directions;
        layer_shape layer = problem.layers[static_cast<std::size_t>(part.first_layer + first)];
        layer.first_cell += turn;
        layer.reverse = layer.reverse || turn == 1;
        const int above = part.layers - first - part.pass_layers();
        const auto rows_of = [&](const auto& state) {
          return state.present() ? state.slice(0, layer.first_cell, part.pass_cells()) : state;
        };
        pass<T> work = make_pass(job, part, layer, steps, done, static_cast<int>(count), kept);
        work.final_state = rows_of(chunk + 1 == chunks ? job.args.final_state : any_mutable_view<3>(carried));
        const any_view<3> initial_state = rows_of(chunk == 0 ? job.args.initial_state : any_view<3>(carried));
        tiny_sources<T> sources{{}, {}, initial_state, menu().parts, problem.reset_before};
        for (int direction = 0; direction < part.pass_directions(); ++direction) {
          sources.projections[direction] = packed_.projection(layer.first_cell + direction);
          if (count == 0) continue;
          sweep<T>& walk = work.sweeps[direction];
          if (above > 0 && kept.layer_stride == 0) {
            walk.y = between;
          } else if (y.present()) {
            walk.y = moved(y.select(2, turn + direction).slice(0, walk.begin, count), -above * kept.layer_stride);
          }
          sources.x[direction] = first == 0 ? x.slice(0, walk.begin, count) : below;
          if (part.is_tiny()) continue;
          TILEWELD_TRY(projection_.run(sources.x[direction], sources.projections[direction],
                                       work.projection(direction, 0, 0), copier_, job.memory.inputs, job.stream));
        }
        TILEWELD_TRY(part.is_tiny() ? tiny_.run(work, sources, job.stream)
                                    : recurrent_.run(work, part, initial_state, job.memory.rescue, job.stream));
        below = work.sweeps[0].y;
      }
      done += count;
    }
    return {};
  }

  const kernel_menu& menu() const { return recurrent_.menu(); }
  const packed_stack<T>& packed() const { return packed_; }
  const gemm::by_precision<T>& projection() const { return projection_.multiplier(); }

  result<description> describe(const gru_args<T>& args) const {
    description account{path::portable, "", device.why_portable};
    if (takes_step_kernel(args)) {
      account.kernel = "step kernel";
      if (account.note.empty()) account.note = "a single step is fastest on the portable step kernel";
      return account;
    }
    if (is_single_step(args)) return description{path::hopper, "large step kernel", ""};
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

  step_limits limits() const { return {problem, menu(), std::is_same_v<T, float>, device}; }

  bool is_single_step(const gru_args<T>& args) const {
    return takes_step_kernel(args) || (args.x.extent(0) == 1 && args.x.extent(1) <= limits().in_large);
  }

  bool takes_step_kernel(const gru_args<T>& args) const {
    return args.x.extent(0) == 1 && args.x.extent(1) <= limits().in_kernel;
  }

  /// For `count` of the sequence's steps, after each direction has `done` some.
  pass<T> make_pass(const call& job, const segment& part, const layer_shape& layer, index_t steps, index_t done,
                    int count, const kept_layers<T>& kept) const {
    pass<T> work;
    work.weights = packed_.cells(layer.first_cell);
    work.cells = part.pass_cells();
    work.chained = part.choice.chained;
    work.hidden = problem.hidden;
    work.batch = static_cast<int>(job.args.x.extent(1));
    work.steps = count;
    for (int direction = 0; direction < part.pass_directions(); ++direction) {
      sweep<T>& walk = work.sweeps[direction];
      walk.reverse = layer.reverse || direction == 1;
      walk.begin = walk.reverse ? steps - done - count : done;
    }
    work.layer_stride = work.chained ? kept.layer_stride : 0;
    work.cell_steps = count;
    work.projections = job.memory.projections;
    if (kept.projections != nullptr) {
      const index_t begin = work.sweeps[0].begin;
      work.cell_steps = static_cast<int>(steps + work.sweeps[part.pass_directions() - 1].begin - begin);
      work.projections = kept.projections + (layer.first_cell * steps + begin) * work.batch * work.projection_width();
    }
    work.states = job.memory.states;
    work.state_scales = job.memory.state_scales;
    work.operands = job.memory.operands;
    work.lengths = job.args.lengths;
    work.resets = job.args.resets;
    if (work.resets.present()) work.words = job.memory.words;
    work.counters = job.memory.counters;
    return work;
  }

  projection_launcher<T> projection_;
  copier<T> copier_;
  recurrent_launcher<T> recurrent_;
  step_launcher<T> step_;
  tiny_launcher<T> tiny_;
  packed_stack<T> packed_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
