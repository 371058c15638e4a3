// The FFT convolution of rows that no block can hold: three kinds of tile in one launch, with scratch that stays in L2.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/thread.cuh>
#include <tileweld/fft_conv/io.cuh>
#include <tileweld/fft_conv/passes.cuh>
#include <tileweld/fft_conv/warp.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft {

/// Counters lie a cache line apart: the tickets', then one for each slot, of the tiles that are done with it.
inline constexpr int counter_pitch = 32;

struct long_work {
  transform_shape shape;
  long_schedule schedule;
  divisor tiles_per_step;
  divisor slot_count;
  unsigned tickets = 0;
  unsigned* counters = nullptr;
  complex* slots = nullptr;
  float scale = 0;  // 1 / points
  int knob;
  int ahead;
};

struct long_storage {
  float tile[shared_bytes_for(long_tile_points) / sizeof(float)];
  unsigned ticket;
  unsigned next_ticket;  // taken a tile early, to hide the round trip
};

enum class long_role { split, convolve, merge, none };

/// What a ticket stands for.
struct long_task {
  long_role role;
  unsigned row;
  int tile;
  unsigned* counter;
  unsigned awaited;  // the counter's value once the slot is this task's to use
  complex* slot;

  TILEWELD_DEVICE long_task(unsigned ticket, const long_work& work, unsigned rows) {
    const long_schedule& schedule = work.schedule;
    const int index = static_cast<int>(work.tiles_per_step.remainder(ticket));
    const int stage = index < schedule.outer_tiles ? 0 : index < schedule.outer_tiles + schedule.inner_tiles ? 1 : 2;
    const int earlier = (stage > 0 ? schedule.outer_tiles : 0) + (stage > 1 ? schedule.inner_tiles : 0);
    row = work.tiles_per_step.quotient(ticket) - stage * schedule.lag;  // wraps to past the last row while the pipeline fills
    role = row < rows ? static_cast<long_role>(stage) : long_role::none;
    tile = index - earlier;
    counter = work.counters + (1 + work.slot_count.remainder(row)) * counter_pitch;
    awaited = work.slot_count.quotient(row) * work.tiles_per_step.value() + earlier;
    slot = work.slots + work.slot_count.remainder(row) * work.shape.points();
  }

  /// Each of these is one thread's, beside a barrier.
  TILEWELD_DEVICE void wait() const {
    while (arch::load_acquire(counter) < awaited) {}
  }
  TILEWELD_DEVICE void finish() const { arch::add_release(counter, 1); }
};

/// A split or merge by Radix between a tile and a slot. The tile holds `groups` polynomials of Radix pieces of
/// 2^column_bits points; in the slot, the pieces are `stride` apart.
template <direction Way, bool FromSlot, int Radix, class Angle>
TILEWELD_DEVICE void slot_pass(lines tile, complex* slot, int groups, int column_bits, int stride, const Angle& angle_of) {
  constexpr int width = Radix < line_points ? 2 : 1;
#pragma unroll 1
  for (int i = arch::fresh_thread_index() * width; i < groups << column_bits; i += long_threads * width) {
    const int group = i >> column_bits;
    const int column = i - (group << column_bits);
    const slot_lines far{slot + group * Radix * stride + column, stride};
    // Two pieces make whole lines.
    const int point = (group * Radix << column_bits) + column;
    const lines near[] = {{&tile.point(point)->re}, {&tile.point(point + (1 << column_bits))->re}};
    const auto line_of = [&](int n) { return n / 2 * ((2 << column_bits) / line_points); };
    const float angle = angle_of(group);
    column_pass<Radix, width>([&](int n) { return FromSlot ? far.read<width>(n, 0) : near[n % 2].template read<width>(line_of(n), 0); },
                              [&](int n, complex_run<width> run) { FromSlot ? near[n % 2].write(line_of(n), 0, run) : far.write(n, 0, run); },
                              [&](complex* v) { Way == forward ? transform<forward, Radix>(v, angle) : merge<Radix>(v, angle); });
  }
}

/// The first two splits, or the last two merges, of some neighbouring columns of a row.
template <class T>
class outer_tile {
 public:
  TILEWELD_DEVICE outer_tile(const launched_call<T>& x, const long_work& work, const long_task& task, lines tile)
      : x_(x), work_(work), task_(task), tile_(tile), map_{task.tile << work.schedule.column_bits, work.schedule.column_bits, work.shape.piece_points()} {}

  TILEWELD_DEVICE void split() const {
    mover(task_.row).load();
    if (work_.ahead != 0) mover(task_.row + work_.ahead).prefetch_inputs();
    __syncthreads();
    real_pass<forward, first_radices>(tile_, 1, work_.shape.first, piece_lines());
    if (threadIdx.x == 0) task_.wait();
    __syncthreads();
    second_pass<forward>();
  }

  TILEWELD_DEVICE void merge() const {
    if (work_.knob & 1) mover(task_.row).prefetch_post_gates();
    second_pass<backward>();
    __syncthreads();
    if (threadIdx.x == 0) task_.finish();
    real_pass<backward, first_radices>(tile_, 1, work_.shape.first, piece_lines());
    __syncthreads();
    mover(task_.row).template store<true>();
  }

