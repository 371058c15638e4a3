// Built twice, as NAME = first_main and second_main, for different architectures. The two operators share their GEMM.
#include <tileweld/gru.cuh>

#include <algorithm>
#include <cstdio>
namespace tw = tileweld;

#ifndef NAME
#define NAME first_main
#endif

namespace {
struct own_tiles : tw::gru_grid_tiles {};
}  // namespace

int NAME() {
  constexpr int steps = 2;
  constexpr int batch = 128;
  constexpr int width = 64;
  constexpr int size = steps * batch * width;
  __half* x = nullptr;
  if (cudaMallocManaged(&x, sizeof(__half) * 2 * size) != cudaSuccess) return std::puts("no GPU"), 1;
  __half* y = x + size;
  std::fill_n(x, size, __float2half(0.125F));

  std::vector<tw::gru_layer> layers(1);
  layers[0].forward.w_ih = layers[0].forward.w_hh = tw::view(x, 3 * width, width);
  const auto gru = tw::gru<__half, own_tiles>::create(layers);
  if (!gru) return std::printf("create: %s\n", gru.error().message()), 0;
  tw::gru_args<__half> args;
  args.x = tw::view(x, steps, batch, width);
  args.y = tw::view(y, steps, batch, width);
  const tw::buffer workspace(gru->workspace_bytes(args));
  if (const auto done = gru->run(args, workspace); !done) return std::puts(done.message()), 1;
  if (cudaDeviceSynchronize() != cudaSuccess) return std::puts("a kernel failed"), 1;
  return std::printf("%.2f\n", __half2float(y[0])), 0;  // (1 - sigmoid(1)) tanh(1)
}
