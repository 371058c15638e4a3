// block_fft_conv in a kernel of one's own: 16-bit audio clips get a room's echo, and are clipped, in one pass.
#include <tileweld/fft_conv/block.cuh>

#include <cmath>
#include <cstdint>
#include <random>

#include "common/example.hpp"

namespace {

using conv = tw::block_fft_conv<4096>;
constexpr int clips = 64;
constexpr int samples = 4000;
constexpr float loudest = 32767;

__global__ void __launch_bounds__(conv::threads) prepare_room(const float* response, conv::spectrum* room) {
  __shared__ conv::storage storage;
  conv(storage).prepare(*room, samples, [&](int k) { return response[k]; });
}

__global__ void __launch_bounds__(conv::threads) add_echo(const conv::spectrum* room, std::int16_t* audio) {
  __shared__ conv::storage storage;
  std::int16_t* clip = audio + blockIdx.x * samples;
  conv(storage).convolve(
      *room, samples, [&](int t) { return clip[t]; },
      [&](int t, float y) { clip[t] = static_cast<std::int16_t>(rintf(fminf(fmaxf(y, -loudest), loudest))); });
}

int run() {
  if (!example::gpu_present()) return example::skip();
  std::mt19937 random(std::random_device{}());
  std::normal_distribution<float> noise;
  std::vector<float> response(samples, 1);
  for (int k = 1; k < samples; ++k) response[k] = 0.05F * noise(random) * std::exp(static_cast<float>(-k) / 800);
  std::vector<std::int16_t> dry(std::size_t{clips} * samples);
  for (std::int16_t& sample : dry)
    sample = static_cast<std::int16_t>(std::clamp(8000 * noise(random), -loudest, loudest));

  example::device_memory gpu;
  const std::size_t bytes = dry.size() * sizeof(std::int16_t);
  auto* room = static_cast<conv::spectrum*>(gpu.workspace(sizeof(conv::spectrum)).data);
  auto* audio = static_cast<std::int16_t*>(gpu.workspace(bytes).data);
  std::vector<std::int16_t> wet(dry.size());
  example::check(cudaMemcpy(audio, dry.data(), bytes, cudaMemcpyHostToDevice));
  prepare_room<<<1, conv::threads>>>(gpu.upload(tw::view(response.data(), samples)).data(), room);
  add_echo<<<clips, conv::threads>>>(room, audio);
  example::check(cudaGetLastError());
  example::check(cudaMemcpy(wet.data(), audio, bytes, cudaMemcpyDeviceToHost));

  double worst = 0;
  const int last_clip = (clips - 1) * samples;
  for (int t = 0; t < samples; ++t) {
    double sum = 0;
    for (int k = 0; k <= t; ++k) sum += static_cast<double>(response[k]) * dry[last_clip + t - k];
    worst = std::max(worst, std::abs(wet[last_clip + t] - std::clamp<double>(sum, -loudest, loudest)));
  }
  std::printf("%d clips of %d samples; the last is within %.2f of a step of the direct sum\n", clips, samples, worst);
  return worst < 1 ? 0 : 1;
}

}  // namespace

int main() { return example::guarded_main(run); }
