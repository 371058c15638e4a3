// The Hopper GRU kernel for wide layers and large batches: wgmma, with the recurrent weights in shared memory.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/gru/cell.cuh>
#include <tileweld/gru/tiles.cuh>
#include <tileweld/tile/swizzle.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// A block's weights, as panels of 96 rows by 64 depths: two tiles, or the two parts of one.
using wide_panel = tile::swizzled_tile<__half, wide_rows, wide_panel_depth>;

inline constexpr int panel_fragments = wide_panel_depth / fragment_depth;

/// Within a tile, rows and depths are permuted so that a lane's four sums, and so its A operand, are neighbouring
/// units.
inline constexpr int lane_units = 4;
TILEWELD_HOST_DEVICE constexpr int wide_position(int unit) {
  return unit / 2 % 2 * 8 + unit / lane_units * 2 + unit % 2;
}

/// Turns a block's packed fragments into panels. Depths past the last tile are zero.
template <int Parts>
TILEWELD_DEVICE void load_panels(unsigned char* panels, const uint4* fragments, int hidden) {
  const int tiles = tile_count(hidden);
  const int lane = arch::lane_index();
#pragma unroll 2
  for (int k = arch::warp_index(); k < wide_panels(hidden) * panel_fragments; k += block_warps) {
    uint4 loaded[2 * gates] = {};
#pragma unroll
    for (int i = 0; i < 2 * gates; ++i) {
      const int index = Parts == 2 ? fragment_index(Parts, k, i / gates, i % gates)
                                   : fragment_index(Parts, i / gates * tiles + k, 0, i % gates);
      if (k < tiles) loaded[i] = fragments[index + lane];
    }
#pragma unroll
    for (int i = 0; i < 2 * gates; ++i) {
      const std::uint32_t words[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int row = i * tile_units + wide_position(fragment_unit(lane, word));
        const int depth = k % panel_fragments * fragment_depth + wide_position(fragment_k(lane, word));
        *reinterpret_cast<std::uint32_t*>(panels + k / panel_fragments * wide_panel::bytes +
                                          wide_panel::offset(row, depth)) = words[word];
      }
    }
  }
}

/// Streams a warp's operands from L2 through a ring of two or four stages. Each lane reads back only what it copied, so
/// the ring needs no barrier. Loads straight into registers would share one scoreboard, and wait for each other.
class operand_stream {
 public:
  /// `ring` and `source` are this lane's first uint4.
  TILEWELD_DEVICE operand_stream(uint4* ring, int stages, const uint4* source, int fragments)
      : ring_(ring), source_(source), stages_(stages), left_(fragments) {
    for (int stage = 0; stage < stages; ++stage) request();
  }

  /// Past the last fragment it gives zeros.
  TILEWELD_DEVICE void next(std::uint32_t (&a)[wide_stage_fragments][4]) {
    if (stages_ == 2) arch::wait_for_copies<1>();
    arch::wait_for_copies<wide_max_stages - 1>();
#pragma unroll
    for (int i = 0; i < wide_stage_fragments; ++i) {
      const uint4 words = *slot(i);
      a[i][0] = words.x, a[i][1] = words.y, a[i][2] = words.z, a[i][3] = words.w;
    }
    request();
  }

 private:
  TILEWELD_DEVICE uint4* slot(int i) const { return ring_ + (stage_ * wide_stage_fragments + i) * warp_size; }

  TILEWELD_DEVICE void request() {
#pragma unroll
    for (int i = 0; i < wide_stage_fragments; ++i) {
      arch::copy_async(arch::shared_address(slot(i)), source_ + i * warp_size, i / 2 * 2 < left_ ? sizeof(uint4) : 0);
    }
    arch::commit_copies();
    left_ -= wide_stage_fragments;
    if (left_ > 0) source_ += wide_stage_fragments * warp_size;
    stage_ = (stage_ + 1) & (stages_ - 1);
  }

  uint4* ring_;
  const uint4* source_;
  int stages_;
  int left_;  // fragments, an even number
  int stage_ = 0;
};

/// A warpgroup's product of 64 samples' state with its block's panels.
template <int Parts>
class wide_product {
  static constexpr int stage_tiles = wide_stage_fragments / Parts;

