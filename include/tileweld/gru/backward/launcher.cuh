// Loads and launches the kernels of the recurrence.
#pragma once

#include <tileweld/gemm/engine.cuh>
#include <tileweld/gru/backward/kernels/cluster.cuh>
#include <tileweld/gru/backward/kernels/grid.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class G>
class recurrence_launcher {
 public:
  recurrence_launcher(const stack_shape& stack, const device_facts& device) : stack_(stack), device_(device) {}

  status load(precision mode, bool reset_before) {
    constexpr gemm::math exact = gemm::exact_math<G>;
    is_split_ = mode == precision::fp32 && exact == gemm::math::split;
    grid_ = {is_split_ ? recur_in_grid<G, exact> : recur_in_grid<G, gemm::math::native>};
    if constexpr (!std::is_same_v<G, double>) {
      if (device_.clusters && !reset_before) {
        cluster_ = {is_split_ ? recur_in_cluster<G, exact> : recur_in_cluster<G, gemm::math::native>,
                    {cluster_threads}};
      }
    }
    TILEWELD_TRY(load_kernels(device_, grid_, cluster_));
    for (int blocks = 2; cluster_ && blocks <= largest_cluster; ++blocks) {
      const result<int> resident =
          cluster_.reshaped({cluster_threads, device_.shared_bytes, {}, blocks}).resident_blocks(device_);
      TILEWELD_TRY(resident);
      at_once_[blocks] = *resident / blocks;
    }
    return {};
  }

  /// In a part of the card, which may not hold the clusters, it is the grid kernel.
  status run(const recurrence<G>& job, cudaStream_t stream) const {
    const auto batch = static_cast<int>(job.of_x.extent(1));
    const auto directions = static_cast<int>(job.of_x.extent(2));
    const result<std::optional<device_facts>> partition = partition_of(stream, device_);
    TILEWELD_TRY(partition);
    const auto cluster = choose_cluster(stack_.hidden, batch, directions, sizeof(G), is_split_, at_once_, device_);
    if (cluster && !*partition) {
      return cluster_
          .reshaped({cluster_threads, cluster->shared_bytes(stack_.hidden, sizeof(G)), launch_mode::overlapped,
                     cluster->blocks})
          .launch({index_t{ceil_div(batch, cluster->samples)} * cluster->blocks, directions}, stream, job, *cluster);
    }
    const recurrence_shape shape(stack_.hidden, batch, directions, sizeof(G), partition->value_or(device_));
    const std::size_t counter_bytes = sizeof(unsigned) * counter_pitch * directions * shape.groups;
    TILEWELD_TRY(from_cuda(cudaMemsetAsync(job.counters, 0, counter_bytes, stream), "clearing the counters"));
    return grid_.reshaped({task_threads, shape.cached_bytes, launch_mode::cooperative})
        .launch(shape.blocks, stream, job, shape);
  }

 private:
  const stack_shape& stack_;
  const device_facts& device_;
  kernel<void (*)(recurrence<G>, recurrence_shape)> grid_;
  kernel<void (*)(recurrence<G>, cluster_shape)> cluster_;
  int at_once_[largest_cluster + 1] = {};
  bool is_split_ = false;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