 private:
  TILEWELD_DEVICE row_mover<T, lines::pitch> mover(unsigned row) const {
    return {x_, row_place(x_, row), map_, tile_.base, arch::fresh_thread_index(), long_threads};
  }
  TILEWELD_DEVICE int piece_lines() const { return (work_.shape.outer << map_.column_bits) / line_points; }

  template <direction Way>
  TILEWELD_DEVICE void second_pass() const {
    const int first = work_.shape.first;
    with_radix(work_.shape.outer, outer_radices{}, [&](auto radix) {
      slot_pass<Way, Way == backward, decltype(radix)::value>(tile_, task_.slot + map_.offset, first, map_.column_bits, map_.stride,
                                                              [&](int group) { return child_angle(row_angle, group, first); });
    });
  }

  const launched_call<T>& x_;
  const long_work& work_;
  const long_task& task_;
  lines tile_;
  tile_map map_;
};

/// Convolves 8192 neighbouring points of a slot in place: eight pieces of a warp each, or one that is split by eight.
template <class Warp>
TILEWELD_DEVICE void convolve_tile(const long_work& work, const long_task& task, lines tile, const complex* spectrum, float skip) {
  constexpr int warp_bits = 10;
  static_assert(1 << warp_bits == warp_points);
  const transform_shape& shape = work.shape;
  const bool shared_piece = shape.inner > 1;
  const int warp = arch::warp_index();
  const int segment = task.tile * long_inner_radix + warp;
  const int piece = shared_piece ? task.tile : segment;
  if (piece >= shape.pieces()) return;
  const float angle = child_angle(child_angle(row_angle, piece / shape.outer, shape.first), piece % shape.outer, shape.outer);
  const auto piece_angle = [&](int /*group*/) { return angle; };
  complex* start = task.slot + task.tile * long_tile_points;
  const lines near = tile + warp * warp_size;
  const slot_lines far{start + warp * warp_points};
  spectrum += segment * warp_points;
  if (work.knob & 2) prefetch_bytes(spectrum, Warp::spectrum_bytes, arch::lane_index(), warp_size);

  Warp points(near, shared_piece ? child_angle(angle, warp, long_inner_radix) : angle);
  if (shared_piece) {
    slot_pass<forward, true, long_inner_radix>(tile, start, 1, warp_bits, warp_points, piece_angle);
    __syncthreads();
    points.read(near);
  } else {
    points.read(far);
  }
  points.convolve(spectrum, skip * work.scale);
  if (shared_piece) {
    points.write(near);
    __syncthreads();
    slot_pass<backward, false, long_inner_radix>(tile, start, 1, warp_bits, warp_points, piece_angle);
  } else {
    points.write(far);
  }
}

/// A row is a matrix of pieces. It passes through a slot of the workspace, as complex floats:
///
///   u --split tiles: some columns of all pieces--> slot --convolve tiles: whole pieces--> slot --merge tiles--> y
///
/// Blocks take tiles by ticket, in the order of `long_schedule`. A tile waits only for earlier tickets, whose blocks are
/// running, so the launch cannot hang however few blocks are resident.
template <class T>
__global__ void __launch_bounds__(long_threads, 2)
    long_kernel(const __grid_constant__ launched_call<T> x, const filter_bank<complex> spectra, const __grid_constant__ long_work work) {
  if constexpr (arch::has_sm80) {
    auto& shared = *arch::dynamic_shared<long_storage>();
    const lines tile{shared.tile};
    // In another warp than the thread that announces a finished tile, so that the two wait for L2 side by side.
    const bool takes_tickets = threadIdx.x == warp_size;
    if (takes_tickets) shared.next_ticket = atomicAdd(work.counters, 1);
    while (true) {
      if (takes_tickets) {
        shared.ticket = shared.next_ticket;
        const unsigned next = atomicAdd(work.counters, 1);
        const long_task task(shared.ticket, work, x.row_count);
        if (task.role == long_role::convolve || task.role == long_role::merge) task.wait();
        shared.next_ticket = next;
      }
      __syncthreads();
      const unsigned ticket = __shfl_sync(all_lanes, shared.ticket, 0);  // tells the compiler that it is uniform
      if (ticket >= work.tickets) return;
      const long_task task(ticket, work, x.row_count);
      if (task.role == long_role::split) {
        outer_tile<T>(x, work, task, tile).split();
      } else if (task.role == long_role::convolve) {
        const row_place row(x, task.row);
        convolve_tile<warp_for<T, line_points, false>>(work, task, tile, spectra.of(row), spectra.skip_of(row));
      } else if (task.role == long_role::merge) {
        outer_tile<T>(x, work, task, tile).merge();
      }
      __syncthreads();
      if (threadIdx.x == 0 && task.role <= long_role::convolve) task.finish();
    }
  }
}

}  // namespace detail::fft
TILEWELD_END_NAMESPACE
