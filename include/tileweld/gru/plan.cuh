// Which kernels a call takes, how it is cut into launches, and the scratch that they need. It runs without a GPU.
#pragma once

#include <tileweld/core/bounded_vector.cuh>
#include <tileweld/gru/kernels/costs.cuh>

#include <algorithm>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The scratch for one chunk of steps. With the states, a stack in one direction stays under 256 MB.
inline constexpr index_t chunk_budget_bytes = index_t{216} << 20;
inline constexpr index_t max_chunk_steps = step_word::max_end;

enum class kernel_kind { resident, wide, grid, tiny };

/// How a run of cells is launched.
struct kernel_choice {
  kernel_kind kind = kernel_kind::grid;
  bool chained = false;
  // Of the resident and cluster kernels:
  team_shape team = {};
  int samples = 0;  // of each team
  // Of the wide kernel:
  wide_shape wide = {};
  // Of the grid kernel:
  grid_shape grid = {};

  /// In every step.
  bool reloads_weights() const { return kind == kernel_kind::grid && grid.tasks > grid.blocks; }
};

/// The kernels that an operator was compiled with.
struct kernel_menu {
  static constexpr int most_kernels = 9;  // that keep W_hh in registers

  bounded_vector<team_shape, most_kernels * block_warps / 2> teams;
  bool wide = false;
  bool step = false;
  bool tiny = false;
  bool grid_chains = false;
  bool reset_before = false;
  bool fixed = false;  // take the kernel wherever it can run, fastest or not
  int parts = 1;
  bool single_layers = false;  // a segment is one layer, so that the caller can step in between

  /// Adds the teams of a kernel that can hold H units without multiplying mostly zeros, where the kernels come
  /// narrowest first. `at_once` is left for the occupancy API.
  void offer(int index, const resident_shape& shape, int hidden, const device_facts& device) {
    const int tiles = tile_count(hidden);
    if (shape.width() < hidden || (shape.clustered() && !device.clusters)) return;
    if (teams.size() > 0 && shape.width() > 2 * teams[0].shape.width()) return;
    for (int block_tiles = 1; block_tiles <= least(tiles, block_warps / shape.splits); ++block_tiles) {
      const team_shape team{index, shape, block_tiles, ceil_div(tiles, block_tiles)};
      const bool fits = team.blocks <= largest_cluster && team.memory(false).bytes <= device.shared_bytes;
      if (fits && (team.blocks > 1) == shape.clustered()) teams.push_back(team);
    }
  }

  /// The most that a block of the wide kernel can take.
  int wide_tiles(const device_facts& device) const { return !wide ? 0 : device.hopper && parts == 1 ? 2 : 1; }

  /// Whether some batch could take two layers as a wavefront.
  bool can_chain(int hidden, const device_facts& device) const {
    bool can = grid_chains && 2 * tile_count(hidden) <= device.multiprocessors;
    for (int tiles = 1; tiles <= wide_tiles(device); ++tiles)
      can = can || shape_wide(hidden, 1, 2, parts, tiles, true, device).teams > 0;
    return can ||
           std::any_of(teams.begin(), teams.end(), [&](const team_shape& team) { return team.can_chain(device); });
  }

  /// The kernels that run in any share of the card, and need the same workspace in each.
  kernel_menu for_any_share() const {
    return {{}, false, step, tiny, false, reset_before, false, parts, single_layers};
  }
};

/// What a choice is made for: `layers` layers of `directions` cells each.
struct recurrence {
  int hidden;
  int batch;
  int layers;
  int directions;

  /// Blocks that share a multiprocessor take turns on its tensor cores, which is little better than two waves.
  index_t waves(const team_shape& team, int samples, bool chained, const device_facts& device) const {
    return ceil_div(index_t{ceil_div(batch, samples)} * (chained ? layers : directions),
                    least(team.at_once, device.multiprocessors));
  }

