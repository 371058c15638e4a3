// The twin of the fence for global memory, which is coherent here.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

inline void fence_async_global() { emulator::require_hopper("fence.proxy.async"); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
