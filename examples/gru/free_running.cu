// A kernel of one's own around `block_gru`: a GRU that is fed its own last output, as a vocoder or a controller is.
// No launcher can run that in one call. The result is checked against the reference on the inputs that it chose.
#include <tileweld/gru/block.cuh>
#include <tileweld/reference/gru.cuh>

#include <cmath>
#include <random>

#include "common/example.hpp"

namespace {

constexpr int hidden = 50;
constexpr int steps = 200;
using cell = tw::block_gru<hidden>;

struct tensors {
  tw::view<const float, 2> w_ih;   // [3 H, 1]
  tw::view<const float, 2> w_hh;   // [3 H, H]
  tw::view<const float, 1> b_hh;   // [3 H]
  tw::view<const float, 3> start;  // [1, batch, H]
  tw::view<float, 3> x;            // [steps, batch, 1]: written, as a record of what was fed back
  tw::view<float, 3> y;            // [steps, batch, H]
};

// A block runs eight samples. The next input is the sine of the state's first unit.
__global__ void __launch_bounds__(cell::threads) run_freely(tensors at) {
  __shared__ cell::storage shared;
  __shared__ float fed_back[2][cell::samples];
  const int first = static_cast<int>(blockIdx.x) * cell::samples;
  if (threadIdx.x < cell::samples) fed_back[0][threadIdx.x] = 1;

  cell gru(shared);
  gru.load_weights([&](int row, int k) { return at.w_hh(row, k); }, [&](int row) { return at.b_hh(row); });
  gru.set_state([&](int sample, int unit) { return at.start(0, first + sample, unit); });
  for (int t = 0; t < steps; ++t) {
    gru.step([&](int sample, int row) { return at.w_ih(row, 0) * fed_back[t % 2][sample]; },
             [&](int sample, int unit, float h) {
               at.y(t, first + sample, unit) = h;
               if (unit != 0) return;
               at.x(t, first + sample, 0) = fed_back[t % 2][sample];
               fed_back[1 - t % 2][sample] = sinf(8 * h);
             });
  }
}

std::vector<float> normal(int count, float scale, std::mt19937& random) {
  std::vector<float> values(static_cast<std::size_t>(count));
  for (float& value : values) value = std::normal_distribution<float>(0, scale)(random);
  return values;
}

}  // namespace

int main() {
  return example::guarded_main([] {
    if (!example::gpu_present()) return example::skip();
    constexpr int blocks = 4;
    constexpr int batch = blocks * cell::samples;
    constexpr int rows = 3 * hidden;
    std::mt19937 random(1);
    const std::vector<float> values[] = {normal(rows, 1, random), normal(rows * hidden, 0.14F, random),
                                         normal(rows, 0.2F, random), normal(batch * hidden, 1, random)};
    tw::gru_layer layer;
    layer.forward.w_ih = tw::view(values[0].data(), rows, 1);
    layer.forward.w_hh = tw::view(values[1].data(), rows, hidden);
    layer.forward.b_hh = tw::view(values[2].data(), rows);
    const tw::view start(values[3].data(), 1, batch, hidden);

    example::device_memory memory;
    const tensors at{memory.upload(layer.forward.w_ih),         memory.upload(layer.forward.w_hh),
                     memory.upload(layer.forward.b_hh),         memory.upload(start),
                     memory.allocate<float>({steps, batch, 1}), memory.allocate<float>({steps, batch, hidden})};
    run_freely<<<blocks, cell::threads>>>(at);
    example::check(cudaGetLastError());
    const std::vector<float> chosen = example::device_memory::download(at.x);
    const std::vector<float> got = example::device_memory::download(at.y);

    const std::vector<double> x(chosen.begin(), chosen.end());
    std::vector<double> want(got.size());
    tw::gru_args<double> args;
    args.x = tw::view(x.data(), steps, batch, 1);
    args.y = tw::view(want.data(), steps, batch, hidden);
    args.initial_state = start;
    example::check(tw::reference::gru({layer}, {}, args));
    int wrong = 0;
    for (std::size_t i = 0; i < got.size(); ++i) wrong += std::abs(got[i] - want[i]) < 1e-5 ? 0 : 1;
    std::printf("%d steps of %d samples in one kernel; %d of %zu outputs are 1e-5 or more from float64\n", steps, batch,
                wrong, got.size());
    return wrong == 0 ? 0 : 1;
  });
}
