// The network in both directions, for a chunk of steps. A block owns a few samples, and its warps share their outputs.
// Where that would leave most of the card idle, a cluster owns them in `retrace`.
//
//     recompute   from each step's saved state, all steps at once: every layer's inputs, and the activations' slopes
//     retrace     from the last step to the first, and through the tableau backwards: the slopes become the gradients
//
// Both go to memory, for the weights' gradients, and to the block's scratch as the next operand. The weights come
// through the caches, so no width is too large.
#pragma once

#include <tileweld/ode/backward/kernels/parts.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::backward {

/// The blocks on a multiprocessor, at least.
template <class G, bool IsPlain>
inline constexpr int recompute_blocks = sizeof(G) <= sizeof(float) && IsPlain ? 2 : 1;
template <class G, bool IsPlain>
inline constexpr int retrace_blocks = is_16_bit<G> && IsPlain ? 2 : 1;

/// The first layer's operand, at a stage of step `number`.
template <bool IsPlain, class Walker, class G>
TILEWELD_DEVICE void enter_inputs(const Walker& block, const walk<G>& all, int number, int stage) {
  using real = sum_t<G>;
  constexpr int apart = Walker::warps;
  constexpr int held = most_block_samples / apart;
  using input = input_column<G, held, apart>;
  const ode_columns& columns = all.columns;
  const int first_evaluation = number * all.method.stages;
  const auto fill = [&](real(&values)[held], int column, int first, int count) {
    input::fetch(values, all, number, stage, column, first, count);
    const auto change = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < held; ++i) {
        if (i < count) values[i] = body(values[i], first + i * apart);
      }
    };
    if (is_among(columns.state, column)) {
      const int i = column - static_cast<int>(columns.state.first);
#pragma unroll 1
      for (int earlier = 0; earlier < stage; ++earlier) {
        const real weight = all.step[number].length * all.method.weight(stage, earlier);
        change([&](real x, int sample) { return x + weight * all.outputs(first_evaluation + earlier, sample, i); });
      }
      if constexpr (!IsPlain)
        change([&](real x, int sample) { return all.inputs.standardised(x, all.time_of(number, stage, sample), i); });
    } else if (input::is_remainder(columns, column)) {
      change([](real time, int /*sample*/) { return remainder_of<G>(time); });
    } else if (!IsPlain && is_among(columns.time, column) && all.time_features.data() == nullptr) {
      const int i = column - static_cast<int>(columns.time.first);
      change([&](real time, int /*sample*/) { return all.inputs.template time_feature<real>(time, i); });
    }
  };
  block.pass_on_columns(block.rows_of(all.layer[0].inputs, first_evaluation + stage, all.layer[0].input_width), fill);
}

/// Block (x, y) takes step y.
template <class G, gemm::math Math, bool IsPlain, int Groups = warp_groups>
__global__ void __launch_bounds__(walk_threads, (recompute_blocks<G, IsPlain>))
    recompute(const __grid_constant__ walk<G> all) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<G>;
    using walker = block_walker<G, Math, false, Groups>;
    walker block(all);
    const auto number = static_cast<int>(blockIdx.y);
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    for (int stage = 0; stage < all.method.stages; ++stage) {
      const int evaluation = number * all.method.stages + stage;
      __syncthreads();
      enter_inputs<IsPlain>(block, all, number, stage);
      // Calls `finish(sample, first column, sums)` with the biases added.
      const auto multiply = [&](const walked_layer<G>& layer, const auto& finish) {
        block.multiply(
            layer.weight, {0, layer.width / warp_outputs, true}, layer.input_width, false,
            [&](int /*sample*/, int column) {
              return tile::fetched_vector<real, walker::run>::from(layer.bias + column);
            },
            [&](int sample, int column, real(&values)[walker::run], const auto& fetched) {
              real biases[walker::run];
              fetched.widen(biases);
#pragma unroll
              for (int i = 0; i < walker::run; ++i) values[i] += biases[i];
              finish(sample, column, values);
            });
      };
      for (int index = 0; index + 1 < all.layers; ++index) {
        const walked_layer<G>& layer = all.layer[index];
        multiply(layer, [&](int sample, int column, real(&values)[walker::run]) {
          real terms[walker::run];
          tile::differentiate(all.function, values, terms);
          block.pass_on(block.rows_of(all.layer[index + 1].inputs, evaluation, layer.width), sample, column, values);
          tile::store_vector(block.gradients_of(layer, evaluation).at(sample, column), terms);
        });
        if (!IsPlain && layer.parts.any()) part_passes<walker, G>(block, all, index, evaluation).apply();
      }
      if (stage >= all.output_stages) continue;
      multiply(all.layer[all.layers - 1], [&](int sample, int column, const real(&values)[walker::run]) {
#pragma unroll
        for (int i = 0; i < walker::run; ++i) {
          if (column + i < all.outputs.extent(2)) all.outputs(evaluation, block.first + sample, column + i) = values[i];
        }
      });
    }
  }
}

