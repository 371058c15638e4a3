// A layer's time bias, skip and norm in both directions, as passes over the rows that its product has written.
#pragma once

#include <tileweld/ode/backward/kernels/walker.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// What the time biases' GEMMs read: a row for each sample of each evaluation, with any remainder after its `features`.
template <class G>
__global__ void list_time_features(const __grid_constant__ walk<G> all, const view<G, 2> to, int features) {
  for_each_index(to.size(), [&](index_t i) {
    const index_t row = i / to.extent(1);
    const auto evaluation = static_cast<int>(row / all.batch);
    const auto column = static_cast<int>(i % to.extent(1));
    const sum_t<G> value = all.time_feature(evaluation / all.method.stages, evaluation % all.method.stages,
                                            static_cast<int>(row % all.batch), column % features);
    to(row, column) = convert<G>(column < features ? value : remainder_of<G>(value));
  });
}

/// Of one layer, in one evaluation.
template <class Walker, class G>
class part_passes {
  using real = sum_t<G>;
  using values = real[Walker::run];

 public:
  TILEWELD_DEVICE part_passes(const Walker& block, const walk<G>& all, int index, int evaluation)
      : block_(block),
        layer_(all.layer[index]),
        next_inputs_(all.layer[index + 1].inputs),
        width_(all.widths[index]),
        epsilon_(all.epsilon),
        evaluation_(evaluation),
        batch_(all.batch) {}

  /// The next layer's inputs hold this one's activations, and become its outputs.
  TILEWELD_DEVICE void apply() const {
    const auto outputs = rows(next_inputs_);
    block_.for_each_row(layer_.width, [&](int sample, const auto& for_runs) {
      const auto for_sums = [&](const auto& body) {
        for_runs([&](int column) {
          values x;
          values terms[2] = {};
          tile::load_vector(x, outputs.at(sample, column));
          if (layer_.parts.time_bias) tile::load_vector(terms[0], rows(layer_.sums).at(sample, column));
          if (layer_.parts.skip) tile::load_vector(terms[1], rows(layer_.inputs).at(sample, column));
#pragma unroll
          for (int i = 0; i < Walker::run; ++i) x[i] += terms[0][i] + terms[1][i];
          body(column, x);
        });
      };
      const auto mean_of = [&](const auto& term) {
        real sum = 0;
        for_sums([&](int column, const values& x) {
#pragma unroll
          for (int i = 0; i < Walker::run; ++i) sum += column + i < width_ ? term(x[i]) : 0;
        });
        return Walker::row_total(sum) / static_cast<real>(width_);
      };
      if (!layer_.parts.norm)
        return for_sums([&](int column, const values& x) { block_.pass_on(outputs, sample, column, x); });

      const real mean = mean_of([](real x) { return x; });
      const real inverse_deviation = 1 / ::sqrt(mean_of([&](real x) { return (x - mean) * (x - mean); }) + epsilon_);
      for_sums([&](int column, values& x) {
        if (column == 0) inverse_deviation_of(sample) = inverse_deviation;
#pragma unroll
        for (int i = 0; i < Walker::run; ++i) x[i] = column + i < width_ ? (x[i] - mean) * inverse_deviation : 0;
        tile::store_vector(rows(layer_.standard).at(sample, column), x);
#pragma unroll
        for (int i = 0; i < Walker::run; ++i)
          x[i] = x[i] * layer_.norm[column + i] + layer_.norm[layer_.width + column + i];
        block_.pass_on(outputs, sample, column, x);
      });
    });
  }

  /// The layer's `sums` hold its outputs' gradients, and become those before the norm.
  TILEWELD_DEVICE void retrace() const {
    block_.for_each_row(layer_.width, [&](int sample, const auto& for_runs) {
      const auto for_gradients = [&](const auto& body) {
        for_runs([&](int column) {
          values gradients;
          values standard = {};
          tile::load_vector(gradients, rows(layer_.sums).at(sample, column));
          if (layer_.parts.norm) tile::load_vector(standard, rows(layer_.standard).at(sample, column));
          body(column, gradients, standard);
        });
      };
      real mean = 0;
      real slope = 0;
      if (layer_.parts.norm) {
        for_gradients([&](int column, const values& gradients, const values& standard) {
#pragma unroll
          for (int i = 0; i < Walker::run; ++i) {
            const real weighted = gradients[i] * layer_.norm[column + i];
            mean += weighted, slope += weighted * standard[i];
          }
        });
        mean = Walker::row_total(mean) / static_cast<real>(width_);
        slope = Walker::row_total(slope) / static_cast<real>(width_);
      }
      for_gradients([&](int column, values& gradients, values& standard) {
        if (layer_.parts.norm) {
          const real inverse_deviation = inverse_deviation_of(sample);
          tile::store_vector(rows(layer_.d_normed).at(sample, column), gradients);
#pragma unroll
          for (int i = 0; i < Walker::run; ++i) {
            const real before =
                (gradients[i] * layer_.norm[column + i] - mean - slope * standard[i]) * inverse_deviation;
            standard[i] *= gradients[i];
            gradients[i] = column + i < width_ ? before : 0;
          }
          tile::store_vector(rows(layer_.standard).at(sample, column), standard);
          tile::store_vector(rows(layer_.sums).at(sample, column), gradients);
        }
        values slopes;
        tile::load_vector(slopes, block_.gradients_of(layer_, evaluation_).at(sample, column));
#pragma unroll
        for (int i = 0; i < Walker::run; ++i) gradients[i] *= slopes[i];
        block_.pass_on(block_.gradients_of(layer_, evaluation_), sample, column, gradients);
      });
    });
  }

 private:
  TILEWELD_DEVICE typename Walker::rows rows(G* matrix) const {
    return block_.rows_of(matrix, evaluation_, layer_.width);
  }

  TILEWELD_DEVICE real& inverse_deviation_of(int sample) const {
    return layer_.inverse_deviations[index_t{evaluation_} * batch_ + block_.first + sample];
  }

  const Walker& block_;
  const walked_layer<G>& layer_;
  G* next_inputs_;
  int width_;  // without padding
  real epsilon_;
  int evaluation_;
  int batch_;
};

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
