// The end of a small layer's product: a warp takes 16 samples by 32 outputs through the epilogue, and stores them.
#pragma once

#include <tileweld/core/view.cuh>
#include <tileweld/gemm/epilogue.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr int fragment_rows = 16;
inline constexpr int fragment_columns = 32;
inline constexpr int fragment_sums = fragment_rows * fragment_columns / warp_size;  // of a lane

/// The rows of the outputs have room for an even length.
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
#pragma unroll
    for (int i = 0; i < fragment_sums; i += 2) {
      if (terms_.inside(i)) {
        *reinterpret_cast<tile::vector<Out, 2>*>(&outputs(0, terms_.row_of(i), terms_.column_of(i))) = {
            {convert<Out>(sums[i]), convert<Out>(sums[i + 1])}};
      }
    }
  }

 private:
  gemm::fragment_terms<float, fragment_sums> terms_{};
  float of_column_[fragment_sums / 2];
};

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
