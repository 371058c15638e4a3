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
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/dilated_conv/store.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::conv {

template <class Tile>
class hopper_block {
  using T = typename Tile::element;
  using sums_t = typename Tile::sums;
  static constexpr int team_warps = warpgroup_size / warp_size;
  static constexpr int first_loader_barrier = 1;  // one for each team
  static constexpr int head_start_barrier = 3;

  struct header {
    alignas(vector_bytes) float bias[Tile::channels];
    tile::ring<Tile::slab_slots> slabs[Tile::teams];
    arch::mbarrier piece_full[max_piece_slots];
    unsigned piece_readers[max_piece_slots];  // the warps that have finished with the slot
  };
  static_assert(sizeof(header) <= header_bytes);

  struct positions {
    tile::ring_position slab;
    tile::ring_position piece;
  };

 public:
  TILEWELD_DEVICE hopper_block(const layer_call<T>& call, const schedule& order) : call_(call), order_(order) {}

  /// By the whole block. It reads only the packed weights, so it need not wait for the previous launch.
  TILEWELD_DEVICE void start() const {
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread == warpgroup_size) {
      for (auto& ring : shared().slabs) ring.init(team_warps, team_warps);
    } else if (thread >= warpgroup_size + warp_size && thread < warpgroup_size + warp_size + order_.piece_slots) {
      const int slot = thread % warp_size;
      shared().piece_readers[slot] = 0;
      shared().piece_full[slot].init(1);
      arch::fence_barrier_init();
      load_piece(slot, slot);
    } else if (thread < Tile::channels) {
      shared().bias[thread] = static_cast<const float*>(call_.filter.bias)[first_channel() + thread];
    }
    __syncthreads();
  }

  TILEWELD_DEVICE void load(int team) const {
    // Slots beyond the copies in flight and the slab in use let the loader work on during an epilogue.
    constexpr int ahead = greatest(Tile::slab_slots - 2, 2);
    tile::ring<Tile::slab_slots>& ring = shared().slabs[team];
    int tile = first_tile(team);
    int chunk = 0;
    int first_shift = 0;
    tile::ring_position copying;

    // The slabs whose copies are in flight, oldest first. A chunk of -1 is no slab.
    int chunks[ahead];
    std::uint32_t live[ahead] = {};
#pragma unroll
    for (int i = 0; i < ahead; ++i) chunks[i] = -1;

    for (bool busy = true; busy; copying.advance(Tile::slab_slots)) {
      if (chunks[0] >= 0) {
        const int stage = copying.stage - ahead + (copying.stage < ahead ? Tile::slab_slots : 0);
        const slab_loader<Tile> loader(call_, order_);
        const auto norm = loader.load_norm(chunks[0]);
        arch::wait_for_copies<ahead - 1>();
        if (loader.needs_team_barrier()) arch::sync_threads(first_loader_barrier + team, warpgroup_size);
        loader.activate(slab(team, stage), norm, live[0]);
        arch::fence_async_shared();
        __syncwarp();
        if (arch::lane_index() == 0) ring.full[stage].arrive();
      }
      busy = tile < order_.tiles;
#pragma unroll
      for (int i = 0; i + 1 < ahead; ++i) {
        chunks[i] = chunks[i + 1];
        live[i] = live[i + 1];
        busy = busy || chunks[i] >= 0;
      }
      chunks[ahead - 1] = -1;
      if (tile < order_.tiles) {
        const tile_place place = order_.place(tile, Tile::rows);
        const slab_source source{place, call_.input_lengths.of(place.sample), chunk, first_shift};
        ring.wait_until_free(copying);
        chunks[ahead - 1] = chunk;
        live[ahead - 1] = slab_loader<Tile>(call_, order_).copy(slab(team, copying.stage), source);
        first_shift = first_shift + order_.slab_shifts < order_.shifts ? first_shift + order_.slab_shifts : 0;
        if (first_shift == 0) chunk = chunk + 1 < order_.chunks ? chunk + 1 : 0;
        if (first_shift == 0 && chunk == 0) tile += tiles_per_round();
      }
      arch::commit_copies();
    }
  }

  TILEWELD_DEVICE void multiply(int team) const {
    const int warp = arch::warp_index() % team_warps;
    positions at;
    // Teams that start apart stay apart, so their epilogues do not coincide.
    if (team == 1 && order_.head_start > 0) arch::sync_threads(head_start_barrier, 2 * warpgroup_size);
    for (int tile = first_tile(team); tile < order_.tiles; tile += tiles_per_round()) {
      tile_writer<Tile> writer(call_, order_, order_.place(tile, Tile::rows), first_channel(), warp);
      writer.prefetch();
      sums_t sums;
      sum_map<Tile>::start(sums, shared().bias);
      accumulate(sums, team, tile, at);
      writer.write(sums, scratch() + (team * team_warps + warp) * warp_scratch_floats);
    }
  }

 private:
  TILEWELD_DEVICE static int block_count() { return static_cast<int>(gridDim.x); }
  TILEWELD_DEVICE static int first_tile(int team) { return team * block_count() + static_cast<int>(blockIdx.x); }
  TILEWELD_DEVICE static int tiles_per_round() { return Tile::teams * block_count(); }
  TILEWELD_DEVICE static int first_channel() { return static_cast<int>(blockIdx.y) * Tile::channels; }
  TILEWELD_DEVICE bool is_streaming() const { return order_.piece_slots < order_.pieces(); }

  TILEWELD_DEVICE static header& shared() { return *arch::dynamic_shared<header>(); }
  TILEWELD_DEVICE unsigned char* slab(int team, int stage) const {
    return arch::dynamic_shared() + header_bytes + (team * order_.slab_slots + stage) * order_.slab_bytes;
  }
  TILEWELD_DEVICE unsigned char* slot(int index) const { return slab(Tile::teams, 0) + index * order_.piece_bytes; }
  TILEWELD_DEVICE float* scratch() const { return reinterpret_cast<float*>(slot(order_.piece_slots)); }

  TILEWELD_DEVICE void load_piece(int index, int piece) const {
    constexpr int extra = Tile::pairing - 1;
    const int chunk = order_.pieces_per_chunk.quotient(piece);
    const int shift = (piece - chunk * order_.pieces_per_chunk.value()) * order_.piece_shifts;
    const int bytes = (least(order_.piece_shifts, order_.shifts - shift) + extra) * Tile::tap_bytes;
    const index_t offset =
        call_.filter.layout.offset(static_cast<int>(blockIdx.y), chunk, order_.chunks, shift - extra);
    shared().piece_full[index].arrive_expecting(bytes);
    arch::bulk_load(arch::shared_address(slot(index)), call_.filter.weights + offset, bytes,
                    shared().piece_full[index]);
  }

  /// What a piece's products read.
  struct operands {
    int piece;
    int piece_slot;
    int finished_slab;  // its slot, if this is the slab's last piece; else -1
  };

  /// By each warp, once those products are done.
  TILEWELD_DEVICE void release(const operands& used, int team, int tile) const {
    if (tile == first_tile(0) && used.piece + 1 == order_.head_start) {
      arch::arrive_threads(head_start_barrier, 2 * warpgroup_size);
    }
    if (arch::elect_one()) {
      if (used.finished_slab >= 0) shared().slabs[team].empty[used.finished_slab].arrive();
      if (is_streaming()) refill_if_last(used, tile - team * block_count());
    }
    __syncwarp();
  }

  /// `round_tile` is the first team's tile in this round.
  TILEWELD_DEVICE void refill_if_last(const operands& used, int round_tile) const {
    const bool both_teams = Tile::teams == 2 && round_tile + block_count() < order_.tiles;
    const unsigned last = (both_teams ? 2 : 1) * team_warps - 1;
    if (atomicInc(&shared().piece_readers[used.piece_slot], last) != last) return;
    const int next = used.piece + order_.piece_slots;
    if (next < order_.pieces() || round_tile + tiles_per_round() < order_.tiles) {
      load_piece(used.piece_slot, next < order_.pieces() ? next : next - order_.pieces());
    }
  }

  /// Issues the products of `count` shifts, from the slab's shift `first` on, each shift as a group.
  template <class Operand, class AfterFirst>
  TILEWELD_DEVICE void issue(sums_t& sums, std::uint32_t rows, std::uint32_t weights, unsigned first, unsigned count,
                             const AfterFirst& after_first) const {
    constexpr int depth_bytes = 32;
    const std::uint64_t a = tile::descriptor<row_bytes>(rows, vector_bytes, Tile::products * group_bytes);
    const std::uint64_t b = tile::descriptor<row_bytes>(weights, vector_bytes, group_bytes);
    const auto issue_shift = [&](unsigned index) {
      const unsigned shift = first + index;
      const unsigned row = shift / Tile::pairing * order_.shift_rows + shift % Tile::pairing * order_.slab_rows;
      const std::uint64_t inputs = tile::advance(a, row * row_bytes);
      const std::uint64_t taps = tile::advance(b, index * Tile::tap_bytes);
      arch::wgmma_fence(sums);
#pragma unroll
      for (int k = 0; k < row_bytes; k += depth_bytes) {
#pragma unroll
        for (int m = 0; m < Tile::products; ++m) {
          arch::wgmma<Operand>(sums[m], tile::advance(inputs, m * group_bytes + k), tile::advance(taps, k));
        }
      }
      arch::wgmma_commit();
    };
    issue_shift(0);
    after_first();
#pragma unroll 1
    for (unsigned index = 1; index < count; ++index) issue_shift(index);
  }

  /// Adds every piece of a tile. A piece is released once the next has begun, so the tensor cores do not run dry.
  TILEWELD_DEVICE void accumulate(sums_t& sums, int team, int tile, positions& at) const {
    operands used{-1, 0, -1};
    int shift = 0;
    int slab_shift = 0;  // the first that the current slab serves
#pragma unroll 1
    do {
      const int count = least(order_.piece_shifts, order_.shifts - shift);
      if (shift == slab_shift) shared().slabs[team].wait(at.slab);
      shared().piece_full[at.piece.stage].wait(is_streaming() ? at.piece.parity : 0);
      const std::uint32_t rows = arch::shared_address(slab(team, at.slab.stage)) +
                                 (Tile::pairing == 1 ? lead_rows(call_, order_, slab_shift) * row_bytes : 0);
      const std::uint32_t weights = arch::shared_address(slot(at.piece.stage));
      const auto release_previous = [&] {
        arch::wgmma_wait<1>();
        if (used.piece >= 0) release(used, team, tile);
      };

      if constexpr (Tile::split) {
        // The tensor cores truncate as they add. So the small terms go first, and each piece has a sum of its own.
        sums_t partial = {};
        issue<__nv_bfloat16>(partial, rows + order_.part_bytes(), weights + Tile::tap_bytes / 2, shift - slab_shift,
                             count, release_previous);
        issue<float>(partial, rows, weights, shift - slab_shift, count, [] {});
        arch::wgmma_wait<0>(partial);
        sum_map<Tile>::add(sums, partial);
      } else {
        issue<T>(sums, rows, weights, shift - slab_shift, count, release_previous);
      }

      used = {used.piece + 1, at.piece.stage, -1};
      at.piece.advance(order_.piece_slots);
      shift += count;
      if (shift == order_.shifts || shift - slab_shift == order_.slab_shifts) {
        used.finished_slab = at.slab.stage;
        at.slab.advance(Tile::slab_slots);
        if (shift == order_.shifts) shift = 0;
        slab_shift = shift;
      }
    } while (used.piece + 1 < order_.pieces());
    arch::wgmma_wait<0>(sums);
    release(used, team, tile);
  }

  const layer_call<T>& call_;
  const schedule& order_;
};

template <class T, int Index>
__global__ void __launch_bounds__(tile_at(Index).threads(), 2 / tile_at(Index).teams)
    convolve_sm90(const __grid_constant__ layer_call<T> call, const __grid_constant__ schedule order) {
  if constexpr (arch::has_sm90a) {
    using Tile = tile_traits<T, Index>;
    constexpr int loader_registers = Tile::has_spare_registers ? 104 : Tile::split ? 88 : 72;
    constexpr int multiplier_registers = 256 - loader_registers;
    const hopper_block<Tile> block(call, order);
    arch::let_next_grid_start();
    block.start();
    arch::wait_for_previous_grid();
    const int warpgroup = arch::warpgroup_index();
    if (warpgroup >= Tile::teams) {
      if constexpr (Tile::teams == 2) arch::release_registers<loader_registers>();
      block.load(warpgroup - Tile::teams);
    } else {
      if constexpr (Tile::teams == 2) arch::claim_registers<multiplier_registers>();
      block.multiply(warpgroup);
    }
  }
}

}  // namespace detail::conv
TILEWELD_END_NAMESPACE
