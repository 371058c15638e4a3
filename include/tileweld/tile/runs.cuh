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

template <int Length>
class run_grid {
 public:
  /// Each extent is at most 2^30. Where some tensor's rows are closer than its columns, a warp takes 16 rows of two
  /// runs: whole sectors either way.
  run_grid(index_t outer, index_t rows, index_t columns, const device_facts& device, bool rows_are_closer = false)
      : outer_(static_cast<int>(outer)),
        rows_(static_cast<int>(rows)),
        columns_(static_cast<int>(columns)),
        rows_are_closer_(rows_are_closer) {
    while (across_ < (rows_are_closer ? 2 : warp_size) && across_ * Length < columns) across_ *= 2;
    bands_of_outer_ = greatest(ceil_div(rows_, run_threads / across_), 1);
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

  TILEWELD_DEVICE int column() const { return static_cast<int>(blockIdx.x * across_ + threadIdx.x % across_) * Length; }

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
    if (column() >= columns_) return;
    const int own_row = static_cast<int>(threadIdx.x) / across_;
    const int band_rows = run_threads / across_;
    const int outer_step = static_cast<int>(gridDim.y) / bands_of_outer_;
    const int band_step = static_cast<int>(gridDim.y) % bands_of_outer_;
    int band = static_cast<int>(blockIdx.y) % bands_of_outer_;
    for (int next = static_cast<int>(blockIdx.y) / bands_of_outer_; next < outer_;) {
      const int outer = next;
      const int row = band * band_rows + own_row;
      next += outer_step;
      band += band_step;
      if (band >= bands_of_outer_) band -= bands_of_outer_, ++next;
      if (Length > vector_length<float> && !rows_are_closer_ && next < outer_)
        prefetch(next, band * band_rows + own_row);
      if (row < rows_) body(outer, row);
    }
  }

  /// By the whole block: adds up its threads' sums in a fixed order, into `to(blockIdx.y, which, column)`.
  template <class Real>
  TILEWELD_DEVICE void store_sums(const view<Real, 3>& to, int which, const Real (&own)[Length]) const {
    __shared__ Real all[Length][run_threads + 1];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Length; ++i) all[i][threadIdx.x] = own[i];
    __syncthreads();
    const int thread = static_cast<int>(threadIdx.x);
    const int at = static_cast<int>(blockIdx.x) * across_ * Length + thread;
    if (thread >= across_ * Length || at >= columns_) return;
    Real total = 0;
    for (int from = thread / Length; from < run_threads; from += across_) total += all[thread % Length][from];
    to(blockIdx.y, which, at) = total;
  }

 private:
  int outer_;
  int rows_;
  int columns_;
  bool rows_are_closer_;
  int across_ = 1;  // threads of a block along the columns
  int bands_of_outer_;
  int blocks_down_;
};

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
