// Both ends of a transform in training, for even rows: whole, aligned vectors, without short filters. An end meets
// several tensors there, and waits for all of them at once.
#pragma once

#include <tileweld/fft_conv/kernels/runs.cuh>
#include <tileweld/tile/fetched.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv::backward {

/// `to` is some rows times `gate`. Without a gate it is the rows, and without `to` nothing is written.
template <class T>
struct gated_output {
  view<const T, 3> gate;
  view<T, 3> to;
};

template <class T>
inline constexpr std::uint32_t word_of_ones = !is_16_bit<T>               ? 0x3F800000
                                              : std::is_same_v<T, __half> ? 0x3C003C00
                                                                          : 0x3F803F80;

/// Calls f(floats in the tile, position, values) for each of the thread's vectors of some tensors. Those that are
/// absent read as ones, and the others as zeros past the row's end.
template <class T, int Count, class Mover, class F>
TILEWELD_DEVICE void sweep(const Mover& mover, const view<const T, 3>* const (&tensors)[Count], const F& f) {
  constexpr int vector = tile::vector_length<T>;
  constexpr int most_in_flight = 16;
  constexpr int batch = Mover::plain_runs * Count > most_in_flight ? Mover::plain_runs / 2 : Mover::plain_runs;
  using fetched = tile::fetched_vector<T, vector>;
  const auto& map = mover.map();
  const int step = mover.team() * vector;
  const int end = least(map.position(map.points), mover.row().length);
#pragma unroll 1
  for (int first = mover.rank() * vector; first < map.points; first += batch * step) {
    const T* starts[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) starts[i] = held(mover.row().start(*tensors[i]) + map.position(first));
    uint4 raw[batch][Count];
#pragma unroll
    for (int run = 0; run < batch; ++run) {
      const int t = map.position(first + run * step);
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const bool is_present = tensors[i]->data() != nullptr;
        const std::uint32_t word = is_present ? 0 : word_of_ones<T>;
        raw[run][i] = make_uint4(word, word, word, word);
        if (is_present && t < end)
          raw[run][i] = __ldcs(reinterpret_cast<const uint4*>(starts[i] + (t - map.position(first))));
      }
    }
#pragma unroll
    for (int run = 0; run < batch; ++run) {
      const int index = first + run * step;
      if (index >= map.points) return;
      float values[Count][vector];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const uint4& words = raw[run][i];
        fetched{{{words.x, words.y, words.z, words.w}}}.widen(values[i]);
      }
      f(mover.shared().real(index), map.position(index), values);
    }
  }
}

/// Fills the tile with value times pre_gate, and takes the value to `output` as well.
template <class T, class Mover>
TILEWELD_DEVICE void load_and_gate(const Mover& mover, const call<T>& x, const gated_output<T>& output) {
  T* to = held(mover.row().start(output.to));
  sweep<T>(mover, {&x.value.data, &x.pre_gate.data, &output.gate}, [&](float* at, int t, auto& runs) {
#pragma unroll
    for (int i = 0; i < tile::vector_length<T>; ++i) runs[1][i] *= runs[0][i], runs[2][i] *= runs[0][i];
    tile::store_vector(at, runs[1]);
    if (t < mover.row().extent) Mover::template write<true>(to + t, runs[2]);
  });
}

/// Takes the tile to both outputs. With `refills`, the product of their gates then replaces it.
template <class T, class Mover>
TILEWELD_DEVICE void store_both(const Mover& mover, const gated_output<T> (&outputs)[2], bool refills) {
  constexpr int vector = tile::vector_length<T>;
  T* const to[] = {held(mover.row().start(outputs[0].to)), held(mover.row().start(outputs[1].to))};
  sweep<T>(mover, {&outputs[0].gate, &outputs[1].gate}, [&](float* at, int t, auto& gates) {
    float y[vector];
    float next[vector];
    tile::load_vector(y, at);
#pragma unroll
    for (int i = 0; i < vector; ++i) next[i] = gates[0][i] * gates[1][i], gates[0][i] *= y[i], gates[1][i] *= y[i];
    if (refills) tile::store_vector(at, next);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (t < mover.row().extent && outputs[k].to.data() != nullptr) Mover::template write<true>(to[k] + t, gates[k]);
    }
  });
}

}  // namespace detail::fft_conv::backward
TILEWELD_END_NAMESPACE
