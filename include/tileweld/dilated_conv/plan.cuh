// The choice of a kernel and a schedule for a call. It runs without a GPU.
//
// What changes the order of a sum, the packed layout and the pieces of the fp32 mode, is fixed by the weights' shape.
// The choices made here therefore never change a bit of a result.
#pragma once

#include <tileweld/dilated_conv/input_copy.cuh>

#include <algorithm>
#include <cmath>
#include <limits>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// What the choice depends on.
struct call_shape {
  filter_layout layout;
  int dilation = 1;
  int left = 0;
  index_t batch = 0;
  int length = 0;  // of the output
  tensor_form input;
  tensor_form output;     // of the whole epilogue
  bool is_simple = true;  // see `schedule`
  bool is_activated = false;
  sample_joining joined = {};  // `length` is then that of them all, in the input
};

template <class T>
call_shape shape_of(const layer_call<T>& call, const sample_joining& joined = {}) {
  const output_step<T>& own = call.steps[0];
  const bool simple = call.step_count == 1 && is_clamp(own.first) && is_clamp(own.last);
  const tensor_form to = form_of(call.steps[call.step_count - 1].to);
  const tensor_form addend = form_of(own.addend);
  const bool in_rows = std::all_of(call.steps, call.steps + call.step_count, [](const output_step<T>& step) {
    return form_of(step.to).rows && form_of(step.addend).rows;
  });
  const bool alike = own.addend.data() == nullptr || addend.time_major == to.time_major;
  return {
      call.filter.layout,
      call.filter.dilation,
      call.left,
      call.x.extent(0),
      joined.period > 0 ? static_cast<int>(call.x.extent(2)) : call.output_length,
      form_of(call.x),
      {in_rows, simple && to.columns && addend.columns, to.time_major, simple && alike && to.regular && addend.regular},
      simple,
      call.is_activated,
      joined};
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
  order.gap = order.input_gap = period - width;
  order.shift_rows = in_order ? call.dilation : run;
  order.strips = divisor(ceil_div(order.phases, width));
  const int strip_rows = call.length / period * width + least(call.length % period, width);
  const index_t tiles_per_sample = index_t{ceil_div(strip_rows, tile.rows())} * order.strips.value();
  if (tiles_per_sample * call.batch > max_tiles) return false;
  order.tiles_per_sample = divisor(static_cast<int>(tiles_per_sample));
  order.tile_steps = ceil_div(call.length, order.tiles_per_sample.value());
  order.tiles = static_cast<int>(tiles_per_sample * call.batch);
  if (const sample_joining& joined = call.joined; joined.period > 0) {
    if (!in_order) return false;
    order.run = divisor(joined.period);
    order.phases = joined.length;
    order.gap = joined.pitch - joined.period;
  }
  order.row_fraction = ceil_div(1 << schedule::fraction_bits, order.run.value());

  const int vector_length = vector_bytes / call.layout.element_bytes;
  const bool aligned_runs = in_order || (run % 8 == 0 && call.dilation % 8 == 0);
  const auto best = [](const tensor_form& form, bool columns) {
    return form.rows ? access::rows : form.columns && columns ? access::columns : access::elements;
  };
  order.load = best(call.input, aligned_runs && (in_order || call.left % vector_length == 0));
  order.store = best(call.output, aligned_runs && call.joined.period % 8 == 0);
  const bool aligned_taps = call.left % vector_length == 0 && call.dilation % vector_length == 0;
  order.output_is_time_major = call.output.time_major;
  order.output_is_regular = call.output.regular;
  order.output_is_simple = call.is_simple;
  order.lead_mask = order.load == access::columns && in_order && !aligned_taps ? vector_length - 1 : 0;
  // Those copies keep more slabs in flight, for which a long halo leaves no room. The narrowest tiles gain nothing.
  const bool has_short_halo = index_t{call.layout.taps - 1} * order.shift_rows <= tile.rows() / 2;
  order.copies_words =
      order.load == access::elements && call.input.words && has_short_halo && tile.channels > block_channels;
  if (order.copies_words) order.load = access::columns;
  return true;
}

/// Cycles, as bench/refit fitted them on an H200, but for the last three, which come from traces and timings. A row is
/// 64 bytes that a multiprocessor moves by one kind of access.
struct costs {
  double whole_row = 2.36;  // of a layer with up to 32 inputs, whose rows adjoin
  double row = 2.73;
  double column_row = 5.24;
  double loaded_column_share = 0.8;  // of that, on the way in
  double element_row = 6.24;
  double run_bytes = 16.5;  // what a run of time steps wastes of the cache's lines and sectors
  double ragged_run_bytes = 22.3;
  double tile = 200;
  double piece = 46.9;
  double streaming_share = 0.182;  // with one slot: streamed weights tie the teams together
  double lone_team_share = 0.352;  // a team alone has nobody to fill its waits
  double long_halo_share = 0.75;   // of a row's cost, in the halo of a long tile
  double first_slab = 600;         // each that a loader makes for its first tile, which nothing hides
  double first_row = 2.2;          // the same for each row, as a multiple of its cost above
};

