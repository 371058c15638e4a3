// Filters of up to 128 taps, on rows that a warp cannot take alone: short ones, and those whose channels are
// neighbours.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/fft_conv/kernels/runs.cuh>
#include <tileweld/fft_conv/kernels/taps.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int bundle_warps = 4;
inline constexpr int bundle_points = bundle_warps * line_points;

/// A bundle is 32 rows, and a tile is `bundle_points` outputs of each.
struct bundle_work {
  direct_reach reach;
  divisor channels;
  divisor fastest;  // the count of whichever neighbouring blocks differ in: bundles if `is_across`, or else tiles
  bool is_across;   // whether neighbouring channels are closer in memory than neighbouring positions
  int early;        // how far before its row the first tile starts, in whole steps

  TILEWELD_HOST_DEVICE int points() const { return reach.before + bundle_points + reach.after; }
  /// Eight rows' 16 bytes fall in different banks.
  TILEWELD_HOST_DEVICE int pitch() const { return points() + quad_floats; }
  int shared_bytes() const { return (warp_size * pitch() + max_tap_batch) * static_cast<int>(sizeof(float)); }
};

/// One tile. Its inputs wait in shared memory, where the outputs then replace them.
template <class T>
class bundle_tile {
  static constexpr int run = direct_reach::step;
  static constexpr int runs_step = bundle_warps * run;
  static constexpr int warp_rows = warp_size / bundle_warps;
  using reader = gathering_reader<T, run>;

 public:
  TILEWELD_DEVICE bundle_tile(const launched_call<T>& x, const bundle_work& work) : x_(x), work_(work) {
    const unsigned fast = work.fastest.remainder(blockIdx.x);
    const unsigned slow = work.fastest.quotient(blockIdx.x);
    first_row_ = (work.is_across ? fast : slow) * warp_size;
    start_ = static_cast<int>(work.is_across ? slow : fast) * bundle_points - work.early;
  }

  TILEWELD_DEVICE void load() const {
    const int origin = start_ - work_.reach.before;
    if (x_.plain_inputs) return load_along(origin);
    const row_place row = place_of(moved_row());
    if (work_.is_across) prefetch(row);
    const auto ones = [](float (&w)[run], const float* /*at*/) {
#pragma unroll
      for (float& each : w) each = 1;
    };
    multiply_runs(x_.value, x_.pre_gate, row, origin, work_.points(), ones,
                  [](float* at, int /*t*/, const float (&w)[run]) { tile::store_vector(at, w); });
  }

  /// A lane takes a row, and a warp one line of each. Taps that meet only the zeros around the rows are left out.
  TILEWELD_DEVICE void convolve(const filter_bank<float>& tables) const {
    const row_place row = place_of(arch::lane_index());
    const int first = arch::warp_index() * line_points;
    float* line = shared_row(arch::lane_index()) + first;
    direct_reach reach = work_.reach;
    const int row_start = reach.before - start_ - first;
    reach.first = greatest(reach.first, ((row_start - line_points) & -max_tap_batch) + 1);
    reach.last = start_ + first < x_.length() ? least(reach.last, row_start + x_.length()) : 0;
    float sums[line_points] = {};
    add_filter<max_tap_batch>(sums, tables.of(row) + direct_reach::margin, reach, tables.skip_of(row),
                              [&](auto& inputs, int c) { tile::load_vector(inputs, line + c); });
    __syncthreads();
    tile::store_vector(line, sums);
  }

  TILEWELD_DEVICE void store() const {
    if (!x_.plain_gates) multiply_by_gates();
    if (x_.y.stride(2) == 1) store_along();
  }

