// A kernel of your own from the two device functions: a guided flow, whose field mixes two networks,
//
//     dx/dt = weak(x, t) + guidance * (strong(x, t) - weak(x, t)).
#include <tileweld/ode.cuh>
#include <tileweld/reference/ode.cuh>

#include <random>

#include "common/example.hpp"

extern template class tileweld::ode<float>;

namespace {

using mlp = tw::block_mlp<float>;
constexpr int dim = 6;
constexpr int batch = 100;
constexpr int steps = 8;
constexpr float guidance = 2.5;

__global__ void __launch_bounds__(mlp::threads)
    guided_flow(const __grid_constant__ tw::ode_network<float> strong_network,
                const __grid_constant__ tw::ode_network<float> weak_network,
                const __grid_constant__ tw::ode_integrator heun, tw::view<float, 2> state) {
  extern __shared__ mlp::storage storage[];
  mlp strong(strong_network, storage[0]);
  mlp weak(weak_network, storage[1]);

  const auto sample = [](int i) { return static_cast<int>(blockIdx.x) * mlp::samples + mlp::sample(i); };
  const auto held = [&](int i) { return sample(i) < state.extent(0) && mlp::feature(i) < state.extent(1); };
  float x[mlp::values];
  for (int i = 0; i < mlp::values; ++i) x[i] = held(i) ? state(sample(i), mlp::feature(i)) : 0;

  const auto field = [&](const float (&point)[mlp::values], float t, float (&velocity)[mlp::values]) {
    float guide[mlp::values];
    strong(point, t, guide);
    weak(point, t, velocity);
    for (int i = 0; i < mlp::values; ++i) velocity[i] += guidance * (guide[i] - velocity[i]);
  };
  float first_slope[mlp::values];
  heun.integrate(x, 0, 1, steps, field, {first_slope});

  for (int i = 0; i < mlp::values; ++i) {
    if (held(i)) state(sample(i), mlp::feature(i)) = x[i];
  }
}

std::vector<double> normal_values(std::size_t count, double scale, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, static_cast<float>(scale));
  std::vector<double> values(count);
  for (double& value : values) value = normal(random);
  return values;
}

/// A random network [x, t] -> hidden -> x, on the host and as an operator.
struct network {
  network(tw::index_t hidden, example::device_memory& device)
      : values(normal_values(hidden * (2 * dim + 1), 0.2, static_cast<unsigned>(hidden))),
        host{{{{tw::view(values.data(), hidden, dim + 1), {}}},
              {{tw::view(values.data() + hidden * (dim + 1), dim, hidden), {}}}}},
        solver(example::unwrap(tw::ode<float>::create(
            {{{device.upload(host.layers[0].linear)}, {device.upload(host.layers[1].linear)}}}))) {}

  std::vector<double> on_host(const std::vector<double>& x, double t) const {
    std::vector<double> y(x.size());
    tw::ode_field_args<double> args;
    args.x = tw::view(x.data(), batch, dim);
    args.y = tw::view(y.data(), batch, dim);
    args.t = t;
    example::check(tw::reference::ode(host, {}, args));
    return y;
  }

  std::vector<double> values;
  tw::ode_weights host;
  tw::ode<float> solver;
};

void solve_on_host(const network& strong, const network& weak, std::vector<double>& x) {
  const auto euler_step = [&](std::vector<double> from, double t) {
    const std::vector<double> guide = strong.on_host(from, t);
    const std::vector<double> base = weak.on_host(from, t);
    for (std::size_t i = 0; i < from.size(); ++i) from[i] += (base[i] + guidance * (guide[i] - base[i])) / steps;
    return from;
  };
  for (int step = 0; step < steps; ++step) {
    const std::vector<double> twice = euler_step(euler_step(x, 1.0 * step / steps), (step + 1.0) / steps);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = (x[i] + twice[i]) / 2;
  }
}

int solve_and_compare() {
  example::device_memory device;
  const network strong(200, device);
  const network weak(48, device);
  const tw::ode_network<float> strong_network = example::unwrap(strong.solver.network());
  const tw::ode_network<float> weak_network = example::unwrap(weak.solver.network());
  example::check(mlp::check(strong_network));
  example::check(mlp::check(weak_network));

  std::vector<double> want = normal_values(std::size_t{batch} * dim, 1, 0);
  const tw::view<float, 2> state = device.upload(tw::view(want.data(), batch, dim));
  constexpr int shared_bytes = 2 * sizeof(mlp::storage);
  example::check(cudaFuncSetAttribute(guided_flow, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  guided_flow<<<(batch + mlp::samples - 1) / mlp::samples, mlp::threads, shared_bytes>>>(
      strong_network, weak_network, example::unwrap(tw::ode_integrator::create(tw::ode_method::heun)), state);
  example::check(cudaGetLastError());

  solve_on_host(strong, weak, want);
  const std::vector<float> got = example::device_memory::download(state);
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    difference += (got[i] - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  const double error = std::sqrt(difference / norm);
  std::printf("guided flow: relative error %.1e against float64\n", error);
  return error <= 1e-5 ? 0 : 1;
}

}  // namespace

int main() {
  return example::guarded_main([] { return example::gpu_present() ? solve_and_compare() : example::skip(); });
}
