// A stack of GRU layers, persistent across time steps. See docs/gru.md, and docs/getting_started.md for the five calls.
//
//     r = sigmoid(W_ir x + b_ir + W_hr h + b_hr)       n = tanh(W_in x + b_in + r (W_hn h + b_hn))
//     z = sigmoid(W_iz x + b_iz + W_hz h + b_hz)       h' = (1 - z) n + z h
#pragma once

#include <tileweld/gru/types.cuh>

#include <vector>

TILEWELD_BEGIN_NAMESPACE

namespace detail::gru {
template <class T, class Tiles>
class engine;
}  // namespace detail::gru

/// T is float, __half, __nv_bfloat16 or double. Tiles is `automatic_tiles`, or derives from `gru_resident_tiles`,
/// `gru_wide_tiles` or `gru_grid_tiles`.
template <class T, class Tiles = automatic_tiles>
class gru {
  static_assert(detail::is_real<T>, "gru takes float, __half, __nv_bfloat16 or double");
  static_assert(std::is_same_v<Tiles, automatic_tiles> || std::is_base_of_v<gru_resident_tiles, Tiles> ||
                    std::is_base_of_v<gru_wide_tiles, Tiles> || std::is_base_of_v<gru_grid_tiles, Tiles>,
                "gru's tiles are automatic_tiles, or derive from gru_resident_tiles, gru_wide_tiles or gru_grid_tiles");
  using engine = detail::gru::engine<T, Tiles>;

 public:
  /// All layers have the same H.
  static result<gru> create(const std::vector<gru_layer>& weights, const gru_options& options = {},
                            cudaStream_t stream = nullptr);
  /// The layers keep their shapes and directions.
  status set_weights(const std::vector<gru_layer>& weights, cudaStream_t stream = nullptr);
  status use_memory(device_span packed);
  /// It never falls as steps grow.
  std::size_t workspace_bytes(const gru_args<T>& args) const;
  status run(const gru_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;
  description describe(const gru_args<T>& args) const;

  explicit gru(detail::owner<engine> made) : engine_(std::move(made)) {}

 private:
  detail::owner<engine> engine_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/gru/block.cuh>
#include <tileweld/gru/engine.cuh>

TILEWELD_BEGIN_NAMESPACE

TILEWELD_DEFINE_CALLS(gru, std::vector<gru_layer>)

TILEWELD_END_NAMESPACE
#endif
