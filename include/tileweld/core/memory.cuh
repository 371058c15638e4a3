// Device memory: the allocator hook, an owning buffer, and the carving of one allocation into arrays.
#pragma once

#include <tileweld/core/status.cuh>

#include <memory>
#include <utility>

TILEWELD_BEGIN_NAMESPACE

/// The alignment that a workspace, and whatever an allocator returns, must have. `cudaMalloc` gives it.
inline constexpr std::size_t memory_alignment = 256;

/// Where `create` gets device memory. Leave both functions null for `cudaMalloc` and `cudaFree`.
struct allocator {
  /// Returns `bytes` of device memory that `stream` may use at once, or null.
  void* (*allocate)(std::size_t bytes, cudaStream_t stream, void* context) = nullptr;
  /// Work that uses the memory may still be pending on the stream that it was allocated for.
  void (*deallocate)(void* data, std::size_t bytes, void* context) = nullptr;
  void* context = nullptr;
};

/// Device memory of the caller's, lent for one call.
struct device_span {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Owns device memory. It converts to `device_span`, so it can be passed as a workspace.
class buffer {
 public:
  buffer() = default;

  /// Stays empty if the memory cannot be had, which `run` then reports as a short workspace.
  explicit buffer(std::size_t bytes) {
    if (result<buffer> made = allocate(bytes)) swap(*made);
  }

  static result<buffer> allocate(std::size_t bytes, const allocator& source = {}, cudaStream_t stream = nullptr) {
    if ((source.allocate == nullptr) != (source.deallocate == nullptr)) {
      return status(errc::invalid_argument,
                    "allocator has only one of allocate and deallocate; expected both or neither");
    }
    buffer made;
    if (bytes == 0) return made;
    void* memory = nullptr;
    if (source.allocate != nullptr) {
      memory = source.allocate(bytes, stream, source.context);
    } else if (const status done = detail::from_cuda(cudaMalloc(&memory, bytes), "cudaMalloc");
               !done && done.code() != errc::out_of_memory) {
      return done;
    }
    if (memory == nullptr) return detail::fail(errc::out_of_memory, "out of device memory: asked for %zu bytes", bytes);
    made.span_ = {memory, bytes};
    made.source_ = source;
    if (!detail::is_aligned(memory, memory_alignment)) {
      return detail::fail(errc::invalid_argument, "allocator returned %p; expected a multiple of %zu bytes", memory,
                          memory_alignment);
    }
    return made;
  }

  buffer(buffer&& other) noexcept { swap(other); }
  buffer& operator=(buffer&& other) noexcept {
    buffer(std::move(other)).swap(*this);
    return *this;
  }
  buffer(const buffer&) = delete;
  buffer& operator=(const buffer&) = delete;

  ~buffer() {
    if (span_.data == nullptr) return;
    if (source_.deallocate != nullptr) {
      source_.deallocate(span_.data, span_.bytes, source_.context);
    } else {
      static_cast<void>(cudaFree(span_.data));
    }
  }

  void* data() const { return span_.data; }
  std::size_t bytes() const { return span_.bytes; }
  operator device_span() const { return span_; }

 private:
  void swap(buffer& other) noexcept {
    std::swap(span_, other.span_);
    std::swap(source_, other.source_);
  }

  device_span span_;
  allocator source_;
};

namespace detail {

/// Carries its deleter, so that a class can hold, move and destroy an engine that plain C++ never sees defined.
template <class Engine>
using owner = std::unique_ptr<Engine, void (*)(Engine*)>;

/// Carves aligned arrays from one allocation. Without a base it only counts, so one routine both sizes and carves.
class arena {
 public:
  explicit arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* take(index_t count) {
    void* start = base_ == nullptr ? nullptr : base_ + bytes_;
    bytes_ += round_up(static_cast<std::size_t>(count) * sizeof(T), memory_alignment);
    return static_cast<T*>(start);
  }

  /// Takes in what a copy of this arena has carved. Copies made at one point share their room.
  void cover(const arena& copy) { bytes_ = greatest(bytes_, copy.bytes_); }

  std::size_t bytes() const { return bytes_; }

 private:
  char* base_;
  std::size_t bytes_ = 0;
};

}  // namespace detail
TILEWELD_END_NAMESPACE
