// Errors as values: `status`, and `result<T>` for calls that also return something.
#pragma once

#include <tileweld/core/config.cuh>

#include <cstdarg>
#include <cstdio>
#include <optional>
#include <utility>

TILEWELD_BEGIN_NAMESPACE

/// The kind of a failure. Later releases may append kinds.
enum class errc {
  ok,
  invalid_argument,  ///< A shape, pointer, option or workspace is wrong. Nothing was written.
  unsupported,       ///< The call is valid, but past a stated limit, or this build or card cannot run it.
  out_of_memory,     ///< The allocator returned nothing.
  wrong_device,      ///< The current device, or a tensor's, is not the operator's.
  cuda,              ///< The CUDA runtime or driver failed; `native_code` is its code.
  cufft,             ///< cuFFT failed; `native_code` is its code.
};

/// Success, or a failure with a message that names the argument, what it was and what was expected.
class [[nodiscard]] status {
 public:
  status() { message_[0] = '\0'; }
  status(errc code, const char* message, int native_code = 0) : code_(code), native_code_(native_code) {
    std::snprintf(message_, sizeof message_, "%s", message);
  }

  explicit operator bool() const { return code_ == errc::ok; }
  errc code() const { return code_; }
  int native_code() const { return native_code_; }
  /// Empty on success. Valid as long as this object.
  const char* message() const { return message_; }

  static constexpr int message_capacity = 312;

 private:
  errc code_ = errc::ok;
  int native_code_ = 0;
  char message_[message_capacity];
};

/// A value, or the failure that took its place. Test it before you dereference it.
template <class T>
class [[nodiscard]] result {
 public:
  result(T&& value) : value_(std::move(value)) {}
  result(const T& value) : value_(value) {}
  result(const status& error) : error_(error) {}

  explicit operator bool() const { return value_.has_value(); }
  const status& error() const { return error_; }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): as with std::expected, the test is the caller's.
  T& operator*() & { return *value_; }
  const T& operator*() const& { return *value_; }
  T&& operator*() && { return *std::move(value_); }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }
  // NOLINTEND(bugprone-unchecked-optional-access)

 private:
  std::optional<T> value_;
  status error_;
};

namespace detail {

inline status vfail(errc code, const char* prefix, const char* format, std::va_list arguments) {
  char text[status::message_capacity];
  const int used = least(std::snprintf(text, sizeof text, "%s", prefix), status::message_capacity - 1);
  std::vsnprintf(text + used, sizeof text - static_cast<std::size_t>(used), format, arguments);
  return {code, text};
}

TILEWELD_PRINTF(2, 3) inline status fail(errc code, const char* format, ...) {
  std::va_list arguments;
  va_start(arguments, format);
  const status failure = vfail(code, "", format, arguments);
  va_end(arguments);
  return failure;
}

/// The status of a runtime call. A failure is taken off the thread's last-error slot: it is reported here, once.
inline status from_cuda(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return {};
  static_cast<void>(cudaGetLastError());
  const errc code = error == cudaErrorMemoryAllocation ? errc::out_of_memory : errc::cuda;
  return {code, fail(code, "%s: %s", doing, cudaGetErrorString(error)).message(), static_cast<int>(error)};
}

inline status status_of(const status& outcome) { return outcome; }

template <class T>
status status_of(const result<T>& outcome) {
  return outcome.error();
}

}  // namespace detail
TILEWELD_END_NAMESPACE

// Returns the failure of a `status` or a `result` from the enclosing function. Not public.
#define TILEWELD_TRY(...)                                                                                      \
  do {                                                                                                         \
    if (const ::tileweld::status tileweld_tried = ::tileweld::detail::status_of(__VA_ARGS__); !tileweld_tried) \
      return tileweld_tried;                                                                                   \
  } while (false)
