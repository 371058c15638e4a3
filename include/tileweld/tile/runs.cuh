// Elementwise kernels over [outer, rows, columns] tensors of any strides, with sums down the columns.
//
// A thread keeps to one run of neighbouring columns, so it holds their constants and sums in registers, and its block
// takes every gridDim.y-th band of rows.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/core/index.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/core/view.cuh>
#include <tileweld/tile/fetched.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

inline constexpr int run_threads = 256;
inline constexpr launch_shape run_launch{run_threads, 0, launch_mode::overlapped};

/// A tensor whose last axis is read or written in runs: by one instruction, where its strides allow.
template <class T, int Length>
class run_access {
  using element = std::remove_const_t<T>;
  using real = sum_t<element>;

 public:
  using fetched = fetched_vector<element, Length>;

  run_access() = default;

  template <class U>
  run_access(const view<U, 3>& tensor) : run_access(tensor.broadcast(0)) {}

  /// With one more axis in front, whose position `entry` picks.
  template <class U>
  run_access(const view<U, 4>& tensor)
      : tensor_(tensor.data(), {tensor.extent(1), tensor.extent(2), tensor.extent(3)},
                {tensor.stride(1), tensor.stride(2), tensor.stride(3)}),
        entry_stride_(tensor.stride(0)),
        whole_columns_(tensor.present() && tensor.stride(3) == 1 &&
                               (tensor.stride(0) | tensor.stride(1) | tensor.stride(2)) % Length == 0 &&
                               is_aligned(tensor.data(), sizeof(fetched))
                           ? static_cast<int>(tensor.extent(3)) / Length * Length
                           : 0) {}

  TILEWELD_DEVICE run_access entry(int position) const {
    run_access other = *this;
    other.start_ = position * entry_stride_;
    return other;
  }

  TILEWELD_HOST_DEVICE bool present() const { return tensor_.data() != nullptr; }
  TILEWELD_HOST_DEVICE index_t extent(int axis) const { return tensor_.extent(axis); }

  /// Zeros past the last column, and where the tensor is absent or the run not `wanted`.
  TILEWELD_DEVICE fetched fetch(int outer, int row, int column, bool wanted = true) const {
    const T* from = tensor_.data() + start_ + tensor_.offset(outer, row, column);
    fetched run{};
    if (wanted && is_whole(column)) run = fetched::from(from);
    if (!wanted || is_whole(column) || !present()) return run;
    element items[Length] = {};
#pragma unroll
    for (int i = 0; i < Length; ++i) {
      if (column + i < extent(2)) items[i] = from[i * tensor_.stride(2)];
    }
    memcpy(&run, items, sizeof run);
    return run;
  }

  /// Into L2.
  TILEWELD_DEVICE void prefetch(int outer, int row, int column) const {
    if (is_whole(column) && is_inside(row, static_cast<int>(extent(1))))
      arch::prefetch_to_l2(tensor_.data() + start_ + tensor_.offset(outer, row, column));
  }

  TILEWELD_DEVICE void store(int outer, int row, int column, const real (&values)[Length]) const {
    if (!present()) return;
    T* to = tensor_.data() + start_ + tensor_.offset(outer, row, column);
    if (is_whole(column)) return store_vector(to, values);
#pragma unroll
    for (int i = 0; i < Length; ++i) {
      if (column + i < extent(2)) to[i * tensor_.stride(2)] = convert<T>(values[i]);
    }
  }

 private:
  TILEWELD_DEVICE bool is_whole(int column) const { return column < whole_columns_; }

  view<T, 3> tensor_;
  index_t entry_stride_ = 0;
  index_t start_ = 0;
  int whole_columns_ = 0;  // that move as vectors
};

/// The most blocks down a grid, and so the most partial sums of a column.
inline int most_bands(const device_facts& device) { return 4 * device.multiprocessors; }

/// Which of a kernel's tensors have rows that are closer than their columns. Stores that leave part of a sector cost
/// far more than such loads, so a warp's shape follows what is written.
enum class close_rows {
  none,
  read,     // a warp takes 16 rows of two runs
  written,  // or 32 rows of one
};

/// A thread takes `Depth` rows of each band. With one, threads keep their own order, and all close rows count as read.
template <int Length, int Depth = 1>
class run_grid {
 public:
  /// Each extent is at most 2^30.
  run_grid(index_t outer, index_t rows, index_t columns, const device_facts& device,
           close_rows close = close_rows::none)
      : outer_(static_cast<int>(outer)),
        rows_(static_cast<int>(rows)),
        columns_(static_cast<int>(columns)),
        rows_are_closer_(close != close_rows::none) {
    constexpr int line_runs = Depth == 1 ? 2 : 8;
    while (across_ < (rows_are_closer_ ? line_runs : warp_size) && across_ * Length < columns)
      across_ *= 2, ++across_bits_;
    warp_bits_ = rows_are_closer_ ? least(across_bits_, close == close_rows::read ? 1 : 0) : across_bits_;
    bands_of_outer_ = greatest(ceil_div(rows_, Depth * run_threads / across_), 1);
    const int blocks_across = ceil_div(columns_, across_ * Length);
    blocks_down_ = static_cast<int>(
        clamped<index_t>(most_bands(device) / blocks_across, 1, greatest<index_t>(outer * bands_of_outer_, 1)));
  }

  grid_size size() const { return {ceil_div(columns_, across_ * Length), blocks_down_}; }

