// The first stage of the triangle update inside another kernel. The pair representation is never stored: the kernel
// makes it as it loads, z[i, j] = left[i] + right[j], and writes a and b with their channels last.
#include <tileweld/triangle/block.cuh>

#include <cmath>
#include <random>

#include "common/example.hpp"

extern template class tileweld::triangle<__half>;

namespace {

constexpr int length = 50;
constexpr int channels = 64;
constexpr int hidden = 32;
using block = tw::block_triangle<__half, channels, hidden>;

/// singles is [left or right, N, C]; sides is [a or b, N N, H].
__global__ void __launch_bounds__(block::threads)
    project_outer_sum(block::weights weights, tw::view<const float, 3> singles, tw::view<float, 3> sides) {
  __shared__ block::storage shared;
  const int first = static_cast<int>(blockIdx.x) * block::positions;
  block(shared, weights)
      .first_stage(
          min(block::positions, length * length - first),
          [&](int position, int c) {
            return singles(0, (first + position) / length, c) + singles(1, (first + position) % length, c);
          },
          [](int /*position*/) { return 1.0F; },
          [&](tw::triangle_side side, int position, int h, float value) {
            sides(static_cast<int>(side), first + position, h) = value;
          });
}

/// The relative error of a and b.
double error_of(const std::vector<float>& sides, const tw::view<float, 3>& singles,
                const tw::triangle_weights& weights) {
  const tw::view got(sides.data(), 2, length, length, hidden);
  double difference = 0;
  double size = 0;
  for (int i = 0; i < length; ++i) {
    for (int j = 0; j < length; ++j) {
      std::vector<double> x(channels);
      double mean = 0;
      for (int c = 0; c < channels; ++c) mean += (x[c] = singles(0, i, c) + singles(1, j, c)) / channels;
      double variance = 0;
      for (const double each : x) variance += (each - mean) * (each - mean) / channels;
      const auto apply = [&](const tw::linear_weights& layer, int h) {
        double sum = 0;
        for (int c = 0; c < channels; ++c) sum += layer.weight.load<double>(h, c) * (x[c] - mean);
        return sum / std::sqrt(variance + tw::triangle_options().epsilon);
      };
      for (int h = 0; h < hidden; ++h) {
        const double a = apply(weights.proj_a, h) / (1 + std::exp(-apply(weights.gate_a, h)));
        const double b = apply(weights.proj_b, h) / (1 + std::exp(-apply(weights.gate_b, h)));
        difference = std::hypot(difference, got(0, i, j, h) - a, got(1, i, j, h) - b);
        size = std::hypot(size, a, b);
      }
    }
  }
  return difference / size;
}

/// Lays the six layers out in one array of 2 C + 4 H rows.
tw::triangle_weights weights_in(const tw::view<float, 2>& rows) {
  tw::triangle_weights weights;
  int row = 0;
  for (tw::linear_weights* layer : {&weights.proj_a, &weights.gate_a, &weights.proj_b, &weights.gate_b}) {
    layer->weight = rows.slice(0, row, hidden);
    row += hidden;
  }
  weights.gate_out.weight = rows.slice(0, row, channels);
  weights.proj_out.weight = rows.slice(0, row + channels, channels).slice(1, 0, hidden);
  return weights;
}

int run() {
  constexpr int weight_rows = 2 * channels + 4 * hidden;
  std::mt19937 random(std::random_device{}());
  std::vector<float> numbers(std::size_t{weight_rows + 2 * length} * channels);
  for (float& each : numbers) each = std::normal_distribution<float>(0, 0.125F)(random);
  const tw::view host_rows(numbers.data(), weight_rows, channels);
  const tw::view host_singles(numbers.data() + host_rows.size(), 2, length, channels);

  example::device_memory memory;
  const auto update = example::unwrap(tw::triangle<__half>::create(weights_in(memory.upload(host_rows))));
  const auto sides = memory.allocate<float>({2, tw::index_t{length} * length, hidden});
  constexpr int blocks = (length * length + block::positions - 1) / block::positions;
  project_outer_sum<<<blocks, block::threads>>>(example::unwrap(block::weights_of(update)), memory.upload(host_singles),
                                                sides);
  example::check(cudaGetLastError());

  const double error = error_of(example::device_memory::download(sides), host_singles, weights_in(host_rows));
  std::printf("a and b of a %d x %d outer sum: relative error %.1e\n", length, length, error);
  return error <= 3e-3 ? 0 : 1;
}

}  // namespace

int main() {
  return example::guarded_main([] { return example::gpu_present() ? run() : example::skip(); });
}
