// The GRU kernel for H up to 768, from sm_90 on: a cluster keeps W_hh in its registers, and its layers are a wavefront.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/gru/kernels/exchange.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// One block of a cluster, and the four roles of its warps.
template <class T, int Parts, int Depth, int Splits>
struct cluster_block {
  static constexpr int width = Depth * Splits * fragment_depth;
  static constexpr int element_bytes = sizeof(T);
  static constexpr resident_shape shape{Depth, Splits, Parts, sizeof(T), arch::has_sm90a};
  static constexpr int partial_bytes = shape.partial_bytes();
  static constexpr int staging_warps = drain_warps;
  /// Feeding state t clears step t + 2, after which the other blocks may overwrite it. The first one fed is state 1.
  static constexpr int first_cleared_step = cluster_state_buffers - 1;
  static constexpr int staged_barrier = 1;
  static constexpr int first_tile_barrier = 2;
  using layout = state_tile<Parts, width>;
  using weights_type = warp_weights<Parts, Depth, shape.held()>;

  const pass<T>& work;
  const team_launch& team;
  cluster_header& header;
  assignment job;
  int first_tile;
  int tiles;  // of this block

  TILEWELD_DEVICE bool is_fed() const { return work.chained && job.cell > 0; }
  TILEWELD_DEVICE bool feeds() const { return work.chained && job.cell + 1 < work.cells; }

  /// Where this block, or with `back` = 1 the same one of the layer below, counts the steps that it has handed on.
  TILEWELD_DEVICE unsigned* counters(int back) const {
    return work.counters + (1 + index_t{job.number - back} * team.blocks + arch::cluster_rank()) * block_counters;
  }

  TILEWELD_DEVICE static int buffer_start(unsigned step) {
    return static_cast<int>(step % cluster_state_buffers) * layout::bytes;
  }

  /// The input projections lie in shared memory as [slot][sample][tile][gate][unit].
  TILEWELD_DEVICE int row_bytes() const { return team.tiles * tile_rows * element_bytes; }
  TILEWELD_DEVICE static tile::ring_position slot_of(int step) {
    return tile::ring_position::after<cluster_ring_steps>(step);
  }
  TILEWELD_DEVICE static int last_released_with(int step) { return step | (cluster_header::released_steps - 1); }
  TILEWELD_DEVICE int slot_start(int step) const { return slot_of(step).stage * group_samples * row_bytes(); }

  /// The products for the next layer lie there as [stage][tile][split][gate][lane], four sums to a lane.
  TILEWELD_DEVICE float4& product_of(int stage, int tile, int split, int gate) const {
    auto* sums = reinterpret_cast<float4*>(arch::dynamic_shared() + team.memory.drains);
    return sums[(((stage * team.tiles + tile) * Splits + split) * gates + gate) * warp_size + arch::lane_index()];
  }

  TILEWELD_DEVICE int staged_threads() const { return (tiles * Splits + staging_warps) * warp_size; }

  /// By the staging warps, before their own role.
  TILEWELD_DEVICE void stage(int thread) const {
    stage_state<Parts, width>(work, job, thread, staging_warps * warp_size);
    arch::arrive_threads(staged_barrier, staged_threads());
  }

  /// Of a tile's totals, its `Splits` warps take an equal share of the samples each.
  static constexpr int warp_samples = group_samples / Splits;
  static constexpr int units = warp_samples * tile_units / warp_size;  // of a thread

  struct thread_place {
    int tile;  // in the block
    int split;
    int sample;  // in the team
    int unit_in_tile;
    int unit;
  };

  TILEWELD_DEVICE thread_place place_of(int warp, int lane) const {
    const int unit_in_tile = lane * units % tile_units;
    return {warp % tiles, warp / tiles, warp / tiles * warp_samples + lane * units / tile_units, unit_in_tile,
            (first_tile + warp % tiles) * tile_units + unit_in_tile};
  }

