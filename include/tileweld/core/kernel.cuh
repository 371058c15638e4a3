// A kernel with its launch shape: `create` loads it, and `run` launches it.
#pragma once

#include <tileweld/core/device.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

enum class launch_mode {
  plain,
  /// Programmatic dependent launch, wherever there are clusters. The kernel calls arch::wait_for_previous_grid() before
  /// it touches global memory, packed weights too: `set_weights` may be the previous launch.
  overlapped,
  /// All blocks are resident at once, or the launch fails.
  cooperative,
};

struct launch_shape {
  int threads = 256;
  int shared_bytes = 0;  // dynamic
  launch_mode mode = launch_mode::plain;
  int cluster = 1;  // blocks along x
};

struct grid_size {
  grid_size(index_t x, index_t y = 1, index_t z = 1)
      : blocks(static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)) {}

  dim3 blocks;
};

/// The runtime's form of a launch. It points into itself.
class launch_config {
 public:
  launch_config(grid_size grid, const launch_shape& shape, cudaStream_t stream)
      : config_{grid.blocks,
                dim3(static_cast<unsigned>(shape.threads)),
                static_cast<std::size_t>(shape.shared_bytes),
                stream,
                attributes_,
                0} {
    if (shape.cluster > 1)
      add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    if (shape.mode == launch_mode::cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;
    if (shape.mode == launch_mode::overlapped)
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  launch_config(const launch_config&) = delete;
  launch_config& operator=(const launch_config&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2] = {};
  cudaLaunchConfig_t config_;
};

/// The linker keeps one copy of the code that operators share, such as the GEMM's, so a kernel may come from a file
/// with other architectures than its operator's. It would then be empty, or not wait for the previous launch.
inline status check_architecture(const cudaFuncAttributes& image, const device_facts& device) {
  constexpr int portable_version = 80;
  if (image.ptxVersion >= (device.clusters ? cluster_version : portable_version) &&
      image.maxThreadsPerBlock != empty_kernel_threads) {
    return {};
  }
  return fail(errc::unsupported,
              "a kernel that this operator shares with another was taken from a file compiled for sm_%d; compile all "
              "files that hold tileweld's operators for the same architectures",
              image.ptxVersion);
}

/// Lets a kernel use all of the card's shared memory, and its largest clusters. The limit is the same whoever sets
/// it, so operators on several threads cannot race on it.
inline status load_function(const void* symbol, const device_facts& device) {
  cudaFuncAttributes attributes{};
  cudaFunction_t function = nullptr;
  int card_limit = 0;
  TILEWELD_TRY(from_cuda(cudaFuncGetAttributes(&attributes, symbol), "loading a kernel"));
  TILEWELD_TRY(check_architecture(attributes, device));
  TILEWELD_TRY(from_cuda(cudaGetFuncBySymbol(&function, symbol), "cudaGetFuncBySymbol"));
  TILEWELD_TRY(from_cuda(cudaDeviceGetAttribute(&card_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device.ordinal),
                         "cudaDeviceGetAttribute"));
  const auto set = device.driver.set_function_attribute;
  TILEWELD_TRY(from_driver(set(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               card_limit - static_cast<int>(attributes.sharedSizeBytes)),
                           "raising a kernel's shared memory"));
  if (!device.clusters) return {};
  return from_driver(set(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1), "allowing large clusters");
}

template <class FunctionPointer>
class kernel;

/// Only a loaded kernel can be launched, because loading one in `run` could synchronise.
template <class... Params>
class kernel<void (*)(Params...)> {
 public:
  using function_type = void (*)(Params...);

  kernel() = default;
  kernel(function_type function, const launch_shape& shape = {}) : function_(function), shape_(shape) {}

  explicit operator bool() const { return function_ != nullptr; }
  const launch_shape& shape() const { return shape_; }

  /// For a shape that depends on the call.
  kernel reshaped(const launch_shape& shape) const {
    kernel other = *this;
    other.shape_ = shape;
    return other;
  }

  kernel in_clusters_of(int blocks) const {
    return reshaped({shape_.threads, shape_.shared_bytes, shape_.mode, blocks});
  }

  status load(const device_facts& device) {
    if (function_ == nullptr) return {};
    TILEWELD_TRY(load_function(symbol(), device));
    overlaps_ = device.clusters;
    multiprocessors_ = device.multiprocessors;
    shared_limit_ = device.shared_bytes;
    return {};
  }

  /// How many blocks `stream` can run at once, in whole clusters, on `device.multiprocessors`. That is 0 if the card or
  /// its green context is too small for one cluster.
  result<int> resident_blocks(const device_facts& device, cudaStream_t stream = nullptr) const {
    int count = 0;
    if (shape_.cluster > 1) {
      const launch_config one(shape_.cluster, {shape_.threads, shape_.shared_bytes, {}, shape_.cluster}, stream);
      constexpr int portable_cluster = 8;
      if (shape_.cluster > portable_cluster) {
        const launch_config any(shape_.cluster, {shape_.threads, shape_.shared_bytes}, stream);
        TILEWELD_TRY(from_cuda(cudaOccupancyMaxPotentialClusterSize(&count, symbol(), any.get()), "sizing clusters"));
        if (count < shape_.cluster) return 0;
      }
      TILEWELD_TRY(from_cuda(cudaOccupancyMaxActiveClusters(&count, symbol(), one.get()), "counting clusters"));
      return count * shape_.cluster;
    }
    TILEWELD_TRY(from_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, symbol(), shape_.threads,
                                                                         static_cast<std::size_t>(shape_.shared_bytes)),
                           "counting blocks"));
    return count * device.multiprocessors;
  }

