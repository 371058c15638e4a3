// The recurrent kernels and their teams.
#include <gru_instances.cuh>

#include "gru/model.hpp"
#include "refit.hpp"

namespace refit {
namespace {

namespace gru = tw::detail::gru;

template <class T>
race race_on(int hidden, int batch, int layers, void* workspace) {
  using engine = gru::engine<T, tw::automatic_tiles>;
  const gru_fixture::shape sizes{96, batch, 16, hidden, std::string(static_cast<std::size_t>(layers), 'f')};
  support::device_pool gpu;
  const auto made = example::unwrap(tw::detail::create<tw::detail::owner<engine>, engine>(
      gru_fixture::random_layers<T>(gpu, sizes), tw::gru_options(), nullptr));
  const tw::gru_args<T> args = gru_fixture::random_args<T>(gpu, sizes);
  const tw::detail::device_facts device = made->device;
  const gru::recurrence work{hidden, batch, layers, 1};
  const int parts = made->menu().parts;

  // Menus that leave one kernel each.
  gru::kernel_menu only = made->menu().for_any_share();
  only.fixed = true;
  std::vector<gru::kernel_menu> menus{only, only, only};
  menus[1].grid_chains = true;
  menus[2].wide = made->menu().wide;
  for (const gru::team_shape& team : made->menu().teams) menus.emplace_back(only).teams.push_back(team);

  const double best = work.cycles(choose_kernel(made->menu(), work, device), parts, device);
  race kernels;
  for (const gru::kernel_menu& menu : menus) {
    const gru::kernel_choice choice = choose_kernel(menu, work, device);
    if (work.cycles(choice, parts, device) > hopeless * best) continue;
    kernels.push_back(time_candidate<gru::costs>(
        [&](cudaStream_t stream) { return made->run(args, {made->problem, menu, device, batch}, workspace, stream); },
        [=](const gru::costs& costs) { return work.cycles(choice, parts, device, costs); }));
  }
  return kernels;
}

}  // namespace

sweep sweep_gru(void* workspace) {
  sweep timed = start_sweep<gru::costs>("include/tileweld/gru/kernels/costs.cuh");
  for (const int hidden : {64, 128, 256, 384, 512, 768, 1024}) {
    for (const int batch : {2, 12, 50, 200, 700}) {
      for (const int layers : {1, 3}) {
        timed.races.push_back(race_on<__half>(hidden, batch, layers, workspace));
        timed.races.push_back(race_on<float>(hidden, batch, layers, workspace));
      }
    }
  }
  return timed;
}

}  // namespace refit
