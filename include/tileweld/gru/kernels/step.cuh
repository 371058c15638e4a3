// The GRU kernel for a single step, as in streaming and decoding: both products and the gates in one launch.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/partials.cuh>
#include <tileweld/tile/chunk_product.cuh>
#include <tileweld/tile/fetched.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// One step of one layer. The rows of its operands are whole, aligned vectors.
template <class T>
struct single_step {
  packed_cells<float> weights;
  view<const T, 2> projections[2];  // W_ih of each direction
  view<const T, 2> x;               // [batch, inputs]
  view<T, 3> y;                     // [batch, directions, H]; may be absent
  any_view<3> initial_state;        // [directions, batch, H] of float or T; may be absent
  any_mutable_view<3> final_state;  // likewise, and never the initial one, which other blocks still read
  view<const int, 1> lengths;
  view<const bool, 2> resets;
  int hidden;
  step_shape shape;
  bool follows_layer;  // then only x has to wait for the launch before
  bool stores_pairs;   // y and the final state are of T, and hold each pair of units as an aligned vector

  /// Calls `body(row)` with the address of a sample's initial state.
  template <class Body>
  TILEWELD_DEVICE void with_state(int direction, int sample, const Body& body) const {
    const index_t offset = initial_state.offset(direction, sample, 0);
    if (is_16_bit<T> && initial_state.type() != element_type::float32) {
      body(static_cast<const T*>(initial_state.data()) + offset);
    } else {
      body(static_cast<const float*>(initial_state.data()) + offset);
    }
  }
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
    const view<const T, 2>& x = work_.x;
    add<T, true>(x.data(), x.stride(0), x.extent(1), [&](uint4(&to)[2], int gate, int k, int end) {
      const T* own = rows + gate * tile_units * matrix.stride(0) + k;
      const uint4 even = arch::load_or_zero(own, k < end);
      const uint4 odd = arch::load_or_zero(own + matrix.stride(0), k < end);
      // Rounding them again changes nothing, but ptxas would otherwise interleave them anew for every product.
      const auto word = [](std::uint32_t bits) { return Parts == 1 && !is_few ? tile::part_of<T>(bits, false) : bits; };
      to[0] = {word(even.x), word(odd.x), word(even.y), word(odd.y)};
      to[1] = {word(even.z), word(odd.z), word(even.w), word(odd.w)};
    });
  }

  TILEWELD_DEVICE void add_state() {
    const int lane = arch::lane_index();
    const auto direction = static_cast<int>(blockIdx.z);
    const unit_pair rows(work_.weights.from(direction).recurrent + tile_ * tile_fragments(Parts, work_.hidden), Parts,
                         fragment_unit(lane, 0), lane % 4 * 4);
    const auto load_weights = [&](uint4(&to)[2], int gate, int k, int end) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 weights = rows.unpack(least(k, end - 1) / fragment_depth, gate, half);
        memcpy(&to[half], &weights, sizeof weights);
      }
    };
    work_.with_state(direction, 0, [&](const auto* state) {
      add<float, false>(state, work_.initial_state.stride(1), work_.initial_state.extent(2), load_weights);
    });
  }

  TILEWELD_DEVICE void store(int warp) const {
#pragma unroll
    for (int group = 0; group < Groups; ++group) group_sums(group).store(warp, sums_[group]);
  }

 private:
  static constexpr bool is_few = Groups == step_shape::few_groups;

  /// `load_weights(operands, gate, k, end)` gives the rows' vectors from depth k on. Those of a run of chunks are all
  /// on their way before the first product, and before the wait for the layer below.
  template <class Operand, bool Waits, class Stored, class LoadWeights>
  TILEWELD_DEVICE void add(const Stored* samples, index_t stride, index_t columns, const LoadWeights& load_weights) {
    constexpr int length = tile::vector_length<Operand>;
    constexpr int depth = tile::chunk_bytes / sizeof(Operand);
    constexpr int run = is_few ? 4 : 2 / Parts;
    using fetched = tile::fetched_vector<Stored, length>;
    const auto width = static_cast<int>(columns);
    const int share = ceil_div(ceil_div(width, depth) * work_.shape.tiles, operand_warps) * depth;
    const int end = least(width, (split_ + 1) * share);
    const int first_sample = static_cast<int>(blockIdx.x) * Groups * group_samples;
    const int count = static_cast<int>(work_.x.extent(0)) - first_sample;
    const int own_sample = sample_of(arch::lane_index() / 4);
    const int own_k = arch::lane_index() % 4 * length;
    const Stored* own = samples + (first_sample + own_sample) * stride + own_k;
#pragma unroll 1
    for (int first = split_ * share; first < end; first += run * depth) {
      uint4 weights[run][gates][2];
#pragma unroll
      for (int i = 0; i < run * gates; ++i)
        load_weights(weights[i / gates][i % gates], i % gates, first + i / gates * depth + own_k, end);
      if constexpr (Waits) arch::wait_for_previous_grid();
      fetched rows[run][Groups] = {};
      const Stored* row = own + first;
#pragma unroll
      for (int group = 0; group < Groups; ++group, row += group_samples * stride) {
#pragma unroll
        for (int chunk = 0; chunk < run; ++chunk) {
          if (own_sample + group * group_samples < count && first + chunk * depth + own_k < end)
            rows[chunk][group] = fetched::from(row + chunk * depth);
        }
      }
#pragma unroll
      for (int chunk = 0; chunk < run; ++chunk) {
        if (is_few && chunk > 0 && first + chunk * depth >= end) break;
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
          // Without this branch, ptxas would overlap so many split products that they spill.
          if ((is_few || Parts == 2) && group > 0 && group * group_samples >= count) break;
          multiply<Operand>(sums_[group], weights[chunk], rows[chunk][group]);
        }
      }
    }
  }

  template <class Operand, class Stored, int Length>
  TILEWELD_DEVICE static void multiply(tile_sums<1>& sums, const uint4 (&weights)[gates][2],
                                       const tile::fetched_vector<Stored, Length>& fetched) {
    uint4 row;
    if constexpr (std::is_same_v<Operand, Stored>) {
      memcpy(&row, &fetched, sizeof row);
    } else {
      Operand values[Length];
      fetched.widen(values);
      memcpy(&row, values, sizeof row);
    }
#pragma unroll
    for (int gate = 0; gate < gates; ++gate)
      tile::multiply_chunk<Operand, Parts == 2>(sums.main[gate], weights[gate], row);
  }

  const single_step<T>& work_;
  int tile_;
  int split_;
  tile_sums<1> sums_[Groups];
};

