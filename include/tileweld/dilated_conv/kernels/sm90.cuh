// The Hopper kernel. A block stays on one tile of output channels and walks over the tiles of time.
//
//     x --cp.async--> loader 0 --slabs--> multiplier 0 --> y
//                                             ^
//     packed weights --bulk copy--> piece slots, shared
//                                             v
//     x --cp.async--> loader 1 --slabs--> multiplier 1 --> y
//
// Each name is a warpgroup. A team, one loader and one multiplier, has its own tiles and its own ring of slabs, so one
// team's epilogue hides behind the other's products. Weights that fit the slots are loaded once. Otherwise they go
// round in the same order for every tile, and the last warp to finish with a slot refills it.
//
// A block with a single tile would wait for one loader to make slab after slab. There, one team has three loaders,
// which take the slabs in turn. Input that is activated already needs no loader: one thread has TMA fill the slabs.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/dilated_conv/kernels/load.cuh>
#include <tileweld/dilated_conv/kernels/piece_sm90.cuh>
#include <tileweld/dilated_conv/kernels/store_elements.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

template <class Tile>
class hopper_block {
  using T = typename Tile::element;
  using map = sum_map<Tile>;
  using sums_t = typename Tile::sums;
  static constexpr int team_warps = warpgroup_size / warp_size;
  static constexpr int head_start_barrier = 1;
  static constexpr int header_bytes = Tile::shape.header_bytes();

  struct header {
    alignas(vector_bytes) float offset[Tile::channels];  // the tile's part of `packed_filter::finish`
    float scale[Tile::channels];
    float shift[Tile::channels];
    tile::ring<max_slab_slots> slabs[Tile::teams];
    arch::mbarrier piece_full[max_piece_slots];
    unsigned piece_readers[max_piece_slots];  // the warps that have finished with the slot
    bool needs_scale;                         // whether any channel's is not 1
    bool needs_shift;                         // or not 0
    bool needs_offset;                        // likewise, where the sums do not start from it
    bool has_offsets;                         // whether any in the input's norm may not be 0
  };
  static_assert(sizeof(header) <= header_bytes);

  /// A multiplier's places in its two rings, and the operands in their first slots.
  struct positions {
    std::uint64_t first_input;
    std::uint64_t first_weights;
    int streams;  // 1 or 0
    tile::ring_position slab = {};
    tile::ring_position piece = {};
  };

 public:
  TILEWELD_DEVICE hopper_block(const layer_call<T>& call, const schedule& order)
      : call_(call),
        order_(order),
        base_(arch::held_shared_address()),
        team_(arch::warpgroup_index() % Tile::teams),
        weights_(first_weights()) {}

