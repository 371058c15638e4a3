// tileweld._native: see _native.pyi.
#include <exception>

#include <tileweld/dilated_conv.cuh>
#include <tileweld/fft_conv.cuh>
#include <tileweld/gru.cuh>
#include <tileweld/hyena.cuh>
#include <tileweld/ode.cuh>
#include <tileweld/triangle.cuh>

#include "engine.hpp"

namespace binding {
namespace {

constexpr const char* capsule_name = "tileweld.engine";

struct order {
  context where;
  std::string_view name;
  bool trains;
  PyObject* weights;
  PyObject* options;

  template <class T, template <class> class Traits, class Operator, class Args>
  std::unique_ptr<engine> fill() const {
    if (trains) return std::make_unique<trainer<Traits<T>>>(where, weights, options);
    return std::make_unique<inference<T, Traits, Operator, Args>>(where, weights, options);
  }

  template <class T>
  std::unique_ptr<engine> fill() const {
    using namespace tileweld;  // NOLINT(google-build-using-namespace)
    if (name == "fft_conv") return fill<T, fft_conv_traits, fft_conv<T>, fft_conv_args<T>>();
    if (name == "hyena") return fill<T, hyena_traits, hyena<T>, hyena_args<T>>();
    if (name == "hyena_mixer") return fill<T, hyena_mixer_traits, hyena_mixer<T>, hyena_mixer_args<T>>();
    if (name == "triangle") return fill<T, triangle_traits, triangle<T>, triangle_args<T>>();
    if (name == "dilated_conv") return fill<T, dilated_conv_traits, dilated_conv<T>, dilated_conv_args<T>>();
    if (name == "dilated_conv_stack")
      return fill<T, dilated_conv_stack_traits, dilated_conv_stack<T>, dilated_conv_stack_args<T>>();
    if (name == "ode") return fill<T, ode_traits, ode<T>, ode_args<T>>();
    if (name == "ode_field") return fill<T, ode_field_traits, ode<T>, ode_field_args<T>>();
    if (name == "gru") return fill<T, gru_traits, gru<T>, gru_args<T>>();
    throw error{PyExc_ValueError, "there is no operator " + std::string(name)};
  }

  std::unique_ptr<engine> fill(tw::element_type type) const {
    if (type == tw::element_type::float32) return fill<float>();
    if (type == tw::element_type::float16) return fill<__half>();
    if (type == tw::element_type::bfloat16) return fill<__nv_bfloat16>();
    if (type == tw::element_type::float64) return fill<double>();
    throw error{PyExc_TypeError, dtype_name(type) + " was given; expected a floating type"};
  }
};

/// Every function starts with an allocator and a stream, and has `Count` further arguments.
template <int Count, object (*Function)(const context&, PyObject* const*)>
PyObject* entry(PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) {
  try {
    if (count != 2 + Count) throw error{PyExc_TypeError, "expected " + std::to_string(2 + Count) + " arguments"};
    return Function({given[0], static_cast<cudaStream_t>(address_from(given[1]))}, given + 2).release();
  } catch (const error& failure) {
    if (failure.type != nullptr) PyErr_SetString(failure.type, failure.message.c_str());
  } catch (const std::exception& failure) {
    PyErr_SetString(PyExc_RuntimeError, failure.what());
  }
  return nullptr;
}

engine* engine_in(PyObject* capsule) { return static_cast<engine*>(PyCapsule_GetPointer(capsule, capsule_name)); }

object create(const context& where, PyObject* const* given) {
  const order wanted{where, text_of(given[0]), read_as<bool>(given[2]), given[3], given[4]};
  return owned(PyCapsule_New(wanted.fill(element_type_of(given[1])).release(), capsule_name,
                             [](PyObject* capsule) { delete engine_in(capsule); }));
}

template <object (engine::*Call)(const context&, PyObject*, PyObject*)>
object call(const context& where, PyObject* const* given) {
  engine* called = engine_in(given[0]);
  if (called == nullptr) throw error();
  return (called->*Call)(where, given[1], given[2]);
}

template <int Count, object (*Function)(const context&, PyObject* const*)>
PyMethodDef define(const char* name) noexcept {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry<Count, Function>)), METH_FASTCALL,
          nullptr};
}

PyMethodDef functions[] = {define<5, create>("create"),
                           define<3, call<&engine::pack>>("pack"),
                           define<3, call<&engine::run>>("run"),
                           define<3, call<&engine::forward>>("forward"),
                           define<3, call<&engine::backward>>("backward"),
                           {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace binding

// NOLINTNEXTLINE(readability-identifier-naming,bugprone-reserved-identifier): Python's name for it.
PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&binding::definition); }
