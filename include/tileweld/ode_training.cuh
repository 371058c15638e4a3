// A whole solve, and one call of the network, with their backward passes. See docs/training.md.
#pragma once

#include <tileweld/ode/backward/types.cuh>
#include <tileweld/training/training.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::ode::backward {
template <class T>
class engine;
template <class T>
class field_engine;
}  // namespace detail::ode::backward

template <class T>
struct ode_traits {
  static_assert(detail::is_real<T>, "ode_training takes float, __half, __nv_bfloat16 or double");
  using weights = ode_weights;
  using options = ode_options;
  using args = ode_args<T>;
  using backward_args = ode_backward_args<T>;
  using engine = detail::ode::backward::engine<T>;
};

template <class T>
using ode_training = training<ode_traits<T>>;

template <class T>
struct ode_field_traits {
  static_assert(detail::is_real<T>, "ode_field_training takes float, __half, __nv_bfloat16 or double");
  using weights = ode_weights;
  using options = ode_options;
  using args = ode_field_args<T>;
  using backward_args = ode_field_backward_args<T>;
  using engine = detail::ode::backward::field_engine<T>;
};

template <class T>
using ode_field_training = training<ode_field_traits<T>>;

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/ode/backward/engine.cuh>
#endif
