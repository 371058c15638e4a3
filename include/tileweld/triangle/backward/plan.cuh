// The strips of a backward pass, and their scratch. It runs without a GPU.
#pragma once

#include <tileweld/training/plan.cuh>
#include <tileweld/triangle/plan.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// Planes of [entry, channel, position] as [B, H, N, N].
template <class T>
view<T, 4> by_row(const view<T, 3>& all, const schedule& plan) {
  return {all.data(),
          {all.extent(0), all.extent(1), plan.length, plan.length},
          {all.stride(0), all.stride(1), plan.pitch, 1}};
}

/// Or as a batch of matrices.
template <class T>
view<T, 3> squares(const view<T, 3>& all, const schedule& plan) {
  return {all.data(), {all.extent(0) * all.extent(1), plan.length, plan.length}, {all.stride(1), plan.pitch, 1}};
}

/// Some rows of one batch entry, or some whole entries. Its positions are numbered through the planes' padding.
struct strip {
  index_t first_entry;
  int entries;
  int first_row;
  int rows;
  int columns;
  int pitch;

  bool is_first() const { return first_entry == 0 && first_row == 0; }
  TILEWELD_HOST_DEVICE int entry_positions() const { return rows * pitch; }
  TILEWELD_HOST_DEVICE int positions() const { return entries * entry_positions(); }

  /// Of a [B, N, N, ...] tensor, which may be absent.
  template <class View>
  View of(const View& tensor) const {
    return tensor.present() ? tensor.slice(0, first_entry, entries).slice(1, first_row, rows) : tensor;
  }
};

/// The first and largest strip. Its scratch takes about as much as one pair tensor, or 32 MiB if that is more: a, b, t
/// and their gradients take six.
inline strip first_strip(const schedule& planes, index_t position_bytes, index_t plane_position_bytes) {
  constexpr index_t ample_bytes = index_t{32} << 20;
  constexpr index_t most_positions = 1 << 22;
  const index_t entry_positions = index_t{planes.length} * planes.pitch;
  const index_t budget = greatest(planes.entries * entry_positions * plane_position_bytes, ample_bytes);
  const index_t positions = least(budget / position_bytes, most_positions);
  const auto evenly = [](index_t all, index_t most) {
    return static_cast<int>(ceil_div(all, ceil_div(all, clamped<index_t>(most, 1, all))));
  };
  return {0,
          evenly(planes.entries, positions / entry_positions),
          0,
          evenly(planes.length, positions / planes.pitch),
          planes.length,
          planes.pitch};
}

/// Up to the first failure of `body(strip)`.
template <class Body>
status for_each_strip(const strip& first, index_t batch, const Body& body) {
  for (index_t entry = 0; entry < batch; entry += first.entries) {
    for (int row = 0; row < first.columns; row += first.rows) {
      TILEWELD_TRY(body(strip{entry, static_cast<int>(least<index_t>(first.entries, batch - entry)), row,
                              least(first.rows, first.columns - row), first.columns, first.pitch}));
    }
  }
  return {};
}

inline constexpr int fused_width = 128;  // the most channels, of z and of the planes
inline constexpr int fused_positions = piece_positions;
inline constexpr int fused_threads = 256;

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
