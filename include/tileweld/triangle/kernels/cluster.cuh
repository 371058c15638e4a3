// The resident kernels for C up to 384, whose weights fill the registers of up to four blocks. ready.cuh describes the
// roles.
//
// Every block of a cluster multiplies every piece, by its own bands. Each quarter of a piece is loaded and normalised
// by one block only, which copies it into the others' ready rings.
//
//     quarters   piece 0: 0 1 2 3   piece 1: 0 1 2 3   piece 2: ...
//     block               0 1 2 0            1 2 0 1            2 ...     in a cluster of three
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/triangle/kernels/roles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

inline constexpr int quarters = 4;
inline constexpr int quarter_rows = piece_positions / quarters;
inline constexpr int quarter_box_channels = 128;

/// This block's quarters as they come from memory, and the ring that the cluster normalises them into.
template <class T, int Span, int ReadyStages>
struct cluster_rings {
  static constexpr int stages = 8 / sizeof(T);
  static_assert(row_lanes(Span) * quarter_rows == warpgroup_size && max_cluster <= quarters);

  T data[stages][Span / quarter_box_channels][quarter_rows][quarter_box_channels];
  ready_ring<T, Span, ReadyStages> ready;
  tile::ring<stages> loaded;

  TILEWELD_DEVICE void init(int factor_threads, int busy_multipliers) {
    loaded.init(1, warpgroup_size);
    ready.init(quarters + factor_threads, busy_multipliers);
  }

  /// By a whole warp: this block's quarters of a piece, which is the `turn`-th of its cluster. In the first stage it
  /// also sends those whose place they take, because a copy holds up the thread that issues it.
  template <stage Which, class Params>
  TILEWELD_DEVICE void load(const Params& params, piece_place place, unsigned turn) {
#pragma unroll 1
    for (unsigned number = count_before(turn);; ++number) {
      const auto quarter = static_cast<int>(in_cluster(number) - turn * quarters);
      if (quarter >= quarters) break;
      if constexpr (Which == stage::first) send_earlier(number, params.weights.width);
      const auto at = tile::ring_position::after<stages>(number);
      fill_stage(loaded, at, sizeof(data[0]), [&](arch::mbarrier& full) {
#pragma unroll
        for (int box = 0; box < Span / quarter_box_channels; ++box) {
          arch::tma_load(arch::shared_address(data[at.stage][box]), params.z,
                         {place.entry, place.row, place.column + quarter * quarter_rows, box * quarter_box_channels},
                         full);
        }
      });
    }
  }

  /// By that warp, after the first stage's last load.
  TILEWELD_DEVICE void send_rest(const resident_first_params& params) {
    const unsigned count = count_before(ceil_div(params.order.count - blockIdx.y, gridDim.y));
#pragma unroll 1
    for (unsigned number = count; number < count + stages; ++number) send_earlier(number, params.weights.width);
  }

  /// The normaliser's role.
  template <stage Which>
  TILEWELD_DEVICE void normalise(const packed_weights<float>& weights, const piece_order& order) {
    const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
    const int row = spread_row(thread / row_lanes(Span));
    [[maybe_unused]] const int peer = arch::warp_index() % warpgroup_warps;
    const row_form form = form_of_x<piece_traits<T>>(Which == stage::last && weights.gate_reads_raw);
    tile::ring_position from;
    tile::ring_position to;
    int quarter = static_cast<int>(blockIdx.x);
    for_each_piece(order, [&](unsigned /*piece*/) {
      ready.ring.wait_until_free(to);
#pragma unroll 1
      for (; quarter < quarters; quarter += cluster_blocks(), from.advance(stages)) {
        loaded.wait(from);
        __syncwarp();
        held_row<T, Span> held(thread);
        // The boxes end in zeros, so whole spans can be read.
        held.read(Span, [&](int channel) {
          return &data[from.stage][channel / quarter_box_channels][row][channel % quarter_box_channels];
        });
        const int first = quarter * quarter_rows;
        const float unit = held.normalise(weights, form, ready.x(to, weights.width), first + row);
        if (Which == stage::last && thread % row_lanes(Span) == 0) ready.x_units[to.stage][first + row] = unit;
        loaded.release(from);  // whose fence also publishes the rows to the copies and products
        if constexpr (Which == stage::last) {
          arch::sync_threads(normaliser_barrier, warpgroup_size);
          if (peer < cluster_blocks() && arch::elect_one()) send<Which>(to, first, peer, weights.width);
        }
      }
      quarter -= quarters;
      to.advance(ReadyStages);
    });
  }

