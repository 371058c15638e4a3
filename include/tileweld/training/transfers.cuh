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
  int lanes;  // threads that share an element's terms
};

struct transfer_batch {
  static constexpr int capacity = 20;  // within the 4 KB of a kernel's parameters
  int first_blocks[capacity + 1];
  transfer items[capacity];
};

// What a thread has in flight:
inline constexpr int copied_elements = 4;
inline constexpr int summed_terms = 16;

class transfer_element {
 public:
  transfer_element() = default;

  TILEWELD_DEVICE transfer_element(const transfer& job, index_t element) {
    const index_t row = element / job.to.extent(2);
    const index_t i = row / job.to.extent(1);
    const index_t j = row - i * job.to.extent(1);
    const index_t k = element - row * job.to.extent(2);
    from_ = job.from.offset(0, i, j, k);
    to_ = job.to.offset(i, j, k);
  }

  template <class T>
  TILEWELD_DEVICE T term(const transfer& job, index_t which) const {
    return static_cast<const T*>(job.from.data())[from_ + which * job.from.stride(0)];
  }

  TILEWELD_DEVICE void store(const transfer& job, double sum) const {
    const double start = job.accumulates ? load_element<double>(job.to.data(), job.to.type(), to_) : job.start;
    store_element(job.to.data(), job.to.type(), to_, start + sum);
  }

 private:
  index_t from_;
  index_t to_;
};

/// A block takes the pieces from `piece` on, `pieces` apart.
template <class T>
TILEWELD_DEVICE void copy_elements(const transfer& job, index_t piece, int pieces) {
  constexpr int piece_elements = copied_elements * transfer_threads;
  const index_t count = job.to.size();
  for (; piece * piece_elements < count; piece += pieces) {
    const auto index = [&](int i) { return piece * piece_elements + i * transfer_threads + threadIdx.x; };
    transfer_element places[copied_elements];
    T values[copied_elements] = {};
#pragma unroll
    for (int i = 0; i < copied_elements; ++i) {
      places[i] = {job, least(index(i), count - 1)};
      if (job.from.extent(0) > 0) values[i] = places[i].template term<T>(job, 0);
    }
#pragma unroll
    for (int i = 0; i < copied_elements; ++i) {
      if (index(i) < count) places[i].store(job, convert<double>(values[i]));
    }
  }
}

template <class Real>
TILEWELD_DEVICE void sum_elements(const transfer& job, index_t piece, int pieces, double (&sums)[transfer_threads]) {
  const int width = transfer_threads / job.lanes;
  const int lane = static_cast<int>(threadIdx.x) / width;
  for (; piece * width < job.to.size(); piece += pieces) {
    const index_t element = piece * width + threadIdx.x % width;
    const transfer_element place(job, least(element, job.to.size() - 1));
    double sum = 0;
    for (index_t first = lane; first < job.from.extent(0); first += index_t{summed_terms} * job.lanes) {
      Real terms[summed_terms];
#pragma unroll
      for (int i = 0; i < summed_terms; ++i) {
        const index_t which = first + i * job.lanes;
        terms[i] = which < job.from.extent(0) ? place.term<Real>(job, which) : 0;
      }
#pragma unroll
      for (int i = 0; i < summed_terms; ++i) sum += terms[i];
    }
    if (job.lanes > 1) {
      __syncthreads();
      sums[threadIdx.x] = sum;
      __syncthreads();
      for (int other = 1; lane == 0 && other < job.lanes; ++other) sum += sums[other * width + threadIdx.x];
    }
    if (lane == 0 && element < job.to.size()) place.store(job, sum);
  }
}

template <class Batch>
__global__ void __launch_bounds__(transfer_threads, 3) run_transfers(const __grid_constant__ Batch batch) {
  __shared__ double sums[transfer_threads];
  int which = 0;
  while (static_cast<int>(blockIdx.x) >= batch.first_blocks[which + 1]) ++which;
  const transfer& job = batch.items[which];
  const int piece = static_cast<int>(blockIdx.x) - batch.first_blocks[which];
  const int pieces = batch.first_blocks[which + 1] - batch.first_blocks[which];
  const element_type type = job.from.type();
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  if (job.from.extent(0) > 1) {
    return type == element_type::float32 ? sum_elements<float>(job, piece, pieces, sums)
                                         : sum_elements<double>(job, piece, pieces, sums);
  }
  if (type == element_type::float16) return copy_elements<__half>(job, piece, pieces);
  if (type == element_type::bfloat16) return copy_elements<__nv_bfloat16>(job, piece, pieces);
  return type == element_type::float32 ? copy_elements<float>(job, piece, pieces)
                                       : copy_elements<double>(job, piece, pieces);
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
    static_assert(std::is_floating_point_v<From>, "terms are float or double");
    add(padded<3>(to), padded<4>(terms, 1), 0, accumulates);
  }

  template <class To, class From, int Rank>
  void copy_or_add(const view<To, Rank>& to, const view<From, Rank>& from, bool accumulates) {
    add(padded<3>(to), padded<4>(from), 0, accumulates);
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
    if (outcome_ && count_ > 0) outcome_ = kernel_.launch(batch_.first_blocks[count_], stream_, batch_);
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
    constexpr index_t enough_threads = 1 << 15;
    int lanes = 1;
    while (lanes < warp_size && lanes * summed_terms < from.extent(0) && to.size() * lanes < enough_threads) lanes *= 2;
    const index_t threads = from.extent(0) > 1 ? to.size() * lanes : ceil_div(to.size(), copied_elements);
    batch_.first_blocks[count_ + 1] =
        batch_.first_blocks[count_] + static_cast<int>(least(ceil_div(threads, transfer_threads), most_blocks));
    batch_.items[count_++] = {from, to, start, accumulates, lanes};
  }

  const transfer_kernel& kernel_;
  cudaStream_t stream_;
  transfer_batch batch_{};
  int count_ = 0;
  status outcome_;
};

}  // namespace detail::training
TILEWELD_END_NAMESPACE
