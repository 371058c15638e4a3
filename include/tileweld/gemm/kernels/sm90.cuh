// The Hopper GEMM: persistent blocks of one producer and two consumer warpgroups, on tiles of 128 x Width.
//
//     producer     one thread keeps a ring of stages full by TMA, running ahead into the next tile. In a pair of
//                  blocks, each loads half of b, for both.
//     preparers    the producer's other three warps transpose a float b, or add its low part, in each stage.
//     consumer w   owns rows 64w to 64w + 63 of the tile, in registers.
//     its warps    each store their own 16 rows by TMA, in pieces 128 bytes wide, through two slots of shared memory.
//                  The last two pieces would wait for a slot, so they stay in registers until the next tile's
//                  products are under way.
#pragma once

#include <tileweld/arch/mma.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/gemm/kernels/ring_sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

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
    const int row = place.row + warp * piece_rows;
    const int column = place.column + number * writer::columns;
    if (row < params.m && column < params.n) out.write(piece, place.batch, row, column);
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
  tile_place next = params.order.locate(params.first_unit(), rank);
  params.for_each_unit([&](unsigned unit) {
    const int columns = next.row + consumer * consumer_rows < params.m ? params.n - next.column : 0;
    multiplier.multiply(sum, params.stages, columns, [&] {
      write_held();
      place = next;
      next = params.order.locate(unit + params.unit_step(), rank);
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
__global__ void __launch_bounds__(hopper_bound(hopper_threads), 1)
    gemm_sm90(const __grid_constant__ hopper_params<Traits> params) {
  if constexpr (arch::has_sm90a) {
    auto& shared = *arch::dynamic_shared<hopper_storage<Traits, Width>>();
    if (threadIdx.x == 0) arch::prefetch_tensor_map(params.c);
    take_roles(params, shared, [&](int consumer) { consume(params, shared, consumer); });
  }
}

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
