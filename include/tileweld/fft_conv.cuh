// The gated long convolution: each channel of [batch, channels, length] with a filter of any length.
// docs/fft_conv.md has the formula, the limits and how the kernels work.
#pragma once

#include <tileweld/fft_conv/problem.cuh>

#include <memory>

TILEWELD_BEGIN_NAMESPACE

/// T is float, __half, __nv_bfloat16 or double; the first three are transformed in float, unless
/// `options.precision` asks for less. `Tiles` may derive from
/// `fft_conv_tiles`. `fft_conv_weights`, `fft_conv_options` and `fft_conv_args` are in fft_conv/problem.cuh, and the
/// device function, `block_fft_conv`, is in fft_conv/block.cuh.
template <class T, class Tiles = automatic_tiles>
class fft_conv {
 public:
  /// Prepares the filters in `stream`. The weights may be freed, and other streams may run, once it has passed this
  /// call.
  static result<fft_conv> create(const fft_conv_weights& weights, const fft_conv_options& options,
                                 cudaStream_t stream = nullptr);

  /// Replaces the weights with others of the same shapes, in `stream`, without allocating. Captured graphs stay valid.
  status set_weights(const fft_conv_weights& weights, cudaStream_t stream = nullptr);

  /// From the extents of `args.u` alone: at most 256 MB, and 0 for rows that fit a block or extents that are not valid.
  std::size_t workspace_bytes(const fft_conv_args<T>& args) const;

  /// Enqueues the convolution. `y` must not overlap an input.
  status run(const fft_conv_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  description describe(const fft_conv_args<T>& args) const;

  fft_conv(fft_conv&& other) noexcept;
  fft_conv& operator=(fft_conv&& other) noexcept;
  fft_conv(const fft_conv&) = delete;
  fft_conv& operator=(const fft_conv&) = delete;
  ~fft_conv();

 private:
  struct state;

  explicit fft_conv(std::unique_ptr<state> made);

  std::unique_ptr<state> state_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/fft_conv/operator.cuh>
#endif
