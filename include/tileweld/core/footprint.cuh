// The bytes that a strided tensor touches, and whether two tensors can share any.
#pragma once

#include <tileweld/core/view.cuh>

#include <cmath>
#include <cstdlib>
#include <initializer_list>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// A view with neither its rank nor its element type in its C++ type.
struct footprint {
  static constexpr int max_rank = 5;
  static constexpr index_t max_elements = index_t{1} << 40;

  const void* data = nullptr;
  element_type type = element_type::uint8;
  int rank = 0;
  index_t extents[max_rank] = {};
  index_t strides[max_rank] = {};

  template <class T, int Rank>
  static footprint of(const view<T, Rank>& tensor) {
    static_assert(Rank <= max_rank);
    footprint made{tensor.data(), tensor.type(), Rank};
    for (int axis = 0; axis < Rank; ++axis) {
      made.extents[axis] = tensor.extent(axis);
      made.strides[axis] = tensor.stride(axis);
    }
    return made;
  }

  bool empty() const {
    for (int axis = 0; axis < rank; ++axis) {
      if (extents[axis] == 0) return true;
    }
    return false;
  }

  /// Whether the element count and every offset stay under `max_elements`. The other members rely on it.
  bool within_limits() const {
    double count = 1;
    double reach = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const auto length = static_cast<double>(greatest<index_t>(extents[axis], 1));
      count *= length;
      reach += (length - 1) * std::abs(static_cast<double>(strides[axis]));
    }
    return count <= static_cast<double>(max_elements) && reach <= static_cast<double>(max_elements);
  }

  /// The distance in bytes between neighbours along an axis; 0 where there are none.
  index_t pitch(int axis) const { return extents[axis] > 1 ? std::llabs(strides[axis]) * size_of(type) : 0; }

  index_t lowest_address() const {
    auto address = static_cast<index_t>(reinterpret_cast<std::uintptr_t>(data));
    for (int axis = 0; axis < rank; ++axis) {
      if (strides[axis] < 0) address -= (extents[axis] - 1) * pitch(axis);
    }
    return address;
  }

  /// The bytes from the lowest address to the end of the highest element, without the axes whose pitch is a multiple
  /// of `period`. A period of 0 counts every axis.
  index_t span(index_t period = 0) const {
    index_t bytes = size_of(type);
    for (int axis = 0; axis < rank; ++axis) {
      if (period == 0 || pitch(axis) % period != 0) bytes += (extents[axis] - 1) * pitch(axis);
    }
    return bytes;
  }

  /// Whether every element has bytes of its own: each axis must step over all the finer ones.
  bool elements_are_distinct() const {
    for (int axis = 0; axis < rank; ++axis) {
      index_t finer = size_of(type);
      for (int other = 0; other < rank; ++other) {
        if (other != axis && pitch(other) <= pitch(axis)) finer += (extents[other] - 1) * pitch(other);
      }
      if (extents[axis] > 1 && pitch(axis) < finer) return false;
    }
    return true;
  }
};

/// Whether both name the same elements in the same order.
inline bool coincide(const footprint& a, const footprint& b) {
  bool same = a.data == b.data && a.type == b.type && a.rank == b.rank;
  for (int axis = 0; same && axis < a.rank; ++axis) {
    same = a.extents[axis] == b.extents[axis] && (a.extents[axis] == 1 || a.strides[axis] == b.strides[axis]);
  }
  return same;
}

/// False only where the two are proven apart: by their address ranges, or, for slices that interleave in one larger
/// tensor, by their addresses modulo one of the pitches.
inline bool may_overlap(const footprint& a, const footprint& b) {
  const index_t gap = b.lowest_address() - a.lowest_address();
  if (gap >= a.span() || -gap >= b.span()) return false;
  for (const footprint* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank; ++axis) {
      const index_t period = tensor->pitch(axis);
      if (period == 0) continue;
      const index_t phase = (gap % period + period) % period;
      if (phase >= a.span(period) && phase + b.span(period) <= period) return false;
    }
  }
  return true;
}

}  // namespace detail
TILEWELD_END_NAMESPACE
