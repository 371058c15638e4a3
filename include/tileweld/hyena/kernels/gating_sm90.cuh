// The gating projection: persistent blocks that keep their weights and stream tokens past them.
//
//     a pair of blocks   owns 256 rows of the weights, and shares each tile of 128 tokens and its halo by multicast.
//     producer           one thread loads the weights, then keeps a ring of stages of x full.
//     consumer w         owns rows 64w to 64w + 63 of its block. Their weights are the tensor cores' A operand, in
//                        registers for the first 8 stages and in shared memory after that. The two consumers take
//                        turns, so that one's filters and stores hide behind the other's products.
//     its warps          filter their sums along the tokens, multiply their two strips if those are a pair, and store.
//
// A tile of floats that has small values passes twice: first their plane, then the main one.
#pragma once

#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/hyena/kernels/gating_copy.cuh>
#include <tileweld/hyena/kernels/gating_epilogue.cuh>
#include <tileweld/tile/pipeline.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::gating {

inline constexpr int consumer_warps = block_rows / warp_rows;
inline constexpr int consumer_threads = consumer_warps * warp_size;
inline constexpr int threads = warpgroup_size + consumer_threads;
inline constexpr int producer_registers = 24;
inline constexpr int consumer_registers = 240;
inline constexpr int slices = 4;  // the wgmmas of a stage
inline constexpr int weight_stage_bytes = block_rows * line_bytes;
inline constexpr int token_stage_bytes = loaded_tokens * line_bytes;
inline constexpr int pool_bytes = 194 * 1024;

using line_tile = tile::swizzled_tile<unsigned char, block_rows, line_bytes>;

struct storage {
  unsigned char pool[pool_bytes];  // the weights that registers have no room for, then the ring
  unsigned char slots[consumer_warps][slot_bytes];
  tile::ring<pool_bytes / token_stage_bytes> ring;
  arch::mbarrier weights_arrived;
};
static_assert(sizeof(storage) <= hopper_shared_bytes);

struct params {
  CUtensorMap weights;
  CUtensorMap x;
  CUtensorMap streams;  // [batch, streams, channels, length]; for floats, the last in runs
  const row_filter* filters;
  half_copy copy;  // of a float x
  row_order order;
  int batch;
  int length;
  int padded_length;  // in whole tiles
  int left;           // of the window's taps, those in the past
  int stages;
  int ring_start;  // in the pool
  int ring_size;
  tile_place step;  // between a block's tiles: one tile for each copy of the weights in the grid
  int lead;         // the stages by which a consumer's tile starts ahead of the other's

  TILEWELD_HOST_DEVICE tile_place place_of(int tile) const {
    return {tile * tile_tokens / padded_length, tile * tile_tokens % padded_length};
  }
  TILEWELD_DEVICE int first_row() const {
    return static_cast<int>(blockIdx.x) % (cluster_blocks * order.clusters) * block_rows;
  }
  TILEWELD_DEVICE std::uint32_t stage_address(const storage& shared, tile::ring_position at) const {
    return arch::shared_address(shared.pool) + ring_start + at.stage * token_stage_bytes;
  }

  TILEWELD_DEVICE tile_place first_tile() const {
    return place_of(static_cast<int>(blockIdx.x) / (cluster_blocks * order.clusters));
  }
  TILEWELD_DEVICE tile_place tile_after(tile_place at) const {
    at = {at.sample + step.sample, at.token + step.token};
    return at.token < padded_length ? at : tile_place{at.sample + 1, at.token - padded_length};
  }
};

