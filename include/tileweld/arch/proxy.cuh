// A narrower form of `fence_async`.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// Orders the global memory that this thread has written or acquired before its later TMA loads. Hopper.
TILEWELD_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
