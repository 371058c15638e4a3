// The kernels' tiles, and the choice of a kernel and a schedule for a call. All of it runs without a GPU.
//
// What changes the order of a sum, the packed layout and the pieces of the fp32 mode, is fixed by the weights' shape.
// The choices made here for a call therefore never change a bit of its result.
#pragma once

#include <tileweld/core/device.cuh>
#include <tileweld/dilated_conv/problem.cuh>
#include <tileweld/dilated_conv/schedule.cuh>

#include <cstdlib>
#include <limits>
#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

/// A team of four warps computes `rows() * pairing` time steps of `channels` output channels at a time.
struct tile_shape {
  bool hopper;
  bool split;  // the fp32 mode
  int channels;
  int products;    // of 64 rows each
  int pairing;     // 2 where a row holds two time steps; such a kernel takes `access::rows` alone
  int teams;       // in a block
  int slab_slots;  // of a team

  TILEWELD_HOST_DEVICE constexpr int rows() const { return 64 * products; }
  TILEWELD_HOST_DEVICE constexpr int columns() const { return channels * pairing; }
  TILEWELD_HOST_DEVICE constexpr int parts() const { return split ? 2 : pairing; }
  /// On Hopper every team has a second warpgroup, which loads for it.
  TILEWELD_HOST_DEVICE constexpr int threads() const { return teams * warpgroup_size * (hopper ? 2 : 1); }
};

inline constexpr int tile_count = 11;

TILEWELD_HOST_DEVICE constexpr tile_shape tile_at(int index) {
  constexpr tile_shape tiles[tile_count] = {
      // hopper, split, channels, products, pairing, teams, slab_slots
      {true, false, 32, 1, 2, 1, 3},   // for calls too small to fill the card; two launches fit on it at once
      {true, false, 32, 2, 2, 2, 3},   //
      {true, false, 32, 4, 1, 2, 3},   //
      {true, false, 64, 2, 1, 2, 5},   //
      {true, false, 128, 2, 1, 2, 4},  //
      {true, true, 32, 2, 1, 2, 3},    //
      {true, true, 64, 2, 1, 2, 3},    //
      {false, false, 32, 2, 1, 1, 1},  //
      {false, false, 64, 2, 1, 1, 1},  //
      {false, true, 32, 2, 1, 1, 1},   //
      {false, true, 64, 2, 1, 1, 1},   //
  };
  return tiles[index];
}

TILEWELD_HOST_DEVICE constexpr int narrow_portable_tile(bool split) {
  int index = 0;
  while (tile_at(index).hopper || tile_at(index).split != split) ++index;
  return index;
}

inline constexpr index_t max_tiles = index_t{1} << 30;
inline constexpr int max_piece_bytes = 24 * 1024;  // before a pairing kernel's one extra tap
inline constexpr int max_piece_slots = 16;
inline constexpr int max_slab_rows = 1024;  // a thread keeps one bit for each of its rows
inline constexpr int header_bytes = 1024;   // the Hopper kernel's barriers and bias
/// The epilogue's scratch is a block of 32 steps by 32 channels for each warp, readable along either axis.
inline constexpr int scratch_pitch = block_channels + 1;
inline constexpr int warp_scratch_floats = block_channels * scratch_pitch;
inline constexpr int team_scratch_bytes = 4 * warp_scratch_floats * static_cast<int>(sizeof(float));

TILEWELD_HOST_DEVICE constexpr int widest_tile(bool hopper, bool split) { return hopper && !split ? 128 : 64; }

/// `fixed_channels` is 0 for automatic tiles: the width that pads the outputs least, counting what narrow tiles cost.
inline filter_layout choose_layout(const layer_shape& shape, int element_bytes, bool split, bool hopper,
                                   int fixed_channels) {
  const int widest = widest_tile(hopper, split);
  const auto cost = [&](int width) { return ceil_div(shape.outputs, width) * (width + block_channels); };
  int channels = block_channels;
  for (int width = 2 * channels; width <= widest; width *= 2) {
    if (cost(width) < cost(channels)) channels = width;
  }
  if (fixed_channels != 0) channels = least(fixed_channels, widest);
  const bool pairs = hopper && !split && channels == block_channels;
  return {shape.inputs, shape.outputs, shape.taps, element_bytes, channels, split ? 2 : 1, pairs ? 1 : 0};
}

/// Which wide accesses a tensor's strides allow.
struct tensor_form {
  bool rows = true;
  bool columns = true;
  bool time_major = false;  // neighbouring steps are closer than neighbouring channels
};

template <class T>
tensor_form form_of(const view<T, 3>& tensor) {
  if (tensor.data() == nullptr) return {};
  constexpr auto length = static_cast<index_t>(vector_bytes / sizeof(T));
  constexpr index_t max_stride = std::numeric_limits<int>::max() / vector_bytes;
  const auto whole = [&](int axis) { return tensor.extent(axis) == 1 || tensor.stride(axis) % length == 0; };
  const bool aligned = is_aligned(tensor.data(), vector_bytes) && whole(0);
  return {aligned && tensor.stride(1) == 1 && tensor.extent(1) % length == 0 && whole(2) &&
              tensor.stride(2) >= 0 && tensor.stride(2) <= max_stride,
          aligned && tensor.stride(2) == 1 && whole(1), std::llabs(tensor.stride(2)) < std::llabs(tensor.stride(1))};
}

