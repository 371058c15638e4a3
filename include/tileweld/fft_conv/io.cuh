// The two ends of every fused kernel: from a row to floats in shared memory, and back.
#pragma once

#include <tileweld/arch/store_policy.cuh>
#include <tileweld/fft_conv/maps.cuh>
#include <tileweld/fft_conv/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

/// A team of at least two vectors' worth of threads moving one row's tile, whose float `i` is at `shared.real(i)`.
///
/// Thread `rank` takes every `team`-th run, with `Runs` of them in flight. Where rows move as vectors, the tile starts
/// at the 16-byte boundary before the row, and the ragged runs at the row's ends are left to a thread for each element.
template <class T, int Runs, class Layout, class Map>
class row_mover {
  static constexpr int vector = tile::vector_length<T>;
  static constexpr int element_runs = 8;
  static constexpr int filtered_runs = Runs / 4;  // each brings its neighbours, and the taps take registers too

 public:
  TILEWELD_DEVICE row_mover(const launched_call<T>& x, const row_place& row, Layout shared, Map map, int rank, int team)
      : x_(x), row_(row), shared_(shared), map_(map), rank_(rank), team_(team) {
    if (x.vectors) shift_ = static_cast<int>(reinterpret_cast<std::uintptr_t>(row.start(x.y)) / sizeof(T) % vector);
  }

  /// Fills the tile with value times pre_gate. Returns the largest magnitude that this thread saw.
  TILEWELD_DEVICE float load() const {
    float peak = 0;
    const auto load_run = [&](const auto& runs, int index, int t, const auto& raw) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      float w[width] = {};
      if (runs.is_whole(t)) {
        runs.a.evaluate(w, raw[0], t);
        runs.multiply_by_b(w, raw[1], t);
#pragma unroll
        for (int i = 0; i < width; ++i) peak = fmaxf(peak, fabsf(w[i]));
        tile::store_vector(shared_.real(index), w);
      } else if (t <= -width || t >= row_.length) {
        tile::store_vector(shared_.real(index), w);
      }
    };
    for_each_run<true>(x_.value, x_.pre_gate, x_.plain_inputs, load_run);
    return peak;
  }

  /// Writes the tile to y, times the post gates.
  template <bool Streaming = false>
  TILEWELD_DEVICE void store() const {
    T* start = row_.start(x_.y);
    const auto store_run = [&](const auto& runs, int index, int t, const auto& raw) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      float y[width] = {};
      if (runs.is_whole(t)) {
        tile::load_vector(y, shared_.real(index));
        runs.a.multiply(y, raw[0], t);
        runs.multiply_by_b(y, raw[1], t);
        write<Streaming>(start, t, y);
      } else if (t >= row_.length && t + width <= row_.extent) {
        write<Streaming>(start, t, y);
      }
    };
    for_each_run<false>(x_.post_gate, x_.second_post_gate, x_.plain_gates, store_run);

    // Past a sample's own length, the end of the row cuts one more run.
    if (x_.vectors && row_.length < row_.extent && rank_ < vector) {
      const int t = (shift_ + row_.extent) / vector * vector + rank_ - shift_;
      if (t >= row_.length && t < row_.extent && is_inside(map_.index_of(t + shift_), map_.points)) start[t] = T{};
    }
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
  /// Two operands, read in runs of one width.
  template <int Width, bool Filtered, bool UsesB>
  struct run_pair {
    static constexpr int width = Width;
    using reader = run_reader<T, Width, Filtered>;
    using fetched = typename reader::fetched[2];
    reader a;
    reader b;
    int starts;     // of whole runs
    int limits[2];  // of those that are fetched

    /// Runs from position `end` on are not fetched.
    TILEWELD_DEVICE run_pair(const operand<T>& first, const operand<T>& second, const row_place& row, int end)
        : a(first, row), b(second, row), starts(greatest(row.length - (Width - 1), 0)) {
      const int limit = least(starts, end);
      limits[0] = a.present() ? limit : 0;
      limits[1] = b.present() ? limit : 0;
    }

    TILEWELD_DEVICE bool is_whole(int t) const { return is_inside(t, starts); }

    TILEWELD_DEVICE void fetch(fetched& raw, int t) const {
      a.fetch(raw[0], t, is_inside(t, limits[0]));
      if constexpr (UsesB) b.fetch(raw[1], t, is_inside(t, limits[1]));
    }

    TILEWELD_DEVICE void multiply_by_b(float (&values)[Width], const typename reader::fetched& raw, int t) const {
      if constexpr (UsesB) b.multiply(values, raw, t);
    }
  };

  TILEWELD_DEVICE int position(int index) const { return map_.position(index) - shift_; }

  /// Calls f(runs, index, position, raw) for each of the thread's runs. Plain operands have no short filters, and b is
  /// among them only with `PlainB`.
  template <bool PlainB, class F>
  TILEWELD_DEVICE void for_each_run(const operand<T>& a, const operand<T>& b, bool plain, const F& f) const {
    plain ? for_each_run_of<false, PlainB>(a, b, f) : for_each_run_of<true, true>(a, b, f);
  }

  template <bool Filtered, bool UsesB, class F>
  TILEWELD_DEVICE void for_each_run_of(const operand<T>& a, const operand<T>& b, const F& f) const {
    using elements = run_pair<1, Filtered, UsesB>;
    using vectors = run_pair<vector, Filtered, UsesB>;
    if (x_.vectors) {
      const bool has_ragged = static_cast<unsigned>(shift_ | row_.length) % vector != 0 && rank_ < 2 * vector;
      in_batches<Filtered ? filtered_runs : Runs>(vectors(a, b, row_, position(map_.points)), f);
      const int index = has_ragged ? ragged_index() : -1;
      if (index < 0) return;
      const elements ragged(a, b, row_, row_.length);
      typename elements::fetched raw;
      ragged.fetch(raw, position(index));
      f(ragged, index, position(index), raw);
    } else {
      in_batches<Filtered ? 2 * filtered_runs : element_runs>(elements(a, b, row_, position(map_.points)), f);
    }
  }

  /// This thread's element of the run that the row's start cuts, or of the one that its end does. Negative for none.
  TILEWELD_DEVICE int ragged_index() const {
    const bool at_end = rank_ >= vector;
    const unsigned cut = shift_ + (at_end ? row_.length : 0);
    const bool same_run_twice = at_end && shift_ != 0 && cut < vector;
    const int index = map_.index_of(static_cast<int>(cut - cut % vector + static_cast<unsigned>(rank_) % vector));
    return cut % vector != 0 && !same_run_twice && index < map_.points ? index : -1;
  }

  template <int Count, class Pair, class F>
  TILEWELD_DEVICE void in_batches(const Pair& runs, const F& f) const {
    const int step = team_ * Pair::width;
#pragma unroll 1
    for (int first = rank_ * Pair::width; first < map_.points; first += Count * step) {
      typename Pair::fetched raw[Count];
#pragma unroll
      for (int run = 0; run < Count; ++run) runs.fetch(raw[run], position(first + run * step));
#pragma unroll
      for (int run = 0; run < Count; ++run) {
        const int index = first + run * step;
        if (index >= map_.points) return;
        f(runs, index, position(index), raw[run]);
      }
    }
  }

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
  int shift_ = 0;  // of the row against the tile
};

template <int Runs, class T, class Layout, class Map>
TILEWELD_DEVICE auto mover_for(const launched_call<T>& x, const row_place& row, Layout shared, Map map, int rank,
                               int team) {
  return row_mover<T, Runs, Layout, Map>(x, row, shared, map, rank, team);
}

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
