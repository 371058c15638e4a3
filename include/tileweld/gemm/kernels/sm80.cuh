// The portable GEMM, for any strides: a block of eight warps for each tile of 128 x 128.
//
// Warp w owns 64 rows from 64 (w % 2) and 32 columns from 32 (w / 2), in registers. Stages of both operands, 64 bytes
// deep, pass through shared memory in the order that they have in global memory.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/gemm/plan.cuh>
#include <tileweld/tile/mma_double.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

inline constexpr int portable_threads = 256;
inline constexpr int portable_depth_bytes = 64;
inline constexpr int mma_depth_bytes = 32;
inline constexpr int fragment_rows = 16;
inline constexpr int warp_rows = 64;
inline constexpr int warp_columns = 32;
static_assert(portable_tile_n == tile_m, "both operands use one tile shape");

/// 16 rows of an operand, 32 bytes deep, held as mma.cuh's A, or as one B for each eight rows.
template <class In>
struct operand_fragment {
  using word = std::conditional_t<std::is_same_v<In, double>, double, std::uint32_t>;
  word words[16 / sizeof(word)];
};

template <class In>
TILEWELD_DEVICE bool lines_start_on(int bytes, const view<const In, 3>& stored, int batch) {
  return stored.stride(2) == 1 && stored.stride(1) * static_cast<int>(sizeof(In)) % bytes == 0 &&
         is_aligned(stored.data() + batch * stored.stride(0), bytes);
}

/// An operand in one stage.
template <class In, major Major>
struct operand_tile {
  static constexpr int depth = portable_depth_bytes / static_cast<int>(sizeof(In));
  static constexpr int lines = Major == major::k ? tile_m : depth;
  static constexpr int line_length = Major == major::k ? depth : tile_m;
  static constexpr int pitch = line_length + (Major == major::k ? tile::vector_length<In> : 8);

  static constexpr int run = tile::vector_length<In>;
  static constexpr int element_bytes = sizeof(In);
  static constexpr int passes = lines * line_length / run / portable_threads;

  alignas(tile::vector_bytes) In items[lines][pitch];

  /// The element with which this thread's run of a pass starts.
  TILEWELD_DEVICE static int first_of(int pass) { return (pass * portable_threads + arch::fresh_thread_index()) * run; }

  /// Where a thread finds its runs of the next stage, if they are aligned vectors along k. Rows past the matrix's edge
  /// repeat its last: their sums are dropped.
  struct cursor {
    const In* sources[passes];
    int offset = first_of(0) / line_length * pitch + first_of(0) % line_length;

    TILEWELD_DEVICE cursor(const view<const In, 3>& from, int batch, int row) {
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        const index_t line = least(index_t{row} + first_of(pass) / line_length, from.extent(1) - 1);
        sources[pass] = from.data() + from.offset(batch, line, first_of(pass) % line_length);
      }
    }
  };

  /// Starts the copy of a stage that k fills, and moves on to the next.
  TILEWELD_DEVICE void fetch(cursor& at) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      arch::copy_async(arch::shared_address(items[pass * lines / passes] + at.offset), at.sources[pass]);
      at.sources[pass] += depth;
    }
  }

  /// Starts the copy of any stage, from depth `k` on. `from` is `as_stored`, and what lies outside it becomes zeros.
  TILEWELD_DEVICE void fetch(const view<const In, 3>& from, int batch, int row, index_t k) {
    constexpr int word_bytes = greatest(element_bytes, 4);  // the least that an asynchronous copy moves
    const In* matrix = from.data() + batch * from.stride(0);
    const bool in_vectors = lines_start_on(tile::vector_bytes, from, batch);
    const bool in_words = lines_start_on(word_bytes, from, batch);
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int first = first_of(pass);
      const index_t outer = (Major == major::k ? row : k) + first / line_length;
      const index_t inner = (Major == major::k ? k : row) + first % line_length;
      const auto valid =
          static_cast<int>(outer < from.extent(1) ? clamped<index_t>(from.extent(2) - inner, 0, run) : 0);
      const In* source = valid > 0 ? matrix + outer * from.stride(1) + inner * from.stride(2) : matrix;
      In* to = &items[first / line_length][first % line_length];
      if (in_vectors) {
        arch::copy_async(arch::shared_address(to), source, valid * element_bytes);
      } else if (in_words) {
#pragma unroll
        for (int i = 0; i < run; i += word_bytes / element_bytes) {
          arch::copy_async<word_bytes>(arch::shared_address(to + i), i < valid ? source + i : source,
                                       clamped((valid - i) * element_bytes, 0, word_bytes));
        }
      } else {
        tile::vector<In, run> gathered{};
#pragma unroll
        for (int i = 0; i < run; ++i) {
          if (i < valid) gathered.items[i] = source[i * from.stride(2)];
        }
        *reinterpret_cast<tile::vector<In, run>*>(to) = gathered;
      }
    }
  }

  TILEWELD_DEVICE const In* at(int row, int k) const { return Major == major::k ? &items[row][k] : &items[k][row]; }

  template <bool IsB>
  TILEWELD_DEVICE operand_fragment<In> load(int row, int k) const {
    using word = typename operand_fragment<In>::word;
    constexpr int words = 16 / sizeof(word);
    constexpr int half_depth = mma_depth_bytes / 2 / element_bytes;
    const auto row_of = [&](int i) { return row + (IsB && words == 4 ? i / 2 : i % 2) * 8; };
    const auto k_of = [&](int i) { return k + (IsB && words == 4 ? i % 2 : i / 2) * half_depth; };
    const int lane = arch::lane_index();
    operand_fragment<In> fragment;
    if constexpr (Major == major::k && !std::is_same_v<In, double>) {
      arch::load_matrices(fragment.words, arch::shared_address(at(row_of(lane / 8) + lane % 8, k_of(lane / 8))));
    } else if constexpr (is_16_bit<In>) {
      arch::load_matrices<true>(fragment.words, arch::shared_address(at(row_of(lane / 8), k_of(lane / 8) + lane % 8)));
    } else {
#pragma unroll
      for (int i = 0; i < words; ++i)
        fragment.words[i] = *reinterpret_cast<const word*>(at(row_of(i) + lane / 4, k_of(i) + lane % 4));
    }
    return fragment;
  }
};

