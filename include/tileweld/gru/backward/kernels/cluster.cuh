// The recurrence backwards on Hopper: a cluster takes a few samples through all steps, with W_hh in its shared memory.
//
// A block owns some units, a thread for each unit of each sample, and their three gates' rows of W_hh. So the product
// is split-K over the blocks, and what they exchange is its partial sums: a third as much as the gates' gradients.
//
//     inbox --add up--> d_h --slopes--> operand --times W_hh--> st.async to the inbox of each unit's owner
//
// There is room for one inbox only. A cluster barrier says that all have been read, and hides behind the product.
#pragma once

#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/cluster.cuh>
#include <tileweld/arch/grid.cuh>
#include <tileweld/gru/backward/kernels/cell.cuh>
#include <tileweld/training/kernels/warp_product.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class G, gemm::math Math>
class cluster_block {
  using product = training::warp_product<G, Math, cluster_samples, cluster_warp_units>;

 public:
  TILEWELD_DEVICE cluster_block(const recurrence<G>& all, const cluster_shape& shape)
      : all_(all),
        shape_(shape),
        rank_(arch::cluster_rank()),
        first_sample_(static_cast<int>(blockIdx.x) / shape.blocks * shape.samples),
        samples_(least(shape.samples, all.batch() - first_sample_)),
        units_(clamped(all.units() - rank_ * shape.units, 0, shape.units)),
        weights_{arch::dynamic_shared<G>(), all.units()},
        operand_{weights_.data + depth() * all.units(), shape.samples},
        inbox_(reinterpret_cast<float*>(operand_.data + depth() * shape.samples)),
        arrived_(*reinterpret_cast<arch::mbarrier*>(inbox_ + shape.blocks * shape.samples * shape.units)) {}

  TILEWELD_DEVICE void run() const {
    const int direction = static_cast<int>(blockIdx.y);
    const int sample = static_cast<int>(threadIdx.x) / shape_.units;
    const int unit = static_cast<int>(threadIdx.x) % shape_.units;
    const bool is_own = sample < samples_ && unit < units_;
    const auto step_after = [&](int walked) { return all_.step_after(least(walked, all_.steps() - 1), direction); };
    prepare(all_.weights[direction]);

    const unit_walk<G> own(all_, direction, first_sample_ + (is_own ? sample : 0),
                           is_own ? rank_ * shape_.units + unit : 0);
    typename unit_walk<G>::fetched next{};
    cell_slopes<float> slopes{};
    float d_h = 0;
    if (is_own) {
      slopes = own.slopes_of(own.fetch(step_after(0)));
      next = own.fetch(step_after(1));
      d_h = own.d_state;
    }
    for (int walked = 0; walked < all_.steps(); ++walked) {
      d_h += slopes.d_y;
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        if (is_own)
          *operand_.at(sample, stored_gate(all_.order, gate) * shape_.units + unit) = own.gradient(slopes, gate, d_h);
      }
      __syncthreads();
      hand_on();
      if (is_own) {
#pragma unroll
        for (int gate = 0; gate < gates; ++gate) own.store(step_after(walked), slopes, gate, d_h);
        if (slopes.is_live) d_h *= slopes.kept;
        slopes = own.slopes_of(next);
        next = own.fetch(step_after(walked + 2));
      }
      __syncthreads();
      arrived_.wait(walked % 2);
#pragma unroll 8
      for (int from = 0; is_own && from < shape_.blocks; ++from)
        d_h += inbox_[from * shape_.samples * shape_.units + threadIdx.x];
    }
    if (is_own) own.d_state = d_h;
  }

 private:
  TILEWELD_DEVICE int depth() const { return gates * shape_.units; }

  /// Units past the last have zeros for their weights and their gradients.
  TILEWELD_DEVICE void prepare(const view<const G, 2>& transposed) const {
    constexpr int length = tile::vector_length<G>;
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread == 0) arrived_.init(1), arch::fence_barrier_init();
    for (int i = thread; i < depth() * shape_.samples; i += cluster_threads) operand_.data[i] = G{};
    arch::wait_for_previous_grid();
#pragma unroll 4
    for (int i = thread * length; i < depth() * all_.units(); i += cluster_threads * length) {
      const int k = i % depth();
      const int unit = k % shape_.units;
      const G* from = &transposed(i / depth(), k / shape_.units * all_.units() + rank_ * shape_.units + unit);
      *reinterpret_cast<uint4*>(weights_.at(i / depth(), k)) =
          unit < units_ ? *reinterpret_cast<const uint4*>(from) : uint4{};
    }
    __syncthreads();
  }

  /// Multiplies the operand, and sends each sum to its unit's owner.
  TILEWELD_DEVICE void hand_on() const {
    constexpr int chunks_in_flight = Math == gemm::math::split ? 1 : 3;
    constexpr int run = tile::vector_length<float>;
    arch::cluster_arrive_relaxed();
    if (threadIdx.x == 0)
      arrived_.arrive_expecting(shape_.blocks * samples_ * units_ * static_cast<int>(sizeof(float)));
    const int first = arch::warp_index() * cluster_warp_units;
    product sums;
    sums.template add<chunks_in_flight>(
        0, training::chunk_depth<G>, first < all_.units() ? depth() : 0,
        [&](int row, int k) { return row < samples_ ? operand_(row, k) : uint4{}; },
        [&](int row, int k) { return weights_(first + row, k); });
    const int column = first + product::first_column();
    const int owner = least(column / shape_.units, shape_.blocks - 1);
    const std::uint32_t barrier = arch::address_in_block(arrived_.address(), owner);
    const std::uint32_t inbox = arch::address_in_block(
        arch::shared_address(inbox_ + rank_ * shape_.samples * shape_.units + column % shape_.units), owner);
    arch::cluster_wait();
#pragma unroll
    for (int i = 0; i < product::lane_rows; ++i) {
      if (first >= all_.units() || product::row(i) >= samples_) continue;
#pragma unroll
      for (int j = 0; j < product::lane_columns; j += run) {
        const auto bits = [&](int k) { return __float_as_uint(sums.at(i, j + k)); };
        arch::store_async(inbox + static_cast<std::uint32_t>((product::row(i) * shape_.units + j) * sizeof(float)),
                          uint4{bits(0), bits(1), bits(2), bits(3)}, barrier);
      }
    }
  }

  const recurrence<G>& all_;
  const cluster_shape& shape_;
  int rank_;
  int first_sample_;
  int samples_;
  int units_;
  training::chunked<G> weights_;
  training::chunked<G> operand_;
  float* inbox_;  // [blocks, samples, units]
  arch::mbarrier& arrived_;
};

/// Block (x, y) takes direction y.
template <class G, gemm::math Math>
__global__ void __launch_bounds__(hopper_bound(cluster_threads), 1)
    recur_in_cluster(const __grid_constant__ recurrence<G> all, const __grid_constant__ cluster_shape shape) {
  if constexpr (arch::has_sm90a) cluster_block<G, Math>(all, shape).run();
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