  /// By the whole block. It reads only the packed weights, so it need not wait for the previous launch.
  TILEWELD_DEVICE void start() const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int slot = thread - warpgroup_size - warp_size;
    if (thread == warpgroup_size) {
      for (auto& ring : shared().slabs)
        ring.init(Tile::takes_boxes && order_.box_rows > 0 ? 1 : team_warps, team_warps << pair_bits());
    } else if (is_inside(slot, order_.piece_slots)) {
      shared().piece_readers[slot] = 0;
      shared().piece_full[slot].init(1);
      arch::fence_barrier_init();
    } else if (thread < warp_size) {
      copy_finish(thread);
    } else if (thread == 2 * warpgroup_size - 1) {
      shared().has_offsets = *call_.norm.offset_count != 0;
    }
    if (order_.chunks > 1) prefetch_norm(thread);
    pair_bits() == 0 ? __syncthreads() : arch::sync_cluster();
    // The multipliers have nothing to do yet. A copy takes a warp some hundred cycles to start, so all of them help.
    const int warp = arch::warp_index();
    if (warp >= Tile::teams * team_warps) return;
#pragma unroll 1
    for (int piece = warp; piece < order_.piece_slots; piece += Tile::teams * team_warps) {
      if (arch::elect_one()) load_piece(piece, piece);
      __syncwarp();
    }
  }

  /// A loader's speed is its instruction count, so the usual cases have loops of their own, without decisions. Two
  /// teams with one slab in flight each gain nothing by them.
  template <access Mode>
  TILEWELD_DEVICE void load() const {
    const bool has_offsets = is_16_bit<T> && __any_sync(all_lanes, shared().has_offsets) != 0;
    constexpr bool has_own_loops =
        Mode == access::rows && (Tile::teams == 1 || slabs_in_flight(Tile::shape, Mode, sizeof(T)) > 1);
    if constexpr (has_own_loops) {
      const activation& function = call_.before;
      if (is_linear_in_parts(function) && !has_offsets && !call_.is_activated) {
        if (function.kind == activation_kind::relu) return fill_slabs<Mode>({activation_kind::relu, false, false});
        [[maybe_unused]] const float slope = function.kind == activation_kind::none ? 1 : function.negative_slope;
        return fill_slabs<Mode>({{activation_kind::leaky_relu, slope}, false, false});
      }
    }
    fill_slabs<Mode>({call_.before, has_offsets || has_own_loops, call_.is_activated});
  }

  /// By one thread of each team. `boxes` is x as [batch, length, channels], so the padding is what lies outside.
  TILEWELD_DEVICE void load_boxes(const CUtensorMap& boxes) const {
    arch::prefetch_tensor_map(boxes);
    arch::wait_for_previous_grid();
    tile::ring_position at;
#pragma unroll 1
    for (int tile = first_tile(); tile < order_.tiles; tile += tiles_per_round()) {
      const tile_place place = order_.place(tile, Tile::rows, side::input);
#pragma unroll 1
      for (int chunk = 0, shift = 0; chunk < order_.chunks; at.advance(order_.slab_slots)) {
        load_slab(boxes, at, place, chunk, shift);
        shift += order_.slab_shifts;
        if (shift >= order_.shifts) shift = 0, ++chunk;
      }
    }
    // The other block of a pair releases this one's slabs too, so it has to stay for that.
#pragma unroll 1
    for (int left = pair_bits() * order_.slab_slots; left > 0; --left, at.advance(order_.slab_slots))
      ring().wait_until_free(at);
  }

  template <access Mode>
  TILEWELD_DEVICE void multiply() const {
    const int warp = arch::warp_index() % team_warps;
    float* scratch =
        arch::shared_pointer<float>(slot(order_.piece_slots)) + (team_ * team_warps + warp) * scratch_floats(Mode);
    positions at{held_descriptor(input_descriptor<Tile>(slab(0))), held_descriptor(weights_descriptor(slot(0))),
                 __shfl_sync(all_lanes, order_.is_streaming() ? 1 : 0, 0)};
    // Reading these for each tile waits for the busy port of shared memory, but takes no register.
    const bool may_finish = !Tile::has_spare_registers ||
                            __any_sync(all_lanes, shared().needs_scale || shared().needs_shift || needs_offset()) != 0;
    // Teams that start apart stay apart, so their epilogues do not coincide.
    int head_start = team_ == 0 ? order_.head_start : 0;
    constexpr bool may_rehearse = Tile::loaders > 1 && Mode != access::elements;
    if constexpr (!may_rehearse) arch::wait_for_previous_grid();
    if (team_ == 1 && order_.head_start > 0) arch::sync_threads(head_start_barrier, 2 * warpgroup_size);
    // A rehearsal is a tile before the first, without products or rows, and so need not wait for the previous launch.
    const int start = first_tile() - (may_rehearse && order_.rehearses ? tiles_per_round() : 0);
#pragma unroll 1
    for (int tile = start; tile < order_.tiles; tile += tiles_per_round()) {
      const bool is_rehearsal = may_rehearse && tile < 0;
      if (may_rehearse && !is_rehearsal) arch::wait_for_previous_grid();
      tile_writer<Tile, Mode> writer(call_, order_, is_rehearsal ? order_.nowhere() : order_.place(tile, Tile::rows),
                                     first_channel(), warp);
      sums_t sums;
      map::start(sums, shared().offset);
      if (!is_rehearsal) {
        accumulate(sums, order_.tiles - tile + team_ * block_count(), head_start, at);
        head_start = 0;
      }
      if (may_finish && needs_offset()) map::shift(sums, shared().offset);
      if (may_finish && shared().needs_scale) map::scale(sums, shared().scale);
      if (may_finish && shared().needs_shift) map::shift(sums, shared().shift);
      writer.write(sums, scratch);
    }
  }

 private:
  TILEWELD_DEVICE int pair_bits() const { return Tile::shares_boxes ? order_.pair_bits : 0; }
  TILEWELD_DEVICE int rank() const { return static_cast<int>(blockIdx.x) & pair_bits(); }
  TILEWELD_DEVICE int block_count() const { return static_cast<int>(gridDim.x) >> pair_bits(); }
  TILEWELD_DEVICE int tiles_per_round() const { return Tile::teams * block_count(); }
  TILEWELD_DEVICE int first_channel() const {
    return ((static_cast<int>(blockIdx.y) << pair_bits()) + rank()) * Tile::channels;
  }
  TILEWELD_DEVICE int first_tile() const {
    return team_ * block_count() + (static_cast<int>(blockIdx.x) >> pair_bits());
  }

  TILEWELD_DEVICE header& shared() const { return *arch::shared_pointer<header>(base_); }
  TILEWELD_DEVICE bool needs_offset() const { return !map::starts_from_offset && shared().needs_offset; }
  TILEWELD_DEVICE tile::ring<max_slab_slots>& ring() const { return shared().slabs[team_]; }
  TILEWELD_DEVICE std::uint32_t slab(int stage) const {
    return base_ + header_bytes + (team_ * order_.slab_slots + stage) * order_.slab_bytes;
  }
  TILEWELD_DEVICE std::uint32_t slot(int index) const {
    return base_ + order_.first_slot_bytes + index * order_.piece_bytes;
  }

  template <access Mode>
  TILEWELD_DEVICE void fill_slabs(const input_work& work) const {
    using loader_t = slab_loader<Tile, Mode>;
    constexpr int depth = slabs_in_flight(Tile::shape, Mode, sizeof(T));
    loader_t loader(call_, order_);
    typename loader_t::raw_slab in_flight[depth] = {};  // oldest first
    tile::ring_position copying;
    tile::ring_position activating;
    int tile = first_tile();
    int chunk = 0;
    int first_shift = 0;
    int to_copy = 0;  // of the tile's slabs
    arch::wait_for_previous_grid();
    auto norm = loader.load_norm(0);

    const auto prefetch = [&] {
      if constexpr (Mode == access::elements) {
        if (tile < order_.tiles) loader.prefetch(tile);
      }
    };
    prefetch();
    const auto pass_slab = [&] {
      copying.advance(order_.slab_slots);
      first_shift += order_.slab_shifts;
      if (first_shift >= order_.shifts) {
        first_shift = 0;
        ++chunk;
      }
      --to_copy;
    };

    // Each turn activates the oldest slab, if the queue has filled, and starts a new one, if any is left.
#pragma unroll 1
    for (int filling = depth, queued = 0;;) {
      if (filling > 0) {
        --filling;
      } else {
        if (queued-- == 0) break;
        arch::wait_for_copies<depth - 1>();
        loader.activate(slab(activating.stage), norm, in_flight[0], work);
        arch::fence_async_shared();
        __syncwarp();
        if (arch::elect_one()) ring().full[activating.stage].arrive();
#pragma unroll
        for (int i = 0; i < Tile::loaders; ++i) activating.advance(order_.slab_slots);
      }
#pragma unroll
      for (int i = 0; i + 1 < depth; ++i) in_flight[i] = in_flight[i + 1];
      in_flight[depth - 1] = {};

      if (to_copy == 0 && tile < order_.tiles) {
        loader.start_tile(order_.place(tile, Tile::rows, side::input));
        tile += tiles_per_round();
        prefetch();
        chunk = 0;
        to_copy = order_.slabs;
        if constexpr (Tile::loaders > 1) {
          for (int turn = arch::warpgroup_index() - Tile::teams; turn > 0; --turn) pass_slab();
          activating = copying;
        }
      }
      // The norm is read ahead of the copies, behind which it would queue.
      const int next_chunk = depth > 1 ? in_flight[0].chunk : to_copy > 0 ? chunk : 0;
      if (order_.chunks > 1 && !work.is_done) norm = loader.load_norm(next_chunk);
      if (to_copy > 0) {
        ring().wait_until_free(copying);
        in_flight[depth - 1] = loader.copy(slab(copying.stage), chunk, first_shift);
#pragma unroll
        for (int i = 0; i < Tile::loaders; ++i) pass_slab();
        ++queued;
      }
      arch::commit_copies();
    }
  }

  TILEWELD_DEVICE void load_slab(const CUtensorMap& boxes, tile::ring_position at, const tile_place& place, int chunk,
                                 int shift) const {
    arch::mbarrier& full = ring().acquire(at, order_.part_bytes());
    const int time = place.first.time - call_.left;
#pragma unroll 1
    for (int row = rank() * order_.box_rows; row < order_.slab_rows; row += order_.box_rows << pair_bits()) {
      const std::uint32_t to = slab(at.stage) + row * row_bytes;
      const int corner[] = {place.sample, order_.stacks_chunks ? time : time + shift * call_.filter.dilation + row,
                            (order_.stacks_chunks ? shift + row / Tile::rows : chunk) * Tile::chunk_channels};
      pair_bits() == 0 ? arch::tma_load(to, boxes, corner, full)
                       : arch::tma_load_multicast(to, boxes, corner, full, 0b11);
    }
  }

  /// By one warp. The loads come before the stores, so that they wait for memory together.
  TILEWELD_DEVICE void copy_finish(int lane) const {
    constexpr int count = Tile::channels / warp_size;
    const packed_norm<float>& finish = call_.filter.finish;
    float offset[count];
    float scale[count];
    float shift[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int from = least(first_channel() + i * warp_size + lane, call_.filter.layout.outputs - 1);
      offset[i] = finish.offset[from], scale[i] = finish.scale[from], shift[i] = finish.shift[from];
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int to = i * warp_size + lane;
      shared().offset[to] = offset[i], shared().scale[to] = scale[i], shared().shift[to] = shift[i];
    }
    const bool needs_scale = map::any_differs(shared().scale, 1);
    const bool needs_shift = map::any_differs(shared().shift, 0);
    const bool needs_offset = !map::starts_from_offset && map::any_differs(shared().offset, 0);
    if (lane == 0)
      shared().needs_scale = needs_scale, shared().needs_shift = needs_shift, shared().needs_offset = needs_offset;
  }

  /// A loader would otherwise wait for memory once for each chunk.
  TILEWELD_DEVICE void prefetch_norm(int thread) const {
    constexpr int sector_floats = 8;
    const int channel = thread * sector_floats;
    if (channel >= order_.chunks * Tile::chunk_channels) return;
    arch::prefetch_to_l2(call_.norm.offset + channel);
    arch::prefetch_to_l2(call_.norm.scale + channel);
    arch::prefetch_to_l2(call_.norm.shift + channel);
  }

  TILEWELD_DEVICE void load_piece(int index, int piece) const {
    const int taps = order_.shifts - (Tile::pairing - 1);
    const int chunk = order_.pieces_per_chunk.quotient(piece);
    const int shift = (piece - chunk * order_.pieces_per_chunk.value()) * order_.piece_shifts;
    const int first_tap = Tile::pairing == 1 ? shift : greatest(shift - 1, 0);
    const int count = least(shift + order_.piece_shifts, taps) - first_tap;
    const auto packed_bytes =
        static_cast<unsigned>(call_.filter.layout.tile_channels * (Tile::tap_bytes / Tile::channels));
    // The most sums leave no register for that address.
    const unsigned char* from = (Tile::split || Tile::shape.is_oversize() ? first_weights() : weights_) +
                                std::uint64_t{static_cast<unsigned>(chunk * taps + first_tap)} * packed_bytes;
    arch::mbarrier& full = shared().piece_full[index];
    full.arrive_expecting(count * Tile::tap_bytes);
    if (Tile::channels == max_tile_channels || packed_bytes == Tile::tap_bytes)
      return arch::bulk_load(slot(index), from, count * Tile::tap_bytes, full);
    // A tile of another width takes its share of each tap's parts, which may run on into the next packed tile.
    constexpr bool straddles = may_straddle(Tile::shape);
    const int skipped = order_.packed_channels.remainder(first_channel()) * row_bytes;
    const int bytes = straddles ? least(static_cast<int>(packed_bytes) - skipped, +Tile::part_bytes) : Tile::part_bytes;
    std::uint32_t to = slot(index);
    const std::uint32_t end = to + count * Tile::tap_bytes;
    index_t at = 0;  // CUDA 12.1 can stall on a pointer that moves here
#pragma unroll 1
    do {
      arch::bulk_load(to, from + at, bytes, full);
      if (bytes < Tile::part_bytes)
        arch::bulk_load(to + bytes, from + at + (index_t{order_.chunks} * taps * packed_bytes - skipped),
                        Tile::part_bytes - bytes, full);
      at += packed_bytes / (Tile::tap_bytes / Tile::part_bytes);
    } while ((to += Tile::part_bytes) != end);
  }

  TILEWELD_DEVICE const unsigned char* first_weights() const {
    return call_.filter.weights + order_.packed_channels.remainder(first_channel()) * row_bytes +
           call_.filter.layout.offset(order_.packed_channels.quotient(first_channel()), 0,
                                      ceil_div(call_.filter.layout.inputs, +Tile::chunk_channels), 0);
  }

  /// By one lane of each warp that has read `piece`. `tiles_left` counts from the first team's tile in this round.
  TILEWELD_DEVICE void refill_if_last(int index, int piece, int tiles_left) const {
    const unsigned last = (Tile::teams == 2 && tiles_left > block_count() ? 2 : 1) * team_warps - 1;
    if (atomicInc(&shared().piece_readers[index], last) != last) return;
    const int next = piece + order_.piece_slots;
    if (next < order_.pieces || tiles_left > tiles_per_round()) {
      load_piece(index, next < order_.pieces ? next : next - order_.pieces);
    }
  }

  /// Adds every piece of a tile. Where it can, a team hands a piece back only once the next one's products are under
  /// way, so that it keeps the tensor cores busy alone. They queue few, so every instruction here counts.
  TILEWELD_DEVICE void accumulate(sums_t& sums, int tiles_left, int head_start, positions& at) const {
    constexpr bool overlaps = slab_multiplier<Tile>::overlaps_pieces;
    slab_multiplier<Tile> multiplier(order_);
    int piece = 0;
    int shift = 0;
    // The slots that the piece before `piece` leaves free, or -1.
    int read_slab = -1;
    int read_piece = -1;
    bool opens_slab = true;
    const auto hand_back = [&](auto pending) {
      constexpr int groups = decltype(pending)::value;
      if (read_slab >= 0 && pair_bits() == 0) ring().template release_after_wgmma<groups>({read_slab});
      if (read_slab >= 0 && pair_bits() != 0) ring().template release_after_wgmma<groups>({read_slab}, 2);
      if (read_piece < 0) return;
      arch::wgmma_wait<groups>();
      if (arch::elect_one()) refill_if_last(read_piece, piece - 1, tiles_left);
      __syncwarp();
    };
#pragma unroll 1
    do {
      if (opens_slab) {
        const int lead = Tile::pairing == 1 ? lead_rows(call_, order_, shift) : 0;
        multiplier.open(tile::advance(at.first_input, at.slab.stage * order_.slab_bytes + lead * row_bytes));
        ring().wait(at.slab);
      }
      const int count = least(order_.piece_shifts, order_.shifts - shift);
      const std::uint64_t weights = tile::advance(at.first_weights, at.piece.stage * order_.piece_bytes);
      shared().piece_full[at.piece.stage].wait(at.piece.parity & at.streams);
      if constexpr (overlaps) {
        multiplier.start_piece(sums, weights, count, [&] { hand_back(std::integral_constant<int, 1>()); });
      } else {
        multiplier.add_piece(sums, weights, shift, count);
      }
      shift = shift + count == order_.shifts ? 0 : shift + count;
      opens_slab = shift == 0 || order_.slab_shifts < order_.shifts;
      read_slab = opens_slab ? at.slab.stage : -1;
      read_piece = at.streams != 0 ? at.piece.stage : -1;
      if (++piece == head_start) arch::arrive_threads(head_start_barrier, 2 * warpgroup_size);
      if constexpr (!overlaps) hand_back(std::integral_constant<int, 0>());
      if (opens_slab) at.slab.advance(order_.slab_slots);
      at.piece.advance(order_.piece_slots);
    } while (piece < order_.pieces);
    if constexpr (overlaps) {
      arch::wgmma_wait<0>(sums);
      hand_back(std::integral_constant<int, 0>());
    }
  }

  const layer_call<T>& call_;
  const schedule& order_;
  std::uint32_t base_;  // of shared memory
  int team_;
  const unsigned char* weights_;  // the tile's first
};