template <class Traits>
struct portable_stage {
  operand_tile<typename Traits::in, Traits::a_major> a;
  operand_tile<typename Traits::in, Traits::b_major> b;
};

/// 80 KB of stages.
inline constexpr int portable_ring_size = 4;

/// A fragment as the tensor cores take it: rounded, or in a high and a low part.
template <class Traits, bool IsB>
struct mma_operand {
  using in = typename Traits::in;
  operand_fragment<in> parts[Traits::split ? 2 : 1];

  template <class Tile>
  TILEWELD_DEVICE void load(const Tile& from, int row, int k) {
    parts[0] = from.template load<IsB>(row, k);
    if constexpr (std::is_same_v<in, float>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const tile::halves both = tile::split_tf32(__uint_as_float(parts[0].words[i]));
        parts[0].words[i] = both.high;
        if constexpr (Traits::split) parts[1].words[i] = both.low;
      }
    }
  }

  /// sum += this times the transpose of one half of `b`.
  TILEWELD_DEVICE void multiply(typename Traits::sum (&sum)[4], const mma_operand<Traits, true>& b, int half) const {
    if constexpr (std::is_same_v<in, double>) {
      tile::multiply_doubles(sum, parts[0].words[0], parts[0].words[1], b.parts[0].words[half]);
    } else {
      const auto add = [&](float (&to)[4], int a_part, int b_part) {
        arch::mma<in>(to, parts[a_part].words, b.parts[b_part].words[2 * half], b.parts[b_part].words[2 * half + 1]);
      };
      if constexpr (Traits::split) {
        float step[4] = {};  // added outside the tensor cores, which would truncate the sum
        add(step, 1, 0);
        add(step, 0, 1);
        add(step, 0, 0);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] += step[i];
      } else {
        add(sum, 0, 0);
      }
    }
  }
};

/// Finishes and stores the warp's 16 rows from `place` on.
template <class Traits, int Blocks>
TILEWELD_DEVICE void store_fragment(const typename Traits::sum (&sums)[Blocks][4], const tile_place& place,
                                    const view<typename Traits::out, 3>& c, const typename Traits::epilogue& epilogue) {
  using sum = typename Traits::sum;
  using out = typename Traits::out;
  constexpr int count = 4 * Blocks;
  const int lane = arch::fresh_thread_index() % warp_size;
  fragment_terms<sum, count> terms{place.batch,
                                   place.row + tile::sum_row(lane, 0),
                                   place.column + tile::sum_column(lane, 0),
                                   static_cast<int>(c.extent(1)),
                                   static_cast<int>(c.extent(2)),
                                   {},
                                   {}};
  terms.fetch_rows(epilogue);
  terms.fetch_elements(epilogue);
  sum results[count];
  sum of_column[count / 2];
#pragma unroll
  for (int i = 0; i < count; ++i) results[i] = sums[i / 4][i % 4];
#pragma unroll
  for (int i = 0; i < count / 2; ++i) {
    const int column = terms.column_of(i / 2 * 4 + i % 2);
    of_column[i] = column < terms.columns ? epilogue.column_term(place.batch, column) : 0;
  }
  terms.apply(epilogue, results, of_column);
#pragma unroll
  for (int i = 0; i < count; i += 2) {
    if (!terms.inside(i)) continue;
    out* to = &c(place.batch, terms.row_of(i), terms.column_of(i));
    const tile::vector<out, 2> pair{{convert<out>(results[i]), convert<out>(results[i + 1])}};
    if (terms.inside(i + 1) && c.stride(2) == 1 && is_aligned(to, sizeof pair)) {
      *reinterpret_cast<tile::vector<out, 2>*>(to) = pair;
    } else {
      to[0] = pair.items[0];
      if (terms.inside(i + 1)) to[c.stride(2)] = pair.items[1];
    }
  }
}

