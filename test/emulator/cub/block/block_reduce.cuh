// The twin of CUB's block reduction.
#pragma once

#include <cub/warp/warp_reduce.cuh>

// NOLINTBEGIN(readability-identifier-naming): CUB's names.
namespace cub {

template <class T, int Threads>
class BlockReduce {
 public:
  struct TempStorage {
    T items[Threads];
  };

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {
    if (blockDim.x != Threads) emulator::fault("a block of %u threads uses a collective of %d", blockDim.x, Threads);
  }

  template <class Operation>
  T Reduce(T own, Operation operation) {
    storage_.items[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x != 0) return undefined<T>();
    for (int i = 1; i < Threads; ++i) own = operation(own, storage_.items[i]);
    return own;
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
