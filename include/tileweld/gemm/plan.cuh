// Which kernel and tile a GEMM takes, and the order of its tiles. Host code can call all of it without a GPU.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/gemm/problem.cuh>

#include <initializer_list>
#include <limits>
#include <numeric>
#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

struct plan {
  bool hopper = false;
  int tile_n = 128;
  bool paired = false;      // two blocks, one above the other, load half of b each and multicast it
  const char* reason = "";  // why the kernel is the portable one
  int multiprocessors = 0;  // that take its tiles in turn, if it is known

  int cluster() const { return paired ? 2 : 1; }
  std::string text() const {
    return (hopper ? "wgmma GEMM 128x" : "mma GEMM 128x") + std::to_string(tile_n) + (paired ? " in pairs" : "");
  }
};

inline constexpr int tile_m = 128;
inline constexpr int portable_tile_n = 128;
/// The depth of one stage of the Hopper kernel, and the width of one of its stores.
inline constexpr int line_bytes = 128;

/// At the matrix's edge, the widest tile multiplies only as many times `trim_columns` as it needs.
inline constexpr int trim_columns = 64;
TILEWELD_HOST_DEVICE constexpr bool is_trimmed(int tile_n) { return tile_n == 256; }

/// A product of `math::packed` is good to 2^-20, which is what a float sum of a few hundred loses anyway.
inline bool can_be_packed(index_t depth, const device_facts& device) { return device.hopper && depth >= 256; }

template <class In>
index_t count_stages(const view<const In, 3>& operand) {
  return ceil_div(operand.extent(2) * size_of(operand.type()), line_bytes);
}

struct tile_place {
  int batch;
  int row;
  int column;
};

/// Numbers a GEMM's units of work: the tiles of single blocks, or the double tiles of pairs. Within a batch they run
/// down a band of `band_height` units, then across, so that those in flight together share operands in L2.
///
/// Blocks take units in turn, so where their number shares a factor with a batch's units, some would meet only the
/// light tiles at a ragged edge and others none. Whenever the turns repeat, the batches therefore start one unit on.
struct schedule {
  static constexpr unsigned band_height = 8;

  schedule(index_t batch, index_t m, index_t n, const plan& chosen)
      : cluster(chosen.cluster()),
        tile_n(chosen.tile_n),
        down(static_cast<unsigned>(ceil_div(m, tile_m * cluster))),
        across(static_cast<unsigned>(ceil_div(n, tile_n))),
        units(batch * down * across) {
    const bool is_ragged = (down > 1 && m % tile_m != 0) || (across > 1 && n % tile_n != 0);
    const auto takers = static_cast<unsigned>(chosen.multiprocessors / cluster);
    const unsigned common = std::gcd(takers, down * across);
    if (is_ragged && common > 1 && common < takers) drift = ~0U / (takers / common) + 1;
  }

  /// The tile of the block with this rank in its cluster. The second of a pair may lie outside the matrix.
  template <class Index>
  TILEWELD_HOST_DEVICE tile_place locate(Index unit, int rank) const {
    const unsigned per_batch = down * across;
    const auto batch = static_cast<unsigned>(unit / per_batch);
    const auto in_batch =
        static_cast<unsigned>((unit + static_cast<unsigned>(std::uint64_t{batch} * drift >> 32)) % per_batch);
    const unsigned band_top = in_batch / (band_height * across) * band_height;
    const unsigned height = least(unsigned{band_height}, down - band_top);
    const unsigned in_band = in_batch - band_top * across;
    const auto i = static_cast<int>(band_top + in_band % height);
    const auto j = static_cast<int>(in_band / height);
    return {static_cast<int>(batch), (cluster * i + rank) * tile_m, j * tile_n};
  }

  int cluster;
  int tile_n;
  unsigned down;
  unsigned across;
  index_t units;
  unsigned drift = 0;  // in 2^-32 units for each batch
};

struct sizes {
  index_t batch;
  index_t m;
  index_t n;
  index_t stages;  // of `line_bytes` along k
  bool split = false;
  bool streams_both = false;  // each entry of the batch has operands of its own
  bool packed = false;        // b is twice as large as a

  index_t tiles(int tile_n) const { return batch * ceil_div(m, tile_m) * ceil_div(n, tile_n); }
};

/// Cycles, as bench/refit fitted them on an H200.
struct costs {
  double loaded_kilobyte = 45.4;
  double split_stage = 73.6;  // it ends in a wait
  double epilogue_column = 4.23;
  double tile = 293;
};

