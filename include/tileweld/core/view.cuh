// Tensors as small, non-owning views with 64-bit extents and strides.
#pragma once

#include <tileweld/core/element.cuh>

#include <type_traits>
#include <utility>

TILEWELD_BEGIN_NAMESPACE

/// A pointer with `Rank` extents and strides, outermost axis first. Strides count elements; an input's may be zero or
/// negative. With `void` for T the element type is a run-time value: see `any_view`.
///
/// A default-constructed view is an absent tensor. A reshaping that is out of range gives an extent of -1, which
/// every operator rejects by the argument's name.
template <class T, int Rank>
class view {
  static_assert(Rank >= 1, "a view has at least one axis");

  template <class... Indices>
  using if_indices = std::enable_if_t<sizeof...(Indices) == Rank && (std::is_integral_v<Indices> && ...), int>;

 public:
  static constexpr int rank = Rank;

  view() = default;

  /// Dense, with the last axis contiguous: `view(x, batch, length, channels)`.
  template <class U, class... Extents, if_indices<Extents...> = 0,
            std::enable_if_t<std::is_convertible_v<U*, T*>, int> = 0>
  TILEWELD_HOST_DEVICE view(U* data, Extents... extents)
      : data_(data), type_(element_type_of<U>), extents_{static_cast<index_t>(extents)...} {
    // Unsigned, so that extents too large to be valid wrap here and are reported by the operator.
    unsigned long long step = 1;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      strides_[axis] = static_cast<index_t>(step);
      step *= static_cast<unsigned long long>(extents_[axis]);
    }
  }

  /// Strided: `view(x, {rows, columns}, {pitch, 1})`.
  template <class U, std::enable_if_t<std::is_convertible_v<U*, T*>, int> = 0>
  TILEWELD_HOST_DEVICE view(U* data, const index_t (&extents)[Rank], const index_t (&strides)[Rank])
      : data_(data), type_(element_type_of<U>) {
    assign(extents, strides);
  }

  /// Strided, with the element type known at run time.
  template <class Self = T, std::enable_if_t<std::is_void_v<Self>, int> = 0>
  TILEWELD_HOST_DEVICE view(T* data, element_type type, const index_t (&extents)[Rank], const index_t (&strides)[Rank])
      : data_(data), type_(type) {
    assign(extents, strides);
  }

  /// Adds const, or moves the element type to run time.
  template <class U, std::enable_if_t<std::is_convertible_v<U*, T*>, int> = 0>
  TILEWELD_HOST_DEVICE view(const view<U, Rank>& other) : data_(other.data_), type_(other.type_) {
    assign(other.extents_, other.strides_);
  }

  /// From a strided mdspan, `cuda::std`'s or the standard's.
  template <
      class Span,
      std::enable_if_t<Span::rank() == Rank && std::is_convertible_v<typename Span::data_handle_type, T*>, int> = 0>
  TILEWELD_HOST_DEVICE view(const Span& span)
      : data_(span.data_handle()), type_(element_type_of<typename Span::element_type>) {
    for (int axis = 0; axis < Rank; ++axis) {
      extents_[axis] = static_cast<index_t>(span.extent(axis));
      strides_[axis] = static_cast<index_t>(span.stride(axis));
    }
  }

  TILEWELD_HOST_DEVICE T* data() const { return data_; }
  TILEWELD_HOST_DEVICE index_t extent(int axis) const { return extents_[axis]; }
  TILEWELD_HOST_DEVICE index_t stride(int axis) const { return strides_[axis]; }

  TILEWELD_HOST_DEVICE element_type type() const {
    if constexpr (std::is_void_v<T>) {
      return type_;
    } else {
      return element_type_of<T>;
    }
  }

  /// The number of elements.
  TILEWELD_HOST_DEVICE index_t size() const {
    index_t count = 1;
    for (const index_t length : extents_) count *= length;
    return count;
  }

  /// False for an optional tensor that was left out. An empty tensor, such as [0, 64], is present.
  TILEWELD_HOST_DEVICE bool present() const {
    bool given = data_ != nullptr;
    for (const index_t length : extents_) given = given || length != 0;
    return given;
  }

  /// An element's distance from `data()`, in elements.
  template <class... Indices, if_indices<Indices...> = 0>
  TILEWELD_HOST_DEVICE index_t offset(Indices... indices) const {
    int axis = 0;
    index_t sum = 0;
    ((sum += static_cast<index_t>(indices) * strides_[axis++]), ...);
    return sum;
  }

  template <class... Indices, if_indices<Indices...> = 0>
  TILEWELD_HOST_DEVICE decltype(auto) operator()(Indices... indices) const {
    return data_[offset(indices...)];
  }

  /// An element converted to `To`, whatever the view's element type.
  template <class To, class... Indices, if_indices<Indices...> = 0>
  TILEWELD_HOST_DEVICE To load(Indices... indices) const {
    return detail::load_element<To>(data_, type(), offset(indices...));
  }

  /// Rounds `value` to the view's element type and writes it.
  template <class From, class... Indices, if_indices<Indices...> = 0>
  TILEWELD_HOST_DEVICE void store(From value, Indices... indices) const {
    detail::store_element(data_, type(), offset(indices...), value);
  }

  /// With two axes exchanged; by default the last two.
  TILEWELD_HOST_DEVICE view transposed(int first = Rank - 2, int second = Rank - 1) const {
    if (!has_axis(first) || !has_axis(second)) return invalid<Rank>();
    view swapped = *this;
    swapped.extents_[first] = extents_[second];
    swapped.strides_[first] = strides_[second];
    swapped.extents_[second] = extents_[first];
    swapped.strides_[second] = strides_[first];
    return swapped;
  }

  /// `count` positions of an axis, `step` apart, from `start` on. A negative step runs backwards.
  TILEWELD_HOST_DEVICE view slice(int axis, index_t start, index_t count, index_t step = 1) const {
    if (!has_axis(axis) || count < 0) return invalid<Rank>();
    if (count > 0 && !(holds(axis, start) && holds(axis, start + (count - 1) * step))) return invalid<Rank>();
    view part = *this;
    if (count > 0) part.data_ = advanced(start * strides_[axis]);
    part.extents_[axis] = count;
    part.strides_[axis] *= step;
    return part;
  }

  /// The `which`-th of `parts` equal, consecutive pieces of an axis.
  TILEWELD_HOST_DEVICE view chunk(int axis, index_t which, index_t parts) const {
    if (!has_axis(axis) || parts < 1 || extents_[axis] % parts != 0) return invalid<Rank>();
    return slice(axis, which * (extents_[axis] / parts), extents_[axis] / parts);
  }

  /// With an axis reversed.
  TILEWELD_HOST_DEVICE view flipped(int axis) const {
    return has_axis(axis) ? slice(axis, extents_[axis] - 1, extents_[axis], -1) : invalid<Rank>();
  }

  /// Without an axis, at one position of it.
  template <int Lower = Rank - 1>
  TILEWELD_HOST_DEVICE view<T, Lower> select(int axis, index_t position) const {
    if (!has_axis(axis) || !holds(axis, position)) return invalid<Lower>();
    view<T, Lower> part = blank<Lower>(advanced(position * strides_[axis]));
    for (int to = 0; to < Lower; ++to) {
      part.extents_[to] = to < axis ? extents_[to] : extents_[to + 1];
      part.strides_[to] = to < axis ? strides_[to] : strides_[to + 1];
    }
    return part;
  }

  /// With a new axis at `axis`, along which the data repeats `count` times.
  TILEWELD_HOST_DEVICE view<T, Rank + 1> broadcast(int axis, index_t count = 1) const {
    if (axis < 0 || axis > Rank) return invalid<Rank + 1>();
    view<T, Rank + 1> wider = blank<Rank + 1>(data_);
    for (int from = 0; from < Rank; ++from) {
      wider.extents_[from < axis ? from : from + 1] = extents_[from];
      wider.strides_[from < axis ? from : from + 1] = strides_[from];
    }
    wider.extents_[axis] = count;
    return wider;
  }

 private:
  template <class, int>
  friend class view;

  TILEWELD_HOST_DEVICE void assign(const index_t (&extents)[Rank], const index_t (&strides)[Rank]) {
    for (int axis = 0; axis < Rank; ++axis) {
      extents_[axis] = extents[axis];
      strides_[axis] = strides[axis];
    }
  }

  TILEWELD_HOST_DEVICE static bool has_axis(int axis) { return axis >= 0 && axis < Rank; }
  TILEWELD_HOST_DEVICE bool holds(int axis, index_t position) const {
    return position >= 0 && position < extents_[axis];
  }

  TILEWELD_HOST_DEVICE T* advanced(index_t elements) const {
    if (data_ == nullptr) return nullptr;
    if constexpr (std::is_void_v<T>) {
      using byte = std::conditional_t<std::is_const_v<T>, const char, char>;
      return static_cast<byte*>(data_) + elements * size_of(type_);
    } else {
      return data_ + elements;
    }
  }

  template <int Other>
  TILEWELD_HOST_DEVICE view<T, Other> blank(T* start) const {
    view<T, Other> made;
    made.data_ = start;
    made.type_ = type_;
    return made;
  }

  template <int Other>
  TILEWELD_HOST_DEVICE view<T, Other> invalid() const {
    view<T, Other> made = blank<Other>(data_);
    for (index_t& length : made.extents_) length = -1;
    return made;
  }

  T* data_ = nullptr;
  element_type type_ = element_type::float32;
  index_t extents_[Rank] = {};
  index_t strides_[Rank] = {};
};

template <class T, class... Extents, std::enable_if_t<(std::is_integral_v<Extents> && ...), int> = 0>
view(T*, Extents...) -> view<T, static_cast<int>(sizeof...(Extents))>;

template <class T, std::size_t Rank>
view(T*, const index_t (&)[Rank], const index_t (&)[Rank]) -> view<T, static_cast<int>(Rank)>;

/// A read-only view whose element type is a run-time value. Every typed view converts to it. Weights and masks have
/// this type, so they need not match the activations.
template <int Rank>
using any_view = view<const void, Rank>;

/// The writable counterpart of `any_view`, for states and statistics.
template <int Rank>
using any_mutable_view = view<void, Rank>;

TILEWELD_END_NAMESPACE
