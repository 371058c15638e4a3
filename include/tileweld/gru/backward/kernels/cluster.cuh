// The recurrence backwards, from sm_90 on: a cluster takes a few samples through all steps, with W_hh in its shared
// memory.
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

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class G, gemm::math Math>
class cluster_block {
 public:
  TILEWELD_DEVICE cluster_block(const recurrence<G>& all, const cluster_shape& shape)
      : all_(all),
        shape_(shape),
        rank_(arch::cluster_rank()),
        first_sample_(static_cast<int>(blockIdx.x) / shape.blocks * shape.samples),
        samples_(least(shape.samples, all.batch() - first_sample_)),
        units_(clamped(all.units() - rank_ * shape.units, 0, shape.units)),
        operands_(arch::dynamic_shared<G>() + depth() * all.units()),
        inbox_(reinterpret_cast<float*>(operand(2).data)),
        arrived_(*reinterpret_cast<arch::mbarrier*>(inbox_ + shape.blocks * box())) {}

  TILEWELD_DEVICE void run() const {
    // The units go to the last warps, which multiply nothing in a narrow layer.
    const int element =
        (cluster_threads - warp_size - static_cast<int>(threadIdx.x) / warp_size * warp_size) + arch::lane_index();
    const int sample = element / shape_.units;
    const int unit = element % shape_.units;
    const bool is_own = sample < samples_ && unit < units_;
    const auto direction = static_cast<int>(blockIdx.y);
    const auto step_after = [&](int walked) { return all_.step_after(least(walked, all_.steps() - 1), direction); };
    prepare(all_.weights[direction]);
    const recipient to = recipient_of_sums();

    const unit_walk<G> own(all_, direction, first_sample_ + (is_own ? sample : 0),
                           is_own ? rank_ * shape_.units + unit : 0);
    cell_slopes<float> slopes{};
    float d_h = 0;
    if (is_own) {
      slopes = own.slopes_of(own.fetch(step_after(0)));
      d_h = own.d_state;
    }
    for (int walked = 0; walked < all_.steps(); ++walked) {
      d_h += slopes.d_y;
#pragma unroll
      for (int gate = 0; gate < gates; ++gate) {
        if (is_own)
          *operand(walked % 2).at(sample, stored_gate(all_.order, gate) * shape_.units + unit) =
              own.gradient(slopes, gate, d_h);
      }
      __syncthreads();
      arch::cluster_arrive_relaxed();
      if (threadIdx.x == 0)
        arrived_.arrive_expecting(shape_.blocks * samples_ * units_ * static_cast<int>(sizeof(float)));
      typename unit_walk<G>::fetched next{};
      if (is_own) next = own.fetch(step_after(walked + 1));
      if (to.exists) samples_ > training::group_samples ? hand_on<2>(walked % 2, to) : hand_on<1>(walked % 2, to);
      const bool is_reset = own.is_reset(step_after(walked));
      if (is_own) {
#pragma unroll
        for (int gate = 0; gate < gates; ++gate) own.store(step_after(walked), slopes, gate, d_h);
        if (slopes.is_live) d_h *= slopes.kept;
        slopes = own.slopes_of(next);
        own.prefetch(step_after(walked + 4));
      }
      if (!to.exists) arch::cluster_wait();
      if (is_own || threadIdx.x == 0) arrived_.wait(walked % 2);
      if (is_own) d_h = is_reset ? 0 : d_h + received(element);
    }
    if (is_own) own.d_state = d_h;
  }

 private:
  /// Of a lane's sums.
  struct recipient {
    bool exists;
    const training::weight_chunk* weights;
    std::uint32_t inbox;
    std::uint32_t barrier;
  };

  TILEWELD_DEVICE int depth() const { return gates * shape_.units; }
  TILEWELD_DEVICE int chunks() const { return depth() / training::chunk_depth<G>; }
  TILEWELD_DEVICE int box() const { return shape_.samples * shape_.units; }
  TILEWELD_DEVICE training::chunked_rows<G> operand(int turn) const {
    return {operands_ + turn * depth() * shape_.operand_rows(), shape_.operand_rows()};
  }

