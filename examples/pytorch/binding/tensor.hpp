// A torch.Tensor as a view. It is read through its Python attributes, so one build serves every PyTorch.
#pragma once

#include <tileweld/core/view.cuh>

#include <array>
#include <utility>

#include "python.hpp"

namespace binding {

namespace tw = tileweld;

inline const std::array<std::pair<PyObject*, tw::element_type>, 8>& element_types() {
  static const auto types = [] {
    using type = tw::element_type;
    const object torch = owned(PyImport_ImportModule("torch"));
    const auto pair = [&](const char* name, type which) {
      return std::pair(attribute(name).of(torch.get()).release(), which);
    };
    return std::array{pair("float32", type::float32), pair("float16", type::float16), pair("bfloat16", type::bfloat16),
                      pair("float64", type::float64), pair("bool", type::boolean),    pair("uint8", type::uint8),
                      pair("int32", type::int32),     pair("int64", type::int64)};
  }();
  return types;
}

inline tw::element_type element_type_of(PyObject* dtype) {
  for (const auto& [known, type] : element_types()) {
    if (known == dtype) return type;
  }
  throw error{PyExc_TypeError, "no operator takes " + printed(dtype)};
}

inline std::string dtype_name(tw::element_type wanted) {
  for (const auto& [dtype, type] : element_types()) {
    if (type == wanted) return printed(dtype);
  }
  return {};
}

inline void* address_of(PyObject* tensor) {
  static const attribute data_ptr("data_ptr");
  return address_from(data_ptr.called_on(tensor).get());
}

template <class T, int Rank>
tw::view<T, Rank> view_of(PyObject* tensor) {
  static const attribute dtype("dtype");
  static const attribute shape("shape");
  static const attribute stride("stride");
  const object given_extents = shape.of(tensor);
  const object given_strides = stride.called_on(tensor);
  if (checked(PyTuple_Size(given_extents.get())) != Rank)
    throw error{PyExc_ValueError,
                printed(given_extents.get()) + " was given; expected " + std::to_string(Rank) + " axes"};
  tw::index_t extents[Rank];
  tw::index_t strides[Rank];
  for (int axis = 0; axis < Rank; ++axis) {
    extents[axis] = checked(PyLong_AsLongLong(PyTuple_GetItem(given_extents.get(), axis)));
    strides[axis] = checked(PyLong_AsLongLong(PyTuple_GetItem(given_strides.get(), axis)));
  }
  const tw::element_type type = element_type_of(dtype.of(tensor).get());
  if constexpr (std::is_void_v<T>) {
    return {address_of(tensor), type, extents, strides};
  } else {
    const tw::view<T, Rank> made(static_cast<T*>(address_of(tensor)), extents, strides);
    if (type != made.type())
      throw error{PyExc_TypeError, dtype_name(type) + " was given; expected " + dtype_name(made.type())};
    return made;
  }
}

}  // namespace binding
