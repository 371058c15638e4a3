// The network in both directions, for a chunk of steps. A block owns a few samples, and its warps share their outputs.
//
//     recompute   from each step's saved state, all steps at once: every layer's inputs, and the activations' slopes
//     retrace     from the last step to the first, and through the tableau backwards: the slopes become the gradients
//
// Both go to memory, for the weights' gradients, and to the block's scratch as the next operand. The weights come
// through the caches, so no width is too large.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/ode/backward/plan.cuh>
#include <tileweld/tile/fetched.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/kernels/warp_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// Padded matrices. Those of the chunk are dense, with a row for each sample of each evaluation.
template <class G>
struct walked_layer {
  int input_width;
  int width;
  training::chunked<G> weight;
  training::chunked<G> transposed;
  sum_t<G>* bias;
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
  walk_shape shape;
  char* scratch;  // unless it is shared memory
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
};

/// Samples count from the block's first.
template <class G, gemm::math Math>
class block_walker {
  using real = sum_t<G>;
  using product = training::warp_product<G, Math, warp_samples, warp_outputs>;

 public:
  static constexpr int run = product::lane_columns;

  TILEWELD_DEVICE explicit block_walker(const walk<G>& all)
      : first(static_cast<int>(blockIdx.x) * all.shape.samples),
        all_(all),
        count_(least(all.shape.samples, all.batch - first)),
        scratch_(all.shape.is_shared
                     ? arch::dynamic_shared<G>()
                     : reinterpret_cast<G*>(all.scratch +
                                            (index_t{blockIdx.y} * gridDim.x + blockIdx.x) * all.shape.block_bytes)) {}

  TILEWELD_DEVICE real* floats_of(int sample) const {
    return reinterpret_cast<real*>(operand(2).data) + sample * all_.shape.floats;
  }

  /// Calls `body(sample, column)`. A thread gets the same ones for the same width.
  template <class Body>
  TILEWELD_DEVICE void for_each_element(int width, const Body& body) const {
    for (int i = static_cast<int>(threadIdx.x); i < count_ * width; i += walk_threads) body(i / width, i % width);
  }

  /// An evaluation's rows of one of the chunk's matrices, from the block's first on.
  TILEWELD_DEVICE view<G, 2> rows_of(G* matrix, int evaluation, int width) const {
    return {matrix + (index_t{evaluation} * all_.batch + first) * width, {count_, width}, {width, 1}};
  }

  /// Writes part of the next product's operand, and of its copy in memory.
  template <int Count>
  TILEWELD_DEVICE void pass_on(const view<G, 2>& rows, int sample, int column, const real (&values)[Count]) const {
    tile::store_vector(operand(turn_).at(sample, column), values);
    tile::store_vector(&rows(sample, column), values);
  }

  /// After a barrier, multiplies what was passed on by `matrix`, and calls `finish(sample, first column, sums, terms)`.
  /// `terms_at(sample, first column)` says where those lie: they load during the product.
  template <class Terms, class Finish>
  TILEWELD_DEVICE void multiply(const training::chunked<G>& matrix, int depth, const Terms& terms_at,
                                const Finish& finish) {
    using words = tile::fetched_vector<std::decay_t<decltype(*terms_at(0, 0))>, run>;
    constexpr int chunks_in_flight = std::is_same_v<G, double> ? 1 : 2;
    const int across = matrix.rows / warp_outputs;
    const training::chunked<G> rows = operand(turn_);
    turn_ ^= 1;
    __syncthreads();
    for (int item = arch::warp_index(); item < ceil_div(count_, warp_samples) * across;
         item += walk_threads / warp_size) {
      const int sample = item / across * warp_samples;
      const int column = item % across * warp_outputs;
      const auto live = [&](int row) { return least(sample + row, count_ - 1); };
      words fetched[product::lane_rows] = {};
#pragma unroll
      for (int i = 0; i < product::lane_rows; ++i) {
        const auto* from = terms_at(live(product::row(i)), column + product::first_column());
        if (from != nullptr && sample + product::row(i) < count_) fetched[i] = words::from(from);
      }
      product sums;
      sums.template add<chunks_in_flight>(
          0, training::chunk_depth<G>, depth, [&](int row, int k) { return rows(live(row), k); },
          [&](int row, int k) { return matrix(column + row, k); });
#pragma unroll
      for (int i = 0; i < product::lane_rows; ++i) {
        real own[run];
        real terms[run];
        fetched[i].widen(terms);
#pragma unroll
        for (int j = 0; j < run; ++j) own[j] = sums.at(i, j);
        if (sample + product::row(i) < count_)
          finish(sample + product::row(i), column + product::first_column(), own, terms);
      }
    }
  }