  /// An empty grid is no work. The shape is held to the options' shared-memory limit, so a test with the limit lowered
  /// fails where a smaller card would.
  status launch(grid_size grid, cudaStream_t stream, const Params&... params) const {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return {};
    if (shared_limit_ == 0) return {errc::unsupported, "a kernel was launched that create had not loaded"};
    if (shape_.shared_bytes > shared_limit_) {
      return fail(errc::unsupported, "a kernel needs %d bytes of shared memory; the limit is %d", shape_.shared_bytes,
                  shared_limit_);
    }
    launch_shape shape = shape_;
    if (shape.mode == launch_mode::overlapped && !overlaps_) shape.mode = launch_mode::plain;
    return from_cuda(cudaLaunchKernelEx(launch_config(grid, shape, stream).get(), function_, params...),
                     "launching a kernel");
  }

  /// Launches a grid-stride loop over `count` items: see `for_each_index`.
  status for_each(index_t count, cudaStream_t stream, const Params&... params) const {
    constexpr index_t blocks_per_multiprocessor = 16;
    return launch(least(ceil_div(count, shape_.threads), blocks_per_multiprocessor * multiprocessors_), stream,
                  params...);
  }

 private:
  const void* symbol() const { return reinterpret_cast<const void*>(function_); }

  function_type function_ = nullptr;
  launch_shape shape_;
  bool overlaps_ = false;
  int multiprocessors_ = 1;
  int shared_limit_ = 0;  // until it is loaded
};

/// Kernels that were given no function are passed over.
template <class... Kernels>
status load_kernels(const device_facts& device, Kernels&... kernels) {
  for (const status& loaded : {kernels.load(device)...}) TILEWELD_TRY(loaded);
  return {};
}

#if defined(__CUDACC__)
/// Calls `body(i)` once for every i below `count`, over the whole grid.
template <class Body>
TILEWELD_DEVICE void for_each_index(index_t count, const Body& body) {
  const index_t step = static_cast<index_t>(gridDim.x) * blockDim.x;
  for (index_t i = static_cast<index_t>(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}
#endif

}  // namespace detail
TILEWELD_END_NAMESPACE
