#include "support/busy_card.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "support/background_load.hpp"
#include "support/green_context.hpp"

namespace support {
namespace {

/// One set of values for a call's inputs, and the outputs that a quiet card gives for them.
struct snapshot {
  std::vector<footprint> inputs;
  std::vector<footprint> outputs;
};

/// Dense copies of the tensors, each rotated by `shift` elements, which keeps the distribution of its values.
std::vector<footprint> copies_of(device_pool& gpu, const std::vector<footprint>& tensors, int shift = 0) {
  std::vector<footprint> copies;
  for (const footprint& tensor : tensors) {
    std::vector<double> values = device_values(tensor);
    if (!values.empty()) std::rotate(values.begin(), values.begin() + shift, values.end());
    write_device(copies.emplace_back(gpu.allocate(tensor)), values.data());
  }
  return copies;
}

tw::status run_on(const busy_call& call, const snapshot& values, cudaStream_t stream) {
  for (std::size_t i = 0; i < call.inputs.size(); ++i) copy_late(call.inputs[i], values.inputs[i], stream);
  return call.run(stream);
}

/// A green context may call for other kernels, so the outputs agree as two results within the widest bound do.
void require_close_in_green_contexts(const busy_call& call, const snapshot (&quiet)[2]) {
  static const auto& parts = *new std::array{green_context(2), green_context(8)};  // they outlive the runtime
  for (std::size_t turn = 0; turn < std::size(parts); ++turn) {
    const tw::status outcome = run_on(call, quiet[turn], parts[turn].stream());
    check_cuda(cudaStreamSynchronize(parts[turn].stream()));
    if (std::strstr(outcome.message(), "options.kernel") != nullptr) continue;  // it insists on large clusters
    REQUIRE_OK(outcome);
    error_sum error;
    const std::vector<double> got = device_values(call.outputs.front());
    const std::vector<double> want = device_values(quiet[turn].outputs.front());
    for (std::size_t i = 0; i < got.size(); ++i) error.add(got[i], want[i]);
    REQUIRE(error.relative() <= 2 * tolerance<__nv_bfloat16>());
  }
}

}  // namespace

void require_steady_on_busy_card(const busy_call& call) {
  device_pool gpu;
  const unique_stream stream = make_stream();
  snapshot quiet[] = {{copies_of(gpu, call.inputs), {}}, {copies_of(gpu, call.inputs, 1), {}}};
  for (snapshot& values : quiet) {
    REQUIRE_OK(run_on(call, values, stream.get()));
    values.outputs = copies_of(gpu, call.outputs);
  }
  REQUIRE_FALSE(call.outputs.empty());
  const std::vector<double> first_output = device_values(call.outputs.front());
  REQUIRE(std::all_of(first_output.begin(), first_output.end(), [](double value) { return std::isfinite(value); }));
  REQUIRE_FALSE(same_bits(quiet[0].outputs.front(), quiet[1].outputs.front()));
  require_close_in_green_contexts(call, quiet);

  const int repeats = count_from_environment("TILEWELD_BUSY_REPEATS", 2000);
  const tw::view<int, 1> differs = gpu.upload(std::vector<int>(static_cast<std::size_t>(repeats)));
  background_load load;
  tw::status outcome;
  for (int repeat = 0; repeat < repeats && outcome; ++repeat) {
    const snapshot& values = quiet[repeat % 2];
    outcome = run_on(call, values, stream.get());
    for (std::size_t i = 0; i < call.outputs.size(); ++i) {
      flag_difference(values.outputs[i], call.outputs[i], differs.data() + repeat, stream.get());
    }
  }
  check_cuda(cudaStreamSynchronize(stream.get()));
  load.finish();
  REQUIRE_OK(outcome);
  const std::vector<double> flags = device_values(footprint::of(differs));
  const auto calls_that_differ = std::count(flags.begin(), flags.end(), 1);
  REQUIRE(calls_that_differ == 0);
}

}  // namespace support