template <class Traits>
TILEWELD_DEVICE void multiply_tile(const typename Traits::args& args, const tile_place& place,
                                   const typename Traits::epilogue& epilogue) {
  constexpr int ring_size = portable_ring_size;
  constexpr int depth = portable_depth_bytes / static_cast<int>(sizeof(typename Traits::in));
  constexpr int down = warp_rows / fragment_rows;
  constexpr int across = warp_columns / fragment_rows;
  auto* ring = arch::dynamic_shared<portable_stage<Traits>>();
  const int row = arch::warp_index() % 2 * warp_rows;
  const int column = arch::warp_index() / 2 * warp_columns;

  typename Traits::sum sums[down][2 * across][4] = {};
  // Fetches the stage that starts at depth `ahead`, and multiplies the oldest one in the ring.
  constexpr int lead = (ring_size - 1) * depth;
  index_t ahead = 0;
  const auto advance = [&](const auto& fetch) {
    arch::wait_for_copies<ring_size - 2>();
    __syncthreads();
    fetch(ring[static_cast<unsigned>(ahead) / depth % ring_size]);
    arch::commit_copies();
    if (ahead < lead) return;
    const portable_stage<Traits>& now = ring[static_cast<unsigned>(ahead - lead) / depth % ring_size];
#pragma unroll
    for (int k = 0; k < depth; k += depth * mma_depth_bytes / portable_depth_bytes) {
      mma_operand<Traits, true> b[across];
#pragma unroll
      for (int j = 0; j < across; ++j) b[j].load(now.b, column + j * fragment_rows, k);
#pragma unroll
      for (int i = 0; i < down; ++i) {
        mma_operand<Traits, false> a;
        a.load(now.a, row + i * fragment_rows, k);
#pragma unroll
        for (int j = 0; j < 2 * across; ++j) a.multiply(sums[i][j], b[j / 2], j % 2);
      }
    }
  };

  // Working out a stage's addresses takes longer than its products, so aligned stages have a loop that does not. Split
  // or transposed operands leave no registers for it.
  if constexpr (!Traits::split && Traits::a_major == major::k && Traits::b_major == major::k) {
    const bool in_vectors = lines_start_on(tile::vector_bytes, args.a, place.batch) &&
                            lines_start_on(tile::vector_bytes, args.b, place.batch);
    typename decltype(ring->a)::cursor in_a(args.a, place.batch, place.row);
    typename decltype(ring->b)::cursor in_b(args.b, place.batch, place.column);
#pragma unroll 1
    for (; in_vectors && ahead + depth <= args.a.extent(2); ahead += depth) {
      advance([&](portable_stage<Traits>& to) {
        to.a.fetch(in_a);
        to.b.fetch(in_b);
      });
    }
  }
  for (; ahead - lead < args.a.extent(2); ahead += depth) {
    advance([&](portable_stage<Traits>& to) {
      if (ahead >= args.a.extent(2)) return;
      to.a.fetch(as_stored<Traits::a_major>(args.a), place.batch, place.row, ahead);
      to.b.fetch(as_stored<Traits::b_major>(args.b), place.batch, place.column, ahead);
    });
  }
#pragma unroll
  for (int i = 0; i < down; ++i) {
    store_fragment<Traits>(sums[i], {place.batch, place.row + row + i * fragment_rows, place.column + column}, args.c,
                           epilogue);
  }
}

template <class Traits>
__global__ void __launch_bounds__(portable_threads, Traits::split || sizeof(typename Traits::in) == 8 ? 1 : 2)
    gemm_sm80(const __grid_constant__ typename Traits::args args, const schedule order,
              const typename Traits::epilogue epilogue) {
  if constexpr (arch::has_sm80) {
    arch::wait_for_previous_grid();
    for (index_t unit = blockIdx.x; unit < order.units; unit += gridDim.x) {
      multiply_tile<Traits>(args, order.locate(unit, 0), epilogue);
    }
  }
}

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
