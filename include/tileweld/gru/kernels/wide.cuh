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
  float constants[step_constants][2 * tile_units];
};
static_assert(sizeof(wide_header) <= wide_header_bytes);

/// One block of a team: `Tiles` tiles of one cell, and the two roles of its warps.
///
/// A group's state lies in L2 as the image of its panels, [panel][part][piece][row][unit]. On Hopper a piece is 8
/// units, which wgmma reads without a swizzle; where a group has fewer than 64 rows the product reads on into other
/// data, and those sums are dropped. Elsewhere it is 32, a vector for each lane of a row, and the weights lie in such
/// pieces too.
template <class T, int Parts, int Tiles, bool IsHopper>
struct wide_block {
  static constexpr int block_units = Tiles * tile_units;
  static constexpr int lane_units = block_units / 4;
  static constexpr int part_rows = gates * block_units;
  static constexpr int piece_units = tile::vector_length<__half> * (IsHopper ? 1 : 4);
  static constexpr int piece_row_bytes = piece_units * half_bytes;
  static constexpr int threads = wide_threads(IsHopper);
  static constexpr int panel_fragments = panel_depth / fragment_depth;
  static constexpr int stage_panels = panels_per_stage(Parts, Tiles);
  static constexpr int first_turn_barrier = 1 + wide_warpgroups;
  /// Its rows are [part][gate][position of the unit].
  using panel = tile::swizzled_tile<__half, Parts * part_rows, panel_depth>;

  const pass<T>& work;
  const wide_shape& wide;
  wide_header& header;
  int cell;
  int team;
  int rank;

  /// A unit's row within its gate, such that a lane's sums are of neighbouring units.
  TILEWELD_DEVICE static int position(int unit) { return unit % lane_units / 2 * 8 + unit / lane_units * 2 + unit % 2; }

  TILEWELD_DEVICE unsigned char* stage(int i) const {
    return arch::dynamic_shared() + wide_header_bytes + i * wide.stage_bytes;
  }
  TILEWELD_DEVICE unsigned char* panels() const { return stage(wide.stages); }
  TILEWELD_DEVICE int part_bytes() const { return wide.panel_bytes / Parts; }
  TILEWELD_DEVICE int piece_bytes() const { return wide.rows * piece_row_bytes; }

  TILEWELD_DEVICE static int in_panel(int row, int depth) {
    if constexpr (IsHopper) return static_cast<int>(panel::offset(row, depth));
    return (depth / piece_units * panel::rows + row) * piece_row_bytes + depth % piece_units * half_bytes;
  }

  TILEWELD_DEVICE unsigned* counter(int group) const {
    return work.counters + (index_t{cell} * wide.groups + group) * wide_counter_spacing;
  }
  TILEWELD_DEVICE unsigned char* image(int group, int step) const {
    return work.operands + ((index_t{cell} * wide.groups + group) * 2 + step % 2) * wide.image_bytes();
  }

