// Reductions over a whole warp or block, on CUB's collectives, with the result in every thread. Blocks have one axis.
// fragment.cuh has those over the few lanes that share a row of accumulators.
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/core/element.cuh>

// CUDA 12's CUB shadows its own names, which would fail a user's build under -Wshadow -Werror.
#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"
#endif
#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>
#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

inline constexpr int max_block_warps = 32;

/// NaN is passed over.
struct larger {
  TILEWELD_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class T>
TILEWELD_DEVICE cub::WarpReduce<T> warp_collective() {
  __shared__ typename cub::WarpReduce<T>::TempStorage storage[max_block_warps];
  return cub::WarpReduce<T>(storage[threadIdx.x / warp_size]);
}

/// The total is in the first lane alone.
template <class T>
TILEWELD_DEVICE T sum_to_first_lane(T own) {
  return warp_collective<T>().Sum(own);
}

template <class T>
TILEWELD_DEVICE T sum_by_warp(T own) {
  return __shfl_sync(all_lanes, sum_to_first_lane(own), 0);
}

TILEWELD_DEVICE float max_by_warp(float own) {
  return __shfl_sync(all_lanes, warp_collective<float>().Reduce(own, larger{}), 0);
}

/// A next call may follow at once: the collective's own barrier keeps it from overwriting `total` early.
template <int Threads, class T, class Operation>
TILEWELD_DEVICE T reduce_by_block(T own, Operation operation) {
  static_assert(Threads > warp_size);
  using collective = cub::BlockReduce<T, Threads>;
  __shared__ typename collective::TempStorage storage;
  __shared__ T total;
  own = collective(storage).Reduce(own, operation);
  if (threadIdx.x == 0) total = own;
  __syncthreads();
  return total;
}

template <int Threads, class T>
TILEWELD_DEVICE T sum_by_block(T own) {
  return reduce_by_block<Threads>(own, [](T a, T b) { return a + b; });
}

/// One thread's share of the largest `|value(i)|` for i below `count`.
template <class Index, class Value>
TILEWELD_DEVICE float strided_amax(int first, int step, Index count, const Value& value) {
  float amax = 0;
  for (Index i = first; i < count; i += step) amax = fmaxf(amax, fabsf(convert<float>(value(i))));
  return amax;
}

template <class Index, class Value>
TILEWELD_DEVICE float amax_by_warp(Index count, const Value& value) {
  return max_by_warp(strided_amax(arch::lane_index(), warp_size, count, value));
}

template <int Threads, class Index, class Value>
TILEWELD_DEVICE float amax_by_block(Index count, const Value& value) {
  return reduce_by_block<Threads>(strided_amax(static_cast<int>(threadIdx.x), Threads, count, value), larger{});
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
