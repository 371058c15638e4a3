// The GRU kernel that serves every call: any width, any card, double, and the reset gate before the product.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/gru/kernels/geometry.cuh>
#include <tileweld/gru/kernels/partials.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// A barrier of a cooperative grid, on a counter that starts at zero.
class grid_barrier {
 public:
  TILEWELD_DEVICE explicit grid_barrier(unsigned* counter) : counter_(counter) {}

  TILEWELD_DEVICE void sync() {
    goal_ += gridDim.x;
    __syncthreads();
    if (threadIdx.x == 0) {
      arch::add_release(counter_, 1);
      wait_until_reached(counter_, goal_);
    }
    __syncthreads();
  }

 private:
  unsigned* counter_;
  unsigned goal_ = 0;
};

/// One tile of one cell for 16 samples. Thread i owns unit i % 16 of sample i / 16.
template <class T, int Parts>
struct grid_item {
  using real = sum_t<T>;

  const pass<T>& work;
  const uint4* weights;  // the tile's
  int cell;
  int tile;
  int first_sample;

  TILEWELD_DEVICE int unit() const { return tile * tile_units + static_cast<int>(threadIdx.x) % tile_units; }
  TILEWELD_DEVICE bool owned() const { return first_sample + static_cast<int>(threadIdx.x) / tile_units < work.batch; }
  TILEWELD_DEVICE int sample() const { return clamp(static_cast<int>(threadIdx.x) / tile_units); }
  TILEWELD_DEVICE real* state(int copy) const { return work.state(cell, sample(), copy) + unit(); }

  TILEWELD_DEVICE void prefetch_input(int time) const {
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      arch::prefetch_to_l2(work.projection(cell, time, sample()) + projection_column(gate, unit()));
    }
  }

  /// The terms of the gates from `First` to before `Last`, with the product of one copy of the state.
  template <int First, int Last>
  TILEWELD_DEVICE unit_terms<Parts, real> terms(int time, int copy) const {
    const packed_cells<real> packed = work.weights.from(cell);
    unit_terms<Parts, real> found{};
#pragma unroll
    for (int gate = First; gate < Last; ++gate) {
      found.input[gate] = convert<real>(work.projection(cell, time, sample())[projection_column(gate, unit())]);
    }
#pragma unroll
    for (int kind = 0; kind < step_constants; ++kind) found.constants[kind] = packed.constant(kind, unit());

    if constexpr (std::is_same_v<T, double>) {
      const auto* matrix = reinterpret_cast<const double*>(packed.recurrent);
      const double* h = work.state(cell, sample(), copy);
      found.unscale = 1;
      for (int k = 0; k < work.hidden; ++k, matrix += work.projection_width()) {
#pragma unroll
        for (int gate = First; gate < Last; ++gate) found.sum[gate] += matrix[projection_column(gate, unit())] * h[k];
      }
    } else {
      found.unscale = exact_inverse(work.state_scales[work.row_of(cell, sample())]);
      multiply<First, Last>(found.sum, copy);
    }
    return found;
  }

 private:
  /// Past the batch's end, threads repeat its last sample.
  TILEWELD_DEVICE int clamp(int sample_in_item) const { return least(first_sample + sample_in_item, work.batch - 1); }

  /// The warps take the depth in turns of 16, converting the float state as they read it, and add up in shared memory.
  template <int First, int Last>
  TILEWELD_DEVICE void multiply(float (&totals)[gates], int copy) const {
    constexpr int groups = grid_samples / group_samples;
    const int lane = arch::lane_index();
    const float* rows[groups];
    float scales[groups];
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int column_sample = clamp(group * group_samples + sample_of(lane / 4));
      rows[group] = work.state(cell, column_sample, copy);
      scales[group] = work.state_scales[work.row_of(cell, column_sample)];
    }

    tile_sums<Parts> sums[groups];
    const int warp = arch::warp_index();
#pragma unroll 8
    for (int k = warp; k < tile_count(work.hidden); k += block_warps) {
      uint2 operands[groups][Parts];
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        float h[2][2];
        tile::load_vector(h[0], rows[group] + k * fragment_depth + fragment_k(lane, 0));
        tile::load_vector(h[1], rows[group] + k * fragment_depth + fragment_k(lane, 2));
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          operands[group][part] = {operand_pair(h[0][0] * scales[group], h[0][1] * scales[group], part),
                                   operand_pair(h[1][0] * scales[group], h[1][1] * scales[group], part)};
        }
      }
