// The twin of CUB's warp reduction, which is inline PTX. As CUB promises, only the first lane gets the result.
#pragma once

#include <cstring>

// NOLINTBEGIN(readability-identifier-naming): CUB's names.
namespace cub {

template <class T, int Count>
struct reduction_storage {
  T items[Count];

  /// `meet` is a barrier of all `Count` threads. Those but the first get NaN.
  template <class Operation, class Meet>
  T reduce(unsigned thread, T own, Operation operation, const Meet& meet) {
    items[thread] = own;
    meet();
    for (int i = 1; thread == 0 && i < Count; ++i) own = operation(own, items[i]);
    if (thread != 0) std::memset(static_cast<void*>(&own), 0xff, sizeof own);
    return own;
  }
};

template <class T>
class WarpReduce {
 public:
  using TempStorage = reduction_storage<T, 32>;

  explicit WarpReduce(TempStorage& storage) : storage_(storage) {}

  template <class Operation>
  T Reduce(T own, Operation operation) {
    return storage_.reduce(threadIdx.x % 32, own, operation, [] { __syncwarp(); });
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