  /// Of one step of all the cells, without the first layer's projection.
  double cycles(const kernel_choice& choice, int parts, const device_facts& device, const costs& cost = {}) const {
    const double launch = choice.kind == kernel_kind::grid
                              ? step_cycles(choice.grid, hidden, parts, choice.chained, cost)
                          : choice.kind == kernel_kind::wide
                              ? step_cycles(choice.wide, parts, choice.chained, cost)
                              : static_cast<double>(waves(choice.team, choice.samples, choice.chained, device)) *
                                    step_cycles(choice.team, hidden, choice.samples, choice.chained, cost);
    return choice.chained ? launch
                          : layers * launch + (layers - 1) * projection_cycles(hidden, batch, parts, device, cost);
  }
};

/// The fastest way to run it.
inline kernel_choice choose_kernel(const kernel_menu& menu, const recurrence& work, const device_facts& device) {
  kernel_choice best;
  best.grid = choose_grid(work.hidden, work.batch, work.directions, menu.reset_before, device);
  double fewest = work.cycles(best, menu.parts, device);
  const auto consider = [&](const kernel_choice& other) {
    const double cycles = work.cycles(other, menu.parts, device);
    if (cycles < fewest || (menu.fixed && best.kind == kernel_kind::grid)) best = other, fewest = cycles;
  };

  if (menu.grid_chains && work.layers > 1) {
    const kernel_choice chain{
        kernel_kind::grid, true, {}, 0, {}, choose_grid(work.hidden, work.batch, work.layers, false, device)};
    if (chain.grid.tasks == chain.grid.blocks) consider(chain);
  }

  for (int tiles = 1; tiles <= menu.wide_tiles(device); ++tiles) {
    for (const bool chained : {false, true}) {
      // A single group is faster on the grid kernel's wavefront.
      if (chained && (work.layers == 1 || work.batch <= group_samples)) continue;
      const int cells = chained ? work.layers : work.directions;
      const wide_shape wide = shape_wide(work.hidden, work.batch, cells, menu.parts, tiles, chained, device);
      if (wide.teams > 0) consider({kernel_kind::wide, chained, {}, 0, wide});
    }
  }

  for (const team_shape& team : menu.teams) {
    for (const bool chained : {false, true}) {
      if (team.at_once == 0 || (chained && (work.layers == 1 || !team.can_chain(device)))) continue;
      // The fewest samples to a team that take no more waves.
      const auto waves = [&](int samples) { return work.waves(team, samples, chained, device); };
      int samples = least(work.batch, group_samples);
      while (samples > 1 && waves(samples - 1) == waves(samples)) --samples;
      consider({kernel_kind::resident, chained, team, samples});
    }
  }
  return best;
}

/// Layers that go through the sequence together, chunk by chunk: a run of layers in one direction, or one
/// bidirectional layer. The whole sequence is stored only between segments.
struct segment {
  int first_layer = 0;
  int layers = 1;
  int directions = 1;
  kernel_choice choice;
  index_t chunk_steps = 1;   // at most
  bool takes_turns = false;  // between the directions, whose weights do not fit the card together

  /// The layers, the directions and the cells of each launch.
  int pass_layers() const { return choice.chained ? layers : 1; }
  int pass_directions() const { return takes_turns ? 1 : directions; }
  int pass_cells() const { return pass_layers() * pass_directions(); }
  bool is_tiny() const { return choice.kind == kernel_kind::tiny; }
  int end_layer() const { return first_layer + layers; }
};

template <class T>
constexpr index_t row_pitch(index_t width) {
  return round_up(width, 16 / static_cast<int>(sizeof(T)));
}

/// What the grid kernel's blocks hand to each other in a pass. Double needs none.
template <class T>
index_t mail_bytes(const segment& part, int hidden, int parts, index_t steps) {
  if (part.choice.kind != kernel_kind::grid || std::is_same_v<T, double>) return 0;
  const grid_shape& grid = part.choice.grid;
  return part.pass_cells() * (steps * grid.turns_per_step() + 1) * grid.turn_bytes(hidden, parts);
}

/// Elements of scratch for one step of one sample.
template <class T>
struct step_sizes {
  index_t projections;
  index_t aligned_input;  // a copy of x, should its rows not suit TMA
  index_t between;        // one layer's output for the next one of the segment

