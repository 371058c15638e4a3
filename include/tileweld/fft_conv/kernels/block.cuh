// The FFT convolution in float of rows of up to 16384 points, in one pass over memory.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/fft_conv/block.cuh>
#include <tileweld/fft_conv/kernels/io.cuh>
#include <tileweld/fft_conv/kernels/overhang.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

struct block_work {
  int radix;
  divisor team;    // the threads of a row
  int rows;        // in a block
  int rows_ahead;  // to those that will soon start; 0 for no prefetch
  bool is_alone;   // on its multiprocessor, where no other block hides the wait for the gates
};

/// A block owns whole rows, in shared memory; a thread for every 32 points loads, transforms and stores them.
///
///   gates, short filters --> reals --split by radix--> segments --each warp: 1024 points in registers--> segments
///                        <-- reals <--merge----------------------------------------------------------------'
template <class T, int Lines, class Radices, class Filters>
__global__ void __launch_bounds__(Lines == line_points ? max_block_points / line_points
                                                       : Filters::short_segment_threads(Lines),
                                  1) block_kernel(const __grid_constant__ launched_call<T> x,
                                                  const __grid_constant__ Filters filters, const block_work work) {
  if constexpr (arch::has_sm80) {
    constexpr bool row_per_warp = is_row_per_warp<Lines, Radices>;
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    const lines tile{arch::dynamic_shared<float>()};
    // Where whole warps share a row, all that follows from its number can stay in uniform registers.
    const int team = row_per_warp ? warp_size : work.radix * Lines;
    const int local_row = row_per_warp           ? arch::warp_index()
                          : Lines == line_points ? 0
                                                 : static_cast<int>(work.team.quotient(threadIdx.x));
    const auto rank = [&] { return arch::fresh_thread_index() - local_row * team; };
    // All of a thread's points. Short segments' elements would make requests of less than a sector.
    using runs = in_flight<line_points / tile::vector_length<T>, Lines == line_points ? line_points : 0, 2, 1,
                           Lines * tile::vector_length<T> % line_points == 0>;
    const auto team_mover_of = [&](const launched_call<T>& tensors, unsigned which) {
      return mover_for<runs>(tensors, row_place(x, which), tile + local_row * team, window_map{0, team * line_points},
                             rank(), team);
    };
    const auto mover_of = [&](const launched_call<T>& tensors, unsigned which) {
      if constexpr (row_per_warp || Lines != line_points) {
        return team_mover_of(tensors, which);
      } else {
        // A warp that moves its own segment knows all of its offsets at compile time.
        const int warp = arch::warp_index();
        return mover_for<runs>(tensors, row_place(x, which), tile + warp * warp_size,
                               window_map{warp * warp_points, warp_points}, arch::fresh_thread_index() % warp_size,
                               warp_size);
      }
    };

    // One loop for turns and refills, so that the code holds the transform once.
#pragma unroll 1
    for (int round = 0; round < 2 * filters.turns(); round += filters.refills() ? 1 : 2) {
      const int turn = round / 2;
      const bool is_refill = round % 2 != 0;
      const auto row = [&] { return (arch::fresh_block_index() * work.rows + local_row) * filters.turns() + turn; };
      const auto own_mover_of = [&](const launched_call<T>& tensors) { return mover_of(tensors, row()); };
      const row_place place(x, row());
      block_rows<Lines, Radices> block(tile, Lines == line_points ? 1 : work.rows, work.radix, rank());
      const auto step = filters.template step_of<false>(place, turn, is_refill);
      if (!is_refill) {
        filters.for_new_spectrum(place, [&](const complex* spectrum) {
          prefetch_bytes(spectrum + block.segment_start(), Lines * line_points * sizeof(complex), rank() % Lines,
                         Lines);
        });
        if (turn > 0) block.synchronize();
        if (filters.splits()) filters.load(x, own_mover_of);
        if (!arch::has_sm90a || rank() == 0) {
          if (work.is_alone) team_mover_of(x, row()).prefetch_post_gates();
          // Prefetched rows would push the sums of several turns out of L2.
          if (work.rows_ahead > 0 && filters.turns() == 1) team_mover_of(x, row() + work.rows_ahead).prefetch_inputs();
        }
      }
      block.convolve(step, [&] {
        if constexpr (Filters::has_overhang) {
          if (__builtin_expect(filters.overhang.count > 0, false))
            finish_overhang(x, filters, row_place(x, row()), block, tile + local_row * team, team * line_points,
                            rank());
        }
      });
      if (!step.merges()) continue;
      if (filters.late_skips != nullptr) {
        const float late_skip = filters.late_skips[row_place(x, row()).channel];
        if (late_skip != 0) own_mover_of(x).add_inputs(late_skip);
        block.synchronize();
      }
      filters.template store<Filters::crowds_l2>(x, own_mover_of);
    }
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