 private:
  /// This block's quarters in the cluster's first pieces.
  TILEWELD_DEVICE static unsigned count_before(unsigned turn) {
    return (turn * quarters + gridDim.x - 1 - blockIdx.x) / gridDim.x;
  }

  /// Counts this block's quarter among all of the cluster's.
  TILEWELD_DEVICE static unsigned in_cluster(unsigned number) { return number * gridDim.x + blockIdx.x; }

  /// By a whole warp: the quarter that had this one's stage, once it is normalised.
  TILEWELD_DEVICE void send_earlier(unsigned number, widths width) {
    if (number < stages) return;
    const unsigned quarter = in_cluster(number - stages);
    loaded.wait_until_free(tile::ring_position::after<stages>(number));
    __syncwarp();
    if (arch::elect_one()) {
#pragma unroll 1
      for (int peer = 0; peer < cluster_blocks(); ++peer) {
        send<stage::first>(tile::ring_position::after<ReadyStages>(quarter / quarters),
                           static_cast<int>(quarter % quarters) * quarter_rows, peer, width);
      }
    }
    __syncwarp();
  }

  /// Hands the quarter that starts at row `first` to one block, which may be this one.
  template <stage Which>
  TILEWELD_DEVICE void send(tile::ring_position at, int first, int peer, widths width) {
    if (peer == static_cast<int>(blockIdx.x)) return ready.ring.full[at.stage].arrive();
    constexpr int slab_bytes = quarter_rows * slab_depth * sizeof(operand);
    constexpr int unit_bytes = Which == stage::last ? quarter_rows * sizeof(float) : 0;
    const auto x = ready.x(at, width);
    const std::uint32_t full = arch::address_in_block(ready.ring.full[at.stage].address(), peer);
    arch::announce_to_block(full, x.depth() / slab_depth * slab_bytes + unit_bytes);
#pragma unroll
    for (int channel = 0; channel < Span; channel += slab_depth) {
      if (channel + slab_depth == Span && channel >= x.width) break;
      const std::uint32_t rows = arch::shared_address(x.data) + x.slab_start(channel) + x.row_distance(first);
      arch::mirror_to_block(rows, slab_bytes, peer, full);
    }
    if constexpr (unit_bytes > 0) {
      arch::mirror_to_block(arch::shared_address(&ready.x_units[at.stage][first]), unit_bytes, peer, full);
    }
  }
};

template <class T, int Span>
struct cluster_first_storage {
  plane_slots<T, Span> slots;
  cluster_rings<T, Span, 3> rings;
};

template <class T, int Span>
struct cluster_last_storage {
  static constexpr int t_stages = 3;

  unsigned char slots[multipliers][pair_piece<T, band_rows>::bytes];
  unsigned char t_data[t_stages][plane_piece<T, max_resident_hidden(Span)>::bytes];
  cluster_rings<T, Span, 2> rings;
  tile::ring<t_stages> t_loaded;
  arch::mbarrier slot_is_ready[multipliers];  // free, and holding the residual if there is one
};

template <class T, int Span>
__global__ void __launch_bounds__(hopper_bound(resident_threads), 1)
    first_in_cluster(const __grid_constant__ resident_first_params params) {
  static_assert(sizeof(cluster_first_storage<T, Span>) <= hopper_shared_bytes);
  if constexpr (arch::has_sm90a) {
    auto& shared = *arch::dynamic_shared<cluster_first_storage<T, Span>>();
    auto& rings = shared.rings;
    if (threadIdx.x == 0) {
      rings.init(mask_warps * warp_size, params.division.multipliers);
      shared.slots.init(params.division);
    }
    arch::sync_cluster();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    constexpr int multiplier_registers = Span == wide_span ? 184 : 200;
    take_roles<multiplier_registers>(
        [&](int warp) {
          if (warp < mask_warps) return read_masks(params, rings.ready);
          if (warp > mask_warps) return shared.slots.store(params);
          load_pieces(params, [&](unsigned piece, unsigned turn) {
            rings.template load<stage::first>(params, params.order.locate(piece), turn);
          });
          rings.send_rest(params);
        },
        [&] { rings.template normalise<stage::first>(params.weights, params.order); },
        [&](int multiplier) { project_pieces(params, rings.ready, shared.slots, multiplier); });
    arch::sync_cluster();
  }
}

