// The GRU kernel for H up to 512: the recurrent weights stay on chip for the whole sequence.
#pragma once

#include <tileweld/gru/exchange.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

struct team_launch {
  int tiles;    // of each block
  int blocks;   // of each team
  int samples;  // of each team
  int handover_interval;
};

/// Fills a block's first state buffer with `count` samples.
template <int Parts, int Width, class T>
TILEWELD_DEVICE void stage_state(unsigned char* buffer, const pass<T>& work, int cell, int first_sample, int count) {
  using layout = state_tile<Parts, Width>;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < count * Width / 2; i += static_cast<int>(blockDim.x)) {
    const int sample = i / (Width / 2);
    const int unit = i % (Width / 2) * 2;
    if (unit >= work.weights.padded) continue;
    float h[2];
    tile::load_vector(h, work.state(cell, first_sample + sample) + unit);
    store_operands<Parts>(buffer + layout::offset(sample, unit), layout::part_bytes, h,
                          work.state_scales[work.row_of(cell, first_sample + sample)]);
  }
}

// A team runs one cell for up to eight samples: one block, or with Splits > 1 a Hopper cluster. Each tile of 16 units
// belongs to Splits warps, which hold its rows of W_hh, a share of the depth each. A thread keeps its own units of
// the state in float; every block holds the whole state as operands in shared memory.
//
//     wait for state t -> W_hh h -> add the splits -> gates -> send state t + 1 -> write y, feed the next layer
//
// In a chain the same warps also hold their rows of the next layer's W_ih, and multiply them by state t while state
// t + 1 is in flight. The projection goes through L2 to the same tile of the next team, announced by a counter every
// few steps. Teams take their cells by ticket, in order, so a team only ever waits for one that is already running.
template <class T, int Parts, int Depth, int Splits>
__global__ void __launch_bounds__(block_threads, 1)
    resident_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ team_launch team) {
  if constexpr (Splits == 1 ? arch::has_sm80 : arch::has_sm90a) {
    constexpr resident_shape shape{Depth, Splits, Parts, sizeof(T)};
    using member = tile_member<Splits>;
    using exchange_type = state_exchange<Parts, shape.width(), Splits>;
    using layout = typename exchange_type::layout;
    static_assert(layout::bytes == shape.state_bytes());
    constexpr int ahead = shape.ring_steps();
    constexpr int units = member::units;
    constexpr int samples = member::samples;

    const member self{arch::warp_index() % team.tiles, Splits == 1 ? 0 : arch::warp_index() / team.tiles};
    const int ring_start = shape.shared_bytes(self.tile, work.chained);
    const int partials_start = ring_start + shape.ring_bytes();
    const int staging_start = partials_start + shape.partial_bytes();
    auto* parking = reinterpret_cast<uint4*>(arch::dynamic_shared() + staging_start + shape.staging_bytes());

    open_team<shape.clustered()>(layout::bytes);
    arch::wait_for_previous_grid();
    const int rank = static_cast<int>(blockIdx.x) % team.blocks;
    const bool draws = work.chained && rank == 0 && threadIdx.x == 0;
    const int ticket = static_cast<int>(
        share_ticket<shape.clustered()>(draws ? atomicAdd(work.counters, 1) : blockIdx.x / team.blocks, team.blocks));
    const int cell = ticket % work.cells;
    const int first_sample = ticket / work.cells * team.samples;
    const int count = least(team.samples, work.batch - first_sample);
    const bool is_fed = shape.can_feed() && work.chained && cell > 0;
    const bool feeds = shape.can_feed() && work.chained && cell + 1 < work.cells;
    const int tiles = tile_count(work.hidden);
    const int tile = rank * team.tiles + self.tile;
    const int unit = tile * tile_units + self.unit();

    const packed_cells<float> packed = work.weights.from(cell);
    const auto fragments_of = [&](const uint4* matrix, bool wanted) {
      const uint4* mine = matrix + tile * tile_fragments(Parts, work.hidden) + arch::lane_index();
      return [=](int k, int part, int gate) {
        const int depth = self.split * Depth + k;
        return wanted && tile < tiles && depth < tiles ? __ldg(mine + fragment_index(Parts, depth, part, gate))
                                                       : uint4{};
      };
    };
    warp_weights<Parts, Depth, shape.held()> recurrent;
    warp_weights<Parts, Depth, shape.held_next()> next_input;
    recurrent.load(parking + self.split * recurrent.parked_fragments, fragments_of(packed.recurrent, true));
    if (feeds) {
      next_input.load(parking + Splits * recurrent.parked_fragments + self.split * next_input.parked_fragments,
                      fragments_of(packed.input + packed.matrix_size, true));
    }
    stage_state<Parts, shape.width()>(arch::dynamic_shared() + resident_shape::header_bytes, work, cell, first_sample,
                                      count);
    __syncthreads();
    if (tile >= tiles) return;

    const sweep<T>& walk = work.sweep_of(cell);
    const int direction = walk.reverse ? -1 : 1;
    const int first_time = work.time_of(cell, 0);
    const index_t step_stride = index_t{direction} * work.batch * work.projection_width();
    const index_t output_stride = direction * walk.y.stride(0);
    const float unscale = 1 / packed.scales[0].x;
    const float next_unscale = feeds ? 1 / packed.scales[1].y : 0;

    float bias[bias_kinds][units];
    float h[samples][units];
    float scale[samples];
    float inverse_scale[samples];
    int end[samples];
    output_cursor<T, units> outputs[samples];
#pragma unroll
    for (int kind = 0; kind < bias_kinds; ++kind)
      tile::load_vector(bias[kind], packed.biases + kind * packed.padded + unit);
#pragma unroll
    for (int i = 0; i < samples; ++i) {
      // A thread without a sample of its own follows the first one, and writes nothing.
      const bool owned = self.sample(i) < count;
      const int sample = first_sample + (owned ? self.sample(i) : 0);
      tile::load_vector(h[i], work.state(cell, sample) + unit);
      scale[i] = work.state_scales[work.row_of(cell, sample)];
      inverse_scale[i] = 1 / scale[i];
      end[i] = owned ? work.end_of(cell, sample) : 0;
      outputs[i] = {walk.y, first_time, sample, unit, owned && !feeds};
    }

    exchange_type exchange(self, staging_start, tile * tile_units, count, team.blocks);
    tile_reducer<Parts, Splits> reducer(self, partials_start);
    projection_ring<T, Splits, ahead> ring(
        self, ring_start, work.projection(cell, first_time, first_sample) + tile * tile_rows, work.projection_width(),
        count);

    unsigned* handed_on = work.counters + 1 + index_t{ticket} * tiles + tile;
    int available = is_fed ? 0 : work.steps;
    const auto await_input = [&](int step) {
      while (available < least(step + 1, work.steps))
        available = static_cast<int>(arch::load_acquire(handed_on - tiles));
    };

    const auto request_input = [&](int step) { ring.request(step < work.steps, step_stride); };

    T* fed = work.projection(cell + 1, first_time, first_sample + self.sample()) + projection_column(0, unit);
    const auto feed_next = [&](int steps_done, std::uint32_t state) {
      reducer.put(next_input.template multiply<layout>(state), self, count, 1);
#pragma unroll
      for (int i = 0; i < samples; ++i) {
        if (self.sample(i) >= count) continue;
#pragma unroll
        for (int gate = 0; gate < gates; ++gate) {
          float totals[units];
          reducer.get(totals, gate, i, 1);
#pragma unroll
          for (float& total : totals) total *= next_unscale * inverse_scale[i];
          tile::store_vector(fed + i * half_group * work.projection_width() + gate * tile_units, totals);
        }
      }
      fed += step_stride;
      if ((steps_done & (team.handover_interval - 1)) == 0 || steps_done == work.steps) {
        self.sync();
        if (self.thread() == member::threads - 1) arch::store_release(handed_on, steps_done);
      }
    };

#pragma unroll 1
    for (int step = 0; step <= ahead; ++step) {
      await_input(step);
      if (step < ahead) request_input(step);
    }
    ring.settle();
    self.sync();

    const int state_bytes = count * Parts * packed.padded * half_bytes;
#pragma unroll 1
    for (int step = 0, time = first_time; step < work.steps; ++step, time += direction) {
      exchange.expect(state_bytes);
      const std::uint32_t state = exchange.wait();
      const tile_sums<Parts> product = recurrent.template multiply<layout>(state);
      float input[samples][gates][units];
#pragma unroll
      for (int i = 0; i < samples * gates; ++i) ring.read(input[i / gates][i % gates], i % gates, i / gates);
      reducer.put(product, self, count, 0);
      // The request fills a wait: in one block that for the gates, in a cluster that for the exchange.
      if constexpr (Splits == 1) request_input(step + ahead);

#pragma unroll
      for (int i = 0; i < samples; ++i) {
        if (!self.warp_has(i, count)) continue;
        float totals[gates][units];
#pragma unroll
        for (int gate = 0; gate < gates; ++gate) reducer.get(totals[gate], gate, i, 0);
#pragma unroll
        for (int u = 0; u < units; ++u) {
          const unit_terms<Parts> terms{{input[i][0][u], input[i][1][u], input[i][2][u]},
                                        {bias[0][u], bias[1][u], bias[2][u], bias[3][u]},
                                        {totals[0][u], totals[1][u], totals[2][u]},
                                        unscale * inverse_scale[i]};
          const float next = terms.next_state(h[i][u]);
          if (time < end[i]) h[i][u] = next;
        }
        exchange.publish(h[i], scale[i], i, team.blocks);
        outputs[i].write(h[i], time < end[i], output_stride, walk.y.stride(2));
      }

      if constexpr (Splits > 1) request_input(step + ahead);
      if (shape.can_feed() && work.chained) {
        if (feeds && step > 0) feed_next(step, state);
        await_input(step + ahead + 1);
      }
      ring.settle();
      exchange.advance();
    }

    // This wait also keeps the block alive until the last stores into it have landed.
    const std::uint32_t state = exchange.wait();
    if (feeds && work.steps > 0) {
      self.sync();
      feed_next(work.steps, state);
    }
#pragma unroll
    for (int i = 0; i < samples; ++i) {
#pragma unroll
      for (int u = 0; u < units; ++u) {
        if (self.sample(i) < count) work.finish(h[i][u], cell, first_sample + self.sample(i), unit + u);
      }
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
