// The sizes of a warp's products, for planners as well as kernels.
#pragma once

#include <tileweld/core/config.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

inline constexpr int group_samples = 8;  // on the narrow side of an `mma`
inline constexpr int chunk_bytes = 64;   // of k, in chunk_product.cuh

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
