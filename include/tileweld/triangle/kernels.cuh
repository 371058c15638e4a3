// The tensor-core kernels of the first and last stages, for both paths.
//
// A block takes one tile of positions, and several blocks share a multiprocessor: while some wait for memory, others
// multiply. Shared memory holds only the tile. The weights pass from L1 or L2 straight into registers, so their size
// sets no limit.
//
//     first   z --norm--> x in shared memory --bands of weights, gate, mask--> planes of a and b, 16 bytes a store
//     last    z --norm--> x, and t as stored --bands of weights, gate, residual--> out, two channels a store
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/triangle/stages.cuh>
#include <tileweld/triangle/tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

/// What a block knows of each position. It follows the tiles in shared memory.
template <class T, int Positions>
struct alignas(tile::vector_bytes) position_table {
  const T* z[Positions];
  const T* residual[Positions];
  T* out[Positions];  // null in the padding
  moments found[Positions];
  float factors[Positions];  // the mask, or the second norm's factor
};

/// One of a block's positions. Those in the padding take the coordinates of a neighbour, so that they can be read.
struct tile_position {
  TILEWELD_DEVICE tile_position(const plane_shape& shape, int tile_positions, int index) {
    entry = static_cast<int>(blockIdx.y);
    number = static_cast<int>(blockIdx.x) * tile_positions + index;
    row = static_cast<int>(static_cast<unsigned>(number) / static_cast<unsigned>(shape.pitch));
    column = number - row * shape.pitch;
    rest = row < shape.rows ? greatest(shape.columns - column, 0) : 0;
    row = least(row, shape.rows - 1);
    column = least(column, shape.columns - 1);
  }

  template <class T>
  TILEWELD_DEVICE T* in(const view<T, 4>& tensor) const {
    return tensor.data() + tensor.offset(entry, row, column, 0);
  }

  int entry;
  int number;
  int row;
  int column;
  int rest;  // the real positions from this one to the end of its row; 0 in the padding
};

template <class Traits, class Params, class Column>
TILEWELD_DEVICE void normalise_z(const Params& params, const operand_tile<Traits, contiguous::k>& x,
                                 const typename Traits::element* const* rows, const Column& column_of, moments* found) {
  if (params.z_in_vectors) return normalise_vectors(x, params.weights.epsilon, rows, column_of, found);
  const auto load = [&](int position, int channel) {
    return convert<float>(rows[position][channel * params.z.stride(3)]);
  };
  normalise_elements(x, params.weights.epsilon, load, column_of, found);
}

template <class Traits>
TILEWELD_DEVICE void first_stage(const first_params<typename Traits::element>& params) {
  using operand = typename Traits::operand;
  using table_type = position_table<typename Traits::element, Traits::positions>;
  static_assert(sizeof(table_type) <= Traits::positions * table_bytes_per_position);
  const widths width = params.weights.width;
  const operand_tile<Traits, contiguous::k> x{arch::dynamic_shared(), width.channels};
  auto& table = *reinterpret_cast<table_type*>(x.end());

  const int index = static_cast<int>(threadIdx.x % Traits::positions);
  const tile_position mine(params.shape, Traits::positions, index);
  const bool fills_table = threadIdx.x < Traits::positions;
  if (fills_table) table.z[index] = mine.in(params.z);
  __syncthreads();
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();

  // The mask is fetched beside z and read after it, so that neither waits for the other.
  const any_view<3>& mask = params.mask;
  const index_t mask_at = mask.offset(mine.entry, mine.row, mine.column);
  const bool masked = fills_table && mask.data() != nullptr;
  if (masked) arch::prefetch_to_l2(static_cast<const char*>(mask.data()) + mask_at * size_of(mask.type()));
  normalise_z(params, x, table.z, run_order{}, nullptr);
  const int bands = side_bands(width);
  weight_stream<Traits> weights(params.weights.first, x.depth(), params.sides[0].data == nullptr ? bands : 0,
                                params.sides[1].data == nullptr ? bands : 2 * bands);
  if (fills_table) table.factors[index] = masked ? load_element<float>(mask.data(), mask.type(), mask_at) : 1;
  publish_tiles<Traits>();

  project(params.weights, weights, x, table.factors, [&](int side, int channel) {
    const side_planes planes = params.sides[side];
    const index_t plane = static_cast<index_t>(mine.entry) * width.hidden + channel;
    operand* start = static_cast<operand*>(planes.data) + plane * Traits::parts * planes.stride + (mine.number - index);
    return [start, planes](int first, const float (&values)[run_length]) {
      const operand_words<Traits, run_length> words(values);
#pragma unroll
      for (int part = 0; part < Traits::parts; ++part) {
        arch::store_once(start + part * planes.stride + first, words.parts[part].items);
      }
    };
  });
}

