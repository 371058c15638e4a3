// The launch of a long transform, in float or in fp16: one persistent kernel that serves tickets.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/fft_conv/kernels/rows.cuh>
#include <tileweld/fft_conv/kernels/tickets.cuh>
#include <tileweld/fft_conv/plan.cuh>

#include <climits>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// A launch that does not split starts from spectra, and one that does not merge ends in them.
struct long_ends {
  bool splits = true;
  bool merges = true;
};

/// What a long row takes.
struct long_row {
  int points;
  int point_bytes;
  int outer_tiles;
  int inner_tiles;
};

/// `Work` has an `office`, and `take_slots(workspace, count)`.
template <class T, class Filters, class Work>
class ticket_launcher {
 public:
  using persistent_kernel = kernel<void (*)(launched_call<T>, Filters, Work)>;

  status load(const persistent_kernel& persistent, const Work& work, const long_row& row, const device_facts& device) {
    kernel_ = persistent;
    work_ = work;
    row_ = row;
    slots_in_l2_ = device.l2_bytes / (row.points * row.point_bytes);
    TILEWELD_TRY(kernel_.load(device));
    const result<int> resident = kernel_.resident_blocks(device);
    if (resident) resident_ = *resident;
    return resident.error();
  }

  std::size_t workspace_bytes(index_t rows, long_ends ends = {}) const {
    arena workspace;
    work_for(rows, ends, workspace);
    return workspace.bytes();
  }

  status run(const call<T>& x, const Filters& filters, void* memory, cudaStream_t stream, long_ends ends = {}) const {
    arena workspace(memory);
    const Work work = work_for(x.rows(), ends, workspace);
    const long_schedule& schedule = work.office.schedule;
    if (schedule.tickets(x.rows()) > INT_MAX) {
      return fail(errc::unsupported,
                  "%lld rows are too many for a transform of %d points; name their length, %d, in options.lengths",
                  x.rows(), row_.points, x.length());
    }
    const std::size_t counter_bytes = sizeof(unsigned) * counter_pitch * (1 + schedule.slots);
    TILEWELD_TRY(from_cuda(cudaMemsetAsync(work.office.counters, 0, counter_bytes, stream), "clearing the counters"));
    return kernel_.launch(least<index_t>(resident_, x.rows() * schedule.tiles_per_step()), stream, launched(x), filters,
                          work);
  }

 private:
  Work work_for(index_t rows, long_ends ends, arena& workspace) const {
    const long_tile_counts tiles{ends.splits ? row_.outer_tiles : 0, row_.inner_tiles,
                                 ends.merges ? row_.outer_tiles : 0};
    const long_schedule schedule = choose_schedule(tiles, rows, resident_, slots_in_l2_);
    Work work = work_;
    work.office = {schedule,
                   divisor(schedule.tiles_per_step()),
                   divisor(schedule.slots),
                   static_cast<unsigned>(rows),
                   static_cast<unsigned>(least<index_t>(schedule.tickets(rows), INT_MAX)),
                   workspace.take<unsigned>(index_t{1 + schedule.slots} * counter_pitch)};
    work.take_slots(workspace, schedule.slots);
    return work;
  }

  persistent_kernel kernel_;
  Work work_{};
  long_row row_{};
  int slots_in_l2_ = 0;
  int resident_ = 0;
};

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
