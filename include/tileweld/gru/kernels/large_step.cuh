// The GRU kernel for a single step of a large batch in float, on Hopper: the GEMM's ring, with the gates as its end.
#pragma once

#include <tileweld/gemm/kernels/ring_sm90.cuh>
#include <tileweld/gru/kernels/step.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// A block takes `gemm::tile_m` samples of this many units.
inline constexpr int large_step_units = 2 * tile_units;

/// One direction of a layer.
struct large_step {
  struct product {
    CUtensorMap samples;
    CUtensorMap weights;  // in boxes of `large_step_units` rows
    int stages = 0;       // none without a state
  };

  product of_state;  // with the plain W_hh
  product of_input;
  single_step<float> work;
  int direction;
  gru_gate_order order;
};

template <int Parts>
struct large_step_block {
  static constexpr int columns = gates * large_step_units;
  using traits = gemm::traits<float, float, void, gemm::k_major, Parts == 2 ? gemm::math::split : gemm::math::native>;
  using storage = gemm::hopper_storage<traits, columns>;

  const large_step& job;
  storage& shared;
  int first_sample;
  int first_unit;

  /// By one thread. A later layer has its state at once, and waits only for its input.
  TILEWELD_DEVICE void load() const {
    tile::ring_position at;
    const auto load_stages = [&](const large_step::product& from, const auto& row_of_box) {
      for (int stage = 0; stage < from.stages; ++stage, at.advance(storage::ring_size)) {
        auto& to = shared.stages[at.stage];
        arch::mbarrier& full = shared.ring.acquire(at, (gemm::tile_m + columns) * gemm::line_bytes);
        const int k = stage * gemm::line_bytes / static_cast<int>(sizeof(float));
        arch::tma_load(arch::shared_address(to.a), from.samples, {first_sample, k}, full);
#pragma unroll
        for (int box = 0; box < gates; ++box) {
          arch::tma_load(arch::shared_address(to.b[0] + box * large_step_units * gemm::line_bytes), from.weights,
                         {row_of_box(box), k}, full);
        }
      }
    };
    load_stages(job.of_state,
                [&](int gate) { return stored_gate(job.order, gate) * job.work.weights.padded + first_unit; });
    arch::wait_for_previous_grid();
    load_stages(job.of_input, [&](int box) { return projection_column(0, first_unit) + box * large_step_units; });
  }

  /// By the other warps of its warpgroup.
  TILEWELD_DEVICE void split_weights(int thread) const {
    tile::ring_position at;
    for (int left = job.of_state.stages + job.of_input.stages; left > 0; --left, at.advance(storage::ring_size))
      gemm::prepare_stage(shared, at, (left > job.of_input.stages ? job.of_state : job.of_input).stages, thread);
  }

  /// By a warpgroup, for 64 samples. A thread has two of them, and of each a pair of units in every eight.
  TILEWELD_DEVICE void step(int consumer) const {
    constexpr int pairs = large_step_units / 4;
    const single_step<float>& work = job.work;
    const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
    const auto own_unit = [&](int pair) { return tile::sum_column(thread, 2 * pair); };
    auto* constants = reinterpret_cast<float*>(shared.slots[consumer * gemm::consumer_warps / gemm::consumers]);
    for (int i = thread; i < step_constants * large_step_units; i += warpgroup_size) {
      const float* from =
          &work.weights.from(job.direction).constant(i / large_step_units, first_unit + i % large_step_units);
      arch::copy_async<sizeof(float)>(arch::shared_address(constants + i), from);
    }
    arch::commit_copies();

    gemm::tile_multiplier<traits, columns> multiplier(shared, consumer, 1);
    float of_state[columns / 2];
    float of_input[columns / 2];
    stepped_pair<float, Parts> states[pairs];
    constexpr int early_pairs = Parts == 1 ? pairs : pairs / 2;  // that have registers during the second product
    const auto fetch_state = [&](int pair) {
      states[pair] = {work, job.direction,
                      first_sample + consumer * gemm::consumer_rows + tile::sum_row(thread, 2 * pair),
                      first_unit + own_unit(pair)};
    };
    if (job.of_state.stages > 0) multiplier.multiply(of_state, job.of_state.stages, columns, [] {});
#pragma unroll
    for (int pair = 0; pair < early_pairs; ++pair) fetch_state(pair);
    multiplier.multiply(of_input, job.of_input.stages, columns, [] {});
#pragma unroll
    for (int pair = early_pairs; pair < pairs; ++pair) fetch_state(pair);
    arch::wait_for_previous_grid();
    arch::wait_for_copies();
    arch::sync_threads(1 + consumer, warpgroup_size);

#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      // The thread's sums of the two units, from the eight columns that start at `column_of(gate, their first unit)`.
      const auto gather = [&](float (&to)[gates][2], const float (&sums)[columns / 2], const auto& column_of) {
#pragma unroll
        for (int i = 0; i < 2 * gates; ++i)
          to[i / 2][i % 2] = sums[column_of(i / 2, pair / 2 * 8) / 2 + pair % 2 * 2 + i % 2];
      };
      float inputs[gates][2];
      gather(inputs, of_input, [](int gate, int unit) { return projection_column(gate, unit); });
      const held_constants<Parts, 2> held({nullptr, nullptr, constants, 0, large_step_units}, own_unit(pair));
      states[pair].template advance<false>(work, held, inputs, [&](float (&sums)[gates][2]) {
        gather(sums, of_state, [](int gate, int unit) { return gate * large_step_units + unit; });
      });
    }
  }
};

// Neighbouring blocks take the same samples. Each multiplies their state and then their input, into separate sums, with
// the roles of gemm/kernels/sm90.cuh. The layers' launches overlap as the step kernel's do.
template <int Parts>
__global__ void __launch_bounds__(hopper_bound(gemm::hopper_threads), 1)
    large_step_kernel(const __grid_constant__ large_step job) {
  if constexpr (arch::has_sm90a) {
    using block_type = large_step_block<Parts>;
    auto& shared = *arch::dynamic_shared<typename block_type::storage>();
    const unsigned across = job.work.weights.padded / large_step_units;
    const block_type block{job, shared, static_cast<int>(blockIdx.x / across) * gemm::tile_m,
                           static_cast<int>(blockIdx.x % across) * large_step_units};
    if (threadIdx.x == 0) {
      for (const large_step::product* each : {&job.of_state, &job.of_input}) {
        if (each->stages == 0) continue;
        arch::prefetch_tensor_map(each->samples);
        arch::prefetch_tensor_map(each->weights);
      }
      for (arch::mbarrier& each : shared.b_is_ready) each.init(gemm::preparing_warps * warp_size);
      shared.ring.init(1, gemm::consumer_warps);
    }
    __syncthreads();
    if (!job.work.follows_layer) arch::wait_for_previous_grid();
    arch::let_next_grid_start();

    if (const int warpgroup = arch::warpgroup_index(); warpgroup == 0) {
      arch::release_registers<gemm::producer_registers>();
      if (arch::warp_index() == 0) {
        if (arch::elect_one()) block.load();
      } else if constexpr (Parts == 2) {
        block.split_weights(static_cast<int>(threadIdx.x) - warp_size);
      }
    } else {
      arch::claim_registers<gemm::consumer_registers>();
      block.step(warpgroup - 1);
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
