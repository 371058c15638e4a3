// The twin of CUB's block reduction.
#pragma once

#include <cub/warp/warp_reduce.cuh>

// NOLINTBEGIN(readability-identifier-naming): CUB's names.
namespace cub {

template <class T, int Threads>
class BlockReduce {
 public:
  using TempStorage = reduction_storage<T, Threads>;

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {
    if (blockDim.x != Threads) emulator::fault("a block of %u threads uses a collective of %d", blockDim.x, Threads);
  }

  template <class Operation>
  T Reduce(T own, Operation operation) {
    return storage_.reduce(threadIdx.x, own, operation, [] { __syncthreads(); });
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
