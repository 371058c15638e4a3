// The one class behind all training classes. See docs/training.md.
#pragma once

#include <tileweld/core/options.cuh>
#include <tileweld/training/types.cuh>

TILEWELD_BEGIN_NAMESPACE

/// An operator with a backward pass: `gru_training<T>` is `training<gru_traits<T>>`, and likewise for the others.
template <class Traits>
class training {
  using engine = typename Traits::engine;

 public:
  using weights_type = typename Traits::weights;
  using options_type = typename Traits::options;
  using args_type = typename Traits::args;
  using backward_args_type = typename Traits::backward_args;

  static result<training> create(const weights_type& weights, const options_type& options = {},
                                 cudaStream_t stream = nullptr);
  /// Not between a `forward` and its `backward`, unless the values are the same.
  status set_weights(const weights_type& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  /// What `use_memory` needs.
  std::size_t held_bytes() const;
  /// Of the opaque buffer that `forward` fills and `backward` reads. Each call in flight needs its own.
  std::size_t saved_bytes(const args_type& args) const;
  /// For both passes. It holds nothing between them.
  std::size_t workspace_bytes(const args_type& args) const;
  /// No output may be the same view as an input.
  status forward(const args_type& args, device_span saved, device_span workspace = {},
                 cudaStream_t stream = nullptr) const;
  /// It leaves `saved` as it is, and so may be called again.
  status backward(const backward_args_type& back, device_span saved, device_span workspace = {},
                  cudaStream_t stream = nullptr) const;

  explicit training(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/training/calls.cuh>

TILEWELD_BEGIN_NAMESPACE

template <class Traits>
result<training<Traits>> training<Traits>::create(const weights_type& weights, const options_type& options,
                                                  cudaStream_t stream) {
  return detail::create<training, engine>(weights, options, stream);
}

template <class Traits>
status training<Traits>::set_weights(const weights_type& weights, cudaStream_t stream) {
  return detail::set_weights(*engine_, weights, stream);
}

template <class Traits>
status training<Traits>::use_memory(device_span packed) {
  return detail::use_memory(*engine_, packed);
}

template <class Traits>
std::size_t training<Traits>::held_bytes() const {
  return engine_->memory.bytes();
}

template <class Traits>
std::size_t training<Traits>::saved_bytes(const args_type& args) const {
  return detail::training::counted_memory(*engine_, args).saved.bytes();
}

template <class Traits>
std::size_t training<Traits>::workspace_bytes(const args_type& args) const {
  return detail::training::counted_memory(*engine_, args).workspace.bytes();
}

template <class Traits>
status training<Traits>::forward(const args_type& args, device_span saved, device_span workspace,
                                 cudaStream_t stream) const {
  return detail::training::forward(*engine_, args, saved, workspace, stream);
}

template <class Traits>
status training<Traits>::backward(const backward_args_type& back, device_span saved, device_span workspace,
                                  cudaStream_t stream) const {
  return detail::training::backward(*engine_, back, saved, workspace, stream);
}

TILEWELD_END_NAMESPACE
#endif
