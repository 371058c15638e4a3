// The Hopper GEMM's shared memory, and the roles that fill and drain its ring of stages.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/gemm/plan.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/pipeline.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

inline constexpr int consumers = 2;
inline constexpr int consumer_rows = tile_m / consumers;
inline constexpr int consumer_warps = consumers * warpgroup_size / warp_size;
inline constexpr int hopper_threads = (1 + consumers) * warpgroup_size;
inline constexpr int preparing_warps = warpgroup_size / warp_size - 1;
inline constexpr int producer_registers = 40;
inline constexpr int consumer_registers = 232;
inline constexpr int ring_bytes = 192 * 1024;
inline constexpr int wgmma_depth_bytes = 32;
inline constexpr int wgmmas_per_stage = line_bytes / wgmma_depth_bytes;
inline constexpr int piece_rows = 16;
inline constexpr int store_slots = 2;

/// An operand's part of a stage is a run of TMA boxes with lines of 128 bytes. Row r of m or n starts a box at byte
/// 128 r, whichever axis the lines follow.
template <class In, major Major>
struct operand_boxes {
  static constexpr int depth = line_bytes / static_cast<int>(sizeof(In));
  static constexpr int rows = Major == major::k ? 64 : depth;
  static constexpr auto contiguous = Major == major::k ? arch::contiguous::k : arch::contiguous::mn;
  using box = tile::swizzled_tile<In, rows, depth>;

  /// The `slice`-th 32 bytes of depth, for wgmma.
  TILEWELD_DEVICE static std::uint64_t descriptor(std::uint32_t start, int slice) {
    if constexpr (Major == major::k) {
      return box::k_major(start, 0, slice * depth / wgmmas_per_stage);
    } else {
      return box::mn_major(start, slice * depth / wgmmas_per_stage);
    }
  }

  /// Of a tile's `Rows` rows, those in boxes that reach into a matrix with `rows_left` from the tile's first on. TMA
  /// takes longer to fill a box with zeros than to load one, and what the others hold reaches no sum that is stored.
  template <int Rows>
  TILEWELD_DEVICE static int loaded_rows(int rows_left) {
    return round_up(clamped(rows_left, 0, Rows), rows);
  }

  /// Loads the first `count` of `Rows` rows; if they are `shared`, every other box of them, into both blocks.
  template <int Rows>
  TILEWELD_DEVICE static void load(std::uint32_t to, const CUtensorMap& map, int batch, int first_row, int count,
                                   int stage, arch::mbarrier& full, bool shared, int rank) {
    constexpr std::uint16_t both_blocks = 0b11;
#pragma unroll
    for (int row = 0; row < Rows; row += rows) {
      if (row >= count) break;
      const int at[] = {batch, Major == major::k ? first_row + row : stage * depth,
                        Major == major::k ? stage * depth : first_row + row};
      if (!shared) {
        arch::tma_load(to + row * line_bytes, map, at, full);
      } else if (row / rows % 2 == rank) {
        arch::tma_load_multicast(to + row * line_bytes, map, at, full, both_blocks);
      }
    }
  }
};

template <class Traits>
struct hopper_params {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap c;
  schedule order;
  int m;
  int n;
  int stages;  // of one tile
  bool a_is_batched;
  bool b_is_batched;
  typename Traits::epilogue epilogue;

  TILEWELD_DEVICE int cluster() const { return order.cluster; }

  TILEWELD_DEVICE unsigned first_unit() const { return blockIdx.x >> (cluster() - 1); }
  TILEWELD_DEVICE unsigned unit_step() const { return gridDim.x >> (cluster() - 1); }

  /// Calls `body(unit)` for each of this block's units of work.
  template <class Body>
  TILEWELD_DEVICE void for_each_unit(const Body& body) const {
    for (unsigned unit = first_unit(); unit < order.units; unit += unit_step()) body(unit);
  }
};

template <class Traits, int Width>
struct hopper_storage {
  struct stage {
    unsigned char a[tile_m * line_bytes];
    unsigned char b[Traits::split ? 2 : 1][Width * line_bytes];
  };
  static constexpr int ring_size = ring_bytes / static_cast<int>(sizeof(stage));

  stage stages[ring_size];
  unsigned char slots[consumer_warps][store_slots][piece_rows * line_bytes];
  float column_terms[consumers][Width];
  tile::ring<ring_size> ring;
  arch::mbarrier b_is_ready[ring_size];  // where b is prepared
};

