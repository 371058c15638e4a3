// The GRU with its backward pass. See docs/training.md.
#pragma once

#include <tileweld/gru/backward/types.cuh>
#include <tileweld/training/training.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::gru::backward {
template <class T>
class engine;
}  // namespace detail::gru::backward

template <class T>
struct gru_traits {
  static_assert(detail::is_real<T>, "gru_training takes float, __half, __nv_bfloat16 or double");
  using weights = std::vector<gru_layer>;
  using options = gru_options;
  using args = gru_training_args<T>;
  using backward_args = gru_backward_args<T>;
  using engine = detail::gru::backward::engine<T>;
};

template <class T>
using gru_training = training<gru_traits<T>>;

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/gru/backward/engine.cuh>
#endif
