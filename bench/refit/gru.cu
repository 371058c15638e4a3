// The recurrent kernels and their teams, in both passes.
#include <gru_instances.cuh>
#include <tileweld/gru/backward/launchers/recurrence.cuh>

#include "gru/model.hpp"
#include "refit.hpp"

namespace refit {
namespace {

namespace gru = tw::detail::gru;

template <class T>
race race_on(int hidden, int batch, int layers, bool is_portable, void* workspace) {
  using engine = gru::engine<T, tw::automatic_tiles>;
  const gru_fixture::shape sizes{96, batch, 16, hidden, std::string(static_cast<std::size_t>(layers), 'f')};
  tw::gru_options options;
  options.force_portable = is_portable;
  support::device_pool gpu;
  const auto made = example::unwrap(tw::detail::create<tw::detail::owner<engine>, engine>(
      gru_fixture::random_layers<T>(gpu, sizes), options, nullptr));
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

/// The recurrence of a last layer, on random operands. Its gradients fade, as a real layer's do.
template <class T>
gru::backward::recurrence<T> random_recurrence(support::device_pool& gpu, int hidden, int batch, int steps, int parts) {
  namespace backward = gru::backward;
  using gradient = tw::detail::tile::gradient_t<T>;
  const tw::index_t positions = tw::index_t{steps} * batch;
  const auto bytes = [&](int places, std::size_t size) { return static_cast<unsigned>(places * hidden * size); };
  backward::recurrence<T> job{};
  job.cells = 1;
  job.batch = batch;
  job.padded = hidden;
  const std::vector<std::uint8_t> marks(static_cast<std::size_t>(positions), backward::plain_step);
  job.marks = reinterpret_cast<const backward::step_mark*>(gpu.upload(marks).data());
  job.pitches = {bytes(gru::gates, sizeof(T)),
                 bytes(gru::gates, sizeof(T)),
                 bytes(1, sizeof(T)),
                 0,
                 bytes(1, sizeof(T)),
                 bytes(backward::gradient_kinds, sizeof(gradient)),
                 bytes(backward::gradient_kinds, sizeof(T))};
  for (int gate = 0; gate < gru::gates; ++gate) job.of_h_offsets[gate] = bytes(gate, sizeof(T));
  for (int kind = 0; kind < backward::gradient_kinds; ++kind) {
    job.d_gate_offsets[kind] = bytes(kind, sizeof(gradient));
    job.narrowed_offsets[kind] = bytes(kind, sizeof(T));
  }

  backward::cell_walk<T>& walk = job.walks[0];
  walk.of_x = gpu.normal<T>({positions, gru::gates, hidden}).data();
  walk.of_h = gpu.normal<T>({positions, gru::gates, hidden}).data();
  walk.previous = gpu.normal<T>({positions, hidden}).data();
  walk.factor = gpu.normal<T>({positions, hidden}).data();
  walk.d_gates = gpu.poisoned<gradient>({positions, backward::gradient_kinds, hidden}).data();
  walk.carried = gpu.normal<float>({batch, backward::carried_kinds, hidden}).data();
  walk.narrowed = gpu.poisoned<T>({positions, backward::gradient_kinds, hidden}).data();
  walk.range = reinterpret_cast<backward::gradient_range*>(gpu.uniform<float>({2}, 0, 1).data());
  walk.packed.constants = gpu.uniform<float>({gru::unit_constants, hidden}, 0, 0.02).data();
  walk.packed.padded = hidden;
  walk.fragments = reinterpret_cast<const uint4*>(gpu.normal<__half>({parts, gru::gates, hidden, hidden}).data());
  walk.direction = 1;
  walk.steps = steps;
  return job;
}

template <class T>
race backward_race_on(int hidden, int batch) {
  namespace backward = gru::backward;
  constexpr int parts = std::is_same_v<T, float> ? 2 : 1;
  constexpr int steps = 200;
  const tw::detail::device_facts device =
      example::unwrap(tw::detail::inspect_device<backward::recurrence_launcher<T>>({}));
  gru::problem stack;
  stack.hidden = hidden;
  backward::recurrence_launcher<T> launcher(device);
  example::check(launcher.load(stack, parts));
  support::device_pool gpu;
  const backward::recurrence<T> job = random_recurrence<T>(gpu, hidden, batch, steps, parts);

  race teams;
  for (int team = 0; team < static_cast<int>(launcher.menu().size()); ++team) {
    const backward::team_kind kind = launcher.menu()[static_cast<std::size_t>(team)];
    const double best = kind.cycles(hidden, batch, 1, std::min(batch, kind.most_samples()));
    for (int samples = 1; samples <= std::min(batch, kind.most_samples()); ++samples) {
      if (kind.cycles(hidden, batch, 1, samples) > hopeless * best) continue;
      teams.push_back(time_candidate<backward::costs>(
          [&](cudaStream_t stream) { return launcher.run(job, {0, 1, steps, team, samples}, stream); },
          [=](const backward::costs& costs) { return kind.cycles(hidden, batch, 1, samples, costs); }));
    }
  }
  return teams;
}

}  // namespace

sweep sweep_gru(void* workspace) {
  sweep timed = start_sweep<gru::costs>("include/tileweld/gru/kernels/costs.cuh");
  for (const int hidden : {64, 128, 256, 384, 512, 768, 1024}) {
    for (const int batch : {2, 12, 50, 200, 700}) {
      for (const int layers : {1, 3}) {
        for (const bool is_portable : {false, true}) {
          if (is_portable && hidden < 256) continue;
          timed.races.push_back(race_on<__half>(hidden, batch, layers, is_portable, workspace));
          timed.races.push_back(race_on<float>(hidden, batch, layers, is_portable, workspace));
        }
      }
    }
  }
  return timed;
}

sweep sweep_gru_backward() {
  sweep timed = start_sweep<gru::backward::costs>("include/tileweld/gru/backward/plan.cuh");
  for (const int hidden : {64, 128, 192, 256, 384, 512}) {
    for (const int batch : {8, 40, 120}) {
      timed.races.push_back(backward_race_on<__half>(hidden, batch));
      timed.races.push_back(backward_race_on<float>(hidden, batch));
    }
  }
  return timed;
}

}  // namespace refit
