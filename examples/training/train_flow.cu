// Trains a flow from noise to a checkerboard by flow matching, and draws its samples.
//
//     train_flow IMAGE.ppm
//
// The network learns the velocity of a point on the straight line from a noise sample to a data sample.
#include <tileweld/ode_training.cuh>

#include "ode/picture.hpp"
#include "training/trainer.cuh"

extern template class tileweld::ode<__half>;
extern template class tileweld::training<tileweld::ode_field_traits<float>>;

namespace {

constexpr int batch = 2048;
constexpr int steps = 10000;

/// The rows of a batch as it is uploaded.
constexpr int position_row = 0;
constexpr int velocity_row = 2;
constexpr int time_row = 4;
constexpr int batch_rows = 5;

/// The data lie evenly on the eight dark squares of a board of 4 x 4 that covers [-2, 2] x [-2, 2].
void draw_batch(const tw::view<float, 2>& rows, std::mt19937& random) {
  std::uniform_real_distribution<float> uniform;
  std::normal_distribution<float> normal;
  for (int i = 0; i < batch; ++i) {
    const auto column = random() % 4;
    const float square[] = {static_cast<float>(column), static_cast<float>(random() % 2 * 2 + column % 2)};
    const float t = rows(time_row, i) = std::sqrt(uniform(random));  // the squares' edges form late
    for (int axis = 0; axis < 2; ++axis) {
      const float noise = normal(random);
      const float velocity = rows(velocity_row + axis, i) = square[axis] + uniform(random) - 2 - noise;
      rows(position_row + axis, i) = noise + t * velocity;
    }
  }
}

double share_on_dark_squares(const std::vector<float>& samples) {
  double hits = 0;
  for (std::size_t i = 0; i < samples.size(); i += 2) {
    const bool on_board = std::fabs(samples[i]) < 2 && std::fabs(samples[i + 1]) < 2;
    hits += on_board && (static_cast<int>(samples[i] + 2) + static_cast<int>(samples[i + 1] + 2)) % 2 == 0 ? 1 : 0;
  }
  return hits / picture::points;
}

/// The mean squared error, and its gradient.
__global__ void compare(tw::view<const float, 2> y, tw::view<const float, 2> wanted, tw::view<float, 2> d_y,
                        float* loss) {
  const unsigned i = blockIdx.x * example::block_threads + threadIdx.x;
  const float miss = y(i / 2, i % 2) - wanted(i / 2, i % 2);
  d_y(i / 2, i % 2) = miss / batch;
  atomicAdd(loss, miss * miss / (2 * batch));
}

int train(const std::string& image_path) {
  example::device_memory gpu;
  example::trainer trainer(gpu);
  tw::ode_weights weights;
  tw::ode_field_backward_args<float> back;
  int inputs = 3;
  for (const int outputs : {64, 64, 64, 64, 2}) {
    const float spread = 1 / std::sqrt(static_cast<float>(inputs));
    const auto weight = trainer.add(0, spread, outputs, std::exchange(inputs, outputs));
    const auto bias = trainer.add(0, spread, outputs);
    weights.layers.push_back({{weight.value, bias.value}});
    back.d_weights.layers.push_back({{weight.gradient, bias.gradient}});
  }
  auto network = example::unwrap(tw::ode_field_training<float>::create(weights));

  std::vector<float> drawn(std::size_t{batch_rows} * batch);
  const auto rows = gpu.allocate<float>({batch_rows, batch});
  const auto d_y = gpu.allocate<float>({batch, 2});
  back.forward.x = rows.slice(0, position_row, 2).transposed();
  back.forward.times = rows.select(0, time_row);
  back.forward.y = gpu.allocate<float>({batch, 2});
  back.d_y = d_y;
  const tw::device_span saved = gpu.workspace(network.saved_bytes(back.forward));
  const tw::device_span workspace = gpu.workspace(network.workspace_bytes(back.forward));

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same picture every time.
  trainer.run(steps, 1e-2F, [&](float* loss) {
    draw_batch(tw::view(drawn.data(), batch_rows, batch), random);
    example::check(cudaMemcpyAsync(rows.data(), drawn.data(), drawn.size() * sizeof(float), cudaMemcpyHostToDevice));
    example::check(network.set_weights(weights));
    example::check(network.forward(back.forward, saved, workspace));
    compare<<<2 * batch / example::block_threads, example::block_threads>>>(
        back.forward.y, rows.slice(0, velocity_row, 2).transposed(), d_y, loss);
    example::check(network.backward(back, saved, workspace));
  });

  const double share = share_on_dark_squares(picture::draw(weights, image_path));
  std::printf("%.1f%% of the samples lie on the dark squares\n", 100 * share);
  return share > 0.9 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc != 2) throw example::error("usage: train_flow IMAGE.ppm");
    return example::gpu_present() ? train(argv[1]) : example::skip();
  });
}
