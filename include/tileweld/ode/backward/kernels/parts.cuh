// A layer's time bias, skip and norm in both directions, as passes over the rows that its product has written.
#pragma once

#include <tileweld/ode/backward/kernels/walker.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// What the time biases' GEMMs read: a row for each sample of each evaluation.
template <class G>
__global__ void list_time_features(const __grid_constant__ walk<G> all, const view<G, 2> to) {
  for_each_index(to.size(), [&](index_t i) {
    const index_t row = i / to.extent(1);
    const auto evaluation = static_cast<int>(row / all.batch);
    to(row, i % to.extent(1)) =
        convert<G>(all.time_feature(evaluation / all.method.stages, evaluation % all.method.stages,
                                    static_cast<int>(row % all.batch), static_cast<int>(i % to.extent(1))));
  });
}

/// The next layer's inputs hold this one's activations, and become its outputs.
template <class Walker, class G>
TILEWELD_DEVICE void apply_parts(const Walker& block, const walk<G>& all, int index, int evaluation) {
  using real = sum_t<G>;
  using values = real[Walker::run];
  const walked_layer<G>& layer = all.layer[index];
  const auto rows = [&](G* matrix) { return block.rows_of(matrix, evaluation, layer.width); };
  const auto outputs = rows(all.layer[index + 1].inputs);
  block.for_each_row(layer.width, [&](int sample, const auto& for_runs) {
    const auto for_sums = [&](const auto& body) {
      for_runs([&](int column) {
        values x;
        values terms[2] = {};
        tile::load_vector(x, outputs.at(sample, column));
        if (layer.parts.time_bias) tile::load_vector(terms[0], rows(layer.sums).at(sample, column));
        if (layer.parts.skip) tile::load_vector(terms[1], rows(layer.inputs).at(sample, column));
#pragma unroll
        for (int i = 0; i < Walker::run; ++i) x[i] += terms[0][i] + terms[1][i];
        body(column, x);
      });
    };
    const auto mean_of = [&](const auto& term) {
      real sum = 0;
      for_sums([&](int column, const values& x) {
#pragma unroll
        for (int i = 0; i < Walker::run; ++i) sum += column + i < all.widths[index] ? term(x[i]) : 0;
      });
      return Walker::row_total(sum) / static_cast<real>(all.widths[index]);
    };
    if (!layer.parts.norm)
      return for_sums([&](int column, const values& x) { block.pass_on(outputs, sample, column, x); });

    const real mean = mean_of([](real x) { return x; });
    const real inverse_deviation = 1 / ::sqrt(mean_of([&](real x) { return (x - mean) * (x - mean); }) + all.epsilon);
    for_sums([&](int column, values& x) {
      if (column == 0)
        layer.inverse_deviations[index_t{evaluation} * all.batch + block.first + sample] = inverse_deviation;
#pragma unroll
      for (int i = 0; i < Walker::run; ++i)
        x[i] = column + i < all.widths[index] ? (x[i] - mean) * inverse_deviation : 0;
      tile::store_vector(rows(layer.standard).at(sample, column), x);
#pragma unroll
      for (int i = 0; i < Walker::run; ++i) x[i] = x[i] * layer.norm[column + i] + layer.norm[layer.width + column + i];
      block.pass_on(outputs, sample, column, x);
    });
  });
}

/// The layer's `sums` hold its outputs' gradients, and become those before the norm.
template <class Walker, class G>
TILEWELD_DEVICE void retrace_parts(const Walker& block, const walk<G>& all, int index, int evaluation) {
  using real = sum_t<G>;
  using values = real[Walker::run];
  const walked_layer<G>& layer = all.layer[index];
  const auto rows = [&](G* matrix) { return block.rows_of(matrix, evaluation, layer.width); };
  block.for_each_row(layer.width, [&](int sample, const auto& for_runs) {
    const auto for_gradients = [&](const auto& body) {
      for_runs([&](int column) {
        values gradients;
        values standard = {};
        tile::load_vector(gradients, rows(layer.sums).at(sample, column));
        if (layer.parts.norm) tile::load_vector(standard, rows(layer.standard).at(sample, column));
        body(column, gradients, standard);
      });
    };
    real mean = 0;
    real slope = 0;
    if (layer.parts.norm) {
      for_gradients([&](int column, const values& gradients, const values& standard) {
#pragma unroll
        for (int i = 0; i < Walker::run; ++i) {
          const real weighted = gradients[i] * layer.norm[column + i];
          mean += weighted, slope += weighted * standard[i];
        }
      });
      mean = Walker::row_total(mean) / static_cast<real>(all.widths[index]);
      slope = Walker::row_total(slope) / static_cast<real>(all.widths[index]);
    }
    for_gradients([&](int column, values& gradients, values& standard) {
      if (layer.parts.norm) {
        const real inverse_deviation = layer.inverse_deviations[index_t{evaluation} * all.batch + block.first + sample];
        tile::store_vector(rows(layer.d_normed).at(sample, column), gradients);
#pragma unroll
        for (int i = 0; i < Walker::run; ++i) {
          const real before = (gradients[i] * layer.norm[column + i] - mean - slope * standard[i]) * inverse_deviation;
          standard[i] *= gradients[i];
          gradients[i] = column + i < all.widths[index] ? before : 0;
        }
        tile::store_vector(rows(layer.standard).at(sample, column), standard);
        tile::store_vector(rows(layer.sums).at(sample, column), gradients);
      }
      values slopes;
      tile::load_vector(slopes, rows(layer.gradients).at(sample, column));
#pragma unroll
      for (int i = 0; i < Walker::run; ++i) gradients[i] *= slopes[i];
      block.pass_on(rows(layer.gradients), sample, column, gradients);
    });
  });
}

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
