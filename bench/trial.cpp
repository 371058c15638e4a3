#include "trial.hpp"

#include <algorithm>
#include <memory>

namespace bench {
namespace {

using support::check_cuda;

std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreate(&event));
  return {event, cudaEventDestroy};
}

}  // namespace

trial make_trial(const workload& row) {
  if (row.trains()) {
#if defined(TILEWELD_WITH_TRAINING)
    return make_training(row);
#else
    throw example::error("this build has no training classes");
#endif
  }
#if defined(TILEWELD_WITH_FFT_CONV)
  if (row.operation == "fft_conv") return make_fft_conv(row);
#endif
#if defined(TILEWELD_WITH_HYENA)
  if (row.operation == "hyena") return make_hyena(row);
  if (row.operation == "hyena_mixer") return make_hyena_mixer(row);
#endif
#if defined(TILEWELD_WITH_TRIANGLE)
  if (row.operation == "triangle") return make_triangle(row);
#endif
#if defined(TILEWELD_WITH_DILATED_CONV)
  if (row.operation == "dilated_conv") return make_dilated_conv(row);
  if (row.operation == "splice_tower") return make_splice_tower(row);
  if (row.operation == "vocoder") return make_vocoder(row);
#endif
#if defined(TILEWELD_WITH_ODE)
  if (row.operation == "ode") return make_ode(row);
#endif
#if defined(TILEWELD_WITH_GRU)
  if (row.operation == "gru") return make_gru(row);
#endif
  throw example::error("this build has no operator '" + row.operation + "'");
}

double median_microseconds(const support::enqueue_function& run) {
  // Writing this much empties L2, and lasts long enough for the host to enqueue the replay behind it.
  constexpr std::size_t flush_bytes = std::size_t{256} << 20;
  constexpr std::size_t fewest_replays = 5;
  constexpr std::size_t most_replays = 31;
  constexpr double enough_microseconds = 1e5;

  const tw::buffer flush = example::unwrap(tw::buffer::allocate(flush_bytes));
  const support::unique_stream stream = support::make_stream();
  const auto start = make_event();
  const auto end = make_event();
  check_cuda(cudaDeviceSynchronize());
  const support::unique_graph graph = support::capture(run, stream.get());
  check_cuda(cudaGraphLaunch(graph.get(), stream.get()));

  std::vector<double> times;
  double total = 0;
  while (times.size() < fewest_replays || (times.size() < most_replays && total < enough_microseconds)) {
    float milliseconds = 0;
    check_cuda(cudaMemsetAsync(flush.data(), 0, flush_bytes, stream.get()));
    check_cuda(cudaEventRecord(start.get(), stream.get()));
    check_cuda(cudaGraphLaunch(graph.get(), stream.get()));
    check_cuda(cudaEventRecord(end.get(), stream.get()));
    check_cuda(cudaEventSynchronize(end.get()));
    check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
    total += times.emplace_back(1e3 * milliseconds);
  }
  std::sort(times.begin(), times.end());
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

}  // namespace bench
