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

struct workspace_planes {
  void* held;
  void* streamed;
  void* contracted;

  /// `element_bytes` counts both parts of a split operand.
  static workspace_planes carve(arena& memory, const schedule& plan, int hidden, int element_bytes) {
    const index_t planes = plan.entries * hidden;
    const index_t strip_bytes = plan.plane(plan.strip_rows).stride() * element_bytes;
    char* held = memory.take<char>(planes * plan.plane(plan.length).stride() * element_bytes);
    // Planes are whole multiples of the arena's alignment, so these two adjoin.
    char* contracted = memory.take<char>(plan.group_planes(hidden) * strip_bytes);
    return {held, memory.take<char>(planes * strip_bytes), contracted};
  }
};

inline std::size_t workspace_size(const schedule& plan, int hidden, int element_bytes) {
  arena counter;
  workspace_planes::carve(counter, plan, hidden, element_bytes);
  return greatest(counter.bytes(), plan.least_bytes);
}

/// Entries lie along a grid's y, and their positions are counted in an int.
inline index_t max_entries(const schedule& plan) {
  return least<index_t>(65535, std::numeric_limits<int>::max() / plan.plane(plan.length).stride());
}

/// Rows that start on cache lines save up to 13% of a call (N = 1001). They get them where that takes at most
/// `max_padding` more positions a row, and memory can spare it: a thirtieth of the workspace plus 30 MiB, within
/// `limit`. A call that finds this too little still asks for it, so that its workspace serves every smaller call.
inline schedule with_rows_on_lines(schedule plan, int max_padding, int hidden, int element_bytes, std::size_t limit) {
  constexpr std::size_t spare_bytes = std::size_t{30} << 20;
  schedule padded = plan;
  padded.pitch = round_up(plan.length, line_alignment);
  if (padded.pitch - plan.pitch > max_padding || plan.entries > max_entries(padded)) return plan;
  const std::size_t tight = workspace_size(plan, hidden, element_bytes);
  const std::size_t roomy = tight + tight / 30 + spare_bytes;
  plan.least_bytes = limit == 0 ? roomy : least(roomy, limit);
  return workspace_size(padded, hidden, element_bytes) <= plan.least_bytes ? padded : plan;
}

/// The fewest passes within `limit` bytes, where 0 is no limit. The batch and the length are at least 1.
inline result<schedule> choose_schedule(index_t batch, int length, int hidden, int element_bytes, std::size_t limit) {
  constexpr int product_rows = 128;
  constexpr int max_groups = 8;  // more would save under a sixteenth of a strip
  schedule plan{1, length, round_up(length, row_alignment), length};
  const std::size_t one_entry = workspace_size(plan, hidden, element_bytes);
  if (limit == 0 || limit >= one_entry) {
    const index_t fitting = limit == 0 ? batch : static_cast<index_t>(limit / one_entry);
    plan.entries = ceil_div(batch, ceil_div(batch, least(fitting, max_entries(plan))));
    return plan;
  }
  const auto fits = [&](int rows, int groups) {
    plan.strip_rows = rows;
    plan.groups = groups;
    return workspace_size(plan, hidden, element_bytes) <= limit;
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
              workspace_size(plan, hidden, element_bytes));
}

/// The planes of a or b for one pass. A split operand's low part follows its high part, plane by plane.
struct side_planes {
  void* data = nullptr;  // null where this launch leaves the side out
  index_t stride = 0;    // from one part to the next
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
  float sum_unit;  // what a stored 1 of t stands for, in units of a b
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

/// The power of two by which a sum of `length` products is divided, so that it stays in range whatever the input.
inline float sum_unit(int length) {
  int terms = 1;
  while (terms < length) terms *= 2;
  return static_cast<float>(terms << (2 * plane_exponent - sum_exponent));
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