 public:
  /// The state's fragments are ordered [tile][part]. One stage is read while the tensor cores work on the other.
  TILEWELD_DEVICE wide_product(std::uint32_t panels, operand_stream state, int tiles) {
    std::uint32_t a[2][wide_stage_fragments][4];
    state.next(a[0]);
    arch::wgmma_fence(sums_, low_sums_);
#pragma unroll 1
    for (int first = 0; first < tiles; first += 2 * stage_tiles) {
      const std::uint64_t weights = wide_panel::k_major(panels + first / panel_fragments * wide_panel::bytes);
#pragma unroll
      for (int stage = 0; stage < 2; ++stage) {
        arch::wgmma_fence(a[stage]);
#pragma unroll
        for (int i = 0; i < stage_tiles; ++i) {
          const int k = stage * stage_tiles + i;
          const std::uint64_t b = tile::advance(
              weights, k / panel_fragments * wide_panel::bytes + k % panel_fragments * fragment_depth * half_bytes);
          arch::wgmma<__half>(sums_, a[stage][i * Parts], b);
          if constexpr (Parts == 2) arch::wgmma<__half>(low_sums_, a[stage][i * Parts + 1], b);
        }
        arch::wgmma_commit();
        arch::wgmma_wait<1>();
        state.next(a[1 - stage]);
      }
    }
    arch::wgmma_wait<0>(sums_, low_sums_);
    arch::wait_for_copies();
  }

  /// For the lane's `unit`-th unit of a tile, and the sample in row g + 8 `row`.
  TILEWELD_DEVICE float total(int tile, int gate, int row, int unit) const {
    const int i = (tile * gates + gate) * 8 + unit / 2 * 4 + row * 2 + unit % 2;
    if constexpr (Parts == 1) {
      return sums_[i];
    } else {
      return fmaf(sums_[i + tile_rows / 2] + low_sums_[i], 1 / low_part_scale, sums_[i]);
    }
  }

 private:
  float sums_[wide_rows / 2] = {};
  float low_sums_[Parts == 2 ? tile_rows / 2 : 1] = {};
};

