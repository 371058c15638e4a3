#include "support/green_context.hpp"

#include <tileweld/core/driver.cuh>

namespace support {
namespace {

void check(const tileweld::status& outcome) {
  if (!outcome) throw std::runtime_error(outcome.message());
}

template <class Function, class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  constexpr unsigned first_with_green_streams = 12050;
  Function function = nullptr;
  check(tileweld::detail::find_driver_call(function, name, first_with_green_streams));
  check(tileweld::detail::from_driver(function(arguments...), name));
}

}  // namespace

#define CALL_DRIVER(name, ...) call_driver<decltype(&(name))>(#name, __VA_ARGS__)

green_context::green_context(unsigned multiprocessors) {
  constexpr unsigned cluster_granule = 8;
  const unsigned flags = multiprocessors % cluster_granule == 0 ? 0 : CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING;
  int device = 0;
  CUdevResource card{};
  CUdevResource part{};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  CUstream stream = nullptr;
  check_cuda(cudaGetDevice(&device));
  CALL_DRIVER(cuDeviceGetDevResource, device, &card, CU_DEV_RESOURCE_TYPE_SM);
  CALL_DRIVER(cuDevSmResourceSplitByCount, &part, &parts, &card, nullptr, flags, multiprocessors);
  CALL_DRIVER(cuDevResourceGenerateDesc, &description, &part, parts);
  CALL_DRIVER(cuGreenCtxCreate, &context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  context_.reset(context, [](CUgreenCtx made) { CALL_DRIVER(cuGreenCtxDestroy, made); });
  CALL_DRIVER(cuGreenCtxStreamCreate, &stream, context, CU_STREAM_NON_BLOCKING, 0);
  stream_.reset(stream);
}

}  // namespace support
