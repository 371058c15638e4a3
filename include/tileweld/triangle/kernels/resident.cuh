// The resident kernels for C up to 128, which need no cluster. ready.cuh describes the roles. Where H is over 128, two
// blocks share out the first stage's bands, and each normalises z for itself.
//
// The last stage writes its output over the loaded z, which is also the residual if there is one, and stores it from
// there. Its helpers measure t, so its normaliser issues the loads.
#pragma once

#include <tileweld/triangle/kernels/roles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// Whole pieces as they come from memory, each opening with z, and the ring that they are normalised into.
template <class T, int StageBytes, int Stages>
struct block_rings {
  using z_layout = pair_piece<T, block_span>;
  static constexpr int stages = Stages;

  alignas(1024) unsigned char data[stages][StageBytes];
  ready_ring<T, block_span, 2> ready;
  tile::ring<stages> loaded;

  /// By a whole warp: the block's `turn`-th piece, if it has that many. `load_more(place, address, barrier)` brings
  /// `more_bytes` after z.
  template <class Params, class LoadMore>
  TILEWELD_DEVICE void load(const Params& params, unsigned turn, int more_bytes, const LoadMore& load_more) {
    const unsigned piece = blockIdx.y + turn * gridDim.y;
    if (piece >= params.order.count) return;
    const int panels = ceil_div(params.weights.width.channels, z_layout::panel_columns);
    const piece_place place = params.order.locate(piece);
    const auto at = tile::ring_position::after<stages>(turn);
    const std::uint32_t to = arch::shared_address(data[at.stage]);
    fill_stage(loaded, at, panels * z_layout::panel_bytes + more_bytes, [&](arch::mbarrier& full) {
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        arch::tma_load(to + panel * z_layout::panel_bytes, params.z,
                       {place.entry, place.row, place.column, panel * z_layout::panel_columns}, full,
                       params.read_policy);
      }
      load_more(place, to + z_layout::bytes, full);
    });
  }

  /// The normaliser's role. It calls `begin()` before each piece.
  template <stage Which, class Begin>
  TILEWELD_DEVICE void normalise(const packed_weights<float>& weights, const piece_order& order, const Begin& begin) {
    constexpr int lanes = row_lanes(block_span);
    const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
    const int first_row = spread_row(thread / lanes);
    const row_form form = form_of_x<piece_traits<T>>(Which == stage::last && weights.gate_reads_raw);
    with_row_span<block_span>(weights.width.channels, [&](auto span) {
      tile::ring_position from;
      tile::ring_position to;
      for_each_piece(order, [&](unsigned /*piece*/) {
        begin();
        ready.ring.wait_until_free(to);
        loaded.wait(from);
        __syncwarp();
#pragma unroll 1
        for (int row = 0; row < piece_positions; row += warpgroup_size / lanes) {
          held_row<T, decltype(span)::value> held(thread);
          held.read(weights.width.channels, [&](int channel) {
            return data[from.stage] + z_layout::plain_offset(row, 0) + z_layout::offset(first_row, channel);
          });
          const float unit = held.normalise(weights, form, ready.x(to, weights.width), row + first_row);
          if (Which == stage::last && thread % lanes == 0) ready.x_units[to.stage][row + first_row] = unit;
        }
        // Either way, a fence publishes the rows to the products.
        if constexpr (Which == stage::first) {
          loaded.release(from);
        } else {
          arch::fence_async_shared();
        }
        ready.ring.full[to.stage].arrive();
        from.advance(stages);
        to.advance(ready.stages);
      });
    });
  }
};

template <class T>
struct block_first_storage {
  plane_slots<T, block_span> slots;
  block_rings<T, pair_piece<T, block_span>::bytes, 4> rings;
};

template <class T, int Hidden>
using block_last_storage = block_rings<T, pair_piece<T, block_span>::bytes + plane_piece<T, Hidden>::bytes,
                                       is_16_bit<T> && Hidden == block_span ? 6 : 4>;

