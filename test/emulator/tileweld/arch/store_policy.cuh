// The twin of global stores with a cache policy.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

template <bool Streaming>
void store_global(void* to, uint4 x) {
  *static_cast<uint4*>(to) = x;
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