inline double row_cost(access mode, const tensor_form& form, int run, const filter_layout& layout, const costs& cost) {
  if (mode == access::rows) return layout.padded_inputs() <= block_channels && run != 1 ? cost.whole_row : cost.row;
  const double row = mode == access::columns ? cost.column_row : cost.element_row;
  if (!form.time_major || run == 0) return row;
  const int bytes = run * layout.element_bytes;
  if (mode == access::columns && bytes % 32 == 0) return row * (1 + cost.run_bytes / bytes);
  // A warp's 32 elements mostly span one run more than they fill, unless runs are whole warps.
  return row * (1 + cost.ragged_run_bytes / (run % warp_size == 0 ? 2 : 1) / bytes);
}

inline double loaded_row_cost(const schedule& order, const call_shape& call, int run, const costs& cost) {
  if (order.box_rows > 0) return 1;
  const double row = row_cost(order.load, call.input, run, call.layout, cost);
  if (call.is_activated) return row / 2;  // it is only copied in, and not read and written again
  return order.load == access::columns && !order.copies_words ? cost.loaded_column_share * row : row;
}

inline bool takes_boxes(const call_shape& call, const tile_shape& tile) {
  return call.is_activated && call.input.rows && tile.takes_boxes();
}

/// Fills in the pieces and the slabs; false if a slab is too long.
inline bool cut_taps(schedule& order, const call_shape& call, const tile_shape& tile, const cut& how) {
  const filter_layout& layout = call.layout;
  const bool in_boxes = takes_boxes(call, tile) && how.run == 0;
  order.stacks_chunks = in_boxes && layout.taps == 1 && how.piece_shifts > 1;
  if (order.stacks_chunks) order.shift_rows = tile.rows();
  order.chunks = order.stacks_chunks ? 1 : layout.chunks();
  order.shifts = order.stacks_chunks ? layout.chunks() : layout.taps + tile.pairing - 1;
  order.piece_shifts = how.piece_shifts;
  order.slab_shifts = how.slab_for_each_piece ? how.piece_shifts : order.shifts;
  order.pieces_per_chunk = divisor(ceil_div(order.shifts, how.piece_shifts));
  order.pieces = order.chunks * order.pieces_per_chunk.value();
  order.slabs = order.chunks * ceil_div(order.shifts, order.slab_shifts);
  order.piece_bytes = (how.piece_shifts + tile.pairing - 1) * layout.tap_bytes();
  order.read_rows = tile.rows() + (order.slab_shifts - 1) / tile.pairing * order.shift_rows + order.lead_mask;
  order.slab_rows = round_up(order.read_rows, order.load == access::rows ? 8 : warp_size);
  if (in_boxes) {
    order.pair_bits = tile.shares_boxes() && layout.channel_tiles() % 2 == 0 ? 1 : 0;
    const int boxes = order.stacks_chunks ? order.slab_shifts
                                          : round_up(ceil_div(order.read_rows, max_box_rows), 1 << order.pair_bits);
    order.box_rows = round_up(ceil_div(order.read_rows, boxes), 8);
    order.slab_rows = boxes * order.box_rows;
  }
  if (round_up(order.slab_rows, warp_size) * tile.pairing > max_slab_rows) return false;
  order.slab_bytes = tile.parts() * order.part_bytes() + (order.load == access::rows ? 0 : slab_norm_bytes);
  return true;
}

