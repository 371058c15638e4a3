// The Hopper GEMM: persistent blocks of one producer and two consumer warpgroups, on tiles of 128 x Width.
//
//     producer     one thread keeps a ring of stages full by TMA, running ahead into the next tile. In a pair of
//                  blocks, each loads half of b, for both.
//     preparers    the producer's other three warps transpose a float b, or add its low part, in each stage.
//     consumer w   owns rows 64w to 64w + 63 of the tile, in registers.
//     its warps    each store their own 16 rows by TMA, in pieces 128 bytes wide, through two slots of shared memory.
//                  The last two pieces would wait for a slot, so they stay in registers until the next tile's
//                  products are under way. Split operands have sums to spare, so there the whole tile does.
#pragma once

#include <tileweld/arch/mma.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/gemm/kernels/ring_sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

/// One warp's way out: 16 rows of 128 bytes at a time, through its two slots.
template <class Out, bool Turned>
class piece_writer {
 public:
  static constexpr int columns = line_bytes / static_cast<int>(sizeof(Out));
  static constexpr int sums = columns / 2;  // of one thread
  using layout = tile::swizzled_tile<Out, Turned ? columns : piece_rows, Turned ? piece_rows : columns>;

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
    } else if constexpr (Turned) {
      const std::uint32_t own = layout::offset(tile::sum_column(lane, 0), tile::sum_row(lane, 0));
#pragma unroll
      for (int i = 0; i < sums; ++i) {
        const std::uint32_t at = own ^ layout::offset(tile::sum_column(0, i), tile::sum_row(0, i));
        *reinterpret_cast<std::uint32_t*>(slot + at) = from.words[i];
      }
    } else {
      const std::uint32_t own = layout::offset(tile::sum_row(lane, 0), tile::sum_column(lane, 0));
#pragma unroll
      for (int i = 0; i < sums; i += 2) {
        const std::uint32_t at = own ^ layout::offset(tile::sum_row(0, i), tile::sum_column(0, i));
        *reinterpret_cast<uint2*>(slot + at) = {from.words[i], from.words[i + 1]};
      }
    }
    arch::fence_async_shared();
    __syncwarp();
    if (arch::elect_one()) {
      arch::tma_store(map_, {batch, Turned ? column : row, Turned ? row : column}, arch::shared_address(slot));
      arch::commit_stores();
    }
  }

 private:
  const CUtensorMap& map_;
  unsigned char* slots_;
  int next_ = 0;
};

/// A consumer's way from a tile's sums to memory.
template <class Traits, int Width>
class tile_finisher {
  using writer = piece_writer<typename Traits::out, Traits::turned>;
  using epilogue = typename Traits::epilogue;
  static constexpr int pieces = Width / writer::columns;
  static constexpr int columns_per_thread = ceil_div(Width, warpgroup_size);
  // Element terms take the registers that either way of hiding the stores would.
  static constexpr bool hides_stores = pieces > store_slots && !has_element_terms<epilogue>;

 public:
  /// Whether all of `finish` waits for the next tile's products, rather than only its last pieces.
  static constexpr bool is_late = hides_stores && Traits::split;

  TILEWELD_DEVICE tile_finisher(const hopper_params<Traits>& params, hopper_storage<Traits, Width>& shared,
                                int consumer)
      : params_(params),
        shared_terms_(shared.column_terms[consumer]),
        consumer_(consumer),
        out_(params.c, shared.slots[warp_][0]) {
    terms_.rows = params.m;
    terms_.columns = params.n;
  }

  /// While the tile's products are under way: starts to fetch its terms.
  TILEWELD_DEVICE void prepare(const tile_place& place) {
    write_held();
    place_ = place;
    terms_.batch = place.batch;
    terms_.row = place.row + consumer_ * consumer_rows + tile::sum_row(thread_, 0);
    terms_.column = place.column + tile::sum_column(thread_, 0);
    terms_.fetch_rows(params_.epilogue);
    terms_.fetch_elements(params_.epilogue);
#pragma unroll
    for (int i = 0; i < columns_per_thread; ++i) {
      const int column = place.column + (thread_ + i * warpgroup_size) % Width;
      column_terms_[i] = column < params_.n ? params_.epilogue.column_term(place.batch, column) : 0;
    }
  }