/// What the choice depends on.
struct call_shape {
  filter_layout layout;
  int dilation = 1;
  int left = 0;
  index_t batch = 0;
  int length = 0;  // of the output
  tensor_form input;
  tensor_form output;  // of the whole epilogue
};

template <class T>
call_shape shape_of(const layer_call<T>& call) {
  const auto is_clamp = [](const activation& f) {
    return f.kind == activation_kind::none || f.kind == activation_kind::relu;
  };
  const output_step<T>& own = call.steps[0];
  const bool simple = call.step_count == 1 && is_clamp(own.first) && is_clamp(own.last);
  const bool whole_vectors = call.output_length % static_cast<int>(vector_bytes / sizeof(T)) == 0;
  const tensor_form to = form_of(call.steps[call.step_count - 1].to);
  const tensor_form addend = form_of(own.addend);
  return {call.filter.layout,
          call.filter.dilation,
          call.left,
          call.x.extent(0),
          call.output_length,
          form_of(call.x),
          {simple && to.rows && addend.rows, simple && whole_vectors && to.columns && addend.columns, to.time_major}};
}

struct plan {
  int tile = 0;  // for `tile_at`
  schedule order;
  int blocks = 0;  // for each tile of output channels
  int shared_bytes = 0;
  double cost = std::numeric_limits<double>::infinity();  // roughly, in cycles; infinite if it does not fit
};

/// One way to cut a call. A run of 0 takes the steps in their own order, with a halo as long as the reach.
struct cut {
  int run;
  int piece_shifts;
  bool slab_for_each_piece;
};

/// Fills in the tiles and the accesses; false if there are too many tiles.
inline bool cut_time(schedule& order, const call_shape& call, const tile_shape& tile, int run) {
  const bool in_order = run == 0;
  const int period = in_order ? 1 : tile.pairing * call.dilation;
  const int width = in_order ? 1 : run;
  order.run = divisor(width);
  order.phases = in_order ? 1 : least(call.dilation, call.length);
  order.gap = period - width;
  order.shift_rows = in_order ? call.dilation : run;
  order.strips = divisor(ceil_div(order.phases, width));
  const int strip_rows = call.length / period * width + least(call.length % period, width);
  const index_t tiles_per_sample = index_t{ceil_div(strip_rows, tile.rows())} * order.strips.value();
  if (tiles_per_sample * call.batch > max_tiles) return false;
  order.tiles_per_sample = divisor(static_cast<int>(tiles_per_sample));
  order.tiles = static_cast<int>(tiles_per_sample * call.batch);

  const int vector_length = vector_bytes / call.layout.element_bytes;
  const bool aligned_runs = in_order || (run % 8 == 0 && call.dilation % 8 == 0);
  const auto best = [](const tensor_form& form, bool columns) {
    return form.rows ? access::rows : form.columns && columns ? access::columns : access::elements;
  };
  order.load = best(call.input, aligned_runs && (in_order || call.left % vector_length == 0));
  order.store = best(call.output, aligned_runs);
  order.lead_mask = order.load == access::columns && in_order ? vector_length - 1 : 0;
  return true;
}

/// The cycles that a multiprocessor spends on moving 64 bytes. Short runs waste parts of the memory's 32-byte sectors.
inline double row_cost(access mode, const tensor_form& form, int run, int element_bytes) {
  const double cost = mode == access::elements ? 4 : 1;
  return form.time_major && run != 0 ? cost * (1 + 32.0 / (run * element_bytes)) : cost;
}

