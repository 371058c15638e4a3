// The gating projection's copy of a float x, in __half: 11 bits like tf32, at twice its rate.
//
// Powers of two make up for the range that __half lacks. Each row of the weights has one. Each input has one that moves
// the size of its column of the weights over to x, where the large products then have large factors. Each run of tokens
// has one, and a second plane for the values that are still too small beside its largest.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/hyena/kernels/gating_geometry.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/vector.cuh>

#include <cfloat>

TILEWELD_BEGIN_NAMESPACE
namespace detail::hyena::gating {

inline constexpr float smallest_normal_half = 0x1p-14F;
/// What 1 in the plane of small values stands for in the main one.
inline constexpr float small_unit = 0x1p-29F;

/// The scale for values up to `largest`. Those down to 2^-28 of it keep all their bits.
TILEWELD_DEVICE float half_scale(float largest) {
  constexpr int exponent = 14;
  return tile::scale_to_exponent(largest, exponent);
}

/// The power of two that 1 in a run's main plane stands for. Its sign tells whether the run has small values.
struct run_unit {
  float signed_unit;

  TILEWELD_DEVICE float value() const { return fabsf(signed_unit); }
  TILEWELD_DEVICE bool has_small_values() const { return signed_unit < 0; }
};

/// Each sample as whole tiles with their halos. A tile's runs take turns by pairs of tokens, as the lanes' sums do.
struct half_copy {
  /// [2 batch, tiles * loaded_tokens, inputs], in rows that are padded to 16 bytes. The second half holds the small
  /// values, and is written only for the runs that have any.
  view<__half, 3> planes;
  run_unit* units = nullptr;  // [batch, runs]
  int batch = 0;
  int runs = 0;  // of a sample

  TILEWELD_DEVICE const run_unit* units_of(tile_place tile) const {
    return units + (tile.sample * runs + tile.token / run_tokens);
  }
};

inline constexpr int token_lanes = 16;
inline constexpr int copy_threads = loaded_run_tokens * token_lanes;
inline constexpr int copy_inputs_step = max_inputs / 3;  // there are three kernels

/// As many as the registers allow. Every card holds the threads of two.
template <int Inputs>
inline constexpr int resident_copy_blocks = Inputs < max_inputs ? 2 : 1;

/// One lane's share of a token of up to `Inputs`.
template <int Inputs>
class token_share {
 public:
  TILEWELD_DEVICE explicit token_share(int inputs) : inputs_(inputs) {}

  TILEWELD_DEVICE void load(const float* from, index_t stride) {
    if (stride == 1 && inputs_ % width == 0 && is_aligned(from, tile::vector_bytes)) {
#pragma unroll
      for (int i = 0; i < count; i += width) {
        if (input_of(i) >= inputs_) continue;
        const float4 loaded = __ldcs(reinterpret_cast<const float4*>(from + input_of(i)));
        memcpy(&values_[i], &loaded, sizeof loaded);
      }
    } else {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (input_of(i) < inputs_) values_[i] = from[input_of(i) * stride];
      }
    }
  }

  TILEWELD_DEVICE void multiply_by(const float* input_scales) {
#pragma unroll
    for (int i = 0; i < count; i += width) {
      float scales[width];
      tile::load_vector(scales, input_scales + input_of(i));
#pragma unroll
      for (int k = 0; k < width; ++k) values_[i + k] *= scales[k];
    }
  }

  /// A token that holds an infinity is lost, and must not take its neighbours' bits with it.
  TILEWELD_DEVICE float largest() const {
    float most = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) most = fmaxf(most, fabsf(values_[i]));
    return most <= FLT_MAX ? most : 0;
  }

  TILEWELD_DEVICE float smallest_above_zero() const {
    float fewest = FLT_MAX;
#pragma unroll
    for (int i = 0; i < count; ++i) fewest = values_[i] == 0 ? fewest : fminf(fewest, fabsf(values_[i]));
    return fewest;
  }

  /// Writes `part(value)` for each value.
  template <class Part>
  TILEWELD_DEVICE void store(__half* row, const Part& part) const {
#pragma unroll
    for (int i = 0; i < count; i += width) {
      float parts[width];
#pragma unroll
      for (int k = 0; k < width; ++k) parts[k] = part(values_[i + k]);
      if (input_of(i) < inputs_) tile::store_vector(row + input_of(i), parts);
    }
  }

 private:
  static constexpr int width = tile::vector_length<float>;
  static constexpr int count = Inputs / token_lanes;

  TILEWELD_DEVICE static int input_of(int i) {
    return (i / width * token_lanes + static_cast<int>(threadIdx.x % token_lanes)) * width + i % width;
  }

  int inputs_;
  float values_[count] = {};
};

/// The largest and the smallest of the block's magnitudes, which are ordered as their bits are. That lets
/// `redux` do it with one barrier, where CUB's collective for a pair of floats shuffles and needs a second.
template <int Threads>
TILEWELD_DEVICE void share_range(float& largest, float& smallest) {
  constexpr int warps = Threads / warp_size;
  __shared__ float2 ranges[warps];
  const auto reduce = [&](float most, float fewest) {
    largest = arch::warp_amax(most);
    smallest = __int_as_float(__reduce_min_sync(all_lanes, __float_as_int(fewest)));
  };
  reduce(largest, smallest);
  if (arch::lane_index() == 0) ranges[threadIdx.x / warp_size] = {largest, smallest};
  __syncthreads();
  const float2 range = ranges[arch::lane_index() % warps];
  reduce(range.x, range.y);
}

/// A block holds one run in registers, with 16 lanes for each token. `left` tokens of the halo come before the run.
template <int Inputs>
__global__ void __launch_bounds__(hopper_bound(copy_threads), resident_copy_blocks<Inputs>)
    copy_to_half(const view<const float, 3> x, const float* input_scales, const half_copy to, int left) {
  if constexpr (arch::has_sm90a) {
    const unsigned sample = blockIdx.x / static_cast<unsigned>(to.runs);
    const unsigned run = blockIdx.x % static_cast<unsigned>(to.runs);
    const unsigned n = threadIdx.x / token_lanes;
    const unsigned token = run * run_tokens + n - left;  // wraps to past the end before the sample's start
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();

    token_share<Inputs> share(static_cast<int>(x.extent(2)));
    if (token < x.extent(1)) share.load(&x(sample, token, 0), x.stride(2));
    share.multiply_by(input_scales);
    float largest = share.largest();
    float smallest = share.smallest_above_zero();
    share_range<copy_threads>(largest, smallest);

    constexpr float least_largest = 0x1p-80F;  // which keeps the second plane's scale finite
    const float scale = half_scale(fmaxf(largest, least_largest));
    const float unit = 1 / scale;
    const float small_below = smallest_normal_half * unit;
    const int planes = smallest < small_below ? 2 : 1;
    const unsigned row = run / tile_runs * loaded_tokens + (n / 2 * tile_runs + run % tile_runs) * 2 + n % 2;
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane) {
      const float factor = plane == 0 ? scale : scale * (1 / small_unit);
      share.store(&to.planes(plane * to.batch + sample, row, 0),
                  [&](float value) { return (fabsf(value) < small_below) == (plane == 1) ? value * factor : 0; });
    }
    if (threadIdx.x == 0) to.units[blockIdx.x] = {planes == 2 ? -unit : unit};
  }
}

}  // namespace detail::hyena::gating
TILEWELD_END_NAMESPACE
