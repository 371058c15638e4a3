// What the examples share: device memory that frees itself, and a main that reports failures.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/core/memory.cuh>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "common/error.hpp"

namespace tw = tileweld;

namespace example {

inline bool gpu_present() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

/// Says why an example does nothing, and gives its exit status.
inline int skip(const char* reason = "this example needs a GPU, and none was found") {
  std::printf("skipped: %s\n", reason);
  return 0;
}

/// Runs `body` and returns its exit status; an exception is printed, and gives 1.
template <class Body>
int guarded_main(const Body& body) noexcept {
  try {
    return body();
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "error: %s\n", failure.what());
    return 1;
  }
}

/// Owns device tensors, and hands out dense views of them.
class device_memory {
 public:
  template <class T, int Rank>
  tw::view<T, Rank> allocate(const tw::index_t (&extents)[Rank]) {
    tw::index_t strides[Rank];
    tw::index_t count = 1;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      strides[axis] = count;
      count *= extents[axis];
    }
    return {static_cast<T*>(workspace(static_cast<std::size_t>(count) * sizeof(T)).data), extents, strides};
  }

  tw::device_span workspace(std::size_t bytes) { return buffers_.emplace_back(unwrap(tw::buffer::allocate(bytes))); }

  /// A host tensor of any type and strides, rounded to T. An absent one stays absent.
  template <class T = float, class U, int Rank>
  tw::view<T, Rank> upload(const tw::view<U, Rank>& host) {
    if (!host.present()) return {};
    tw::index_t extents[Rank];
    for (int axis = 0; axis < Rank; ++axis) extents[axis] = host.extent(axis);
    std::vector<T> values;
    append(values, host);
    const tw::view<T, Rank> device = allocate<T>(extents);
    check(cudaMemcpy(device.data(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return device;
  }

  template <class T = float>
  tw::linear_weights upload(const tw::linear_weights& host) {
    return {upload<T>(host.weight), upload<T>(host.bias)};
  }

  /// The elements of a dense device tensor, once the default stream has finished.
  template <class T, int Rank>
  static std::vector<std::remove_const_t<T>> download(const tw::view<T, Rank>& device) {
    std::vector<std::remove_const_t<T>> values(static_cast<std::size_t>(device.size()));
    check(cudaMemcpy(values.data(), device.data(), values.size() * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  template <class T, class U, int Rank>
  static void append(std::vector<T>& values, const tw::view<U, Rank>& host) {
    for (tw::index_t i = 0; i < host.extent(0); ++i) {
      if constexpr (Rank == 1) {
        values.push_back(host.template load<T>(i));
      } else {
        append(values, host.select(0, i));
      }
    }
  }

  std::vector<tw::buffer> buffers_;
};

}  // namespace example
