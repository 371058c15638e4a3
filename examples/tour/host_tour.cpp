#include "tour/host_tour.hpp"

#include <tileweld/reference/dilated_conv.cuh>
#include <tileweld/reference/fft_conv.cuh>
#include <tileweld/reference/gru.cuh>
#include <tileweld/reference/hyena.cuh>
#include <tileweld/reference/ode.cuh>
#include <tileweld/reference/triangle.cuh>

#include <chrono>

#include "common/error.hpp"
#include "support/pools.hpp"

namespace {

using example::check;
using support::host_pool;

// Each function returns its output, which starts as NaN.
using output = support::footprint;

tw::linear_weights linear(host_pool& cpu, tw::index_t outputs, tw::index_t inputs) {
  return {cpu.normal({outputs, inputs}, 1 / std::sqrt(static_cast<double>(inputs))), cpu.normal({outputs}, 0.1)};
}

output run_fft_conv(host_pool& cpu) {
  tw::fft_conv_weights weights;
  weights.filter = cpu.normal({8, 256}, 1.0 / 16);
  tw::fft_conv_options options;
  options.max_length = 256;
  tw::fft_conv_args<double> args;
  args.u = cpu.normal({2, 8, 256});
  args.y = cpu.poisoned({2, 8, 256});
  check(tw::reference::fft_conv(weights, options, args));
  return output::of(args.y);
}

output run_hyena(host_pool& cpu) {
  tw::hyena_weights weights;
  weights.in_proj = linear(cpu, 48, 16);
  weights.mixer.gate_filters = {{cpu.normal({16, 3}), {}}, {cpu.normal({16, 3}), {}}};
  weights.mixer.long_filters = {{tw::hyena_silu_filter{linear(cpu, 64, 1), linear(cpu, 16, 64)}, {}}};
  weights.out_proj = linear(cpu, 16, 16);
  tw::hyena_options options;
  options.max_length = 128;
  tw::hyena_args<double> args;
  args.x = cpu.normal({2, 128, 16});
  args.y = cpu.poisoned({2, 128, 16});
  check(tw::reference::hyena(weights, options, args));
  return output::of(args.y);
}

output run_triangle(host_pool& cpu) {
  tw::triangle_weights weights;
  for (tw::linear_weights* layer :
       {&weights.proj_a, &weights.gate_a, &weights.proj_b, &weights.gate_b, &weights.proj_out, &weights.gate_out}) {
    *layer = linear(cpu, 16, 16);
  }
  tw::triangle_args<double> args;
  args.z = cpu.normal({1, 24, 24, 16});
  args.out = cpu.poisoned({1, 24, 24, 16});
  check(tw::reference::triangle(weights, {}, args));
  return output::of(args.out);
}

output run_dilated_conv(host_pool& cpu) {
  tw::dilated_conv_weights weights;
  weights.norm.mean = cpu.normal({16}, 0.1);
  weights.norm.variance = cpu.normal({16}, 0.1, 1);
  weights.weight = cpu.normal({16, 16, 11}, 0.1);
  tw::dilated_conv_options options;
  options.dilation = 4;
  tw::dilated_conv_args<double> args;
  args.x = args.residual = cpu.normal({2, 16, 300});
  args.y = cpu.poisoned({2, 16, 300});
  check(tw::reference::dilated_conv(weights, options, args));
  return output::of(args.y);
}

output run_ode(host_pool& cpu) {
  tw::ode_weights weights;
  weights.layers = {{linear(cpu, 32, 5)}, {linear(cpu, 32, 32)}, {linear(cpu, 4, 32)}};
  tw::ode_args<double> args;
  args.x = cpu.normal({64, 4});
  args.y = cpu.poisoned({64, 4});
  args.steps = 20;
  check(tw::reference::ode(weights, {}, args));
  return output::of(args.y);
}

output run_gru(host_pool& cpu) {
  std::vector<tw::gru_layer> layers(2);
  for (tw::gru_layer& layer : layers) {
    layer.forward.w_ih = cpu.normal({96, 32}, 0.2);
    layer.forward.w_hh = cpu.normal({96, 32}, 0.2);
  }
  const auto y = cpu.poisoned({50, 4, 32});
  tw::gru_args<double> args;
  args.x = cpu.normal({50, 4, 32});
  args.y = y;
  check(tw::reference::gru(layers, {}, args));
  return output::of(y);
}

}  // namespace

bool run_host_tour() {
  const std::pair<const char*, output (*)(host_pool&)> stops[] = {
      {"fft_conv", run_fft_conv},         {"hyena", run_hyena}, {"triangle", run_triangle},
      {"dilated_conv", run_dilated_conv}, {"ode", run_ode},     {"gru", run_gru}};
  bool finite = true;
  std::printf("%-14s %10s %10s %12s\n", "reference", "outputs", "time, ms", "output RMS");
  for (const auto& [name, run] : stops) {
    host_pool cpu;
    const auto start = std::chrono::steady_clock::now();
    const std::vector<double> values = support::host_values(run(cpu));
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    double squares = 0;
    for (const double value : values) squares += value * value;
    std::printf("%-14s %10zu %10.2f %12.4f\n", name, values.size(), time.count(),
                std::sqrt(squares / static_cast<double>(values.size())));
    finite = finite && std::isfinite(squares);
  }
  return finite;
}
