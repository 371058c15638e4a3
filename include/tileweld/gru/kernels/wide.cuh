// The GRU kernel for wide layers and large batches, with the recurrent weights in shared memory.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/gru/kernels/geometry.cuh>
#include <tileweld/gru/kernels/owned_state.cuh>
#include <tileweld/tile/chunk_product.cuh>
#include <tileweld/tile/pipeline.cuh>
#include <tileweld/tile/swizzle.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// The start of a block's shared memory. The ring of state operands follows it, and then the weights.
struct wide_header {
  /// Each warpgroup has its own, or it could mistake a phase of the other's turn for its own.
  arch::mbarrier full[wide_warpgroups][wide_max_stages];
  arch::mbarrier empty[wide_max_stages];
  float constants[unit_constants][2 * tile_units];  // the unscales of W_ih are the next layer's
};
static_assert(sizeof(wide_header) <= wide_header_bytes);

/// One block of a team: `Tiles` tiles of one cell, and the two roles of its warps.
///
/// A group's state lies in L2 as the image of its panels, [panel][piece][eight rows][part][row][unit]. On Hopper a
/// piece is 8 units, which wgmma reads without a swizzle; where a group has fewer than 64 rows the product reads on
/// into other data, and those sums are dropped. Elsewhere it is 32, a vector for each lane of a row, and the weights
/// lie in such pieces too.
///
/// If it `Stacks`, a group has up to 32 samples, and one product takes both their parts as its rows.
template <class T, int Parts, int Tiles, bool IsHopper, bool Stacks>
struct wide_block {
  static constexpr int lane_samples = Stacks ? 1 : 2;
  static constexpr int block_units = Tiles * tile_units;
  static constexpr int lane_units = block_units / 4;
  static constexpr int part_rows = gates * block_units;
  static constexpr int piece_units = tile::vector_length<__half> * (IsHopper ? 1 : 4);
  static constexpr int piece_row_bytes = piece_units * half_bytes;
  static constexpr int part_bytes = group_samples * piece_row_bytes;
  static constexpr int threads = wide_threads(IsHopper);
  static constexpr int panel_fragments = panel_depth / fragment_depth;
  static constexpr int stage_panels = panels_per_stage(Parts, Tiles);
  static constexpr int counting_threads = warpgroup_size + (IsHopper ? warp_size : 0);
  static constexpr int first_turn_barrier = 1 + wide_warpgroups;
  /// Its rows are [part][gate][position of the unit].
  using panel = tile::swizzled_tile<__half, Parts * part_rows, panel_depth>;

  const pass<T>& work;
  const wide_shape& wide;
  wide_header& header;
  int cell;
  int team;
  int rank;

  TILEWELD_DEVICE bool is_fed() const { return IsHopper && work.chained && cell > 0 && work.steps > 0; }
  TILEWELD_DEVICE bool feeds() const { return IsHopper && work.cells_above(cell) > 0 && work.steps > 0; }

  /// A block that feeds also multiplies the last state.
  TILEWELD_DEVICE int multiplied_states() const { return work.steps + (feeds() ? 1 : 0); }

  /// A unit's row within its gate, such that a lane's sums are of neighbouring units.
  TILEWELD_DEVICE static int position(int unit) { return unit % lane_units / 2 * 8 + unit / lane_units * 2 + unit % 2; }

  TILEWELD_DEVICE unsigned char* stage(int i) const {
    return arch::dynamic_shared() + wide_header_bytes + i * wide.stage_bytes;
  }
  /// Of W_hh, or with `above` = 1 of the next layer's W_ih.
  TILEWELD_DEVICE unsigned char* panels(int above = 0) const {
    return stage(wide.stages) + above * wide.panels * panel::bytes;
  }
  TILEWELD_DEVICE int piece_bytes() const { return Parts * wide.rows * piece_row_bytes; }
  TILEWELD_DEVICE static int in_piece(int row) {
    return (row + row / group_samples * (Parts - 1) * group_samples) * piece_row_bytes;
  }

