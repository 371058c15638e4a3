// The FFT convolution with fp16 on the tensor cores: of rows that fit a block, and of longer ones.
#pragma once

#include <tileweld/fft_conv/kernels/half_tile.cuh>
#include <tileweld/fft_conv/kernels/io.cuh>
#include <tileweld/fft_conv/kernels/tickets.cuh>
#include <tileweld/tile/reduce.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

using half_in_flight = in_flight<4, 0, 1>;

struct half_filters {
  filter_bank<stored_square> spectra;
  const float* amaxes;
  half_tables tables;

  TILEWELD_DEVICE half_spectrum spectrum_of(const row_place& row) const {
    return {spectra.of(row), amaxes[spectra.group_of(row)], spectra.skip_of(row)};
  }
};

struct half_block_work {
  half_tile_shape tile;
  float root_of_points;
  bool prefetches;  // worth it where a thread moves its share of the row in several batches
};

/// A block owns one row, in shared memory, at 4 bytes a point.
///
///   gates, short filters --> floats --coarse pass--> fp16 --fine pass--> squares --each by one warp, in registers--.
///                        <-- floats <--------------- fp16 <------------- squares <---------------------------------'
template <class T>
__global__ void __launch_bounds__(half_resident_warps* warp_size, 1)
    half_block_kernel(const __grid_constant__ launched_call<T> x, const __grid_constant__ half_filters filters,
                      const __grid_constant__ half_block_work work) {
  if constexpr (arch::has_sm80) {
    arch::let_next_grid_start();
    arch::wait_for_previous_grid();
    auto& scalars = *arch::dynamic_shared<half_scalars>();
    const half_tile tile(arch::dynamic_shared() + sizeof(half_scalars), work.tile);
    const half_tables& tables = filters.tables;
    const bool has_fine_pass = work.tile.fine.radix > 1;
    // Between the passes nothing stays in registers: each step finds its row anew.
    const auto row = [&] { return row_place(x, arch::fresh_block_index()); };
    const auto mover_of = [&](const row_place& which) {
      return mover_for<half_in_flight>(x, which, tile, window_map{0, work.tile.points}, arch::fresh_thread_index(),
                                       block_warps() * warp_size);
    };
    const auto prefetches = [&] { return work.prefetches && (!arch::has_sm90a || arch::warp_index() == 0); };

    if (prefetches()) {
      const row_place own = row();
      mover_of(own).prefetch_inputs();
      if (own.sample == 0) {
        prefetch_bytes(filters.spectra.of(own), work.tile.points * half_point_bytes, arch::fresh_thread_index(),
                       block_warps() * warp_size);
      }
    }
    const float scale = scale_for_tile(scalars, mover_of(row()).load(), work.root_of_points);
    tile.split_reals(*tables.passes[0], scale);
    __syncthreads();
    if (has_fine_pass) {
      tile.fine_pass<forward>(tables.passes[1]);
      __syncthreads();
    }
    const half_spectrum spectrum = filters.spectrum_of(row());
    if (threadIdx.x == 0) scalars.unscale *= spectrum.unscale();
    tile.convolve(tables, spectrum, 0);
    if (prefetches()) mover_of(row()).prefetch_post_gates();
    __syncthreads();
    if (has_fine_pass) {
      tile.fine_pass<inverse>(tables.passes[1]);
      __syncthreads();
    }
    tile.merge_reals(*tables.passes[0], scalars.unscale);
    __syncthreads();
    mover_of(row()).store();
  }
}

struct half_long_work {
  ticket_office office;
  half_tile_shape outer;
  half_tile_shape inner;
  bool inner_is_one_piece = false;
  int piece_points = 0;
  int row_points = 0;
  float root_of_outer_points = 0;
  uint4* slots = nullptr;     // lines without their padding
  float* unscales = nullptr;  // for each slot and each outer tile

  void take_slots(arena& workspace, index_t count) {
    unscales = workspace.take<float>(count * max_half_outer_tiles);
    slots = workspace.take<uint4>(count * row_points * half_point_bytes / tile::vector_bytes);
  }
};

/// Shared memory before the tile.
struct alignas(bank_group_bytes) half_long_scalars : half_scalars {
  float unscales[max_half_outer_tiles];
};

/// The three kinds of tile of a long row. Each split tile picks its own scale; convolve tiles bring them to the row's.
template <class T>
class half_long_tiles {
 public:
  TILEWELD_DEVICE half_long_tiles(const launched_call<T>& x, const half_filters& filters, const half_long_work& work)
      : x_(x),
        filters_(filters),
        work_(work),
        outer_(arch::dynamic_shared() + sizeof(half_long_scalars), work.outer),
        inner_(arch::dynamic_shared() + sizeof(half_long_scalars), work.inner) {}

  TILEWELD_DEVICE static half_long_scalars& scalars() { return *arch::dynamic_shared<half_long_scalars>(); }

  TILEWELD_DEVICE void split(const long_task& task) const {
    const float scale = scale_for_tile(scalars(), mover(task).load(), work_.root_of_outer_points);
    outer_.split_reals(*filters_.tables.passes[0], scale);
    if (work_.outer.fine.radix > 1) {
      __syncthreads();
      outer_.fine_pass<forward>(filters_.tables.passes[1]);
    }
    task.sync_and_claim_slot();
    write_slot(task, outer_, columns(task));
    if (threadIdx.x == 0) unscales(task)[task.tile] = scalars().unscale;
  }

