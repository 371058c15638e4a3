// The recurrent kernels that an operator is compiled with, and the launches of one pass.
#pragma once

#include <tileweld/gru/kernels/cluster.cuh>
#include <tileweld/gru/kernels/double.cuh>
#include <tileweld/gru/kernels/grid.cuh>
#include <tileweld/gru/kernels/prologue.cuh>
#include <tileweld/gru/kernels/rescue.cuh>
#include <tileweld/gru/kernels/resident.cuh>
#include <tileweld/gru/kernels/wide.cuh>
#include <tileweld/gru/plan.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

template <class T>
class recurrent_launcher {
 public:
  template <class Tiles, int Parts>
  status load(const problem& stack, const device_facts& device) {
    constexpr bool automatic = std::is_same_v<Tiles, automatic_tiles>;
    multiprocessors_ = device.multiprocessors;
    menu_.parts = Parts;
    menu_.fixed = !automatic;
    menu_.reset_before = stack.reset_before;
    if constexpr (std::is_same_v<T, double>) {
      grid_ = {double_kernel<T>, {block_threads, 0, launch_mode::cooperative}};
    } else {
      menu_.tiny = automatic && stack.hidden <= tiny_hidden;
      menu_.step = automatic && !stack.reset_before;
      menu_.grid_chains = !stack.reset_before;
      grid_ = {grid_kernel<T, Parts>, {block_threads, grid_groups * group_sum_bytes, launch_mode::cooperative}};
      rescue_ = {rescue_kernel<T, Parts>, {rescue_threads, rescue_shared_bytes(stack.hidden), launch_mode::overlapped}};
      if (!stack.reset_before) offer_fast_kernels<Tiles, Parts>(stack.hidden, device);
    }
    TILEWELD_TRY(load_kernels(device, begin_, rescue_, grid_, wide_[0], wide_[1]));
    for (auto& each : resident_) TILEWELD_TRY(each.load(device));
    return count_teams(menu_, device, nullptr);
  }

  /// For the whole card.
  const kernel_menu& menu() const { return menu_; }

  /// Sets how many teams of each shape `stream` can run at once.
  status count_teams(kernel_menu& choices, const device_facts& device, cudaStream_t stream) const {
    for (team_shape& team : choices.teams) {
      const result<int> blocks = kernel_of(team, false).resident_blocks(device, stream);
      TILEWELD_TRY(blocks);
      team.at_once = *blocks / team.blocks;
    }
    return {};
  }

  status run(const pass<T>& work, const segment& part, const any_view<3>& initial_state, const rescue_list& list,
             cudaStream_t stream) const {
    if (const index_t bytes = mail_bytes<T>(part, work.hidden, menu_.parts, work.steps); bytes > 0)
      TILEWELD_TRY(tile::clear_mail(work.operands, bytes, stream));
    TILEWELD_TRY(begin_.for_each(work.row_of(work.cells, 0) * begin_threads, stream, work, initial_state,
                                 counters_of(part, work.batch), list));
    TILEWELD_TRY(recur(work, part.choice, stream));
    return rescue_ ? rescue_.launch(least(work.batch, multiprocessors_), stream, work, list, menu_.reset_before)
                   : status();
  }

 private:
  using team_kernel = kernel<void (*)(pass<T>, team_launch)>;

  status recur(const pass<T>& work, const kernel_choice& choice, cudaStream_t stream) const {
    if (choice.kind == kernel_kind::resident) {
      const team_shape& team = choice.team;
      const index_t teams = index_t{ceil_div(work.batch, choice.samples)} * work.cells;
      return kernel_of(team, choice.chained)
          .launch(teams * team.blocks, stream, work,
                  {team.tiles, team.blocks, choice.samples, team.memory(choice.chained)});
    }
    if (choice.kind == kernel_kind::wide) {
      const wide_shape& wide = choice.wide;
      return wide_[wide.tiles == 2 || wide.stacks ? 1 : 0]
          .reshaped({wide_threads(wide.stages > 0), wide.shared_bytes, launch_mode::cooperative})
          .launch(index_t{work.cells} * wide.teams * wide.blocks, stream, work, wide);
    }
    return grid_.launch(choice.grid.blocks, stream, work, choice.grid);
  }

  template <class Tiles, int Parts>
  void offer_fast_kernels(int hidden, const device_facts& device) {
    constexpr bool automatic = std::is_same_v<Tiles, automatic_tiles>;
    if constexpr (automatic || std::is_base_of_v<gru_wide_tiles, Tiles>) {
      menu_.wide = true;
      wide_[0] = {device.hopper ? wide_kernel<T, Parts, 1, true> : wide_kernel<T, Parts, 1, false>};
      if (device.hopper) wide_[1] = {wide_kernel<T, Parts, 2 / Parts, true, Parts == 2>};
    }
    if constexpr (automatic) {
      offer<Tiles, Parts, 64, 1>(hidden, device);
      offer<Tiles, Parts, 128, 1>(hidden, device);
      offer<Tiles, Parts, 128, 2>(hidden, device);
      offer<Tiles, Parts, 256, 4>(hidden, device);
      offer<Tiles, Parts, 256, 2>(hidden, device);
      if constexpr (Parts == 2) offer<Tiles, Parts, 320, 2>(hidden, device);  // the widest that can chain
      offer<Tiles, Parts, 384, 2 * Parts>(hidden, device);
      offer<Tiles, Parts, 512, 4>(hidden, device);
      if constexpr (Parts == 1) {
        offer<Tiles, Parts, 512, 2>(hidden, device);
        offer<Tiles, Parts, 768, 2>(hidden, device);
      }
    } else if constexpr (std::is_base_of_v<gru_resident_tiles, Tiles>) {
      offer<Tiles, Parts, Tiles::max_hidden, Tiles::splits>(hidden, device);
    }
  }

  template <class Tiles, int Parts, int Width, int Splits>
  void offer(int hidden, const device_facts& device) {
    static_assert(Splits == 1 || Splits == 2 || Splits == 4, "gru_resident_tiles::splits is 1, 2 or 4");
    static_assert(
        Width > 0 && Width % (2 * fragment_depth * Splits) == 0 && Width <= (Splits == 1 ? 128 : 768),
        "gru_resident_tiles::max_hidden is a multiple of 32 splits, up to 128 for one split and 768 for more");
    constexpr int depth = Width / fragment_depth / Splits;
    const std::size_t teams_before = menu_.teams.size();
    menu_.offer(static_cast<int>(resident_.size()), {depth, Splits, Parts, sizeof(T), device.hopper}, hidden, device);
    if (menu_.teams.size() == teams_before) return;
    if constexpr (Splits == 1) {
      resident_.emplace_back(resident_kernel<T, Parts, depth>);
    } else {
      resident_.emplace_back(cluster_kernel<T, Parts, depth, Splits, Tiles>);
    }
  }

  team_kernel kernel_of(const team_shape& team, bool chained) const {
    return resident_[static_cast<std::size_t>(team.kernel)].reshaped(
        {team.threads(), team.memory(chained).bytes, launch_mode::overlapped, team.blocks});
  }

  kernel_menu menu_;
  int multiprocessors_ = 0;
  kernel<void (*)(pass<T>, rescue_list, bool)> rescue_;  // double needs none
  kernel<decltype(&begin_pass<T>)> begin_{begin_pass<T>, {begin_threads, 0, launch_mode::overlapped}};
  std::vector<team_kernel> resident_;
  kernel<void (*)(pass<T>, wide_shape)> wide_[2];  // the second has two tiles to a block, or stacks the parts
  kernel<void (*)(pass<T>, grid_shape)> grid_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
