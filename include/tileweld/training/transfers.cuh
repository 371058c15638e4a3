// Copies and sums between tensors of any floating types and strides, many in one launch. They pack weights, and they
// add up partial gradients: in double, and in a fixed order.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/footprint.cuh>
#include <tileweld/core/kernel.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

inline constexpr int transfer_threads = 256;

/// to(i, j, k) = start + the sum over s of from(s, i, j, k), plus its present value where it `accumulates`.
struct transfer {
  any_view<4> from;
  any_mutable_view<3> to;
  float start;
  bool accumulates;
  int lanes;      // threads that share an element's terms
  int end_block;  // of the launch's blocks, past those of this transfer
};

struct transfer_batch {
  static constexpr int capacity = 20;  // within the 4 KB of a kernel's parameters
  transfer items[capacity];
};

/// Terms `first`, `first + step` and so on of one element.
TILEWELD_DEVICE double sum_terms(const any_view<4>& from, index_t at, int first, int step) {
  double sum = 0;
  if (from.type() == element_type::float32) {  // partial sums, whose loads must overlap
#pragma unroll 8
    for (index_t s = first; s < from.extent(0); s += step)
      sum += static_cast<const float*>(from.data())[at + s * from.stride(0)];
  } else {
#pragma unroll 1
    for (index_t s = first; s < from.extent(0); s += step)
      sum += load_element<double>(from.data(), from.type(), at + s * from.stride(0));
  }
  return sum;
}

template <class Batch>
__global__ void __launch_bounds__(transfer_threads) run_transfers(const __grid_constant__ Batch batch) {
  __shared__ double sums[transfer_threads];
  int which = 0;
  while (static_cast<int>(blockIdx.x) >= batch.items[which].end_block) ++which;
  const transfer& job = batch.items[which];
  const int first_block = which == 0 ? 0 : batch.items[which - 1].end_block;
  const int width = transfer_threads / job.lanes;
  const int lane = static_cast<int>(threadIdx.x) / width;
  const index_t count = job.to.size();
  const index_t step = index_t{job.end_block - first_block} * width;
  arch::wait_for_previous_grid();
  for (index_t first = (index_t{blockIdx.x} - first_block) * width; first < count; first += step) {
    const index_t element = first + threadIdx.x % width;
    const index_t row = element / job.to.extent(2);
    const index_t i = row / job.to.extent(1);
    const index_t j = row - i * job.to.extent(1);
    const index_t k = element - row * job.to.extent(2);
    double sum = element < count ? sum_terms(job.from, job.from.offset(0, i, j, k), lane, job.lanes) : 0;
    if (job.lanes > 1) {
      __syncthreads();
      sums[threadIdx.x] = sum;
      __syncthreads();
      for (int other = 1; lane == 0 && other < job.lanes; ++other) sum += sums[other * width + threadIdx.x];
    }
    if (lane > 0 || element >= count) continue;
    job.to.store(sum + (job.accumulates ? job.to.load<double>(i, j, k) : job.start), i, j, k);
  }
}

using transfer_kernel = kernel<void (*)(transfer_batch)>;

/// Gathers transfers that do not depend on each other, for `launch`. One whose target is absent is left out.
class transfers {
 public:
  transfers(const transfer_kernel& loaded, cudaStream_t stream) : kernel_(loaded), stream_(stream) {}

  /// An absent source stands for `otherwise` everywhere.
  template <class To, class From, int Rank>
  void copy(const view<To, Rank>& to, const view<From, Rank>& from, float otherwise = 0) {
    const bool given = from.data() != nullptr;
    add(padded<3>(to), given ? padded<4>(from) : any_view<4>(), given ? 0 : otherwise, false);
  }

  /// The first axis of `terms` is summed over.
  template <class To, class From, int Rank>
  void sum(const view<To, Rank>& to, const view<From, Rank + 1>& terms, bool accumulates = false) {
    add(padded<3>(to), padded<4>(terms, 1), 0, accumulates);
  }

  template <class To, class From, int Rank>
  void copy_or_add(const view<To, Rank>& to, const view<From, Rank>& from, bool accumulates) {
    sum(to, from.broadcast(0), accumulates);
  }

  /// Of up to three axes.
  void clear(footprint tensor) {
    for (int axis = tensor.rank; axis < 3; ++axis) tensor.extents[axis] = 1;
    add({const_cast<void*>(tensor.data),
         tensor.type,
         {tensor.extents[0], tensor.extents[1], tensor.extents[2]},
         {tensor.strides[0], tensor.strides[1], tensor.strides[2]}},
        {}, 0, false);
  }

  /// The first failure since the start, where a full batch has gone ahead.
  status launch() {
    if (outcome_ && count_ > 0) outcome_ = kernel_.launch(batch_.items[count_ - 1].end_block, stream_, batch_);
    count_ = 0;
    return outcome_;
  }

 private:
  /// With axes of one element put in at `axis`.
  template <int Wanted, class T, int Rank>
  static view<T, Wanted> padded(const view<T, Rank>& tensor, int axis = 0) {
    if constexpr (Rank == Wanted) {
      return tensor;
    } else {
      return padded<Wanted>(tensor.broadcast(axis), axis);
    }
  }

  void add(const any_mutable_view<3>& to, const any_view<4>& from, float start, bool accumulates) {
    constexpr index_t most_blocks = 2048;
    if (to.data() == nullptr || to.size() <= 0) return;
    if (count_ == transfer_batch::capacity) static_cast<void>(launch());
    const int lanes = from.extent(0) > 256 ? 32 : from.extent(0) > 16 ? 8 : 1;
    const auto blocks = static_cast<int>(least(ceil_div(to.size() * lanes, transfer_threads), most_blocks));
    const int first_block = count_ == 0 ? 0 : batch_.items[count_ - 1].end_block;
    batch_.items[count_++] = {from, to, start, accumulates, lanes, first_block + blocks};
  }

  const transfer_kernel& kernel_;
  cudaStream_t stream_;
  transfer_batch batch_{};
  int count_ = 0;
  status outcome_;
};

}  // namespace detail::training
TILEWELD_END_NAMESPACE
