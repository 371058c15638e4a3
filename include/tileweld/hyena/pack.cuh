// Copies of the weights in the types and layouts that the kernels read.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/hyena/problem.cuh>
#include <tileweld/hyena/tiles.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyenas {

template <class To>
__global__ void repeat_rows_kernel(const view<To, 2> to, const any_view<2> from) {
  for_each_index(to.size(), [&](index_t i) {
    const index_t row = i / to.extent(1);
    const index_t column = i % to.extent(1);
    to(row, column) = from.data() == nullptr ? To{} : from.load<To>(row * from.extent(0) / to.extent(0), column);
  });
}

/// A matrix with a bias for each row: a projection, or a short filter.
template <class Weight>
struct packed_layer {
  view<Weight, 2> weight;
  view<sum_t<Weight>, 1> bias;

  void carve(arena& memory, index_t rows, index_t columns, index_t pitch) {
    weight = {memory.take<Weight>(rows * pitch), {rows, columns}, {pitch, 1}};
    bias = {memory.take<sum_t<Weight>>(rows), rows};
  }

  /// Repeats the source's rows where it has fewer. An absent bias becomes zeros.
  status pack(const any_view<2>& from_weight, const any_view<1>& from_bias, const device_facts& device,
              cudaStream_t stream) const {
    if (weight.size() == 0) return {};
    TILEWELD_TRY(launch(repeat_rows_kernel<Weight>, elementwise_shape(weight.size(), device), device, stream, weight,
                        from_weight));
    return launch(repeat_rows_kernel<sum_t<Weight>>, elementwise_shape(bias.size(), device), device, stream,
                  bias.broadcast(1), from_bias.broadcast(1));
  }
};

}  // namespace detail::hyenas
TILEWELD_END_NAMESPACE
