// Random GRU stacks and calls on the device, and their errors against the reference. The benchmark shares them.
#pragma once

#include <tileweld/gru.cuh>
#include <tileweld/reference/gru.cuh>

#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/pools.hpp"

namespace gru_fixture {

using tw::index_t;

struct shape {
  index_t steps;
  index_t batch;
  index_t inputs;
  index_t hidden;
  std::string layers;  // a letter for each: f(orward), r(everse) or b(oth)

  index_t directions() const { return layers.back() == 'b' ? 2 : 1; }
  index_t cells() const { return static_cast<index_t>(layers.size()) + std::count(layers.begin(), layers.end(), 'b'); }

  std::string text() const {
    return "T=" + std::to_string(steps) + " B=" + std::to_string(batch) + " I=" + std::to_string(inputs) +
           " H=" + std::to_string(hidden) + " layers=" + layers;
  }
};

/// Normal weights scaled by fan-in.
template <class Weight>
std::vector<tw::gru_layer> random_layers(support::device_pool& gpu, const shape& sizes, bool biased = true,
                                         const support::placement& where = {}) {
  std::vector<tw::gru_layer> layers;
  index_t inputs = sizes.inputs;
  const index_t rows = 3 * sizes.hidden;
  const auto cell = [&] {
    tw::gru_weights weights;
    weights.w_ih = gpu.normal<Weight>({rows, inputs}, 1 / std::sqrt(static_cast<double>(inputs)), 0, where);
    weights.w_hh = gpu.normal<Weight>({rows, sizes.hidden}, 1 / std::sqrt(static_cast<double>(sizes.hidden)), 0, where);
    if (biased) weights.b_ih = gpu.normal<Weight>({rows}, 0.2);
    if (biased) weights.b_hh = gpu.normal<Weight>({rows}, 0.2);
    return weights;
  };
  for (const char kind : sizes.layers) {
    tw::gru_layer& layer = layers.emplace_back();
    if (kind != 'r') layer.forward = cell();
    if (kind != 'f') layer.reverse = cell();
    inputs = (kind == 'b' ? 2 : 1) * sizes.hidden;
  }
  return layers;
}

/// Dense inputs with an initial state, and poisoned outputs.
template <class T, class State = T>
tw::gru_args<T> random_args(support::device_pool& gpu, const shape& sizes) {
  tw::gru_args<T> args;
  args.x = gpu.normal<T>({sizes.steps, sizes.batch, sizes.inputs});
  args.y = gpu.poisoned<T>({sizes.steps, sizes.batch, sizes.directions(), sizes.hidden});
  args.initial_state = gpu.normal<State>({sizes.cells(), sizes.batch, sizes.hidden});
  args.final_state = gpu.poisoned<State>({sizes.cells(), sizes.batch, sizes.hidden});
  return args;
}

/// About one step in `spacing` starts from zero.
inline tw::view<const bool, 2> random_resets(support::device_pool& gpu, const shape& sizes, double spacing,
                                             const support::placement& where = {}) {
  support::host_pool cpu;
  const auto drawn = cpu.copy(gpu.uniform<float>({sizes.steps, sizes.batch}, 0, spacing));
  for (index_t i = 0; i < drawn.size(); ++i) drawn.data()[i] = drawn.data()[i] < 1 ? 1 : 0;
  return gpu.upload<bool>(drawn, where);
}

/// The same call for `count` samples, `step` apart.
template <class T>
tw::gru_args<T> some_samples(tw::gru_args<T> args, index_t first, index_t count, index_t step = 1) {
  const auto part = [&](const auto& tensor, int axis) {
    return tensor.present() ? tensor.slice(axis, first, count, step) : tensor;
  };
  args.x = part(args.x, 1);
  args.y = part(args.y.by_direction(), 1);
  args.initial_state = part(args.initial_state, 1);
  args.final_state = part(args.final_state, 1);
  args.lengths = part(args.lengths, 0);
  args.resets = part(args.resets, 1);
  return args;
}

/// The outputs of the reference, or of another `model` with its signature, for a call on the device.
/// It reads the inputs when it is made.
class expectation {
 public:
  template <class T>
  expectation(const std::vector<tw::gru_layer>& layers, const tw::gru_options& options, const tw::gru_args<T>& args,
              decltype(&tw::reference::gru) model = tw::reference::gru) {
    const auto copy = [&](const tw::gru_weights& cell) {
      return tw::gru_weights{cpu_.copy(cell.w_ih), cpu_.copy(cell.w_hh), cpu_.copy(cell.b_ih), cpu_.copy(cell.b_hh)};
    };
    std::vector<tw::gru_layer> host_layers;
    host_layers.reserve(layers.size());
    for (const tw::gru_layer& layer : layers) host_layers.push_back({copy(layer.forward), copy(layer.reverse)});
    const auto stack = tw::detail::gru::problem::of(layers, options);
    if (!stack) throw std::runtime_error(stack.error().message());

    y = cpu_.poisoned({args.x.extent(0), args.x.extent(1), stack->output_directions(), stack->hidden});
    state = cpu_.poisoned({stack->cells, args.x.extent(1), stack->hidden});
    tw::gru_args<double> host;
    host.x = cpu_.copy(args.x);
    host.y = y;
    host.initial_state = cpu_.copy(args.initial_state);
    host.final_state = state;
    host.lengths = cpu_.copy<int>(args.lengths);
    host.resets = cpu_.copy<bool>(args.resets);
    if (const tw::status done = model(host_layers, options, host); !done) throw std::runtime_error(done.message());
  }

  /// Of the outputs and of the final state that the call has written; 0 for one that it leaves out.
  template <class T>
  double output_error(const tw::gru_args<T>& args) {
    const tw::view<T, 4> got = tw::detail::gru::output_of(args, y.extent(3));
    return got.present() ? support::relative_error(cpu_.copy(got), y) : 0;
  }

  template <class T>
  double state_error(const tw::gru_args<T>& args) {
    return args.final_state.present() ? support::relative_error(cpu_.copy(args.final_state), state) : 0;
  }

  tw::view<double, 4> y;
  tw::view<double, 3> state;

 private:
  support::host_pool cpu_;
};

}  // namespace gru_fixture
