// The two ends of every fused kernel: from a row to floats in shared memory, and back.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/fft_conv/kernels/maps.cuh>
#include <tileweld/fft_conv/kernels/runs.cuh>
#include <tileweld/fft_conv/kernels/shifted.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// How many vectors a thread has in flight. With short filters each brings its neighbours, and the taps take registers.
template <int Plain, int Filtered, int Ragged = 1>
struct in_flight {
  static constexpr int plain = Plain;
  static constexpr int shifted = Plain < 8 ? Plain : Plain / 2;  // whose code is long, and would crowd its cache
  static constexpr int filtered = Filtered;
  static constexpr int ragged = Ragged;  // elements
};

/// A team of threads, a multiple of a vector's length, moving one row's tile, whose float `i` is at `shared.real(i)`.
/// Thread `rank` takes every `team`-th run.
///
/// A position has the same place in the tile wherever the row lies in memory, so equal rows are rounded alike. Vectors
/// are aligned in memory, and so come `shift` floats early in the tile. Those that an end of the row or of a strip of
/// the tile cuts are ragged, and are left to a thread for each element.
///
///   a strip, with a shift of 3     | e | v v v v | v v v v | v v v v | e e e |
template <class T, class InFlight, class Layout, class Map>
class row_mover {
  static constexpr int vector = tile::vector_length<T>;

 public:
  TILEWELD_DEVICE row_mover(const launched_call<T>& x, const row_place& row, Layout shared, Map map, int rank, int team)
      : x_(x), row_(row), shared_(shared), map_(map), rank_(rank), team_(team) {
    if (x.vectors) shift_ = static_cast<int>(reinterpret_cast<std::uintptr_t>(row.start(x.y)) / sizeof(T) % vector);
  }

