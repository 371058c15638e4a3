// The dilated convolution and the stack with their backward passes. See docs/training.md.
#pragma once

#include <tileweld/dilated_conv/backward/types.cuh>
#include <tileweld/training/training.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::dilated_conv::backward {
template <class T>
class engine;
template <class T>
class stack_engine;
}  // namespace detail::dilated_conv::backward

template <class T>
struct dilated_conv_traits {
  static_assert(detail::is_real<T>, "dilated_conv_training takes float, __half, __nv_bfloat16 or double");
  using weights = dilated_conv_weights;
  using options = dilated_conv_options;
  using args = dilated_conv_training_args<T>;
  using backward_args = dilated_conv_backward_args<T>;
  using engine = detail::dilated_conv::backward::engine<T>;
};

template <class T>
using dilated_conv_training = training<dilated_conv_traits<T>>;

template <class T>
struct dilated_conv_stack_traits {
  static_assert(detail::is_real<T>, "dilated_conv_stack_training takes float, __half, __nv_bfloat16 or double");
  using weights = std::vector<dilated_conv_stage>;
  using options = dilated_conv_stack_options;
  using args = dilated_conv_stack_training_args<T>;
  using backward_args = dilated_conv_stack_backward_args<T>;
  using engine = detail::dilated_conv::backward::stack_engine<T>;
};

template <class T>
using dilated_conv_stack_training = training<dilated_conv_stack_traits<T>>;

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/dilated_conv/backward/stack.cuh>
#endif