  /// Units past the last have zeros for their weights and their gradients.
  TILEWELD_DEVICE void prepare(const training::weight_chunk* weights) const {
    constexpr int vectors = sizeof(training::weight_chunk) / sizeof(uint4);
    const auto thread = static_cast<int>(threadIdx.x);
    const int own_chunks = shape_.units / training::chunk_depth<G>;  // of a gate
    const int all_chunks = all_.units() / training::chunk_depth<G>;
    if (thread == 0) arrived_.init(1), arch::fence_barrier_init();
    for (int i = thread; i < 2 * depth() * shape_.operand_rows(); i += cluster_threads) operands_[i] = G{};
    arch::wait_for_previous_grid();
#pragma unroll 4
    for (int i = thread; i < all_.units() / training::warp_outputs * chunks() * vectors; i += cluster_threads) {
      const int chunk = rank_ * own_chunks + i / vectors % own_chunks;
      const auto* from = reinterpret_cast<const uint4*>(weights + i / vectors / own_chunks * all_chunks + chunk);
      arch::dynamic_shared<uint4>()[i] = chunk < all_chunks ? from[i % vectors] : uint4{};
    }
    __syncthreads();
  }

  TILEWELD_DEVICE recipient recipient_of_sums() const {
    const int warp = arch::warp_index();
    const int unit = warp * training::warp_outputs + training::warp_product<G, Math, 1>::first_output();
    const int owner = least(unit / shape_.units, shape_.blocks - 1);
    return {warp * training::warp_outputs < all_.units(),
            arch::dynamic_shared<training::weight_chunk>() + warp * chunks(),
            arch::address_in_block(arch::shared_address(inbox_ + rank_ * box() + unit % shape_.units), owner),
            arch::address_in_block(arrived_.address(), owner)};
  }

  /// Multiplies an operand, and sends the sums once all inboxes are free.
  template <int Groups>
  TILEWELD_DEVICE void hand_on(int turn, const recipient& to) const {
    using product = training::warp_product<G, Math, Groups>;
    product sums;
    // The depth is a multiple of three chunks.
#pragma unroll 1
    for (int chunk = 0; chunk < chunks(); chunk += gates) {
      sums.template add<Math == gemm::math::split ? 1 : gates>(
          to.weights + chunk, gates, {operand(turn).at(0, chunk * training::chunk_depth<G>), shape_.operand_rows()});
    }
    arch::cluster_wait();
#pragma unroll
    for (int i = 0; i < product::lane_samples; ++i) {
      const auto bits = [&](int output) { return __float_as_uint(sums.at(i, output)); };
      const auto offset = static_cast<std::uint32_t>(product::sample(i) * shape_.units * sizeof(float));
      if (product::sample(i) < samples_)
        arch::store_async(to.inbox + offset, uint4{bits(0), bits(1), bits(2), bits(3)}, to.barrier);
    }
  }

  TILEWELD_DEVICE float received(int element) const {
    float sums[2] = {};
#pragma unroll
    for (int from = 0; from < largest_cluster; ++from)
      sums[from % 2] += from < shape_.blocks ? inbox_[from * box() + element] : 0;
    return sums[0] + sums[1];
  }

  const recurrence<G>& all_;
  const cluster_shape& shape_;
  int rank_;
  int first_sample_;
  int samples_;
  int units_;
  G* operands_;   // two in turn, after the weights
  float* inbox_;  // [blocks, samples, units]
  arch::mbarrier& arrived_;
};

/// Block (x, y) takes direction y.
template <class G, gemm::math Math>
__global__ void __launch_bounds__(cluster_bound(cluster_threads), 1)
    recur_in_cluster(const __grid_constant__ recurrence<G> all, const __grid_constant__ cluster_shape shape) {
  if constexpr (arch::has_sm90) cluster_block<G, Math>(all, shape).run();
}

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
