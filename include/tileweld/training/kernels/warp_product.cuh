// A warp's product of rows that lie anywhere in memory, for the kernels that take a few samples through many steps.
//
// The order along k is free as long as both operands agree. So a lane loads 16 bytes of a row at once, and they serve
// two `mma`s with no transposition. The rows of b are taken in the order that leaves each lane with neighbouring sums.
#pragma once

#include <tileweld/gemm/kernels/sm80.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

/// The depth that is loaded at a time. Operands are padded to it with zeros, in rows that start on 16 bytes.
template <class G>
inline constexpr int chunk_depth = 4 * tile::vector_length<G>;

/// A matrix as [chunks, rows, chunk_depth]. Eight lanes then load 128 neighbouring bytes, which costs one access to a
/// cache or to shared memory.
template <class G>
struct chunked {
  G* data;
  int rows;

  TILEWELD_DEVICE G* at(int row, int k) const {
    const auto column = static_cast<unsigned>(k);
    return data + (index_t{column / chunk_depth<G>} * rows + row) * chunk_depth<G> + column % chunk_depth<G>;
  }
  TILEWELD_DEVICE uint4 operator()(int row, int k) const { return *reinterpret_cast<const uint4*>(at(row, k)); }
};

/// `Rows` rows of a by `Columns` rows of b, both multiples of 16. A lane has the sums of `lane_rows` rows, each for
/// `lane_columns` neighbouring columns.
template <class G, gemm::math Math, int Rows, int Columns>
class warp_product {
 public:
  static constexpr int lane_rows = Rows / 8;
  static constexpr int lane_columns = Columns / 4;

  TILEWELD_DEVICE static int row(int i) { return 8 * i + arch::lane_index() / 4; }
  TILEWELD_DEVICE static int first_column() { return arch::lane_index() % 4 * lane_columns; }
  TILEWELD_DEVICE sum_t<G> at(int i, int j) const { return sums_[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  /// Adds the chunks at `first`, `first + step` and so on below `end`. `load_a(row, k)` and `load_b(row, k)` give 16
  /// bytes from element k on. `Unroll` chunks of b are in flight at once, so that is the one which may be far away.
  template <int Unroll, class LoadA, class LoadB>
  TILEWELD_DEVICE void add(int first, int step, int end, const LoadA& load_a, const LoadB& load_b) {
    const int group = arch::lane_index() / 4;
    const int own_k = arch::lane_index() % 4 * tile::vector_length<G>;
#pragma unroll 1
    for (int start = first; start < end; start += Unroll * step) {
      uint4 b[Unroll][Columns / 8] = {};
#pragma unroll
      for (int chunk = 0; chunk < Unroll; ++chunk) {
        if (start + chunk * step >= end) continue;
#pragma unroll
        for (int j = 0; j < Columns / 8; ++j)
          b[chunk][j] = load_b(group / 2 * lane_columns + 2 * j + group % 2, start + chunk * step + own_k);
      }
#pragma unroll
      for (int chunk = 0; chunk < Unroll; ++chunk) {
        if (start + chunk * step >= end) continue;
        uint4 a[Rows / 8];
#pragma unroll
        for (int i = 0; i < Rows / 8; ++i) a[i] = load_a(row(i), start + chunk * step + own_k);
        multiply(a, b[chunk]);
      }
    }
  }

 private:
  using operand = gemm::mma_operand<gemm::traits<G, G, gemm::identity, gemm::k_major, Math>>;

  /// A lane's 16 bytes of each group of 8 rows, as the tile that an operand loads from.
  struct loaded_rows {
    const uint4* groups;

    TILEWELD_DEVICE gemm::operand_fragment<G> load(int pair, int half) const {
      const auto bytes = [&](const uint4& all) { return half == 0 ? uint2{all.x, all.y} : uint2{all.z, all.w}; };
      const uint2 upper = bytes(groups[2 * pair]);
      const uint2 lower = bytes(groups[2 * pair + 1]);
      const uint4 words = std::is_same_v<G, double> ? uint4{upper.x, upper.y, lower.x, lower.y}
                                                    : uint4{upper.x, lower.x, upper.y, lower.y};
      gemm::operand_fragment<G> fragment;
      memcpy(&fragment, &words, sizeof fragment);
      return fragment;
    }
  };

  TILEWELD_DEVICE void multiply(const uint4* a_rows, const uint4* b_rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      operand b[Columns / 16];
#pragma unroll
      for (int j = 0; j < Columns / 16; ++j) b[j].load(loaded_rows{b_rows}, j, half);
#pragma unroll
      for (int i = 0; i < Rows / 16; ++i) {
        operand a;
        a.load(loaded_rows{a_rows}, i, half);
#pragma unroll
        for (int j = 0; j < Columns / 8; ++j) a.multiply(sums_[i][j], b[j / 2], j % 2);
      }
    }
  }

  sum_t<G> sums_[Rows / 16][Columns / 8][4] = {};
};

}  // namespace detail::training
TILEWELD_END_NAMESPACE
