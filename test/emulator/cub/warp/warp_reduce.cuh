// The twin of CUB's warp reduction, which is inline PTX. As CUB promises, only the first lane gets the result.
#pragma once

#include <cstring>
#include <functional>

// NOLINTBEGIN(readability-identifier-naming): CUB's names.
namespace cub {

/// What a thread gets that CUB promises no result.
template <class T>
T undefined() {
  T value;
  std::memset(static_cast<void*>(&value), 0xff, sizeof value);
  return value;
}

template <class T>
class WarpReduce {
 public:
  struct TempStorage {};

  explicit WarpReduce(TempStorage& /*storage*/) {}

  template <class Operation>
  T Reduce(T own, Operation operation) {
    for (int distance = 1; distance < 32; distance *= 2) own = operation(own, __shfl_down_sync(~0U, own, distance));
    return threadIdx.x % 32 == 0 ? own : undefined<T>();
  }

  T Sum(T own) { return Reduce(own, std::plus<>{}); }
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
