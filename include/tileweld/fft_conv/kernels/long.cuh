// The FFT convolution in float of rows that no block can hold.
#pragma once

#include <tileweld/fft_conv/kernels/io.cuh>
#include <tileweld/fft_conv/kernels/passes.cuh>
#include <tileweld/fft_conv/kernels/skips.cuh>
#include <tileweld/fft_conv/kernels/tickets.cuh>
#include <tileweld/fft_conv/kernels/warp_transform.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

struct long_work {
  ticket_office office;
  transform_shape shape;
  int column_bits;
  complex* slots;

  void take_slots(arena& workspace, index_t count) { slots = workspace.take<complex>(count * shape.points()); }
};

struct long_storage {
  float tile[shared_bytes_for(outer_tile_points) / sizeof(float)];
  unsigned ticket;
};

/// A split or merge by Radix between a tile and a slot. The tile holds `groups` polynomials of Radix pieces of
/// 2^column_bits points; in the slot, the pieces are `stride` apart. After their last use they are discarded.
template <direction Way, bool FromSlot, int Radix, class Angle>
TILEWELD_DEVICE void slot_pass(lines tile, complex* slot, int groups, int column_bits, int stride,
                               const Angle& angle_of, bool is_last_use = false) {
  constexpr int width = Radix < (Way == forward ? 32 : 16) ? 2 : 1;  // the columns that registers have room for
#pragma unroll 1
  for (int i = arch::fresh_thread_index() * width; i < groups << column_bits; i += long_threads * width) {
    const int group = i >> column_bits;
    const int column = i - (group << column_bits);
    const slot_lines in_slot{slot + group * Radix * stride + column, static_cast<unsigned>(stride)};
    // Two pieces make whole lines.
    const int point = (group * Radix << column_bits) + column;
    const lines in_block[] = {{&tile.point(point)->re}, {&tile.point(point + (1 << column_bits))->re}};
    const auto line_of = [&](int n) { return n / 2 * ((2 << column_bits) / line_points); };
    const float angle = angle_of(group);
    column_pass<Radix, width>(
        [&](int n) {
          return FromSlot ? in_slot.read<width>(n, 0) : in_block[n % 2].template read<width>(line_of(n), 0);
        },
        [&](int n, complex_run<width> run) {
          FromSlot ? in_block[n % 2].write(line_of(n), 0, run) : in_slot.write(n, 0, run);
        },
        [&](complex* v) { Way == forward ? transform<forward, Radix>(v, angle) : merge<Radix>(v, angle); });
    if (FromSlot && is_last_use) {
      // Neighbouring lanes have read one cache line of each piece.
      constexpr int lanes = arch::cache_line_bytes / sizeof(complex_run<width>);
      const int rank = i / width % lanes;
      __syncwarp();
#pragma unroll
      for (int n = 0; n < Radix; n += lanes) {
        if (n + rank < Radix) arch::discard_line(in_slot.base - rank * width + (n + rank) * in_slot.pitch);
      }
    }
  }
}

/// A warp's segment, which waits in the tile or in the slot.
struct segment_columns {
  columns_of<lines> in_block;
  columns_of<slot_lines> in_slot;
  bool is_in_block;

  TILEWELD_DEVICE void read_column(complex (&column)[line_points], int first, int index) const {
    is_in_block ? in_block.read_column(column, first, index) : in_slot.read_column(column, first, index);
  }
  TILEWELD_DEVICE void write_column(const complex (&column)[line_points], int first, int index) const {
    is_in_block ? in_block.write_column(column, first, index) : in_slot.write_column(column, first, index);
  }
};

/// The three kinds of tile of a long row.
template <class T, class Filters>
class long_tiles {
 public:
  TILEWELD_DEVICE long_tiles(const launched_call<T>& x, const Filters& filters, const long_work& work, lines tile)
      : x_(x), filters_(filters), work_(work), tile_(tile) {}

  TILEWELD_DEVICE void split(const long_task& task) const {
    filters_.load(x_, [&](const launched_call<T>& tensors) { return mover(tensors, task); });
    __syncthreads();
    first_pass<forward>();
    task.sync_and_claim_slot();
    second_pass<forward>(task);
  }

