// The GRU kernel for a single step, as in streaming and decoding: both products and the gates in one launch.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/team.cuh>
#include <tileweld/tile/chunk_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// One step of one layer. The rows of its operands are whole, aligned vectors.
template <class T>
struct single_step {
  packed_cells<float> weights;
  view<const T, 2> projections[2];     // W_ih of each direction
  view<const T, 2> x;                  // [batch, inputs]
  view<T, 3> y;                        // [batch, directions, H]; may be absent
  view<const float, 3> initial_state;  // [directions, batch, H]; may be absent
  any_mutable_view<3> final_state;     // likewise, and never the initial one, which other blocks still read
  view<const int, 1> lengths;
  view<const bool, 2> resets;
  int hidden;
  step_shape shape;
};

/// A warp's share of one tile's product with the input or with the state. Operands go from L2 straight to registers.
/// The state is multiplied in tf32, which needs no scale.
template <class T, int Parts, int Groups>
class step_product {
 public:
  TILEWELD_DEVICE step_product(const single_step<T>& work, int tile, int split)
      : work_(work), tile_(tile), split_(split) {}

  TILEWELD_DEVICE void add_input() {
    const view<const T, 2>& matrix = work_.projections[blockIdx.z];
    const T* rows = &matrix(projection_column(0, tile_ * tile_units + fragment_unit(arch::lane_index(), 0)), 0);
    add(work_.x, [&](uint4(&to)[2], int gate, int k) {
      const T* own = rows + gate * tile_units * matrix.stride(0) + k;
      const uint4 even = arch::load_or_zero(own, k < matrix.extent(1));
      const uint4 odd = arch::load_or_zero(own + matrix.stride(0), k < matrix.extent(1));
      to[0] = {even.x, odd.x, even.y, odd.y};
      to[1] = {even.z, odd.z, even.w, odd.w};
    });
  }

  TILEWELD_DEVICE void add_state() {
    const int lane = arch::lane_index();
    const unit_pair rows(
        work_.weights.from(static_cast<int>(blockIdx.z)).recurrent + tile_ * tile_fragments(Parts, work_.hidden), Parts,
        fragment_unit(lane, 0), lane % 4 * 4);
    add(work_.initial_state.select(0, blockIdx.z), [&](uint4(&to)[2], int gate, int k) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 weights = rows.unpack(k / fragment_depth, gate, half);
        memcpy(&to[half], &weights, sizeof weights);
      }
    });
  }

  TILEWELD_DEVICE void store(int warp) const {
#pragma unroll
    for (int group = 0; group < Groups; ++group) group_sums(group).store(warp, sums_[group]);
  }

 private:
  /// `load_weights(operands, gate, k)` gives the rows' vectors from depth k on.
  template <class Operand, class LoadWeights>
  TILEWELD_DEVICE void add(const view<const Operand, 2>& samples, const LoadWeights& load_weights) {
    constexpr int depth = tile::chunk_bytes / sizeof(Operand);
    constexpr int chunks_in_flight = Groups == step_shape::few_groups ? 4 : 2 / Parts;
    const auto width = static_cast<int>(samples.extent(1));
    const int share = ceil_div(ceil_div(width, depth), work_.shape.splits) * depth;
    const int end = least(width, (split_ + 1) * share);
    const int first_sample = static_cast<int>(blockIdx.x) * Groups * group_samples + sample_of(arch::lane_index() / 4);
    const int own_k = arch::lane_index() % 4 * tile::vector_length<Operand>;
    const Operand* own = samples.data() + samples.offset(first_sample, own_k);
#pragma unroll chunks_in_flight
    for (int first = split_ * share; first < end; first += depth) {
      uint4 weights[gates][2];
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) load_weights(weights[gate], gate, first + own_k);
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        const bool exists = first_sample + group * group_samples < samples.extent(0) && first + own_k < width;
        const uint4 row = arch::load_or_zero(own + group * group_samples * samples.stride(0) + first, exists);
#pragma unroll
        for (int gate = 0; gate < gates; ++gate)
          tile::multiply_chunk<Operand, Parts == 2>(sums_[group].main[gate], weights[gate], row);
      }
    }
  }

  const single_step<T>& work_;
  int tile_;
  int split_;
  tile_sums<1> sums_[Groups];
};

/// By the blocks that share some tiles.
template <int Parts, class T>
TILEWELD_DEVICE void prefetch_tiles(const single_step<T>& work, int first, int count) {
  constexpr int fetched_bytes = 64;
  const auto prefetch = [](const void* from, index_t bytes) {
    const index_t own = index_t{blockIdx.x} * block_threads + arch::fresh_thread_index();
    for (index_t i = own; i < bytes / fetched_bytes; i += index_t{gridDim.x} * block_threads)
      arch::prefetch_to_l2(static_cast<const unsigned char*>(from) + i * fetched_bytes);
  };
  const packed_cells<float> packed = work.weights.from(static_cast<int>(blockIdx.z));
  const view<const T, 2>& input = work.projections[blockIdx.z];
  const index_t fragments = tile_fragments(Parts, work.hidden);
  prefetch(packed.recurrent + first * fragments, count * fragments * sizeof(uint4));
  prefetch(&input(first * tile_rows, 0), count * tile_rows * input.stride(0) * sizeof(T));
  prefetch(packed.constants, step_constants * packed.padded * sizeof(float));
}

