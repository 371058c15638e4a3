// The two ends of every fused kernel: from a row to floats in shared memory, and back.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/fft_conv/kernels/maps.cuh>
#include <tileweld/fft_conv/kernels/runs.cuh>
#include <tileweld/fft_conv/kernels/shifted.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// How many runs a thread has in flight. With short filters each brings its neighbours, and the taps take registers.
template <int Plain, int Elements, int Filtered, int Granule = 1, bool FillsLines = true>
struct in_flight {
  static constexpr int plain = Plain;
  static constexpr int elements = Elements;  // of plain operands off their alignment; 0 for shifted vectors
  static constexpr int filtered = Filtered;
  static constexpr int granule = Granule;          // a tile ends only after so many of each thread's elements
  static constexpr bool fills_lines = FillsLines;  // with one vector from each of the team's threads
};

/// A team of threads moving one row's tile, whose float `i` is at `shared.real(i)`.
/// Thread `rank` takes every `team`-th run. A team that takes elements is a multiple of a vector's length.
///
/// A position has the same place in the tile wherever the row lies in memory, so equal rows are rounded alike. Plain
/// operands off their alignment therefore go element by element. That costs too much with short filters, in teams that
/// share a warp, and beside the transform in fp16. There vectors are aligned in memory, and so come `shift` floats
/// early in the tile. Those that an end of the row or of a strip of the tile cuts are ragged, and are left to a thread
/// for each element.
///
///   a strip, with a shift of 3     | e | v v v v | v v v v | v v v v | e e e |
template <class T, class InFlight, class Layout, class Map>
class row_mover {
  static constexpr int vector = tile::vector_length<T>;
  static constexpr bool takes_elements = InFlight::elements > 0;

 public:
  static constexpr int plain_runs = InFlight::plain;

  TILEWELD_DEVICE row_mover(const launched_call<T>& x, const row_place& row, Layout shared, Map map, int rank, int team)
      : x_(x),
        row_(row),
        shared_(shared),
        map_(map),
        rank_(rank),
        team_(team),
        shift_(shift_at(x, row, 0) - map.early()) {}

