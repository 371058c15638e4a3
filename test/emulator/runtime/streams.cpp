// Streams, which never overlap, and graphs, which are lists of work.
#include <utility>

#include "emulator/runtime/runtime.hpp"

// NOLINTBEGIN(readability-identifier-naming): the runtime's handles point to these.
struct CUgraph_st {
  std::vector<emulator::action> work;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  emulator::card* partition;
  int ordinal = emulator::current_ordinal();
  CUgraph_st* capture = nullptr;
};
// NOLINTEND(readability-identifier-naming)

namespace emulator {
namespace {

thread_local int captures = 0;

/// Null for the default streams.
CUstream_st* created(cudaStream_t stream) {
  return stream == cudaStreamLegacy || stream == cudaStreamPerThread ? nullptr : stream;
}

}  // namespace

cudaStream_t make_stream(card* partition) { return new CUstream_st{partition}; }
card* partition_of(cudaStream_t stream) { return created(stream) != nullptr ? stream->partition : nullptr; }
bool is_capturing(cudaStream_t stream) { return created(stream) != nullptr && stream->capture != nullptr; }

cudaError_t enqueue(cudaStream_t stream, action work) {
  if (created(stream) != nullptr && stream->ordinal != current_ordinal()) return failed(cudaErrorInvalidResourceHandle);
  if (is_capturing(stream)) {
    stream->capture->work.push_back(std::move(work));
  } else {
    const std::scoped_lock lock(runtime_mutex);
    work();
  }
  return cudaSuccess;
}

cudaError_t refuse_in_capture() { return captures > 0 ? failed(cudaErrorStreamCaptureUnsupported) : cudaSuccess; }

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaDeviceSynchronize() {
  expect_callers_kernel();
  return refuse_in_capture();
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaDeviceSynchronize(); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return answer(stream, make_stream(nullptr));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  ++captures;
  return answer(&stream->capture, new CUgraph_st);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  --captures;
  return answer(graph, std::exchange(stream->capture, nullptr));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned /*flags*/) { return answer(graph, new CUgraph_st); }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  return answer(executable, new CUgraphExec_st{*graph});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return enqueue(stream, [all = graph->work] {
    for (const action& work : all) work();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