  int first;

 private:
  TILEWELD_DEVICE training::chunked<G> operand(int which) const {
    return {scratch_ + which * all_.shape.samples * all_.shape.widest, all_.shape.samples};
  }

  const walk<G>& all_;
  int count_;
  G* scratch_;
  int turn_ = 0;
};

TILEWELD_DEVICE bool is_among(const column_range& range, int column) {
  return column >= range.first && column < range.first + range.count;
}

inline constexpr int entering_run = 4;  // the columns of an evaluation's first operand that a thread takes

template <class G>
inline constexpr int walk_blocks = is_16_bit<G> ? 2 : 1;  // on a multiprocessor, at least

/// Block (x, y) takes step y.
template <class G, gemm::math Math>
__global__ void __launch_bounds__(walk_threads, walk_blocks<G>) recompute(const __grid_constant__ walk<G> all) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    using walker = block_walker<G, Math>;
    walker block(all);
    const walked_step<real>& step = all.step[blockIdx.y];
    const ode_columns& columns = all.columns;
    const int first_evaluation = static_cast<int>(blockIdx.y) * all.method.stages;
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for (int stage = 0; stage < all.method.stages; ++stage) {
      const int evaluation = first_evaluation + stage;
      const auto input_at = [&](int sample, int column) -> real {
        if (is_among(columns.conditioning, column))
          return all.conditioning(sample, column - columns.conditioning.first);
        if (is_among(columns.time, column)) {
          return all.time_features.data() == nullptr
                     ? step.begin + all.method.offsets[stage] * step.length
                     : all.time_features(evaluation, sample, column - columns.time.first);
        }
        if (!is_among(columns.state, column)) return 0;
        real slope = 0;
        for (int earlier = 0; earlier < stage; ++earlier) {
          slope += all.method.weights[all.method.place(stage, earlier)] *
                   all.outputs(first_evaluation + earlier, sample, column - columns.state.first);
        }
        return all.states(blockIdx.y, sample, column - columns.state.first) + step.length * slope;
      };
      __syncthreads();
      block.for_each_element(all.layer[0].input_width / entering_run, [&](int sample, int run) {
        real values[entering_run];
#pragma unroll
        for (int i = 0; i < entering_run; ++i) values[i] = input_at(block.first + sample, run * entering_run + i);
        block.pass_on(block.rows_of(all.layer[0].inputs, evaluation, all.layer[0].input_width), sample,
                      run * entering_run, values);
      });

      for (int index = 0; index < all.layers - (stage < all.output_stages ? 0 : 1); ++index) {
        const walked_layer<G>& layer = all.layer[index];
        const auto finish = [&](int sample, int column, real(&values)[walker::run], real(&terms)[walker::run]) {
#pragma unroll
          for (int i = 0; i < walker::run; ++i) values[i] += terms[i];
          if (index + 1 == all.layers) {
#pragma unroll
            for (int i = 0; i < walker::run; ++i) {
              if (column + i < all.outputs.extent(2))
                all.outputs(evaluation, block.first + sample, column + i) = values[i];
            }
            return;
          }
          tile::differentiate(all.function, values, terms);
          block.pass_on(block.rows_of(all.layer[index + 1].inputs, evaluation, layer.width), sample, column, values);
          tile::store_vector(&block.rows_of(layer.gradients, evaluation, layer.width)(sample, column), terms);
        };
        block.multiply(
            layer.weight, layer.input_width, [&](int /*sample*/, int column) { return layer.bias + column; }, finish);
      }
    }
  }
}