  /// It writes nothing before the first `prepare`.
  TILEWELD_DEVICE void finish(const float (&sum)[Width / 2]) {
    if constexpr (has_column_terms<epilogue>) share_column_terms();
#pragma unroll
    for (int number = 0; number < pieces; ++number) {
      if (!has_element_terms<epilogue> && !is_inside(number)) break;
      float results[writer::sums];
      float of_column[writer::sums / 2] = {};
#pragma unroll
      for (int i = 0; i < writer::sums; ++i) results[i] = sum[number * writer::sums + i];
      if constexpr (has_column_terms<epilogue>) {
        const float* first = shared_terms_ + number * writer::columns + tile::sum_column(thread_, 0);
#pragma unroll
        for (int i = 0; i < writer::sums / 2; i += 2) {
          const float2 pair = *reinterpret_cast<const float2*>(first + tile::sum_column(0, 2 * i));
          of_column[i] = pair.x;
          of_column[i + 1] = pair.y;
        }
      }
      terms_.apply(params_.epilogue, results, of_column);
      terms_.column += writer::columns;
      if (number + 1 < pieces) terms_.fetch_elements(params_.epilogue);
      if (number < first_held) {
        write(writer::round(results), number);
      } else {
        held_[number % store_slots] = writer::round(results);
      }
    }
  }

  TILEWELD_DEVICE void write_held() {
#pragma unroll
    for (int i = first_held; i < pieces; ++i) write(held_[i % store_slots], i);
  }

 private:
  static constexpr int first_held = hides_stores && !is_late ? pieces - store_slots : pieces;

  TILEWELD_DEVICE void share_column_terms() const {
    arch::sync_threads(1 + consumer_, warpgroup_size);  // the last tile's have been read
#pragma unroll
    for (int i = 0; i < columns_per_thread; ++i) {
      if (thread_ < Width) shared_terms_[thread_ + i * warpgroup_size] = column_terms_[i];
    }
    arch::sync_threads(1 + consumer_, warpgroup_size);
  }

  TILEWELD_DEVICE int first_row() const { return place_.row + warp_ * piece_rows; }
  TILEWELD_DEVICE int first_column(int number) const { return place_.column + number * writer::columns; }
  TILEWELD_DEVICE bool is_inside(int number) const {
    return first_row() < params_.m && first_column(number) < params_.n;
  }

  TILEWELD_DEVICE void write(const typename writer::piece& piece, int number) {
    if (is_inside(number)) out_.write(piece, place_.batch, first_row(), first_column(number));
  }

  const hopper_params<Traits>& params_;
  float* shared_terms_;
  int consumer_;
  int thread_ = static_cast<int>(threadIdx.x % warpgroup_size);
  int warp_ = arch::warp_index() - warpgroup_size / warp_size;
  writer out_;
  tile_place place_{0, 0, params_.n};
  fragment_terms<float, writer::sums> terms_{};
  float column_terms_[columns_per_thread] = {};
  typename writer::piece held_[store_slots] = {};
};

template <class Traits, int Width>
TILEWELD_DEVICE void consume(const hopper_params<Traits>& params, hopper_storage<Traits, Width>& shared, int consumer) {
  constexpr bool is_late = tile_finisher<Traits, Width>::is_late;
  const int rank = arch::cluster_rank();
  tile_multiplier<Traits, Width> multiplier(shared, consumer, params.cluster());
  tile_finisher<Traits, Width> finisher(params, shared, consumer);
  float sum[Width / 2];
  arch::wait_for_previous_grid();
  tile_place next = params.order.locate(params.first_unit(), rank);
  params.for_each_unit([&](unsigned unit) {
    const int columns = next.row + consumer * consumer_rows < params.m ? params.n - next.column : 0;
    const auto prepare = [&] {
      finisher.prepare(next);
      next = params.order.locate(unit + params.unit_step(), rank);
    };
    multiplier.multiply(sum, params.stages, columns, prepare, [&] {
      if (is_late) finisher.finish(sum);
    });
    if (!is_late) finisher.finish(sum);
  });
  is_late ? finisher.finish(sum) : finisher.write_held();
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
