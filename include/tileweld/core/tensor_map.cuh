// TMA descriptors, made on the host from views.
#pragma once

#include <cuda.h>

#include <tileweld/core/device.cuh>
#include <tileweld/core/view.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

inline constexpr int tma_alignment = 16;

/// Whether TMA can address the tensor: the last axis contiguous, the start and every other stride a positive multiple
/// of 16 bytes, and extents that signed 32-bit coordinates cover.
template <class T, int Rank>
bool fits_tma(const view<T, Rank>& tensor) {
  bool fits =
      is_aligned(tensor.data(), tma_alignment) && (tensor.stride(Rank - 1) == 1 || tensor.extent(Rank - 1) == 1);
  for (int axis = 0; axis < Rank; ++axis) {
    const index_t pitch = tensor.stride(axis) * size_of(tensor.type());
    fits = fits && tensor.extent(axis) > 0 && tensor.extent(axis) < index_t{1} << 31;
    if (axis < Rank - 1 && tensor.extent(axis) > 1) fits = fits && pitch > 0 && pitch % tma_alignment == 0;
  }
  return fits;
}

/// Describes boxes of `tensor`. `box` is in the view's order, outermost first, as are the coordinates of
/// arch::tma_load. `swizzle_bytes` is 32, 64 or 128, or 16 for none. Loads read zeros outside the tensor, and stores
/// skip it, but for the rest of a row's last 16 bytes. With `round_to_tf32`, loads round floats to nearest, where the
/// tensor cores would truncate them.
/// `promotion` is how much L2 fetches on a miss: 256 bytes pay where the next box continues the same rows.
template <class T, int Rank>
status make_tensor_map(CUtensorMap& map, const device_facts& device, const view<T, Rank>& tensor,
                       const int (&box)[Rank], int swizzle_bytes, bool round_to_tf32 = false,
                       CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  const int element_bytes = size_of(tensor.type());
  cuuint64_t extents[Rank];
  cuuint64_t pitches[Rank];
  cuuint32_t sides[Rank];
  cuuint32_t steps[Rank];
  for (int i = 0; i < Rank; ++i) {
    const int axis = Rank - 1 - i;
    extents[i] = static_cast<cuuint64_t>(tensor.extent(axis));
    pitches[i] = static_cast<cuuint64_t>(tensor.extent(axis) > 1 ? tensor.stride(axis) * element_bytes : tma_alignment);
    sides[i] = static_cast<cuuint32_t>(box[axis]);
    steps[i] = 1;
  }
  const CUtensorMapDataType type = round_to_tf32                            ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : tensor.type() == element_type::float16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                   : element_bytes == 1                     ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2                     ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                   : element_bytes == 4                     ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                                            : CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  const auto encode = [&] {
    return device.driver.encode_tensor_map(&map, type, Rank, const_cast<void*>(static_cast<const void*>(tensor.data())),
                                           extents, pitches + 1, sides, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                           promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult outcome = encode();
  if (outcome == CUDA_ERROR_INVALID_CONTEXT) {
    // The runtime binds its context to a thread lazily, and this may be the thread's first call.
    TILEWELD_TRY(from_cuda(cudaSetDevice(device.ordinal), "cudaSetDevice"));
    outcome = encode();
  }
  return from_driver(outcome, "describing a tensor to TMA");
}

}  // namespace detail
TILEWELD_END_NAMESPACE
