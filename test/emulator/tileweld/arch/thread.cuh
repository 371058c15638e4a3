// The twin of a thread's fresh index.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline int fresh_thread_index() { return static_cast<int>(threadIdx.x); }
inline unsigned fresh_block_index() { return blockIdx.x; }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
