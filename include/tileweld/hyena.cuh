// The Hyena operator: an in-projection into a value and gates, short and long convolutions that mix them along the
// sequence, and an out-projection. See docs/hyena.md.
#pragma once

#include <tileweld/hyena/types.cuh>

#include <memory>

TILEWELD_BEGIN_NAMESPACE

/// The whole operator, from [batch, length, inputs] to [batch, length, outputs].
template <class T, class Tiles = automatic_tiles>
class hyena {
  static_assert(detail::is_real<T>, "hyena takes float, __half, __nv_bfloat16 or double");

 public:
  /// Checks the weights, which are in device memory, packs them, and makes the filters and their spectra, all in
  /// `stream`. Once that work has finished, the weights may be freed and other streams may run the operator.
  static result<hyena> create(const hyena_weights& weights, const hyena_options& options,
                              cudaStream_t stream = nullptr);

  /// Does the same with new weights of the same shapes, without allocating, so captured graphs stay valid.
  status set_weights(const hyena_weights& weights, cudaStream_t stream = nullptr);

  /// The scratch that `run` needs, from shapes and strides alone; 0 for arguments that are not valid.
  std::size_t workspace_bytes(const hyena_args<T>& args) const;

  /// Only enqueues. Threads and streams may share an operator, each with its own workspace.
  status run(const hyena_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  description describe(const hyena_args<T>& args) const;

  hyena(hyena&& other) noexcept;
  hyena& operator=(hyena&& other) noexcept;
  ~hyena();

 private:
  struct state;
  explicit hyena(std::unique_ptr<state> made);
  std::unique_ptr<state> state_;
};

/// The part between the projections, on [batch, channels, length] streams, for models with projections of their own.
/// Its members behave as `hyena`'s do.
template <class T, class Tiles = automatic_tiles>
class hyena_mixer {
  static_assert(detail::is_real<T>, "hyena_mixer takes float, __half, __nv_bfloat16 or double");

 public:
  static result<hyena_mixer> create(const hyena_mixer_weights& weights, const hyena_mixer_options& options,
                                    cudaStream_t stream = nullptr);
  status set_weights(const hyena_mixer_weights& weights, cudaStream_t stream = nullptr);
  std::size_t workspace_bytes(const hyena_mixer_args<T>& args) const;
  status run(const hyena_mixer_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const hyena_mixer_args<T>& args) const;

  hyena_mixer(hyena_mixer&& other) noexcept;
  hyena_mixer& operator=(hyena_mixer&& other) noexcept;
  ~hyena_mixer();

 private:
  struct state;
  explicit hyena_mixer(std::unique_ptr<state> made);
  std::unique_ptr<state> state_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/hyena/operator.cuh>
#endif