/// The blocks that share some tiles share out their weights, and those that share some samples their rows.
template <int Parts, class T>
TILEWELD_DEVICE void prefetch_operands(const single_step<T>& work, int first_tile, int tiles) {
  constexpr int fetched_bytes = 64;
  const auto prefetch = [](const void* from, index_t bytes, unsigned block, unsigned blocks) {
#pragma unroll 1
    for (index_t i = index_t{block} * block_threads + threadIdx.x; i < bytes / fetched_bytes;
         i += index_t{blocks} * block_threads)
      arch::prefetch_to_l2(static_cast<const unsigned char*>(from) + i * fetched_bytes);
  };
  const auto direction = static_cast<int>(blockIdx.z);
  const view<const T, 2>& input = work.projections[direction];
  const index_t fragments = tile_fragments(Parts, work.hidden);
  prefetch(work.weights.from(direction).recurrent + first_tile * fragments, tiles * fragments * sizeof(uint4),
           blockIdx.x, gridDim.x);
  prefetch(&input(first_tile * tile_rows, 0), tiles * tile_rows * input.stride(0) * sizeof(T), blockIdx.x, gridDim.x);
  constexpr int row_threads = block_threads / (step_shape::many_groups * group_samples);
  const int sample = static_cast<int>((blockIdx.x * block_threads + threadIdx.x) / row_threads);
  const auto prefetch_row = [&](const auto* row, index_t width) {
    constexpr int length = fetched_bytes / sizeof(*row);
#pragma unroll 1
    for (index_t k = (blockIdx.y * row_threads + threadIdx.x % row_threads) * length; k < width;
         k += gridDim.y * row_threads * length)
      arch::prefetch_to_l2(row + k);
  };
  if (sample >= work.x.extent(0)) return;
  prefetch_row(&work.x(sample, 0), work.x.extent(1));
  if (work.initial_state.data() != nullptr)
    work.with_state(direction, sample, [&](const auto* row) { prefetch_row(row, work.hidden); });
}

/// The gates and the outputs of two neighbouring units. It reads their state when it is made.
template <class T, int Parts>
class stepped_pair {
 public:
  stepped_pair() = default;

  TILEWELD_DEVICE stepped_pair(const single_step<T>& work, int direction, int sample, int unit)
      : direction_(direction), sample_(sample), unit_(unit), exists_(sample < work.x.extent(0) && unit < work.hidden) {
    if (!exists_) return;
    is_live_ = work.lengths.data() == nullptr || work.lengths(sample) > 0;
    has_state_ =
        work.initial_state.data() != nullptr && !(is_live_ && work.resets.data() != nullptr && work.resets(0, sample));
    if (has_state_) work.with_state(direction, sample, [&](const auto* row) { tile::load_vector(h_, row + unit); });
  }

