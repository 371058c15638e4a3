// The one elementwise kernel: it moves states in and out, and adds stored slopes to them.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/ode/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

/// to = clamp(from + the weighted slopes), and the same in `operand` where that is given.
template <class T>
struct combination {
  using real = sum_t<T>;

  view<const real, 2> from;
  view<real, 2> to;
  view<wide_element_t<T>, 2> operand{};
  view<const real, 3> slopes{};  // as many as count
  real weights[ode_tableau::max_stages] = {};
  real low = -std::numeric_limits<real>::infinity();
  real high = std::numeric_limits<real>::infinity();
  unsigned* counters = nullptr;  // of layer_chain.cuh, to be cleared
};

template <class T>
__global__ void combine_kernel(const __grid_constant__ combination<T> job) {
  for_each_index(job.to.size(), [&](index_t i) {
    const index_t sample = i / job.to.extent(1);
    const index_t feature = i % job.to.extent(1);
    sum_t<T> value = job.from(sample, feature);
    for (int j = 0; j < job.slopes.extent(0); ++j) value += job.weights[j] * job.slopes(j, sample, feature);
    job.to(sample, feature) = clamped(value, job.low, job.high);
    if (job.operand.data() != nullptr) job.operand(sample, feature) = convert<wide_element_t<T>>(value);
  });
  if (job.counters != nullptr)
    for_each_index(counted_bands(job.to.extent(0)), [&](index_t band) { job.counters[band * counter_pitch] = 0; });
}

template <class T>
class combiner {
 public:
  status load(const device_facts& device) { return kernel_.load(device); }
  status run(const combination<T>& job, cudaStream_t stream) const {
    return kernel_.for_each(job.to.size(), stream, job);
  }

 private:
  kernel<void (*)(combination<T>)> kernel_{combine_kernel<T>};
};

template <class T>
combination<T> clamped_copy(const call<T>& args, view<const sum_t<T>, 2> from, view<sum_t<T>, 2> to) {
  combination<T> job{from, to};
  job.low = static_cast<sum_t<T>>(args.clamp_low);
  job.high = static_cast<sum_t<T>>(args.clamp_high);
  return job;
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