/// A stage takes as long as the slower of the tensor cores and the block's loads.
inline double cycles_of_tile(const sizes& size, double columns, const costs& cost) {
  constexpr double tensor_cycles_per_column = 4;
  const double tensor = tensor_cycles_per_column * columns;
  const double stage = greatest(size.split ? 3 * tensor + cost.split_stage : tensor,
                                cost.loaded_kilobyte * (tile_m + columns) * line_bytes / 1024);
  return static_cast<double>(size.stages) * stage + cost.epilogue_column * columns + cost.tile;
}

/// Some block starts on a whole tile, and then meets the trimmed ones as often as they occur.
inline double estimate_cycles(const sizes& size, int tile_n, int multiprocessors, const costs& cost = {}) {
  const index_t across = greatest<index_t>(ceil_div(size.n, tile_n), 1);
  const index_t last_columns = is_trimmed(tile_n) ? round_up(size.n, trim_columns) - (across - 1) * tile_n : tile_n;
  const double whole = cycles_of_tile(size, tile_n, cost);
  const double saved =
      (whole - cycles_of_tile(size, static_cast<double>(last_columns), cost)) / static_cast<double>(across);
  const index_t waves = ceil_div(size.tiles(tile_n), multiprocessors);
  return whole + static_cast<double>(waves - 1) * (whole - saved);
}

/// The width with the least estimate; of equals, the one that reads the least.
///
/// Pairs gain 1 to 3% on large single GEMMs and on deep ones, and over 10% where the last tiles are ragged. They
/// lose a little on batches of small ones, unless both operands stream from memory or b is packed.
template <class Widths = all_widths>
plan fastest_hopper_plan(const sizes& size, int multiprocessors) {
  constexpr index_t deep_stages = 13;
  plan best{true};
  best.multiprocessors = multiprocessors;
  double best_cycles = std::numeric_limits<double>::infinity();
  for (const int tile_n : {256, 128, 64}) {
    if (!Widths::has(tile_n, size.split)) continue;
    if (const double cycles = estimate_cycles(size, tile_n, multiprocessors); cycles < best_cycles) {
      best.tile_n = tile_n;
      best_cycles = cycles;
    }
  }
  const index_t down = ceil_div(size.m, tile_m);
  const bool has_large_b = is_trimmed(best.tile_n) || size.packed;
  const index_t many_tiles_down = has_large_b ? 6 : 32;  // an odd last one then hardly matters
  const bool can_pair = best.tile_n > 64 && (down % 2 == 0 || down > many_tiles_down);  // one box cannot be halved
  const bool is_large = size.tiles(best.tile_n) > 4 * index_t{multiprocessors};
  const bool streams = size.packed || (size.streams_both && has_large_b);
  best.paired = can_pair && (streams || (is_large && (size.batch == 1 || size.stages >= deep_stages)));
  return best;
}

template <class Traits, class Widths>
plan choose_plan(const typename Traits::args& args, const device_facts& device) {
  const auto portable = [](const char* reason) { return plan{false, portable_tile_n, false, reason}; };
  if (!device.hopper) return portable(device.why_portable);
  if (!Traits::has_hopper_kernel) return portable("the wgmma GEMM takes no double");
  const auto c = Traits::stored_result(args);
  if (!fits_tma(as_stored<Traits::a_major>(args.a)) || !fits_tma(as_stored<Traits::b_major>(args.b)) || !fits_tma(c)) {
    return portable("the wgmma GEMM needs contiguous rows that start on multiples of 16 bytes");
  }
  if (args.keeps_padding && c.extent(2) * size_of(c.type()) % tma_alignment != 0) {
    return portable("the wgmma GEMM needs output rows that are multiples of 16 bytes long");
  }
  const sizes size{args.c.extent(0), args.c.extent(1),
                   args.c.extent(2), count_stages(args.a),
                   Traits::split,    args.c.extent(0) > 1 && args.a.stride(0) != 0 && args.b.stride(0) != 0,
                   Traits::packed};
  const plan best = fastest_hopper_plan<Widths>(size, device.multiprocessors);
  if (schedule(size.batch, size.m, size.n, best).units > (std::numeric_limits<int>::max)()) {
    return portable("the wgmma GEMM takes fewer than 2^31 tiles");
  }
  return best;
}

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