  /// `add_sums(sums)` gives the sums of the state, unless it is reset. If `IsScaled`, they are at the scales of W_hh's
  /// packed rows.
  template <bool IsScaled, class AddSums>
  TILEWELD_DEVICE void advance(const single_step<T>& work, const held_constants<Parts, 2>& constants,
                               const float (&inputs)[gates][2], const AddSums& add_sums) const {
    if (!exists_) return;
    float sums[gates][2] = {};
    if (has_state_) add_sums(sums);
    float next[2];
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      unit_terms<Parts> terms = constants.terms(inputs, sums, u);
#pragma unroll
      for (int gate = 0; !IsScaled && gate < gates; ++gate) terms.constants[recurrent_unscales + gate] = 1;
      next[u] = is_live_ ? terms.next_state(h_[u]) : h_[u];
    }
    if (work.stores_pairs) {
      if (work.y.data() != nullptr)
        tile::store_vector(&work.y(sample_, direction_, unit_), {is_live_ ? next[0] : 0, is_live_ ? next[1] : 0});
      if (T* state = static_cast<T*>(work.final_state.data()))
        tile::store_vector(state + work.final_state.offset(direction_, sample_, unit_), next);
      return;
    }
#pragma unroll 1
    for (int u = 0; u < 2 && unit_ + u < work.hidden; ++u) {
      const float h = u == 0 ? next[0] : next[1];
      if (work.y.data() != nullptr) work.y(sample_, direction_, unit_ + u) = convert<T>(is_live_ ? h : 0);
      if (work.final_state.data() != nullptr) work.final_state.store(h, direction_, sample_, unit_ + u);
    }
  }

 private:
  int direction_ = 0;
  int sample_ = 0;
  int unit_ = 0;
  bool exists_ = false;
  bool is_live_ = false;
  bool has_state_ = false;
  float h_[2] = {};
};

// Block (x, y, z) takes some groups of samples, a few tiles, and one direction. Its first four warps multiply the state
// and the others the input; then each takes the gates of four samples at a time.
//
// From sm_90 on, the first layer's launch lets all the others start once it has had its turn. They multiply their
// states at once, and wait only for their inputs.
template <class T, int Parts, int Groups>
__global__ void __launch_bounds__(block_threads, 1) step_kernel(const __grid_constant__ single_step<T> work) {
  if constexpr (arch::has_sm80) {
    const int warp = arch::warp_index();
    const int splits = work.shape.splits;
    const int first_tile = static_cast<int>(blockIdx.y) * work.shape.tiles;
    const int tiles = least(work.shape.tiles, ceil_div(work.hidden, tile_units) - first_tile);
    const auto direction = static_cast<int>(blockIdx.z);
    if (const int kind = arch::lane_index(); warp < tiles && kind < step_constants)
      arch::prefetch_to_l2(&work.weights.from(direction).constant(kind, (first_tile + warp) * tile_units));
    if constexpr (Groups == step_shape::many_groups) prefetch_operands<Parts>(work, first_tile, tiles);
    if (!work.follows_layer) arch::wait_for_previous_grid();
    arch::let_next_grid_start();

    if (const int tile = warp % operand_warps * work.shape.tiles / operand_warps; tile < tiles) {
      step_product<T, Parts, Groups> product(work, first_tile + tile, warp % operand_warps - tile * splits);
      if (warp >= operand_warps) {
        product.add_input();
      } else if (work.initial_state.data() != nullptr) {
        product.add_state();
      }
      product.store(warp);
    }

    constexpr int halves = 2 * Groups;
    const int lane = arch::fresh_thread_index() % warp_size;
    constexpr int turns = ceil_div(halves, block_warps);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const int unit = (first_tile + tile) * tile_units + fragment_unit(lane, 0);
      const held_constants<Parts, 2> constants(work.weights.from(direction), unit);
      stepped_pair<T, Parts> pairs[turns];
#pragma unroll
      for (int turn = 0; turn < turns && warp < halves; ++turn) {
        const int half = static_cast<int>(blockIdx.x) * halves + turn * block_warps + warp;
        pairs[turn] = {work, direction, half * half_group + lane % half_group, unit};
      }
      if (tile == 0) {
        arch::wait_for_previous_grid();
        __syncthreads();
      }
#pragma unroll
      for (int turn = 0; turn < turns && warp < halves; ++turn) {
        const group_sums all((turn * block_warps + warp) / 2);
        float inputs[gates][2] = {};
        all.add(inputs, warp % 2, operand_warps + tile * splits, splits);
        pairs[turn].template advance<true>(
            work, constants, inputs, [&](float (&sums)[gates][2]) { all.add(sums, warp % 2, tile * splits, splits); });
      }
    }
  }
}

/// Copies a state that is carried in place, or that is not rows of whole vectors of float or T. Zeros follow each row.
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