// A team of blocks holds one cell's W_hh in shared memory, 32 units to a block, or 16 in two parts. A warpgroup takes
// 64 samples through all the steps, with the samples on the product's rows. A thread then has all three gates of its
// units, keeps their state in float, and rounds it into exactly the A operand that the next step needs.
//
//     counter -> operands from L2 -> wgmma -> gates -> operands to L2 -> counter
//
// Each warp's 16 samples have their own counter and two operand buffers, shared with the same warp of the team's other
// blocks. The launch is cooperative, so those are all running. The two warpgroups hide each other's waits.
template <class T, int Parts>
__global__ void __launch_bounds__(block_threads, 1)
    wide_kernel(const __grid_constant__ pass<T> work, const __grid_constant__ wide_shape wide) {
  if constexpr (arch::has_sm90a) {
    constexpr int block_tiles = 2 / Parts;
    constexpr int block_units = block_tiles * tile_units;
    constexpr int warp_samples = wide_warp_samples;
    const int lane = arch::lane_index();
    const int rank = static_cast<int>(blockIdx.x) % wide.blocks;
    const int team = static_cast<int>(blockIdx.x) / wide.blocks % wide.teams;
    const int cell = static_cast<int>(blockIdx.x) / wide.blocks / wide.teams;
    const int tiles = tile_count(work.hidden);
    const int first_unit = rank * block_units + lane % 4 * lane_units;

    const packed_cells<float> packed = work.weights.from(cell);
    unsigned char* panels = arch::dynamic_shared();
    auto* biases = reinterpret_cast<float*>(panels + wide_panels(work.hidden) * wide_panel::bytes);
    auto* ring = reinterpret_cast<uint4*>(biases + wide_bias_floats) + arch::warp_index() * wide.stages * wide_stage_fragments * warp_size + lane;
    load_panels<Parts>(panels, packed.recurrent + rank * block_tiles * tile_fragments(Parts, work.hidden), work.hidden);
    if (threadIdx.x < bias_kinds * block_units) {
      biases[threadIdx.x] =
          packed.biases[threadIdx.x / block_units * packed.padded + rank * block_units + threadIdx.x % block_units];
    }
    arch::fence_async_shared();
    __syncthreads();

    const sweep<T>& walk = work.sweep_of(cell);
    const index_t output_stride = walk.reverse ? -walk.y.stride(0) : walk.y.stride(0);
    const float unscale = 1 / packed.scales->x;
    for (int group = team + arch::warpgroup_index() * wide.teams; group < wide.groups;
         group += wide_warpgroups * wide.teams) {
      const int strip = group * (wide_samples / warp_samples) + arch::warp_index() % 4;
      const index_t place = index_t{cell} * wide.groups * (wide_samples / warp_samples) + strip;
      const int buffer_size = tiles * Parts * warp_size;
      uint4* operands = work.operands + place * 2 * buffer_size + lane;
      unsigned* counter = work.counters + place * wide_counter_spacing;

      float h[block_tiles][2][lane_units];
      float scale[2];
      int sample[2];
      int end[2];
      output_cursor<T, lane_units> outputs[block_tiles][2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        // Past the batch's end, rows repeat its last sample and write nothing.
        const int wanted = strip * warp_samples + row * 8 + lane / 4;
        sample[row] = least(wanted, work.batch - 1);
        scale[row] = work.state_scales[work.row_of(cell, sample[row])];
        end[row] = work.end_of(cell, wanted);
#pragma unroll
        for (int t = 0; t < block_tiles; ++t) {
          const int unit = first_unit + t * tile_units;
          tile::load_vector(h[t][row], work.state(cell, sample[row]) + unit);
          outputs[t][row] = {walk.y, work.time_of(cell, 0), sample[row], unit, wanted < work.batch};
        }
      }

      const auto publish = [&](int step) {
#pragma unroll
        for (int i = 0; i < block_tiles * Parts; ++i) {
          const auto word = [&](int row, int unit) {
            const float (&mine)[lane_units] = h[i / Parts][row];
            return operand_pair(mine[unit] * scale[row], mine[unit + 1] * scale[row], i % Parts);
          };
          operands[step % 2 * buffer_size + (rank * block_tiles * Parts + i) * warp_size] = {word(0, 0), word(1, 0),
                                                                                             word(0, 2), word(1, 2)};
        }
        __syncwarp();
        if (lane == 0) arch::add_release(counter, 1);
      };

      publish(0);
      for (int step = 0; step < work.steps; ++step) {
        const int time = work.time_of(cell, step);
        tile::vector<T, lane_units> inputs[block_tiles][2][gates];
#pragma unroll
        for (int i = 0; i < block_tiles * 2 * gates; ++i) {
          const int t = i / gates / 2;
          const int row = i / gates % 2;
          inputs[t][row][i % gates] = *reinterpret_cast<const tile::vector<T, lane_units>*>(
              work.projection(cell, time, sample[row]) + projection_column(0, first_unit) + t * tile_rows +
              i % gates * tile_units);
        }

        wait_until_reached(counter, (step + 1) * static_cast<unsigned>(wide.blocks));
        const wide_product<Parts> product(arch::shared_address(panels), {ring, wide.stages, operands + step % 2 * buffer_size, tiles * Parts}, tiles);
#pragma unroll
        for (int i = 0; i < block_tiles * 2 * lane_units; ++i) {
          const int t = i / lane_units / 2;
          const int row = i / lane_units % 2;
          const int u = i % lane_units;
          unit_terms<Parts> terms;
          terms.unscale = unscale * arch::reciprocal_approx(scale[row]);
#pragma unroll
          for (int kind = 0; kind < bias_kinds; ++kind) {
            terms.bias[kind] = biases[kind * block_units + t * tile_units + lane % 4 * lane_units + u];
          }
#pragma unroll
          for (int gate = 0; gate < gates; ++gate) {
            terms.input[gate] = convert<float>(inputs[t][row][gate].items[u]);
            terms.sum[gate] = product.total(t, gate, row, u);
          }
          const float next = terms.next_state(h[t][row][u]);
          if (time < end[row]) h[t][row][u] = next;
        }
        publish(step + 1);
#pragma unroll
        for (int i = 0; i < block_tiles * 2; ++i) {
          outputs[i / 2][i % 2].write(h[i / 2][i % 2], time < end[i % 2], output_stride, walk.y.stride(2));
        }
      }

#pragma unroll
      for (int i = 0; i < block_tiles * 2 * lane_units; ++i) {
        const int t = i / lane_units / 2;
        const int row = i / lane_units % 2;
        work.finish(h[t][row][i % lane_units], cell, strip * warp_samples + row * 8 + lane / 4,
                    first_unit + t * tile_units + i % lane_units);
      }
    }
  }
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
