// The Hopper product: persistent blocks of one producer and two consumer warpgroups, on tiles of 128 x Width.
//
//     producer     one thread keeps a ring of stages full by TMA, running ahead into the next tile. In a pair of
//                  blocks, each loads half of the operand that they share, for both.
//     consumer w   owns rows 64w to 64w + 63 of the tile, in registers.
//     its warps    each store their own 16 rows by TMA, in pieces 128 bytes wide, through two slots of shared memory.
//                  The last two pieces would wait for a slot, so they stay in registers until the next tile's
//                  products are under way.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/product/epilogue.cuh>
#include <tileweld/product/tiles.cuh>
#include <tileweld/tile/pipeline.cuh>
#include <tileweld/tile/swizzle.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::products {

inline constexpr int consumers = 2;
inline constexpr int consumer_rows = tile_m / consumers;
inline constexpr int consumer_warps = consumers * warpgroup_size / warp_size;
inline constexpr int hopper_threads = (1 + consumers) * warpgroup_size;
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

  /// Loads `Rows` rows; if they are `shared`, every other box of them, into both blocks.
  template <int Rows>
  TILEWELD_DEVICE static void load(std::uint32_t to, const CUtensorMap& map, int batch, int first_row, int stage,
                                   arch::mbarrier& full, bool shared, int rank) {
    constexpr std::uint16_t both_blocks = 0b11;
#pragma unroll
    for (int row = 0; row < Rows; row += rows) {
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
  CUtensorMap a[Traits::planes];
  CUtensorMap b[Traits::planes];
  CUtensorMap c;
  schedule order;
  int m;
  int n;
  int stages;  // of one tile
  bool a_is_batched;
  bool b_is_batched;
  typename Traits::epilogue epilogue;

  TILEWELD_DEVICE int cluster() const { return order.sharing == product_sharing::none ? 1 : 2; }

  /// Calls `body(unit)` for each of this block's units of work.
  template <class Body>
  TILEWELD_DEVICE void for_each_unit(const Body& body) const {
    const int halve = cluster() - 1;
    for (unsigned unit = blockIdx.x >> halve; unit < order.units; unit += gridDim.x >> halve) body(unit);
  }
};

template <class Traits, int Width>
struct hopper_storage {
  struct stage {
    unsigned char a[Traits::planes][tile_m * line_bytes];
    unsigned char b[Traits::planes][Width * line_bytes];
  };
  static constexpr int ring_size = ring_bytes / static_cast<int>(sizeof(stage));

  stage stages[ring_size];
  unsigned char slots[consumer_warps][store_slots][piece_rows * line_bytes];
  float column_terms[consumers][Width];
  tile::ring<ring_size> ring;
};

template <class Traits, int Width>
TILEWELD_DEVICE void produce(const hopper_params<Traits>& params, hopper_storage<Traits, Width>& shared) {
  using a_boxes = operand_boxes<typename Traits::in, Traits::a_major>;
  using b_boxes = operand_boxes<typename Traits::in, Traits::b_major>;
  constexpr int ring_size = hopper_storage<Traits, Width>::ring_size;
  const int rank = arch::cluster_rank();
  tile::ring_position at;
  params.for_each_unit([&](unsigned unit) {
    const tile_place place = params.order.locate(unit, rank);
    arch::wait_for_previous_grid();
    for (int stage = 0; stage < params.stages; ++stage, at.advance(ring_size)) {
      auto& to = shared.stages[at.stage];
      arch::mbarrier& full = shared.ring.acquire(at, sizeof to);
#pragma unroll
      for (int plane = 0; plane < Traits::planes; ++plane) {
        a_boxes::template load<tile_m>(arch::shared_address(to.a[plane]), params.a[plane],
                                       params.a_is_batched ? place.batch : 0, place.row, stage, full,
                                       params.order.sharing == product_sharing::a, rank);
        b_boxes::template load<Width>(arch::shared_address(to.b[plane]), params.b[plane],
                                      params.b_is_batched ? place.batch : 0, place.column, stage, full,
                                      params.order.sharing == product_sharing::b, rank);
      }
    }
  });
  // The other block's consumers arrive at this block's barriers, so it stays until they have.
  for (int i = 0; i < ring_size; ++i, at.advance(ring_size)) shared.ring.wait_until_free(at);
}

/// One warp's way out: 16 rows of 128 bytes at a time, through its two slots.
template <class Out>
class piece_writer {
 public:
  static constexpr int columns = line_bytes / static_cast<int>(sizeof(Out));
  static constexpr int sums = columns / 2;  // of one thread
  using layout = tile::swizzled_tile<Out, piece_rows, columns>;

  struct piece {
    std::uint32_t words[piece_rows * line_bytes / 4 / warp_size];
  };

  TILEWELD_DEVICE piece_writer(const CUtensorMap& map, unsigned char* slots) : map_(map), slots_(slots) {}

  TILEWELD_DEVICE static piece round(const float (&results)[sums]) {
    piece rounded;
#pragma unroll
    for (int i = 0; i < sums; ++i) {
      if constexpr (!is_16_bit<Out>) {
        rounded.words[i] = __float_as_uint(results[i]);
      } else if (i % 2 == 0) {
        rounded.words[i / 2] = arch::pack<Out>(results[i], results[i + 1]);
      }
    }
    return rounded;
  }

  TILEWELD_DEVICE void write(const piece& from, int batch, int row, int column) {
    const int lane = arch::lane_index();
    unsigned char* slot = slots_ + next_;
    next_ ^= layout::bytes;
    arch::wait_for_store_reads<store_slots - 1>();
    __syncwarp();
    if constexpr (is_16_bit<Out>) {
#pragma unroll
      for (int i = 0; i < sums / 2; i += 4) {
        arch::store_matrices(arch::shared_address(slot) + layout::offset(lane % 16, 4 * i + lane / 16 * 8),
                             {from.words[i], from.words[i + 1], from.words[i + 2], from.words[i + 3]});
      }
    } else {
#pragma unroll
      for (int i = 0; i < sums; i += 2) {
        *reinterpret_cast<uint2*>(slot + layout::offset(tile::sum_row(lane, i), tile::sum_column(lane, i))) = {
            from.words[i], from.words[i + 1]};
      }
    }
    arch::fence_async_shared();
    __syncwarp();
    if (arch::elect_one()) {
      arch::tma_store(map_, {batch, row, column}, arch::shared_address(slot));
      arch::commit_stores();
    }
  }

 private:
  const CUtensorMap& map_;
  unsigned char* slots_;
  int next_ = 0;
};

/// One consumer's side of the ring, and its sums.
template <class Traits, int Width>
class tile_multiplier {
 public:
  using storage = hopper_storage<Traits, Width>;

  TILEWELD_DEVICE tile_multiplier(storage& shared, int consumer, int cluster)
      : shared_(shared), consumer_(consumer), cluster_(cluster) {}

  /// Sums a tile's stages, and calls `meanwhile` once, halfway, while the tensor cores are busy.
  template <class Meanwhile>
  TILEWELD_DEVICE void multiply(float (&sum)[Width / 2], int stages, const Meanwhile& meanwhile) {
    [[maybe_unused]] tile::ring_position previous;
    for (int stage = 0; stage < stages; ++stage, at_.advance(storage::ring_size)) {
      const auto halfway = [&] {
        if (stage == (stages - 1) / 2) meanwhile();
      };
      shared_.ring.wait(at_);
      if constexpr (Traits::planes == 2) {
        add_split_stage(sum, stage > 0, halfway);
      } else if constexpr (a_in_registers) {
        add_stage_from_registers(sum, stage > 0, halfway);
      } else {
        arch::wgmma_fence(sum);
        issue(sum, 0, 0, stage > 0);
        arch::wgmma_commit();
        arch::wgmma_wait<1>();
        if (stage > 0) release(previous);
        previous = at_;
        halfway();
      }
    }
    if constexpr (Traits::planes == 1 && !a_in_registers) {
      arch::wgmma_wait<0>(sum);
      release(previous);
    }
  }

 private:
  using in = typename Traits::in;
  using a_boxes = operand_boxes<in, Traits::a_major>;
  using b_boxes = operand_boxes<in, Traits::b_major>;
  // wgmma cannot transpose floats, but registers can be filled in any order.
  static constexpr bool a_in_registers = !is_16_bit<in> && Traits::a_major == major::mn;

  TILEWELD_DEVICE void release(tile::ring_position at) {
    if (arch::lane_index() < cluster_) shared_.ring.empty[at.stage].arrive_in_block(arch::lane_index());
  }

  TILEWELD_DEVICE void issue(float (&sum)[Width / 2], int a_plane, int b_plane, bool accumulate) {
    const auto& stage = shared_.stages[at_.stage];
    const std::uint32_t a = arch::shared_address(stage.a[a_plane]) + consumer_ * consumer_rows * line_bytes;
    const std::uint32_t b = arch::shared_address(stage.b[b_plane]);
#pragma unroll
    for (int slice = 0; slice < wgmmas_per_stage; ++slice) {
      arch::wgmma<in, a_boxes::contiguous, b_boxes::contiguous>(sum, a_boxes::descriptor(a, slice),
                                                                b_boxes::descriptor(b, slice), accumulate || slice > 0);
    }
  }

  /// The tensor cores truncate as they accumulate, so the small terms go first, and each stage is added outside them.
  template <class Halfway>
  TILEWELD_DEVICE void add_split_stage(float (&sum)[Width / 2], bool accumulate, const Halfway& halfway) {
    float part[Width / 2];
    arch::wgmma_fence(part);
    issue(part, 1, 0, false);
    issue(part, 0, 1, true);
    issue(part, 0, 0, true);
    arch::wgmma_commit();
    halfway();
    arch::wgmma_wait<0>(part);
    release(at_);
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sum[i] = accumulate ? sum[i] + part[i] : part[i];
  }

  template <class Halfway>
  TILEWELD_DEVICE void add_stage_from_registers(float (&sum)[Width / 2], bool accumulate, const Halfway& halfway) {
    const auto& stage = shared_.stages[at_.stage];
    const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
    const int row = consumer_ * consumer_rows + tile::sum_row(thread, 0);
    std::uint32_t a[wgmmas_per_stage][4];
#pragma unroll
    for (int i = 0; i < 4 * wgmmas_per_stage; ++i) {
      const std::uint32_t offset = a_boxes::box::offset(i / 2 * 4 + thread % 4, row + i % 2 * 8);
      a[i / 4][i % 4] = *reinterpret_cast<const std::uint32_t*>(stage.a[0] + offset);
    }
    arch::wgmma_fence(sum, a);
#pragma unroll
    for (int slice = 0; slice < wgmmas_per_stage; ++slice) {
      arch::wgmma<in>(sum, a[slice], b_boxes::descriptor(arch::shared_address(stage.b[0]), slice),
                      accumulate || slice > 0);
    }
    arch::wgmma_commit();
    halfway();
    arch::wgmma_wait<0>(sum, a);
    release(at_);
  }

  storage& shared_;
  int consumer_;
  int cluster_;
  tile::ring_position at_;
};

template <class Traits, int Width>
TILEWELD_DEVICE void consume(const hopper_params<Traits>& params, hopper_storage<Traits, Width>& shared, int consumer) {
  using writer = piece_writer<typename Traits::out>;
  constexpr int pieces = Width / writer::columns;
  // Element terms take the registers that held pieces would.
  constexpr int held_pieces = pieces > store_slots && !has_element_terms<typename Traits::epilogue> ? store_slots : 0;
  constexpr int columns_per_thread = ceil_div(Width, warpgroup_size);
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  const int warp = arch::warp_index() - warpgroup_size / warp_size;
  const int rank = arch::cluster_rank();

  tile_multiplier<Traits, Width> multiplier(shared, consumer, params.cluster());
  writer out(params.c, shared.slots[warp][0]);
  tile_place place{-1, 0, 0};
  typename writer::piece held[store_slots] = {};
  const auto write = [&](const typename writer::piece& piece, int number) {
    out.write(piece, place.batch, place.row + warp * piece_rows, place.column + number * writer::columns);
  };
  const auto write_held = [&] {
    if (place.batch < 0) return;
#pragma unroll
    for (int i = pieces - held_pieces; i < pieces; ++i) write(held[i % store_slots], i);
  };

  float sum[Width / 2];
  fragment_terms<float, writer::sums> terms{};
  terms.rows = params.m;
  terms.columns = params.n;
  [[maybe_unused]] float column_terms[columns_per_thread] = {};
  arch::wait_for_previous_grid();
  params.for_each_unit([&](unsigned unit) {
    multiplier.multiply(sum, params.stages, [&] {
      write_held();
      place = params.order.locate(unit, rank);
      terms.batch = place.batch;
      terms.row = place.row + consumer * consumer_rows + tile::sum_row(thread, 0);
      terms.column = place.column + tile::sum_column(thread, 0);
      terms.fetch_rows(params.epilogue);
      terms.fetch_elements(params.epilogue);
#pragma unroll
      for (int i = 0; i < columns_per_thread; ++i) {
        const int column = place.column + (thread + i * warpgroup_size) % Width;
        column_terms[i] = column < params.n ? params.epilogue.column_term(place.batch, column) : 0;
      }
    });

    if constexpr (has_column_terms<typename Traits::epilogue>) {
      arch::sync_threads(1 + consumer, warpgroup_size);  // the last tile's have been read
#pragma unroll
      for (int i = 0; i < columns_per_thread; ++i) {
        if (thread < Width) shared.column_terms[consumer][thread + i * warpgroup_size] = column_terms[i];
      }
      arch::sync_threads(1 + consumer, warpgroup_size);
    }
#pragma unroll
    for (int number = 0; number < pieces; ++number) {
      float results[writer::sums];
      float of_column[writer::sums / 2] = {};
#pragma unroll
      for (int i = 0; i < writer::sums; ++i) results[i] = sum[number * writer::sums + i];
      if constexpr (has_column_terms<typename Traits::epilogue>) {
        const float* first = &shared.column_terms[consumer][number * writer::columns + tile::sum_column(thread, 0)];
#pragma unroll
        for (int i = 0; i < writer::sums / 2; i += 2) {
          const float2 pair = *reinterpret_cast<const float2*>(first + tile::sum_column(0, 2 * i));
          of_column[i] = pair.x;
          of_column[i + 1] = pair.y;
        }
      }
      terms.apply(params.epilogue, results, of_column);
      terms.column += writer::columns;
      if (number + 1 < pieces) terms.fetch_elements(params.epilogue);
      if (number < pieces - held_pieces) {
        write(writer::round(results), number);
      } else {
        held[number % store_slots] = writer::round(results);
      }
    }
  });
  write_held();
  arch::wait_for_store_reads();
}

template <class Traits, int Width>
__global__ void __launch_bounds__(hopper_threads, 1)
    product_sm90(const __grid_constant__ hopper_params<Traits> params) {
  if constexpr (arch::has_sm90a) {
    auto& shared = *arch::dynamic_shared<hopper_storage<Traits, Width>>();
    if (threadIdx.x == 0) {
      for (const CUtensorMap& map : params.a) arch::prefetch_tensor_map(map);
      for (const CUtensorMap& map : params.b) arch::prefetch_tensor_map(map);
      arch::prefetch_tensor_map(params.c);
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
      if (arch::warp_index() == 0 && arch::elect_one()) produce(params, shared);
    } else {
      arch::claim_registers<consumer_registers>();
      consume(params, shared, warpgroup - 1);
    }
  }
}

}  // namespace detail::products
TILEWELD_END_NAMESPACE
