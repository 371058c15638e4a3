// What training takes besides the operators: parameters, Adam, and a loop that shows its progress and its loss.
#pragma once

#include <cmath>
#include <numeric>
#include <random>

#include "common/example.hpp"
#include "common/progress.hpp"

namespace example {

template <int Rank>
struct parameter {
  tw::view<float, Rank> value;
  tw::view<float, Rank> gradient;
};

inline constexpr int block_threads = 256;
inline unsigned blocks_for(tw::index_t threads) { return static_cast<unsigned>((threads - 1) / block_threads + 1); }

/// The rows of `state` are the values, their gradients, and the running means of those and of their squares.
static __global__ void adam(tw::view<float, 2> state, float rate, float step) {
  constexpr float first_decay = 0.9F;
  constexpr float second_decay = 0.99F;
  const tw::index_t i = blockIdx.x * block_threads + threadIdx.x;
  if (i >= state.extent(1)) return;
  const float gradient = state(1, i);
  const float mean = state(2, i) += (1 - first_decay) * (gradient - state(2, i));
  const float square = state(3, i) += (1 - second_decay) * (gradient * gradient - state(3, i));
  state(0, i) -= rate * mean / (1 - powf(first_decay, step)) / (sqrtf(square / (1 - powf(second_decay, step))) + 1e-8F);
}

/// Holds all parameters side by side, so that one launch updates them.
class trainer {
 public:
  explicit trainer(device_memory& memory) : memory_(memory), state_(memory.allocate<float>({4, capacity})) {
    check(cudaMemset(state_.data(), 0, 4 * capacity * sizeof(float)));
  }

  /// It starts evenly spread between `centre - spread` and `centre + spread`.
  template <class... Extents>
  parameter<sizeof...(Extents)> add(float centre, float spread, Extents... extents) {
    std::vector<float> start((std::size_t{1} * ... * extents));
    for (float& value : start) value = centre + spread * std::uniform_real_distribution<float>(-1, 1)(random_);
    const tw::index_t first = std::exchange(count_, count_ + static_cast<tw::index_t>(start.size()));
    if (count_ > capacity) throw error("the model has more parameters than the trainer has room for");
    check(cudaMemcpy(&state_(0, first), start.data(), start.size() * sizeof(float), cudaMemcpyHostToDevice));
    return {tw::view(&state_(0, first), extents...), tw::view(&state_(1, first), extents...)};
  }

  /// `find_gradients(loss)` enqueues one forward and backward pass, and adds its loss to a float on the device. The
  /// rate rises to `top_rate` over the first twentieth of the steps, and then falls to zero.
  template <class FindGradients>
  void run(int steps, float top_rate, const FindGradients& find_gradients) {
    constexpr int steps_between_looks = 20;
    const tw::view<float, 1> losses = memory_.allocate<float>({steps});
    check(cudaMemset(losses.data(), 0, steps * sizeof(float)));
    progress_bar progress(steps);
    for (int step = 1; step <= steps; ++step) {
      find_gradients(&losses(step - 1));
      const float done = static_cast<float>(step) / static_cast<float>(steps);
      const float rate = top_rate * std::fmin(20 * done, 1 - done);
      adam<<<blocks_for(count_), block_threads>>>(state_.slice(1, 0, count_), rate, static_cast<float>(step));
      check(cudaGetLastError());
      if (step % steps_between_looks == 0) {
        progress.update(step, "loss %.4g", device_memory::download(losses.slice(0, step - 1, 1))[0]);
      }
    }
    progress.clear();
    plot(device_memory::download(losses));
    std::printf("%d steps on %lld parameters in %.1f s\n", steps, count_, progress.seconds());
  }

 private:
  static constexpr tw::index_t capacity = 1 << 20;

  /// The mean loss of each stretch of steps, on a logarithmic scale.
  static void plot(const std::vector<float>& losses) {
    constexpr std::ptrdiff_t columns = 50;
    constexpr int rows = 10;
    const std::ptrdiff_t stretch = static_cast<std::ptrdiff_t>(losses.size()) / columns;
    std::vector<double> heights;
    for (auto from = losses.begin(); heights.size() < columns; from += stretch) {
      heights.push_back(std::log(std::accumulate(from, from + stretch, 0.0) / static_cast<double>(stretch)));
    }
    const auto [lowest, highest] = std::minmax_element(heights.begin(), heights.end());
    const double pitch = (*highest - *lowest) / (rows - 1);
    for (int row = rows - 1; row >= 0; --row) {
      std::printf("%9.3g |", std::exp(*lowest + row * pitch));
      for (const double height : heights) std::putchar(std::lround((height - *lowest) / pitch) == row ? '*' : ' ');
      std::putchar('\n');
    }
  }

  device_memory& memory_;
  tw::view<float, 2> state_;
  tw::index_t count_ = 0;
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): the same model every time.
};

}  // namespace example
