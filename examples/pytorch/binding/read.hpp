// Fills the library's structs from Python: dicts become structs, sequences vectors, tensors views and strings
// enumerators. None leaves a default.
#pragma once

#include <algorithm>

#include "fields.hpp"
#include "tensor.hpp"

namespace binding {

template <class Value>
void read(PyObject* from, Value& to);

template <class T, int Rank>
void read_given(PyObject* from, tw::view<T, Rank>& to) {
  to = view_of<T, Rank>(from);
}

template <class T>
void read_given(PyObject* from, tw::gru_output<T>& to) {
  to = view_of<T, 3>(from);
}

inline void read_given(PyObject* from, decltype(tw::hyena_filter::taps)& to) {
  if (PyDict_Check(from) != 0) return read(from, to.emplace<tw::hyena_modal_filter>());
  to = view_of<const void, 2>(from);
}

template <class Value>
void read_given(PyObject* from, std::optional<Value>& to) {
  read(from, to.emplace());
}

template <class Value>
void read_given(PyObject* from, std::vector<Value>& to) {
  to.assign(static_cast<std::size_t>(checked(PySequence_Size(from))), {});
  Py_ssize_t index = 0;
  for (Value& each : to) read(owned(PySequence_GetItem(from, index++)).get(), each);
}

template <class Enumeration>
Enumeration enumerator_of(PyObject* from) {
  constexpr auto names = names_of(Enumeration());
  const auto found = std::find(names.begin(), names.end(), text_of(from));
  if (found != names.end()) return static_cast<Enumeration>(found - names.begin());
  std::string message = printed(from) + " was given; expected one of";
  for (const std::string_view name : names) message.append(" ").append(name);
  throw error{PyExc_ValueError, message};
}

template <class Struct>
void read_field(std::string_view name, PyObject* from, Struct& to) {
  bool exists = false;
  try {
    for_each_field(to, [&](std::string_view each, auto& member) {
      if (each == name) read(from, member), exists = true;
    });
    if (!exists) throw error{PyExc_ValueError, "the operator has no such field"};
  } catch (error& failure) {
    failure.message = std::string(name) + ": " + failure.message;
    throw;
  }
}

template <class Value>
void read_given(PyObject* from, Value& to) {
  if constexpr (std::is_enum_v<Value>) {
    to = enumerator_of<Value>(from);
  } else if constexpr (std::is_integral_v<Value>) {
    const long long number = checked(PyLong_AsLongLong(from));
    to = static_cast<Value>(number);
    if (static_cast<long long>(to) != number || (std::is_unsigned_v<Value> && number < 0))
      throw error{PyExc_ValueError, printed(from) + " is out of range"};
  } else if constexpr (std::is_floating_point_v<Value>) {
    to = static_cast<Value>(checked(PyFloat_AsDouble(from)));
  } else {
    checked(PyDict_Size(from));
    PyObject* name = nullptr;
    PyObject* member = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(from, &place, &name, &member) != 0;) {
      if (member != Py_None) read_field(text_of(name), member, to);
    }
  }
}

template <class Value>
void read(PyObject* from, Value& to) {
  if (from != Py_None) read_given(from, to);
}

template <class Value>
Value read_as(PyObject* from) {
  Value made{};
  read(from, made);
  return made;
}

}  // namespace binding
