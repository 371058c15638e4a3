// The Hyena operator: an in-projection into a value and gates, short and long convolutions that mix them along the
// sequence, and an out-projection. See docs/hyena.md, and docs/getting_started.md for the five calls.
#pragma once

#include <tileweld/hyena/types.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::hyena {
template <class T, class Tiles>
class engine;
namespace mixer {
template <class T, class Tiles>
class engine;
}  // namespace mixer
}  // namespace detail::hyena

/// The whole operator, from [batch, length, inputs] to [batch, length, outputs].
template <class T, class Tiles = automatic_tiles>
class hyena {
  static_assert(detail::is_real<T>, "hyena takes float, __half, __nv_bfloat16 or double");
  using engine = detail::hyena::engine<T, Tiles>;

 public:
  static result<hyena> create(const hyena_weights& weights, const hyena_options& options,
                              cudaStream_t stream = nullptr);
  status set_weights(const hyena_weights& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  std::size_t workspace_bytes(const hyena_args<T>& args) const;
  status run(const hyena_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const hyena_args<T>& args) const;

  /// The last extent of a state.
  index_t state_size() const;

  explicit hyena(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

/// The part between the projections, on [batch, channels, length] streams, for models with projections of their own.
template <class T, class Tiles = automatic_tiles>
class hyena_mixer {
  static_assert(detail::is_real<T>, "hyena_mixer takes float, __half, __nv_bfloat16 or double");
  using engine = detail::hyena::mixer::engine<T, Tiles>;

 public:
  static result<hyena_mixer> create(const hyena_mixer_weights& weights, const hyena_mixer_options& options,
                                    cudaStream_t stream = nullptr);
  status set_weights(const hyena_mixer_weights& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  std::size_t workspace_bytes(const hyena_mixer_args<T>& args) const;
  status run(const hyena_mixer_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const hyena_mixer_args<T>& args) const;

  /// The last extent of a state.
  index_t state_size() const;

  explicit hyena_mixer(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/hyena/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

TILEWELD_DEFINE_CALLS(hyena, hyena_weights)

template <class T, class Tiles>
index_t hyena<T, Tiles>::state_size() const {
  return engine_->problem.state_size();
}

TILEWELD_DEFINE_CALLS(hyena_mixer, hyena_mixer_weights)

template <class T, class Tiles>
index_t hyena_mixer<T, Tiles>::state_size() const {
  return engine_->problem.state_size();
}

TILEWELD_END_NAMESPACE
#endif