template <class T, int Index>
__global__ void __launch_bounds__(hopper_bound(tile_at(Index).threads()), 4 * warpgroup_size / tile_at(Index).threads())
    convolve_sm90(const __grid_constant__ layer_call<T> call, const __grid_constant__ schedule order,
                  [[maybe_unused]] const __grid_constant__ CUtensorMap boxes) {
  if constexpr (arch::has_sm90a) {
    using Tile = tile_traits<T, Index>;
    constexpr bool fills_registers = Tile::shape.threads() == 4 * warpgroup_size;
    constexpr int loader_registers = Tile::loader_registers();
    constexpr int multiplier_registers = 512 / Tile::teams - Tile::loaders * loader_registers;
    const hopper_block<Tile> block(call, order);
    arch::let_next_grid_start();
    block.start();
    if (arch::warpgroup_index() >= Tile::teams) {
      if constexpr (fills_registers) arch::release_registers<loader_registers>();
      if (!Tile::takes_boxes || order.box_rows == 0) {
        with_access<Tile>(order.load, [&](auto mode) { block.template load<decltype(mode)::value>(); });
      } else if (arch::warpgroup_index() < 2 * Tile::teams && arch::warp_index() % 4 == 0 && arch::elect_one()) {
        block.load_boxes(boxes);
      }
    } else {
      if constexpr (fills_registers) arch::claim_registers<multiplier_registers>();
      with_access<Tile>(order.store, [&](auto mode) { block.template multiply<decltype(mode)::value>(); });
    }
  }
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
