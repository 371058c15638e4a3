// A hint for loads that come later, where no register can hold their result until then.
#pragma once

#include <tileweld/arch/target.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

TILEWELD_DEVICE void prefetch_to_l1(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