  /// Fills the tile with value times pre_gate. Returns the largest magnitude that this thread saw.
  TILEWELD_DEVICE float load() const {
    float amax = 0;
    const auto evaluate = [&](auto& w, const auto& runs, int t, const auto& raw) {
      runs.evaluate_product(w, raw, t);
#pragma unroll
      for (const float each : w) amax = fmaxf(amax, fabsf(each));
    };
    const auto load_run = [&](const auto& runs, int index, int t, const auto& raw) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      float w[width] = {};
      if (runs.is_whole(t)) {
        evaluate(w, runs, t, raw);
      } else if (t > -width && t < row_.length) {
        return;
      }
      write_shifted(shared_, index, shift_, w);
    };
    const auto load_even_run = [&](const auto& runs, int index, int t, const auto& raw) {
      float w[vector];
      evaluate(w, runs, t, raw);  // outside the row, of zeros
      tile::store_vector(shared_.real(index), w);
    };
    if (!x_.plain_inputs) {
      for_each_run<true, true>(x_.value, x_.pre_gate, 0, load_run);
    } else if (is_even(0)) {
      for_each_vector<InFlight::plain, false, true, false>(x_.value, x_.pre_gate, load_even_run);
    } else {
      for_each_run<false, true>(x_.value, x_.pre_gate, 0, load_run);
    }
    return amax;
  }

  /// Adds `weight` times what `load` brings.
  TILEWELD_DEVICE void add_inputs(float weight) const {
    const auto add_run = [&](const auto& runs, int index, int t, const auto& raw, int shift) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      if (!runs.is_whole(t)) return;
      float w[width];
      float y[width];
      runs.evaluate_product(w, raw, t);
      read_shifted(y, shared_, index, shift);
#pragma unroll
      for (int i = 0; i < width; ++i) y[i] = fmaf(weight, w[i], y[i]);
      write_shifted(shared_, index, shift, y);
    };
    if (x_.plain_inputs && is_even(0)) {
      for_each_vector<InFlight::plain, false, true, false>(x_.value, x_.pre_gate,
                                                           [&](const auto&... run) { add_run(run..., 0); });
    } else {
      for_each_run<true, true, 1>(x_.value, x_.pre_gate, 0, [&](const auto&... run) { add_run(run..., shift_); });
    }
  }

  /// Writes the tile to y, times the post gates. The tile holds no position before the row.
  template <bool Streaming = false>
  TILEWELD_DEVICE void store() const {
    T* start = row_.start(x_.y);
    const auto store_run = [&](const auto& runs, int index, int t, const auto& raw) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      float y[width] = {};
      if (runs.is_whole(t)) {
        read_shifted(y, shared_, index, shift_);
        runs.a.multiply(y, raw[0], t);
        runs.multiply_by_b(y, raw[1], t);
        write<Streaming>(start, t, y);
      } else if (t >= row_.length && t + width <= row_.extent) {
        write<Streaming>(start, t, y);
      }
    };
    const auto store_even_run = [&](const auto& runs, int index, int t, const auto& raw) {
      float y[vector];
      tile::load_vector(y, shared_.real(index));
      runs.a.multiply(y, raw[0], t);
      if (t < row_.extent) write<Streaming>(start, t, y);
    };
    if (!x_.plain_gates) {
      for_each_run<true, true>(x_.post_gate, x_.second_post_gate, row_.extent, store_run);
    } else if (is_even(0) && row_.length == row_.extent) {
      for_each_vector<InFlight::plain, false, false, false>(x_.post_gate, x_.second_post_gate, store_even_run);
    } else {
      for_each_run<false, false>(x_.post_gate, x_.second_post_gate, row_.extent, store_run);
    }
  }

  /// Writes value times pre_gate to y, past the tile. It takes whole rows of vectors, without filters.
  TILEWELD_DEVICE void multiply() const {
    T* start = row_.start(x_.y);
    for_each_vector<InFlight::plain, false, true, false>(x_.value, x_.pre_gate,
                                                         [&](const auto& runs, int /*index*/, int t, const auto& raw) {
                                                           float y[vector];
                                                           runs.evaluate_product(y, raw, t);
                                                           if (t < row_.extent) write<true>(start, t, y);
                                                         });
  }

  TILEWELD_DEVICE void prefetch_inputs() const {
    prefetch(x_.value);
    prefetch(x_.pre_gate);
  }
  TILEWELD_DEVICE void prefetch_post_gates() const {
    prefetch(x_.post_gate);
    prefetch(x_.second_post_gate);
  }

 private:
  /// Whether the row is whole vectors with no shift, when it is cut at its length and at `cut`. Plain operands then
  /// take a path without branches.
  TILEWELD_DEVICE bool is_even(int cut) const {
    return x_.vectors && static_cast<unsigned>(shift_ | row_.length | cut) % vector == 0;
  }

  /// Calls f(runs, index, position, raw) for each of the thread's runs.
  template <bool Filtered, bool UsesB, int Count = Filtered ? InFlight::filtered : InFlight::shifted, class F>
  TILEWELD_DEVICE void for_each_run(const operand<T>& a, const operand<T>& b, int cut, const F& f) const {
    constexpr int plain_elements = 8;
    if (x_.vectors) for_each_vector<Count, Filtered, UsesB, true>(a, b, f);
    if (is_even(cut)) return;
    const run_pair<T, 1, Filtered, UsesB> elements(a, b, row_, map_.position(map_.points));
    if constexpr (Filtered) {
      for_each_element<Count>(elements, x_.vectors, cut, f);
    } else if (x_.vectors) {
      for_each_element<InFlight::ragged>(elements, true, cut, f);
    } else {
      for_each_element<plain_elements>(elements, false, cut, f);
    }
  }

  template <int Count, bool Filtered, bool UsesB, bool Shifted, class F>
  TILEWELD_DEVICE void for_each_vector(const operand<T>& a, const operand<T>& b, const F& f) const {
    const run_pair<T, vector, Filtered, UsesB> vectors(a, b, row_, map_.position(map_.points) - (Shifted ? shift_ : 0));
    const int step = team_ * vector;
#pragma unroll 1
    for (int first = rank_ * vector; first < map_.points; first += Count * step)
      batch<Count, Shifted>(vectors, first, step, f);
  }

  /// Takes the runs at `first`, `first + step` and so on, as far as the tile goes.
  template <int Count, bool Shifted, class Pair, class F>
  TILEWELD_DEVICE void batch(const Pair& runs, int first, int step, const F& f) const {
    const auto position = [&](int index) { return map_.position(index) - (Shifted ? shift_ : 0); };
    typename Pair::fetched raw[Count];
#pragma unroll
    for (int run = 0; run < Count; ++run) runs.fetch(raw[run], position(first + run * step));
#pragma unroll
    for (int run = 0; run < Count; ++run) {
      const int index = first + run * step;
      if (index >= map_.points) return;
      if (!Shifted || !leaves_strip(index)) f(runs, index, position(index), raw[run]);
    }
  }

  /// All of the tile's, or only the ragged ones. Of those, a vector's worth of threads takes one job: a cut, or the
  /// ends of Count strips. Of a strip's first vector, the elements that lie before the strip stand for those at its
  /// end.
  template <int Count, class Pair, class F>
  TILEWELD_DEVICE void for_each_element(const Pair& elements, bool only_ragged, int cut, const F& f) const {
    constexpr int cuts = 2;
    const int jobs = cuts + (shift_ == 0 ? 0 : ceil_div(map_.strips(), Count));
    const int threads = only_ragged ? jobs * vector : map_.points / Count;
#pragma unroll 1
    for (int thread = rank_; thread < threads; thread += team_) {
      int first = thread;
      int step = threads;
      if (only_ragged) {
        const int job = thread / vector;
        const int offset = thread % vector - shift_;
        first = ((job - cuts) * Count + (offset < 0 ? 1 : 0)) * map_.strip_points() + offset;
        step = map_.strip_points();
        if (job < cuts) {
          const int index = vector_cut_at(job == 0 ? row_.length : cut);
          const bool is_taken =
              job == 1 && (row_.length + shift_) % vector != 0 && vector_start(row_.length) == vector_start(cut);
          if (index < 0 || is_taken) continue;
          first = index + offset;
          step = map_.points;
        }
      }
      batch<Count, false>(elements, first, step, f);
    }
  }

  TILEWELD_DEVICE int vector_start(int position) const { return (position + shift_) & -vector; }

  /// The index of the vector that holds the positions on both sides of a cut, if one within a strip does; or else -1.
  TILEWELD_DEVICE int vector_cut_at(int cut) const {
    const int start = vector_start(cut);
    const int index = map_.index_of(start);
    return start != cut + shift_ && is_inside(index, map_.points) && !leaves_strip(index) ? index : -1;
  }

  TILEWELD_DEVICE bool leaves_strip(int index) const { return map_.column(index) < shift_; }

  template <bool Streaming, int Width>
  TILEWELD_DEVICE void write(T* start, int t, const float (&y)[Width]) const {
    if constexpr (Width == 1) {
      start[static_cast<unsigned>(t) * x_.y.stride(2)] = convert<T>(y[0]);
    } else {
      uint4 rounded;
      tile::store_vector(reinterpret_cast<T*>(&rounded), y);
      arch::store_global<Streaming>(start + t, rounded);
    }
  }

  TILEWELD_DEVICE void prefetch(const operand<T>& source) const {
    if (!source.present() || source.data.stride(2) != 1) return;
    map_.prefetch(row_.start(source.data), row_.length, rank_, team_);
  }

  const launched_call<T>& x_;
  row_place row_;
  Layout shared_;
  Map map_;
  int rank_;
  int team_;
  int shift_ = 0;
};

template <class InFlight, class T, class Layout, class Map>
TILEWELD_DEVICE auto mover_for(const launched_call<T>& x, const row_place& row, Layout shared, Map map, int rank,
                               int team) {
  return row_mover<T, InFlight, Layout, Map>(x, row, shared, map, rank, team);
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
