// Packs the GRU's weights for its kernels.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/cell.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// One cell's weights as the caller gave them, read in the library's gate order and padded with zeros.
struct cell_source {
  gru_weights given;
  gru_gate_order order;
  int hidden;

  TILEWELD_DEVICE int row(int gate, int unit) const { return stored_gate(order, gate) * hidden + unit; }

  template <class Real>
  TILEWELD_DEVICE Real weight(const any_view<2>& matrix, int gate, int unit, index_t k) const {
    return unit < hidden && k < matrix.extent(1) ? matrix.load<Real>(row(gate, unit), k) : 0;
  }

  /// The same by `projection_column`.
  template <class Real>
  TILEWELD_DEVICE Real weight(const any_view<2>& matrix, int column, index_t k) const {
    const int unit = column / tile_rows * tile_units + column % tile_units;
    return weight<Real>(matrix, column % tile_rows / tile_units, unit, k);
  }

  template <class Real>
  TILEWELD_DEVICE Real bias(int kind, int unit) const {
    const auto term = [&](const any_view<1>& terms, int gate) -> Real {
      return terms.data() != nullptr && unit < hidden ? terms.load<Real>(row(gate, unit)) : 0;
    };
    if (kind == recurrent_bias) return term(given.b_hh, new_gate);
    return term(given.b_ih, kind) + (kind == new_gate ? 0 : term(given.b_hh, kind));
  }
};

/// Where one cell's packed weights go.
template <class T>
struct cell_target {
  T* projection;  // W_ih as [projection_column][pitch], for the GEMM
  index_t pitch;
  T* plain;  // W_hh for a GEMM, as `packed_stack::plain`; may be null
  uint4* recurrent;
  uint4* input;  // null where no cell can feed this one
  sum_t<T>* constants;
  int parts;
  bool round_to_tf32;
};

/// Block (x, y) of a launch packs cell y.
template <class T>
struct cell_packings {
  static constexpr int capacity = 8;
  cell_source sources[capacity];
  cell_target<T> targets[capacity];
};

/// Copies a row into `pitch` elements, if `to` is not null, and returns its amax. By a whole warp.
template <class From, class T>
TILEWELD_DEVICE float copy_row(const any_view<2>& matrix, int row, bool exists, T* to, int pitch, bool rounds) {
  const From* from = static_cast<const From*>(matrix.data()) + (exists ? matrix.offset(row, 0) : 0);
  const int columns = exists ? static_cast<int>(matrix.extent(1)) : 0;
  constexpr int in_flight = 4;
  float amax = 0;
  for (int first = arch::lane_index(); first < pitch; first += in_flight * warp_size) {
    From values[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int k = first + i * warp_size;
      values[i] = k < columns ? from[k * matrix.stride(1)] : From{};
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      auto value = convert<sum_t<T>>(values[i]);
      amax = fmaxf(amax, fabsf(static_cast<float>(value)));
      if constexpr (std::is_same_v<T, float>) value = rounds ? __uint_as_float(arch::round_to_tf32(value)) : value;
      if (to != nullptr && first + i * warp_size < pitch) to[first + i * warp_size] = convert<T>(value);
    }
  }
  return arch::warp_amax(amax);
}

/// Packs the matrices for GEMMs, and finds the scale of each row that becomes fragments. A warp takes a row.
template <class T>
__global__ void pack_rows(const __grid_constant__ cell_packings<T> all) {
  if constexpr (arch::has_sm80) {
    const cell_source& source = all.sources[blockIdx.y];
    const cell_target<T>& target = all.targets[blockIdx.y];
    const int padded = padded_hidden(source.hidden);
    for_each_index(index_t{2} * gates * padded * warp_size, [&](index_t i) {
      const auto row = static_cast<int>(i / warp_size);
      const int gate = row / padded % gates;
      const int unit = row % padded;
      const bool is_input = row >= gates * padded;
      const any_view<2>& matrix = is_input ? source.given.w_ih : source.given.w_hh;
      T* to = is_input ? target.projection + projection_column(gate, unit) * target.pitch : target.plain;
      if (!is_input && to != nullptr) to += (stored_gate(source.order, gate) * padded + unit) * padded;
      const auto copy = [&](auto element) {
        return copy_row<decltype(element)>(matrix, source.row(gate, unit), unit < source.hidden, to,
                                           is_input ? static_cast<int>(target.pitch) : padded, target.round_to_tf32);
      };
      const float amax = matrix.type() == element_type::float16    ? copy(__half{})
                         : matrix.type() == element_type::bfloat16 ? copy(__nv_bfloat16{})
                         : matrix.type() == element_type::float32  ? copy(float{})
                                                                   : copy(double{});
      const float unscale = std::is_same_v<T, double> ? 1 : exact_inverse(operand_scale(amax));
      if (arch::lane_index() == 0) target.constants[recurrent_unscales * padded + row] = unscale;
    });
  }
}

/// `unscales` is [gate][padded H].
TILEWELD_DEVICE void pack_fragments(const cell_source& source, const any_view<2>& matrix, const float* unscales,
                                    int parts, uint4* to) {
  const int tiles = tile_count(source.hidden);
  constexpr int words = 4;
  for_each_index(tiles * tile_fragments(parts, source.hidden) * words, [&](index_t i) {
    const int word = static_cast<int>(i % words);
    const int lane = static_cast<int>(i / words % warp_size);
    const int fragment = static_cast<int>(i / words / warp_size);
    const int gate = fragment % gates;
    const int block = fragment / gates / parts;
    const int unit = block / tiles * tile_units + fragment_unit(lane, word);
    const int k = block % tiles * fragment_depth + fragment_k(lane, word);
    const float scale = exact_inverse(unscales[gate * tiles * tile_units + unit]);
    reinterpret_cast<std::uint32_t*>(to)[i] =
        operand_pair(scale * source.weight<float>(matrix, gate, unit, k),
                     scale * source.weight<float>(matrix, gate, unit, k + 1), fragment / gates % parts);
  });
}

