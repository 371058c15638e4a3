// The driver's functions that the runtime lacks. They come through the runtime, so that nothing links to libcuda.
#pragma once

#include <cuda.h>

#include <tileweld/core/status.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

struct driver_calls {
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map = nullptr;
  /// The runtime's own form clears the caller's pending error.
  decltype(&cuFuncSetAttribute) set_function_attribute = nullptr;
#if CUDA_VERSION >= 12040
  // Null under a driver from before green contexts.
  decltype(&cuStreamGetGreenCtx) green_context_of = nullptr;
  decltype(&cuGreenCtxGetDevResource) resource_of = nullptr;
#endif
};

/// `version` is the release whose form of the function is wanted.
template <class Function>
status find_driver_call(Function& function, const char* name, [[maybe_unused]] unsigned version) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  TILEWELD_TRY(from_cuda(cudaGetDriverEntryPointByVersion(name, &found, version, cudaEnableDefault), name));
#else
  TILEWELD_TRY(from_cuda(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault), name));
#endif
  function = reinterpret_cast<Function>(found);
  return found != nullptr ? status() : fail(errc::cuda, "the driver has no %s", name);
}

inline result<driver_calls> find_driver_calls() {
  constexpr unsigned first_release = 12000;
  driver_calls driver;
  TILEWELD_TRY(find_driver_call(driver.encode_tensor_map, "cuTensorMapEncodeTiled", first_release));
  TILEWELD_TRY(find_driver_call(driver.set_function_attribute, "cuFuncSetAttribute", first_release));
#if CUDA_VERSION >= 12040
  constexpr int green_release = 12040;
  int release = 0;
  TILEWELD_TRY(from_cuda(cudaDriverGetVersion(&release), "cudaDriverGetVersion"));
  if (release >= green_release) {
    TILEWELD_TRY(find_driver_call(driver.green_context_of, "cuStreamGetGreenCtx", green_release));
    TILEWELD_TRY(find_driver_call(driver.resource_of, "cuGreenCtxGetDevResource", green_release));
  }
#endif
  return driver;
}

inline status from_driver(CUresult outcome, const char* doing) {
  if (outcome == CUDA_SUCCESS) return {};
  const int code = static_cast<int>(outcome);
  return {errc::cuda, fail(errc::cuda, "%s: the driver's error %d", doing, code).message(), code};
}

/// The multiprocessors of the green context that a stream belongs to, or 0 if it may use the whole card.
inline result<int> green_multiprocessors([[maybe_unused]] const driver_calls& driver,
                                         [[maybe_unused]] cudaStream_t stream) {
#if CUDA_VERSION >= 12040
  CUgreenCtx context = nullptr;
  // The query fails on a thread that has no context yet, which will then get the primary one.
  if (driver.green_context_of != nullptr && driver.green_context_of(stream, &context) == CUDA_SUCCESS &&
      context != nullptr) {
    CUdevResource resource{};
    TILEWELD_TRY(
        from_driver(driver.resource_of(context, &resource, CU_DEV_RESOURCE_TYPE_SM), "asking a green context"));
    return static_cast<int>(resource.sm.smCount);
  }
#endif
  return 0;
}

}  // namespace detail
TILEWELD_END_NAMESPACE