template <class Traits, int Width>
TILEWELD_DEVICE void produce(const hopper_params<Traits>& params, hopper_storage<Traits, Width>& shared) {
  using a_boxes = operand_boxes<typename Traits::in, Traits::a_major>;
  using b_boxes = operand_boxes<typename Traits::in, Traits::b_major>;
  constexpr int ring_size = hopper_storage<Traits, Width>::ring_size;
  constexpr int b_parts = Traits::packed ? 2 : 1;
  const int rank = arch::cluster_rank();
  tile::ring_position at;
  params.for_each_unit([&](unsigned unit) {
    const tile_place place = params.order.locate(unit, rank);
    const int b_batch = !Traits::packed && params.b_is_batched ? place.batch : 0;
    const int a_rows = a_boxes::template loaded_rows<tile_m>(params.m - place.row);
    const int b_rows = b_boxes::template loaded_rows<Width>(params.n - place.column);
    arch::wait_for_previous_grid();
    for (int stage = 0; stage < params.stages; ++stage, at.advance(ring_size)) {
      auto& to = shared.stages[at.stage];
      arch::mbarrier& full = shared.ring.acquire(at, (a_rows + b_parts * b_rows) * line_bytes);
      a_boxes::template load<tile_m>(arch::shared_address(to.a), params.a, params.a_is_batched ? place.batch : 0,
                                     place.row, a_rows, stage, full, false, rank);
#pragma unroll
      for (int part = 0; part < b_parts; ++part) {
        b_boxes::template load<Width>(arch::shared_address(to.b[part]), params.b, b_batch + part, place.column, b_rows,
                                      stage, full, params.cluster() > 1, rank);
      }
    }
  });
  // The other block's consumers arrive at this block's barriers, so it stays until they have.
  for (int i = 0; i < ring_size; ++i, at.advance(ring_size)) shared.ring.wait_until_free(at);
}

/// The floats themselves serve as the high part of a split b, since the tensor cores ignore their last 13 bits.
TILEWELD_DEVICE float4 low_part(const float4& x) {
  const auto low = [](float value) {
    constexpr std::uint32_t tf32_bits = 0xffffe000;
    return value - __uint_as_float(__float_as_uint(value) & tf32_bits);
  };
  return {low(x.x), low(x.y), low(x.z), low(x.w)};
}

/// Up to this depth a float sum is more than twice as accurate as that, so both parts are rounded, for a store more.
inline constexpr int short_sum_stages = 4;

TILEWELD_DEVICE void split_in_place(float4& x, float4& low) {
  const tile::halves parts[] = {tile::split_tf32(x.x), tile::split_tf32(x.y), tile::split_tf32(x.z),
                                tile::split_tf32(x.w)};
  reinterpret_cast<uint4&>(x) = {parts[0].high, parts[1].high, parts[2].high, parts[3].high};
  reinterpret_cast<uint4&>(low) = {parts[0].low, parts[1].low, parts[2].low, parts[3].low};
}

/// A warp transposes half of a box of 32 x 32 floats in place, a square of 4 x 4 in each lane. Eight lanes take the
/// squares (i, i ^ diagonal), which change places among themselves and meet no bank twice.
template <bool Split>
TILEWELD_DEVICE void transpose_half_box(unsigned char* box, unsigned char* low_box, int half) {
  using layout = operand_boxes<float, major::mn>::box;
  const int i = arch::lane_index() % 8;
  const int j = i ^ (arch::lane_index() / 8 + 4 * half);
  float square[4][4];
#pragma unroll
  for (int row = 0; row < 4; ++row)
    tile::load_vector(square[row], reinterpret_cast<const float*>(box + layout::offset(4 * i + row, 4 * j)));
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const float4 turned{square[0][row], square[1][row], square[2][row], square[3][row]};
    *reinterpret_cast<float4*>(box + layout::offset(4 * j + row, 4 * i)) = turned;
    if constexpr (Split) *reinterpret_cast<float4*>(low_box + layout::offset(4 * j + row, 4 * i)) = low_part(turned);
  }
}

/// Turns a float b along k and makes its low part, as far as it needs either, in a stage as it arrives. Its sum
/// has so many `stages`.
template <class Traits, int Width>
TILEWELD_DEVICE void prepare_stage(hopper_storage<Traits, Width>& shared, tile::ring_position at,
                                   [[maybe_unused]] int stages, int thread) {
  [[maybe_unused]] constexpr unsigned vectors = Width * line_bytes / sizeof(float4);
  unsigned char* high = shared.stages[at.stage].b[0];
  unsigned char* low = shared.stages[at.stage].b[Traits::split ? 1 : 0];
  shared.ring.wait(at);
  if constexpr (Traits::transposes_b) {
    constexpr int box_bytes = operand_boxes<float, major::mn>::box::bytes;
#pragma unroll 1
    for (int half = thread / warp_size; half < 2 * Width * line_bytes / box_bytes; half += preparing_warps)
      transpose_half_box<Traits::split>(high + half / 2 * box_bytes, low + half / 2 * box_bytes, half % 2);
  } else if (stages <= short_sum_stages) {
#pragma unroll 2
    for (unsigned i = thread; i < vectors; i += preparing_warps * warp_size)
      split_in_place(reinterpret_cast<float4*>(high)[i], reinterpret_cast<float4*>(low)[i]);
  } else {
#pragma unroll 4
    for (unsigned i = thread; i < vectors; i += preparing_warps * warp_size)
      reinterpret_cast<float4*>(low)[i] = low_part(reinterpret_cast<const float4*>(high)[i]);
  }
  arch::fence_async_shared();
  shared.b_is_ready[at.stage].arrive();
}

