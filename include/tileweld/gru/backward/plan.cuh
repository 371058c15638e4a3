// Which layers go backwards together, and how the blocks share them. It runs without a GPU.
#pragma once

#include <tileweld/core/bounded_vector.cuh>
#include <tileweld/gru/kernels/geometry.cuh>
#include <tileweld/training/plan.cuh>

#include <cmath>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

inline constexpr int most_cells = 8;  // of a launch

/// A unit leaves a gradient for each gate's W_ih x, and one for W_hn h. Between launches it keeps their sums, which are
/// the biases' gradients, and the gradient of its state.
inline constexpr int recurrent_new = gates;
inline constexpr int gradient_kinds = gates + 1;
inline constexpr int carried_state = gradient_kinds;
inline constexpr int carried_kinds = gradient_kinds + 1;

/// In units of the padded H: W_hn h, and then the gates in the weights' order. So the first three places are the
/// gradient of W_hh h, and the last three that of W_ih x.
TILEWELD_HOST_DEVICE constexpr int gradient_place(gru_gate_order order, int kind) {
  return kind == recurrent_new ? 0 : 1 + stored_gate(order, kind);
}

/// What a step of a sample is: past its length, one that starts from the state before it, or one that is reset.
enum step_mark : std::uint8_t { padding_step, plain_step, reset_step };

/// The matrices' gradients of __half multiply in __half, under a scale.
template <class T>
inline constexpr bool narrows_gradients = std::is_same_v<T, __half>;

/// A task of the grid kernel is this many units of this many samples, a thread for each.
inline constexpr int task_units = training::warp_outputs;
inline constexpr int task_samples = training::group_samples;
inline constexpr int task_threads = task_units * task_samples;

/// Each tile of units of each cell is cut into `shares` of the groups of samples, and the blocks take those in turn.
struct recurrence_shape {
  recurrence_shape(int hidden, int batch, int cells, int element_bytes, const device_facts& device)
      : tiles(padded_hidden(hidden) / task_units),
        groups(ceil_div(batch, task_samples)),
        shares(clamped(device.multiprocessors / (cells * tiles), 1, groups)),
        items(cells * tiles * shares),
        blocks(least(items, device.multiprocessors)) {
    constexpr int static_bytes = 20 << 10;
    const int bytes = task_units * gates * padded_hidden(hidden) * element_bytes;
    if (items == blocks && bytes + static_bytes <= device.shared_bytes) cached_bytes = bytes;
  }

  int tiles;
  int groups;
  int shares;
  int items;
  int blocks;
  int cached_bytes = 0;  // of the weights in shared memory, where a block has one item and they fit
};

/// A block of the team kernel has as many warps that walk as warps that multiply. It counts units in bands.
inline constexpr int team_threads = 2 * block_threads;
inline constexpr int band_units = warp_size;
inline constexpr int band_tiles = band_units / tile_units;
inline constexpr int band_depths = gates * band_units / fragment_depth;

/// Packed W_hh is fragments ordered [band of columns][band of rows][depth][part][tile][lane].
TILEWELD_HOST_DEVICE constexpr int band_fragments(int parts) { return band_depths * parts * band_tiles * warp_size; }
TILEWELD_HOST_DEVICE constexpr int matrix_fragments(int parts, int padded) {
  return padded / band_units * (padded / band_units) * band_fragments(parts);
}

/// The compile-time shape of the team kernel, and where its arrays start in shared memory. A slice is `units` bands,
/// which share a scale. A lone block has up to four slices, and each block of a cluster has one.
struct team_form {
  int parts;
  int units;  // of a lane that walks
  int tiles;  // of columns, of a warp that multiplies
  bool is_cluster;
  bool is_hopper;  // where the warps that multiply get some of the others' registers

  static constexpr int unscales = 128;
  static constexpr int sink = 256;
  static constexpr int operands = sink + block_threads * static_cast<int>(sizeof(float));
  static constexpr int chunk_bytes = group_samples * band_units * half_bytes;
  static constexpr int box_bytes = group_samples * band_units * static_cast<int>(sizeof(float));

  TILEWELD_HOST_DEVICE constexpr int widest() const { return (is_cluster ? block_warps : 2) * tiles * tile_units; }
  TILEWELD_HOST_DEVICE constexpr int most_slices() const { return widest() / (units * band_units); }
  TILEWELD_HOST_DEVICE constexpr int block_bands() const { return is_cluster ? units : most_slices(); }
  TILEWELD_HOST_DEVICE constexpr int depth() const { return units * band_depths; }

  TILEWELD_HOST_DEVICE constexpr int walking_registers() const { return !is_hopper ? 128 : units == 1 ? 80 : 104; }
  TILEWELD_HOST_DEVICE constexpr int multiplying_registers() const { return 256 - walking_registers(); }

  /// How many depths of weights fit in registers beside the sums and the operands.
  TILEWELD_HOST_DEVICE constexpr int held() const {
    const int of_depth = 4 * tiles * parts;
    return least(depth(), (multiplying_registers() - of_depth - 16 - 8 * parts) / of_depth);
  }

