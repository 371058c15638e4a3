// The twin of a warpgroup's asynchronous product.
#pragma once

#include <tileweld/arch/math.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

enum class contiguous { k, mn };

template <class T, int Count>
void pin(T (& /*registers*/)[Count]) {}

template <class... Registers>
void wgmma_fence(Registers&... /*touched*/) {}

using emulator::wgmma_commit;

template <int Pending, class... Registers>
void wgmma_wait(Registers&... /*finished*/) {
  emulator::wgmma_wait(Pending);
}

template <class Operand, contiguous A = contiguous::k, contiguous B = contiguous::k, int Sums>
void wgmma(float (&sum)[Sums], std::uint64_t a, std::uint64_t b, bool accumulate = true) {
  emulator::wgmma({format_of<Operand>, 2 * Sums, sum, accumulate, b, B == contiguous::mn, a, A == contiguous::mn, {}});
}

template <class Operand, contiguous B = contiguous::k, int Sums>
void wgmma(float (&sum)[Sums], const std::uint32_t (&a)[4], std::uint64_t b, bool accumulate = true) {
  emulator::wgmma(
      {format_of<Operand>, 2 * Sums, sum, accumulate, b, B == contiguous::mn, 0, false, {a[0], a[1], a[2], a[3]}});
}

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
