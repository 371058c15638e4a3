// The powers of two that bring a block's `piece_sums` of gradients into the range of __half.
#pragma once

#include <tileweld/tile/split.cuh>
#include <tileweld/triangle/backward/kernels/layers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// Leaves what __half rounds off.
template <int Count>
TILEWELD_DEVICE void keep_remainders(float (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const float2 rounded = arch::unpack<__half>(arch::pack<__half>(values[i], values[i + 1]));
    values[i] -= rounded.x;
    values[i + 1] -= rounded.y;
  }
}

/// Of a thread's part of one of its two rows.
TILEWELD_DEVICE float row_amax(const piece_sums& sums, int row) {
  float amax = 0;
#pragma unroll
  for (int i = 2 * row; i < fused_positions / 2; i += 4) amax = fmaxf(amax, fmaxf(fabsf(sums[i]), fabsf(sums[i + 1])));
  return amax;
}

template <int Count>
TILEWELD_DEVICE void multiply_rows(float (&sums)[Count], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] *= factors[i / 2 % 2];
}

/// One for each position, over all warps' channels. Lane i has those of positions 2 i and 2 i + 1. Only exponents
/// count, so both bounds and scales travel as pairs of __nv_bfloat16.
class position_scales {
 public:
  using table = std::uint32_t[fused_threads / warp_size][warp_size];

  /// By each warp, before a barrier. `bound_of(i)` is for the position of the thread's i-th sum, in its first row.
  template <class Bound>
  TILEWELD_DEVICE static void offer(table& bounds, const Bound& bound_of) {
    constexpr int pairs = fused_positions / 8;
    const int thread = arch::fresh_thread_index();
    std::uint32_t words[pairs];
#pragma unroll
    for (int i = 0; i < pairs; ++i) words[i] = arch::pack<__nv_bfloat16>(bound_of(4 * i), bound_of(4 * i + 1));
    // In each step a lane hands half of its pairs to another row's lane, and takes over the other half.
#pragma unroll
    for (int half = pairs / 2; half > 0; half /= 2) {
      const bool is_later = (thread & 4 * half) != 0;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const std::uint32_t taken = __shfl_xor_sync(all_lanes, is_later ? words[i] : words[i + half], 4 * half);
        words[i] = __vmaxu2(is_later ? words[i + half] : words[i], taken);
      }
    }
    bounds[thread / warp_size][thread % warp_size] = words[0];
  }

  position_scales() = default;

  TILEWELD_DEVICE explicit position_scales(const table& bounds) {
    std::uint32_t largest = 0;
#pragma unroll
    for (const auto& of_warp : bounds) largest = __vmaxu2(largest, of_warp[arch::fresh_thread_index() % warp_size]);
    const float2 both = arch::unpack<__nv_bfloat16>(largest);
    pair_ = arch::pack<__nv_bfloat16>(tile::scale_to_exponent(both.x, top_exponent),
                                      tile::scale_to_exponent(both.y, top_exponent));
  }

  /// Of the thread's i-th sum, which is even, and the next.
  TILEWELD_DEVICE float2 of_sums(int i) const { return pair_at(tile::sum_column(arch::fresh_thread_index(), i)); }

  /// What a scaled 1 stands for.
  TILEWELD_DEVICE float unit_of(int position) const {
    const float2 both = pair_at(position);
    return tile::exact_inverse(position % 2 == 0 ? both.x : both.y);
  }

 private:
  TILEWELD_DEVICE float2 pair_at(int position) const {
    return arch::unpack<__nv_bfloat16>(__shfl_sync(all_lanes, pair_, position / 2));
  }

  std::uint32_t pair_ = 0;
};

/// One for each of a thread's two rows, over all the pieces so far. They only fall, and the totals follow them.
class row_scales {
 public:
  /// By a whole warp. Scales the gradients, of which `totals` are sums of multiples.
  template <int Count>
  TILEWELD_DEVICE void fit(piece_sums& gradients, float (&totals)[Count]) {
    constexpr int room = 4;  // binades that a new scale leaves, so that it seldom falls again
    constexpr float limit = 2 << top_exponent;
    const float amaxes[] = {row_amax(gradients, 0), row_amax(gradients, 1)};
    if (__any_sync(all_lanes, fmaxf(amaxes[0] * scale_of(0), amaxes[1] * scale_of(1)) >= limit)) {
      float changes[2];
      float lower[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float fitting = tile::scale_to_exponent(tile::max_over_lanes<4>(amaxes[row]), top_exponent - room);
        changes[row] = fminf(fitting * tile::exact_inverse(scale_of(row)), 1);
        lower[row] = fminf(fitting, scale_of(row));
      }
      pair_ = arch::pack<__nv_bfloat16>(lower[0], lower[1]);
      multiply_rows(totals, changes);
    }
    multiply_rows(gradients, {scale_of(0), scale_of(1)});
  }

  /// What a 1 of a row's totals stands for.
  TILEWELD_DEVICE float unit_of(int row) const { return tile::exact_inverse(scale_of(row)); }

 private:
  TILEWELD_DEVICE float scale_of(int row) const {
    const float2 both = arch::unpack<__nv_bfloat16>(pair_);
    return row == 0 ? both.x : both.y;
  }

  std::uint32_t pair_ = 0x71807180;  // of __nv_bfloat16: 2^100, the largest that `scale_to_exponent` gives
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
