// Runs and trains every operator at a realistic size, checks it against float64, and prints what it found.
#include <sstream>

#include "common/example.hpp"
#include "tour/host_tour.hpp"
#include "trial.hpp"

namespace {

constexpr const char* stops = R"(name,operator,precision,shape
FFT convolution,fft_conv,fp32,B=16 D=768 L=4096
Hyena,hyena,bf16,B=16 D=512 L=2048
Triangle update,triangle,bf16,B=1 N=1024 C=128 H=128
Dilated convolution,dilated_conv,fp16,B=128 C=32 L=15000 K=11 dilation=4
ODE sampler,ode,bf16,B=65536 dim=64 hidden=256 layers=2 steps=50
GRU,gru,fp32,T=512 B=10 I=128 H=256 layers=6 directions=1
train_fft_conv,fft_conv,fp32,B=16 D=768 L=4096
train_hyena,hyena,bf16,B=16 D=512 L=2048
train_triangle,triangle,bf16,B=1 N=256 C=128 H=128
train_dilated_conv,dilated_conv,bf16,B=128 C=32 L=15000 K=11 dilation=4
train_ode,ode,bf16,B=1024 dim=64 hidden=256 layers=2 steps=50
train_gru,gru,fp32,T=512 B=10 I=128 H=256 layers=6 directions=1
)";

double tolerance(const bench::workload& row) {
  if (row.precision == "fp16") return support::tolerance<__half>();
  return row.precision == "bf16" ? support::tolerance<__nv_bfloat16>() : support::tolerance<float>(row.mode());
}

bool run_gpu_tour() {
  cudaDeviceProp card{};
  example::check(cudaGetDeviceProperties(&card, 0));
  std::printf("tileweld on the %s. Errors are relative, against float64.\n\n", card.name);
  std::printf("%-20s %-5s %9s %8s %-6s %s\n", "operator", "type", "time, us", "error", "", "kernel");
  std::istringstream text(stops);
  bool accurate = true;
  for (const bench::workload& row : bench::read_workloads(text, "the tour")) {
    const bench::trial trial = bench::make_trial(row);
    const double time = bench::median_microseconds(trial.run);
    const double error = trial.error();
    const bool passed = error <= tolerance(row) * (row.trains() ? 3 : 1);
    std::printf("%-20s %-5s %9.1f %8.1e %-6s %s\n", row.name.c_str(), row.precision.c_str(), time, error,
                passed ? "ok" : "WRONG", trial.kernel.c_str());
    std::string sizes;
    for (const auto& [key, size] : row.shape) sizes.append(" ").append(key).append("=").append(std::to_string(size));
    std::printf(" %s\n", sizes.c_str());
    accurate = accurate && passed;
  }
  return accurate;
}

}  // namespace

int main() {
  return example::guarded_main([] {
    if (example::gpu_present()) return run_gpu_tour() ? 0 : 1;
    std::puts("No GPU was found, so no kernel runs. These are the float64 host references, at small sizes.\n");
    return run_host_tour() ? 0 : 1;
  });
}
