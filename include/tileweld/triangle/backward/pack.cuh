// The layers as the backward pass multiplies by them: with the norm before each folded in, so that their operand is
// the normalised tensor alone. The gradients of both then follow from those of the folded layer:
//
//     folded weight = weight norm.weight          d_weight      = d_folded norm.weight + d_bias norm.bias^T
//     folded bias   = bias + weight norm.bias     d_norm.weight = the column sums of d_folded weight
//                                                 d_norm.bias   = weight^T d_bias
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/training/products.cuh>
#include <tileweld/triangle/backward/problem.cuh>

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
    norm = training::take_matrix<real>(places, 2, columns);
  }

  training::packed_linear<G> folded;
  view<real, 2> weight;
  view<real, 2> norm;  // its weight, then its bias
  index_t normed_rows = 0;
};

/// The caller's weights for one `folded_layers`, or their gradients.
template <class Norm, class Layer>
struct given_layers {
  static constexpr int most = 5;

  /// The layer that holds a row of the matrix. `row` becomes the layer's own.
  TILEWELD_DEVICE const Layer& locate(int& row) const {
    const int which = least(row / rows_each, most - 1);
    row -= which * rows_each;
    return layers[which];
  }

  Norm norm;
  Layer layers[most];
  int rows_each;  // but for the fifth
};

/// The layers that read z, and the one that reads t. A grid's y picks one.
template <class G, class All>
struct layer_groups {
  layer_groups(const folded_layers<G>& of_z, const folded_layers<G>& of_t, const All& all, widths width)
      : held{of_z, of_t},
        given{{all.norm_in, {all.proj_a, all.gate_a, all.proj_b, all.gate_b, all.gate_out}, width.hidden},
              {all.norm_out, {all.proj_out}, width.channels}} {}

  folded_layers<G> held[2];
  given_layers<decltype(All::norm_in), decltype(All::proj_a)> given[2];
};

/// A warp for each row. It runs beside the forward engine's packing, whose launch has waited for all before it.
template <class G>
__global__ void fold_norms(const __grid_constant__ layer_groups<G, triangle_weights> groups) {
  using real = sum_t<G>;
  const folded_layers<G>& to = groups.held[blockIdx.y];
  const auto& from = groups.given[blockIdx.y];
  const auto value_or = [](const any_view<1>& values, index_t at, real otherwise) {
    return values.data() != nullptr ? values.load<real>(at) : otherwise;
  };
  arch::let_next_grid_start();
  for_each_index(to.weight.extent(0) * warp_size, [&](index_t thread) {
    const index_t row = thread / warp_size;
    auto own_row = static_cast<int>(row);
    const linear_weights& layer = from.locate(own_row);
    const bool is_normed = row < to.normed_rows;
    real shift = 0;
    for (index_t column = arch::lane_index(); column < to.weight.extent(1); column += warp_size) {
      const real norm[] = {value_or(from.norm.weight, column, 1), value_or(from.norm.bias, column, 0)};
      const real weight = to.weight(row, column) = layer.weight.load<real>(own_row, column);
      to.folded.weight(row, column) = to.folded.transposed(column, row) =
          convert<G>(is_normed ? weight * norm[0] : weight);
      if (is_normed) shift += weight * norm[1];
      if (row == 0) to.norm(0, column) = norm[0], to.norm(1, column) = norm[1];
    }
    shift = tile::sum_to_first_lane(shift);
    if (arch::lane_index() == 0) to.folded.bias(row) = value_or(layer.bias, own_row, 0) + shift;
  });
  arch::wait_for_previous_grid();  // so that the next kernel waits for both
}

template <class Real>
struct folded_gradients {
  static folded_gradients take(arena& memory, index_t rows, index_t columns) {
    return {training::take_matrix<Real>(memory, rows, columns), training::take_vector<Real>(memory, rows)};
  }

  view<Real, 2> weight;
  view<Real, 1> bias;
};

inline constexpr int unfold_threads = 1024;

template <class G>
struct unfolding {
  layer_groups<G, triangle_gradients> groups;
  folded_gradients<sum_t<G>> gradients[2];
  bool accumulates;
};

/// Gives the caller the gradients that it asked for. A block for each column.
template <class G>
__global__ void __launch_bounds__(unfold_threads) unfold_norms(const __grid_constant__ unfolding<G> job) {
  using real = sum_t<G>;
  const folded_layers<G>& layers = job.groups.held[blockIdx.y];
  const folded_gradients<real>& from = job.gradients[blockIdx.y];
  const auto& to = job.groups.given[blockIdx.y];
  const auto give = [&](const auto& tensor, real value, auto... at) {
    if (tensor.data() == nullptr) return;
    tensor.store(job.accumulates ? tensor.template load<double>(at...) + value : value, at...);
  };
  const index_t column = blockIdx.x;
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  if (column >= layers.weight.extent(1)) return;
  real d_norm[2] = {};
  for (index_t row = threadIdx.x; row < layers.weight.extent(0); row += unfold_threads) {
    real d_weight = from.weight(row, column);
    const real d_bias = from.bias(row);
    if (row < layers.normed_rows) {
      d_norm[0] += d_weight * layers.weight(row, column);
      d_norm[1] += d_bias * layers.weight(row, column);
      d_weight = d_weight * layers.norm(0, column) + d_bias * layers.norm(1, column);
    }
    auto own_row = static_cast<int>(row);
    const linear_gradients& layer = to.locate(own_row);
    give(layer.weight, d_weight, own_row, column);
    if (column == 0) give(layer.bias, d_bias, own_row);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const real total = tile::sum_by_block<unfold_threads>(d_norm[i]);
    if (threadIdx.x == 0) give(i == 0 ? to.norm.weight : to.norm.bias, total, column);
  }
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
