// Filters of up to 128 taps, applied directly: tap by tap, or to 16-bit data as a Toeplitz product on the tensor cores.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/fft_conv/kernels/io.cuh>
#include <tileweld/fft_conv/kernels/taps.cuh>
#include <tileweld/tile/fragment.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

inline constexpr int direct_warps = 4;
/// Up to here, a product on the tensor cores would be mostly zeros.
inline constexpr int few_taps = 16;

/// One warp's: the inputs that its 32 lines of outputs read, which those then replace, and the filter's table.
struct direct_storage {
  static constexpr int pitch = line_points + 4;  // eight lines' 16 bytes fall in different banks
  static constexpr int lines = 40;
  static_assert((lines - warp_size) * line_points >= max_direct_taps + 2 * direct_reach::step + max_tap_batch);

  float inputs[lines * pitch];
  float table[direct_reach::table];

  TILEWELD_DEVICE const float* taps() const { return table + direct_reach::margin; }
};

struct direct_layout {
  float* inputs;

  TILEWELD_DEVICE float* real(unsigned i) const {
    return inputs + i / line_points * direct_storage::pitch + i % line_points;
  }
};

struct direct_work {
  direct_reach reach;
  divisor fastest;  // the count of what neighbouring warps differ in: rows if `starts_early`, or else tiles
  bool tries_product;
  // Sums tap by tap have the same bits at any place in a tile, so tiles may start early, where the row's vectors do.
  // The last then takes what that leaves of the row, less than a step. The code for a row's ragged ends would push the
  // rest out of the instruction cache, so such tiles run together.
  bool starts_early;

  TILEWELD_DEVICE unsigned row_of(unsigned unit) const {
    return starts_early ? fastest.remainder(unit) : fastest.quotient(unit);
  }
  TILEWELD_DEVICE int start_of(unsigned unit) const {
    return static_cast<int>(starts_early ? fastest.quotient(unit) : fastest.remainder(unit)) * warp_points;
  }
};

/// A lane sums one line.
template <int Batch>
TILEWELD_DEVICE void convolve_by_taps(direct_storage& shared, const direct_reach& reach, float skip) {
  const direct_layout line{shared.inputs + arch::lane_index() * direct_storage::pitch};
  float sums[line_points] = {};
  add_filter<Batch>(sums, shared.taps(), reach, skip, [&](auto& run, int c) { tile::load_vector(run, line.real(c)); });
  __syncwarp();
  tile::store_vector(line.real(0), sums);
}

/// The step of outputs past the last line, a lane to each.
TILEWELD_DEVICE void convolve_rest(direct_storage& shared, const direct_reach& reach, float skip) {
  const direct_layout tile{shared.inputs};
  const int at = warp_points + arch::lane_index() % direct_reach::step;
  float sum = 0;
#pragma unroll 1
  for (int c = reach.first; c < reach.last; ++c) sum = fmaf(shared.taps()[c], *tile.real(at + c), sum);
  if (skip != 0) sum = fmaf(skip, *tile.real(at + reach.before), sum);
  __syncwarp();
  if (arch::lane_index() < direct_reach::step) *tile.real(at) = sum;
}

/// out[line][i] = sum over c of taps[c - i] inputs[32 line + c]. Tf32 operands have the bits of either 16-bit type, and
/// the range of every gated product. The matrix's zeros would carry a NaN or an infinity past the filter's reach, so
/// where a sum is not finite this changes nothing and returns false.
TILEWELD_DEVICE bool convolve_by_product(direct_storage& shared, const direct_reach& reach, float skip) {
  constexpr int step = direct_reach::step;
  constexpr int pitch = direct_storage::pitch;
  constexpr int halves = line_points / 16;
  constexpr int line_groups = warp_size / 8;
  const int lane = arch::lane_index();
  const float* taps = shared.taps() + lane % 4 - lane / 4;
  const float* inputs = shared.inputs + lane / 4 * pitch + lane % 4;

  float sums[halves][line_groups][4] = {};
  // Eight outputs further down, the matrix is what it was one step earlier.
  std::uint32_t band[2 * halves][2] = {};
#pragma unroll 4
  for (int s = 0; s < (reach.before + line_points + reach.after) / step; ++s) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int age = 2 * halves - 1; age > 0; --age) band[age][k] = band[age - 1][k];
      band[0][k] = arch::round_to_tf32(taps[s * step + 4 * k]);
    }