template <class T>
__global__ void __launch_bounds__(hopper_bound(resident_threads), 1)
    first_resident(const __grid_constant__ resident_first_params params) {
  static_assert(sizeof(block_first_storage<T>) <= hopper_shared_bytes);
  if constexpr (arch::has_sm90a) {
    auto& shared = *arch::dynamic_shared<block_first_storage<T>>();
    auto& rings = shared.rings;
    if (threadIdx.x == 0) {
      arch::prefetch_tensor_map(params.z);
      rings.loaded.init(1, warpgroup_size);
      shared.slots.init(params.division);
      rings.ready.init(warpgroup_size + mask_warps * warp_size, busy_here(params.division.multipliers));
    }
    __syncthreads();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    constexpr int multiplier_registers = 208;
    constexpr int helper_registers = 24;
    take_roles<multiplier_registers, helper_registers>(
        [&](int warp) {
          if (warp < mask_warps) return read_masks(params, rings.ready);
          if (warp > mask_warps) return shared.slots.store(params);
          load_pieces(params,
                      [&](unsigned /*piece*/, unsigned turn) { rings.load(params, turn, 0, tile::do_nothing()); });
        },
        [&] { rings.template normalise<stage::first>(params.weights, params.order, tile::do_nothing()); },
        [&](int multiplier) { project_pieces(params, rings.ready, shared.slots, multiplier); });
  }
}

/// Only the helpers and the loads of t wait for the product, since all that depends on t follows them. The weights and
/// z are older than the first stage's own wait.
template <class T, int Hidden>
__global__ void __launch_bounds__(hopper_bound(resident_threads), 1)
    last_resident(const __grid_constant__ resident_last_params params) {
  static_assert(sizeof(block_last_storage<T, Hidden>) <= hopper_shared_bytes);
  if constexpr (arch::has_sm90a) {
    auto& rings = *arch::dynamic_shared<block_last_storage<T, Hidden>>();
    const widths width = params.weights.width;
    if (threadIdx.x == 0) {
      arch::prefetch_tensor_map(params.z);
      arch::prefetch_tensor_map(params.t);
      rings.loaded.init(1, output_bands(width));
      rings.ready.init(2 * warpgroup_size, output_bands(width));
    }
    __syncthreads();
    arch::let_next_grid_start();

    const auto t_at = [&](tile::ring_position at) {
      return piece_operand<T, contiguous::mn>{rings.data[at.stage] + pair_piece<T, block_span>::bytes, width.hidden};
    };
    const auto load = [&](unsigned turn) {
      rings.load(params, turn, params.t_bytes, [&](piece_place place, std::uint32_t to, arch::mbarrier& full) {
        arch::wait_for_previous_grid();
        arch::tma_load(to, params.t, {place.entry, 0, place.row, place.column}, full, params.read_policy);
      });
    };
    const auto help = [&](int warp) {
      tile::ring_position at;
      tile::ring_position from;
      arch::wait_for_previous_grid();
      for_each_piece(params.order, [&](unsigned piece) {
        prepare_t<Hidden>(params, piece, warp, rings.ready, at, [&] {
          rings.loaded.wait(from);
          return t_at(from);
        });
        from.advance(rings.stages);
      });
    };
    const auto normalise = [&] {
      // The other stages hold the two pieces that are ready, and the one that is being stored.
      constexpr unsigned ahead = block_last_storage<T, Hidden>::stages - 3;
      const bool loads = arch::warp_index() % warpgroup_warps == 0;
      unsigned turn = 0;
#pragma unroll 1
      for (; loads && turn < ahead; ++turn) load(turn);
      rings.template normalise<stage::last>(params.weights, params.order, [&] {
        if (loads) load(turn++);
      });
    };
    const auto multiply = [&](int band) {
      if (band >= output_bands(width)) return;
      output_band<T, block_span, Hidden> mine(params, band);
      tile::ring_position at;
      tile::ring_position from;
      tile::ring_position stored{-1};
      for_each_piece(params.order, [&](unsigned piece) {
        rings.loaded.wait(from);
        rings.ready.ring.wait(at);
        mine.update(rings.ready, at, t_at(from));
        if (mine.store(rings.data[from.stage] + band * pair_piece<T, band_rows>::bytes, piece, band)) {
          arch::wait_for_store_reads<1>();
          if (stored.stage >= 0) rings.loaded.release(stored);
        }
        stored = from;
        from.advance(rings.stages);
        at.advance(rings.ready.stages);
      });
      arch::wait_for_store_reads();
    };
    constexpr int multiplier_registers = Hidden == block_span ? 184 : 200;
    constexpr int helper_registers = Hidden == block_span ? 64 : 40;
    take_roles<multiplier_registers, helper_registers>(help, normalise, multiply);
  }
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
