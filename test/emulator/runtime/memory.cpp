// Allocations, which start as poison and have AddressSanitizer's red zones around them.
#include <cstdlib>

#include "emulator/runtime/runtime.hpp"
#include "support/heap.hpp"

namespace emulator {
namespace {

constexpr std::size_t alignment = 256;
constexpr std::size_t copied_bytes_per_unit = 8;

/// What a capture allocates looks like host memory until its graph runs.
constexpr cudaMemoryType graph_memory = cudaMemoryTypeUnregistered;

struct allocation {
  std::size_t bytes;
  cudaMemoryType type;
  int ordinal;
};

// By their starts, highest first. It is never destroyed, since other statics free their memory at exit.
auto& allocations = *new std::map<const char*, allocation, std::greater<>>;

const allocation* allocation_at(const void* pointer) {
  const auto* byte = static_cast<const char*>(pointer);
  const auto below = allocations.lower_bound(byte);
  return below != allocations.end() && byte < below->first + below->second.bytes ? &below->second : nullptr;
}

cudaError_t allocate(void** data, std::size_t bytes, cudaMemoryType type) {
  if (bytes > current_card().memory_bytes) return failed(cudaErrorMemoryAllocation);
  if (const cudaError_t error = type == graph_memory ? cudaSuccess : refuse_in_capture()) return error;
  const std::scoped_lock lock(runtime_mutex);
  charge(bytes);
  if (posix_memalign(data, alignment, bytes) != 0) return failed(cudaErrorMemoryAllocation);
  std::memset(*data, poison, bytes);
  return answer(&allocations[static_cast<char*>(*data)], allocation{bytes, type, current_ordinal()});
}

}  // namespace

bool is_allocated(const void* byte) { return allocation_at(byte) != nullptr; }

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMalloc(void** data, size_t bytes) { return allocate(data, bytes, cudaMemoryTypeDevice); }

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  return allocate(data, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaMallocManaged(void** data, size_t bytes, unsigned /*flags*/) {
  return allocate(data, bytes, cudaMemoryTypeManaged);
}

cudaError_t cudaFree(void* data) {
  if (const cudaError_t error = refuse_in_capture()) return error;
  const std::scoped_lock lock(runtime_mutex);
  if (data != nullptr && allocations.erase(static_cast<char*>(data)) == 0) return failed(cudaErrorInvalidValue);
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t stream) {
  if (const cudaError_t error = allocate(data, bytes, graph_memory)) return error;
  return enqueue(stream, [start = static_cast<char*>(*data)] { allocations.at(start).type = cudaMemoryTypeDevice; });
}

/// A graph keeps its memory for the next replay.
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  return is_capturing(stream) ? cudaSuccess : cudaFree(data);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::scoped_lock lock(runtime_mutex);
  const allocation* found = allocation_at(pointer);
  *attributes = {};
  attributes->type = found != nullptr ? found->type : cudaMemoryTypeUnregistered;
  attributes->device = attributes->type != cudaMemoryTypeUnregistered ? found->ordinal : cudaInvalidDeviceId;
  return cudaSuccess;
}

/// The library asks only whether the node is accepted.
cudaError_t cudaGraphAddMemsetNode(cudaGraphNode_t* node, cudaGraph_t /*graph*/, const cudaGraphNode_t* /*earlier*/,
                                   size_t /*earlier_count*/, const cudaMemsetParams* memset) {
  const std::scoped_lock lock(runtime_mutex);
  return is_allocated(memset->dst) ? answer(node, nullptr) : failed(cudaErrorInvalidValue);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return enqueue(stream, [=] {
    charge(bytes / copied_bytes_per_unit);
    end_all_launches();
    std::memmove(to, from, bytes);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const support::uncounted_heap uncounted;
  return enqueue(stream, [=] {
    charge(bytes / copied_bytes_per_unit);
    end_all_launches();
    std::memset(to, value, bytes);
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = refuse_in_capture()) return error;
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
