// Packs the GRU's weights for its kernels.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/gru/cell.cuh>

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
  T* projection;  // W_ih as [projection_column][pitch], for the matrix product
  index_t pitch;
  uint4* recurrent;
  uint4* input;  // null where no cell can feed this one
  float2* peaks;
  float2* scales;
  sum_t<T>* biases;
  int parts;
  bool round_to_tf32;
};

/// The largest finite magnitudes of W_hh and W_ih. Non-negative floats order as their bits do.
template <class T>
__global__ void find_peaks_portable(const __grid_constant__ cell_source source, float2* peaks) {
  const auto raise = [](const any_view<2>& matrix, float& peak) {
    float largest = 0;
    for_each_index(matrix.size(), [&](index_t i) {
      const float magnitude = fabsf(matrix.load<float>(i / matrix.extent(1), i % matrix.extent(1)));
      if (isfinite(magnitude)) largest = fmaxf(largest, magnitude);
    });
    largest = tile::max_over_lanes(largest);
    if (arch::lane_index() == 0) atomicMax(reinterpret_cast<unsigned*>(&peak), __float_as_uint(largest));
  };
  raise(source.given.w_hh, peaks->x);
  raise(source.given.w_ih, peaks->y);
}

TILEWELD_DEVICE void pack_fragments(const cell_source& source, const any_view<2>& matrix, float scale, int parts,
                                    uint4* to) {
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
    reinterpret_cast<std::uint32_t*>(to)[i] =
        operand_pair(scale * source.weight<float>(matrix, gate, unit, k),
                     scale * source.weight<float>(matrix, gate, unit, k + 1), fragment / gates % parts);
  });
}

template <class T>
__global__ void pack_cell_portable(const __grid_constant__ cell_source source,
                                   const __grid_constant__ cell_target<T> target) {
  if constexpr (arch::has_sm80) {
    using real = sum_t<T>;
    const int padded = padded_hidden(source.hidden);
    const index_t width = index_t{gates} * padded;
    for_each_index(index_t{bias_kinds} * padded, [&](index_t i) {
      target.biases[i] = source.bias<real>(static_cast<int>(i / padded), static_cast<int>(i % padded));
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
      const float2 scales{weight_scale(target.peaks->x), weight_scale(target.peaks->y)};
      if (blockIdx.x == 0 && threadIdx.x == 0) *target.scales = scales;
      pack_fragments(source, source.given.w_hh, scales.x, target.parts, target.recurrent);
      if (target.input != nullptr) pack_fragments(source, source.given.w_ih, scales.y, target.parts, target.input);
    }
  }
}

/// All that an operator holds, carved from one allocation.
template <class T>
class packed_stack {
 public:
  packed_stack() = default;

  packed_stack(arena& memory, const stack_shape& stack, int parts, bool can_chain) : parts_(parts) {
    const int padded = padded_hidden(stack.hidden);
    const index_t width = index_t{gates} * padded;
    const index_t matrix_size = std::is_same_v<T, double>
                                    ? width * padded / tile::vector_length<double>
                                    : tile_count(stack.hidden) * tile_fragments(parts, stack.hidden);
    cells_.matrix_size = matrix_size;
    cells_.padded = padded;
    cells_.recurrent = memory.take<uint4>(stack.cells * matrix_size);
    cells_.input = can_chain ? memory.take<uint4>(stack.cells * matrix_size) : nullptr;
    cells_.scales = memory.take<float2>(stack.cells);
    cells_.biases = memory.take<sum_t<T>>(index_t{stack.cells} * bias_kinds * padded);
    peaks_ = memory.take<float2>(stack.cells);
    for (const layer_shape& layer : stack.layers) {
      const index_t pitch = round_up(layer.inputs, tile::vector_length<T>);
      for (int direction = 0; direction < layer.directions; ++direction) {
        projections_.push_back({memory.take<T>(width * pitch), {width, layer.inputs}, {pitch, 1}});
      }
    }
  }

  static status prepare(const device_facts& device) {
    TILEWELD_TRY(prepare_kernel(find_peaks_portable<T>, device));
    return prepare_kernel(pack_cell_portable<T>, device);
  }

  status pack(const std::vector<gru_layer>& layers, const stack_shape& stack, const gru_options& options,
              const device_facts& device, cudaStream_t stream) {
    TILEWELD_TRY(from_cuda(cudaMemsetAsync(peaks_, 0, projections_.size() * sizeof(float2), stream), "packing"));
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const layer_shape& layer = stack.layers[i];
      for (int direction = 0; direction < layer.directions; ++direction) {
        const int cell = layer.first_cell + direction;
        const packed_cells<sum_t<T>> to = cells(cell);
        const view<T, 2>& matrix = projections_[static_cast<std::size_t>(cell)];
        const cell_source source{cell_of(layers[i], direction), options.gate_order, stack.hidden};
        const cell_target<T> target{matrix.data(),
                                    matrix.stride(0),
                                    const_cast<uint4*>(to.recurrent),
                                    layer.inputs == stack.hidden ? const_cast<uint4*>(to.input) : nullptr,
                                    peaks_ + cell,
                                    const_cast<float2*>(to.scales),
                                    const_cast<sum_t<T>*>(to.biases),
                                    parts_,
                                    parts_ == 1};
        const launch_shape shape = elementwise_shape(matrix.extent(0) * greatest(layer.inputs, to.padded), device);
        TILEWELD_TRY(launch(find_peaks_portable<T>, shape, device, stream, source, target.peaks));
        TILEWELD_TRY(launch(pack_cell_portable<T>, shape, device, stream, source, target));
      }
    }
    return {};
  }

  packed_cells<sum_t<T>> cells(int first) const { return cells_.from(first); }
  view<const T, 2> projection(int cell) const { return projections_[static_cast<std::size_t>(cell)]; }

 private:
  int parts_ = 1;
  packed_cells<sum_t<T>> cells_;
  float2* peaks_ = nullptr;
  std::vector<view<T, 2>> projections_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
