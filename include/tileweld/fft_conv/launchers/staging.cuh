// Copies of the tensors that keep a call's rows from moving as vectors.
#pragma once

#include <tileweld/core/copier.cuh>
#include <tileweld/core/memory.cuh>
#include <tileweld/fft_conv/kernels/rows.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Carves dense rows, each as far off a 16-byte boundary as that row of `model`, in a size that only its shape decides.
template <class T>
view<T, 3> carve_like(arena& places, const view<const T, 3>& model) {
  constexpr index_t vector = tile::vector_length<T>;
  const index_t row = round_up(model.extent(2), vector);
  const index_t sample = model.extent(1) * (row + vector);
  T* start = places.take<T>(model.extent(0) * (sample + vector) + vector);
  const auto shift = [&](index_t elements) { return model.stride(2) == 1 ? elements & (vector - 1) : 0; };
  const auto address = static_cast<index_t>(reinterpret_cast<std::uintptr_t>(model.data()) / sizeof(T));
  return {start == nullptr ? nullptr : start + shift(address),
          {model.extent(0), model.extent(1), model.extent(2)},
          {sample + shift(model.stride(0)), row + shift(model.stride(1)), 1}};
}

/// Returns the call with copies from `places`. `fill(copy, input)` is told of each input's.
template <class T, class Fill>
call<T> staged(call<T> x, arena& places, const Fill& fill) {
  if (x.y.stride(2) != 1) x.y = carve_like<T>(places, x.y);
  for (operand<T>* each : {&x.value, &x.pre_gate, &x.post_gate, &x.second_post_gate}) {
    if (!each->data.present() || is_aligned_like<T>(each->data, x.y)) continue;
    const view<T, 3> copy = carve_like<T>(places, x.y);
    fill(copy, std::exchange(each->data, copy));
  }
  return x;
}

template <class T>
std::size_t staging_bytes(const call<T>& x) {
  arena places;
  if (x.y.present()) staged(x, places, [](const auto&... /*tensors*/) {});
  return places.bytes();
}

template <class T, class Run>
status run_staged(const call<T>& x, void* room, const copier<T>& copy, cudaStream_t stream, const Run& run) {
  arena places(room);
  status copied;
  const call<T> moved = staged(x, places, [&](const view<T, 3>& to, const view<const T, 3>& from) {
    if (copied) copied = copy.run(to, from, stream);
  });
  TILEWELD_TRY(copied);
  TILEWELD_TRY(run(moved));
  return moved.y.data() == x.y.data() ? status() : copy.run(x.y, moved.y, stream);
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
