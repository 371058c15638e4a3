// Loads and launches the kernels of the recurrence.
#pragma once

#include <tileweld/gemm/engine.cuh>
#include <tileweld/gru/backward/kernels/grid.cuh>
#include <tileweld/gru/backward/kernels/team.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class T>
class recurrence_launcher {
  using gradient = tile::gradient_t<T>;

 public:
  explicit recurrence_launcher(const device_facts& device) : device_(device) {}

  status load(const gru::problem& stack, int parts) {
    grid_ = {recur_in_grid<T, gemm::math::native>};
    if constexpr (std::is_same_v<T, float>) {
      if (parts == 2) grid_ = {recur_in_grid<T, gemm::math::split>};
      if (parts == 2) TILEWELD_TRY(offer_teams<2>(stack));
    }
    if constexpr (!std::is_same_v<T, double>) {
      if (parts == 1) TILEWELD_TRY(offer_teams<1>(stack));
    }
    return grid_.load(device_);
  }

  const team_menu& menu() const { return menu_; }

  /// A part of the card may not hold the clusters.
  bool may_take_grid() const { return menu_.size() == 0 || menu_[0].form.is_cluster; }

  status run(const recurrence<T>& job, const front& part, cudaStream_t stream) const {
    const result<std::optional<device_facts>> partition = partition_of(stream, device_);
    TILEWELD_TRY(partition);
    if (part.team >= 0 && !(*partition && may_take_grid())) {
      const team_kind& kind = menu_[static_cast<std::size_t>(part.team)];
      return teams_[part.team].launch({index_t{ceil_div(job.batch, part.samples)} * kind.blocks(), job.cells}, stream,
                                      job, {kind.slices, part.samples});
    }
    const recurrence_shape shape(job.padded, job.batch, job.cells, sizeof(gradient), partition->value_or(device_));
    const std::size_t counter_bytes = sizeof(unsigned) * counter_pitch * job.cells * shape.groups;
    TILEWELD_TRY(from_cuda(cudaMemsetAsync(job.counters, 0, counter_bytes, stream), "clearing the counters"));
    return grid_.reshaped({task_threads, shape.cached_bytes, launch_mode::cooperative})
        .launch(shape.blocks, stream, job, shape);
  }

 private:
  template <int Parts>
  status offer_teams(const gru::problem& stack) {
    if (stack.reset_before) return {};
    TILEWELD_TRY((offer<Parts, 1, 4, false>(stack.hidden)));
    if (menu_.size() > 0 || !device_.clusters) return {};
    if constexpr (Parts == 1) {
      TILEWELD_TRY((offer<Parts, 2, 4, true>(stack.hidden)));
    } else {
      TILEWELD_TRY((offer<Parts, 1, 2, true>(stack.hidden)));
    }
    return offer<Parts, 1, 4, true>(stack.hidden);
  }

  template <int Parts, int Units, int Tiles, bool IsCluster>
  status offer(int hidden) {
    team_kind kind({Parts, Units, Tiles, IsCluster, device_.hopper}, hidden);
    if (hidden > kind.form.widest() || kind.bytes() > device_.shared_bytes || (IsCluster && kind.slices == 1))
      return {};
    auto& loaded = teams_[menu_.size()];
    loaded = {recur_in_team<T, Parts, Units, Tiles, IsCluster>,
              {team_threads, kind.bytes(), launch_mode::overlapped, kind.blocks()}};
    TILEWELD_TRY(loaded.load(device_));
    const result<int> blocks = loaded.resident_blocks(device_);
    TILEWELD_TRY(blocks);
    kind.at_once = least(*blocks, device_.multiprocessors) / kind.blocks();
    if (kind.at_once > 0) menu_.push_back(kind);
    return {};
  }

  const device_facts& device_;
  team_menu menu_;
  kernel<void (*)(recurrence<T>, team_launch)> teams_[2];
  kernel<void (*)(recurrence<T>, recurrence_shape)> grid_;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
