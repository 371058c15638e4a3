// Which kernel and tile a product takes, and the order of its tiles. Host code can call all of it without a GPU.
#pragma once

#include <tileweld/core/tensor_map.cuh>
#include <tileweld/product/problem.cuh>

#include <initializer_list>
#include <limits>
#include <string>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// The operand that the two blocks of a cluster load half each and multicast.
enum class product_sharing { none, a, b };

struct product_plan {
  bool hopper = false;
  int tile_n = 128;
  product_sharing sharing = product_sharing::none;
  const char* reason = "";  // why the kernel is the portable one

  int cluster() const { return sharing == product_sharing::none ? 1 : 2; }
  std::string text() const {
    return (hopper ? "wgmma product 128x" : "mma product 128x") + std::to_string(tile_n) +
           (cluster() > 1 ? " in pairs" : "");
  }
};

namespace products {

inline constexpr int tile_m = 128;
inline constexpr int portable_tile_n = 128;
/// The depth of one stage of the Hopper kernel, and the width of one of its stores.
inline constexpr int line_bytes = 128;

/// Split operands need a second set of sums, which leaves no registers for the widest tile.
constexpr int widest_tile(bool split) { return split ? 128 : 256; }

template <class In>
index_t count_stages(const view<const In, 3>& operand) {
  return ceil_div(operand.extent(2) * size_of(operand.type()), line_bytes);
}

struct tile_place {
  int batch;
  int row;
  int column;
};

/// Numbers a product's units of work: the tiles of single blocks, or the double tiles of pairs. Within a batch they run
/// down a band of `band_height` units, then across, so that those in flight together share operands in L2.
struct schedule {
  static constexpr unsigned band_height = 8;

  schedule(index_t batch, index_t m, index_t n, const product_plan& plan, bool reversed)
      : sharing(plan.sharing),
        tile_n(plan.tile_n),
        down(static_cast<unsigned>(ceil_div(m, tile_m * (sharing == product_sharing::b ? 2 : 1)))),
        across(static_cast<unsigned>(ceil_div(n, tile_n * (sharing == product_sharing::a ? 2 : 1)))),
        units(batch * down * across),
        backwards(reversed) {}

  /// The tile of the block with this rank in its cluster. The second of a pair may lie outside the matrix.
  template <class Index>
  TILEWELD_HOST_DEVICE tile_place locate(Index unit, int rank) const {
    if (backwards) unit = static_cast<Index>(units) - 1 - unit;
    const unsigned per_batch = down * across;
    const auto in_batch = static_cast<unsigned>(unit % per_batch);
    const unsigned band_top = in_batch / (band_height * across) * band_height;
    const unsigned height = least(unsigned{band_height}, down - band_top);
    const unsigned in_band = in_batch - band_top * across;
    const auto i = static_cast<int>(band_top + in_band % height);
    const auto j = static_cast<int>(in_band / height);
    return {static_cast<int>(unit / per_batch), (sharing == product_sharing::b ? 2 * i + rank : i) * tile_m,
            (sharing == product_sharing::a ? 2 * j + rank : j) * tile_n};
  }

  product_sharing sharing;
  int tile_n;
  unsigned down;
  unsigned across;
  index_t units;
  bool backwards;
};

struct product_sizes {
  index_t batch;
  index_t m;
  index_t n;
  index_t stages;  // of `line_bytes` along k
  int planes = 1;
  bool split = false;
};

/// A stage takes as long as the slowest of the tensor cores, the block's own loads, and the whole card's reads of L2.
inline double estimate_cycles(const product_sizes& sizes, const product_plan& plan, int multiprocessors) {
  constexpr double tensor_cycles_per_column = 4;
  constexpr double block_bytes_per_cycle = 56;
  constexpr double l2_bytes_per_cycle_and_block = 28;
  constexpr double epilogue_cycles_per_column = 3;
  constexpr double tile_cycles = 300;
  constexpr double cluster_cycles = 500;

  const index_t blocks = schedule(sizes.batch, sizes.m, sizes.n, plan, false).units * plan.cluster();
  const double busy_share = least(1.0, static_cast<double>(blocks) / multiprocessors);
  const int shared_lines = plan.sharing == product_sharing::a   ? tile_m
                           : plan.sharing == product_sharing::b ? plan.tile_n
                                                                : 0;
  const double received = (tile_m + plan.tile_n) * line_bytes * sizes.planes;
  const double read = received - 0.5 * shared_lines * line_bytes * sizes.planes;
  const double stage =
      greatest(tensor_cycles_per_column * plan.tile_n * (sizes.split ? 3 : 1),
               greatest(received / block_bytes_per_cycle, busy_share * read / l2_bytes_per_cycle_and_block));
  const double one_tile =
      static_cast<double>(sizes.stages) * stage + epilogue_cycles_per_column * plan.tile_n + tile_cycles;
  const index_t waves = ceil_div(blocks, multiprocessors);
  return static_cast<double>(waves) * one_tile + (plan.cluster() - 1) * cluster_cycles;
}

/// The Hopper plan with the least estimate; of equals, the one that reads the least. `fixed_tile_n` may be 0.
inline product_plan fastest_hopper_plan(const product_sizes& sizes, int multiprocessors, int fixed_tile_n = 0) {
  product_plan best;
  double best_cycles = std::numeric_limits<double>::infinity();
  for (int tile_n = widest_tile(sizes.split); tile_n >= 64; tile_n /= 2) {
    if (fixed_tile_n != 0 && tile_n != least(fixed_tile_n, widest_tile(sizes.split))) continue;
    for (const product_sharing sharing : {product_sharing::b, product_sharing::a, product_sharing::none}) {
      if (sharing == product_sharing::b && tile_n == 64) continue;  // a single box cannot be halved
      const product_plan plan{true, tile_n, sharing};
      if (const double cycles = estimate_cycles(sizes, plan, multiprocessors); cycles < best_cycles) {
        best = plan;
        best_cycles = cycles;
      }
    }
  }
  return best;
}

template <class Traits>
product_plan choose_plan(const typename Traits::args& args, const device_facts& device, int fixed_tile_n = 0) {
  const auto portable = [](const char* reason) {
    return product_plan{false, portable_tile_n, product_sharing::none, reason};
  };
  if (!device.hopper) return portable(device.why_portable);
  if (!Traits::has_hopper_kernel) return portable("the wgmma product takes neither double nor transposed floats");
  if (!fits_tma(as_stored<Traits::a_major>(args.a, args.a.data())) || !is_aligned(args.a_low, tma_alignment) ||
      !fits_tma(as_stored<Traits::b_major>(args.b, args.b.data())) || !is_aligned(args.b_low, tma_alignment) ||
      !fits_tma(args.c)) {
    return portable("the wgmma product needs contiguous rows that start on multiples of 16 bytes");
  }
  const product_sizes sizes{args.c.extent(0),     args.c.extent(1), args.c.extent(2),
                            count_stages(args.a), Traits::planes,   Traits::split};
  const product_plan plan = fastest_hopper_plan(sizes, device.multiprocessors, fixed_tile_n);
  if (schedule(sizes.batch, sizes.m, sizes.n, plan, false).units > std::numeric_limits<int>::max()) {
    return portable("the wgmma product takes fewer than 2^31 tiles");
  }
  return plan;
}

}  // namespace products
}  // namespace detail
TILEWELD_END_NAMESPACE