  TILEWELD_DEVICE static int in_panel(int row, int depth) {
    if constexpr (IsHopper) return static_cast<int>(panel::offset(row, depth));
    return (depth / piece_units * panel::rows + row) * piece_row_bytes + depth % piece_units * half_bytes;
  }

  TILEWELD_DEVICE unsigned* counter(int group, int below = 0) const {
    return work.counters + (index_t{cell - below} * wide.groups + group) * counter_pitch;
  }
  TILEWELD_DEVICE unsigned char* image(int group, int step) const {
    return work.operands + ((index_t{cell} * wide.groups + group) * 2 + step % 2) * wide.image_bytes();
  }

  /// Turns the block's packed fragments into panels. Depths past the last tile are zero.
  TILEWELD_DEVICE void load_weights(int above) const {
    constexpr int count = Tiles * Parts * gates;
    const packed_cells<float> packed = work.weights.from(cell + above);
    const int lane = arch::lane_index();
    const int depths = tile_count(work.hidden);
    const uint4* fragments =
        (above == 0 ? packed.recurrent : packed.input) + rank * Tiles * tile_fragments(Parts, work.hidden) + lane;
#pragma unroll 2
    for (int k = arch::warp_index(); k < wide.panels * panel_fragments; k += threads / warp_size) {
      uint4 loaded[count] = {};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (k < depths) {
          loaded[i] = fragments[fragment_index(Parts, i / gates / Parts * depths + k, i / gates % Parts, i % gates)];
        }
      }
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const std::uint32_t words[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int unit = i / gates / Parts * tile_units + fragment_unit(lane, word);
          const int row = i % (Parts * gates) * block_units + position(unit);
          const int depth = k % panel_fragments * fragment_depth + fragment_k(lane, word);
          *reinterpret_cast<std::uint32_t*>(panels(above) + k / panel_fragments * panel::bytes + in_panel(row, depth)) =
              words[word];
        }
      }
    }
    const int i = above * step_constants * block_units + static_cast<int>(threadIdx.x);
    if (i < (above == 0 ? step_constants : unit_constants) * block_units) {
      header.constants[i / block_units][i % block_units] =
          packed.constant(i / block_units, rank * block_units + i % block_units);
    }
  }

  TILEWELD_DEVICE void await_state(int group, int step) const {
    wait_until_reached(counter(group), (step + 1) * static_cast<unsigned>(wide.blocks));
  }

  /// The layer below makes step t's projections from its state t + 1, and counts them with its state t + 3, or with one
  /// count more at its end.
  TILEWELD_DEVICE void await_projections(int group, int step) const {
    wait_until_reached(counter(group, 1), (least(step + 3, work.steps + 1) + 1) * static_cast<unsigned>(wide.blocks));
  }

  /// By one thread: copies each state into the ring as soon as the whole team has written it. The warpgroups take
  /// turns. One that has a state may read the projections of the step after.
  TILEWELD_DEVICE void load_states() const {
    tile::ring_position at;
    for (int first = team; first < wide.groups; first += wide_warpgroups * wide.teams) {
      for (int step = 0; step < multiplied_states(); ++step) {
        for (int turn = 0, group = first; turn < wide_warpgroups && group < wide.groups; ++turn, group += wide.teams) {
          const unsigned char* from = image(group, step);
          if (is_fed()) await_projections(group, step + 1);
          await_state(group, step);
          arch::fence_async_global();
#pragma unroll 1
          for (int done = 0; done < wide.image_bytes(); done += wide.stage_bytes, at.advance(wide.stages)) {
            const int bytes = least(wide.stage_bytes, wide.image_bytes() - done);
            arch::mbarrier& full = header.full[turn][at.stage];
            header.empty[at.stage].wait(at.parity ^ 1);
            full.arrive_expecting(bytes);
            arch::bulk_load(arch::shared_address(stage(at.stage)), from + done, bytes, full);
          }
        }
      }
    }
  }

  /// Calls `body(group)` for each of a warpgroup's groups.
  template <class Body>
  TILEWELD_DEVICE void for_each_group(int turn, const Body& body) const {
    for (int group = team + turn * wide.teams; group < wide.groups; group += wide_warpgroups * wide.teams) body(group);
  }

  /// By a warp, for a warpgroup, which a release would hold up for 700 cycles.
  TILEWELD_DEVICE void count_states(int turn) const {
    for_each_group(turn, [&](int group) {
      for (int state = 0; state <= multiplied_states(); ++state) {
        arch::meet_threads(1 + turn, counting_threads);
        if (arch::lane_index() == 0) arch::add_release(counter(group), 1);
        __syncwarp();
      }
    });
  }

  /// A warpgroup's place in the ring, with the parity of each of its own `full` barriers as a bit.
  struct ring_reader {
    int turn;
    int stage = 0;
    unsigned parities = 0;
  };

  /// At most once around. A remainder would take the stage out of the uniform registers, and every descriptor with it.
  TILEWELD_DEVICE void skip(ring_reader& ring, int stages) const {
    ring.stage += ring.stage + stages < wide.stages ? stages : stages - wide.stages;
  }

  /// The product of the state with the weights' parts, and that of the state's low part with their high one.
  struct product {
    float sums[panel::rows / 2];
    float low_sums[Parts == 2 && !Stacks ? part_rows / 2 : 1];

    /// For the lane's `unit`-th unit, and its `half`-th sample.
    TILEWELD_DEVICE float total(int gate, int half, int unit) const {
      const int i = gate * block_units / 2 + unit / 2 * 4 + half * 2 + unit % 2;
      if constexpr (Parts == 1) {
        return sums[i];
      } else {
        return fmaf(sums[i + part_rows / 2] + (Stacks ? sums[i + 2] : low_sums[Stacks ? 0 : i]), 1 / low_part_scale,
                    sums[i]);
      }
    }
  };

  /// With `panels(above)`. If it `keeps` the state, the ring stays as it was.
  TILEWELD_DEVICE void multiply(product& into, ring_reader& ring, int above, bool keeps) const {
    constexpr int unswizzled = 16;
    const bool releases = arch::lane_index() == 0 && !keeps;
    const std::uint64_t first_state =
        tile::descriptor<unswizzled>(arch::shared_address(stage(0)), piece_bytes(), (Stacks ? 1 : Parts) * part_bytes);
    std::uint64_t weights = panel::k_major(arch::shared_address(panels(above)));
    int previous = 0;
    arch::pin(into.sums);
    arch::pin(into.low_sums);
#pragma unroll 1
    for (int first = 0; first < wide.panels; first += stage_panels) {
      header.full[ring.turn][ring.stage].wait(static_cast<int>(ring.parities >> ring.stage & 1));
#pragma unroll
      for (int i = 0; i < stage_panels; ++i) {
        if (i > 0 && first + i == wide.panels) break;
        const std::uint64_t state = tile::advance(first_state, ring.stage * wide.stage_bytes + i * wide.panel_bytes);
        arch::wgmma_fence();
#pragma unroll
        for (int k = 0; k < panel_fragments; ++k) {
          const std::uint64_t a = tile::advance(state, k * fragment_depth / piece_units * piece_bytes());
          const std::uint64_t b = tile::advance(weights, k * fragment_depth * half_bytes);
          const bool adds = first > 0 || i > 0 || k > 0;
          arch::wgmma<__half>(into.sums, a, b, adds);
          if constexpr (Parts == 2 && !Stacks)
            arch::wgmma<__half>(into.low_sums, tile::advance(a, part_bytes), b, adds);
        }
        arch::wgmma_commit();
        weights = tile::advance(weights, panel::bytes);
        if (i > 0) continue;
        arch::wgmma_wait<1>();
        if (first > 0 && releases) header.empty[previous].arrive();
      }
      previous = ring.stage;
      if (!keeps) ring.parities ^= 1U << ring.stage;
      skip(ring, 1);
    }
    arch::wgmma_wait<0>(into.sums, into.low_sums);
    if (releases) header.empty[previous].arrive();
    if (keeps) skip(ring, wide.stages - wide.image_turn);
  }

  /// Some pieces of a lane's two rows of the state.
  static constexpr int run_pieces = 4 / Parts;
  using state_run = uint4[run_pieces][Parts][2];

  TILEWELD_DEVICE int pieces() const { return wide.panels * (panel_depth / piece_units); }

  TILEWELD_DEVICE void fetch(state_run& to, const unsigned char* own, int row, int first) const {
#pragma unroll
    for (int i = 0; i < run_pieces * Parts * 2; ++i) {
      const int piece = i / 2 / Parts;
      const int part = i / 2 % Parts;
      to[piece][part][i % 2] =
          arch::load_or_zero(own + (first + piece) * piece_bytes() + (i % 2 * Parts + part) * part_bytes,
                             first + piece < pieces() && row + i % 2 * 8 < wide.rows);
    }
  }

  TILEWELD_DEVICE void add(product& into, const state_run& state, int first) const {
    const auto* weights = reinterpret_cast<const uint4*>(panels() + in_panel(0, first * piece_units));
#pragma unroll
    for (int piece = 0; piece < run_pieces; ++piece) {
      if (piece % 2 == 0 && first + piece >= pieces()) break;
#pragma unroll
      for (int column = 0; column < panel::rows; column += 8) {
        const uint4 b = weights[in_panel(column, piece * piece_units) / tile::vector_bytes + arch::lane_index()];
        const auto add_to = [&](float* sums, const uint4(&a)[2]) {
          float four[] = {sums[0], sums[1], sums[2], sums[3]};
          tile::multiply_chunk<__half, false>(four,
                                              {{a[0].x, a[1].x, a[0].y, a[1].y}, {a[0].z, a[1].z, a[0].w, a[1].w}}, b);
          memcpy(sums, four, sizeof four);
        };
        add_to(into.sums + column / 2, state[piece][0]);
        if constexpr (Parts == 2) {
          if (column < part_rows) add_to(into.low_sums + column / 2, state[piece][1]);
        }
      }
    }
  }

  /// Without wgmma, a warp loads its own rows of the state into registers, one run while it multiplies another.
  ///
  /// Left alone, two warpgroups would multiply together and then wait together. So if they are `paired`, each starts
  /// only once the other is halfway.
  TILEWELD_DEVICE void multiply(product& into, int group, int step, int row, int turn, bool paired) const {
    into = {};
    const unsigned char* own = image(group, step) + in_piece(row) + arch::lane_index() % 4 * tile::vector_bytes;
    const auto pass_turn = [&] {
      if (paired) arch::arrive_threads(first_turn_barrier + 1 - turn, threads);
    };
    if (paired && step + turn > 0) arch::sync_threads(first_turn_barrier + turn, threads);
    if (row / 16 * 16 >= wide.rows) return pass_turn();
    await_state(group, step);
    __syncwarp();
    state_run runs[2];
    fetch(runs[0], own, row, 0);
#pragma unroll 1
    for (int first = 0; first < pieces(); first += 2 * run_pieces) {
      if (first == pieces() / (4 * run_pieces) * (2 * run_pieces)) pass_turn();
      fetch(runs[1], own, row, first + run_pieces);
      add(into, runs[0], first);
      fetch(runs[0], own, row, first + 2 * run_pieces);
      add(into, runs[1], first + run_pieces);
    }
  }

  /// Writes one of a lane's rows of the next layer's projections. `scale` is that of the state.
  TILEWELD_DEVICE void hand_on(T* to, const product& sums, int half, float scale, int unit) const {
#pragma unroll
    for (int gate = 0; gate < gates; ++gate) {
      float values[lane_units];
      tile::load_vector(values, &header.constants[input_unscales + gate][unit]);
#pragma unroll
      for (int u = 0; u < lane_units; ++u) values[u] = sums.total(gate, half, u) * values[u] * exact_inverse(scale);
      tile::store_vector(to + gate * tile_units, values);
    }
  }

  /// By one warpgroup: takes a group through all the steps.
  TILEWELD_DEVICE void run_group(int group, ring_reader& ring) const {
    const bool paired = ring.turn == 1 || group + wide.teams < wide.groups;
    const int thread = static_cast<int>(threadIdx.x) % warpgroup_size;
    const int unit_in_block = thread % 4 * lane_units;
    const int unit = rank * block_units + unit_in_block;
    const auto row = [](int half) {
      const int own = arch::fresh_thread_index() % warpgroup_size;
      return Stacks ? own / 4 : tile::sum_row(own, 2 * half);
    };
    const auto sample = [&](int half) { return least(group * wide.rows + row(half), work.batch - 1); };
    const auto owned = [&](int half) { return row(half) < wide.rows && group * wide.rows + row(half) < work.batch; };
    owned_state<T, Parts, lane_units> states[lane_samples];
#pragma unroll
    for (int half = 0; half < lane_samples; ++half)
      states[half] = {work, cell, sample(half), unit, owned(half), work.cells_above(cell)};

    const int place = unit / piece_units * piece_bytes() + in_piece(row(0)) + unit % piece_units * half_bytes;
    const auto count = [&] {
      arch::meet_threads(1 + ring.turn, counting_threads);
      if (!IsHopper && thread == 0) arch::add_release(counter(group), 1);
    };
    const auto publish = [&](int step) {
#pragma unroll
      for (int half = 0; half < lane_samples; ++half) {
        unsigned char* to = image(group, step) + place + half * Parts * part_bytes;
        if (row(half) < wide.rows) states[half].store_operands(to, part_bytes);
      }
      count();
    };

    // Where H ends in the middle of a panel, the last block zeroes the rest of both images.
    if (rank + 1 == wide.blocks && work.weights.padded % panel_depth != 0) {
      const int words = wide.panel_bytes / 2 / tile::vector_bytes;
      for (int i = thread; i < 2 * words; i += warpgroup_size)
        reinterpret_cast<uint4*>(image(group, i / words) + wide.image_bytes())[i % words - words] = {};
    }
    publish(0);
    if (is_fed()) await_projections(group, 0);

    T* projections[lane_samples];  // of the lane's units, at the step in hand
#pragma unroll
    for (int half = 0; half < lane_samples; ++half)
      projections[half] = work.projection(cell, work.time_of(cell, 0), sample(half)) + projection_column(0, unit);
    const index_t stride = work.step_stride(cell);
    const index_t to_next_layer = work.projection(1, 0, 0) - work.projections - stride;
    product sums{};
    const auto take_step = [&](int step) {
      const int time = work.time_of(cell, step);
      tile::vector<T, lane_units> inputs[lane_samples][gates];
#pragma unroll
      for (int i = 0; i < lane_samples * gates; ++i) {
        inputs[i / gates][i % gates] =
            *reinterpret_cast<const tile::vector<T, lane_units>*>(projections[i / gates] + i % gates * tile_units);
      }

#pragma unroll
      for (int half = 0; half < lane_samples; ++half)
        states[half].fetch_reset(work, step, [&] { return work.row_of(cell, sample(half)); });
      if constexpr (IsHopper) {
        multiply(sums, ring, 0, feeds() && step > 0);
      } else {
        multiply(sums, group, step, row(0), ring.turn, paired);
      }
      const held_constants<Parts, lane_units> constants({nullptr, nullptr, header.constants[0], 0, 2 * tile_units},
                                                        unit_in_block);
#pragma unroll
      for (int half = 0; half < lane_samples; ++half) {
        float input[gates][lane_units];
        float totals[gates][lane_units];
#pragma unroll
        for (int i = 0; i < gates * lane_units; ++i) {
          input[i / lane_units][i % lane_units] = convert<float>(inputs[half][i / lane_units].items[i % lane_units]);
          totals[i / lane_units][i % lane_units] = sums.total(i / lane_units, half, i % lane_units);
        }
        states[half].advance(step_word::bit_of(step), time, [&](int u) { return constants.terms(input, totals, u); });
      }
      publish(step + 1);
#pragma unroll
      for (int half = 0; half < lane_samples; ++half) states[half].write_output(time);
    };
#pragma unroll 1
    for (int step = 0; step < multiplied_states(); ++step) {
      if (IsHopper && ring.turn == 1) skip(ring, wide.image_turn);
      if (!IsHopper || step < work.steps) take_step(step);
      if constexpr (IsHopper) {
        if (feeds() && step > 0) {
          multiply(sums, ring, 1, false);
#pragma unroll
          for (int half = 0; half < lane_samples; ++half) {
            if (owned(half))
              hand_on(projections[half] + to_next_layer, sums, half, states[half].scale(), unit_in_block);
          }
        }
        if (ring.turn == 0 && paired) skip(ring, wide.image_turn);
      }
#pragma unroll
      for (T*& each : projections) each += stride;
    }
    if (feeds()) count();
    if (!IsHopper && ring.turn == 0 && paired && work.steps > 0) arch::sync_threads(first_turn_barrier, threads);

#pragma unroll
    for (int half = 0; half < lane_samples; ++half) {
      if (owned(half)) states[half].finish(work, cell, sample(half), unit);
    }
  }
};