/// Shares out shared memory, for a block that takes `rounds` tiles. Returns its bytes, or 0 if the slots do not fit.
inline int fill_shared_memory(schedule& order, const filter_layout& layout, const tile_shape& tile, int rounds) {
  const int scratch_bytes = tile.teams * 4 * scratch_floats(order.store) * static_cast<int>(sizeof(float));
  const int limit = (tile.hopper ? hopper_shared_bytes : portable_shared_bytes) - scratch_bytes;
  const index_t team_slabs = index_t{order.slabs} * ceil_div(rounds, tile.teams);
  const auto fit = [&](int slab_slots) {
    order.slab_slots = static_cast<int>(least<index_t>(slab_slots, team_slabs));
    order.first_slot_bytes = (tile.hopper ? tile.header_bytes() : 0) + tile.teams * order.slab_slots * order.slab_bytes;
    const int room = (limit - order.first_slot_bytes) / order.piece_bytes;
    order.piece_slots = least(least(room, order.pieces), tile.hopper ? max_piece_slots : 1);
    return order.piece_slots;
  };
  // A slab more than the copies and the products need lets the loader work on during an epilogue. Where a tile has few
  // slabs, it would take the loader too far ahead of the residual.
  const int ample_piece_slots =
      order.load == access::columns ? 4 : 5;  // that loader is slower, and needs the slab more
  const int in_flight = slabs_in_flight(tile, order.load, layout.element_bytes);
  if (!tile.hopper) {
    fit(1);
  } else if (order.box_rows > 0) {
    int slots = max_slab_slots;  // as many as leave the weights as far ahead
    while (fit(slots) < least(order.pieces, slots * order.pieces / order.slabs) && slots > 2) --slots;
  } else if (tile.loaders > 1) {
    fit(2 * tile.loaders);  // with fewer, a loader would wait for a slab that is released only after its own
  } else if (order.slabs <= 2 || fit(in_flight + 2) < least(order.pieces, ample_piece_slots)) {
    fit(in_flight + 1);
  }
  if (order.piece_slots < (tile.hopper ? least(order.pieces, 2) : 1)) return 0;
  return order.first_slot_bytes + order.piece_slots * order.piece_bytes + scratch_bytes;
}

/// A product of n columns takes n / 2 cycles, but the port of shared memory is mostly busier than the tensor cores: it
/// moves 128 bytes a cycle for the products' operands and for the rows on their way in and out.
inline double tile_cost(const schedule& order, const call_shape& call, const tile_shape& tile, int run,
                        const costs& cost) {
  const filter_layout& layout = call.layout;
  const double products = 2.0 * order.chunks * order.shifts * (tile.split ? 3 : 1) * tile.products;
  const double slab_rows = 1.0 * order.slabs * order.slab_rows * tile.pairing;
  const double halo_rows = slab_rows - order.chunks * tile.rows();
  const double rows_in = slab_rows - (tile.is_long() ? (1 - cost.long_halo_share) * halo_rows : 0);
  const double rows_out = 1.0 * tile.rows() * tile.columns() / layout.chunk_channels();
  const double port = products * (16 + tile.columns() / 4.0) + rows_in * loaded_row_cost(order, call, run, cost) +
                      rows_out * row_cost(order.store, call.output, run, layout, cost);
  const double cycles = greatest(port, products * tile.columns() / 2) + cost.tile + order.pieces * cost.piece;
  return tile.hopper && order.is_streaming() ? cycles * (1 + cost.streaming_share / order.piece_slots) : cycles;
}

/// A call as a tile sees it, which may have another width than the packed ones.
inline call_shape with_tile(call_shape call, const tile_shape& tile) {
  call.layout.tile_channels = tile.channels;
  return call;
}

inline plan evaluate(const call_shape& packed, const device_facts& device, int tile_index, const cut& how,
                     const costs& cost = {}) {
  const tile_shape tile = tile_at(tile_index);
  const call_shape call = with_tile(packed, tile);
  plan made;
  made.tile = tile_index;
  schedule& order = made.order;
  if (!cut_time(order, call, tile, how.run) || !tile.takes(order.load) || !tile.takes(order.store)) return made;
  if (!cut_taps(order, call, tile, how)) return made;
  const int multiprocessors = greatest(device.multiprocessors / call.layout.channel_tiles(), 1);
  const int rounds = ceil_div(order.tiles, multiprocessors);
  if (tile.loaders > 1 && rounds > 1) return made;
  made.shared_bytes = fill_shared_memory(order, call.layout, tile, rounds);
  if (made.shared_bytes == 0) return made;

  order.packed_channels = divisor(packed.layout.tile_channels);
  made.blocks = tile.hopper ? least(order.tiles, multiprocessors) : order.tiles;
  if (tile.teams == 2 && rounds > 2) order.head_start = order.is_streaming() ? order.piece_slots / 2 : order.pieces;
  if (tile.teams == 2 && rounds == 2 && order.is_streaming()) order.head_start = 1;
  made.cost = rounds * tile_cost(order, call, tile, how.run, cost);
  if (tile.hopper && tile.teams == 1 && rounds > 1) made.cost *= 1 + cost.lone_team_share;
  if (tile.hopper && order.box_rows == 0) {
    const double row = cost.first_row * row_cost(order.load, call.input, how.run, call.layout, cost);
    made.cost += ceil_div(order.slabs, tile.loaders) * (cost.first_slab + row * order.slab_rows * tile.pairing);
  }
  return made;
}

