// The GRU's kernels, loaded for one device, and the order in which a call launches them.
#pragma once

#include <tileweld/gru/kernel_cluster.cuh>
#include <tileweld/gru/kernel_grid.cuh>
#include <tileweld/gru/kernel_resident.cuh>
#include <tileweld/gru/kernel_wide.cuh>
#include <tileweld/gru/pack.cuh>
#include <tileweld/gru/plan.cuh>
#include <tileweld/gru/stage.cuh>
#include <tileweld/gru/stepper.cuh>
#include <tileweld/product/product.cuh>

#include <algorithm>
#include <variant>
#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
class engine {
  using native_product = product<T, T>;
  using split_product = product<T, T, keep_sum, product_layout<major::k, major::k>,
                                std::is_same_v<T, float> ? product_math::split : product_math::native>;
  using resident_function = void (*)(pass<T>, team_launch);
  using wide_function = void (*)(pass<T>, wide_shape);

 public:
  engine(stack_shape stack, const gru_options& options, const device_facts& device)
      : stack_(std::move(stack)), options_(options), device_(device) {}

  /// Loads every kernel that a call may launch, and allocates the packed weights.
  template <class Tiles>
  status prepare(cudaStream_t stream) {
    if constexpr (std::is_same_v<T, float>) {
      const bool split = options_.precision == precision::fp32;
      TILEWELD_TRY(split ? prepare_kernels<Tiles, 2, split_product>() : prepare_kernels<Tiles, 1, native_product>());
    } else {
      TILEWELD_TRY(prepare_kernels<Tiles, 1, native_product>());
    }
    TILEWELD_TRY(packed_stack<T>::prepare(device_));
    TILEWELD_TRY(prepare_kernel(align_rows_portable<T>, device_));
    TILEWELD_TRY(prepare_kernel(begin_pass_portable<T>, device_));

    const bool can_chain =
        stack_.layers.size() > 1 && std::any_of(menu_.teams.begin(), menu_.teams.end(),
                                                [&](const team_shape& team) { return team.can_chain(device_); });
    arena sizes;
    packed_ = {sizes, stack_, menu_.parts, can_chain};
    result<buffer> made = buffer::allocate(sizes.bytes(), options_.allocator, stream);
    TILEWELD_TRY(made);
    memory_ = std::move(*made);
    arena places(memory_.data());
    packed_ = {places, stack_, menu_.parts, can_chain};
    return {};
  }

  status pack(const std::vector<gru_layer>& layers, cudaStream_t stream) {
    return packed_.pack(layers, stack_, options_, device_, stream);
  }

  const stack_shape& stack() const { return stack_; }
  const gru_options& options() const { return options_; }
  const device_facts& device() const { return device_; }
  std::size_t held_bytes() const { return memory_.bytes(); }

  /// For the whole card.
  std::vector<segment> plan(const gru_args<T>& args) const { return plan(args, menu_, device_); }

  /// For what `stream` may use, within `workspace_bytes`.
  result<std::vector<segment>> plan(const gru_args<T>& args, cudaStream_t stream) const {
    const result<std::optional<device_facts>> partition = partition_of(stream, device_);
    TILEWELD_TRY(partition);
    const std::optional<device_facts>& share = *partition;
    if (!share) return plan(args);
    kernel_menu menu = menu_;
    TILEWELD_TRY(count_teams(menu, *share, stream));
    std::vector<segment> segments = plan(args, menu, *share);
    return carve(nullptr, args, segments).bytes <= workspace_bytes(args) ? segments : plan(args, grid_alone(), *share);
  }

  /// It also covers the grid kernel, which runs in any share of the card and needs the same in each.
  std::size_t workspace_bytes(const gru_args<T>& args) const {
    return greatest(carve(nullptr, args, plan(args)).bytes,
                    carve(nullptr, args, plan(args, grid_alone(), device_)).bytes);
  }

  bool takes_step_kernel(const gru_args<T>& args) const {
    return is_single_step<T>(stack_, menu_, args.x.extent(0), args.x.extent(1), device_);
  }

  scratch<T> carve(void* workspace, const gru_args<T>& args, const std::vector<segment>& segments) const {
    return {workspace, stack_, segments, args.x.extent(0), batch_of(args)};
  }

  status run(const gru_args<T>& args, const std::vector<segment>& segments, void* workspace,
             cudaStream_t stream) const {
    const call job{args, carve(workspace, args, segments), stream};
    if constexpr (!std::is_same_v<T, double>) {
      if (takes_step_kernel(args)) return stepper_.run(stack_, packed_, args, job.memory, device_, stream);
    }
    view<const T, 3> x = args.x;
    for (std::size_t i = 0; i < segments.size(); ++i) {
      const view<T, 3> stored = rows_in(job.memory.sequences[i % 2], x.extent(0), x.extent(1),
                                        segments[i].directions * stack_.hidden, job.memory.sequence_pitch);
      const bool is_last = i + 1 == segments.size();
      TILEWELD_TRY(run_segment(job, segments[i], x,
                               is_last ? output_of(args, stack_.hidden) : split_directions(stored, stack_.hidden)));
      x = stored;
    }
    return {};
  }