  /// Of sums that have room for `most_bands`, those that this grid writes.
  template <class Real>
  view<Real, 3> used(const view<Real, 3>& sums) const {
    return sums.slice(0, 0, blocks_down_);
  }

  /// The threads of a block along the columns, a power of two.
  TILEWELD_DEVICE int across() const { return across_; }

  /// The thread's row in its block times `across()`, plus its run.
  TILEWELD_DEVICE int position() const {
    return Depth == 1 ? static_cast<int>(threadIdx.x) : (own_row() << across_bits_) + own_run();
  }

  TILEWELD_DEVICE int column() const { return (static_cast<int>(blockIdx.x) * across_ + own_run()) * Length; }

  /// `from[column]` for the thread's columns, and 0 past the last.
  template <class Real>
  TILEWELD_DEVICE void load_constants(Real (&values)[Length], const Real* from) const {
#pragma unroll
    for (int i = 0; i < Length; ++i) values[i] = column() + i < columns_ ? from[column() + i] : 0;
  }

  /// Calls `body(outer, row)` for each of the thread's rows.
  template <class Body>
  TILEWELD_DEVICE void for_each_row(const Body& body) const {
    for_each_row([](int /*outer*/, int /*row*/) {}, body);
  }

  /// And `prefetch(outer, row)` a row ahead, where runs are long: too few of those threads fit to hide the wait. Where
  /// rows are closer, it costs more than it saves.
  template <class Prefetch, class Body>
  TILEWELD_DEVICE void for_each_row(const Prefetch& prefetch, const Body& body) const {
    static_assert(Depth == 1);
    for_each_band([&](int outer, int row, int next, int next_row) {
      if (Length > vector_length<float> && !rows_are_closer_ && next < outer_) prefetch(next, next_row);
      if (row < rows_) body(outer, row);
    });
  }

  /// Calls `fetch(outer, row)` for `Batch` of the thread's rows, and then `body(outer, row, what that gave)` for each.
  template <int Batch, class Fetch, class Body>
  TILEWELD_DEVICE void for_each_batch(const Fetch& fetch, const Body& body) const {
    static_assert(Depth % Batch == 0);
    const int step = run_threads >> across_bits_;
    for_each_band([&](int outer, int row, int /*next*/, int /*next_row*/) {
#pragma unroll 1
      for (int done = 0; done < Depth && row < rows_; done += Batch, row += Batch * step) {
        decltype(fetch(outer, row)) fetched[Batch];
#pragma unroll
        for (int i = 0; i < Batch; ++i) fetched[i] = fetch(outer, least(row + i * step, rows_ - 1));
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
          if (row + i * step < rows_) body(outer, row + i * step, fetched[i]);
        }
      }
    });
  }

  /// By the whole block: adds up its threads' sums in a fixed order, into `to(blockIdx.y, which, column)`.
  template <class Real>
  TILEWELD_DEVICE void store_sums(const view<Real, 3>& to, int which, const Real (&own)[Length]) const {
    __shared__ Real all[Length][run_threads + 1];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Length; ++i) all[i][position()] = own[i];
    __syncthreads();
    const int thread = static_cast<int>(threadIdx.x);
    const int at = static_cast<int>(blockIdx.x) * across_ * Length + thread;
    if (thread >= across_ * Length || at >= columns_) return;
    Real total = 0;
    for (int from = thread / Length; from < run_threads; from += across_) total += all[thread % Length][from];
    to(blockIdx.y, which, at) = total;
  }

 private:
  // A thread's number has these bits, from the lowest: its run in the warp, its row there, the warp's runs, its rows.
  TILEWELD_DEVICE int own_run() const {
    const auto thread = static_cast<int>(threadIdx.x);
    return Depth == 1 ? static_cast<int>(threadIdx.x % across_)
                      : ((thread & ((1 << warp_bits_) - 1)) + (thread / warp_size << warp_bits_)) & (across_ - 1);
  }

  TILEWELD_DEVICE int own_row() const {
    const auto thread = static_cast<int>(threadIdx.x);
    return Depth == 1
               ? thread / across_
               : ((thread / warp_size >> (across_bits_ - warp_bits_)) * warp_size + thread % warp_size) >> warp_bits_;
  }

  /// Calls `body` with the thread's first row in each of its bands, and in the one after.
  template <class Body>
  TILEWELD_DEVICE void for_each_band(const Body& body) const {
    if (column() >= columns_) return;
    const int first_row = own_row();
    const int band_rows = Depth * run_threads / across_;
    const int outer_step = static_cast<int>(gridDim.y) / bands_of_outer_;
    const int band_step = static_cast<int>(gridDim.y) % bands_of_outer_;
    int band = static_cast<int>(blockIdx.y) % bands_of_outer_;
    for (int next = static_cast<int>(blockIdx.y) / bands_of_outer_; next < outer_;) {
      const int outer = next;
      const int row = band * band_rows + first_row;
      next += outer_step;
      band += band_step;
      if (band >= bands_of_outer_) band -= bands_of_outer_, ++next;
      body(outer, row, next, band * band_rows + first_row);
    }
  }

  int outer_;
  int rows_;
  int columns_;
  bool rows_are_closer_;
  int across_ = 1;  // threads of a block along the columns
  int across_bits_ = 0;
  int warp_bits_;  // of a warp's
  int bands_of_outer_;
  int blocks_down_;
};

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