  /// The dependent steps.
  TILEWELD_DEVICE void step(int warp) const {
    const thread_place me = place_of(warp, arch::lane_index());
    const int samples_left = job.count - me.split * warp_samples;
    const packed_cells<float> packed = work.weights.from(job.cell);
    const held_constants<Parts, units> constants(packed, me.unit);
    owned_state<T, Parts, units> state(work, job.cell, job.sample(me.sample), me.unit, me.sample < job.count,
                                       work.cells_above(job.cell));
    state.listen_to(me.sample);
    weights_type weights;
    load_share(weights, team, warp, packed.recurrent, work.hidden, first_tile + me.tile, me.split * Depth);

    const partial_sums<Splits> partials(team.memory.partials + 2 * me.tile * partial_bytes, me.split, me.sample,
                                        me.unit_in_tile);
    const state_sender<layout> sender(team.memory.staging + me.tile * layout::tile_bytes, first_tile + me.tile,
                                      me.split * warp_samples, clamped(samples_left, 1, warp_samples), me.sample,
                                      me.unit_in_tile, team.blocks);
    const shared_place rows(resident_shape::header_bytes + layout::matrix_row(me.split * Depth));
    const shared_place inputs(team.memory.ring + me.sample * row_bytes() +
                              (me.tile * tile_rows + me.unit_in_tile) * element_bytes);
    // What follows the send must take less time than the flight, so the loop keeps its constants in registers.
    int bounds[] = {work.steps, work.sweep_of(job.cell).reverse ? -1 : 1};
    arch::pin(bounds);
    const auto [steps, direction] = bounds;
    arch::sync_threads(staged_barrier, staged_threads());

#pragma unroll 1
    for (int step = 0, time = work.time_of(job.cell, 0); step < steps; ++step, time += direction) {
      std::uint32_t operands[] = {rows.address(buffer_start(step))};
      arch::pin(operands);
      header.steps.wait(slot_of(step));
      const tile_sums<Parts> sums = weights.template multiply<layout>(operands[0]);
      float input[gates][units];
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        tile::load_vector(input[gate], inputs.at<T>(slot_start(step)) + gate * tile_units);
      }
      const unsigned resets = header.resets[slot_of(step).stage];
      const int copy = (step & 1) * partial_bytes;
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) partials.store(gate, sums, job.count > half_group, copy);
      arch::sync_threads(first_tile_barrier + me.tile, Splits * warp_size);
      // The feeding warps hold up the gates, so they start after the send. But their split products need the time.
      arch::mbarrier& multiplied = header.multiplied[tile::ring_position::after<cluster_state_buffers>(step).stage];
      if (Parts == 2 && work.cells_above(job.cell) > 0) multiplied.arrive();
      if (samples_left > 0) {
        float totals[gates][units];
#pragma unroll
        for (int gate = 0; gate < gates; ++gate) partials.add_up(totals[gate], gate, copy);
        state.advance(resets, time, [&](int u) { return constants.terms(input, totals, u); });
        sender.send(state, buffer_start(step + 1), header.steps.full[slot_of(step + 1).stage]);
      }
      if (Parts == 1 && work.cells_above(job.cell) > 0) multiplied.arrive();
      if (step == last_released_with(step)) header.steps.release(slot_of(step));
      if (samples_left > 0 && work.has_outputs(job.cell)) state.write_output(time);
    }

    // Found again, so that the loop need not hold them.
    const int thread = arch::fresh_thread_index();
    const thread_place last = place_of(thread / warp_size, thread % warp_size);
    const assignment done(work, team, work.chained ? header.await_ticket() : arch::fresh_block_index() / team.blocks);
    if (last.sample < done.count) state.finish(work, done.cell, done.first_sample + last.sample, last.unit);
    // The block must outlive the last stores into it.
    header.steps.wait(slot_of(work.steps));
    if (work.cells_above(done.cell) > 0) header.multiplied[work.steps % cluster_state_buffers].arrive();
  }

  /// Multiplies each new state by the next layer's W_ih. It waits for the recurrent product to end, which leaves the
  /// tensor cores idle.
  TILEWELD_DEVICE void feed(int warp) const {
    const int tile = warp % tiles;
    const int split = warp / tiles;
    weights_type weights;
    load_share(weights, team, team.tiles * Splits + warp, work.weights.from(job.cell + 1).input, work.hidden,
               first_tile + tile, split * Depth);
    const shared_place rows(resident_shape::header_bytes + layout::matrix_row(split * Depth));
    tile::ring_position at;
    header.multiplied[0].wait(0);
#pragma unroll 1
    for (int step = 1; step <= work.steps; ++step, at.advance(drain_warps)) {
      header.drains.wait_until_free(at);
      const tile::ring_position buffer = tile::ring_position::after<cluster_state_buffers>(step);
      header.multiplied[buffer.stage].wait(buffer.parity);
      const tile_sums<Parts> sums = weights.template multiply<layout>(rows.address(buffer_start(step)));
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        product_of(at.stage, tile, split, gate) = {sums.total(gate, 0, 0), sums.total(gate, 1, 0),
                                                   sums.total(gate, 0, 1), sums.total(gate, 1, 1)};
      }
      header.drains.full[at.stage].arrive();
    }
  }

  /// Adds up the splits of the next layer's projection and hands it on. A release takes longer than a step, so the
  /// warps take the steps in turn, each with a counter of its own.
  TILEWELD_DEVICE void drain(int stage) const {
    const int lane = arch::lane_index();
    const int sample = lane % half_group;
    const auto unscale_of = [&](int in_team) {
      return exact_inverse(work.state_scales[work.row_of(job.cell, job.sample(in_team))]);
    };
    const float unscale[] = {unscale_of(sample), unscale_of(sample + half_group)};
    float* row_unscales = arch::dynamic_shared<float>() + team.memory.unscales / 4 + stage * team.tiles * tile_rows;
#pragma unroll 1
    for (int row = lane; row < tiles * tile_rows; row += warp_size) {
      row_unscales[row] = work.weights.from(job.cell + 1)
                              .constant(input_unscales + row % tile_rows / tile_units,
                                        (first_tile + row / tile_rows) * tile_units + row % tile_units);
    }
    __syncwarp();
    const index_t stride = drain_warps * work.step_stride(job.cell);
    T* to = work.projection(job.cell + 1, work.time_of(job.cell, stage), job.first_sample + sample) +
            projection_column(0, first_tile * tile_units + fragment_unit(lane, 0));
#pragma unroll 1
    for (int round = 0; round * drain_warps + stage < work.steps; ++round, to += stride) {
      header.drains.wait({stage, round % 2});
      const int cleared = round * drain_warps + stage + first_cleared_step;
      if (lane == 0 && cleared <= work.steps) header.steps.full[slot_of(cleared).stage].arrive();
#pragma unroll 1
      for (int i = 0; i < tiles * gates; ++i) {
        float of_row[2];
        tile::load_vector(of_row, row_unscales + i * tile_units + fragment_unit(lane, 0));
        float4 sum = product_of(stage, i / gates, 0, i % gates);
#pragma unroll 1
        for (int split = 1; split < Splits; ++split) {
          const float4 term = product_of(stage, i / gates, split, i % gates);
          sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
        }
        sum = {sum.x * of_row[0], sum.y * of_row[0], sum.z * of_row[1], sum.w * of_row[1]};
        T* row = to + i * tile_units;
        if (sample < job.count) tile::store_vector(row, {sum.x * unscale[0], sum.z * unscale[0]});
        if (sample + half_group < job.count) {
          tile::store_vector(row + half_group * work.projection_width(), {sum.y * unscale[1], sum.w * unscale[1]});
        }
      }
      header.drains.release({stage, 0});
      __syncwarp();
      if (lane == 0) arch::store_release(counters(0) + stage, round + 1);
    }
  }

  /// Announces each step's bytes and fetches its projections and its resets, a lane for each sample.
  TILEWELD_DEVICE void load() const {
    const int lane = arch::lane_index();
    const int bytes = tiles * tile_rows * element_bytes;
    const int state_bytes = job.count * Parts * work.weights.padded * half_bytes;
    const index_t stride = work.step_stride(job.cell);
    const T* from = work.projection(job.cell, work.time_of(job.cell, 0), job.sample(lane)) + first_tile * tile_rows;
    const std::uint32_t to = arch::shared_address(arch::dynamic_shared() + team.memory.ring) + lane * row_bytes();
    const int stage = lane % drain_warps;
    int available = is_fed() ? 0 : work.steps;
    step_word word{};
#pragma unroll 1
    for (int step = 0; step <= work.steps; ++step, from += stride) {
      const bool loads = step < work.steps;
      if (work.words != nullptr && step % step_word::steps == 0 && lane < job.count)
        word = work.word_of(work.row_of(job.cell, job.sample(lane)), step);
      if (loads && available <= step) {
        while (available <= step) {
          const unsigned rounds = arch::load_acquire(counters(1) + stage);
          available = __reduce_min_sync(all_lanes, static_cast<int>(rounds) * drain_warps + stage);
        }
        __syncwarp();
        arch::fence_async_global();
      }
      header.steps.wait_until_free(slot_of(last_released_with(step)));
      arch::mbarrier& ready = header.steps.full[slot_of(step).stage];
      const unsigned resets = __ballot_sync(all_lanes, word.is_reset(step));
      if (lane == 0) header.resets[slot_of(step).stage] = resets;
      if (lane == 1 && (!feeds() || step < first_cleared_step)) ready.arrive();
      if (lane == 0) ready.arrive_expecting((step > 0 ? state_bytes : 0) + (loads ? job.count * bytes : 0));
      __syncwarp();
      if (loads && lane < job.count) arch::bulk_load(to + slot_start(step), from, bytes, ready);
    }
  }
};