  /// Turns the block's packed fragments into panels. Depths past the last tile are zero.
  TILEWELD_DEVICE void load_weights() const {
    constexpr int count = Tiles * Parts * gates;
    const packed_cells<float> packed = work.weights.from(cell);
    const int lane = arch::lane_index();
    const int depths = tile_count(work.hidden);
    const uint4* fragments = packed.recurrent + rank * Tiles * tile_fragments(Parts, work.hidden) + lane;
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
          *reinterpret_cast<std::uint32_t*>(panels() + k / panel_fragments * panel::bytes + in_panel(row, depth)) =
              words[word];
        }
      }
    }
    if (const int i = static_cast<int>(threadIdx.x); i < step_constants * block_units) {
      header.constants[i / block_units][i % block_units] =
          packed.constant(i / block_units, rank * block_units + i % block_units);
    }
  }

  TILEWELD_DEVICE void await_state(int group, int step) const {
    wait_until_reached(counter(group), (step + 1) * static_cast<unsigned>(wide.blocks));
  }

  /// By one thread: copies each state into the ring as soon as the whole team has written it. The warpgroups take
  /// turns.
  TILEWELD_DEVICE void load_states() const {
    tile::ring_position at;
    for (int first = team; first < wide.groups; first += wide_warpgroups * wide.teams) {
      for (int step = 0; step < work.steps; ++step) {
        for (int turn = 0, group = first; turn < wide_warpgroups && group < wide.groups; ++turn, group += wide.teams) {
          const unsigned char* from = image(group, step);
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

  /// A warpgroup's place in the ring, with the parity of each of its own `full` barriers as a bit.
  struct ring_reader {
    int turn;
    int stage = 0;
    unsigned parities = 0;
  };

  /// The product of the state with the weights' parts, and that of the state's low part with their high one.
  struct product {
    float sums[panel::rows / 2];
    float low_sums[Parts == 2 ? part_rows / 2 : 1];

    /// For the lane's `unit`-th unit, and the sample in row g + 8 `half`.
    TILEWELD_DEVICE float total(int gate, int half, int unit) const {
      const int i = gate * block_units / 2 + unit / 2 * 4 + half * 2 + unit % 2;
      if constexpr (Parts == 1) {
        return sums[i];
      } else {
        return fmaf(sums[i + part_rows / 2] + low_sums[i], 1 / low_part_scale, sums[i]);
      }
    }
  };

  TILEWELD_DEVICE void multiply(product& into, ring_reader& ring) const {
    constexpr int unswizzled = 16;
    const bool releases = arch::lane_index() == 0;
    const std::uint64_t first_state =
        tile::descriptor<unswizzled>(arch::shared_address(stage(0)), piece_bytes(), 8 * tile::vector_bytes);
    std::uint64_t weights = panel::k_major(arch::shared_address(panels()));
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
          if constexpr (Parts == 2) arch::wgmma<__half>(into.low_sums, tile::advance(a, part_bytes()), b, adds);
        }
        arch::wgmma_commit();
        weights = tile::advance(weights, panel::bytes);
        if (i > 0) continue;
        arch::wgmma_wait<1>();
        if (first > 0 && releases) header.empty[previous].arrive();
      }
      previous = ring.stage;
      ring.parities ^= 1U << ring.stage;
      ring.stage = ring.stage + 1 == wide.stages ? 0 : ring.stage + 1;
    }
    arch::wgmma_wait<0>(into.sums, into.low_sums);
    if (releases) header.empty[previous].arrive();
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
      const int place = ((first + piece) / 2 * Parts + part) * 2 + piece % 2;
      to[piece][part][i % 2] = arch::load_or_zero(own + place * piece_bytes() + i % 2 * 8 * piece_row_bytes,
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
    const unsigned char* own = image(group, step) + row * piece_row_bytes + arch::lane_index() % 4 * tile::vector_bytes;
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

  /// By one warpgroup: takes a group through all the steps. `skipped` stages of each step are the other warpgroup's.
  TILEWELD_DEVICE void run_group(int group, ring_reader& ring, int skipped) const {
    const int thread = static_cast<int>(threadIdx.x) % warpgroup_size;
    const int unit_in_block = thread % 4 * lane_units;
    const int unit = rank * block_units + unit_in_block;
    const auto row = [](int half) { return tile::sum_row(arch::fresh_thread_index() % warpgroup_size, 2 * half); };
    const auto sample = [&](int half) { return least(group * wide.rows + row(half), work.batch - 1); };
    const auto owned = [&](int half) { return row(half) < wide.rows && group * wide.rows + row(half) < work.batch; };
    owned_state<T, Parts, lane_units> states[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) states[half] = {work, cell, sample(half), unit, owned(half)};

    const auto place = [&] {
      const unsigned own = rank * block_units + arch::fresh_thread_index() % 4 * lane_units;
      return own / panel_depth * wide.panel_bytes + own % panel_depth / piece_units * piece_bytes() +
             own % piece_units * half_bytes;
    };
    const auto publish = [&](int step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        unsigned char* to = image(group, step) + place() + row(half) * piece_row_bytes;
        if (row(half) < wide.rows) states[half].store_operands(to, part_bytes());
      }
      arch::sync_threads(1 + ring.turn, warpgroup_size);
      if (thread == 0) arch::add_release(counter(group), 1);
    };

    // Where H ends in the middle of a panel, the last block zeroes the rest of both images.
    if (rank + 1 == wide.blocks && work.weights.padded % panel_depth != 0) {
      const int words = part_bytes() / 2 / tile::vector_bytes;
      for (int i = thread; i < 2 * Parts * words; i += warpgroup_size) {
        unsigned char* end = image(group, i / words) + wide.image_bytes() - i / words / 2 * part_bytes();
        reinterpret_cast<uint4*>(end)[i % words - words] = {};
      }
    }
    publish(0);

    product sums{};
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) {
      const int time = work.time_of(cell, step);
      tile::vector<T, lane_units> inputs[2][gates];
#pragma unroll
      for (int i = 0; i < 2 * gates; ++i) {
        inputs[i / gates][i % gates] = *reinterpret_cast<const tile::vector<T, lane_units>*>(
            work.projection(cell, time, sample(i / gates)) + projection_column(i % gates, unit));
      }

#pragma unroll
      for (int half = 0; half < 2; ++half)
        states[half].fetch_reset(work, step, [&] { return work.row_of(cell, sample(half)); });
      if constexpr (IsHopper) {
        if (ring.turn == 1) ring.stage = (ring.stage + skipped) % wide.stages;
        multiply(sums, ring);
      } else {
        multiply(sums, group, step, row(0), ring.turn, skipped > 0);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        states[half].advance(step_word::bit_of(step), time, [&](int u) {
          unit_terms<Parts> terms{};
#pragma unroll
          for (int kind = 0; kind < step_constants; ++kind) {
            terms.constants[kind] = header.constants[kind][unit_in_block + u];
          }
#pragma unroll
          for (int gate = 0; gate < gates; ++gate) {
            terms.input[gate] = convert<float>(inputs[half][gate].items[u]);
            terms.sum[gate] = sums.total(gate, half, u);
          }
          return terms;
        });
      }
      publish(step + 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) states[half].write_output(time);
      if (IsHopper && ring.turn == 0) ring.stage = (ring.stage + skipped) % wide.stages;
    }
    if (!IsHopper && ring.turn == 0 && skipped > 0 && work.steps > 0) arch::sync_threads(first_turn_barrier, threads);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (owned(half)) states[half].finish(work, cell, sample(half), unit);
    }
  }
};