 private:
  struct call {
    const gru_args<T>& args;
    scratch<T> memory;
    cudaStream_t stream;
  };

  static int batch_of(const gru_args<T>& args) { return static_cast<int>(args.x.extent(1)); }

  /// A call without samples has no segments.
  std::vector<segment> plan(const gru_args<T>& args, const kernel_menu& menu, const device_facts& device) const {
    if (batch_of(args) == 0) return {};
    return plan_segments<T>(stack_, menu, batch_of(args), device);
  }

  kernel_menu grid_alone() const {
    kernel_menu menu;
    menu.parts = menu_.parts;
    return menu;
  }

  status count_teams(kernel_menu& menu, const device_facts& device, cudaStream_t stream) const {
    for (team_shape& team : menu.teams) {
      const launch_shape shape{{}, team.threads(), team.memory(false).bytes, team.blocks};
      const result<int> blocks = resident_blocks(resident_of(team), shape, device, stream);
      TILEWELD_TRY(blocks);
      team.at_once = *blocks / team.blocks;
    }
    return {};
  }

  static view<T, 3> rows_in(T* data, index_t steps, index_t batch, index_t width, index_t pitch) {
    return {data, {steps, batch, width}, {batch * pitch, pitch, 1}};
  }

  template <class Tiles, int Parts, class Product>
  status prepare_kernels() {
    constexpr bool automatic = std::is_same_v<Tiles, automatic_tiles>;
    menu_.parts = Parts;
    menu_.fixed = !automatic;
    const result<Product> projector = Product::create(device_);
    TILEWELD_TRY(projector);
    product_.template emplace<Parts - 1>(*projector);
    grid_ = grid_kernel_portable<T, Parts>;
    TILEWELD_TRY(prepare_kernel(grid_, device_));

    if constexpr (!std::is_same_v<T, double>) {
      if (options_.reset_before) return {};
      if constexpr (automatic || std::is_base_of_v<gru_wide_tiles, Tiles>) {
        wide_ = {wide_kernel<T, Parts, 1>};
        if constexpr (Parts == 1) wide_.push_back(wide_kernel<T, Parts, 2>);
        menu_.wide = device_.hopper;
        for (const wide_function kernel : wide_) TILEWELD_TRY(menu_.wide ? prepare_kernel(kernel, device_) : status());
      }
      std::vector<resident_shape> shapes;
      if constexpr (automatic) {
        menu_.step = true;
        TILEWELD_TRY(stepper_.template prepare<Parts>(device_));
        offer<Parts, 64, 1>(shapes);
        offer<Parts, 128, 1>(shapes);
        offer<Parts, 128, 2>(shapes);
        offer<Parts, 256, 4>(shapes);
        offer<Parts, 256, 2>(shapes);
        offer<Parts, 384, 2 * Parts>(shapes);
        offer<Parts, 512, 4>(shapes);
        if constexpr (Parts == 1) {
          offer<Parts, 512, 2>(shapes);
          offer<Parts, 768, 2>(shapes);
        }
      } else if constexpr (std::is_base_of_v<gru_resident_tiles, Tiles>) {
        offer<Parts, Tiles::max_hidden, Tiles::splits>(shapes);
      }
      menu_.teams = possible_teams(shapes, stack_.hidden, device_);
      for (const team_shape& team : menu_.teams) TILEWELD_TRY(prepare_kernel(resident_of(team), device_));
      TILEWELD_TRY(count_teams(menu_, device_, nullptr));
    }
    return {};
  }

  template <int Parts, int Width, int Splits>
  void offer(std::vector<resident_shape>& shapes) {
    static_assert(Splits == 1 || Splits == 2 || Splits == 4, "gru_resident_tiles::splits is 1, 2 or 4");
    static_assert(
        Width > 0 && Width % (2 * fragment_depth * Splits) == 0 && Width <= (Splits == 1 ? 128 : 768),
        "gru_resident_tiles::max_hidden is a multiple of 32 splits, up to 128 for one split and 768 for more");
    constexpr int depth = Width / fragment_depth / Splits;
    shapes.push_back({depth, Splits, Parts, sizeof(T)});
    if constexpr (Splits == 1) {
      resident_.push_back(resident_kernel<T, Parts, depth>);
    } else {
      resident_.push_back(cluster_kernel<T, Parts, depth, Splits>);
    }
  }

  resident_function resident_of(const team_shape& team) const {
    return resident_[static_cast<std::size_t>(team.kernel)];
  }

