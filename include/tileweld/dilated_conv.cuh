// Norm, activation, dilated convolution and residual in one kernel, and stacks of such blocks.
// See docs/dilated_conv.md, and docs/getting_started.md for the five calls.
#pragma once

#include <tileweld/dilated_conv/kernels/layout.cuh>
#include <tileweld/dilated_conv/types.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE

namespace detail::dilated_conv {
template <class T, class Tiles>
class engine;
namespace stack {
template <class T, class Tiles>
class engine;
}  // namespace stack
}  // namespace detail::dilated_conv

template <class T>
class block_dilated_conv;

template <class T, class Tiles>
class dilated_conv;

/// An operator's packed convolution, for `block_dilated_conv`. Pass it to a kernel by value. It is valid as long as the
/// operator, and follows `set_weights`.
template <class T>
class dilated_conv_filter {
  friend class block_dilated_conv<T>;
  template <class, class>
  friend class dilated_conv;

  detail::dilated_conv::packed_filter<detail::sum_t<T>> packed_;
};

/// y = last(after(norm_after(conv(pad(before(norm(x)))))) + residual). T is float, __half, __nv_bfloat16 or double.
template <class T, class Tiles = automatic_tiles>
class dilated_conv {
  using engine = detail::dilated_conv::engine<T, Tiles>;

 public:
  static result<dilated_conv> create(const dilated_conv_weights& weights, const dilated_conv_options& options = {},
                                     cudaStream_t stream = nullptr);
  status set_weights(const dilated_conv_weights& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  /// `batch_statistics`, a stride, `upsample`, `gate` and `sample_bias` need it. Other calls may ask for room in which
  /// they are faster.
  std::size_t workspace_bytes(const dilated_conv_args<T>& args) const;
  status run(const dilated_conv_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const dilated_conv_args<T>& args) const;

  /// It has no channels if the operator has a stride or `upsample`.
  dilated_conv_filter<T> filter() const;

  explicit dilated_conv(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

/// A list of blocks run as one operator. Results that later stages read live in the workspace.
template <class T, class Tiles = automatic_tiles>
class dilated_conv_stack {
  using engine = detail::dilated_conv::stack::engine<T, Tiles>;

 public:
  static result<dilated_conv_stack> create(const std::vector<dilated_conv_stage>& weights,
                                           const dilated_conv_stack_options& options = {},
                                           cudaStream_t stream = nullptr);
  /// The stages differ from `create`'s in the values of their weights alone.
  status set_weights(const std::vector<dilated_conv_stage>& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  std::size_t workspace_bytes(const dilated_conv_stack_args<T>& args) const;
  status run(const dilated_conv_stack_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const dilated_conv_stack_args<T>& args) const;

  explicit dilated_conv_stack(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/dilated_conv/block.cuh>
#include <tileweld/dilated_conv/engine.cuh>
#include <tileweld/dilated_conv/stack/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

TILEWELD_DEFINE_CALLS(dilated_conv, dilated_conv_weights)

template <class T, class Tiles>
dilated_conv_filter<T> dilated_conv<T, Tiles>::filter() const {
  dilated_conv_filter<T> handle;
  handle.packed_ = engine_->filter();
  return handle;
}

TILEWELD_DEFINE_CALLS(dilated_conv_stack, std::vector<dilated_conv_stage>)

TILEWELD_END_NAMESPACE
#endif
