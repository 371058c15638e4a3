// Hyena and its mixer with their backward passes. See docs/training.md.
#pragma once

#include <tileweld/hyena/backward/types.cuh>
#include <tileweld/training/training.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::hyena::backward {
template <class T>
class engine;
template <class T>
class mixer_engine;
}  // namespace detail::hyena::backward

template <class T>
struct hyena_traits {
  static_assert(detail::is_real<T>, "hyena_training takes float, __half, __nv_bfloat16 or double");
  using weights = hyena_weights;
  using options = hyena_options;
  using args = hyena_args<T>;
  using backward_args = hyena_backward_args<T>;
  using engine = detail::hyena::backward::engine<T>;
};

template <class T>
using hyena_training = training<hyena_traits<T>>;

template <class T>
struct hyena_mixer_traits {
  static_assert(detail::is_real<T>, "hyena_mixer_training takes float, __half, __nv_bfloat16 or double");
  using weights = hyena_mixer_weights;
  using options = hyena_mixer_options;
  using args = hyena_mixer_args<T>;
  using backward_args = hyena_mixer_backward_args<T>;
  using engine = detail::hyena::backward::mixer_engine<T>;
};

template <class T>
using hyena_mixer_training = training<hyena_mixer_traits<T>>;

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/hyena/backward/engine.cuh>
#endif