  step_sizes(const stack_shape& stack, const segment& part)
      : projections(part.is_tiny() ? 0 : index_t{part.pass_cells()} * gates * padded_hidden(stack.hidden)),
        aligned_input(part.first_layer == 0 && !part.is_tiny() ? row_pitch<T>(stack.inputs()) : 0),
        between(part.pass_layers() < part.layers ? row_pitch<T>(stack.hidden) : 0) {}

  /// The two kinds of input are never needed at the same time.
  index_t inputs() const { return greatest(aligned_input, between); }
  index_t bytes() const { return (projections + inputs()) * static_cast<index_t>(sizeof(T)); }
};

/// A call's segments, each worked out when it is asked for.
template <class T>
struct plan {
  const stack_shape& stack;
  const kernel_menu& menu;
  const device_facts& device;
  int batch;  // at least 1

  segment segment_from(int first_layer) const {
    const auto first = stack.layers.begin() + first_layer;
    const auto differs = [&](const layer_shape& layer) {
      return menu.single_layers || first->directions == 2 || layer.directions == 2 || layer.reverse != first->reverse;
    };
    const auto layers = static_cast<int>(std::find_if(first + 1, stack.layers.end(), differs) - first);
    segment part{first_layer, layers, first->directions, {kernel_kind::tiny}};
    if (!menu.tiny || first->inputs > tiny_inputs)
      part.choice = choose_kernel(menu, {stack.hidden, batch, layers, first->directions}, device);
    if (menu.wide && part.directions == 2 && part.choice.reloads_weights()) {
      const kernel_choice alone = choose_kernel(menu, {stack.hidden, batch, layers, 1}, device);
      if (!alone.reloads_weights()) part.choice = alone, part.takes_turns = true;
    }
    const auto mail = [&](index_t steps) { return mail_bytes<T>(part, stack.hidden, menu.parts, steps); };
    const index_t step_bytes = batch * step_sizes<T>(stack, part).bytes() + mail(1) - mail(0);
    part.chunk_steps = clamped<index_t>(chunk_budget_bytes / greatest<index_t>(step_bytes, 1), 1, max_chunk_steps);
    return part;
  }

  bool is_last(const segment& part) const { return part.end_layer() == static_cast<int>(stack.layers.size()); }

  /// Up to the first failure of `body(segment)`.
  template <class Body>
  status for_each_segment(const Body& body) const {
    for (segment part = segment_from(0);; part = segment_from(part.end_layer())) {
      TILEWELD_TRY(body(part));
      if (is_last(part)) return {};
    }
  }
};

/// The most samples with which a call of one step skips the recurrent kernels: for the step kernel, or the large one.
struct step_limits {
  index_t in_kernel = 0;
  index_t in_large = 0;

  /// The large one is faster once the other needs more than a wave of single tiles. It takes no state of 16 bits, which
  /// would have to be rounded without a scale: there the recurrent kernels take over, past 2^30 products in a layer,
  /// unless it is too wide for the card to hold.
  step_limits(const stack_shape& stack, const kernel_menu& menu, bool is_float, const device_facts& device) {
    if (!menu.step || (menu.tiny && stack.inputs() <= tiny_inputs)) return;
    constexpr index_t most_products = index_t{1} << 30;
    const index_t padded = padded_hidden(stack.hidden);
    const index_t indexed = (index_t{1} << 31) / padded;
    const index_t products = menu.parts * gates * padded * (padded + greatest<index_t>(stack.inputs(), padded));
    const index_t in_one_wave =
        index_t{device.multiprocessors} * step_shape::many_groups * group_samples / tile_count(stack.hidden);
    const index_t in_16_bits = tile_count(stack.hidden) > device.multiprocessors ? indexed : most_products / products;
    in_kernel = !device.hopper ? indexed : is_float ? in_one_wave : in_16_bits;
    in_large = device.hopper && is_float ? indexed : 0;
  }
};

template <class T>
struct step_scratch {
  view<float, 3> state;
  T* inputs;
  T* outputs[2];  // of the layers, in turn
  std::size_t bytes;