/// The gates and the outputs of two neighbouring units. `IsScaled` sums are at the scales of W_hh's packed rows.
/// `add_sums(sums)` gives those of the state, unless it is reset.
template <int Parts, bool IsScaled, class T, class AddSums>
TILEWELD_DEVICE void advance_pair(const single_step<T>& work, int direction, int sample, int unit,
                                  const float (&inputs)[gates][2], const AddSums& add_sums) {
  const held_constants<Parts, 2> constants(work.weights.from(direction), unit);
  const bool live = !work.lengths.present() || work.lengths(sample) > 0;
  const bool is_reset = live && work.resets.data() != nullptr && work.resets(0, sample);
  float h[2] = {};
  float sums[gates][2] = {};
  if (work.initial_state.present() && !is_reset) {
    tile::load_vector(h, &work.initial_state(direction, sample, unit));
    add_sums(sums);
  }
#pragma unroll
  for (int u = 0; u < 2 && unit + u < work.hidden; ++u) {
    unit_terms<Parts> terms = constants.terms(inputs, sums, u);
#pragma unroll
    for (int gate = 0; !IsScaled && gate < gates; ++gate) terms.constants[recurrent_unscales + gate] = 1;
    const float next = live ? terms.next_state(h[u]) : h[u];
    if (work.y.present()) work.y(sample, direction, unit + u) = convert<T>(live ? next : 0);
    if (work.final_state.present()) work.final_state.store(next, direction, sample, unit + u);
  }
}

// Block (x, y, z) takes some groups of samples, a few tiles, and one direction. Its first four warps multiply the state
// and the others the input; then each takes the gates of four samples at a time. From sm_90 on, all the layers'
// launches start together, and fetch their weights into L2 while they wait for their turn.
template <class T, int Parts, int Groups>
__global__ void __launch_bounds__(block_threads, 1) step_kernel(const __grid_constant__ single_step<T> work) {
  if constexpr (arch::has_sm80) {
    const int warp = arch::warp_index();
    const int splits = work.shape.splits;
    const auto direction = static_cast<int>(blockIdx.z);
    const int first_tile = static_cast<int>(blockIdx.y) * work.shape.tiles();
    const int tiles = least(work.shape.tiles(), ceil_div(work.hidden, tile_units) - first_tile);
    arch::let_next_grid_start();
    prefetch_tiles<Parts>(work, first_tile, tiles);
    arch::wait_for_previous_grid();

    if (const int tile = warp % operand_warps / splits; tile < tiles) {
      step_product<T, Parts, Groups> product(work, first_tile + tile, warp % splits);
      if (warp >= operand_warps) {
        product.add_input();
      } else if (work.initial_state.present()) {
        product.add_state();
      }
      product.store(warp);
    }
    __syncthreads();

#pragma unroll(Parts == 1 ? 2 : 1)
    for (int item = warp; item < work.shape.tiles() * 2 * Groups; item += block_warps) {
      const int tile = item / (2 * Groups);
      const int half = item % (2 * Groups);
      const int sample =
          (static_cast<int>(blockIdx.x) * 2 * Groups + half) * half_group + arch::lane_index() % half_group;
      const int unit = (first_tile + tile) * tile_units + fragment_unit(arch::lane_index(), 0);
      if (sample >= work.x.extent(0) || unit >= work.hidden) continue;
      float inputs[gates][2] = {};
      group_sums(half / 2).add(inputs, half % 2, operand_warps + tile * splits, splits);
      advance_pair<Parts, true>(work, direction, sample, unit, inputs, [&](float (&sums)[gates][2]) {
        group_sums(half / 2).add(sums, half % 2, tile * splits, splits);
      });
    }
  }
}

/// The gates of a step whose products GEMMs have left, as in `step_scratch`. Block (x, y) takes direction y.
template <class T, int Parts>
__global__ void __launch_bounds__(block_threads)
    gate_products(const __grid_constant__ single_step<T> work, const __grid_constant__ view<const T, 4> products,
                  gru_gate_order order) {
  if constexpr (arch::has_sm80) {
    const int pairs = ceil_div(work.hidden, 2);
    const index_t first = index_t{blockIdx.x} * block_threads;
    const int own = static_cast<int>(first % pairs + threadIdx.x);
    const int sample = static_cast<int>(first / pairs) + own / pairs;
    const int unit = own % pairs * 2;
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    if (sample >= work.x.extent(0)) return;
    float inputs[gates][2];
#pragma unroll
    for (int gate = 0; gate < gates; ++gate)
      tile::load_vector(inputs[gate], &products(0, blockIdx.y, sample, projection_column(gate, unit)));
    advance_pair<Parts, false>(work, static_cast<int>(blockIdx.y), sample, unit, inputs, [&](float (&sums)[gates][2]) {
#pragma unroll
      for (int gate = 0; gate < gates; ++gate)
        tile::load_vector(sums[gate],
                          &products(1, blockIdx.y, sample, stored_gate(order, gate) * work.weights.padded + unit));
    });
  }
}

/// Copies a state that is carried in place, or that is not rows of whole vectors of floats. Zeros follow each row.
template <class T>
__global__ void copy_state(const __grid_constant__ any_view<3> from, const __grid_constant__ view<float, 3> to) {
  arch::let_next_grid_start();
  arch::wait_for_previous_grid();
  const auto width = static_cast<unsigned>(to.extent(2));
  for_each_index(to.extent(1) * width, [&](index_t i) {
    const unsigned sample = static_cast<unsigned>(i) / width;
    const unsigned unit = static_cast<unsigned>(i) % width;
    to(blockIdx.y, sample, unit) = unit < from.extent(2) ? from.load<float>(blockIdx.y, sample, unit) : 0;
  });
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
