// The network in both directions, for a chunk of steps. A block owns a few samples, and its warps share their outputs.
//
//     recompute   from each step's saved state, all steps at once: every layer's inputs, and the activations' slopes
//     retrace     from the last step to the first, and through the tableau backwards: the slopes become the gradients
//
// Both go to memory, for the weights' gradients, and to the block's scratch as the next operand. The weights come
// through the caches, so no width is too large.
#pragma once

#include <tileweld/arch/async_copy.cuh>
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
  training::weight_chunk* weight;
  training::weight_chunk* transposed;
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
  using product = training::warp_product<G, Math, warp_groups>;

 public:
  static constexpr int run = product::lane_outputs;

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

  /// Calls `body(sample, first column)` for runs of columns. A thread gets the same ones for the same width.
  template <class Body>
  TILEWELD_DEVICE void for_each_run(int width, const Body& body) const {
    constexpr int across = walk_threads / warp_samples;
    for (int sample = static_cast<int>(threadIdx.x) / across; sample < count_; sample += warp_samples) {
      for (int column = static_cast<int>(threadIdx.x) % across * run; column < width; column += across * run)
        body(sample, column);
    }
  }

  /// An evaluation's rows of one of the chunk's matrices, from the block's first on.
  struct rows {
    G* data;
    int width;

    TILEWELD_DEVICE G* at(int sample, int column) const { return data + (sample * width + column); }
  };

  TILEWELD_DEVICE rows rows_of(G* matrix, int evaluation, int width) const {
    return {matrix + (index_t{evaluation} * all_.batch + first) * width, width};
  }

  /// Writes part of the next product's operand, and of its copy in memory.
  TILEWELD_DEVICE void pass_on(const rows& copy, int sample, int column, const real (&values)[run]) const {
    tile::store_vector(operand(turn_).at(sample, column), values);
    tile::store_vector(copy.at(sample, column), values);
  }

  /// After a barrier, multiplies what was passed on by `matrix`, and calls `finish(sample, first column, sums,
  /// fetched)`. That last is what `fetch(sample, first column)` gave, before the product.
  template <class Fetch, class Finish>
  TILEWELD_DEVICE void multiply(const training::weight_chunk* matrix, int width, int depth, const Fetch& fetch,
                                const Finish& finish) {
    constexpr int chunks_in_flight = is_16_bit<G> ? 4 : 2;
    const int chunks = depth / training::chunk_depth<G>;
    const training::chunked_rows<G> inputs = operand(turn_);
    const int down = all_.shape.samples / warp_samples;  // a power of two, like the warps
    const int sample = (warp_ & (down - 1)) * warp_samples;
    const int shift = down / 2;  // its logarithm
    turn_ ^= 1;
    __syncthreads();
    for (int part = warp_ >> shift; part * warp_outputs < width && sample < count_;
         part += walk_threads / warp_size >> shift) {
      const int column = part * warp_outputs + product::first_output();
      decltype(fetch(0, 0)) fetched[product::lane_samples];
#pragma unroll
      for (int i = 0; i < product::lane_samples; ++i)
        fetched[i] = fetch(sample + product::sample(i) < count_ ? sample + product::sample(i) : sample, column);
      product sums;
      sums.template add<chunks_in_flight>(matrix + part * chunks, chunks, inputs, sample);
#pragma unroll
      for (int i = 0; i < product::lane_samples; ++i) {
        real own[] = {sums.at(i, 0), sums.at(i, 1), sums.at(i, 2), sums.at(i, 3)};
        if (sample + product::sample(i) < count_) finish(sample + product::sample(i), column, own, fetched[i]);
      }
    }
  }

  int first;

 private:
  TILEWELD_DEVICE training::chunked_rows<G> operand(int which) const {
    return {scratch_ + which * all_.shape.samples * all_.shape.widest, all_.shape.samples};
  }

  const walk<G>& all_;
  int count_;
  G* scratch_;
  int warp_ = arch::warp_index();
  int turn_ = 0;
};

