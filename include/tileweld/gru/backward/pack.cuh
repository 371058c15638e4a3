// A layer's weights as the backward pass multiplies by them: the directions one after another, each gate padded with
// zeros.
#pragma once

#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/training/kernels/warp_product.cuh>
#include <tileweld/training/products.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

/// Of an axis of padded gates in each direction: one direction's units, as [gates, H].
template <class T, int Rank>
view<T, Rank + 1> units_of(const view<T, Rank>& padded, int axis, int direction, int hidden) {
  const int columns = gates * gate_pitch(hidden);
  return training::split_axis(padded.slice(axis, direction * columns, columns), axis, gates).slice(axis + 1, 0, hidden);
}

template <class G>
struct packed_layer {
  using packer = training::chunk_packer<G, 2>;

  void carve(arena& places, const layer_shape& shape, int hidden) {
    const int units = gate_pitch(hidden);
    start_ = places.take<char>(0);
    bytes_ = places.bytes();
    of_x.carve(places, index_t{shape.directions} * gates * units, shape.inputs);
    for (int direction = 0; direction < shape.directions; ++direction) {
      of_h[direction] = {training::take_matrix<G>(places, gates * units, units),
                         {},
                         training::take_vector<sum_t<G>>(places, gates * units)};
      recurrent[direction] = packer::take(places, units, gates * units);
    }
    bytes_ = places.bytes() - bytes_;
  }

  /// The padding stays as this leaves it.
  status clear(cudaStream_t stream) const {
    return from_cuda(cudaMemsetAsync(start_, 0, bytes_, stream), "cudaMemsetAsync");
  }

  void pack(const gru_weights& cell, int direction, training::transfers& copies) const {
    const auto hidden = static_cast<int>(cell.w_hh.extent(1));
    const auto pack_one = [&](const training::packed_linear<G>& to, int place, const any_view<2>& weight,
                              const any_view<1>& bias) {
      const any_view<3> by_gate = training::split_axis(weight, 0, gates);
      copies.copy(units_of(to.weight, 0, place, hidden).slice(2, 0, weight.extent(1)), by_gate);
      copies.copy(units_of(to.bias, 0, place, hidden), training::split_axis(bias, 0, gates));
    };
    pack_one(of_x, direction, cell.w_ih, cell.b_ih);
    copies.copy(units_of(of_x.transposed, 1, direction, hidden), by_column(cell.w_ih));
    pack_one(of_h[direction], 0, cell.w_hh, cell.b_hh);
  }

  training::chunk_packing packing_of(const gru_weights& cell, int direction) const {
    return {by_column(cell.w_hh), recurrent[direction], gate_pitch(static_cast<int>(cell.w_hh.extent(1)))};
  }

  training::packed_linear<G> of_x;
  training::packed_linear<G> of_h[2];  // not transposed
  training::weight_chunk* recurrent[2] = {};

 private:
  /// As [columns, gates, H].
  static any_view<3> by_column(const any_view<2>& weight) {
    return training::split_axis(weight.transposed(), 1, gates);
  }

  void* start_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