  TILEWELD_DEVICE const row_place& row() const { return row_; }
  TILEWELD_DEVICE const Layout& shared() const { return shared_; }
  TILEWELD_DEVICE const Map& map() const { return map_; }
  TILEWELD_DEVICE int rank() const { return rank_; }
  TILEWELD_DEVICE int team() const { return team_; }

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
    const auto load_plain_run = [&](const auto& runs, auto place, int t, const auto& raw) {
      float w[std::decay_t<decltype(runs)>::width];
      evaluate(w, runs, t, raw);  // outside the row, of zeros
      write_run(shared_, place, w);
    };
    if (x_.plain_inputs && (takes_elements || x_.vectors)) {
      for_each_plain_run<true>(x_.value, x_.pre_gate, true, load_plain_run);
    } else {
      for_each_run(x_.value, x_.pre_gate, 0, load_run);
    }
    return amax;
  }

  /// Adds `weight` times what `load` brings.
  TILEWELD_DEVICE void add_inputs(float weight) const {
    const auto add = [&](auto& y, const auto& runs, int t, const auto& raw) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      float w[width];
      runs.evaluate_product(w, raw, t);
#pragma unroll
      for (int i = 0; i < width; ++i) y[i] = fmaf(weight, w[i], y[i]);
    };
    const auto add_run = [&](const auto& runs, int index, int t, const auto& raw) {
      if (!runs.is_whole(t)) return;
      float y[std::decay_t<decltype(runs)>::width];
      read_shifted(y, shared_, index, shift_);
      add(y, runs, t, raw);
      write_shifted(shared_, index, shift_, y);
    };
    const auto add_plain_run = [&](const auto& runs, auto place, int t, const auto& raw) {
      float y[std::decay_t<decltype(runs)>::width];
      read_run(y, shared_, place);
      add(y, runs, t, raw);
      write_run(shared_, place, y);
    };
    if (x_.plain_inputs && (takes_elements || x_.vectors)) {
      for_each_plain_run<true>(x_.value, x_.pre_gate, true, add_plain_run);
    } else {
      for_each_run(x_.value, x_.pre_gate, 0, add_run);
    }
  }

  /// Writes the tile to y, times the post gates.
  template <bool Streaming = false>
  TILEWELD_DEVICE void store() const {
    T* start = held(row_.start(x_.y));
    const auto store_run = [&](const auto& runs, int index, int t, const auto& raw) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      float y[width] = {};
      const auto to = [&] { return row_.start(x_.y) + (width > 1 ? t : static_cast<unsigned>(t) * x_.y.stride(2)); };
      if (runs.is_whole(t)) {
        read_shifted(y, shared_, index, shift_);
        runs.a.multiply(y, raw[0], t);
        runs.multiply_by_b(y, raw[1], t);
        write<Streaming>(to(), y);
      } else if (t >= row_.length && t + width <= row_.extent) {
        write<Streaming>(to(), y);
      }
    };
    const auto store_plain_run = [&](const auto& runs, auto place, int t, const auto& raw) {
      constexpr int width = std::decay_t<decltype(runs)>::width;
      float y[width];
      read_run(y, shared_, place);
      runs.a.multiply(y, raw[0], t);
      if (width == 1 && t >= row_.length) y[0] = 0;
      if (width == 1 ? is_inside(t, row_.extent) : runs.is_whole(t)) write<Streaming>(start + t, y);
    };
    const bool is_full = row_.length == row_.extent;
    if (x_.plain_gates && (takes_elements || (x_.vectors && is_full))) {
      for_each_plain_run<false>(x_.post_gate, x_.second_post_gate, is_full, store_plain_run);
    } else {
      for_each_run(x_.post_gate, x_.second_post_gate, row_.extent, store_run);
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

  template <bool Streaming, int Width>
  TILEWELD_DEVICE static void write(T* to, const float (&y)[Width]) {
    if constexpr (Width == 1 && Streaming) {
      const T rounded = convert<T>(y[0]);
      std::conditional_t<is_16_bit<T>, T, __half2> bits;  // clang has no __stcs for float
      memcpy(static_cast<void*>(&bits), &rounded, sizeof bits);
      __stcs(reinterpret_cast<decltype(bits)*>(to), bits);
    } else if constexpr (Width == 1) {
      *to = convert<T>(y[0]);
    } else {
      uint4 rounded;
      tile::store_vector(reinterpret_cast<T*>(&rounded), y);
      arch::store_global<Streaming>(to, rounded);
    }
  }

 private:
  /// Calls f(runs, place, position, raw) for each of the thread's runs of plain operands, zeros outside the row.
  template <bool UsesB, class F>
  TILEWELD_DEVICE void for_each_plain_run(const operand<T>& a, const operand<T>& b, bool allows_vectors,
                                          const F& f) const {
    const int end = map_.position(map_.points);
    const run_pair<T, 1, false, UsesB> elements(a, b, row_, end);
    const run_pair<T, vector, false, UsesB> vectors(a, b, row_, end);
    if constexpr (takes_elements) {
      if (!allows_vectors || !x_.vectors || shift_ != 0 || cuts_start())
        return in_batches<InFlight::elements, false>(elements, f);
      // The vector that the row's end cuts comes as zeros, and then again as elements, in the same warp.
      const int cut = is_even(0) ? -1 : vector_cut_at(row_.length);
      const int index = cut + rank_ % vector;
      const bool takes_element = cut >= 0 && (cut / vector % team_ ^ rank_) < vector;
      typename decltype(elements)::fetched raw;
      if (takes_element) elements.fetch(raw, map_.position(index));
      in_batches<InFlight::plain, false>(vectors, f);
      if (cut < 0) return;
      __syncwarp();
      if (takes_element) f(elements, index, map_.position(index), raw);
    } else if (is_even(0)) {
      in_batches<InFlight::plain, false>(vectors, f);
    } else {
      if constexpr (Layout::is_linear && InFlight::fills_lines) {
        for_each_scattered_run(vectors, f);
      } else {
        in_batches<InFlight::plain, true>(run_pair<T, vector, false, UsesB>(a, b, row_, end - shift_),
                                          [&](const auto& runs, int index, int t, const auto& raw) {
                                            if (!is_cut(t)) f(runs, shifted_run{index, shift_}, t, raw);
                                          });
      }
      for_each_element<std::is_same_v<Map, column_map> ? 4 : 1>(elements, true, 0, f);
    }
  }

  /// The shifted vectors of a whole row that are not ragged, in one batch.
  template <class Pair, class F>
  TILEWELD_DEVICE void for_each_scattered_run(const Pair& vectors, const F& f) const {
    const int step = team_ * vector;
    const int first = rank_ * vector - shift_;
    typename Pair::fetched raw[InFlight::plain];
#pragma unroll
    for (int run = 0; run < InFlight::plain; ++run) vectors.fetch(raw[run], first + run * step);
    float* second[vector];  // the first may start before the tile
#pragma unroll
    for (int i = 0; i < vector; ++i) second[i] = shared_.real(first + step + i);
    const auto pitch = static_cast<int>(shared_.real(step) - shared_.real(0));
#pragma unroll
    for (int run = 0; run < InFlight::plain; ++run) {
      const int t = first + run * step;
      const bool is_ragged = (run == 0 && t < 0) || is_cut(t);
      if (!is_ragged) f(vectors, scattered_run<vector>{second, (run - 1) * pitch}, t, raw[run]);
    }
  }

  /// Whether the row ends inside the vector at position `t`.
  TILEWELD_DEVICE bool is_cut(int t) const { return is_inside(row_.length - 1 - t, vector - 1); }

  /// Whether the row is whole vectors with no shift, when it is cut at its length and at `cut`.
  TILEWELD_DEVICE bool is_even(int cut) const {
    return x_.vectors && static_cast<unsigned>(shift_ | map_.early() | row_.length | cut) % vector == 0;
  }

  /// Whether the row starts inside one of the vectors of an early tile.
  TILEWELD_DEVICE bool cuts_start() const { return map_.early() != 0 && map_.position(0) < 0; }

  /// Calls f(runs, index, position, raw) for each of the thread's runs of any operands.
  template <class F>
  TILEWELD_DEVICE void for_each_run(const operand<T>& a, const operand<T>& b, int cut, const F& f) const {
    const int end = map_.position(map_.points);
    if (x_.vectors) in_batches<InFlight::filtered, true>(run_pair<T, vector, true, true>(a, b, row_, end - shift_), f);
    if (is_even(cut) || (x_.vectors && shift_ == 0 && end <= row_.length && !cuts_start())) return;
    for_each_element<InFlight::filtered>(run_pair<T, 1, true, true>(a, b, row_, end), x_.vectors, cut, f);
  }

  template <int Count, bool Shifted, class Pair, class F>
  TILEWELD_DEVICE void in_batches(const Pair& runs, const F& f) const {
    const int step = team_ * Pair::width;
#pragma unroll 1
    for (int first = rank_ * Pair::width; first < map_.points; first += Count * step)
      batch<Count, Shifted, Pair::width == 1 ? InFlight::granule : 1>(runs, first, step, f);
  }

  /// Takes the runs at `first`, `first + step` and so on, as far as the tile goes.
  template <int Count, bool Shifted, int Granule = 1, class Pair, class F>
  TILEWELD_DEVICE void batch(const Pair& runs, int first, int step, const F& f) const {
    const auto position = [&](int index) { return map_.position(index) - (Shifted ? shift_ : 0); };
    typename Pair::fetched raw[Count];
#pragma unroll
    for (int run = 0; run < Count; ++run) runs.fetch(raw[run], position(first + run * step));
#pragma unroll
    for (int run = 0; run < Count; ++run) {
      const int index = first + run * step;
      if (run % Granule == 0 && index >= map_.points) return;
      if (!Shifted || !leaves_strip(index)) f(runs, index, position(index), raw[run]);
    }
  }

  /// All of the tile's, or only the ragged ones. Of those, a vector's worth of threads takes one job: a cut, or the
  /// ends of Count strips. Of a strip's first vector, the elements that lie before the strip stand for those at its
  /// end.
  template <int Count, class Pair, class F>
  TILEWELD_DEVICE void for_each_element(const Pair& elements, bool only_ragged, int cut, const F& f) const {
    const int cuts = cuts_start() && cut != 0 ? 3 : 2;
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
          const int index = vector_cut_at(job == 0 ? row_.length : (job == 1 ? cut : 0));
          const bool is_taken = job == 1 && vector_start(row_.length) != row_.length + shift_ &&
                                vector_start(row_.length) == vector_start(cut);
          if (index < 0 || is_taken) continue;
          first = index + offset;
          step = map_.points;
        }
      }
      batch<Count, false>(elements, first, step, f);
    }
  }

  TILEWELD_DEVICE int vector_start(int position) const {
    return ((position + shift_ + map_.early()) & -vector) - map_.early();
  }

  /// The index of the vector that holds the positions on both sides of a cut, if one within a strip does; or else -1.
  TILEWELD_DEVICE int vector_cut_at(int cut) const {
    const int start = vector_start(cut);
    const int index = map_.index_of(start);
    return start != cut + shift_ && is_inside(index, map_.points) && !leaves_strip(index) ? index : -1;
  }

  TILEWELD_DEVICE bool leaves_strip(int index) const { return map_.column(index) < shift_; }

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
  int shift_;
};

template <class InFlight, class T, class Layout, class Map>
TILEWELD_DEVICE auto mover_for(const launched_call<T>& x, const row_place& row, Layout shared, Map map, int rank,
                               int team) {
  return row_mover<T, InFlight, Layout, Map>(x, row, shared, map, rank, team);
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
