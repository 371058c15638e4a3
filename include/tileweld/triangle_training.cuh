// The triangle update with its backward pass. See docs/training.md.
#pragma once

#include <tileweld/training/training.cuh>
#include <tileweld/triangle/backward/types.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::triangle::backward {
template <class T>
class engine;
}  // namespace detail::triangle::backward

template <class T>
struct triangle_traits {
  static_assert(detail::is_real<T>, "triangle_training takes float, __half, __nv_bfloat16 or double");
  using weights = triangle_weights;
  using options = triangle_options;
  using args = triangle_training_args<T>;
  using backward_args = triangle_backward_args<T>;
  using engine = detail::triangle::backward::engine<T>;
};

template <class T>
using triangle_training = training<triangle_traits<T>>;

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/triangle/backward/engine.cuh>
#endif
