// The portable kernel. A block is one team and computes one tile: 128 rows, 32 for each warp.
//
// Its shared memory holds one slab, one piece of weights and the epilogue's scratch. Nothing is double-buffered:
// several blocks fit on a multiprocessor, and cover each other's waits.
#pragma once

#include <tileweld/dilated_conv/kernels/load.cuh>
#include <tileweld/dilated_conv/kernels/store_elements.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::dilated_conv {

/// Starts the team's copy of `count` taps, for the tile's channels. The filter's own tiles may be wider.
template <class Tile>
TILEWELD_DEVICE void copy_piece(unsigned char* piece, const packed_filter<float>& filter, int first_channel, int chunk,
                                int first_tap, int count) {
  const filter_layout& layout = filter.layout;
  const unsigned char* from = filter.weights + first_channel % layout.tile_channels * row_bytes +
                              layout.offset(first_channel / layout.tile_channels, chunk, layout.chunks(), first_tap);
  for (int at = static_cast<int>(threadIdx.x) * vector_bytes; at < count * Tile::tap_bytes; at += pass_bytes) {
    arch::copy_async(arch::shared_address(piece + at),
                     from + at / Tile::part_bytes * layout.part_bytes() + at % Tile::part_bytes);
  }
}

/// Adds one tap, whose rows start at `first_row` of the slab.
template <class Tile>
TILEWELD_DEVICE void multiply_tap(typename Tile::sums& sums, std::uint32_t slab, int part_bytes, int first_row,
                                  std::uint32_t weights) {
  constexpr int parts = Tile::split ? 2 : 1;
  constexpr int high = 0;
  constexpr int low = parts - 1;
  const int lane = arch::lane_index();
  const int group = (static_cast<int>(threadIdx.x) / warp_size * 2 + lane / 8 % 2) * Tile::products;
  std::uint32_t a[parts][Tile::products][2][4];
#pragma unroll
  for (int i = 0; i < parts * Tile::products; ++i) {
    const int part = i / Tile::products;
    const int m = i % Tile::products;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const int row = first_row + (group + m) * 8 + lane % 8;
      arch::load_matrices(a[part][m][k], slab + part * part_bytes + vector_offset(row, 2 * k + lane / 16));
    }
  }
#pragma unroll
  for (int n = 0; n < Tile::channels / 8; ++n) {
    std::uint32_t b[parts][4];
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      arch::load_matrices(b[part],
                          weights + part * Tile::part_bytes + n * group_bytes + vector_offset(lane % 8, lane / 8));
    }
#pragma unroll
    for (int m = 0; m < Tile::products; ++m) {
      const auto add_product = [&](float (&to)[4], int a_part, int b_part) {
        arch::mma<typename Tile::element>(to, a[a_part][m][0], b[b_part][0], b[b_part][1]);
        arch::mma<typename Tile::element>(to, a[a_part][m][1], b[b_part][2], b[b_part][3]);
      };
      float (&sum)[4] = reinterpret_cast<float (&)[4]>(sums[m][4 * n]);
      if constexpr (Tile::split) {
        // The tensor cores truncate as they add. So the small terms go first, and each tap has a sum of its own.
        float partial[4] = {};
        add_product(partial, low, high);
        add_product(partial, high, low);
        add_product(partial, high, high);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] += partial[i];
      } else {
        add_product(sum, high, high);
      }
    }
  }
}

/// Adds the `count` taps of a piece, `shift_rows` apart in the slab from `first_row` on.
template <class Tile>
TILEWELD_DEVICE void multiply_taps(typename Tile::sums& sums, const unsigned char* slab, int part_bytes, int first_row,
                                   int shift_rows, const unsigned char* piece, int count) {
#pragma unroll 1
  for (int tap = 0; tap < count; ++tap, first_row += shift_rows, piece += Tile::tap_bytes) {
    multiply_tap<Tile>(sums, arch::shared_address(slab), part_bytes, first_row, arch::shared_address(piece));
  }
}

template <class Tile, access Mode>
TILEWELD_DEVICE void fill_slab(const layer_call<typename Tile::element>& call, const schedule& order,
                               const tile_place& place, std::uint32_t slab, int chunk, int first_shift) {
  slab_loader<Tile, Mode> loader(call, order);
  loader.start_tile(place);
  const auto raw = loader.copy(slab, chunk, first_shift);
  arch::commit_copies();
  const auto norm = loader.load_norm(chunk);
  arch::wait_for_copies();
  loader.activate(slab, norm, raw, {call.before, true, call.is_activated});
}

template <class T, int Index>
__global__ void __launch_bounds__(warpgroup_size, tile_at(Index).split ? 2 : 3)
    convolve_sm80(const __grid_constant__ layer_call<T> call, const __grid_constant__ schedule order,
                  const __grid_constant__ CUtensorMap /*boxes*/) {
  if constexpr (arch::has_sm80) {
    using Tile = tile_traits<T, Index>;
    unsigned char* slab = arch::dynamic_shared();
    unsigned char* piece = slab + order.slab_bytes;
    const int first_channel = static_cast<int>(blockIdx.y) * Tile::channels;
    const auto tile = static_cast<int>(blockIdx.x);
    const tile_place place = order.place(tile, Tile::rows, side::input);

    typename Tile::sums sums;
    sum_map<Tile>::start(sums, call.filter.finish.offset + first_channel);
    for (int chunk = 0; chunk < order.chunks; ++chunk) {
      for (int tap = 0; tap < order.shifts; tap += order.piece_shifts) {
        const int count = least(order.piece_shifts, order.shifts - tap);
        const int first_shift = order.slab_shifts == order.piece_shifts ? tap : 0;
        copy_piece<Tile>(piece, call.filter, first_channel, chunk, tap, count);
        if (tap != first_shift) {
          arch::commit_copies();
          arch::wait_for_copies();
        } else {
          with_access<Tile>(order.load, [&](auto mode) {
            fill_slab<Tile, decltype(mode)::value>(call, order, place, arch::shared_address(slab), chunk, tap);
          });
        }
        __syncthreads();
        const int first_row = lead_rows(call, order, first_shift) + (tap - first_shift) * order.shift_rows;
        multiply_taps<Tile>(sums, slab, order.part_bytes(), first_row, order.shift_rows, piece, count);
        __syncthreads();
      }
    }
    sum_map<Tile>::finish(sums, call.filter.finish, first_channel);

    const int warp = arch::warp_index();
    with_access<Tile>(order.store, [&](auto mode) {
      constexpr access store = decltype(mode)::value;
      tile_writer<Tile, store>(call, order, order.place(tile, Tile::rows), first_channel, warp)
          .write(sums, reinterpret_cast<float*>(piece + order.piece_bytes) + warp * scratch_floats(store));
    });
  }
}

}  // namespace detail::dilated_conv
TILEWELD_END_NAMESPACE
