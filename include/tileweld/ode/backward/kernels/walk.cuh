// The network in both directions, for a chunk of steps. A block owns a few samples, and its warps share their outputs.
//
//     recompute   from each step's saved state, all steps at once: every layer's inputs, and the activations' slopes
//     retrace     from the last step to the first, and through the tableau backwards: the slopes become the gradients
//
// Both go to memory anyway, for the weights' gradients. So each layer reads its operand back from there, through the
// caches, and no width is too large.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/ode/backward/plan.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/kernels/warp_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// Dense, padded matrices. Those of the chunk have a row for each sample of each evaluation.
template <class G>
struct walked_layer {
  int input_width;
  int width;
  const G* weight;
  const G* transposed;
  const sum_t<G>* bias;
  G* inputs;
  G* gradients;  // before the activation
};

template <class Real>
struct walked_step {
  Real begin;
  Real length;
  int slot;  // of the state after it in the trajectory, or -1
};

template <class Real>
struct walked_tableau {
  static constexpr int most = ode_tableau::max_stages;

  /// As in `slope_weight`, for a column below the row.
  TILEWELD_HOST_DEVICE static int place(int row, int column) { return row * (row - 1) / 2 + column; }

  int stages;
  Real weights[most * (most + 1) / 2];
  Real offsets[most];
};

template <class G>
struct walk {
  using real = sum_t<G>;

  int layers;
  walked_layer<G> layer[max_layers];
  activation function;
  ode_columns columns;
  int batch;
  int block_samples;
  int steps;
  walked_step<real> step[max_chunk_steps];
  walked_tableau<real> method;

  view<const real, 3> states;         // [steps, batch, state]: before each
  view<const real, 3> time_features;  // [evaluations, batch, columns]; optional
  view<const real, 2> conditioning;   // [batch, columns]
  view<real, 3> outputs;              // [evaluations, batch, outputs]
  int output_stages;                  // the first stages, whose outputs are needed
};

/// What only `retrace` takes.
template <class Real>
struct adjoint {
  view<const Real, 2> d_outputs;  // of a single evaluation, which is no step
  view<const Real, 3> d_trajectory;
  view<Real, 2> d_state;  // from after the chunk to before it
  view<Real, 2> d_conditioning;
  view<Real, 3> d_inputs;  // [stages, batch, padded columns]
};

template <class G, gemm::math Math>
class block_walker {
  using real = sum_t<G>;
  using product = training::warp_product<G, Math, warp_side, warp_side>;

 public:
  static constexpr int run = product::lane_columns;

  TILEWELD_DEVICE explicit block_walker(const walk<G>& all)
      : all_(all),
        first_(static_cast<int>(blockIdx.x) * all.block_samples),
        count_(least(all.block_samples, all.batch - first_)) {}

  /// Calls `body(sample, column)` for the block's samples. A thread gets the same ones for the same width.
  template <class Body>
  TILEWELD_DEVICE void for_each_element(int width, const Body& body) const {
    for (int i = static_cast<int>(threadIdx.x); i < count_ * width; i += walk_threads)
      body(first_ + i / width, i % width);
  }

  /// After a barrier, multiplies an evaluation's rows by `matrix`, and calls `finish(sample, first column, sums)`.
  template <class Finish>
  TILEWELD_DEVICE void multiply(const G* rows, int depth, const G* matrix, int width, const Finish& finish) const {
    constexpr int chunks_in_flight = std::is_same_v<G, double> ? 1 : 2;
    const int across = width / warp_side;
    __syncthreads();
    for (int item = arch::warp_index(); item < ceil_div(count_, warp_side) * across; item += walk_threads / warp_size) {
      const int first = item / across * warp_side;
      const int column = item % across * warp_side;
      const auto load = [&](const G* from, int row, int k) {
        return *reinterpret_cast<const uint4*>(from + index_t{row} * depth + k);
      };
      product sums;
      sums.template add<chunks_in_flight>(
          0, training::chunk_depth<G>, depth,
          [&](int row, int k) { return load(rows, first_ + least(first + row, count_ - 1), k); },
          [&](int row, int k) { return load(matrix, column + row, k); });
#pragma unroll
      for (int i = 0; i < product::lane_rows; ++i) {
        real own[run];
#pragma unroll
        for (int j = 0; j < run; ++j) own[j] = sums.at(i, j);
        if (first + product::row(i) < count_)
          finish(first_ + first + product::row(i), column + product::first_column(), own);
      }
    }
  }

  /// An evaluation's rows of one of the chunk's matrices.
  TILEWELD_DEVICE G* rows_of(G* matrix, int evaluation, int width) const {
    return matrix + index_t{evaluation} * all_.batch * width;
  }

 private:
  const walk<G>& all_;
  int first_;
  int count_;
};

TILEWELD_DEVICE bool is_among(const column_range& range, int column) {
  return column >= range.first && column < range.first + range.count;
}

