// A thread's run of columns in a tensor, for elementwise kernels that keep several rows in flight.
//
// Unlike `run_access` it knows at compile time how the run moves. So a load waits for nothing, and a row costs few
// instructions.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/tile/runs.cuh>

#include <type_traits>

TILEWELD_BEGIN_NAMESPACE
namespace detail::tile {

/// Whether every run of a tensor, which may be absent, moves by one instruction.
template <int Length, class T>
bool has_whole_runs(const view<T, 3>& tensor) {
  return !tensor.present() ||
         (tensor.stride(2) == 1 && (tensor.stride(0) | tensor.stride(1) | tensor.extent(2)) % Length == 0 &&
          is_aligned(tensor.data(), Length * sizeof(T)));
}

/// Elements that came one by one. Packing those of 16 bits would wait for them.
template <class T, int Count>
struct gathered_vector {
  T items[Count];

  TILEWELD_DEVICE void widen(sum_t<T> (&to)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) to[i] = convert<sum_t<T>>(items[i]);
  }
};

/// `Whole` runs move by one instruction, with any padding after the last column. Others take any strides.
template <class T, int Length, bool Whole>
class run_column {
  using element = std::remove_const_t<T>;

 public:
  using fetched = std::conditional_t<Whole, fetched_vector<element, Length>, gathered_vector<element, Length>>;

  /// It keeps the reference.
  TILEWELD_DEVICE run_column(const view<T, 3>& tensor, int column) : tensor_(tensor), column_(column) {}

  TILEWELD_DEVICE bool present() const { return tensor_.data() != nullptr; }

  /// Zeros where the tensor is absent or the run not `wanted`.
  TILEWELD_DEVICE fetched fetch(int outer, int row, bool wanted = true) const {
    return wanted && present() ? read(start(outer, row)) : fetched{};
  }

  /// For `fetch_after`, which then need not find each row from scratch. The row need not exist.
  TILEWELD_DEVICE T* locate(int outer, int row) const { return start(outer, 0) + row * tensor_.stride(1); }

  TILEWELD_DEVICE fetched fetch_after(T* located, int rows, bool wanted) const {
    T* from = arch::add_product(located + rows * tensor_.stride(1), 0, 0);
    return wanted ? read(from) : fetched{};
  }

  TILEWELD_DEVICE void store(int outer, int row, const sum_t<element> (&values)[Length]) const {
    if (!present()) return;
    if constexpr (Whole) {
      store_vector(start(outer, row), values);
    } else {
      for_each(start(outer, row), [&](int i, T& item) { item = convert<T>(values[i]); });
    }
  }

 private:
  /// Positions are never negative, and a product costs less where the compiler knows that.
  TILEWELD_DEVICE T* start(int outer, int row) const {
    const auto times = [&](int position, int axis) {
      return index_t{static_cast<unsigned>(position)} * tensor_.stride(axis);
    };
    return tensor_.data() + (Whole ? column_ : times(column_, 2)) + times(outer, 0) + times(row, 1);
  }

  TILEWELD_DEVICE fetched read(T* from) const {
    if constexpr (Whole) {
      return fetched::from(from);
    } else {
      fetched run{};
      for_each(from, [&](int i, const T& item) { run.items[i] = item; });
      return run;
    }
  }

  template <class Body>
  TILEWELD_DEVICE void for_each(T* item, const Body& body) const {
    const int count = static_cast<int>(tensor_.extent(2)) - column_;
    item = arch::add_product(item, 0, 0);  // or each address would be worked out from the tensor's start
    if (count >= Length) {
#pragma unroll
      for (int i = 0; i < Length; ++i, item += tensor_.stride(2)) body(i, *item);
    } else {
#pragma unroll
      for (int i = 0; i + 1 < Length; ++i, item = arch::add_product(item + tensor_.stride(2), 0, 0)) {
        if (i < count) body(i, *item);
      }
    }
  }

  const view<T, 3>& tensor_;
  int column_;
};

/// Calls `body` with `whole` as a constant.
template <class Body>
TILEWELD_DEVICE void with_runs(bool whole, const Body& body) {
  whole ? body(std::true_type()) : body(std::false_type());
}

}  // namespace detail::tile
TILEWELD_END_NAMESPACE
