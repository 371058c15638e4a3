// The tile kernels of the first and last stages, for both paths and every width.
//
// A block takes one tile of positions: all its warps normalise, and then each warpgroup multiplies by its share of the
// bands. The weights pass from L1 or L2 straight into registers, so their size sets no limit.
//
//     first   z --norm--> x in shared memory --bands of weights, gate, mask--> planes of a and b, 16 bytes a store
//     last    z --norm--> x, and t as stored --bands of weights, gate, residual--> out, two channels a store
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/triangle/kernels/prefetch.cuh>
#include <tileweld/triangle/kernels/scaling.cuh>
#include <tileweld/triangle/kernels/stages.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// One of a block's positions. Those in the padding take the coordinates of a neighbour, so that they can be read.
struct tile_position {
  TILEWELD_DEVICE tile_position(const plane_shape& shape, int tile_positions, int index)
      : entry(static_cast<int>(blockIdx.y)), number(static_cast<int>(blockIdx.x) * tile_positions + index) {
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

/// Brings each position into the column `column_of(position)`, and its unit into `units`.
template <class Traits, class Params, class Column>
TILEWELD_DEVICE void normalise_z(const Params& params, const operand_tile<Traits, contiguous::k>& x, row_form form,
                                 const Column& column_of, float* units) {
  const auto row_of = [&](int position) {
    return tile_position(params.shape, Traits::positions, position).in(params.z);
  };
  if (!params.z_in_vectors) {
    const auto load = [&](int position, int channel) {
      return convert<float>(row_of(position)[channel * params.z.stride(3)]);
    };
    return normalise_elements(x, form, params.weights.epsilon, load, column_of, units);
  }
  with_row_span(x.width, [&](auto span) {
    using row_type = held_row<typename Traits::element, decltype(span)::value>;
    const int thread = static_cast<int>(threadIdx.x);
    const int first = thread / row_type::lanes;
    const int step = static_cast<int>(blockDim.x / row_type::lanes);
    const auto read = [&](row_type& to, int position) {
      to.read(x.width, [row = row_of(position)](int channel) { return row + channel; });
    };
    constexpr bool reads_ahead = row_type::vectors * row_type::length <= 32;  // which leaves registers for two rows
    row_type coming(thread);
    if (reads_ahead && first < Traits::positions) read(coming, first);
#pragma unroll 1
    for (int position = first; position < Traits::positions; position += step) {
      row_type held = coming;
      if (!reads_ahead) read(held, position);
      if (reads_ahead && position + step < Traits::positions) read(coming, position + step);
      const float unit = held.normalise(params.weights, form, x, column_of(position));
      if (thread % row_type::lanes == 0) units[position] = unit;
    }
  });
}

/// Rounds and writes neighbours that this kernel does not read back.
template <class T, int Count>
TILEWELD_DEVICE void store_values_once(T* to, const float (&values)[Count]) {
  std::uint32_t words[Count * sizeof(T) / sizeof(std::uint32_t)];
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (!is_16_bit<T>) {
      words[i] = __float_as_uint(values[i]);
    } else if (i % 2 == 0) {
      words[i / 2] = arch::pack<T>(values[i], values[i + 1]);
    }
  }
  arch::store_once(to, words);
}

/// Scales a warp's runs, which are two cells side by side, and records their amaxes from `amaxes` on.
template <int Count>
TILEWELD_DEVICE void scale_runs(float (&values)[Count], std::uint8_t* amaxes, int layers) {
  static_assert(2 * Count == cell_positions);
  const int lane = arch::lane_index();
  const bool second = lane % 4 >= 2;
  const float mine = amax_of(values);
  const float both[] = {arch::warp_amax(second ? 0 : mine), arch::warp_amax(second ? mine : 0)};
  const cell_amax amax(second ? both[1] : both[0]);
  amax.scale(values);
  if (lane == 0 || lane == 2) amaxes[second ? layers : 0] = amax.exponent();
}

template <class Traits>
TILEWELD_DEVICE void first_stage(const first_params<typename Traits::element>& params) {
  using plane = typename Traits::plane;
  const widths width = params.weights.width;
  const operand_tile<Traits, contiguous::k> x{arch::dynamic_shared(), width.channels};
  auto& table = *reinterpret_cast<input_table<Traits::positions>*>(x.end());
  static_assert(sizeof(table) == Traits::positions * table_bytes_per_position(stage::first));
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  const int bands = side_bands(width);
  weight_stream<Traits>::prefetch(params.weights.first, x.depth(), 2 * bands);
  weight_stream<Traits> weights(params.weights.first, x.depth(), params.sides[0].data == nullptr ? bands : 0,
                                params.sides[1].data == nullptr ? bands : 2 * bands);

  // The mask is fetched beside z and read after it, so that neither waits for the other.
  const any_view<3>& mask = params.mask;
  const int index = static_cast<int>(threadIdx.x % Traits::positions);
  const tile_position mine(params.shape, Traits::positions, index);
  if (threadIdx.x < Traits::positions) prefetch_element(mask, mine.entry, mine.row, mine.column);
  normalise_z(params, x, form_of_x<Traits>(false), run_order<Traits>{}, table.x_units);
  if (threadIdx.x < Traits::positions) {
    table.masks[index] = mine.rest == 0           ? 0
                         : mask.data() != nullptr ? mask.load<float>(mine.entry, mine.row, mine.column)
                                                  : 1;
  }
  publish_tiles<Traits>();

  const int tile_start = static_cast<int>(blockIdx.x) * Traits::positions;
  const index_t stride = params.shape.stride();
  project(params.weights, weights, x, table, [&](int side, int channel) {
    plane* start = static_cast<plane*>(params.sides[side].data) +
                   (mine.entry * index_t{width.hidden} + channel) * stride + tile_start;
    return [&, start, side, channel](int first, float (&values)[run_length<Traits>]) {
      if constexpr (Traits::scaled) {
        const int pair_start = first / (2 * cell_positions) * (2 * cell_positions);
        const index_t cell = cell_index(params.shape, width.hidden, mine.entry, tile_start + pair_start, channel);
        scale_runs(values, params.sides[side].amaxes + cell, cell_layers(width.hidden));
      }
      if (channel < width.hidden) store_values_once(start + first, values);
    };
  });
}

/// What the last stage knows of each position. It follows the tiles in shared memory.
template <class T, int Positions>
struct alignas(tile::vector_bytes) output_table {
  const T* residual[Positions];
  T* out[Positions];  // null in the padding
  float x_units[Positions];
  float t_units[Positions];
};

/// Starts the copy of the block's part of each plane of t, with zeros in the padding.
template <class Traits>
TILEWELD_DEVICE void load_contracted(const last_params<typename Traits::element>& params,
                                     const operand_tile<Traits, contiguous::mn>& t) {
  using stored = typename Traits::plane;
  constexpr int length = tile::vector_length<stored>;
  constexpr int row_threads = Traits::positions / length;
  const int thread = static_cast<int>(threadIdx.x);
  const int position = thread % row_threads * length;
  const tile_position mine(params.shape, Traits::positions, position);
  const int first = thread / row_threads;
  const int step = static_cast<int>(blockDim.x / row_threads);
  const index_t stride = params.shape.stride();
  const stored* source = static_cast<const stored*>(params.t) +
                         (static_cast<index_t>(mine.entry) * t.width + first) * stride + mine.number;
  const int valid = least(mine.rest, length);
#pragma unroll 1
  for (int channel = first; channel < t.depth(); channel += step, source += step * stride) {
    arch::copy_async(arch::shared_address(t.landing(position, channel)), source,
                     channel < t.width ? valid * static_cast<int>(sizeof(stored)) : 0);
  }
  arch::commit_copies();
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
  constexpr int batch = 8;  // of residuals, read together
#pragma unroll
  for (int first = 0; first < count; first += batch) {
    if (has_residual) {
#pragma unroll
      for (int i = first; i < first + batch; ++i) {
        float pair[2];
        tile::load_vector(pair, table.residual[sum_position(slot(i))] + channel);
        sum[slot(i)] += pair[0];
        sum[slot(i) + 2] += pair[1];
      }
    }
#pragma unroll
    for (int i = first; i < first + batch; ++i) {
      T* row = table.out[sum_position(slot(i))];
      if (row != nullptr) store_values_once(row + channel, {sum[slot(i)], sum[slot(i) + 2]});
    }
  }
}

template <class Traits>
TILEWELD_DEVICE void last_stage(const last_params<typename Traits::element>& params) {
  const widths width = params.weights.width;
  const operand_tile<Traits, contiguous::k> x{arch::dynamic_shared(), width.channels};
  const operand_tile<Traits, contiguous::mn> t{x.end(), width.hidden};
  auto& table = *reinterpret_cast<output_table<typename Traits::element, Traits::positions>*>(t.end());
  static_assert(sizeof(table) == Traits::positions * table_bytes_per_position(stage::last));
  if (const int index = static_cast<int>(threadIdx.x); index < Traits::positions) {
    const tile_position mine(params.shape, Traits::positions, index);
    table.residual[index] = mine.in(params.residual);
    table.out[index] = mine.rest > 0 ? mine.in(params.out) : nullptr;
  }
  weight_stream<Traits>::prefetch(params.weights.last, output_depth(width), output_bands(width));
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();

  weight_stream<Traits> weights(params.weights.last, output_depth(width), 0, output_bands(width));
  load_contracted(params, t);
  normalise_z(params, x, form_of_x<Traits>(params.weights.gate_reads_raw), natural_order{}, table.x_units);
  arch::wait_for_copies();
  __syncthreads();
  if constexpr (Traits::split) {
    split_contracted(t, params.weights.epsilon, table.t_units);
  } else {
#pragma unroll 1
    for (int first = arch::warp_index() * measured_positions; first < Traits::positions;
         first += static_cast<int>(blockDim.x / warp_size) * measured_positions) {
      const tile_position at(params.shape, Traits::positions, first + measured_position());
      const float stored = Traits::scaled ? params.t_units.at(at.entry, at.row, at.column) : 1;
      const float unit = measure_contracted(t, first, stored, params.weights);
      if (arch::lane_index() % 4 < 2) table.t_units[first + measured_position()] = unit;
    }
  }
  publish_tiles<Traits>();

  finish(params.weights, weights, x, table.x_units, t, table.t_units,
         [&](int channel, float (&sum)[Traits::sums]) { write_output<Traits>(params, table, channel, sum); });
}

template <class T, bool Split, int Positions>
__global__ void __launch_bounds__(hopper_bound(max_warpgroups(stage::first, Positions, Split) * warpgroup_size), 1)
    first_sm90(const __grid_constant__ first_params<T> params) {
  if constexpr (arch::has_sm90a) first_stage<stage_traits<T, Split, Positions, true>>(params);
}

template <class T, bool Split, int Positions>
__global__ void __launch_bounds__(hopper_bound(max_warpgroups(stage::last, Positions, Split) * warpgroup_size), 1)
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

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
