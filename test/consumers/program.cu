#include <tileweld/dilated_conv.cuh>

#include <cstdio>
#include <vector>
namespace tw = tileweld;

int main() {
  constexpr int length = 1000, channels = 32, taps = 11, size = length * channels;
  std::vector<__half> host(size, __float2half(1));
  __half* x = nullptr;
  if (cudaMalloc(&x, 2 * size * sizeof(__half)) != cudaSuccess) return std::puts("no GPU"), 1;
  __half* y = x + size;
  cudaMemcpy(x, host.data(), size * sizeof(__half), cudaMemcpyHostToDevice);

  tw::dilated_conv_weights weights;
  weights.weight = tw::view(x, channels, channels, taps);  // all ones, like x
  tw::dilated_conv_options options;
  options.dilation = 4;
  auto conv = tw::dilated_conv<__half>::create(weights, options);  // checks, picks kernels, packs the weights
  if (!conv) return std::puts(conv.error().message()), 1;

  tw::dilated_conv_args<__half> args;
  args.x = args.residual = tw::view(x, 1, length, channels).transposed();  // channels last
  args.y = tw::view(y, 1, length, channels).transposed();
  if (auto done = conv->run(args); !done) return std::puts(done.message()), 1;  // only enqueues
  cudaMemcpy(host.data(), y, size * sizeof(__half), cudaMemcpyDeviceToHost);
  std::printf("%g on the %s path\n", __half2float(host[size / 2]), name_of(conv->describe(args).path));  // 32 * 11 + 1
  cudaFree(x);
}
