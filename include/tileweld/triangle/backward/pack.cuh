// The layers as the backward pass multiplies by them: with the norm before each folded in, so that their operand is
// the normalised tensor alone. The gradients of both then follow from those of the folded layer:
//
//     folded weight = weight norm.weight          d_weight      = d_folded norm.weight + d_bias norm.bias^T
//     folded bias   = bias + weight norm.bias     d_norm.weight = the column sums of d_folded weight
//                                                 d_norm.bias   = weight^T d_bias
#pragma once

#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/training/products.cuh>
#include <tileweld/triangle/backward/types.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// Layers that read one norm, as one matrix. Rows from `normed_rows` on read its input instead.
template <class G>
struct folded_layers {
  using real = sum_t<G>;

  void carve(arena& places, index_t rows, index_t columns, index_t normed) {
    normed_rows = normed;
    folded.carve(places, rows, columns);
    weight = training::take_matrix<real>(places, rows, columns);
    bias = training::take_vector<real>(places, rows);
    norm = training::take_matrix<real>(places, 2, columns);
  }

  void hold(const layer_norm_weights& given, training::transfers& copies) const {
    copies.copy(norm.select(0, 0), given.weight, 1);
    copies.copy(norm.select(0, 1), given.bias);
  }

  void hold(const linear_weights& given, index_t first_row, training::transfers& copies) const {
    copies.copy(weight.slice(0, first_row, given.weight.extent(0)), given.weight);
    copies.copy(bias.slice(0, first_row, given.weight.extent(0)), given.bias);
  }

  TILEWELD_DEVICE real norm_weight(index_t row, index_t column) const {
    return row < normed_rows ? norm(0, column) : 1;
  }
  TILEWELD_DEVICE real norm_bias(index_t row, index_t column) const { return row < normed_rows ? norm(1, column) : 0; }

  training::packed_linear<G> folded;
  view<real, 2> weight;
  view<real, 1> bias;
  view<real, 2> norm;  // its weight, then its bias
  index_t normed_rows = 0;
};

/// A warp for each row.
template <class G>
__global__ void fold_norm(const folded_layers<G> layers) {
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for_each_index(layers.weight.extent(0) * warp_size, [&](index_t thread) {
    const index_t row = thread / warp_size;
    sum_t<G> shift = 0;
    for (index_t column = arch::lane_index(); column < layers.weight.extent(1); column += warp_size) {
      const sum_t<G> weight = layers.weight(row, column);
      layers.folded.weight(row, column) = layers.folded.transposed(column, row) =
          convert<G>(weight * layers.norm_weight(row, column));
      shift += weight * layers.norm_bias(row, column);
    }
    shift = tile::sum_over_lanes(shift);
    if (arch::lane_index() == 0) layers.folded.bias(row) = layers.bias(row) + shift;
  });
}

template <class Real>
struct folded_gradients {
  static folded_gradients take(arena& memory, index_t rows, index_t columns) {
    return {training::take_matrix<Real>(memory, rows, columns), training::take_vector<Real>(memory, rows),
            training::take_matrix<Real>(memory, 2, columns)};
  }

  view<Real, 2> weight;  // of the folded layers, until `unfold_norm`
  view<Real, 1> bias;
  view<Real, 2> norm;
};

inline constexpr int unfold_threads = 256;

/// A block for each column.
template <class G>
__global__ void __launch_bounds__(unfold_threads)
    unfold_norm(const folded_layers<G> layers, const folded_gradients<sum_t<G>> gradients) {
  using real = sum_t<G>;
  const index_t column = blockIdx.x;
  real d_norm[2] = {};
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  for (index_t row = threadIdx.x; row < layers.normed_rows; row += unfold_threads) {
    real& d_weight = gradients.weight(row, column);
    d_norm[0] += d_weight * layers.weight(row, column);
    d_norm[1] += gradients.bias(row) * layers.weight(row, column);
    d_weight = d_weight * layers.norm(0, column) + gradients.bias(row) * layers.norm(1, column);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const real total = tile::reduce_by_block<unfold_threads>(d_norm[i], [](real a, real b) { return a + b; });
    if (threadIdx.x == 0) gradients.norm(i, column) = total;
  }
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
