// A stack of GRU layers for inference, persistent across time steps. See docs/gru.md.
//
//     r = sigmoid(W_ir x + b_ir + W_hr h + b_hr)       n = tanh(W_in x + b_in + r (W_hn h + b_hn))
//     z = sigmoid(W_iz x + b_iz + W_hz h + b_hz)       h' = (1 - z) n + z h
#pragma once

#include <tileweld/gru/types.cuh>

#include <memory>
#include <vector>

TILEWELD_BEGIN_NAMESPACE

/// T is float, __half, __nv_bfloat16 or double. Tiles is `automatic_tiles`, or derives from `gru_resident_tiles`,
/// `gru_wide_tiles` or `gru_grid_tiles`.
template <class T, class Tiles = automatic_tiles>
class gru {
  static_assert(detail::is_real<T>, "gru takes float, __half, __nv_bfloat16 or double");
  static_assert(std::is_same_v<Tiles, automatic_tiles> || std::is_base_of_v<gru_resident_tiles, Tiles> ||
                    std::is_base_of_v<gru_wide_tiles, Tiles> || std::is_base_of_v<gru_grid_tiles, Tiles>,
                "gru's tiles are automatic_tiles, or derive from gru_resident_tiles, gru_wide_tiles or gru_grid_tiles");

 public:
  /// Checks the layers, which all have the same H, and packs their weights in `stream`. The weights may be freed, and
  /// other streams may run the operator, once `stream` has got that far.
  static result<gru> create(const std::vector<gru_layer>& layers, const gru_options& options = {},
                            cudaStream_t stream = nullptr);

  /// Repacks weights of the same shapes and directions, without allocating: captured graphs stay valid. The same rule
  /// holds as for `create`, and no call on another stream may be in flight.
  status set_weights(const std::vector<gru_layer>& layers, cudaStream_t stream = nullptr);

  /// The scratch that `run` needs for these shapes; 0 if the arguments are not valid. It never falls as steps grow.
  std::size_t workspace_bytes(const gru_args<T>& args) const;

  /// Enqueues the whole stack. On an error in the arguments nothing is enqueued.
  status run(const gru_args<T>& args, device_span workspace = {}, cudaStream_t stream = nullptr) const;

  description describe(const gru_args<T>& args) const;

  gru(gru&& other) noexcept;
  gru& operator=(gru&& other) noexcept;
  gru(const gru&) = delete;
  gru& operator=(const gru&) = delete;
  ~gru();

 private:
  struct state;
  explicit gru(std::unique_ptr<state> made);

  std::unique_ptr<state> state_;
};

TILEWELD_END_NAMESPACE

#if defined(__CUDACC__)
#include <tileweld/gru/block.cuh>
#include <tileweld/gru/operator.cuh>
#endif
