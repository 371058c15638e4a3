// A short list that takes nothing from the heap.
#pragma once

#include <tileweld/core/config.cuh>

#include <array>

TILEWELD_BEGIN_NAMESPACE
namespace detail {

/// Its users bound their counts beforehand.
template <class T, std::size_t Capacity>
class bounded_vector {
 public:
  void push_back(const T& item) { items_.at(size_++) = item; }
  std::size_t size() const { return size_; }
  const T& operator[](std::size_t i) const { return items_[i]; }

  T* begin() { return items_.data(); }
  T* end() { return begin() + size_; }
  const T* begin() const { return items_.data(); }
  const T* end() const { return begin() + size_; }

 private:
  std::array<T, Capacity> items_{};
  std::size_t size_ = 0;
};

}  // namespace detail
TILEWELD_END_NAMESPACE
