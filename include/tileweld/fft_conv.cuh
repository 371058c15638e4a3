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

TILEWELD_DEFINE_CALLS(fft_conv, fft_conv_weights)

TILEWELD_END_NAMESPACE
#endif
