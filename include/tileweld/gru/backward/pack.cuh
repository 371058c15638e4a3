// The weights as the backward pass multiplies by them, each gate padded with zeros.
#pragma once

#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/gru/pack.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/kernels/warp_product.cuh>
#include <tileweld/training/transfers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// Of an axis of `count` gates or directions, each padded: their units, as [count, H].
template <class T, int Rank>
view<T, Rank + 1> units_of(const view<T, Rank>& padded, int axis, int count, int hidden) {
  return training::split_axis(padded, axis, count).slice(axis + 1, 0, hidden);
}

/// A matrix as [columns, gates, H].
inline any_view<3> by_column(const any_view<2>& weight) { return training::split_axis(weight.transposed(), 1, gates); }

struct band_packings {
  cell_source sources[most_cells];
  packed_cells<float> forward;  // of the first cell
  uint4* to;                    // likewise
  int parts;
};

/// Block (x, y) packs cell y's W_hh for the team kernel, each row under the scale that it has in the forward pass. A
/// lane's 16 bytes of a band serve two products as they lie, and its sums are of four neighbouring columns.
template <class Packings>
__global__ void pack_bands(const __grid_constant__ Packings all) {
  if constexpr (arch::has_sm80) {
    constexpr int words = 4;
    const cell_source& source = all.sources[blockIdx.y];
    const packed_cells<float> forward = all.forward.from(static_cast<int>(blockIdx.y));
    const int size = matrix_fragments(all.parts, forward.padded);
    for_each_index(index_t{size} * words, [&](index_t index) {
      const auto i = static_cast<int>(index);
      const int word = i % words;
      const int lane = i / words % warp_size;
      const int fragment = i / words / warp_size;
      const int depth = fragment / band_tiles / all.parts;
      const int bands = forward.padded / band_units;
      const int gate = depth % band_depths / 2;
      const int row = depth / band_depths % bands * band_units + lane % 4 * 8 + depth % 2 * 4 + word / 2 * 2;
      const int column = depth / band_depths / bands * band_units + lane / 4 * 4 + fragment % band_tiles * 2 + word % 2;
      const auto scaled = [&](int unit) {
        return source.weight<float>(source.given.w_hh, gate, unit, column) *
               exact_inverse(forward.constant(recurrent_unscales + gate, unit));
      };
      reinterpret_cast<std::uint32_t*>(all.to + blockIdx.y * size)[i] =
          operand_pair(scaled(row), scaled(row + 1), fragment / band_tiles % all.parts);
    });
  }
}

/// Each layer's W_ih as [inputs, columns]. The columns are those of its gradients from the first gate on, with zeros
/// for W_hn h. The inputs that a lower layer gives are padded too.
template <class Element>
class input_weights {
 public:
  void carve(arena& places, const stack_shape& stack) {
    const int padded = padded_hidden(stack.hidden);
    layers_.clear();
    index_t inputs = stack.inputs();
    for (const layer_shape& layer : stack.layers) {
      layers_.push_back(
          training::take_matrix<Element>(places, inputs, (layer.directions * gradient_kinds - 1) * padded));
      inputs = layer.directions * padded;
    }
  }

  void pack(const any_view<2>& w_ih, const stack_shape& stack, std::size_t layer, int direction,
            training::transfers& copies) const {
    const int padded = padded_hidden(stack.hidden);
    const view<Element, 2> own = layers_[layer].slice(1, direction * gradient_kinds * padded, gates * padded);
    const int below = layer == 0 ? 1 : stack.layers[layer - 1].directions;
    for (int which = 0; which < below; ++which) {
      const any_view<3> from = by_column(w_ih).chunk(0, which, below);
      copies.copy(units_of(own, 1, gates, stack.hidden).slice(0, which * padded, from.extent(0)), from);
    }
  }

  /// Of layers that have one shape.
  view<const Element, 3> of(int first_layer, int count) const {
    const auto first = layers_.begin() + first_layer;
    return {first->data(),
            {count, first->extent(0), first->extent(1)},
            {count > 1 ? first[1].data() - first->data() : 0, first->stride(0), 1}};
  }

 private:
  std::vector<view<Element, 2>> layers_;
};

