#include "support/background_load.hpp"

#include <cublas_v2.h>

#include "support/graph.hpp"
#include "support/pools.hpp"

namespace support {
namespace {

void check_cublas(cublasStatus_t outcome) {
  if (outcome != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(outcome));
}

/// Made once, since cuBLAS takes longer to start than a test to run.
class neighbours {
 public:
  neighbours() {
    cublasHandle_t handle = nullptr;
    check_cublas(cublasCreate(&handle));
    cublas_.reset(handle);
    multiply(nullptr);
    check_cuda(cudaDeviceSynchronize());
  }

  /// Larger than L2.
  void copy(cudaStream_t stream) const {
    check_cuda(cudaMemcpyAsync(bytes_.data(), bytes_.data() + copy_bytes, copy_bytes, cudaMemcpyDefault, stream));
  }

  /// Its few, long tiles take some of the multiprocessors and leave the rest.
  void multiply(cudaStream_t stream) const {
    const float one = 1;
    const float zero = 0;
    check_cublas(cublasSetStream(cublas_.get(), stream));
    check_cublas(cublasGemmEx(cublas_.get(), CUBLAS_OP_T, CUBLAS_OP_N, side, side, depth, &one, operand_.data(),
                              CUDA_R_16F, depth, operand_.data(), CUDA_R_16F, depth, &zero, product_.data(), CUDA_R_32F,
                              side, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

 private:
  static constexpr index_t copy_bytes = 64 << 20;
  static constexpr int side = 768;
  static constexpr int depth = 4096;

  device_pool gpu_;
  tw::view<std::uint8_t, 1> bytes_ = gpu_.poisoned<std::uint8_t>({2 * copy_bytes});
  tw::view<__half, 2> operand_ = gpu_.normal<__half>({side, depth});
  tw::view<float, 2> product_ = gpu_.poisoned<float>({side, side});
  std::unique_ptr<cublasContext, decltype(&cublasDestroy)> cublas_{nullptr, cublasDestroy};
};

}  // namespace

background_load::background_load() {
  static const neighbours& shared = *new neighbours;  // never destroyed: the runtime may go first
  const auto keep_busy = [this](void (neighbours::*enqueue)(cudaStream_t) const) {
    constexpr int in_flight = 16;
    const unique_stream stream = make_stream();
    while (!stopping_) {
      for (int i = 0; i < in_flight; ++i) (shared.*enqueue)(stream.get());
      check_cuda(cudaStreamSynchronize(stream.get()));
    }
  };
  workers_[0] = std::async(std::launch::async, keep_busy, &neighbours::copy);
  workers_[1] = std::async(std::launch::async, keep_busy, &neighbours::multiply);
}

}  // namespace support
