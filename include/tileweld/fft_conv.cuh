// The gated long convolution: each channel of [batch, channels, length] with a filter of any length.
// See docs/fft_conv.md, and docs/getting_started.md for the five calls.
#pragma once

#include <tileweld/fft_conv/types.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::fft_conv {
template <class T, class Tiles>
class engine;
}  // namespace detail::fft_conv

/// T is float, __half, __nv_bfloat16 or double; the first three are transformed in float, unless `options.precision`
/// asks for less. `Tiles` may derive from `fft_conv_tiles`.
template <class T, class Tiles = automatic_tiles>
class fft_conv {
  using engine = detail::fft_conv::engine<T, Tiles>;

 public:
  static result<fft_conv> create(const fft_conv_weights& weights, const fft_conv_options& options,
                                 cudaStream_t stream = nullptr);
  status set_weights(const fft_conv_weights& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  /// At most 256 MB, and 0 for rows that fit a block; plus room for copies of tensors in an awkward layout.
  std::size_t workspace_bytes(const fft_conv_args<T>& args) const;
  status run(const fft_conv_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const fft_conv_args<T>& args) const;

  explicit fft_conv(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/fft_conv/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

template <class T, class Tiles>
result<fft_conv<T, Tiles>> fft_conv<T, Tiles>::create(const fft_conv_weights& weights, const fft_conv_options& options,
                                                      cudaStream_t stream) {
  return detail::create<fft_conv, engine>(weights, options, stream);
}

template <class T, class Tiles>
status fft_conv<T, Tiles>::set_weights(const fft_conv_weights& weights, cudaStream_t stream) {
  return detail::set_weights(*engine_, weights, stream);
}

template <class T, class Tiles>
status fft_conv<T, Tiles>::use_memory(device_span packed) {
  return detail::use_memory(*engine_, packed);
}

template <class T, class Tiles>
std::size_t fft_conv<T, Tiles>::workspace_bytes(const fft_conv_args<T>& args) const {
  return detail::workspace_bytes(*engine_, args);
}

template <class T, class Tiles>
status fft_conv<T, Tiles>::run(const fft_conv_args<T>& args, device_span workspace, cudaStream_t stream) const {
  return detail::run(*engine_, args, workspace, stream);
}

template <class T, class Tiles>
description fft_conv<T, Tiles>::describe(const fft_conv_args<T>& args) const {
  return detail::describe(*engine_, args);
}

TILEWELD_END_NAMESPACE
#endif
