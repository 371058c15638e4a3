// A non-blocking stream, and a call captured from it as a CUDA graph.
#pragma once

#include <tileweld/core/status.cuh>

#include <functional>
#include <memory>
#include <stdexcept>

#include "support/device_access.hpp"

namespace support {

using enqueue_function = std::function<tileweld::status(cudaStream_t)>;
using unique_stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using unique_graph = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;

inline unique_stream make_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

/// The strictest capture mode: it fails if the call allocates or synchronises.
inline unique_graph capture(const enqueue_function& enqueue, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  const tileweld::status enqueued = enqueue(stream);
  const cudaError_t captured = cudaStreamEndCapture(stream, &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
  if (!enqueued) throw std::runtime_error(enqueued.message());
  check_cuda(captured);
  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiate(&executable, graph, 0));
  return {executable, cudaGraphExecDestroy};
}

}  // namespace support
