// Filters of up to 128 taps, as a product with a Toeplitz matrix on the tensor cores.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/fft_conv/io.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

inline constexpr int direct_warps = 4;

/// One warp's. Entry `margin + c` of `taps` weighs the input that lies c after the first one that an output reads.
struct direct_storage {
  static constexpr int margin = direct_reach::step;
  static constexpr int table = round_up(margin + line_points + max_direct_taps + direct_reach::step, warp_size);
  static constexpr int pitch = line_points + 4;  // eight lines' 16 bytes fall in different banks
  static constexpr int lines = 40;
  static_assert((lines - warp_size) * line_points >= max_direct_taps + direct_reach::step);

  float inputs[lines * pitch];
  float taps[table];
};

struct direct_layout {
  float* inputs;

  TILEWELD_DEVICE float* real(unsigned i) const {
    return inputs + i / line_points * direct_storage::pitch + i % line_points;
  }
};

struct direct_work {
  direct_reach reach;
  divisor tiles;  // of a row
};

/// out[line][i] = sum over c of taps[c - i] inputs[32 line + c], in place, for 32 lines. Tf32 operands hold the range
/// of every gated 16-bit value, which fp16 would not; with `Split`, three products make them as accurate as float.
template <bool Split>
TILEWELD_DEVICE void toeplitz_product(direct_storage& shared, int steps) {
  constexpr int step = direct_reach::step;
  constexpr int pitch = direct_storage::pitch;
  constexpr int halves = line_points / 16;
  constexpr int line_groups = warp_size / 8;
  constexpr std::uint32_t tf32_bits = 0xffffe000U;
  const int lane = arch::lane_index();
  const float* taps = shared.taps + direct_storage::margin + lane % 4 - lane / 4;
  const float* inputs = shared.inputs + lane / 4 * pitch + lane % 4;

  float sums[halves][line_groups][4] = {};
  // Eight outputs further down, the matrix is what it was one step earlier.
  tile::halves band[2 * halves][2] = {};
#pragma unroll 4
  for (int s = 0; s < steps; ++s) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int age = 2 * halves - 1; age > 0; --age) band[age][k] = band[age - 1][k];
      band[0][k] = tile::split_tf32(taps[s * step + 4 * k]);
    }
#pragma unroll
    for (int group = 0; group < line_groups; ++group) {
      const float* from = inputs + (8 * group + s * step / line_points) * pitch + s * step % line_points;
      std::uint32_t high[2];
      std::uint32_t low[2];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        high[k] = __float_as_uint(from[4 * k]);  // the tensor cores drop its low bits
        low[k] = __float_as_uint(from[4 * k] - __uint_as_float(high[k] & tf32_bits));
      }
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        const auto& upper = band[2 * half];
        const auto& lower = band[2 * half + 1];
        const std::uint32_t a[] = {upper[0].high, lower[0].high, upper[1].high, lower[1].high};
        if constexpr (Split) {
          arch::mma<float>(sums[half][group], {upper[0].low, lower[0].low, upper[1].low, lower[1].low}, high[0],
                           high[1]);
          arch::mma<float>(sums[half][group], a, low[0], low[1]);
        }
        arch::mma<float>(sums[half][group], a, high[0], high[1]);
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int half = 0; half < halves; ++half) {
#pragma unroll
    for (int i = 0; i < 4 * line_groups; ++i) {
      shared.inputs[tile::sum_column(lane, i) * pitch + 16 * half + tile::sum_row(lane, i)] = sums[half][i / 4][i % 4];
    }
  }
}

/// A warp owns 1024 outputs of one row, and keeps their inputs in shared memory of its own. Warps never meet.
template <class T>
__global__ void __launch_bounds__(direct_warps* warp_size, 4)
    direct_kernel(const __grid_constant__ launched_call<T> x, const filter_bank<float> tables, const direct_work work) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const int lane = arch::lane_index();
    const int warp = arch::warp_index();
    auto& shared = arch::dynamic_shared<direct_storage>()[warp];
    const unsigned unit = blockIdx.x * direct_warps + warp;
    const row_place row(x, work.tiles.quotient(unit));
    const int first = static_cast<int>(work.tiles.remainder(unit)) * warp_points;
    constexpr int runs = 5;  // all of a 16-bit tile
    const direct_layout layout{shared.inputs};
    const window_map reached{first - work.reach.before, work.reach.before + warp_points + work.reach.after};
    const auto inputs = mover_for<runs>(x, row, layout, reached, lane, warp_size);
    const auto outputs = mover_for<runs>(x, row, layout, window_map{first, warp_points}, lane, warp_size);

    if constexpr (!is_16_bit<T>) outputs.prefetch_inputs();
    outputs.prefetch_post_gates();
    float taps[direct_storage::table / warp_size];
    const float skip = tables.skip_of(row);
#pragma unroll
    for (int i = 0; i < direct_storage::table / warp_size; ++i) taps[i] = tables.of(row)[i * warp_size + lane];
    inputs.load();
#pragma unroll
    for (int i = 0; i < direct_storage::table / warp_size; ++i) {
      const int entry = i * warp_size + lane;
      shared.taps[entry] = entry == direct_storage::margin + work.reach.before ? taps[i] + skip : taps[i];
    }
    __syncwarp();
    toeplitz_product<!is_16_bit<T>>(shared, (work.reach.before + line_points + work.reach.after) / direct_reach::step);
    __syncwarp();
    outputs.store();
  }
}

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
