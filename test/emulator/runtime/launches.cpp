// Kernels' attributes, occupancy, and the limits of a launch.
#include "emulator/runtime/runtime.hpp"

namespace emulator {
namespace {

constexpr int most_threads = 1024;
constexpr int portable_cluster = 8;

/// What a kernel has been allowed on one card.
struct kernel_limits {
  u32 shared_bytes = 48 << 10;
  int cluster = portable_cluster;
};

kernel_limits& limits_of(const void* kernel) {
  static std::map<std::pair<int, const void*>, kernel_limits> limits;
  return limits[{current_ordinal(), kernel}];
}

grid_launch describe(const cudaLaunchConfig_t& config, const void* kernel) {
  const card* partition = partition_of(config.stream);
  grid_launch launch{kernel, partition != nullptr ? partition : &current_card(), config.gridDim, config.blockDim};
  launch.shared_bytes = static_cast<u32>(config.dynamicSmemBytes);
  for (const cudaLaunchAttribute* each = config.attrs; each < config.attrs + config.numAttrs; ++each) {
    if (each->id == cudaLaunchAttributeClusterDimension) launch.cluster = static_cast<int>(each->val.clusterDim.x);
    if (each->id == cudaLaunchAttributeCooperative) launch.cooperative = each->val.cooperative != 0;
    if (each->id == cudaLaunchAttributeProgrammaticStreamSerialization)
      launch.overlapped = each->val.programmaticStreamSerializationAllowed != 0;
  }
  return launch;
}

/// Registers are not counted, so this may be more than the card holds.
int blocks_per_multiprocessor(int threads, std::size_t shared_bytes) {
  const card& device = current_card();
  const auto by_shared = static_cast<int>((device.shared_bytes + shared_start) / (shared_bytes + shared_start));
  return std::min({device.has_sm90() ? 32 : 24, device.threads_per_multiprocessor / threads, by_shared});
}

int resident_blocks(const grid_launch& launch) {
  return blocks_per_multiprocessor(launch.threads(), launch.shared_bytes) * launch.device->multiprocessors;
}

cudaError_t check(const grid_launch& launch) {
  const std::scoped_lock lock(runtime_mutex);
  const kernel_limits& limits = limits_of(launch.kernel);
  const dim3 grid = launch.grid;
  const bool grid_fits = launch.blocks() > 0 && grid.x < 1U << 31 && grid.y < 1U << 16 && grid.z < 1U << 16;
  if (launch.threads() < 1 || launch.threads() > most_threads || !grid_fits) return cudaErrorInvalidConfiguration;
  if (launch.shared_bytes > limits.shared_bytes) return cudaErrorInvalidValue;
  const int largest_cluster = std::min({limits.cluster, launch.device->largest_cluster, resident_blocks(launch)});
  if (grid.x % launch.cluster != 0 || launch.cluster > largest_cluster) return cudaErrorInvalidClusterSize;
  const bool all_resident = launch.blocks() <= static_cast<u64>(resident_blocks(launch));
  return launch.cooperative && !all_resident ? cudaErrorCooperativeLaunchTooLarge : cudaSuccess;
}

}  // namespace

bool set_attribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const std::scoped_lock lock(runtime_mutex);
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && value <= current_card().shared_bytes) {
    limits_of(kernel).shared_bytes = static_cast<u32>(value);
    return true;
  }
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed && current_card().has_sm90()) {
    limits_of(kernel).cluster = value != 0 ? 2 * portable_cluster : portable_cluster;
    return true;
  }
  return attribute == cudaFuncAttributePreferredSharedMemoryCarveout;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, action body) {
  const grid_launch described = describe(config, kernel);
  if (const cudaError_t error = check(described)) return failed(error);
  return enqueue(config.stream, [described, body = std::move(body)] {
    settings.on_launch(described.kernel);
    run_grid(described, body);
  });
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->ptxVersion = compiled_arch;
  return answer(&attributes->maxThreadsPerBlock, most_threads);
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* kernel) {
  return answer(function, static_cast<cudaFunction_t>(const_cast<void*>(kernel)));
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  static_cast<void>(cudaGetLastError());  // as the real one does
  return set_attribute(kernel, attribute, value) ? cudaSuccess : failed(cudaErrorInvalidValue);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void* /*kernel*/, int threads,
                                                          size_t shared_bytes) {
  return answer(count, blocks_per_multiprocessor(threads, shared_bytes));
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* size, const void* kernel, const cudaLaunchConfig_t* config) {
  if (!current_card().has_sm90()) return failed(cudaErrorNotSupported);
  return answer(size, describe(*config, kernel).device->largest_cluster);
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel, const cudaLaunchConfig_t* config) {
  if (!current_card().has_sm90()) return failed(cudaErrorNotSupported);
  const grid_launch launch = describe(*config, kernel);
  return answer(count, launch.cluster > launch.device->largest_cluster ? 0 : resident_blocks(launch) / launch.cluster);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
