// How rows that no block can hold pass through the workspace: three kinds of tile in one launch.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/target.cuh>
#include <tileweld/fft_conv/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// Its counters lie `counter_pitch` apart: the tickets', then one for each slot, of the tiles that are done with it.
struct ticket_office {
  long_schedule schedule;
  divisor tiles_per_step;
  divisor slots;
  unsigned rows = 0;
  unsigned tickets = 0;
  unsigned* counters = nullptr;
};

enum class long_role { split, convolve, merge, none };

/// What a ticket stands for.
struct long_task {
  long_role role;
  unsigned row;
  unsigned slot;
  int tile;
  unsigned* counter;
  unsigned awaited;  // the counter's value once the slot is this task's to use

  TILEWELD_DEVICE long_task(unsigned ticket, const ticket_office& office) {
    const long_schedule& schedule = office.schedule;
    const int index = static_cast<int>(office.tiles_per_step.remainder(ticket));
    const int stage = index < schedule.split_tiles ? 0 : index < schedule.split_tiles + schedule.inner_tiles ? 1 : 2;
    const int earlier = (stage > 0 ? schedule.split_tiles : 0) + (stage > 1 ? schedule.inner_tiles : 0);
    // While the pipeline fills, this wraps to past the last row.
    row = office.tiles_per_step.quotient(ticket) - stage * schedule.lag;
    role = row < office.rows ? static_cast<long_role>(stage) : long_role::none;
    slot = office.slots.remainder(row);
    tile = index - earlier;
    counter = office.counters + (1 + slot) * counter_pitch;
    awaited = office.slots.quotient(row) * office.tiles_per_step.value() + earlier;
  }

  TILEWELD_DEVICE void wait() const {
    while (arch::load_acquire(counter) < awaited) {
    }
  }

  /// A split's barrier before it writes to the slot.
  TILEWELD_DEVICE void sync_and_claim_slot() const {
    if (threadIdx.x == 0) wait();
    __syncthreads();
  }

  /// A merge's barrier after it has read the slot.
  TILEWELD_DEVICE void sync_and_leave_slot() const {
    __syncthreads();
    if (threadIdx.x == 0) arch::add_release(counter, 1);
  }
};

/// Runs `tiles.split`, `convolve` and `merge` until the tickets are gone. A row is a matrix of pieces:
///
///   u --split tiles: some columns of all pieces--> slot --convolve tiles: whole pieces--> slot --merge tiles--> y
///
/// Tickets follow the order of `long_schedule`. A tile waits only for earlier tickets, whose blocks are running, so the
/// launch cannot hang however few blocks are resident.
template <class Tiles>
TILEWELD_DEVICE void serve_tickets(const ticket_office& office, unsigned& shared_ticket, const Tiles& tiles) {
  // In another warp than the thread that announces a finished tile, so that the two wait for L2 side by side.
  const bool takes_tickets = threadIdx.x == warp_size;
  unsigned next = takes_tickets ? atomicAdd(office.counters, 1) : 0;
  while (true) {
    if (takes_tickets) {
      const long_task task(next, office);
      if (task.role == long_role::convolve || task.role == long_role::merge) task.wait();
      shared_ticket = next;
    }
    __syncthreads();
    const unsigned ticket = __shfl_sync(all_lanes, shared_ticket, 0);  // tells the compiler that it is uniform
    if (ticket >= office.tickets) return;
    const long_task task(ticket, office);
    if (task.role == long_role::split) tiles.split(task);
    if (task.role == long_role::convolve) tiles.convolve(task);
    if (task.role == long_role::merge) tiles.merge(task);
    next = takes_tickets ? atomicAdd(office.counters, 1) : 0;
    if (task.role <= long_role::convolve) {
      task.sync_and_leave_slot();
    } else {
      __syncthreads();
    }
  }
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