// A team of blocks holds one cell's W_hh in shared memory, 16 or 32 units to a block. A warpgroup takes a group of up
// to 64 samples through all the steps, with the samples on the product's rows. A thread then has all three gates of its
// units, and keeps their state in float.
//
//     1 thread loads:       wait for the group's counter -> copy its state from L2 into the ring
//     2 warpgroups step:    wgmma -> gates -> the block's units of the state to L2 -> counter
//
// Without Hopper there is no ring: each warp waits for the counter itself, and multiplies by mma.
//
// The launch is cooperative, so the blocks that a counter waits for are all running. Where a team has two groups, one's
// product hides the other's trip through L2.
template <class T, int Parts, int Tiles, bool IsHopper>
__global__ void __launch_bounds__(IsHopper ? hopper_bound(wide_threads(true)) : wide_threads(false), 1)
    wide_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ wide_shape wide) {
  if constexpr (IsHopper ? arch::has_sm90a : arch::has_sm80) {
    using block_type = wide_block<T, Parts, Tiles, IsHopper>;
    wide_header& header = *arch::dynamic_shared<wide_header>();
    const int index = static_cast<int>(blockIdx.x);
    const int team = index / wide.blocks;
    const block_type block{work, wide, header, team / wide.teams, team % wide.teams, index % wide.blocks};
    block.load_weights();
    if constexpr (IsHopper) {
      if (threadIdx.x < wide_max_stages) {
        for (auto& barriers : header.full) barriers[threadIdx.x].init(1);
        header.empty[threadIdx.x].init(warpgroup_size / warp_size);
        arch::fence_barrier_init();
      }
      arch::fence_async_shared();
    }
    __syncthreads();

    typename block_type::ring_reader ring{arch::warpgroup_index()};
    if (ring.turn == wide_warpgroups) {
      if constexpr (IsHopper) {
        if (arch::elect_one()) block.load_states();
      }
    } else {
      for (int group = block.team + ring.turn * wide.teams; group < wide.groups;
           group += wide_warpgroups * wide.teams) {
        const bool shares_ring = ring.turn == 1 || group + wide.teams < wide.groups;
        block.run_group(group, ring, shares_ring ? ceil_div(wide.panels, block_type::stage_panels) : 0);
      }
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