template <class Traits, int Width>
TILEWELD_DEVICE void prepare_b(const hopper_params<Traits>& params, hopper_storage<Traits, Width>& shared, int thread) {
  tile::ring_position at;
  params.for_each_unit([&](unsigned /*unit*/) {
    for (int stage = 0; stage < params.stages; ++stage, at.advance(shared.ring_size))
      prepare_stage(shared, at, params.stages, thread);
  });
}

/// A whole block's work, in which each consumer calls `consume` with its number.
template <class Traits, int Width, class Consume>
TILEWELD_DEVICE void take_roles(const hopper_params<Traits>& params, hopper_storage<Traits, Width>& shared,
                                const Consume& consume) {
  if (threadIdx.x == 0) {
    arch::prefetch_tensor_map(params.a);
    arch::prefetch_tensor_map(params.b);
    if constexpr (Traits::prepares_b) {
      for (arch::mbarrier& each : shared.b_is_ready) each.init(preparing_warps * warp_size);
    }
    shared.ring.init(1, consumer_warps * params.cluster());
  }
  arch::let_next_grid_start();
  if (params.cluster() > 1) {
    arch::sync_cluster();
  } else {
    __syncthreads();
  }

  if (const int warpgroup = arch::warpgroup_index(); warpgroup == 0) {
    arch::release_registers<producer_registers>();
    if (arch::warp_index() == 0) {
      if (arch::elect_one()) produce(params, shared);
    } else if constexpr (Traits::prepares_b) {
      prepare_b(params, shared, static_cast<int>(threadIdx.x) - warp_size);
    }
  } else {
    arch::claim_registers<consumer_registers>();
    consume(warpgroup - 1);
  }
}

/// One consumer's side of the ring.
template <class Traits, int Width>
class tile_multiplier {
 public:
  using storage = hopper_storage<Traits, Width>;

  TILEWELD_DEVICE tile_multiplier(storage& shared, int consumer, int cluster)
      : shared_(shared), consumer_(consumer), cluster_(cluster) {}

  /// Sums a tile's stages, and calls `meanwhile` once, halfway, while the tensor cores are busy. The sums past the
  /// first `columns` may keep any value. Split operands leave `sum` as it was until `at_first` returns, which they call
  /// behind their first products.
  template <class Meanwhile, class AtFirst = tile::do_nothing>
  TILEWELD_DEVICE void multiply(float (&sum)[Width / 2], int stages, int columns, const Meanwhile& meanwhile,
                                [[maybe_unused]] const AtFirst& at_first = {}) {
    if constexpr (Traits::split) {
      multiply_parts(sum, stages, meanwhile, at_first);
    } else {
      multiply_whole(sum, stages, columns, meanwhile);
    }
  }

 private:
  using in = typename Traits::in;
  using a_boxes = operand_boxes<in, Traits::a_major>;
  using b_boxes = operand_boxes<in, Traits::transposes_b ? major::k : Traits::b_major>;
  // wgmma can neither transpose nor split floats, but the way into registers can.
  static constexpr bool a_in_registers = !is_16_bit<in> && (Traits::a_major == major::mn || Traits::split);
  using a_fragments = std::uint32_t[wgmmas_per_stage][4];

  template <class Meanwhile>
  TILEWELD_DEVICE void multiply_whole(float (&sum)[Width / 2], int stages, int columns, const Meanwhile& meanwhile) {
    // Otherwise a stage's products must end before the next stage can reuse their registers.
    constexpr bool stages_overlap = !a_in_registers;
    [[maybe_unused]] tile::ring_position previous;
    for (int stage = 0; stage < stages; ++stage, at_.advance(storage::ring_size)) {
      a_fragments a;
      if constexpr (a_in_registers) {
        load_a(a, at_);
      } else {
        shared_.ring.wait(at_);
      }
      if constexpr (Traits::prepares_b) shared_.b_is_ready[at_.stage].wait(at_.parity);
      start_narrowest<is_trimmed(Width) ? trim_columns : Width>(sum, a, columns, stage > 0);
      if constexpr (stages_overlap) {
        if (stage > 0) shared_.ring.template release_after_wgmma<1>(previous, cluster_);
        previous = at_;
      }
      if (stage == (stages - 1) / 2) meanwhile();
      if constexpr (!stages_overlap) {
        arch::wgmma_wait<0>(sum, a);
        shared_.ring.release_as_warp(at_, cluster_);
      }
    }
    if constexpr (stages_overlap) {
      shared_.ring.template release_after_wgmma<0>(previous, cluster_);
      arch::pin(sum);
    }
  }