// A team of blocks holds one cell's W_hh in shared memory, 16 or 32 units to a block. A warpgroup takes a group of up
// to 64 samples through all the steps, with the samples on the product's rows. A thread then has all three gates of its
// units, and keeps their state in float.
//
//     1 thread loads:       wait for the group's counter -> copy its state from L2 into the ring
//     2 warpgroups step:    wgmma -> gates -> the block's units of the state to L2
//     2 warps count:        wait for a warpgroup -> counter
//
// In a chain of layers, a block also holds the same units of the next layer's W_ih. While the new state makes its trip,
// the warpgroup multiplies the old one, which is still in the ring, and writes that layer's projections.
//
// Without Hopper there is no ring and no chain: each warp waits for the counter itself, and multiplies by mma.
//
// The launch is cooperative, so the blocks that a counter waits for are all running. Where a team has two groups, one's
// product hides the other's trip through L2.
template <class T, int Parts, int Tiles, bool IsHopper, bool Stacks = false>
__global__ void __launch_bounds__(IsHopper ? hopper_bound(wide_threads(true)) : wide_threads(false), 1)
    wide_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ wide_shape wide) {
  if constexpr (IsHopper ? arch::has_sm90a : arch::has_sm80) {
    [[maybe_unused]] constexpr int stepping_registers = 232;
    [[maybe_unused]] constexpr int loading_registers = 40;
    using block_type = wide_block<T, Parts, Tiles, IsHopper, Stacks>;
    wide_header& header = *arch::dynamic_shared<wide_header>();
    const int index = static_cast<int>(blockIdx.x);
    const int team = index / wide.blocks;
    const block_type block{work, wide, header, team / wide.teams, team % wide.teams, index % wide.blocks};
#pragma unroll 1
    for (int above = 0; above <= (block.feeds() ? 1 : 0); ++above) block.load_weights(above);
    if constexpr (IsHopper) {
      for (int stage = 0; threadIdx.x == 0 && stage < wide.stages; ++stage) {
        for (auto& barriers : header.full) barriers[stage].init(1);
        header.empty[stage].init(warpgroup_size / warp_size);
      }
      if (threadIdx.x == 0) {
        arch::fence_barrier_init();
      }
      arch::fence_async_shared();
    }
    __syncthreads();

    typename block_type::ring_reader ring{arch::warpgroup_index()};
    if (ring.turn == wide_warpgroups) {
      if constexpr (IsHopper) {
        arch::release_registers<loading_registers>();
        if (const int warp = arch::warp_index() - block_warps; warp < wide_warpgroups) {
          block.count_states(warp);
        } else if (warp == wide_warpgroups && arch::elect_one()) {
          block.load_states();
        }
      }
    } else {
      if constexpr (IsHopper) arch::claim_registers<stepping_registers>();
      block.for_each_group(ring.turn, [&](int group) { block.run_group(group, ring); });
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
