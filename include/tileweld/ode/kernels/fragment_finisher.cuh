// The end of a small layer's product: a warp takes 16 samples by 32 outputs through the epilogue, and stores them.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/cluster.cuh>
#include <tileweld/core/view.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr int fragment_rows = 16;
inline constexpr int fragment_columns = 32;
inline constexpr int fragment_sums = fragment_rows * fragment_columns / warp_size;  // of a lane

/// A warp's partial sums of a fragment, in shared memory.
using fragment_part = float4[fragment_sums / 4][warp_size];

/// To the same place in another block of the cluster, whose barrier counts the bytes.
TILEWELD_DEVICE void send_part(fragment_part& to, const float* sums, int block, const arch::mbarrier& has_come) {
#pragma unroll
  for (int i = 0; i < fragment_sums / 4; ++i) {
    uint4 bits;
    memcpy(&bits, sums + 4 * i, sizeof bits);
    arch::store_async(arch::address_in_block(arch::shared_address(&to[i][arch::lane_index()]), block), bits,
                      arch::address_in_block(has_come.address(), block));
  }
}

TILEWELD_DEVICE void store_part(fragment_part& to, const float* sums) {
#pragma unroll
  for (int i = 0; i < fragment_sums; i += 4)
    to[i / 4][arch::lane_index()] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
}

TILEWELD_DEVICE void add_part(float (&totals)[fragment_sums], const fragment_part& part) {
#pragma unroll
  for (int i = 0; i < fragment_sums; i += 4) {
    const float4 four = part[i / 4][arch::lane_index()];
    totals[i] += four.x, totals[i + 1] += four.y, totals[i + 2] += four.z, totals[i + 3] += four.w;
  }
}

/// For the epilogues of wide.cuh. The rows of the outputs have room for an even length.
template <class Out, class Epilogue>
class fragment_finisher {
 public:
  /// Fetches the epilogue's terms, if the warp has a fragment.
  TILEWELD_DEVICE fragment_finisher(const view<Out, 3>& outputs, const Epilogue& epilogue, int row, int column,
                                    bool has_fragment) {
    terms_.row = row + tile::sum_row(arch::lane_index(), 0);
    terms_.column = column + tile::sum_column(arch::lane_index(), 0);
    terms_.rows = has_fragment ? static_cast<int>(outputs.extent(1)) : 0;
    terms_.columns = static_cast<int>(outputs.extent(2));
    terms_.fetch_rows(epilogue);
    terms_.fetch_elements(epilogue);
#pragma unroll
    for (int i = 0; i < fragment_sums / 2; ++i)
      of_column_[i] = epilogue.column_term(0, least(terms_.column_of(i / 2 * 4 + i % 2), terms_.columns - 1));
  }

  TILEWELD_DEVICE void finish(const view<Out, 3>& outputs, const Epilogue& epilogue,
                              float (&sums)[fragment_sums]) const {
    terms_.apply(epilogue, sums, of_column_);
    epilogue.for_each_pair(terms_, outputs.data(), terms_.rows, static_cast<int>(outputs.stride(1)),
                           [&](int i, Out* pair) { tile::store_vector(pair, {sums[i], sums[i + 1]}); });
  }

 private:
  gemm::fragment_terms<float, fragment_sums> terms_{};
  float of_column_[fragment_sums / 2];
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
