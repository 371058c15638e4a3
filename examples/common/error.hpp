// The examples stop at the first failure, so they turn the library's status values into one exception.
#pragma once

#include <tileweld/core/status.cuh>

#include <stdexcept>
#include <utility>

namespace example {

/// Its message is ready for the user.
struct error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(const tileweld::status& outcome) {
  if (!outcome) throw error(outcome.message());
}

inline void check(cudaError_t outcome) { check(tileweld::detail::from_cuda(outcome, "CUDA")); }

template <class T>
T unwrap(tileweld::result<T> outcome) {
  check(outcome.error());
  return *std::move(outcome);
}

}  // namespace example