/// A sample's floats are the gradients of each stage's inputs, and then that of its state.
template <class G, gemm::math Math>
__global__ void __launch_bounds__(walk_threads, walk_blocks<G>)
    retrace(const __grid_constant__ walk<G> all, const __grid_constant__ adjoint<sum_t<G>> back) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    using walker = block_walker<G, Math>;
    walker block(all);
    const walked_layer<G>& last = all.layer[all.layers - 1];
    const auto state = static_cast<int>(all.columns.state.count);
    const int stages = all.method.stages;
    const auto d_inputs = [&](int stage, int sample) {
      return block.floats_of(sample) + stage * all.layer[0].input_width;
    };
    const auto d_state = [&](int sample) { return d_inputs(stages, sample); };
    const auto sum_stages = [&](int sample, index_t column) {
      real sum = 0;
      for (int stage = 0; stage < stages; ++stage) sum += d_inputs(stage, sample)[column];
      return sum;
    };
    const auto d_output = [&](const walked_step<real>& step, int stage, int sample, int column) -> real {
      if (back.d_outputs.data() != nullptr)
        return column < back.d_outputs.extent(1) ? back.d_outputs(block.first + sample, column) : 0;
      if (column >= state) return 0;
      if (stage == stages - 1 && step.slot >= 0)
        d_state(sample)[column] += back.d_trajectory(step.slot, block.first + sample, column);
      real sum = all.method.weights[all.method.place(stages, stage)] * d_state(sample)[column];
      for (int later = stage + 1; later < stages; ++later)
        sum += all.method.weights[all.method.place(later, stage)] *
               d_inputs(later, sample)[all.columns.state.first + column];
      return step.length * sum;
    };

    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    block.for_each_element(
        state, [&](int sample, int column) { d_state(sample)[column] = back.d_state(block.first + sample, column); });
    for (int index = all.steps - 1; index >= 0; --index) {
      for (int stage = stages - 1; stage >= 0; --stage) {
        const int evaluation = index * stages + stage;
        __syncthreads();
        block.for_each_element(last.width / entering_run, [&](int sample, int run) {
          real values[entering_run];
#pragma unroll
          for (int i = 0; i < entering_run; ++i)
            values[i] = d_output(all.step[index], stage, sample, run * entering_run + i);
          block.pass_on(block.rows_of(last.gradients, evaluation, last.width), sample, run * entering_run, values);
        });

        for (int number = all.layers - 1; number >= 0; --number) {
          const walked_layer<G>& layer = all.layer[number];
          const view<G, 2> slopes =
              block.rows_of(all.layer[greatest(number - 1, 0)].gradients, evaluation, layer.input_width);
          const auto finish = [&](int sample, int column, real(&values)[walker::run], const real(&terms)[walker::run]) {
            if (number == 0) return tile::store_vector(d_inputs(stage, sample) + column, values);
#pragma unroll
            for (int i = 0; i < walker::run; ++i) values[i] *= terms[i];
            block.pass_on(slopes, sample, column, values);
          };
          block.multiply(
              layer.transposed, layer.width,
              [&](int sample, int column) { return number == 0 ? nullptr : &slopes(sample, column); }, finish);
        }
      }
      __syncthreads();
      block.for_each_element(state, [&](int sample, int column) {
        d_state(sample)[column] += sum_stages(sample, all.columns.state.first + column);
      });
      block.for_each_element(static_cast<int>(back.d_conditioning.extent(1)), [&](int sample, int column) {
        back.d_conditioning(block.first + sample, column) +=
            sum_stages(sample, all.columns.conditioning.first + column);
      });
    }
    block.for_each_element(
        state, [&](int sample, int column) { back.d_state(block.first + sample, column) = d_state(sample)[column]; });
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
