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
  int rows;   // values of j that a thread takes: 1 or `transfer_rows`
  int lanes;  // threads that share those elements' terms
};

struct transfer_batch {
  static constexpr int capacity = 20;  // within the 4 KB of a kernel's parameters
  int first_blocks[capacity + 1];
  transfer items[capacity];
};

inline constexpr int transfer_rows = 4;
inline constexpr int loaded_terms = 16;  // floats that a thread has in flight

/// Calls `f` with a zero of the type.
template <class F>
TILEWELD_DEVICE void with_floating_type(element_type type, const F& f) {
  if (type == element_type::float32) return f(0.0F);
  if (type == element_type::float16) return f(__half{});
  return type == element_type::bfloat16 ? f(__nv_bfloat16{}) : f(0.0);
}

/// One column of `Rows` neighbouring rows. They share the arithmetic that finds them, which outweighs a copy's own.
template <int Rows>
class transfer_run {
 public:
  TILEWELD_DEVICE transfer_run(const transfer& job, index_t run) : job_(job) {
    const index_t bands = ceil_div(job.to.extent(1), Rows);
    const index_t band = run / job.to.extent(2);
    const index_t i = band / bands;
    const index_t j = (band - i * bands) * Rows;
    const index_t k = run - band * job.to.extent(2);
    from_ = job.from.offset(0, i, j, k);
    to_ = job.to.offset(i, j, k);
    rows_ = static_cast<int>(least<index_t>(job.to.extent(1) - j, Rows));
  }

  /// Adds `Count` terms, from `first` on and `step` apart, as far as there are any.
  template <class T, int Count>
  TILEWELD_DEVICE void add_terms(double (&sums)[Rows], index_t first, int step) const {
    const auto left = static_cast<int>(least<index_t>(job_.from.extent(0) - first, Count * warp_size));
    T terms[Count][Rows] = {};
    const T* term = static_cast<const T*>(job_.from.data()) + from_ + first * job_.from.stride(0);
#pragma unroll
    for (int n = 0; n < Count; ++n, term += step * job_.from.stride(0)) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        if (n * step < left && row < rows_) terms[n][row] = term[row * job_.from.stride(2)];
      }
    }
#pragma unroll
    for (int n = 0; n < Count; ++n) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) sums[row] += convert<double>(terms[n][row]);
    }
  }

  /// Those from `first` on, `step` apart.
  template <class T>
  TILEWELD_DEVICE void add_all_terms(double (&sums)[Rows], int first, int step) const {
    constexpr int batch = loaded_terms * sizeof(float) / sizeof(T) / Rows;
#pragma unroll 1
    for (index_t next = first; next < job_.from.extent(0); next += index_t{batch} * step)
      add_terms<T, batch>(sums, next, step);
  }

  TILEWELD_DEVICE void store(const double (&sums)[Rows]) const {
    with_floating_type(job_.to.type(), [&](auto zero) {
      auto* element = static_cast<decltype(zero)*>(job_.to.data()) + to_;
#pragma unroll
      for (int row = 0; row < Rows; ++row, element += job_.to.stride(1)) {
        if (row < rows_)
          *element = convert<decltype(zero)>((job_.accumulates ? convert<double>(*element) : job_.start) + sums[row]);
      }
    });
  }

 private:
  const transfer& job_;
  index_t from_;
  index_t to_;
  int rows_;
};

/// By a block.
template <int Rows>
TILEWELD_DEVICE void transfer_piece(const transfer& job, index_t piece, double (&shared)[transfer_threads]) {
  const int width = transfer_threads / job.lanes;
  const int lane = static_cast<int>(threadIdx.x) / width;
  const index_t runs = job.to.extent(0) * ceil_div(job.to.extent(1), Rows) * job.to.extent(2);
  const index_t number = piece * width + threadIdx.x % width;
  const transfer_run<Rows> run(job, least(number, runs - 1));
  double sums[Rows] = {};
  if (job.from.extent(0) <= 1) {
    with_floating_type(job.from.type(), [&](auto zero) { run.template add_terms<decltype(zero), 1>(sums, 0, 1); });
  } else if (job.from.type() == element_type::float32) {
    run.template add_all_terms<float>(sums, lane, job.lanes);
  } else {
    run.template add_all_terms<double>(sums, lane, job.lanes);
  }
  if (Rows == 1 && job.lanes > 1) {
    shared[threadIdx.x] = sums[0];
    __syncthreads();
    for (int other = 1; lane == 0 && other < job.lanes; ++other) sums[0] += shared[other * width + threadIdx.x];
  }
  if (lane == 0 && number < runs) run.store(sums);
}

template <class Batch>
__global__ void __launch_bounds__(transfer_threads, 3) run_transfers(const __grid_constant__ Batch batch) {
  __shared__ double sums[transfer_threads];
  int which = 0;
  while (static_cast<int>(blockIdx.x) >= batch.first_blocks[which + 1]) ++which;
  const transfer& job = batch.items[which];
  const int piece = static_cast<int>(blockIdx.x) - batch.first_blocks[which];
  arch::wait_for_previous_grid();
  arch::let_next_grid_start();
  job.rows == 1 ? transfer_piece<1>(job, piece, sums) : transfer_piece<transfer_rows>(job, piece, sums);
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
    if (to.data() == nullptr || to.size() <= 0) return;
    if (count_ == transfer_batch::capacity) static_cast<void>(launch());
    constexpr index_t enough_threads = 1 << 15;
    const int rows = to.extent(1) > 1 && to.size() >= transfer_rows * enough_threads ? transfer_rows : 1;
    const index_t runs = to.extent(0) * ceil_div(to.extent(1), rows) * to.extent(2);
    int lanes = 1;
    while (lanes < warp_size && lanes * loaded_terms < from.extent(0) && runs * lanes < enough_threads) lanes *= 2;
    batch_.first_blocks[count_ + 1] =
        batch_.first_blocks[count_] + static_cast<int>(ceil_div(runs * lanes, transfer_threads));
    batch_.items[count_++] = {from, to, start, accumulates, rows, lanes};
  }

  const transfer_kernel& kernel_;
  cudaStream_t stream_;
  transfer_batch batch_{};
  int count_ = 0;
  status outcome_;
};

}  // namespace detail::training
TILEWELD_END_NAMESPACE
