// The driver's functions, which programs find through the runtime. A green context is a card with fewer SMs.
#include <cuda.h>

#include "emulator/runtime/runtime.hpp"

// NOLINTBEGIN(readability-identifier-naming): the driver's handles point to these.
struct CUdevResourceDesc_st : emulator::card {};
struct CUgreenCtx_st : emulator::card {};
// NOLINTEND(readability-identifier-naming)

namespace emulator {
namespace {

constexpr unsigned cluster_granule = 8;

CUresult set_function_attribute(CUfunction function, CUfunction_attribute attribute, int value) {
  const bool allowed = set_attribute(function, static_cast<cudaFuncAttribute>(attribute), value);
  return allowed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult describe_card(const card* device, CUdevResource* resource, CUdevResourceType /*type*/) {
  resource->sm.smCount = static_cast<unsigned>(device->multiprocessors);
  return CUDA_SUCCESS;
}

CUresult describe_device(CUdevice ordinal, CUdevResource* resource, CUdevResourceType type) {
  return describe_card(&settings.cards[ordinal], resource, type);
}

CUresult describe_context(CUgreenCtx context, CUdevResource* resource, CUdevResourceType type) {
  return describe_card(context, resource, type);
}

CUresult split(CUdevResource* part, unsigned* /*parts*/, const CUdevResource* whole, CUdevResource* /*rest*/,
               unsigned /*flags*/, unsigned multiprocessors) {
  part->sm.smCount = std::min(multiprocessors, whole->sm.smCount);
  return CUDA_SUCCESS;
}

CUresult generate_description(CUdevResourceDesc* description, CUdevResource* part, unsigned /*parts*/) {
  *description = new CUdevResourceDesc_st{current_card()};
  (*description)->multiprocessors = static_cast<int>(part->sm.smCount);
  (*description)->largest_cluster =
      std::min<int>(current_card().largest_cluster, part->sm.smCount % cluster_granule == 0 ? cluster_granule : 2);
  return CUDA_SUCCESS;
}

CUresult create_context(CUgreenCtx* context, CUdevResourceDesc description, CUdevice /*ordinal*/, unsigned /*flags*/) {
  *context = new CUgreenCtx_st{*description};
  delete description;
  return CUDA_SUCCESS;
}

CUresult destroy_context(CUgreenCtx context) {
  delete context;
  return CUDA_SUCCESS;
}

CUresult create_stream(CUstream* stream, CUgreenCtx context, unsigned /*flags*/, int /*priority*/) {
  *stream = make_stream(context);
  return CUDA_SUCCESS;
}

CUresult find_context(CUstream stream, CUgreenCtx* context) {
  *context = static_cast<CUgreenCtx>(partition_of(stream));
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

// Its twin must have the function's own type.
#define TWIN(name, twin) {#name, reinterpret_cast<void*>(static_cast<decltype(&(name))>(twin))}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* outcome) {
  const std::map<std::string, void*> functions = {TWIN(cuTensorMapEncodeTiled, cuTensorMapEncodeTiled),
                                                  TWIN(cuFuncSetAttribute, set_function_attribute),
                                                  TWIN(cuDeviceGetDevResource, describe_device),
                                                  TWIN(cuGreenCtxGetDevResource, describe_context),
                                                  TWIN(cuDevSmResourceSplitByCount, split),
                                                  TWIN(cuDevResourceGenerateDesc, generate_description),
                                                  TWIN(cuGreenCtxCreate, create_context),
                                                  TWIN(cuGreenCtxDestroy, destroy_context),
                                                  TWIN(cuGreenCtxStreamCreate, create_stream),
                                                  TWIN(cuStreamGetGreenCtx, find_context)};
  const auto found = functions.find(name);
  if (found == functions.end()) fault("the driver's %s is not emulated", name);
  if (outcome != nullptr) *outcome = cudaDriverEntryPointSuccess;
  return answer(function, found->second);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