  step_scratch(void* base, const stack_shape& stack, index_t batch) {
    arena memory(base);
    const index_t pitch = row_pitch<float>(stack.hidden);
    state = {memory.take<float>(stack.cells * batch * pitch), stack.cells, batch, pitch};
    inputs = memory.take<T>(batch * row_pitch<T>(greatest(stack.inputs(), 2 * stack.hidden)));
    for (T*& each : outputs) each = memory.take<T>(batch * 2 * stack.hidden);
    bytes = memory.bytes();
  }
};

/// The kernel for double has one counter, and the wide kernel one for each group.
inline index_t counters_of(const segment& part, int batch) {
  if (part.choice.kind == kernel_kind::wide) {
    return index_t{part.pass_cells()} * part.choice.wide.groups * counter_pitch;
  }
  if (!part.choice.chained || part.choice.kind == kernel_kind::grid) return 1;
  return (1 + index_t{ceil_div(batch, part.choice.samples)} * part.layers * part.choice.team.blocks) * block_counters;
}

/// One routine both sizes and carves the workspace.
template <class T>
struct scratch {
  T* sequences[2];  // between segments, taken in turn
  T* projections;
  T* inputs;
  sum_t<T>* carried;  // every cell's state between chunks
  sum_t<T>* states;
  float* state_scales;
  rescue_list rescue;
  unsigned char* operands;
  step_word* words;
  unsigned* counters;
  index_t sequence_pitch = 0;
  std::size_t bytes;

  scratch(void* base, const plan<T>& call, index_t steps) {
    const stack_shape& stack = call.stack;
    const int batch = call.batch;
    const index_t padded = padded_hidden(stack.hidden);
    index_t projection_size = 0;
    index_t input_size = 0;
    index_t state_rows = 0;
    index_t pass_rows = 0;
    index_t word_count = 0;
    index_t operand_size = 0;
    index_t counter_count = 0;
    int stored_sequences = 0;
    static_cast<void>(call.for_each_segment([&](const segment& part) {
      const step_sizes<T> sizes(stack, part);
      const index_t rows = least(steps, part.chunk_steps) * batch;
      const index_t copies = part.choice.kind == kernel_kind::grid ? 3 : 1;
      const index_t cell_rows = part.is_tiny() ? 0 : index_t{part.pass_cells()} * batch;
      projection_size = greatest(projection_size, rows * sizes.projections);
      input_size = greatest(input_size, rows * sizes.inputs());
      state_rows = greatest(state_rows, copies * cell_rows);
      pass_rows = greatest(pass_rows, cell_rows);
      word_count = greatest(word_count, words_for(rows / batch) * cell_rows);
      counter_count = greatest(counter_count, counters_of(part, batch));
      const wide_shape& wide = part.choice.wide;
      operand_size = greatest(operand_size, index_t{2} * part.pass_cells() * wide.groups * wide.image_bytes());
      operand_size = greatest(operand_size, mail_bytes<T>(part, stack.hidden, call.menu.parts, rows / batch));
      if (call.is_last(part)) return status();
      sequence_pitch = greatest(sequence_pitch, row_pitch<T>(part.directions * stack.hidden));
      ++stored_sequences;
      return status();
    }));

    arena memory(base);
    for (int i = 0; i < 2; ++i)
      sequences[i] = memory.take<T>(i < stored_sequences ? steps * batch * sequence_pitch : 0);
    projections = memory.take<T>(projection_size);
    inputs = memory.take<T>(input_size);
    carried = memory.take<sum_t<T>>(index_t{stack.cells} * batch * stack.hidden);
    states = memory.take<sum_t<T>>(state_rows * padded);
    state_scales = memory.take<float>(pass_rows);
    if (!std::is_same_v<T, double>) rescue = {memory.take<float>(pass_rows * padded), memory.take<bool>(pass_rows)};
    operands = memory.take<unsigned char>(operand_size);
    words = memory.take<step_word>(word_count);
    counters = memory.take<unsigned>(counter_count);
    bytes = memory.bytes();
  }
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