 private:
  /// Dense rows stay in the tile. Others are written.
  TILEWELD_DEVICE void multiply_by_gates() const {
    const row_place row = place_of(moved_row());
    const bool is_dense = x_.y.stride(2) == 1;
    const auto sums = [](float (&y)[run], const float* at) { tile::load_vector(y, at); };
    multiply_runs(x_.post_gate, x_.second_post_gate, row, start_, bundle_points, sums,
                  [&](float* at, int t, const float (&y)[run]) {
                    if (is_dense) return tile::store_vector(at, y);
                    char* to = reinterpret_cast<char*>(row.start(x_.y));
                    const auto stride = static_cast<int>(x_.y.stride(2) * sizeof(T));
#pragma unroll
                    for (int i = 0; i < run; ++i) {
                      T* element = reinterpret_cast<T*>(to + static_cast<index_t>(t + i) * stride);
                      if (is_inside(t + i, row.extent)) *element = convert<T>(y[i]);
                    }
                  });
    if (is_dense) __syncthreads();
  }

  /// Across rows, a position's elements are neighbours, so a thread asks for one position's.
  TILEWELD_DEVICE void prefetch(const row_place& row) const {
    const int t = start_ + static_cast<int>(threadIdx.x);
    if (!is_inside(t, row.length)) return;
    for (const operand<T>* each : {&x_.value, &x_.pre_gate, &x_.post_gate}) {
      if (each->present()) arch::prefetch_to_l2(&each->data(row.sample, row.channel, t));
    }
  }

  TILEWELD_DEVICE float* shared_row(int row) const { return arch::dynamic_shared<float>() + row * work_.pitch(); }

  TILEWELD_DEVICE row_place place_of(int row) const {
    const unsigned number = first_row_ + row;
    if (!work_.is_across || number >= x_.row_count) return {x_, number};
    return {x_, work_.channels.remainder(number) * x_.batch.value() + work_.channels.quotient(number)};
  }

  // Four threads move a row. A warp's are neighbours in memory, one way or the other.
  TILEWELD_DEVICE int moved_row() const { return work_.is_across ? arch::lane_index() : threadIdx.x / bundle_warps; }
  TILEWELD_DEVICE int rank_in_row() const { return work_.is_across ? arch::warp_index() : threadIdx.x % bundle_warps; }

  /// For the thread's runs among `points` positions from `origin` on: `start(values, place in the tile)`, times both
  /// operands, with zeros outside the row, and then `finish(place, position, values)`.
  template <class Start, class Finish>
  TILEWELD_DEVICE void multiply_runs(const operand<T>& first, const operand<T>& second, const row_place& row,
                                     int origin, int points, const Start& start, const Finish& finish) const {
    const reader readers[] = {{first, row}, {second, row}};
    // One run at a time: the code for two would overflow the instruction cache.
#pragma unroll 1
    for (int index = rank_in_row() * run; index < points; index += runs_step) {
      const int t = origin + index;
      float* at = shared_row(moved_row()) + index;
      float values[run] = {};
      if (is_inside(t, row.length)) {
        typename reader::fetched raw[2] = {};
        readers[0].fetch(raw[0], t);
        readers[1].fetch(raw[1], t);
        start(values, at);
        readers[0].multiply(values, raw[0], t);
        readers[1].multiply(values, raw[1], t);
        if (t + run > row.length) {
#pragma unroll
          for (int k = 0; k < run; ++k) values[k] = t + k < row.length ? values[k] : 0;
        }
      }
      finish(at, t, values);
    }
  }

  // Along dense rows, a warp takes its `warp_rows` one by one, a line to a request. Lane i finds row i for all lanes.
  using elements = run_reader<T, 1, false>;
  using fetched_lines = std::uint32_t[warp_rows][bundle_warps];

