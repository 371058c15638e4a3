// Index arithmetic in fewer instructions than the compiler would take.
#pragma once

#include <tileweld/core/config.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// Whether 0 <= position < end, in one comparison.
TILEWELD_HOST_DEVICE constexpr bool is_inside(int position, int end) {
  return static_cast<unsigned>(position) < static_cast<unsigned>(end);
}

/// Divides numbers from 0 to 2^31 - 1 with one multiplication, where the instruction set would take twenty
/// instructions. `Index` is int or unsigned.
template <class Index>
class basic_divisor {
 public:
  constexpr basic_divisor() = default;
  constexpr explicit basic_divisor(int by) : value_(static_cast<Index>(by)) {
    while (index_t{1} << shift_ < by) ++shift_;
    multiplier_ = static_cast<std::uint32_t>((((index_t{1} << shift_) - by) << 32) / by + 1);
  }

  TILEWELD_HOST_DEVICE constexpr Index value() const { return value_; }
  TILEWELD_HOST_DEVICE constexpr Index quotient(Index of) const {
    const auto n = static_cast<std::uint32_t>(of);
    return static_cast<Index>((static_cast<std::uint32_t>(std::uint64_t{n} * multiplier_ >> 32) + n) >> shift_);
  }
  TILEWELD_HOST_DEVICE constexpr Index remainder(Index of) const { return of - quotient(of) * value_; }

 private:
  Index value_ = 1;
  std::uint32_t multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace detail
TILEWELD_END_NAMESPACE