  /// Convolves 8192 neighbouring points of a slot in place: eight pieces of a warp each, or one that is split by eight.
  TILEWELD_DEVICE void convolve(const long_task& task) const {
    constexpr int warp_bits = 10;
    static_assert(1 << warp_bits == warp_points);
    const transform_shape& shape = work_.shape;
    const bool shared_piece = shape.inner > 1;
    const int warp = arch::warp_index();
    const int segment = task.tile * long_inner_radix + warp;
    const int piece = shared_piece ? task.tile : segment;
    if (piece >= shape.pieces()) return;
    const float angle =
        child_angle(child_angle(row_angle, piece / shape.outer, shape.first), piece % shape.outer, shape.outer);
    const auto piece_angle = [&](int /*group*/) { return angle; };
    complex* start = slot(task) + task.tile * long_tile_points;
    const lines in_block = tile_ + warp * warp_size;
    const segment_columns own{{in_block}, {{start + warp * warp_points}}, shared_piece};
    const auto step = filters_.template step_of<true>(row_place(x_, task.row));

    if (shared_piece && step.splits()) {
      slot_pass<forward, true, long_inner_radix>(tile_, start, 1, warp_bits, warp_points, piece_angle, !step.merges());
      __syncthreads();
    }
    float_warp<line_points, false> points(in_block, shared_piece ? child_angle(angle, warp, long_inner_radix) : angle);
    points.convolve(own, step, segment * warp_points);
    if (shared_piece && step.merges()) {
      __syncthreads();
      slot_pass<inverse, false, long_inner_radix>(tile_, start, 1, warp_bits, warp_points, piece_angle);
    }
  }

  TILEWELD_DEVICE void merge(const long_task& task) const {
    second_pass<inverse>(task);
    task.sync_and_leave_slot();
    first_pass<inverse>();
    __syncthreads();
    const float late_skip = filters_.late_skips == nullptr ? 0 : filters_.late_skips[row_place(x_, task.row).channel];
    if (late_skip != 0) {
      mover(x_, task).add_inputs(late_skip);
      __syncthreads();
    }
    filters_.template store<true>(x_, [&](const launched_call<T>& tensors) { return mover(tensors, task); });
  }

 private:
  TILEWELD_DEVICE complex* slot(const long_task& task) const { return work_.slots + task.slot * work_.shape.points(); }

  TILEWELD_DEVICE column_map columns(const long_task& task) const {
    const int bits = work_.column_bits;
    return {task.tile << bits, work_.shape.pieces() << bits, bits, work_.shape.piece_points()};
  }

  TILEWELD_DEVICE auto mover(const launched_call<T>& tensors, const long_task& task) const {
    using runs = in_flight<is_16_bit<T> ? 5 : 8, 20, 2, warp_points / long_threads>;
    return mover_for<runs>(tensors, row_place(x_, task.row), tile_, columns(task), arch::fresh_thread_index(),
                           long_threads);
  }

  template <direction Way>
  TILEWELD_DEVICE void first_pass() const {
    real_pass<Way, first_radices>(tile_, 1, work_.shape.first, (work_.shape.outer << work_.column_bits) / line_points);
  }

  template <direction Way>
  TILEWELD_DEVICE void second_pass(const long_task& task) const {
    const int first = work_.shape.first;
    const column_map map = columns(task);
    with_radix(work_.shape.outer, outer_radices{}, [&](auto radix) {
      slot_pass<Way, Way == inverse, decltype(radix)::value>(
          tile_, slot(task) + map.offset, first, map.column_bits, map.stride,
          [&](int group) { return child_angle(row_angle, group, first); }, Filters::crowds_l2);
    });
  }

  const launched_call<T>& x_;
  const Filters& filters_;
  const long_work& work_;
  lines tile_;
};

/// A block owns one tile at a time, in shared memory; between tiles a row waits in a slot, which stays in L2.
template <class T, class Filters>
__global__ void __launch_bounds__(long_threads, 2)
    long_kernel(const __grid_constant__ launched_call<T> x, const __grid_constant__ Filters filters,
                const __grid_constant__ long_work work) {
  if constexpr (arch::has_sm80) {
    auto& shared = *arch::dynamic_shared<long_storage>();
    serve_tickets(work.office, shared.ticket, long_tiles<T, Filters>(x, filters, work, {shared.tile}));
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