#pragma unroll
    for (int group = 0; group < line_groups; ++group) {
      const float* from = inputs + (8 * group + s * step / line_points) * pitch + s * step % line_points;
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        const auto& upper = band[2 * half];
        const auto& lower = band[2 * half + 1];
        arch::mma<float>(sums[half][group], {upper[0], lower[0], upper[1], lower[1]}, __float_as_uint(from[0]),
                         __float_as_uint(from[4]));
      }
    }
  }

  // Calls f(sum, the float of the tile that lies `ahead` of the sum's output).
  const auto for_each_sum = [&](int ahead, const auto& f) {
#pragma unroll
    for (int half = 0; half < halves; ++half) {
#pragma unroll
      for (int i = 0; i < 4 * line_groups; ++i) {
        const direct_layout line{shared.inputs + tile::sum_column(lane, i) * pitch};
        f(sums[half][i / 4][i % 4], *line.real(ahead + 16 * half + tile::sum_row(lane, i)));
      }
    }
  };
  // Apart from the taps, whose rounding would swallow a small one.
  if (skip != 0) for_each_sum(reach.before, [&](float& sum, float input) { sum = fmaf(skip, input, sum); });
  float total = 0;
  for_each_sum(0, [&](float sum, float& /*output*/) { total += sum; });
  if (__any_sync(all_lanes, !isfinite(total))) return false;
  __syncwarp();
  for_each_sum(0, [](float sum, float& output) { output = sum; });
  return true;
}

/// A warp owns 1024 outputs of one row, and keeps their inputs in shared memory of its own. Warps never meet.
///
/// Float never takes the product: split operands keep 22 bits, which shows where the taps cancel a large offset.
template <class T>
__global__ void __launch_bounds__(direct_warps* warp_size, is_16_bit<T> ? 5 : 4)
    direct_kernel(const __grid_constant__ launched_call<T> x, const filter_bank<float> tables, const direct_work work) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const int lane = arch::lane_index();
    const int warp = arch::warp_index();
    auto& shared = arch::dynamic_shared<direct_storage>()[warp];
    const direct_reach& reach = work.reach;
    // While it sums, a warp has no registers to spare: each end finds its tile anew.
    const auto unit = [&] { return arch::fresh_block_index() * direct_warps + warp; };
    const auto mover_at = [&](const row_place& row, const auto& window) {
      using runs = in_flight<direct_storage::lines / tile::vector_length<T>, direct_storage::lines / 2, 1>;
      return mover_for<runs>(x, row, direct_layout{shared.inputs}, window, lane, warp_size);
    };
    const auto mover_of = [&](unsigned which, int before, int after) {
      const row_place row(x, work.row_of(which));
      const int early = work.starts_early ? shift_at(x, row, 0) : 0;
      const int start = work.start_of(which) - early;
      const int rest = is_inside(row.extent - start - warp_points - 1, early) ? direct_reach::step : 0;
      return mover_at(row, early_window_map{{start - before, before + warp_points + rest + after}, early});
    };

    const unsigned own = unit();
    const row_place row(x, work.row_of(own));
    const auto ahead = mover_at(row, window_map{work.start_of(own), warp_points});
    if (!x.plain_inputs) ahead.prefetch_inputs();
    ahead.prefetch_post_gates();
    float table[direct_reach::table / warp_size];
    const float skip = tables.skip_of(row);
#pragma unroll
    for (int i = 0; i < direct_reach::table / warp_size; ++i) table[i] = tables.of(row)[i * warp_size + lane];
    mover_of(own, reach.before, reach.after).load();
#pragma unroll
    for (int i = 0; i < direct_reach::table / warp_size; ++i) shared.table[i * warp_size + lane] = table[i];
    __syncwarp();
    const bool is_done = is_16_bit<T> && work.tries_product && convolve_by_product(shared, reach, skip);
    if (!is_done) convolve_by_taps<is_16_bit<T> ? max_tap_batch / 2 : max_tap_batch>(shared, reach, skip);
    const auto outputs = mover_of(unit(), 0, 0);
    if (outputs.map().points > warp_points) convolve_rest(shared, reach, skip);
    __syncwarp();
    outputs.store();
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
