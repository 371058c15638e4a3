// Hands words from block to block through L2, in one trip where a counter with its fences would take three.
//
// Every word is its own flag. Its place is filled with ones before the launch and written once, and a reader loads it
// until it is anything else. As a float, or as a pair of 16-bit numbers, such a word is NaN, and so is its neighbour.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/status.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

inline constexpr std::uint32_t no_mail = 0xffffffff;

inline status clear_mail(void* start, index_t bytes, cudaStream_t stream) {
  return from_cuda(cudaMemsetAsync(start, no_mail & 0xff, static_cast<std::size_t>(bytes), stream), "cudaMemsetAsync");
}

TILEWELD_DEVICE void post(std::uint32_t* to, std::uint32_t word) { arch::store_relaxed(to, least(word, no_mail - 1)); }

/// Up to `Count` vectors in each lane of a warp, which lie side by side. Whole warps call the members.
template <int Count, int Words>
class mail {
 public:
  static constexpr int pitch = Words * warp_size;  // from one of a lane's vectors to its next

  /// Waits for nothing.
  TILEWELD_DEVICE void request(const std::uint32_t* first, int count) {
    const std::uint32_t* own = first + arch::lane_index() * Words;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < count) arch::load_relaxed(words[i], own + i * pitch);
    }
  }

  /// After `request` with the same arguments, or after `forget`.
  TILEWELD_DEVICE void await(const std::uint32_t* first, int count) {
    while (__any_sync(all_lanes, is_missing(count))) {
      arch::keep_waiting();
      request(first, count);
    }
  }

  TILEWELD_DEVICE void forget() { words[0][0] = no_mail; }

  std::uint32_t words[Count][Words] = {};

 private:
  TILEWELD_DEVICE bool is_missing(int count) const {
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < Count * Words; ++i) {
      if (i / Words < count) largest = greatest(largest, words[i / Words][i % Words]);
    }
    return largest == no_mail;
  }
};

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
