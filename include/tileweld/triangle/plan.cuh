// Which tiles the stages take, and how a call is cut into passes that fit its workspace. It runs without a GPU.
//
// The incoming direction reads z transposed, and is then the outgoing one. A pass holds one operand whole, and takes
// the other and t in strips of rows; a strip of the output depends on no other strip of z, so it may overwrite its own.
//
// Where memory is short, the planes go through the GEMM in groups, and each group of t takes the place of the
// streamed group before it:
//
//     streamed   |     |  0  |  1  |  2  |  3  |
//     t          |  0  |  1  |  2  |  3  |     |
#pragma once

#include <tileweld/triangle/kernels/geometry.cuh>

#include <initializer_list>
#include <limits>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

constexpr bool fits(widths width, int positions, bool split, const device_facts& device) {
  return shared_bytes(stage::last, width, positions, split) <= device.shared_bytes;
}

/// For widths that fit the portable kernels' tile, which a stage takes where Hopper's is too large.
inline stage_tile choose_tile(stage which, widths width, bool split, device_facts device) {
  if (shared_bytes(which, width, narrow_positions(true, split), split) > device.shared_bytes) device.hopper = false;
  // A wide tile halves the traffic in weights. The last stage would pay more for it in registers.
  const bool wide = device.hopper && !split && which == stage::first &&
                    shared_bytes(which, width, wide_positions, split) <= device.shared_bytes;
  const int positions = wide ? wide_positions : narrow_positions(device.hopper, split);
  const int bytes = shared_bytes(which, width, positions, split);
  // Two blocks overlap each other's loads, as long as they leave L1 room for those in flight. The last stage has t
  // to measure too, and gains 7 to 9% of a call even without that room (C = H = 320 and 384).
  constexpr int most_for_two = 140 * 1024;
  const bool needs_room = which == stage::first || split || !device.hopper;
  const int blocks = 2 * bytes <= (needs_room ? least(most_for_two, device.shared_bytes) : device.shared_bytes) ? 2 : 1;
  return {positions, max_warpgroups(which, positions, split) / blocks, bytes, device.hopper};
}

struct schedule {
  index_t entries = 0;  // of the batch, in one pass
  int length = 0;
  int pitch = 0;
  int strip_rows = 0;
  int groups = 1;
  std::size_t least_bytes = 0;  // of the workspace, even if the planes take fewer

  index_t group_planes(int hidden) const { return ceil_div(entries * hidden, groups); }
  bool has_strips() const { return strip_rows < length; }
  plane_shape plane(int rows) const { return {rows, length, pitch}; }
};

struct workspace_planes {
  side_planes held;
  side_planes streamed;
  void* contracted = nullptr;

  static workspace_planes carve(arena& memory, const schedule& plan, const plane_format& format) {
    const plane_shape strip = plan.plane(plan.strip_rows);
    const side_planes held = side_planes::carve(memory, plan.entries, plan.plane(plan.length), format);
    // Planes are whole multiples of the arena's alignment, so these two adjoin.
    char* contracted = memory.take<char>(plan.group_planes(format.hidden) * strip.stride() * format.element_bytes);
    return {held, side_planes::carve(memory, plan.entries, strip, format), contracted};
  }
};

inline std::size_t workspace_size(const schedule& plan, const plane_format& format) {
  arena counter;
  workspace_planes::carve(counter, plan, format);
  return greatest(counter.bytes(), plan.least_bytes);
}

/// Entries lie along a grid's y, and their positions are counted in an int.
inline index_t max_entries(const schedule& plan) {
  return least<index_t>(65535, (std::numeric_limits<int>::max)() / plan.plane(plan.length).stride());
}

/// Rows that start on cache lines save up to 13% of a call (N = 1001). They get them where that takes at most
/// `max_padding` more positions a row, and memory can spare it: a thirtieth of the workspace plus 30 MiB, within
/// `limit`. A call that finds this too little still asks for it, so that its workspace serves every smaller call.
inline schedule with_rows_on_lines(schedule plan, int max_padding, const plane_format& format, std::size_t limit) {
  constexpr std::size_t spare_bytes = std::size_t{30} << 20;
  schedule padded = plan;
  padded.pitch = round_up(plan.length, line_alignment);
  if (padded.pitch - plan.pitch > max_padding || plan.entries > max_entries(padded)) return plan;
  const std::size_t tight = workspace_size(plan, format);
  const std::size_t roomy = tight + tight / 30 + spare_bytes;
  plan.least_bytes = limit == 0 ? roomy : least(roomy, limit);
  return workspace_size(padded, format) <= plan.least_bytes ? padded : plan;
}

/// The fewest passes within `limit` bytes, where 0 is no limit. The batch and the length are at least 1.
inline result<schedule> choose_schedule(index_t batch, int length, const plane_format& format, std::size_t limit) {
  constexpr int gemm_rows = 128;
  constexpr int max_groups = 8;  // more would save under a sixteenth of a strip
  schedule plan{1, length, round_up(length, row_alignment), length};
  const std::size_t one_entry = workspace_size(plan, format);
  if (limit == 0 || limit >= one_entry) {
    const index_t fitting = limit == 0 ? batch : static_cast<index_t>(limit / one_entry);
    plan.entries = ceil_div(batch, ceil_div(batch, least(fitting, max_entries(plan))));
    return plan;
  }
  const auto fits = [&](int rows, int groups) {
    plan.strip_rows = rows;
    plan.groups = groups;
    return workspace_size(plan, format) <= limit;
  };
  for (const int step : {gemm_rows, row_alignment}) {
    for (int rows = length; rows > 0; rows = (rows - 1) / step * step) {
      if (!fits(rows, max_groups)) continue;
      const int even_rows = least(length, round_up(ceil_div(length, ceil_div(length, rows)), step));
      int groups = 1;
      while (!fits(even_rows, groups)) groups *= 2;
      return plan;
    }
  }
  return fail(errc::invalid_argument, "workspace_limit is %zu bytes; N = %d needs at least %zu", limit, length,
              workspace_size(plan, format));
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