template <class Consider>
void for_each_cut(const call_shape& call, const tile_shape& tile, const Consider& consider) {
  constexpr int longest_run = 64;
  // A piece of one tap has too few products to hide the instructions between pieces.
  constexpr int stacked_chunks = 2;
  if (takes_boxes(call, tile) && call.layout.taps == 1 && call.layout.chunks() >= stacked_chunks)
    return consider(cut{0, stacked_chunks, true});
  const int shifts = call.layout.taps + tile.pairing - 1;
  const int largest_piece = ceil_div(shifts, ceil_div(shifts, max_piece_bytes(tile) / call.layout.tap_bytes()));

  // Only runs that divide the phases almost evenly are worth trying, and those that keep vectors of steps whole.
  const int phases = least(call.dilation, call.length);
  for (int run = tile.pairing > 1 ? 1 : 0; run <= least(phases, longest_run); ++run) {
    if (run % 8 != 0 && run != ceil_div(phases, ceil_div(phases, run))) continue;
    consider(cut{run, largest_piece, false});
    if (largest_piece < shifts) consider(cut{run, largest_piece, true});
  }
  // Shorter pieces have shorter halos, which lets channels-first tensors keep their order at any dilation.
  if (tile.pairing > 1 || tile.split || !(call.input.time_major || call.output.time_major)) return;
  for (int piece = largest_piece; piece > 1;) {
    piece = ceil_div(piece, 2);
    consider(cut{0, piece, true});
  }
}

inline bool can_serve(const tile_shape& tile, const filter_layout& layout, const device_facts& device) {
  const bool rounds_alike = !tile.split || tile.channels == widest_tile(tile.hopper, tile.split);
  const bool may_be_narrower = tile.hopper && rounds_alike && !layout.is_fixed && tile.channels < layout.tile_channels;
  const int divided = may_straddle(tile) ? layout.padded_outputs() : layout.tile_channels;
  const bool takes_all =
      tile.is_oversize() && !layout.is_fixed && layout.channel_tiles() > 1 && layout.outputs <= tile.channels;
  return tile.hopper == device.hopper && tile.takes_element(layout.element_bytes) &&
         tile.split == (layout.parts == 2) && (tile.loaders <= 1 || (!layout.is_fixed && layout.chunks() > 1)) &&
         (tile.channels == layout.tile_channels || takes_all || (may_be_narrower && divided % tile.channels == 0));
}

/// Calls `consider(tile index, cut)` for each way that is worth an estimate.
template <class Consider>
void for_each_candidate(const call_shape& call, const device_facts& device, const Consider& consider) {
  // Narrower tiles only help a call of a few rounds to fill the card, or take the accesses that a split one lacks.
  constexpr index_t few_steps = 6 * 128;
  const bool is_small = call.batch * call.length * call.layout.channel_tiles() < few_steps * device.multiprocessors;
  for (int index = 0; index < tile_count; ++index) {
    const tile_shape tile = tile_at(index);
    if (!is_small && ((tile.channels < call.layout.tile_channels && !tile.split) || tile.loaders > 1)) continue;
    if (can_serve(tile, call.layout, device))
      for_each_cut(with_tile(call, tile), tile, [&](const cut& how) { consider(index, how); });
  }
}

/// For a call with at least one output. The plan has no blocks if it needs too many tiles.
inline plan choose_plan(const call_shape& call, const device_facts& device, const costs& cost = {}) {
  plan best;
  for_each_candidate(call, device, [&](int tile, const cut& how) {
    const plan candidate = evaluate(call, device, tile, how, cost);
    if (candidate.cost < best.cost) best = candidate;
  });
  return best;
}

/// Whether a call is faster between copies of `bytes` in all, with which it has the shape `copied`. The estimates err
/// towards that, hence the margin.
inline bool pays_to_copy(const call_shape& given, const call_shape& copied, std::size_t bytes,
                         const device_facts& device) {
  constexpr double cycles_per_byte = 0.15;  // of a multiprocessor, as measured on an H200
  constexpr double launches = 5000;
  constexpr double margin = 1.2;
  const double copies = launches + cycles_per_byte * static_cast<double>(bytes) / device.multiprocessors;
  costs steady;  // the copies' launches have starts of their own
  steady.first_slab = steady.first_row = 0;
  const double cycles = choose_plan(given, device, steady).cost;
  return std::isfinite(cycles) && cycles > margin * copies &&
         cycles > margin * (copies + choose_plan(copied, device, steady).cost);
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
