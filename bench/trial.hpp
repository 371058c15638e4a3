// A workload made ready to run: random inputs on the device, a created operator, and a way to check the output.
#pragma once

#include <functional>
#include <string>

#include "common/error.hpp"
#include "support/graph.hpp"
#include "support/pools.hpp"
#include "workload.hpp"

namespace bench {

/// The two functions own what they use, typically through one shared_ptr to the pool, the operator and its arguments.
struct trial {
  /// One call of the public API, with default tiles.
  support::enqueue_function run;
  /// The relative error of what `run` last wrote, against the float64 reference, on a sample where that is slow.
  std::function<double()> error;
  std::size_t workspace_bytes = 0;
  std::string kernel;          // `description::kernel`
  std::size_t held_bytes = 0;  // where a row is about them
};

/// Calls `make(T{})` with the element type that the row's precision stores.
template <class Make>
trial with_element_type(const workload& row, const Make& make) {
  if (row.precision == "fp16") return make(__half{});
  if (row.precision == "bf16") return make(__nv_bfloat16{});
  return make(float{});
}

// One for each `operator` of a workloads file, in trials/. Failures throw.
trial make_fft_conv(const workload& row);
trial make_hyena(const workload& row);
trial make_hyena_mixer(const workload& row);
trial make_triangle(const workload& row);
trial make_dilated_conv(const workload& row);
trial make_splice_tower(const workload& row);
trial make_vocoder(const workload& row);
trial make_ode(const workload& row);
trial make_gru(const workload& row);
// For a row that `trains`.
trial make_training(const workload& row);

trial make_trial(const workload& row);

/// The median time, in microseconds, of the call replayed from a CUDA graph with L2 flushed before each replay.
double median_microseconds(const support::enqueue_function& run);

}  // namespace bench
