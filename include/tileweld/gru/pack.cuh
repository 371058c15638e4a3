// Packs the GRU's weights for its kernels.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/gru/kernels/cell.cuh>
#include <tileweld/tile/reduce.cuh>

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
  uint4* recurrent;
  uint4* input;  // null where no cell can feed this one
  sum_t<T>* constants;
  int parts;
  bool round_to_tf32;
};

/// Finds the scale of each row that becomes fragments, a warp to a row.
template <class T>
__global__ void scale_rows(const __grid_constant__ cell_source source, const __grid_constant__ cell_target<T> target) {
  const int padded = padded_hidden(source.hidden);
  for_each_index(index_t{2} * gates * padded * warp_size, [&](index_t i) {
    const auto row = static_cast<int>(i / warp_size);
    const any_view<2>& matrix = row < gates * padded ? source.given.w_hh : source.given.w_ih;
    const float amax = tile::amax_by_warp(
        source.hidden, [&](int k) { return source.weight<float>(matrix, row / padded % gates, row % padded, k); });
    const float unscale = std::is_same_v<T, double> ? 1 : exact_inverse(operand_scale(amax));
    if (arch::lane_index() == 0) target.constants[recurrent_unscales * padded + row] = unscale;
  });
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
__global__ void pack_cell(const __grid_constant__ cell_source source, const __grid_constant__ cell_target<T> target) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    const int padded = padded_hidden(source.hidden);
    const index_t width = index_t{gates} * padded;
    for_each_index(index_t{recurrent_unscales} * padded, [&](index_t i) {
      target.constants[i] = source.bias<real>(static_cast<int>(i / padded), static_cast<int>(i % padded));
    });
    for_each_index(width * target.pitch, [&](index_t i) {
      real value = source.weight<real>(source.given.w_ih, static_cast<int>(i / target.pitch), i % target.pitch);
      if constexpr (std::is_same_v<T, float>) {
        if (target.round_to_tf32) value = __uint_as_float(arch::round_to_tf32(value));
      }
      target.projection[i] = convert<T>(value);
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
  status load(const device_facts& device) { return load_kernels(device, scale_rows_, pack_cell_); }

  void carve(arena& memory, const stack_shape& stack, int parts, bool can_chain) {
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
    for (const layer_shape& layer : stack.layers) {
      const index_t pitch = round_up(layer.inputs, tile::vector_length<T>);
      for (int direction = 0; direction < layer.directions; ++direction) {
        projections_.push_back({memory.take<T>(width * pitch), {width, layer.inputs}, {pitch, 1}});
      }
    }
  }

  status pack(const std::vector<gru_layer>& layers, const problem& stack, cudaStream_t stream) const {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const layer_shape& layer = stack.layers[i];
      for (int direction = 0; direction < layer.directions; ++direction) {
        const int cell = layer.first_cell + direction;
        const packed_cells<sum_t<T>> to = cells(cell);
        const view<T, 2>& matrix = projections_[static_cast<std::size_t>(cell)];
        const cell_source source{cell_of(layers[i], direction), stack.gate_order, stack.hidden};
        const cell_target<T> target{matrix.data(),
                                    matrix.stride(0),
                                    const_cast<uint4*>(to.recurrent),
                                    layer.inputs == stack.hidden ? const_cast<uint4*>(to.input) : nullptr,
                                    const_cast<sum_t<T>*>(to.constants),
                                    parts_,
                                    parts_ == 1};
        const index_t count = matrix.extent(0) * greatest(layer.inputs, to.padded);
        TILEWELD_TRY(scale_rows_.for_each(count, stream, source, target));
        TILEWELD_TRY(pack_cell_.for_each(count, stream, source, target));
      }
    }
    return {};
  }

  packed_cells<sum_t<T>> cells(int first) const { return cells_.from(first); }
  view<const T, 2> projection(int cell) const { return projections_[static_cast<std::size_t>(cell)]; }

 private:
  kernel<decltype(&scale_rows<T>)> scale_rows_{scale_rows<T>};
  kernel<decltype(&pack_cell<T>)> pack_cell_{pack_cell<T>};
  int parts_ = 1;
  packed_cells<sum_t<T>> cells_;
  std::vector<view<T, 2>> projections_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