template <class T>
TILEWELD_DEVICE void produce(const params& call, storage& shared) {
  constexpr std::uint16_t both_blocks = 0b11;
  tile::ring_position at;
  arch::wait_for_previous_grid();
  shared.weights_arrived.arrive_expecting(call.ring_start);
#pragma unroll 1
  for (int stage = 0; stage < call.stages; ++stage) {
    if (stage < register_stages) {
      arch::tma_load(call.stage_address(shared, at), call.weights, {call.first_row(), stage * stage_depth},
                     shared.ring.acquire(at, weight_stage_bytes));
      at.advance(call.ring_size);
    } else {
      arch::tma_load(arch::shared_address(shared.pool) + (stage - register_stages) * weight_stage_bytes, call.weights,
                     {call.first_row(), stage * stage_depth}, shared.weights_arrived);
    }
  }

  bool own_turn = arch::cluster_rank() == 0;
  const auto load_tile = [&](int sample, int first) {
#pragma unroll 1
    for (int stage = 0; stage < call.stages; ++stage, at.advance(call.ring_size), own_turn = !own_turn) {
      arch::mbarrier& full = shared.ring.acquire(at, token_stage_bytes);
      if (!own_turn) continue;
      arch::tma_load_multicast(call.stage_address(shared, at), call.x, {sample, first, stage * stage_depth}, full,
                               both_blocks);
    }
  };
  for (tile_place tile = call.first_tile(); tile.sample < call.batch; tile = call.tile_after(tile)) {
    if constexpr (is_16_bit<T>) {
      load_tile(tile.sample, tile.token - call.left);
    } else {
      const int first = tile.token / tile_tokens * loaded_tokens;
      bool has_small_values = false;
#pragma unroll
      for (int run = 0; run < tile_runs; ++run) has_small_values |= call.copy.units_of(tile)[run].has_small_values();
      if (has_small_values) load_tile(call.batch + tile.sample, first);
      load_tile(tile.sample, first);
    }
  }
  // The other block's consumers arrive at this block's barriers, so it stays until they have.
  for (int i = 0; i < call.ring_size; ++i, at.advance(call.ring_size)) shared.ring.wait_until_free(at);
}

/// One consumer's weights, and its side of the ring.
template <class T>
class multiplier {
 public:
  TILEWELD_DEVICE multiplier(const params& call, storage& shared, int warp)
      : call_(call), shared_(shared), consumer_(warp / (warpgroup_size / warp_size)) {
    const int lane = arch::lane_index();
#pragma unroll
    for (int stage = 0; stage < register_stages; ++stage) {
      if (stage >= call.stages) break;
      shared.ring.wait(at_);
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) {
        const int byte = slice * line_bytes / slices + lane / warp_rows * tile::vector_bytes;
        arch::load_matrices(weights_[stage][slice], call.stage_address(shared, at_) +
                                                        line_tile::offset(warp * warp_rows + lane % warp_rows, byte));
      }
      shared.ring.release_as_warp(at_, cluster_blocks);
      at_.advance(call.ring_size);
    }
    shared.weights_arrived.wait(0);
    if (consumer_ == 1) pass_turn();
  }

  TILEWELD_DEVICE void multiply(tile_sums& sum, bool accumulate) {
    await_turn();
    arch::wgmma_fence(sum);
#pragma unroll
    for (int stage = 0; stage < register_stages; ++stage) {
      if (stage > 0 && stage >= call_.stages) break;
      take_stage(stage, [&](int slice, std::uint64_t tokens) {
        arch::wgmma<T>(sum, weights_[stage][slice], tokens, accumulate || stage + slice > 0);
      });
    }
#pragma unroll 1
    for (int stage = register_stages; stage < call_.stages; ++stage) {
      const std::uint32_t weights = arch::shared_address(shared_.pool) + (stage - register_stages) * weight_stage_bytes;
      take_stage(stage, [&](int slice, std::uint64_t tokens) {
        arch::wgmma<T>(sum, line_tile::k_major(weights, consumer_ * block_rows / 2, slice * line_bytes / slices),
                       tokens);
      });
    }
    shared_.ring.release_after_wgmma<0>({previous_stage()}, cluster_blocks);
    arch::pin(sum);
  }

  /// The last turn that was passed to the first consumer is still open.
  TILEWELD_DEVICE void finish() const {
    if (consumer_ == 0) await_turn();
  }

 private:
  template <class Issue>
  TILEWELD_DEVICE void take_stage(int stage, const Issue& issue) {
    shared_.ring.wait(at_);
    arch::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < slices; ++slice)
      issue(slice, line_tile::k_major(call_.stage_address(shared_, at_), 0, slice * line_bytes / slices));
    arch::wgmma_commit();
    if (stage + 1 == call_.lead) pass_turn();
    if (stage > 0) shared_.ring.release_after_wgmma<1>({previous_stage()}, cluster_blocks);
    at_.advance(call_.ring_size);
  }

  TILEWELD_DEVICE int previous_stage() const { return (at_.stage == 0 ? call_.ring_size : at_.stage) - 1; }

  TILEWELD_DEVICE void await_turn() const { arch::sync_threads(1 + consumer_, consumer_threads); }
  TILEWELD_DEVICE void pass_turn() const { arch::arrive_threads(2 - consumer_, consumer_threads); }

  const params& call_;
  storage& shared_;
  int consumer_;
  tile::ring_position at_;
  std::uint32_t weights_[register_stages][slices][4];
};

