// How a call is cut into passes that fit its workspace, and what each kernel of a pass is told. Host code can call all
// of it without a GPU.
//
// In the workspace, a, b and t are planes: one matrix for each batch entry and hidden channel, with k, or j,
// contiguous. The incoming direction reads z transposed, and is then the outgoing one. A pass holds one operand whole,
// and takes the other and t in strips of rows; a strip of the output depends on no other strip of z, so it may
// overwrite its own.
//
// Where memory is short, the planes go through the product in groups, and each group of t takes the place of the
// streamed group before it:
//
//     streamed   |     |  0  |  1  |  2  |  3  |
//     t          |  0  |  1  |  2  |  3  |     |
#pragma once

#include <tileweld/triangle/packed.cuh>

#include <initializer_list>
#include <limits>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

inline constexpr int row_alignment = 16;
inline constexpr int line_alignment = 64;  // of 16-bit elements
inline constexpr int max_tile_positions = 128;

// A cell is the part of a or b that the first stage gives one scale, in planes of __half. See scaling.cuh.
inline constexpr int cell_positions = row_alignment;
inline constexpr int cell_channels = 8;

/// The cells that lie on top of each other, through all the bands.
TILEWELD_HOST_DEVICE constexpr int cell_layers(int hidden) { return round_up(hidden, band_hidden) / cell_channels; }

/// What the workspace holds for each position of a, b or t.
struct plane_format {
  int hidden = 0;
  int element_bytes = 0;
  bool scaled = false;
};

/// The positions of one plane, numbered row by row through the padding. Tiles are consecutive numbers.
struct plane_shape {
  int rows = 0;
  int columns = 0;
  int pitch = 0;

  TILEWELD_HOST_DEVICE int positions() const { return rows * pitch; }
  /// The distance between planes, which leaves room for the last tile.
  TILEWELD_HOST_DEVICE index_t stride() const { return round_up(positions(), max_tile_positions); }
};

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

/// a or b, for one pass. Only scaled planes have more than `data`.
struct side_planes {
  void* data = nullptr;           // [entry][hidden][position]; null where a launch leaves the side out
  std::uint8_t* peaks = nullptr;  // [entry][position / cell_positions][cell layer]
  float* row_factors = nullptr;   // [entry][row]: what the product multiplies the row's sums by
  float* row_units = nullptr;     // [entry][row]: the row's share of what a stored 1 of t stands for

  static side_planes carve(arena& memory, index_t entries, const plane_shape& shape, const plane_format& format) {
    side_planes side{memory.take<char>(entries * format.hidden * shape.stride() * format.element_bytes)};
    if (!format.scaled) return side;
    side.peaks = memory.take<std::uint8_t>(entries * shape.stride() / cell_positions * cell_layers(format.hidden));
    side.row_factors = memory.take<float>(entries * shape.rows);
    side.row_units = memory.take<float>(entries * shape.rows);
    return side;
  }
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
  constexpr int product_rows = 128;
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
  for (const int step : {product_rows, row_alignment}) {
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

/// A number for each position of t: the product of one from its row of a, and one from its row of b.
struct outer_factors {
  const float* of_rows = nullptr;
  const float* of_columns = nullptr;
  int rows = 0;
  int columns = 0;

  TILEWELD_HOST_DEVICE float of_row(int entry, int row) const { return of_rows[entry * rows + row]; }
  TILEWELD_HOST_DEVICE float of_column(int entry, int column) const { return of_columns[entry * columns + column]; }

  /// Columns in the padding take the last one's.
  TILEWELD_HOST_DEVICE float at(int entry, int row, int column) const {
    return of_row(entry, row) * of_column(entry, least(column, columns - 1));
  }
};

template <class T>
struct first_params {
  packed_weights<sum_t<T>> weights;
  view<const T, 4> z;  // [entries, rows, columns, C]
  any_view<3> mask;
  plane_shape shape;
  side_planes sides[2];
  bool z_in_vectors;
};

template <class T>
struct last_params {
  packed_weights<sum_t<T>> weights;
  view<const T, 4> z;
  view<const T, 4> residual;
  view<T, 4> out;
  plane_shape shape;
  const void* t;
  outer_factors t_units;  // what a stored 1 stands for, where t is scaled
  bool z_in_vectors;
  bool out_in_pairs;  // and the residual
};

/// Whether each position's channels are whole, aligned groups of `count`. An absent tensor's are.
template <class T>
bool has_vectors(const view<T, 4>& tensor, int count) {
  if (!tensor.present()) return true;
  bool whole = tensor.stride(3) == 1 && tensor.extent(3) % count == 0 && is_aligned(tensor.data(), count * sizeof(T));
  for (int axis = 0; axis < 3; ++axis) whole = whole && (tensor.extent(axis) == 1 || tensor.stride(axis) % count == 0);
  return whole;
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