TILEWELD_DEVICE bool is_among(const column_range& range, int column) {
  return column >= range.first && column < range.first + range.count;
}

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
      const auto entering = block.rows_of(all.layer[0].inputs, evaluation, all.layer[0].input_width);
      __syncthreads();
      block.for_each_run(entering.width, [&](int sample, int column) {
        real values[walker::run];
#pragma unroll
        for (int i = 0; i < walker::run; ++i) values[i] = input_at(block.first + sample, column + i);
        block.pass_on(entering, sample, column, values);
      });

      for (int index = 0; index < all.layers - (stage < all.output_stages ? 0 : 1); ++index) {
        const walked_layer<G> layer = all.layer[index];
        const bool is_last = index + 1 == all.layers;
        const auto activated = block.rows_of(all.layer[is_last ? index : index + 1].inputs, evaluation, layer.width);
        const auto slopes = block.rows_of(layer.gradients, evaluation, layer.width);
        const auto fetch = [&](int /*sample*/, int column) {
          return tile::fetched_vector<real, walker::run>::from(layer.bias + column);
        };
        const auto finish = [&](int sample, int column, real(&values)[walker::run], const auto& bias) {
          real terms[walker::run];
          bias.widen(terms);
#pragma unroll
          for (int i = 0; i < walker::run; ++i) values[i] += terms[i];
          if (is_last) {
#pragma unroll
            for (int i = 0; i < walker::run; ++i) {
              if (column + i < all.outputs.extent(2))
                all.outputs(evaluation, block.first + sample, column + i) = values[i];
            }
            return;
          }
          tile::differentiate(all.function, values, terms);
          block.pass_on(activated, sample, column, values);
          tile::store_vector(slopes.at(sample, column), terms);
        };
        block.multiply(layer.weight, layer.width, layer.input_width, fetch, finish);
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
    // Calls `body(sample, column)`. Only its own thread touches an element of d_state.
    const auto for_each_element = [&](int width, const auto& body) {
      block.for_each_run(width, [&](int sample, int column) {
#pragma unroll
        for (int i = 0; i < walker::run; ++i) {
          if (column + i < width) body(sample, column + i);
        }
      });
    };
    const auto add_stages = [&](const column_range& range, const auto& target) {
      for (int stage = 0; stage < stages; ++stage) {
        for_each_element(static_cast<int>(range.count), [&](int sample, int column) {
          target(sample, column) += d_inputs(stage, sample)[range.first + column];
        });
      }
    };
    const auto enter = [&](const walked_step<real>& step, int stage, const typename walker::rows& copy) {
      block.for_each_run(last.width, [&](int sample, int column) {
        real values[walker::run] = {};
        const auto add = [&](real weight, const real* from, index_t stride, index_t end) {
#pragma unroll
          for (int i = 0; i < walker::run; ++i)
            values[i] += column + i < end ? weight * from[(column + i) * stride] : 0;
        };
        if (back.d_outputs.data() != nullptr) {
          add(1, &back.d_outputs(block.first + sample, 0), back.d_outputs.stride(1), back.d_outputs.extent(1));
        } else {
          add(step.length * all.method.weights[all.method.place(stages, stage)], d_state(sample), 1, state);
          for (int later = stage + 1; later < stages; ++later)
            add(step.length * all.method.weights[all.method.place(later, stage)],
                d_inputs(later, sample) + all.columns.state.first, 1, state);
        }
        block.pass_on(copy, sample, column, values);
      });
    };

    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for_each_element(
        state, [&](int sample, int column) { d_state(sample)[column] = back.d_state(block.first + sample, column); });
    for (int index = all.steps - 1; index >= 0; --index) {
      const walked_step<real> step = all.step[index];
      if (step.slot >= 0) {
        for_each_element(state, [&](int sample, int column) {
          d_state(sample)[column] += back.d_trajectory(step.slot, block.first + sample, column);
        });
      }
      for (int stage = stages - 1; stage >= 0; --stage) {
        const int evaluation = index * stages + stage;
        enter(step, stage, block.rows_of(last.gradients, evaluation, last.width));
        for (int number = all.layers - 1; number > 0; --number) {
          const walked_layer<G> layer = all.layer[number];
          const auto slopes = block.rows_of(all.layer[number - 1].gradients, evaluation, layer.input_width);
          const index_t to_next = evaluation == 0 ? 0 : index_t{all.batch} * layer.input_width;
          const auto fetch = [&](int sample, int column) {
            arch::prefetch_to_l2(slopes.at(sample, column) - to_next);
            return tile::fetched_vector<G, walker::run>::from(slopes.at(sample, column));
          };
          const auto finish = [&](int sample, int column, real(&values)[walker::run], const auto& fetched) {
            real terms[walker::run];
            fetched.widen(terms);
#pragma unroll
            for (int i = 0; i < walker::run; ++i) values[i] *= terms[i];
            block.pass_on(slopes, sample, column, values);
          };
          block.multiply(layer.transposed, layer.input_width, layer.width, fetch, finish);
        }
        block.multiply(
            all.layer[0].transposed, all.layer[0].input_width, all.layer[0].width,
            [](int /*sample*/, int /*column*/) { return 0; },
            [&](int sample, int column, const real(&values)[walker::run], int /*nothing*/) {
              tile::store_vector(d_inputs(stage, sample) + column, values);
            });
        __syncthreads();
      }
      add_stages(all.columns.state, [&](int sample, int column) -> real& { return d_state(sample)[column]; });
      if (back.d_conditioning.data() != nullptr) {
        add_stages(all.columns.conditioning,
                   [&](int sample, int column) -> real& { return back.d_conditioning(block.first + sample, column); });
      }
    }
    for_each_element(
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
