// Launches a test's own kernel. The emulator's compiler can read this, but not CUDA's triple angle brackets.
#pragma once

#include <cuda_runtime.h>

#include <utility>

#include "support/device_access.hpp"

namespace support {

struct launch_shape {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

/// Throws if the launch is refused.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const launch_shape& shape, Args&&... args) {
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, shape.stream, nullptr, 0};
  check_cuda(cudaLaunchKernelEx(&config, kernel, std::forward<Args>(args)...));
}

}  // namespace support