  /// Takes each chunk of steps through all of a segment's layers before the next.
  status run_segment(const call& job, const segment& part, const view<const T, 3>& x, const view<T, 4>& y) const {
    const index_t steps = x.extent(0);
    const int batch = batch_of(job.args);
    const view<sum_t<T>, 3> carried(job.memory.carried, stack_.cells, batch, stack_.hidden);
    const index_t chunks = greatest<index_t>(ceil_div(steps, part.chunk_steps), 1);
    for (index_t chunk = 0, done = 0; chunk < chunks; ++chunk) {
      const index_t count = ceil_div(steps - done, chunks - chunk);
      const view<T, 3> between = rows_in(job.memory.inputs, count, batch, stack_.hidden, row_pitch<T>(stack_.hidden));
      for (int first = 0; first < part.layers; first += part.pass_layers()) {
        const layer_shape& layer = stack_.layers[static_cast<std::size_t>(part.first_layer + first)];
        const auto rows_of = [&](const auto& state) {
          return state.present() ? state.slice(0, layer.first_cell, part.pass_cells()) : state;
        };
        pass<T> work = make_pass(job, part, layer, static_cast<int>(count));
        work.final_state = rows_of(chunk + 1 == chunks ? job.args.final_state : any_mutable_view<3>(carried));
        for (int direction = 0; direction < part.directions && count > 0; ++direction) {
          sweep<T>& walk = work.sweeps[direction];
          walk.reverse = layer.reverse || direction == 1;
          walk.begin = walk.reverse ? steps - done - count : done;
          if (first + part.pass_layers() < part.layers) {
            walk.y = between;
          } else if (y.present()) {
            walk.y = y.select(2, direction).slice(0, walk.begin, count);
          }
          const view<const T, 3> rows = first == 0 ? x.slice(0, walk.begin, count) : view<const T, 3>(between);
          TILEWELD_TRY(project(job, rows, layer.first_cell + direction, work.projection(direction, 0, 0)));
        }
        TILEWELD_TRY(
            recur(work, part, rows_of(chunk == 0 ? job.args.initial_state : any_view<3>(carried)), job.stream));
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
    work.hidden = stack_.hidden;
    work.batch = batch_of(job.args);
    work.steps = steps;
    work.projections = job.memory.projections;
    work.states = job.memory.states;
    work.state_scales = job.memory.state_scales;
    work.operands = job.memory.operands;
    work.lengths = job.args.lengths;
    work.counters = job.memory.counters;
    return work;
  }

  /// W_ih x for a chunk, as one matrix product.
  status project(const call& job, view<const T, 3> x, int cell, T* to) const {
    const index_t steps = x.extent(0);
    const index_t batch = x.extent(1);
    if (!fits_tma(x)) {
      const index_t pitch = row_pitch<T>(x.extent(2));
      TILEWELD_TRY(launch(align_rows_portable<T>,
                          elementwise_shape(steps * batch * pitch / tile::vector_length<T>, device_), device_,
                          job.stream, x, job.memory.inputs, pitch));
      x = rows_in(job.memory.inputs, steps, batch, x.extent(2), pitch);
    }
    const view<const T, 2> weights = packed_.projection(cell);
    const index_t width = weights.extent(0);
    product_args<T, T> operands;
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
    if (const auto* native = std::get_if<0>(&product_)) return native->run(operands, {}, job.stream);
    return std::get_if<1>(&product_)->run(operands, {}, job.stream);
  }

  status recur(const pass<T>& work, const segment& part, const any_view<3>& initial_state, cudaStream_t stream) const {
    launch_shape shape = elementwise_shape(work.row_of(work.cells, 0) * begin_threads, device_);
    shape.overlap_previous = device_.hopper;
    TILEWELD_TRY(launch(begin_pass_portable<T>, shape, device_, stream, work, initial_state,
                        counters_of(part, work.batch), menu_.parts));

    const kernel_choice& choice = part.choice;
    if (choice.kind == kernel_kind::resident) {
      const team_shape& team = choice.team;
      const index_t teams = index_t{ceil_div(work.batch, choice.samples)} * work.cells;
      const team_memory memory = team.memory(choice.chained);
      shape = {dim3(static_cast<unsigned>(teams * team.blocks)), team.threads(), memory.bytes, team.blocks};
      shape.overlap_previous = device_.hopper;
      return launch(resident_of(team), shape, device_, stream, work, {team.tiles, team.blocks, choice.samples, memory});
    }
    if (choice.kind == kernel_kind::wide) {
      const wide_shape& wide = choice.wide;
      shape = {dim3(static_cast<unsigned>(work.cells * wide.teams * wide.blocks)), wide_threads, wide.shared_bytes};
      shape.cooperative = true;
      return launch(wide_[static_cast<std::size_t>(wide.tiles - 1)], shape, device_, stream, work, wide);
    }
    grid_shape grid = choice.grid;
    if (std::is_same_v<T, double>) grid.cached_bytes = 0;
    shape = {dim3(static_cast<unsigned>(grid.blocks)), block_threads, grid_partial_bytes + grid.cached_bytes};
    shape.cooperative = true;
    return launch(grid_, shape, device_, stream, work, grid, options_.reset_before);
  }

  stack_shape stack_;
  gru_options options_;
  device_facts device_;
  kernel_menu menu_;
  std::variant<native_product, split_product> product_;
  std::vector<resident_function> resident_;
  std::vector<wide_function> wide_;  // by the tiles of a block
  stepper<T> stepper_;
  void (*grid_)(pass<T>, grid_shape, bool) = nullptr;
  buffer memory_;
  packed_stack<T> packed_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