/// Brings the block's part of each plane of t, with zeros in the padding. 16-bit planes are still on their way when it
/// returns.
template <class Traits>
TILEWELD_DEVICE void load_contracted(const last_params<typename Traits::element>& params,
                                     const operand_tile<Traits, contiguous::mn>& t) {
  using stored = typename Traits::contracted;
  constexpr int length = tile::vector_length<stored>;
  constexpr int row_threads = Traits::positions / length;
  const int position = static_cast<int>(threadIdx.x % row_threads) * length;
  const tile_position mine(params.shape, Traits::positions, position);
  const int first = static_cast<int>(threadIdx.x / row_threads);
  const int step = static_cast<int>(blockDim.x / row_threads);
  const index_t stride = params.shape.stride();
  const stored* source = static_cast<const stored*>(params.t) + (static_cast<index_t>(mine.entry) * t.width + first) * stride + mine.number;
  const int valid = least(mine.rest, length);
  if constexpr (Traits::split) {
    constexpr int in_flight = 8;
#pragma unroll 1
    for (int start = first; start < t.depth(); start += in_flight * step) {
      float values[in_flight][length] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i, source += step * stride) {
        if (start + i * step >= t.width) continue;
        if (valid == length) tile::load_vector(values[i], source);
#pragma unroll
        for (int e = 0; e < length - 1; ++e) {
          if (valid < length && e < valid) values[i][e] = source[e];
        }
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (start + i * step < t.depth()) t.write(position, start + i * step, values[i]);
      }
    }
  } else {
#pragma unroll 1
    for (int channel = first; channel < t.depth(); channel += step, source += step * stride) {
      arch::copy_async(arch::shared_address(t.at(position, channel)), source, channel < t.width ? valid * static_cast<int>(sizeof(stored)) : 0);
    }
    arch::commit_copies();
  }
}

/// Adds the residual to a thread's updates of `channel` and the next, and writes them.
template <class Traits, class Table>
TILEWELD_DEVICE void write_output(const last_params<typename Traits::element>& params, const Table& table, int channel,
                                  float (&sum)[Traits::sums]) {
  using T = typename Traits::element;
  constexpr int count = Traits::sums / 2;
  const auto slot = [](int i) { return i / 2 * 4 + i % 2; };  // of the first channel; the second's is 2 further
  const bool has_residual = params.residual.data() != nullptr;
  if (!params.out_in_pairs) {
#pragma unroll
    for (int i = 0; i < Traits::sums; ++i) {
      const int position = sum_position(i);
      const int mine = channel + i / 2 % 2;
      if (table.out[position] == nullptr || mine >= params.weights.width.channels) continue;
      if (has_residual) sum[i] += convert<float>(table.residual[position][mine * params.residual.stride(3)]);
      table.out[position][mine * params.out.stride(3)] = convert<T>(sum[i]);
    }
    return;
  }
  if (has_residual) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      float pair[2];
      tile::load_vector(pair, table.residual[sum_position(slot(i))] + channel);
      sum[slot(i)] += pair[0];
      sum[slot(i) + 2] += pair[1];
    }
  }
#pragma unroll
  for (int i = 0; i < count; ++i) {
    T* row = table.out[sum_position(slot(i))];
    if (row == nullptr) continue;
    if constexpr (is_16_bit<T>) {
      arch::store_once(row + channel, {arch::pack<T>(sum[slot(i)], sum[slot(i) + 2])});
    } else {
      arch::store_once(row + channel, {__float_as_uint(sum[slot(i)]), __float_as_uint(sum[slot(i) + 2])});
    }
  }
}

template <class Traits>
TILEWELD_DEVICE void last_stage(const last_params<typename Traits::element>& params) {
  const widths width = params.weights.width;
  const operand_tile<Traits, contiguous::k> x{arch::dynamic_shared(), width.channels};
  const operand_tile<Traits, contiguous::mn> t{x.end(), width.hidden};
  auto& table = *reinterpret_cast<position_table<typename Traits::element, Traits::positions>*>(t.end());

  if (threadIdx.x < Traits::positions) {
    const int index = static_cast<int>(threadIdx.x);
    const tile_position mine(params.shape, Traits::positions, index);
    table.z[index] = mine.in(params.z);
    table.residual[index] = mine.in(params.residual);
    table.out[index] = mine.rest > 0 ? mine.in(params.out) : nullptr;
  }
  __syncthreads();
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();

  load_contracted(params, t);
  normalise_z(params, x, table.z, natural_order{}, table.found);
  weight_stream<Traits> weights(params.weights.last, output_depth(width), 0, output_bands(width));
  const float unit = *params.weights.product_unit * params.sum_unit;
  arch::wait_for_copies();
  publish_tiles<Traits>();
  find_norm_factors(t, unit, params.weights.epsilon, table.factors);
  __syncthreads();

  finish(params.weights, weights, x, table.found, t, table.factors,
         [&](int channel, float (&sum)[Traits::sums]) { write_output<Traits>(params, table, channel, sum); });
}

template <class T, bool Split, int Positions>
__global__ void __launch_bounds__(max_warpgroups(stage::first, Positions, Split) * warpgroup_size, 1)
    first_sm90(const __grid_constant__ first_params<T> params) {
  if constexpr (arch::has_sm90a) first_stage<stage_traits<T, Split, Positions, true>>(params);
}

template <class T, bool Split, int Positions>
__global__ void __launch_bounds__(max_warpgroups(stage::last, Positions, Split) * warpgroup_size, 1)
    last_sm90(const __grid_constant__ last_params<T> params) {
  if constexpr (arch::has_sm90a) last_stage<stage_traits<T, Split, Positions, true>>(params);
}

template <class T, bool Split, int Positions>
__global__ void __launch_bounds__(max_warpgroups(stage::first, Positions, Split) * warpgroup_size, 1)
    first_sm80(const __grid_constant__ first_params<T> params) {
  if constexpr (arch::has_sm80) first_stage<stage_traits<T, Split, Positions, false>>(params);
}

template <class T, bool Split, int Positions>
__global__ void __launch_bounds__(max_warpgroups(stage::last, Positions, Split) * warpgroup_size, 1)
    last_sm80(const __grid_constant__ last_params<T> params) {
  if constexpr (arch::has_sm80) last_stage<stage_traits<T, Split, Positions, false>>(params);
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