  TILEWELD_DEVICE void convolve(const long_task& task) const {
    const half_tables& tables = filters_.tables;
    const window_map window{task.tile * work_.inner.points, work_.inner.points};
    const pass_matrices* fine_matrices = tables.passes[3] + task.tile * work_.inner.coarse.radix;
    read_slot(task, inner_, window);
    __syncthreads();
    const float scale = row_scale();
    const auto to_row_scale = [&](int line) {
      return scalars().unscales[(line & (work_.piece_points / half_line_points - 1)) >> work_.outer.line_bits] * scale;
    };
    if (work_.inner_is_one_piece) {
      inner_.coarse_pass<forward>(tables.passes[2] + task.tile, to_row_scale);
      __syncthreads();
      inner_.fine_pass<forward>(fine_matrices);
    } else {
      inner_.fine_pass<forward>(fine_matrices, to_row_scale);
    }
    __syncthreads();
    inner_.convolve(tables, filters_.spectrum_of(row_place(x_, task.row)), window.offset / square_points);
    __syncthreads();
    inner_.fine_pass<inverse>(fine_matrices);
    __syncthreads();
    if (work_.inner_is_one_piece) {
      inner_.coarse_pass<inverse>(tables.passes[2] + task.tile);
      __syncthreads();
    }
    write_slot(task, inner_, window);
  }

  TILEWELD_DEVICE void merge(const long_task& task) const {
    const half_spectrum spectrum = filters_.spectrum_of(row_place(x_, task.row));
    read_slot(task, outer_, columns(task));
    task.sync_and_leave_slot();
    const float unscale = spectrum.unscale() * inverse_of_scale(row_scale());
    if (work_.outer.fine.radix > 1) {
      outer_.fine_pass<inverse>(filters_.tables.passes[1]);
      __syncthreads();
    }
    outer_.merge_reals(*filters_.tables.passes[0], unscale);
    __syncthreads();
    mover(task).template store<true>();
  }

 private:
  TILEWELD_DEVICE int column_bits() const { return work_.outer.line_bits + half_line_bits; }
  TILEWELD_DEVICE column_map columns(const long_task& task) const {
    return {task.tile << column_bits(), work_.outer.points, column_bits(), work_.piece_points};
  }
  TILEWELD_DEVICE auto mover(const long_task& task) const {
    return mover_for<half_in_flight>(x_, row_place(x_, task.row), outer_, columns(task), arch::fresh_thread_index(),
                                     half_long_threads);
  }
  TILEWELD_DEVICE float* unscales(const long_task& task) const {
    return work_.unscales + task.slot * max_half_outer_tiles;
  }

  /// The tiles' norms add as squares; the largest times their sum bounds that, and cannot underflow.
  TILEWELD_DEVICE float row_scale() const {
    float amax = 0;
    float total = 0;
#pragma unroll 1
    for (int i = arch::fresh_thread_index() % warp_size; i < work_.office.schedule.split_tiles; i += warp_size) {
      amax = fmaxf(amax, scalars().unscales[i]);
      total += scalars().unscales[i];
    }
    amax = arch::warp_amax(amax);
    return scale_below_one(amax * rsqrtf(__fdividef(amax, tile::sum_by_warp(total))));
  }

  /// Calls f(in the tile, in the slot) for the thread's 16 bytes of each of its lines.
  template <class Map, class F>
  TILEWELD_DEVICE void for_each_vector(const long_task& task, const half_tile& tile, const Map& map, const F& f) const {
    constexpr unsigned vector_points = tile::vector_bytes / half_point_bytes;
    constexpr unsigned line_threads = half_line_points / vector_points;
    const unsigned thread = arch::fresh_thread_index();
    uint4* slot = work_.slots + (task.slot * work_.row_points / vector_points + thread % line_threads);
    const unsigned lines = static_cast<unsigned>(map.points) / half_line_points;
#pragma unroll 2
    for (unsigned line = thread / line_threads; line < lines; line += half_long_threads / line_threads) {
      f(reinterpret_cast<uint4*>(tile.byte(line, thread % line_threads * tile::vector_bytes)),
        slot + static_cast<unsigned>(map.position(static_cast<int>(line * half_line_points))) / vector_points);
    }
  }

  /// With the scales of its split tiles. Other multiprocessors rewrite a slot, so it is read past L1.
  template <class Map>
  TILEWELD_DEVICE void read_slot(const long_task& task, const half_tile& tile, const Map& map) const {
    static_assert(max_half_outer_tiles <= half_long_threads);
    for_each_vector(task, tile, map, [](uint4* in_block, const uint4* in_slot) {
      arch::copy_async(arch::shared_address(in_block), in_slot);
    });
    arch::commit_copies();
    const int i = arch::fresh_thread_index();
    if (i < work_.office.schedule.split_tiles) scalars().unscales[i] = __ldcg(unscales(task) + i);
    arch::wait_for_copies();
  }

  template <class Map>
  TILEWELD_DEVICE void write_slot(const long_task& task, const half_tile& tile, const Map& map) const {
    for_each_vector(task, tile, map, [](const uint4* in_block, uint4* in_slot) { *in_slot = *in_block; });
  }

  const launched_call<T>& x_;
  const half_filters& filters_;
  const half_long_work& work_;
  half_tile outer_;
  half_tile inner_;
};

/// A block owns one tile at a time, in shared memory; between tiles a row waits in a slot, in fp16, which stays in L2.
template <class T>
__global__ void __launch_bounds__(half_long_threads, half_resident_warps* warp_size / half_long_threads)
    half_long_kernel(const __grid_constant__ launched_call<T> x, const __grid_constant__ half_filters filters,
                     const __grid_constant__ half_long_work work) {
  if constexpr (arch::has_sm80) {
    const half_long_tiles<T> tiles(x, filters, work);
    serve_tickets(work.office, tiles.scalars().ticket, tiles);
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