// Each tile of 16 units belongs to Splits warps, which hold its rows of W_hh, a share of the depth each. A thread keeps
// its own units of the state in float; every block holds the whole state as operands in shared memory. A block gets a
// state only after all have sent it, and so have multiplied the one before: no buffer is written while it is read.
//
//     up to 8 warps step:   wait for step t -> W_hh h -> add the splits -> gates -> send state t + 1 to every block
//     1 warp loads:         wait for the layer below -> copy the projections of step t + 8
//
// In a chain of layers at most 4 warps step, and the block computes the same tiles of the next layer's projection:
//
//     as many warps feed:   W_ih h, while the next state is in flight
//     3 warps drain:        add the splits -> L2 -> counter
//
// There the clusters take their cells by ticket, in order, so one only ever waits for another that is already running.
//
// Its shared memory depends on the architecture, so `Tiles` ties it to the file that holds its engine.
template <class T, int Parts, int Depth, int Splits, class Tiles>
__global__ void __launch_bounds__(cluster_bound(cluster_threads), 1)
    cluster_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ team_launch team) {
  if constexpr (arch::has_sm90) {
    constexpr int product_registers = 232;
    constexpr int mover_registers = 40;
    cluster_header& header = *arch::dynamic_shared<cluster_header>();
    const int first_tile = arch::cluster_rank() * team.tiles;
    const int tiles = least(team.tiles, tile_count(work.hidden) - first_tile);
    clear_states(team);
    if (threadIdx.x == 0) header.init(tiles * Splits * warp_size);
    arch::sync_cluster();
    arch::wait_for_previous_grid();
    arch::let_next_grid_start();
    if (work.chained) header.draw_ticket(work.counters, team.blocks);
    // Each branch works this out for itself: what is live across the change of registers tends to be spilled.
    const auto find_place = [&]() -> cluster_block<T, Parts, Depth, Splits> {
      const unsigned number = work.chained ? header.await_ticket() : blockIdx.x / team.blocks;
      return {work, team, header, {work, team, number}, first_tile, tiles};
    };

    if (arch::warpgroup_index() < block_threads / warpgroup_size) {
      arch::claim_registers<product_registers>();
      const auto block = find_place();
      const int warp = arch::warp_index();
      if (warp < tiles * Splits) {
        block.step(warp);
      } else if (warp >= chained_warps && warp - chained_warps < tiles * Splits && block.feeds()) {
        block.feed(warp - chained_warps);
      }
    } else {
      arch::release_registers<mover_registers>();
      const auto block = find_place();
      const int thread = static_cast<int>(threadIdx.x) - block_threads;
      if (thread < drain_warps * warp_size) {
        block.stage(thread);
        if (block.feeds()) block.drain(thread / warp_size);
      } else {
        block.load();
      }
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
