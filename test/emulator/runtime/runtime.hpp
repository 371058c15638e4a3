// What stands in for libcudart. Device memory is host memory, and a call returns when its work is done.
#pragma once

#include <mutex>

#include "emulator/machine.hpp"

namespace emulator {

/// Held around all work, and around the runtime's tables.
extern std::mutex runtime_mutex;

int current_ordinal();
inline const card& current_card() { return settings.cards[current_ordinal()]; }

/// Leaves the error for cudaGetLastError, and returns it.
cudaError_t failed(cudaError_t error);

template <class T, class U>
cudaError_t answer(T* to, U value) {
  *to = value;
  return cudaSuccess;
}

/// `partition` is the card of the stream's green context, or null.
cudaStream_t make_stream(card* partition);
card* partition_of(cudaStream_t stream);
bool is_capturing(cudaStream_t stream);

/// Whether the card allows the value.
bool set_attribute(const void* kernel, cudaFuncAttribute attribute, int value);

/// Does the work now, or records it in the stream's graph.
cudaError_t enqueue(cudaStream_t stream, action work);

/// The error of a call that allocates or synchronises while this thread captures a graph.
cudaError_t refuse_in_capture();

}  // namespace emulator