/// What the forward engine's packed weights lack.
template <class T>
class packed_stack {
  using gradient = tile::gradient_t<T>;
  using chunk_packer = training::chunk_packer<gradient, most_cells>;

 public:
  /// `team_parts` is 0 where the team kernel is never launched.
  status load(int team_parts, bool has_chunks, bool is_split, const device_facts& device) {
    parts_ = team_parts;
    has_chunks_ = has_chunks;
    TILEWELD_TRY(chunk_packer_.load(is_split, device));
    return pack_bands_.load(device);
  }

  void carve(arena& places, const stack_shape& stack) {
    padded_ = padded_hidden(stack.hidden);
    const int rows = gates * padded_;
    start_ = places.take<char>(0);
    bytes_ = places.bytes();
    to_inputs_.carve(places, stack);
    if constexpr (narrows_gradients<T>) widened_.carve(places, stack);
    bytes_ = places.bytes() - bytes_;
    fragments_ = places.take<uint4>(parts_ == 0 ? 0 : index_t{stack.cells} * matrix_fragments(parts_, padded_));
    chunks_ = chunk_packer::take(places, has_chunks_ ? index_t{stack.cells} * padded_ : 0, rows);
  }

  /// After the forward engine's, whose scales it reads.
  status pack(const std::vector<gru_layer>& layers, const gru::problem& stack, const packed_cells<sum_t<T>>& forward,
              training::transfers& copies, cudaStream_t stream) const {
    if (padded_ != stack.hidden || stack.cells > static_cast<int>(layers.size()))
      TILEWELD_TRY(from_cuda(cudaMemsetAsync(start_, 0, bytes_, stream), "cudaMemsetAsync"));
    band_packings bands{};
    training::chunk_packings<most_cells> matrices{};
    for (std::size_t i = 0; i < layers.size(); ++i) {
      for (int direction = 0; direction < stack.layers[i].directions; ++direction) {
        const gru_weights& given = cell_of(layers[i], direction);
        const int cell = stack.layers[i].first_cell + direction;
        const int count = cell % most_cells + 1;
        to_inputs_.pack(given.w_ih, stack, i, direction, copies);
        if (narrows_gradients<T> && i > 0 && stack.layers[i].directions == 1)
          widened_.pack(given.w_ih, stack, i, direction, copies);
        bands.sources[count - 1] = {given, stack.gate_order, stack.hidden};
        matrices.items[count - 1] = {by_column(given.w_hh), chunks(cell), padded_};
        if (count < most_cells && cell + 1 < stack.cells) continue;
        if (has_chunks_) TILEWELD_TRY(chunk_packer_.pack(matrices, count, stream));
        if constexpr (!std::is_same_v<T, double>) {
          bands.forward = forward.from(cell + 1 - count);
          bands.to = fragments(cell + 1 - count);
          bands.parts = parts_;
          TILEWELD_TRY(pack_bands_.launch({ceil_div(matrix_fragments(parts_, padded_), block_threads / 2), count},
                                          stream, bands));
        }
      }
    }
    return copies.launch();
  }

  const input_weights<T>& to_inputs() const { return to_inputs_; }

  /// For the gradients within a wavefront, which have not been measured yet.
  const input_weights<gradient>& to_lower_layers() const {
    if constexpr (narrows_gradients<T>) {
      return widened_;
    } else {
      return to_inputs_;
    }
  }

  uint4* fragments(int cell) const { return fragments_ + index_t{cell} * matrix_fragments(parts_, padded_); }

  training::weight_chunk* chunks(int cell) const {
    const int size = padded_ / training::warp_outputs * (gates * padded_ / training::chunk_depth<gradient>);
    return has_chunks_ ? chunks_ + index_t{cell} * size : nullptr;
  }

 private:
  chunk_packer chunk_packer_;
  kernel<void (*)(band_packings)> pack_bands_{pack_bands<band_packings>};
  int parts_ = 0;
  bool has_chunks_ = false;
  int padded_ = 0;
  input_weights<T> to_inputs_;
  input_weights<gradient> widened_;  // where T is not that type
  uint4* fragments_ = nullptr;
  training::weight_chunk* chunks_ = nullptr;
  void* start_ = nullptr;  // of what is padded
  std::size_t bytes_ = 0;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