  template <class Item>
  TILEWELD_DEVICE static Item* from_lane(Item* address, int lane) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle moves only numbers.
    return held(reinterpret_cast<Item*>(__shfl_sync(all_lanes, reinterpret_cast<std::uintptr_t>(address), lane)));
  }

  /// A tile's worth of positions, the lane's from `t` on. They are zeros outside the rows.
  TILEWELD_DEVICE static void fetch_along(fetched_lines& raw, const operand<T>& source, const row_place& own, int t) {
    const auto* start = reinterpret_cast<const typename elements::bits*>(own.start(source.data));
#pragma unroll
    for (int i = 0; i < warp_rows; ++i) {
      const auto* from = from_lane(start, i) + t;
      const int length = __shfl_sync(all_lanes, own.length, i);
#pragma unroll
      for (int k = 0; k < bundle_warps; ++k)
        raw[i][k] = is_inside(t + k * line_points, length) ? __ldcs(from + k * line_points) : 0U;
    }
  }

  TILEWELD_DEVICE void load_along(int origin) const {
    const int lane = arch::lane_index();
    const int warp = arch::warp_index();
    const row_place own = place_of(warp * warp_rows + lane % warp_rows);
    const float zeros[quad_floats] = {};
#pragma unroll 1
    for (int at = warp * quad_floats; at < work_.points(); at += bundle_warps * quad_floats) {
      if (!is_inside(origin + at, round_up(x_.length(), bundle_points)))
        tile::store_vector(shared_row(lane) + at, zeros);
    }
    const int end = least(origin + work_.points(), round_up(x_.length(), bundle_points));
#pragma unroll 1
    for (int first = greatest(origin, 0); first < end; first += bundle_points) {
      const int t = first + lane;
      fetched_lines values;
      fetched_lines gates;
      float w[warp_rows][bundle_warps];
      fetch_along(values, x_.value, own, t);
      if (x_.pre_gate.present()) fetch_along(gates, x_.pre_gate, own, t);
      for_each_line([&](int i, int k) { w[i][k] = elements::widen(values[i][k]); });
      if (x_.pre_gate.present()) for_each_line([&](int i, int k) { w[i][k] *= elements::widen(gates[i][k]); });
      for_each_line([&](int i, int k) {
        if (t + k * line_points < end) shared_row(warp * warp_rows + i)[t - origin + k * line_points] = w[i][k];
      });
    }
  }

  TILEWELD_DEVICE void store_along() const {
    const int lane = arch::lane_index();
    const int warp = arch::warp_index();
    const row_place own = place_of(warp * warp_rows + lane % warp_rows);
    const int t = start_ + lane;
    float y[warp_rows][bundle_warps];
    for_each_line([&](int i, int k) { y[i][k] = shared_row(warp * warp_rows + i)[lane + k * line_points]; });
    if (x_.plain_gates && x_.post_gate.present()) {
      fetched_lines gates;
      fetch_along(gates, x_.post_gate, own, t);
      for_each_line([&](int i, int k) { y[i][k] *= elements::widen(gates[i][k]); });
    }
    T* const start = own.start(x_.y);
#pragma unroll
    for (int i = 0; i < warp_rows; ++i) {
      T* to = from_lane(start, i) + t;
      const int length = __shfl_sync(all_lanes, own.length, i);
      const int extent = __shfl_sync(all_lanes, own.extent, i);
#pragma unroll
      for (int k = 0; k < bundle_points; k += line_points) {
        if (is_inside(t + k, extent)) to[k] = convert<T>(t + k < length ? y[i][k / line_points] : 0.0F);
      }
    }
  }

  template <class F>
  TILEWELD_DEVICE static void for_each_line(const F& f) {
#pragma unroll
    for (int i = 0; i < warp_rows * bundle_warps; ++i) f(i / bundle_warps, i % bundle_warps);
  }

  const launched_call<T>& x_;
  const bundle_work& work_;
  unsigned first_row_;
  int start_;
};

template <class T>
__global__ void __launch_bounds__(bundle_warps* warp_size, 4)
    bundle_kernel(const __grid_constant__ launched_call<T> x, const __grid_constant__ filter_bank<float> tables,
                  const __grid_constant__ bundle_work work) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const bundle_tile<T> own(x, work);
    own.load();
    __syncthreads();
    own.convolve(tables);
    __syncthreads();
    own.store();
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
