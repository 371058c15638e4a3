// The little of Python's stable C interface that the binding needs, with exceptions for its errors.
#pragma once

#include <Python.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace binding {

/// With a null `type`, Python holds the error already.
struct error {
  PyObject* type = nullptr;
  std::string message;
};

struct release_object {
  void operator()(PyObject* held) const { Py_DECREF(held); }
};

using object = std::unique_ptr<PyObject, release_object>;

inline object owned(PyObject* result) {
  if (result == nullptr) throw error();
  return object(result);
}

template <class Number>
Number checked(Number value) {
  if (value == static_cast<Number>(-1) && PyErr_Occurred() != nullptr) throw error();
  return value;
}

inline std::string_view text_of(PyObject* text) {
  Py_ssize_t size = 0;
  const char* start = PyUnicode_AsUTF8AndSize(text, &size);
  if (start == nullptr) throw error();
  return {start, static_cast<std::size_t>(size)};
}

inline std::string printed(PyObject* value) { return std::string(text_of(owned(PyObject_Str(value)).get())); }

inline void* address_from(PyObject* number) {
  void* address = PyLong_AsVoidPtr(number);
  if (address == nullptr && PyErr_Occurred() != nullptr) throw error();
  return address;
}

/// An attribute that is looked up often.
class attribute {
 public:
  explicit attribute(const char* name) : name_(owned(PyUnicode_InternFromString(name)).release()) {}

  object of(PyObject* holder) const { return owned(PyObject_GetAttr(holder, name_)); }
  object called_on(PyObject* holder) const { return owned(PyObject_CallMethodObjArgs(holder, name_, nullptr)); }

 private:
  PyObject* name_;
};

}  // namespace binding
