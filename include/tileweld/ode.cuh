// Solves dx/dt = mlp(x, t, conditioning) for a batch of samples, with all steps in one kernel. See docs/ode.md.
#pragma once

#include <tileweld/ode/network.cuh>
#include <tileweld/ode/types.cuh>

#include <memory>

TILEWELD_BEGIN_NAMESPACE

/// T is the type of the weights and of the activations inside the network. The state and the time are `ode_state_t<T>`,
/// and are never rounded to T between steps. Tiles may derive from `ode_throughput_tiles` or `ode_block_tiles`: then
/// only that kernel is compiled.
template <class T, class Tiles = automatic_tiles>
class ode {
  static_assert(detail::is_real<T>, "ode takes float, __half, __nv_bfloat16 or double");

 public:
  /// Checks the network and packs its weights in `stream`. Once the stream has passed this point, the source weights
  /// may be freed and other streams may run the operator.
  static result<ode> create(const ode_weights& weights, const ode_options& options = {}, cudaStream_t stream = nullptr);

  /// Packs new weights of the same shapes, without allocating. Captured graphs stay valid.
  status set_weights(const ode_weights& weights, cudaStream_t stream = nullptr);

  /// 0 for invalid arguments. It stops growing with the batch once the card is full.
  std::size_t workspace_bytes(const ode_args<T>& args) const;
  std::size_t workspace_bytes(const ode_field_args<T>& args) const;

  /// Enqueues a solve.
  status run(const ode_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  /// Enqueues one call of the network. Here the output may have another width than the state.
  status evaluate(const ode_field_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  description describe(const ode_args<T>& args) const;
  description describe(const ode_field_args<T>& args) const;

  /// The weights for a `block_mlp` in a kernel of your own. It fails for double, for a network with conditioning or
  /// more than one time column, and for one too wide for a block.
  result<ode_network<T>> network() const;

  ode(ode&&) noexcept;
  ode& operator=(ode&&) noexcept;
  ode(const ode&) = delete;
  ode& operator=(const ode&) = delete;
  ~ode();

 private:
  struct state;
  explicit ode(std::unique_ptr<state> made);

  std::unique_ptr<state> state_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/ode/block.cuh>
#include <tileweld/ode/operator.cuh>
#endif