template <class T, int Span, int Hidden>
__global__ void __launch_bounds__(hopper_bound(resident_threads), 1)
    last_in_cluster(const __grid_constant__ resident_last_params params) {
  static_assert(sizeof(cluster_last_storage<T, Span>) <= hopper_shared_bytes);
  if constexpr (arch::has_sm90a) {
    auto& shared = *arch::dynamic_shared<cluster_last_storage<T, Span>>();
    auto& rings = shared.rings;
    const widths width = params.weights.width;
    if (threadIdx.x == 0) {
      for (arch::mbarrier& each : shared.slot_is_ready) each.init(1);
      shared.t_loaded.init(1, busy_here(output_bands(width)) * warpgroup_size);
      rings.init(warpgroup_size, output_bands(width));
    }
    arch::sync_cluster();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();

    constexpr bool has_room = Span + Hidden < held_depth;  // for the helpers to hold t in registers
    const auto wait_for_t = [&](tile::ring_position at) {
      shared.t_loaded.wait(at);
      return piece_operand<T, contiguous::mn>{shared.t_data[at.stage], width.hidden};
    };
    // Each helper measures 16 positions. Two of them also keep z and t coming, as far ahead as t has free stages.
    const auto help = [&](int warp) {
      constexpr int t_stages = cluster_last_storage<T, Span>::t_stages;
      const auto load = [&](unsigned turn) {
        const unsigned piece = blockIdx.y + turn * gridDim.y;
        if (piece >= params.order.count) return;
        const auto at = tile::ring_position::after<t_stages>(turn);
        if (warp == 0) rings.template load<stage::last>(params, params.order.locate(piece), turn);
        if (warp == 1) load_t(params, params.order.locate(piece), shared.t_data[at.stage], shared.t_loaded, at);
      };
#pragma unroll 1
      for (unsigned turn = 0; turn + 1 < t_stages; ++turn) load(turn);
#pragma unroll 1
      for (unsigned turn = 0; blockIdx.y + turn * gridDim.y < params.order.count; ++turn) {
        auto to = tile::ring_position::after<decltype(rings.ready)::stages>(turn);
        prepare_t<has_room ? Hidden : Span>(params, blockIdx.y + turn * gridDim.y, warp, rings.ready, to,
                                            [&] { return wait_for_t(tile::ring_position::after<t_stages>(turn)); });
        load(turn + t_stages - 1);
      }
    };
    const auto multiply = [&](int multiplier) {
      if (multiplier_number(multiplier) >= output_bands(width)) return;
      output_band<T, Span, Hidden> mine(params, multiplier_number(multiplier));
      unsigned char* slot = shared.slots[multiplier];
      arch::mbarrier& slot_is_ready = shared.slot_is_ready[multiplier];
      const auto prepare_slot = [&](unsigned piece) {
        if (threadIdx.x % warpgroup_size != 0) return;
        arch::wait_for_store_reads();
        slot_is_ready.arrive_expecting(params.has_residual ? sizeof(shared.slots[0]) : 0);
        if (!params.has_residual) return;
        mine.for_each_panel(slot, piece, [&](std::uint32_t panel, const int (&box)[4]) {
          arch::tma_load(panel, params.residual, box, slot_is_ready);
        });
      };
      tile::ring_position at;
      tile::ring_position from;
      int parity = 0;
      for_each_piece(params.order, [&](unsigned piece) {
        const auto t = wait_for_t(from);
        rings.ready.ring.wait(at);
        // A residual needs the products' time to arrive. Without one, the last store has that time to leave.
        if (params.has_residual) prepare_slot(piece);
        __syncwarp();
        mine.update(rings.ready, at, t);
        shared.t_loaded.release(from);
        if (!params.has_residual) prepare_slot(piece);
        slot_is_ready.wait(parity);
        mine.store(slot, piece, multiplier);
        parity ^= 1;
        from.advance(shared.t_stages);
        at.advance(rings.ready.stages);
      });
      arch::wait_for_store_reads();
    };
    take_roles<has_room ? 192 : 200, has_room ? 64 : 40>(
        help, [&] { rings.template normalise<stage::last>(params.weights, params.order); }, multiply);
    arch::sync_cluster();
  }
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
