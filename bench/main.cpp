// tileweld_bench [--workloads=FILE] [--verify=false] [--portable] [Google Benchmark's flags]
#include <benchmark/benchmark.h>

#include <fstream>
#include <sstream>

#include "common/example.hpp"
#include "trial.hpp"

namespace {

constexpr const char* default_workloads =
#include "default_workloads.inc"
    ;

struct settings {
  std::string workloads;
  bool verify = true;
  bool is_portable = false;
};

/// Reads the flags that Google Benchmark left.
settings parse_flags(int argc, char** argv) {
  const std::string workloads_flag = "--workloads=";
  settings chosen;
  for (const std::string& flag : std::vector<std::string>(argv + 1, argv + argc)) {
    if (flag.rfind(workloads_flag, 0) == 0) {
      chosen.workloads = flag.substr(workloads_flag.size());
    } else if (flag == "--verify=false" || flag == "--verify=true") {
      chosen.verify = flag == "--verify=true";
    } else if (flag == "--portable") {
      chosen.is_portable = true;
    } else {
      throw example::error("unknown flag " + flag +
                           "; expected --workloads=FILE, --verify=false, --portable or --benchmark_...");
    }
  }
  return chosen;
}

std::vector<bench::workload> load_workloads(const std::string& path) {
  if (path.empty()) {
    std::istringstream text(default_workloads);
    return bench::read_workloads(text, "bench/workloads");
  }
  std::ifstream file(path);
  if (!file) throw example::error(path + " cannot be read");
  return bench::read_workloads(file, path);
}

/// Returns whether the row ran.
bool measure(benchmark::State& state, const bench::workload& row, bool verify) {
  try {
    const bench::trial trial = bench::make_trial(row);
    while (state.KeepRunning()) state.SetIterationTime(1e-6 * bench::median_microseconds(trial.run));
    if (verify) state.counters["rel_error"] = trial.error();
    state.counters["workspace_bytes"] = static_cast<double>(trial.workspace_bytes);
    if (trial.held_bytes > 0) state.counters["held_bytes"] = static_cast<double>(trial.held_bytes);
    state.SetLabel(trial.kernel);
    return true;
  } catch (const std::exception& failure) {
    state.SkipWithError(failure.what());
    return false;
  }
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    benchmark::Initialize(&argc, argv);
    const settings chosen = parse_flags(argc, argv);
    std::vector<bench::workload> rows = load_workloads(chosen.workloads);
    for (bench::workload& row : rows) row.is_portable = chosen.is_portable;
    if (!example::gpu_present()) throw example::error("the benchmark needs a GPU, and none was found");

    cudaDeviceProp card{};
    example::check(cudaGetDeviceProperties(&card, 0));
    benchmark::AddCustomContext("gpu", card.name);
    benchmark::AddCustomContext("cuda_runtime", std::to_string(CUDART_VERSION));
    bool all_ran = true;
    for (const bench::workload& row : rows) {
      // One iteration, because each is already the median of many replays.
      benchmark::RegisterBenchmark(
          (row.name + '/' + row.precision).c_str(),
          [&](benchmark::State& state) { all_ran = measure(state, row, chosen.verify) && all_ran; })
          ->UseManualTime()
          ->Iterations(1)
          ->Unit(benchmark::kMicrosecond);
    }
    benchmark::RunSpecifiedBenchmarks();
    benchmark::Shutdown();
    return all_ran ? 0 : 1;
  });
}