/// Block (x, y) takes step y.
template <class G, gemm::math Math>
__global__ void __launch_bounds__(walk_threads) recompute(const __grid_constant__ walk<G> all) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    using walker = block_walker<G, Math>;
    const walker block(all);
    const walked_step<real>& step = all.step[blockIdx.y];
    const ode_columns& columns = all.columns;
    const int first_evaluation = static_cast<int>(blockIdx.y) * all.method.stages;
    arch::wait_for_previous_grid();
    for (int stage = 0; stage < all.method.stages; ++stage) {
      const int evaluation = first_evaluation + stage;
      const int pitch = all.layer[0].input_width;
      __syncthreads();
      block.for_each_element(pitch, [&](int sample, int column) {
        real value = 0;
        if (is_among(columns.state, column)) {
          for (int earlier = 0; earlier < stage; ++earlier) {
            value += all.method.weights[all.method.place(stage, earlier)] *
                     all.outputs(first_evaluation + earlier, sample, column - columns.state.first);
          }
          value = all.states(blockIdx.y, sample, column - columns.state.first) + step.length * value;
        } else if (is_among(columns.time, column)) {
          value = all.time_features.data() == nullptr
                      ? step.begin + all.method.offsets[stage] * step.length
                      : all.time_features(evaluation, sample, column - columns.time.first);
        } else if (is_among(columns.conditioning, column)) {
          value = all.conditioning(sample, column - columns.conditioning.first);
        }
        block.rows_of(all.layer[0].inputs, evaluation, pitch)[index_t{sample} * pitch + column] = convert<G>(value);
      });

      for (int index = 0; index < all.layers - (stage < all.output_stages ? 0 : 1); ++index) {
        const walked_layer<G>& layer = all.layer[index];
        block.multiply(block.rows_of(layer.inputs, evaluation, layer.input_width), layer.input_width, layer.weight,
                       layer.width, [&](int sample, int column, real(&values)[walker::run]) {
                         real other[walker::run];
                         tile::load_vector(other, layer.bias + column);
#pragma unroll
                         for (int i = 0; i < walker::run; ++i) values[i] += other[i];
                         if (index + 1 == all.layers) {
#pragma unroll
                           for (int i = 0; i < walker::run; ++i) {
                             if (column + i < all.outputs.extent(2))
                               all.outputs(evaluation, sample, column + i) = values[i];
                           }
                           return;
                         }
                         tile::differentiate(all.function, values, other);
                         const index_t at = index_t{sample} * layer.width + column;
                         tile::store_vector(block.rows_of(all.layer[index + 1].inputs, evaluation, layer.width) + at,
                                            values);
                         tile::store_vector(block.rows_of(layer.gradients, evaluation, layer.width) + at, other);
                       });
      }
    }
  }
}

template <class G, gemm::math Math>
__global__ void __launch_bounds__(walk_threads, 1)
    retrace(const __grid_constant__ walk<G> all, const __grid_constant__ adjoint<sum_t<G>> back) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    using walker = block_walker<G, Math>;
    const walker block(all);
    const walked_layer<G>& last = all.layer[all.layers - 1];
    const ode_columns& columns = all.columns;
    const int stages = all.method.stages;
    const auto d_input = [&](int stage, int sample, index_t column) { return back.d_inputs(stage, sample, column); };
    const auto add_inputs = [&](const view<real, 2>& to, const column_range& range) {
      if (to.data() == nullptr) return;
      block.for_each_element(static_cast<int>(range.count), [&](int sample, int column) {
        real sum = 0;
        for (int stage = 0; stage < stages; ++stage) sum += d_input(stage, sample, range.first + column);
        to(sample, column) += sum;
      });
    };
    arch::wait_for_previous_grid();
    for (int index = all.steps - 1; index >= 0; --index) {
      const walked_step<real>& step = all.step[index];
      for (int stage = stages - 1; stage >= 0; --stage) {
        const int evaluation = index * stages + stage;
        __syncthreads();
        block.for_each_element(last.width, [&](int sample, int column) {
          real value = 0;
          if (back.d_outputs.data() != nullptr) {
            if (column < back.d_outputs.extent(1)) value = back.d_outputs(sample, column);
          } else if (column < columns.state.count) {
            real& d_state = back.d_state(sample, column);
            if (stage == stages - 1 && step.slot >= 0) d_state += back.d_trajectory(step.slot, sample, column);
            value = all.method.weights[all.method.place(stages, stage)] * d_state;
            for (int later = stage + 1; later < stages; ++later)
              value += all.method.weights[all.method.place(later, stage)] *
                       d_input(later, sample, columns.state.first + column);
            value *= step.length;
          }
          block.rows_of(last.gradients, evaluation, last.width)[index_t{sample} * last.width + column] =
              convert<G>(value);
        });

        for (int number = all.layers - 1; number >= 0; --number) {
          const walked_layer<G>& layer = all.layer[number];
          block.multiply(block.rows_of(layer.gradients, evaluation, layer.width), layer.width, layer.transposed,
                         layer.input_width, [&](int sample, int column, real(&values)[walker::run]) {
                           if (number == 0) return tile::store_vector(&back.d_inputs(stage, sample, column), values);
                           G* place = block.rows_of(all.layer[number - 1].gradients, evaluation, layer.input_width) +
                                      index_t{sample} * layer.input_width + column;
                           real slopes[walker::run];
                           tile::load_vector(slopes, place);
#pragma unroll
                           for (int i = 0; i < walker::run; ++i) values[i] *= slopes[i];
                           tile::store_vector(place, values);
                         });
        }
      }
      __syncthreads();
      add_inputs(back.d_state, columns.state);
      add_inputs(back.d_conditioning, columns.conditioning);
    }
  }
}

/// The last state's gradient, from y's.
template <class Real>
__global__ void through_clamp(const view<Real, 2> d_state, const view<const Real, 2> d_y,
                              const view<const Real, 2> state, Real low, Real high) {
  for_each_index(d_state.size(), [&](index_t i) {
    const index_t sample = i / d_state.extent(1);
    const index_t column = i % d_state.extent(1);
    const bool is_clamped = state(sample, column) < low || state(sample, column) > high;
    d_state(sample, column) = d_y.data() == nullptr || is_clamped ? 0 : d_y(sample, column);
  });
}

}  // namespace detail::ode::backward
TILEWELD_END_NAMESPACE