inline plan evaluate(const call_shape& call, const device_facts& device, int tile_index, const cut& how) {
  const tile_shape tile = tile_at(tile_index);
  const filter_layout& layout = call.layout;
  plan made;
  made.tile = tile_index;
  schedule& order = made.order;
  if (!cut_time(order, call, tile, how.run)) return made;
  order.chunks = layout.chunks();
  order.shifts = layout.taps + tile.pairing - 1;
  order.piece_shifts = how.piece_shifts;
  order.slab_shifts = how.slab_for_each_piece ? how.piece_shifts : order.shifts;
  order.pieces_per_chunk = divisor(ceil_div(order.shifts, how.piece_shifts));
  const int halo = (order.slab_shifts - 1) / tile.pairing * order.shift_rows + order.lead_mask;
  order.slab_rows = round_up(tile.rows() + halo, 8);
  if (round_up(order.slab_rows, warp_size) * tile.pairing > max_slab_rows) return made;

  const int multiprocessors = greatest(device.multiprocessors / layout.channel_tiles(), 1);
  const int rounds = ceil_div(order.tiles, multiprocessors);
  const int slabs = order.chunks * ceil_div(order.shifts, order.slab_shifts);
  made.blocks = tile.hopper ? least(order.tiles, multiprocessors) : order.tiles;
  order.slab_bytes = tile.parts() * order.part_bytes();
  order.slab_slots = static_cast<int>(least<index_t>(tile.slab_slots, index_t{slabs} * ceil_div(rounds, tile.teams)));
  order.piece_bytes = (how.piece_shifts + tile.pairing - 1) * layout.tap_bytes();
  order.scratch_bytes = order.store == access::rows ? 0 : tile.teams * team_scratch_bytes;
  const int fixed_bytes =
      (tile.hopper ? header_bytes : 0) + tile.teams * order.slab_slots * order.slab_bytes + order.scratch_bytes;
  const int room = ((tile.hopper ? hopper_shared_bytes : portable_shared_bytes) - fixed_bytes) / order.piece_bytes;
  order.piece_slots = least(least(room, order.pieces()), tile.hopper ? max_piece_slots : 1);
  if (order.piece_slots < (tile.hopper ? least(order.pieces(), 2) : 1)) return made;
  if (tile.teams == 2 && rounds > 2) {
 order.head_start = order.piece_slots < order.pieces() ? order.piece_slots / 2 : order.pieces();
}
  made.shared_bytes = fixed_bytes + order.piece_slots * order.piece_bytes;

  // A product of n columns takes n / 2 cycles, but reading its 64 rows takes 24.
  constexpr double tile_cycles = 300;
  constexpr double piece_cycles = 60;
  const double products = 2.0 * order.chunks * order.shifts * layout.parts * tile.products;
  const double rows_in = 1.0 * slabs * order.slab_rows * tile.pairing;
  const double rows_out = 1.0 * tile.rows() * tile.columns() / layout.chunk_channels();
  made.cost = rounds * (products * greatest(tile.columns() / 2, 24) + tile_cycles + order.pieces() * piece_cycles +
                        rows_in * row_cost(order.load, call.input, how.run, layout.element_bytes) +
                        rows_out * row_cost(order.store, call.output, how.run, layout.element_bytes));
  // Streamed weights tie the teams together, the more so the fewer slots they have.
  if (tile.hopper && order.piece_slots < order.pieces()) made.cost *= 1 + 0.3 / order.piece_slots;
  // A team alone has nobody to fill its waits.
  if (tile.hopper && tile.teams == 1 && rounds > 1) made.cost *= 1.5;
  return made;
}

inline void try_cuts(plan& best, const call_shape& call, const device_facts& device, int tile_index) {
  constexpr int longest_run = 64;
  const tile_shape tile = tile_at(tile_index);
  const int shifts = call.layout.taps + tile.pairing - 1;
  const int largest_piece = ceil_div(shifts, ceil_div(shifts, max_piece_bytes / call.layout.tap_bytes()));
  const auto consider = [&](const cut& how) {
    const plan candidate = evaluate(call, device, tile_index, how);
    if (candidate.cost < best.cost) best = candidate;
  };

  // Only runs that divide the phases almost evenly are worth trying, and those that keep vectors of steps whole.
  const int phases = least(call.dilation, call.length);
  for (int run = tile.pairing - 1; run <= least(phases, longest_run); ++run) {
    if (run % 8 != 0 && run != ceil_div(phases, ceil_div(phases, run))) continue;
    consider({run, largest_piece, false});
    if (largest_piece < shifts) consider({run, largest_piece, true});
  }
  // Shorter pieces have shorter halos, which lets channels-first tensors keep their order at any dilation.
  if (tile.pairing == 2 || tile.split || !(call.input.time_major || call.output.time_major)) return;
  for (int piece = largest_piece; piece > 1;) {
    piece = ceil_div(piece, 2);
    consider({0, piece, true});
  }
}

inline bool can_serve(const tile_shape& tile, const filter_layout& layout, const device_facts& device) {
  return tile.hopper == device.hopper && tile.split == (layout.parts == 2) && tile.channels == layout.tile_channels;
}

/// For a call with at least one output. The plan has no blocks if it needs too many tiles.
inline plan choose_plan(const call_shape& call, const device_facts& device) {
  plan best;
  for (int index = 0; index < tile_count; ++index) {
    const tile_shape tile = tile_at(index);
    if (can_serve(tile, call.layout, device) && (tile.pairing == 1 || (call.input.rows && call.output.rows))) {
      try_cuts(best, call, device, index);
    }
  }
  return best;
}

inline std::string name_of(const plan& chosen) {
  constexpr const char* accesses[] = {"rows", "columns", "elements"};
  const tile_shape tile = tile_at(chosen.tile);
  const schedule& order = chosen.order;
  return std::string(tile.hopper ? "wgmma " : "mma ") + std::to_string(tile.rows() * tile.pairing) + 'x' +
         std::to_string(tile.channels) + (tile.pairing == 2 ? " paired" : "") + (tile.split ? " split" : "") + ", " +
         accesses[static_cast<int>(order.load)] + " to " + accesses[static_cast<int>(order.store)] + ", shift " +
         std::to_string(order.shift_rows) + (order.piece_slots < order.pieces() ? ", streamed weights" : "");
}

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