#pragma unroll
      for (int gate = First; gate < Last; ++gate) {
        uint4 fragments[Parts];
#pragma unroll
        for (int part = 0; part < Parts; ++part) fragments[part] = weights[fragment_index(Parts, k, part, gate) + lane];
#pragma unroll
        for (int group = 0; group < groups; ++group) sums[group].add(gate, fragments, operands[group]);
      }
    }

    const partial_sums<block_warps, grid_samples> partials(0, warp, static_cast<int>(threadIdx.x) / tile_units,
                                                           unit() % tile_units);
    __syncthreads();
#pragma unroll
    for (int gate = First; gate < Last; ++gate) {
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        partials.store(gate, sums[group], group * group_samples, true);
      }
    }
    __syncthreads();
#pragma unroll
    for (int gate = First; gate < Last; ++gate) {
      float total[1];
      partials.add_up(total, gate);
      totals[gate] = total[0];
    }
  }
};

// A cooperative grid walks the steps together. The state lies in global memory, in two copies taken in turn, and a
// grid barrier ends each step. A block takes one tile of 16 units for a share of the batch, and keeps the tile's
// weights in shared memory if they fit; on a smaller card or for a wider layer it takes several and reads them from L2.
//
// With the reset gate before the product a step has two halves: the first leaves r h in a third copy, and z's logit in
// the next state's place.
template <class T, int Parts>
__global__ void __launch_bounds__(block_threads, 1)
    grid_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ grid_shape grid, bool reset_before) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    using item_type = grid_item<T, Parts>;
    constexpr int reset_copy = 2;
    const int tiles = tile_count(work.hidden);
    const auto weights_of = [&](int task) {
      return work.weights.from(task / tiles % work.cells).recurrent + task % tiles * tile_fragments(Parts, work.hidden);
    };
    auto* cache = reinterpret_cast<uint4*>(arch::dynamic_shared() + grid_partial_bytes);
    for (unsigned i = threadIdx.x; i < grid.cached_bytes / sizeof(uint4); i += block_threads) {
      cache[i] = weights_of(static_cast<int>(blockIdx.x))[i];
    }
    __syncthreads();

    const auto for_each_item = [&](const auto& body) {
      for (int task = static_cast<int>(blockIdx.x); task < grid.shares * work.cells * tiles; task += grid.blocks) {
        const uint4* weights = grid.cached_bytes > 0 ? cache : weights_of(task);
        const int share = task / tiles / work.cells;
        for (int first = share * grid_samples; first < work.batch; first += grid.shares * grid_samples) {
          body(item_type{work, weights, task / tiles % work.cells, task % tiles, first});
        }
      }
    };

    grid_barrier barrier(work.counters);
    for (int step = 0; step < work.steps; ++step) {
      const int current = step % 2;
      if (reset_before) {
        for_each_item([&](const item_type& item) {
          const auto terms = item.template terms<reset_gate, new_gate>(work.time_of(item.cell, step), current);
          if (!item.owned()) return;
          *item.state(reset_copy) = terms.reset() * *item.state(current);
          *item.state(1 - current) = terms.logit(update_gate);
        });
        barrier.sync();
      }
      for_each_item([&](const item_type& item) {
        const int time = work.time_of(item.cell, step);
        const bool live = time < work.end_of(item.cell, item.sample());
        const real h = *item.state(current);
        const real next =
            reset_before
                ? item.template terms<new_gate, gates>(time, reset_copy).next_state(h, 1, *item.state(1 - current))
                : item.template terms<reset_gate, gates>(time, current).next_state(h);
        if (!item.owned()) return;
        *item.state(1 - current) = live ? next : h;
        if (step + 1 < work.steps) item.prefetch_input(work.time_of(item.cell, step + 1));
        const view<T, 3>& y = work.sweep_of(item.cell).y;
        if (item.unit() < y.extent(2)) y(time, item.sample(), item.unit()) = convert<T>(live ? next : 0);
      });
      barrier.sync();
    }
    for_each_item([&](const item_type& item) {
      if (item.owned()) work.finish(*item.state(work.steps % 2), item.cell, item.sample(), item.unit());
    });
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
