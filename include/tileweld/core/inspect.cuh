// Finds out, in `create`, which path the current card and this build can run.
#pragma once

#include <tileweld/core/device.cuh>

#include <utility>

// sm_90 and sm_90a images look alike to the host, but a launch bound that differs between them can be read back.
#define TILEWELD_HOPPER_MARK 96
#define TILEWELD_PORTABLE_MARK 64
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TILEWELD_IMAGE_MARK TILEWELD_HOPPER_MARK
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define TILEWELD_IMAGE_MARK TILEWELD_PORTABLE_MARK
#else
#define TILEWELD_IMAGE_MARK 32
#endif

TILEWELD_BEGIN_NAMESPACE
namespace detail {

template <class Engine>
__global__ void __launch_bounds__(TILEWELD_IMAGE_MARK) image_mark() {}

/// `Engine` is the class being created: it ties the mark to the translation unit that holds that class's kernels.
template <class Engine>
result<device_facts> inspect_device(const common_options& options) {
  device_facts device;
  TILEWELD_TRY(from_cuda(cudaGetDevice(&device.ordinal), "no usable GPU"));
  int major = 0;
  int minor = 0;
  const std::pair<int*, cudaDeviceAttr> wanted[] = {{&major, cudaDevAttrComputeCapabilityMajor},
                                                    {&minor, cudaDevAttrComputeCapabilityMinor},
                                                    {&device.multiprocessors, cudaDevAttrMultiProcessorCount},
                                                    {&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin},
                                                    {&device.l2_bytes, cudaDevAttrL2CacheSize}};
  for (const auto& [value, attribute] : wanted) {
    TILEWELD_TRY(from_cuda(cudaDeviceGetAttribute(value, attribute, device.ordinal), "cudaDeviceGetAttribute"));
  }
  if (major < 8) return fail(errc::unsupported, "this card is sm_%d%d; tileweld needs sm_80 or later", major, minor);
  if (options.shared_memory_limit != 0) {
    device.shared_bytes = static_cast<int>(least<std::size_t>(device.shared_bytes, options.shared_memory_limit));
  }

  cudaFuncAttributes image{};
  const status loaded = from_cuda(cudaFuncGetAttributes(&image, image_mark<Engine>), "loading the kernels");
  if (loaded.code() == errc::out_of_memory) return loaded;
  if (!loaded || image.maxThreadsPerBlock < TILEWELD_PORTABLE_MARK) {
    const char* suffix = major == 9 ? "a" : "";
    return fail(errc::unsupported,
                "this program holds no sm_80 or later code that the card can run (%s); compile with -arch=sm_%d%d%s, "
                "or set CMAKE_CUDA_ARCHITECTURES to %d%d%s",
                loaded ? "it was built for an older one" : loaded.message(), major, minor, suffix, major, minor,
                suffix);
  }

  if (options.force_portable) {
    device.why_portable = "force_portable is set";
  } else if (major != 9) {
    device.why_portable = "the card is not a Hopper GPU";
  } else if (image.maxThreadsPerBlock != TILEWELD_HOPPER_MARK) {
    device.why_portable = "the program was not compiled for sm_90a";
  } else if (device.shared_bytes < hopper_shared_bytes) {
    device.why_portable = "shared_memory_limit is under the 227 KB of the Hopper kernels";
  } else {
    device.hopper = true;
  }
  // Kernels that were compiled for sm_90a count on all of Hopper.
  const bool is_for_hopper = image.maxThreadsPerBlock == TILEWELD_HOPPER_MARK;
  device.clusters = is_for_hopper ? device.hopper : !options.force_portable && image.ptxVersion >= cluster_version;
  const result<driver_calls> driver = find_driver_calls();
  TILEWELD_TRY(driver);
  device.driver = *driver;
  return device;
}

}  // namespace detail
TILEWELD_END_NAMESPACE

#undef TILEWELD_IMAGE_MARK
#undef TILEWELD_PORTABLE_MARK
#undef TILEWELD_HOPPER_MARK
