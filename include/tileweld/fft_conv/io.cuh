// The two ends of every fused kernel: from a row to floats in shared memory, and back.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/fft_conv/runs.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

inline constexpr int sector_bytes = 32;

/// A team of threads asks L2 for the whole 16-byte units of a range.
TILEWELD_DEVICE void prefetch_bytes(const void* from, int bytes, int rank, int team) {
  const auto skipped = static_cast<int>(-reinterpret_cast<std::uintptr_t>(from) % tile::vector_bytes);
  const char* start = static_cast<const char*>(from) + skipped;
  bytes = (bytes - skipped) & -tile::vector_bytes;
  if constexpr (arch::has_sm90a) {
    if (rank == 0 && bytes > 0) arch::bulk_prefetch_to_l2(start, bytes);
  } else {
    for (int at = rank * sector_bytes; at < bytes; at += team * sector_bytes) arch::prefetch_to_l2(start + at);
  }
}

/// Which positions of a row a tile holds: index i is position offset + i / columns * stride + i % columns.
struct tile_map {
  int offset = 0;
  int column_bits = 30;
  int stride = 0;
  int end = 1 << 30;  // positions from here on are not needed

  TILEWELD_DEVICE int distance(unsigned index) const {
    return static_cast<int>(stride == 0 ? index : (index >> column_bits) * stride + (index & ((1U << column_bits) - 1)));
  }
};

/// A team of threads moving one row's tile, which lies in shared memory as lines of 32 floats, `Pitch` floats apart.
/// Thread `rank` takes every `team`-th run. `team` is a multiple of 8, and of the tile's columns if it has a stride.
template <class T, int Pitch>
struct row_mover {
  const launched_call<T>& x;
  row_place row;
  tile_map map;
  float* shared;
  int rank;
  int team;

  /// Fills `Count` floats a thread, `Batch` at a time, with value times pre_gate.
  template <int Count = line_points, int Batch = Count>
  TILEWELD_DEVICE void load() const {
    for_each_batch<Count, Batch>([&](const auto& runs, const auto& slot) {
      const auto value = runs.fetch(x.value);
      const auto gate = runs.fetch(x.pre_gate);
      typename std::decay_t<decltype(runs)>::values w;
      runs.evaluate(x.value, value, [&](int run, int i, float factor) { w[run][i] = factor; });
      if (x.pre_gate.present()) runs.evaluate(x.pre_gate, gate, [&](int run, int i, float factor) { w[run][i] *= factor; });
      if (x.value.filter.taps != nullptr || x.pre_gate.filter.taps != nullptr) runs.clear_outside(w);
      runs.for_each_run([&](int run) { tile::store_vector(slot(run), w[run]); });
    });
  }

  /// Writes 32 floats a thread to y, times the post gates.
  template <bool Streaming = false>
  TILEWELD_DEVICE void store() const {
    for_each_batch<line_points, line_points>([&](const auto& runs, const auto& slot) {
      auto gate = runs.fetch(x.post_gate);
      typename std::decay_t<decltype(runs)>::values y;
      runs.for_each_run([&](int run) { tile::load_vector(y[run], slot(run)); });
      const auto multiply = [&](int run, int i, float factor) { y[run][i] *= factor; };
      if (x.post_gate.present()) runs.evaluate(x.post_gate, gate, multiply);
      if (x.second_post_gate.present()) runs.evaluate(x.second_post_gate, runs.fetch(x.second_post_gate), multiply);
      if (row.length < row.extent) runs.clear_outside(y);
      runs.template write<Streaming>(x.y, y);
    });
  }

  TILEWELD_DEVICE void prefetch_inputs() const {
    prefetch(x.value);
    prefetch(x.pre_gate);
  }
  TILEWELD_DEVICE void prefetch_post_gates() const {
    prefetch(x.post_gate);
    prefetch(x.second_post_gate);
  }

 private:
  static constexpr int element_batch = 8;

  /// Asks L2 for the tile's part of an operand.
  TILEWELD_DEVICE void prefetch(const operand<T>& source) const {
    constexpr int sector = sector_bytes / sizeof(T);
    if (!source.present() || source.data.stride(2) != 1) return;
    if (arch::has_sm90a && map.stride == 0 && rank != 0) return;
    const T* start = row.start(source.data);
    if (map.stride == 0) {
      const int count = least(row.length - map.offset, team * line_points);
      return prefetch_bytes(start + map.offset, count * static_cast<int>(sizeof(T)), rank, team);
    }
#pragma unroll
    for (int run = 0; run < line_points / sector; ++run) {
      const int t = map.offset + map.distance((rank + run * team) * sector);
      if (t < row.length) arch::prefetch_to_l2(start + t);
    }
  }

  template <int Width, int Count, int Batch, class F>
  TILEWELD_DEVICE void for_each_batch_of(const F& f) const {
    const auto shift = static_cast<int>(reinterpret_cast<std::uintptr_t>(row.start(x.y)) / sizeof(T) % Width);
    const auto address = [](unsigned i) { return i / line_points * Pitch + i % line_points; };
#pragma unroll 1
    for (int done = 0; done < Count; done += Batch) {
      const unsigned index = rank * Width + done * team;
      const thread_runs<T, Width, Batch / Width> runs(row, map.offset + map.distance(index) - shift, map.distance(team * Width), map.end);
      // Vectors advance by whole lines.
      f(runs, [&](int run) { return shared + (Width > 1 ? address(index) + run * (team * Width / line_points * Pitch) : address(index + run * team)); });
    }
  }

  template <int Count, int Batch, class F>
  TILEWELD_DEVICE void for_each_batch(const F& f) const {
    x.vectors ? for_each_batch_of<tile::vector_length<T>, Count, Batch>(f) : for_each_batch_of<1, Count, element_batch>(f);
  }
};

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