template <class T>
TILEWELD_DEVICE void consume(const params& call, storage& shared, int warp) {
  const int warp_of_all = call.first_row() / warp_rows + warp;
  const strip place = call.order.strip_of(warp_of_all, 0);
  const bool multiplies = call.order.multiplies(warp_of_all);
  multiplier<operand_t<T>> product(call, shared, warp);
  arch::wait_for_previous_grid();
  const row_filter* filters = call.filters + warp_of_all * warp_rows + tile::sum_row(arch::lane_index(), 0);
  const row_filter filter[] = {filters[0], filters[strip_rows]};
  strip_writer<T> out(call.streams, shared.slots[warp]);
  tile_sums sum;
  // A tile's products depend on its units, which are therefore fetched a tile ahead.
  const auto fetch_unit = [&](tile_place tile) {
    if (is_16_bit<T> || tile.sample >= call.batch) return run_unit{1};
    return call.copy.units_of(tile)[arch::lane_index() % tile_runs];
  };
  run_unit next_unit = fetch_unit(call.first_tile());
  for (tile_place tile = call.first_tile(); tile.sample < call.batch; tile = call.tile_after(tile)) {
    const run_unit unit = next_unit;
    next_unit = fetch_unit(call.tile_after(tile));
    const bool has_small_values = !is_16_bit<T> && __any_sync(all_lanes, unit.has_small_values());
#pragma unroll 1
    for (bool is_main = !has_small_values;; is_main = true) {
      product.multiply(sum, is_main && has_small_values);
      if (is_main) break;
#pragma unroll
      for (int i = 0; i < loaded_tokens / 2; ++i) sum[i] = unit.has_small_values() ? sum[i] * small_unit : 0;
    }
    // The first of two strips leaves the slot while the second is filtered.
    filter_row<T>(sum, 1, filter[1], unit.value(), tile.token - call.left, call.length);
    if (!multiplies) out.write(sum, 1, tile, {place.stream, place.first_channel + strip_rows});
    filter_row<T>(sum, 0, filter[0], unit.value(), tile.token - call.left, call.length);
    if (multiplies) {
#pragma unroll
      for (int n = 0; n < run_tokens; ++n) sum[sum_index(0, n)] *= sum[sum_index(1, n)];
    }
    out.write(sum, 0, tile, place);
  }
  product.finish();
  arch::wait_for_store_reads();
}

template <class T>
__global__ void __launch_bounds__(hopper_bound(threads), 1)
    gating_projection_sm90(const __grid_constant__ params call) {
  if constexpr (arch::has_sm90a) {
    storage& shared = *arch::dynamic_shared<storage>();
    if (threadIdx.x == 0) {
      arch::prefetch_tensor_map(call.weights);
      arch::prefetch_tensor_map(call.x);
      arch::prefetch_tensor_map(call.streams);
      shared.weights_arrived.init(1);
      shared.ring.init(1, cluster_blocks * consumer_warps);
    }
    arch::let_next_grid_start();
    arch::sync_cluster();

    if (const int warp = arch::warp_index() - warpgroup_size / warp_size; warp < 0) {
      arch::release_registers<producer_registers>();
      if (warp == -1 && arch::elect_one()) produce<T>(call, shared);
    } else {
      arch::claim_registers<consumer_registers>();
      consume<T>(call, shared, warp);
    }
  }
}

}  // namespace detail::hyena::gating
TILEWELD_END_NAMESPACE