  /// The tensor cores truncate as they accumulate, so the small terms go first, and stages are added outside them.
  template <class Meanwhile, class AtFirst>
  TILEWELD_DEVICE void multiply_parts(float (&sum)[Width / 2], int stages, const Meanwhile& meanwhile,
                                      const AtFirst& at_first) {
    a_fragments floats;
    load_a(floats, at_);
    int stage = 0;
#pragma unroll 1
    do {
      a_fragments high;
      a_fragments low;
#pragma unroll
      for (int i = 0; i < 4 * wgmmas_per_stage; ++i) {
        const float x = __uint_as_float(floats[i / 4][i % 4]);
        const tile::halves both = Traits::packed ? tile::split_with_pair<true>(x) : tile::split_tf32(x);
        high[i / 4][i % 4] = both.high;
        low[i / 4][i % 4] = both.low;
      }
      if constexpr (Traits::prepares_b) shared_.b_is_ready[at_.stage].wait(at_.parity);
      float part[Width / 2];
      arch::wgmma_fence(part, high, low);
      if constexpr (Traits::packed) {
        issue<__nv_bfloat16>(part, low, 1, false);
      } else {
        issue(part, low, 0, false);
        issue(part, high, 1, true);
      }
      issue(part, high, 0, true);
      arch::wgmma_commit();
      if (stage == 0) {
        at_first();
#pragma unroll
        for (float& each : sum) each = 0;
        arch::pin(sum);  // or the zeros would get registers of their own
      }
      if (stage == (stages - 1) / 2) meanwhile();
      const tile::ring_position own = at_;
      at_.advance(storage::ring_size);
      // The last stage reads itself again. Were this load conditional, `floats` would hold registers throughout.
      load_a(floats, stage + 1 < stages ? at_ : own);
      arch::wgmma_wait<0>(part, high, low);
      shared_.ring.release_as_warp(own, cluster_);
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) sum[i] += part[i];
    } while (++stage < stages);
  }

  /// Once the stage has arrived.
  TILEWELD_DEVICE void load_a(a_fragments& a, tile::ring_position at) const {
    const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
    const unsigned char* from = shared_.stages[at.stage].a;
    shared_.ring.wait(at);
#pragma unroll
    for (int slice = 0; slice < wgmmas_per_stage; ++slice) {
      if constexpr (Traits::a_major == major::k) {
        const int row = consumer_ * consumer_rows + thread / warp_size * 16 + thread % 16;
        arch::load_matrices(a[slice],
                            arch::shared_address(from) + a_boxes::box::offset(row, 8 * slice + thread / 16 % 2 * 4));
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = consumer_ * consumer_rows + tile::sum_row(thread, 0) + i % 2 * 8;
          const int k = 8 * slice + i / 2 * 4 + thread % 4;
          a[slice][i] = *reinterpret_cast<const std::uint32_t*>(from + a_boxes::box::offset(k, row));
        }
      }
    }
  }

  /// Starts a stage's products, at the first width from `Columns` on that covers `columns`.
  template <int Columns>
  TILEWELD_DEVICE void start_narrowest(float (&sum)[Width / 2], a_fragments& a, int columns, bool accumulate) const {
    if constexpr (Columns < Width) {
      if (columns > Columns) return start_narrowest<Columns + trim_columns>(sum, a, columns, accumulate);
    }
    auto& first_sums = reinterpret_cast<float (&)[Columns / 2]>(sum);
    if constexpr (a_in_registers) arch::pin(a);
    arch::wgmma_fence(first_sums);
    issue(first_sums, a, 0, accumulate);
    arch::wgmma_commit();
  }

  template <class Operand = in, int Sums>
  TILEWELD_DEVICE void issue(float (&sum)[Sums], const a_fragments& a, int b_part, bool accumulate) const {
    const auto& stage = shared_.stages[at_.stage];
#pragma unroll
    for (int slice = 0; slice < wgmmas_per_stage; ++slice) {
      const std::uint64_t b = b_boxes::descriptor(arch::shared_address(stage.b[b_part]), slice);
      if constexpr (a_in_registers) {
        arch::wgmma<Operand>(sum, a[slice], b, accumulate || slice > 0);
      } else {
        const std::uint32_t rows = arch::shared_address(stage.a) + consumer_ * consumer_rows * line_bytes;
        arch::wgmma<Operand, a_boxes::contiguous, b_boxes::contiguous>(sum, a_boxes::descriptor(rows, slice), b,
                                                                       accumulate || slice > 0);
      }
    }
  }

  storage& shared_;
  int consumer_;
  int cluster_;
  tile::ring_position at_;
};

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