  TILEWELD_HOST_DEVICE constexpr int turns() const { return is_cluster ? 2 : 1; }
  TILEWELD_HOST_DEVICE constexpr int operand_bytes() const { return block_bands() * gates * parts * chunk_bytes; }
  TILEWELD_HOST_DEVICE constexpr int inbox_bytes() const { return most_slices() * block_bands() * box_bytes; }
  TILEWELD_HOST_DEVICE constexpr int inboxes() const { return operands + turns() * operand_bytes(); }
  TILEWELD_HOST_DEVICE constexpr int parking() const { return inboxes() + turns() * inbox_bytes(); }
};

/// Cycles of the team kernel's step, as bench/refit fitted them on an H200. A product is one `mma` of the busiest
/// tensor core, and a partial sum is one that a block of a cluster receives.
struct costs {
  double lone_step = 365;
  double cluster_step = 304;
  double product = 9.75;
  double walking_warp = 27;
  double partial_sum = 0.162;
};

/// One way to spread a cell over a team of blocks.
struct team_kind {
  team_form form{};
  int slices = 0;
  int warps = 0;    // that multiply
  int at_once = 0;  // the teams that the card holds

  team_kind() = default;
  team_kind(const team_form& chosen, int hidden)
      : form(chosen),
        slices(ceil_div(hidden, form.units * band_units)),
        warps((form.is_cluster ? 1 : slices) * ceil_div(hidden, form.tiles * tile_units)) {}

  int blocks() const { return form.is_cluster ? slices : 1; }
  int most_samples() const { return form.is_cluster ? block_warps : block_warps / slices; }
  int bytes() const {
    return form.parking() + warps * (form.depth() - form.held()) * form.parts * form.tiles * fragment_bytes;
  }

  /// Of one step of `cells` cells. Only their order matters.
  double cycles(int hidden, int batch, index_t cells, int samples, const costs& cost = {}) const {
    const int products = ceil_div(warps, 4) * form.depth() * form.tiles * (2 * form.parts - 1);
    const double rest = form.is_cluster ? cost.cluster_step + (cost.walking_warp + cost.partial_sum * hidden) * samples
                                        : cost.lone_step + cost.walking_warp * slices * samples;
    return static_cast<double>(ceil_div(cells * ceil_div(batch, samples), at_once)) * (cost.product * products + rest);
  }
};

using team_menu = bounded_vector<team_kind, 2>;

/// Layers that go backwards together. Several make a wavefront: each launch takes a chunk of steps of each, one chunk
/// behind the layer above, and one batched GEMM then hands those chunks' gradients down.
struct front {
  int first_layer = 0;
  int layers = 1;
  int chunk_steps = 1;
  int team = -1;    // in the menu, or none for the grid kernel
  int samples = 0;  // of each team
};

/// A launch of the recurrence and its GEMM take as long as this many steps. At H = 256 on an H200, a launch of 64
/// steps takes 40 us, and its GEMM 10.
inline constexpr int launch_steps = 30;

/// The steps of a chunk, where `layers` layers go together. Short chunks fill a wavefront sooner, and take more
/// launches. A shorter last one takes GEMMs of its own, so a number nearby that divides the steps is better.
inline int choose_chunk(int steps, int layers) {
  constexpr int longest = 4096;  // a thread sums a chunk's gradients in float
  const double ideal = layers == 1 ? longest : std::sqrt(1.0 * steps * launch_steps / (layers - 1));
  const int chunks = greatest(ceil_div(steps, clamped(static_cast<int>(ideal), 1, longest)), 1);
  for (int off = 0; layers > 1 && off <= chunks / 4; ++off) {
    if (steps % (chunks + off) == 0) return greatest(steps / (chunks + off), 1);
    if (steps % (chunks - off) == 0) return steps / (chunks - off);
  }
  return greatest(ceil_div(steps, chunks), 1);
}

/// The front whose top layer is the one before `end_layer`.
inline front choose_front(const stack_shape& stack, int end_layer, int steps, int batch, const team_menu& menu,
                          const device_facts& device) {
  const auto layer = [&](int below) { return stack.layer(end_layer - 1 - below); };
  int alike = 1;
  while (alike < end_layer && layer(0).directions == 1 && layer(alike).directions == 1 &&
         layer(alike).reverse == layer(0).reverse)
    ++alike;

  front best;
  double fewest = HUGE_VAL;
  for (int layers = 1; layers <= least(alike, most_cells); ++layers) {
    const int chunk_steps = choose_chunk(steps, layers);
    const int chunks = greatest(ceil_div(steps, chunk_steps), 1);
    const index_t cells = index_t{layers} * layer(0).directions;
    const auto consider = [&](int team, int samples, double step) {
      const double cycles = ceil_div(alike, layers) * (chunks + layers - 1.0) * (chunk_steps + launch_steps) * step;
      if (cycles < fewest) best = {end_layer - layers, layers, chunk_steps, team, samples}, fewest = cycles;
    };
    for (int team = 0; team < static_cast<int>(menu.size()); ++team) {
      const team_kind& kind = menu[static_cast<std::size_t>(team)];
      for (int samples = 1; samples <= kind.most_samples(); ++samples)
        consider(team, samples, kind.cycles(stack.hidden, batch, cells, samples));
    }
    const index_t tasks = cells * ceil_div(stack.hidden, task_units) * ceil_div(batch, task_samples);
    // The grid kernel is never compared with a team, so its unit is a wave.
    if (menu.size() == 0) consider(-1, 0, static_cast<double>(ceil_div(tasks, device.multiprocessors)));
  }
  return best;
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