/// A sample's floats are the gradients of each stage's inputs, and then that of its state.
template <class G, gemm::math Math, bool IsPlain, bool InCluster = false>
__global__ void __launch_bounds__(walk_threads, (InCluster ? 1 : retrace_blocks<G, IsPlain>))
    retrace(const __grid_constant__ walk<G> all, const __grid_constant__ adjoint<sum_t<G>> back) {
  static_assert(IsPlain || !InCluster, "a norm needs whole rows");
  if constexpr (InCluster ? arch::has_sm90 : arch::has_sm80) {
    using real = sum_t<G>;
    using walker = block_walker<G, Math, InCluster>;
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
          add(step.length * all.method.weight(stages, stage), d_state(sample), 1, state);
          for (int later = stage + 1; later < stages; ++later)
            add(step.length * all.method.weight(later, stage), d_inputs(later, sample) + all.columns.state.first, 1,
                state);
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
        enter(step, stage, block.gradients_of(last, evaluation));
        for (int number = all.layers - 1; number > 0; --number) {
          const walked_layer<G>& layer = all.layer[number];
          const auto slopes = block.gradients_of(all.layer[number - 1], evaluation);
          const bool has_parts = !IsPlain && all.layer[number - 1].parts.any();
          const index_t to_next = evaluation == 0 ? 0 : index_t{all.batch} * all.gradient_pitch;
          const auto fetch = [&](int sample, int column) {
            arch::prefetch_to_l2(slopes.at(sample, column) - to_next);
            return tile::fetched_vector<G, walker::run>::from(slopes.at(sample, column));
          };
          const auto finish = [&](int sample, int column, real(&values)[walker::run], const auto& fetched) {
            real terms[walker::run];
            if (!IsPlain && layer.parts.skip) {
              tile::load_vector(terms, block.rows_of(layer.sums, evaluation, layer.width).at(sample, column));
#pragma unroll
              for (int i = 0; i < walker::run; ++i) values[i] += terms[i];
            }
            if (has_parts)
              return tile::store_vector(
                  block.rows_of(all.layer[number - 1].sums, evaluation, layer.input_width).at(sample, column), values);
            fetched.widen(terms);
#pragma unroll
            for (int i = 0; i < walker::run; ++i) values[i] *= terms[i];
            block.share(slopes, sample, column, values);
          };
          block.multiply(layer.transposed, {0, layer.input_width / warp_outputs, true}, layer.width,
                         number + 1 < all.layers, fetch, finish);
          if (has_parts) part_passes<walker, G>(block, all, number - 1, evaluation).retrace();
        }
        block.multiply(
            all.layer[0].transposed, {back.inputs.first, back.inputs.end, false}, all.layer[0].width, true,
            [](int /*sample*/, int /*column*/) { return 0; },
            [&](int sample, int column, real(&values)[walker::run], int /*nothing*/) {
#pragma unroll
              for (int i = 0; i < walker::run; ++i) {
                if (IsPlain || !is_among(all.columns.state, column + i)) continue;
                values[i] *= all.inputs.template factor<real>(all.time_of(index, stage, block.first + sample),
                                                              column + i - static_cast<int>(all.columns.state.first));
              }
              tile::store_vector(d_inputs(stage, sample) + column, values);
            });
        __syncthreads();
      }
      add_stages(all.columns.state, [&](int sample, int column) -> real& { return d_state(sample)[column]; });
      if (back.d_conditioning.data() != nullptr && block.leads()) {
        add_stages(all.columns.conditioning,
                   [&](int sample, int column) -> real& { return back.d_conditioning(block.first + sample, column); });
      }
    }
    for_each_element(block.leads() ? state : 0, [&](int sample, int column) {
      back.d_state(block.first + sample, column) = d_state(sample)[column];
    });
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
