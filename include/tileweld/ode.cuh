// Solves dx/dt = mlp(x, t, conditioning) for a batch of samples, with all steps in one kernel. See docs/ode.md, and
// docs/getting_started.md for the five calls.
#pragma once

#include <tileweld/ode/kernels/network.cuh>
#include <tileweld/ode/types.cuh>

TILEWELD_BEGIN_NAMESPACE

namespace detail::ode {
template <class T, class Tiles>
class engine;
}  // namespace detail::ode

/// T is the type of the weights and of the activations inside the network. The state and the time are `ode_state_t<T>`,
/// and are never rounded to T between steps. Tiles may derive from `ode_throughput_tiles` or `ode_block_tiles`: then
/// only that kernel is compiled.
template <class T, class Tiles = automatic_tiles>
class ode {
  static_assert(detail::is_real<T>, "ode takes float, __half, __nv_bfloat16 or double");
  using engine = detail::ode::engine<T, Tiles>;

 public:
  static result<ode> create(const ode_weights& weights, const ode_options& options = {}, cudaStream_t stream = nullptr);
  status set_weights(const ode_weights& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  /// It stops growing with the batch once the card is full.
  std::size_t workspace_bytes(const ode_args<T>& args) const;
  status run(const ode_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const ode_args<T>& args) const;

  // One call of the network by itself. Here the output may have another width than the state.
  std::size_t workspace_bytes(const ode_field_args<T>& args) const;
  status evaluate(const ode_field_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const ode_field_args<T>& args) const;

  /// The weights for a `block_mlp` in a kernel of your own. It fails for double, for a network with conditioning or
  /// more than one time column, and for one too wide for a block.
  result<ode_network<T>> network() const;

  explicit ode(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/ode/block.cuh>
#include <tileweld/ode/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

TILEWELD_DEFINE_CALLS(ode, ode_weights)

template <class T, class Tiles>
std::size_t ode<T, Tiles>::workspace_bytes(const ode_field_args<T>& args) const {
  return detail::workspace_bytes(*engine_, engine_->arguments_of(args));
}

template <class T, class Tiles>
status ode<T, Tiles>::evaluate(const ode_field_args<T>& args, device_span workspace, cudaStream_t stream) const {
  return detail::run(*engine_, engine_->arguments_of(args), workspace, stream);
}

template <class T, class Tiles>
description ode<T, Tiles>::describe(const ode_field_args<T>& args) const {
  return detail::describe(*engine_, engine_->arguments_of(args));
}

template <class T, class Tiles>
result<ode_network<T>> ode<T, Tiles>::network() const {
  const result<detail::ode::packed_network> packed = engine_->network();
  TILEWELD_TRY(packed);
  ode_network<T> made;
  made.packed_ = *packed;
  return made;
}

TILEWELD_END_NAMESPACE
#endif
