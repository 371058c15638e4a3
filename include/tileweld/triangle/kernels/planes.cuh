// What each kernel of a pass is told. In the workspace, a, b and t are planes: one matrix for each batch entry and
// hidden channel, with k, or j, contiguous.
#pragma once

#include <tileweld/triangle/kernels/layout.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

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

/// a or b, for one pass. Only scaled planes have more than `data`.
struct side_planes {
  void* data = nullptr;            // [entry][hidden][position]; null where a launch leaves the side out
  std::uint8_t* amaxes = nullptr;  // [entry][position / cell_positions][cell layer]
  float* row_factors = nullptr;    // [entry][row]: what the product multiplies the row's sums by
  float* row_units = nullptr;      // [entry][row]: the row's share of what a stored 1 of t stands for

  static side_planes carve(arena& memory, index_t entries, const plane_shape& shape, const plane_format& format) {
    side_planes side{memory.take<char>(entries * format.hidden * shape.stride() * format.element_bytes)};
    if (!format.scaled) return side;
    side.amaxes = memory.take<std::uint8_t>(entries * shape.stride() / cell_positions * cell_layers(format.hidden));
    side.row_factors = memory.take<float>(entries * shape.rows);
    side.row_units = memory.take<float>(entries * shape.rows);
    return side;
  }
};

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

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
