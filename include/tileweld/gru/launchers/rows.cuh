// Copies an input into rows that start on multiples of 16 bytes.
#pragma once

#include <tileweld/core/copier.cuh>
#include <tileweld/core/tensor_map.cuh>
#include <tileweld/gru/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
view<T, 3> rows_in(T* data, index_t steps, index_t batch, index_t width, index_t pitch) {
  return {data, {steps, batch, width}, {batch * pitch, pitch, 1}};
}

template <class T>
view<T, 3> moved(const view<T, 3>& rows, index_t elements) {
  return {rows.data() + elements,
          {rows.extent(0), rows.extent(1), rows.extent(2)},
          {rows.stride(0), rows.stride(1), rows.stride(2)}};
}

/// `x` becomes the copy, whose rows end in zeros.
template <class T>
status align_rows(const copier<T>& copy, view<const T, 3>& x, T* room, cudaStream_t stream) {
  const index_t pitch = row_pitch<T>(x.extent(2));
  const view<const T, 3> given = std::exchange(x, rows_in(room, x.extent(0), x.extent(1), x.extent(2), pitch));
  return copy.run(rows_in(room, x.extent(0), x.extent(1), pitch, pitch), given, stream);
}

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
