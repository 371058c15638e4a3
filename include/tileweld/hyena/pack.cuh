// Copies of the weights in the types and layouts that the kernels read.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/hyena/plan.cuh>
#include <tileweld/hyena/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena {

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
    if (columns > 0) bias = {memory.take<sum_t<Weight>>(rows), rows};
  }
};

template <class Weight>
class layer_packer {
 public:
  status load(const device_facts& device) { return load_kernels(device, weights_, biases_); }

  /// Repeats the source's rows where it has fewer. An absent bias becomes zeros.
  status pack(const packed_layer<Weight>& to, const any_view<2>& weight, const any_view<1>& bias,
              cudaStream_t stream) const {
    TILEWELD_TRY(weights_.for_each(to.weight.size(), stream, to.weight, weight));
    return biases_.for_each(to.bias.size(), stream, to.bias.broadcast(1), bias.broadcast(1));
  }

 private:
  kernel<decltype(&repeat_rows_kernel<Weight>)> weights_{repeat_rows_kernel<Weight>};
  kernel<decltype(&repeat_rows_kernel<sum_t<Weight>>)> biases_{repeat_rows_kernel<sum_t<Weight>>};
};

}  // namespace detail::hyena
TILEWELD_END_NAMESPACE