template <class T>
__global__ void pack_cell(const __grid_constant__ cell_packings<T> all) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    const cell_source& source = all.sources[blockIdx.y];
    const cell_target<T>& target = all.targets[blockIdx.y];
    const int padded = padded_hidden(source.hidden);
    const index_t width = index_t{gates} * padded;
    for_each_index(index_t{recurrent_unscales} * padded, [&](index_t i) {
      target.constants[i] = source.bias<real>(static_cast<int>(i / padded), static_cast<int>(i % padded));
    });

    if constexpr (std::is_same_v<T, double>) {
      for_each_index(width * padded, [&](index_t i) {
        reinterpret_cast<double*>(target.recurrent)[i] =
            source.weight<double>(source.given.w_hh, static_cast<int>(i % width), i / width);
      });
    } else {
      const auto pack = [&](const any_view<2>& matrix, int first_unscale, uint4* to) {
        pack_fragments(source, matrix, target.constants + first_unscale * padded, target.parts, to);
      };
      pack(source.given.w_hh, recurrent_unscales, target.recurrent);
      if (target.input != nullptr) pack(source.given.w_ih, input_unscales, target.input);
    }
  }
}

/// All that an operator holds, carved from one allocation.
template <class T>
class packed_stack {
 public:
  status load(const device_facts& device) {
    most_blocks_ = 16 * device.multiprocessors;
    return load_kernels(device, pack_rows_, pack_cell_);
  }

  void carve(arena& memory, const stack_shape& stack, int parts, bool can_chain, bool has_plain) {
    parts_ = parts;
    projections_.clear();
    const int padded = padded_hidden(stack.hidden);
    const index_t width = index_t{gates} * padded;
    const index_t matrix_size = std::is_same_v<T, double>
                                    ? width * padded / tile::vector_length<double>
                                    : tile_count(stack.hidden) * tile_fragments(parts, stack.hidden);
    cells_.matrix_size = matrix_size;
    cells_.padded = padded;
    cells_.recurrent = memory.take<uint4>(stack.cells * matrix_size);
    cells_.input = can_chain ? memory.take<uint4>(stack.cells * matrix_size) : nullptr;
    cells_.constants = memory.take<sum_t<T>>(index_t{stack.cells} * unit_constants * padded);
    const index_t plain_cells = has_plain ? stack.cells : 0;
    plain_ = view(memory.take<T>(plain_cells * width * padded), plain_cells, width, padded).slice(2, 0, stack.hidden);
    for (const layer_shape& layer : stack.layers) {
      const index_t pitch = round_up(layer.inputs, tile::vector_length<T>);
      for (int direction = 0; direction < layer.directions; ++direction) {
        projections_.push_back({memory.take<T>(width * pitch), {width, layer.inputs}, {pitch, 1}});
      }
    }
  }

  status pack(const std::vector<gru_layer>& layers, const problem& stack, cudaStream_t stream) const {
    cell_packings<T> all{};
    int count = 0;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const layer_shape& layer = stack.layers[i];
      for (int direction = 0; direction < layer.directions; ++direction) {
        const int cell = layer.first_cell + direction;
        const packed_cells<sum_t<T>> to = cells(cell);
        const view<T, 2>& matrix = projections_[static_cast<std::size_t>(cell)];
        all.sources[count] = {cell_of(layers[i], direction), stack.gate_order, stack.hidden};
        all.targets[count++] = {matrix.data(),
                                matrix.stride(0),
                                plain_.extent(0) > 0 ? &plain_(cell, 0, 0) : nullptr,
                                const_cast<uint4*>(to.recurrent),
                                layer.inputs == stack.hidden ? const_cast<uint4*>(to.input) : nullptr,
                                const_cast<sum_t<T>*>(to.constants),
                                parts_,
                                parts_ == 1};
        const index_t elements = matrix.extent(0) * greatest(2 * warp_size, to.padded / 2);
        if (count < all.capacity && cell + 1 < stack.cells) continue;
        const grid_size grid(least<index_t>(ceil_div(elements, pack_cell_.shape().threads), most_blocks_ / count),
                             count);
        TILEWELD_TRY(pack_rows_.launch(grid, stream, all));
        TILEWELD_TRY(pack_cell_.launch(grid, stream, all));
        count = 0;
      }
    }
    return {};
  }

  packed_cells<sum_t<T>> cells(int first) const { return cells_.from(first); }
  view<const T, 2> projection(int cell) const { return projections_[static_cast<std::size_t>(cell)]; }

  /// W_hh as [cells, gate x padded H, H], in the weights' order of gates.
  view<const T, 3> plain() const { return plain_; }

 private:
  kernel<decltype(&pack_rows<T>)> pack_rows_{pack_rows<T>};
  kernel<decltype(&pack_cell<T>)> pack_cell_{pack_cell<T>};
  int most_blocks_ = 1;
  int parts_ = 1;
  packed_cells<sum_t<T>> cells_;
  std::vector<view<T, 2>> projections_;
  view<T, 3> plain_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
