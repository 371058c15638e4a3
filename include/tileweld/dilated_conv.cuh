// Norm, activation, dilated convolution and residual in one kernel, and stacks of such blocks.
// See docs/dilated_conv.md.
#pragma once

#include <tileweld/dilated_conv/layout.cuh>
#include <tileweld/dilated_conv/types.cuh>

#include <memory>
#include <vector>

TILEWELD_BEGIN_NAMESPACE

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

  detail::conv::packed_filter<detail::sum_t<T>> packed_;
};

/// y = last(after(norm_after(conv(pad(before(norm(x)))))) + residual). T is float, __half, __nv_bfloat16 or double.
template <class T, class Tiles = automatic_tiles>
class dilated_conv {
 public:
  /// Packs the weights in `stream`. They may be freed, and other streams may run, once `stream` has passed this call.
  static result<dilated_conv> create(const dilated_conv_weights& weights, const dilated_conv_options& options = {},
                                     cudaStream_t stream = nullptr);

  /// Repacks weights of the same shape, under the same rule. Captured graphs stay valid.
  status set_weights(const dilated_conv_weights& weights, cudaStream_t stream = nullptr);

  /// 0 unless the operator uses `batch_statistics`.
  std::size_t workspace_bytes(const dilated_conv_args<T>& args) const;

  status run(const dilated_conv_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  description describe(const dilated_conv_args<T>& args) const;

  dilated_conv_filter<T> filter() const;

  dilated_conv(dilated_conv&& other) noexcept;
  dilated_conv& operator=(dilated_conv&& other) noexcept;
  ~dilated_conv();

 private:
  struct state;
  explicit dilated_conv(std::unique_ptr<state> made);

  std::unique_ptr<state> state_;
};

/// A list of blocks run as one operator. Results that later stages read live in the workspace.
template <class T, class Tiles = automatic_tiles>
class dilated_conv_stack {
 public:
  /// Packs the weights in `stream`. They may be freed, and other streams may run, once `stream` has passed this call.
  static result<dilated_conv_stack> create(const std::vector<dilated_conv_stage>& stages,
                                           const dilated_conv_stack_options& options = {},
                                           cudaStream_t stream = nullptr);

  /// Repacks stages that differ from `create`'s in the values of their weights alone. Captured graphs stay valid.
  status set_weights(const std::vector<dilated_conv_stage>& stages, cudaStream_t stream = nullptr);

  std::size_t workspace_bytes(const dilated_conv_stack_args<T>& args) const;

  status run(const dilated_conv_stack_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  description describe(const dilated_conv_stack_args<T>& args) const;

  dilated_conv_stack(dilated_conv_stack&& other) noexcept;
  dilated_conv_stack& operator=(dilated_conv_stack&& other) noexcept;
  ~dilated_conv_stack();

 private:
  struct state;
  explicit dilated_conv_stack(std::unique_ptr<state> made);

  std::unique_ptr<state> state_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/dilated_conv/block.cuh>
#include <tileweld/dilated_conv/operator.cuh>
#include <tileweld/dilated_conv/stack.cuh>
#endif
