// The GRU's weights, options, arguments and tiles.
#pragma once

#include <tileweld/core/options.cuh>
#include <tileweld/core/view.cuh>

#include <type_traits>

TILEWELD_BEGIN_NAMESPACE

/// One layer in one direction. For a matrix stored [in, 3 H], as in Keras, pass its `transposed()` view.
struct gru_weights {
  any_view<2> w_ih;  ///< [3 H, inputs]
  any_view<2> w_hh;  ///< [3 H, H]
  any_view<1> b_ih;  ///< [3 H]; optional
  any_view<1> b_hh;  ///< [3 H]; optional
};

/// A layer runs in the directions that it has weights for. The next layer reads them side by side, forward first.
struct gru_layer {
  gru_weights forward;
  gru_weights reverse;
};

/// The order of the three gates' rows in the weights and biases.
enum class gru_gate_order {
  rzn,  ///< Reset, update, new: PyTorch and cuDNN.
  zrn,  ///< Update, reset, new: ONNX and Keras.
};

struct gru_options : common_options {
  gru_gate_order gate_order = gru_gate_order::rzn;
  /// Applies the reset gate to the state, before the recurrent product: ONNX's `linear_before_reset = 0`.
  bool reset_before = false;
};

/// The output sequence, as [steps, batch, directions, H] or as [steps, batch, directions * H]. Assign either view.
template <class T>
class gru_output {
 public:
  gru_output() = default;

  template <class View, std::enable_if_t<std::is_convertible_v<const View&, view<T, 3>>, int> = 0>
  gru_output(const View& sequence) : joined_(sequence) {}

  template <class View, std::enable_if_t<std::is_convertible_v<const View&, view<T, 4>>, long> = 0>
  gru_output(const View& sequence) : by_direction_(sequence) {}

  /// The view that was assigned; the other one is absent.
  const view<T, 3>& joined() const { return joined_; }
  const view<T, 4>& by_direction() const { return by_direction_; }

 private:
  view<T, 3> joined_;
  view<T, 4> by_direction_;
};

/// The states have one row for each direction of each layer, in order, and any floating type. `final_state` may be the
/// same view as `initial_state`.
template <class T>
struct gru_args {
  view<const T, 3> x;               ///< [steps, batch, inputs]; for batch first, pass its `transposed(0, 1)`
  gru_output<T> y;                  ///< The last layer's outputs; optional
  any_view<3> initial_state;        ///< [rows, batch, H]; optional, zero by default
  any_mutable_view<3> final_state;  ///< [rows, batch, H]; optional
  view<const int, 1> lengths;       ///< [batch]; optional, clamped to [0, steps]
  view<const bool, 2> resets = {};  ///< [steps, batch]; optional. Where it is true, the step starts from a zero state.
};

/// Fixes a kernel that keeps the recurrent weights in registers. Derive from it and hide the fields to change:
///
///     struct my_tiles : tileweld::gru_resident_tiles { static constexpr int max_hidden = 512; };
///
/// A call that this kernel cannot serve takes the grid kernel, and `describe` says why.
struct gru_resident_tiles {
  /// The width that the kernel is built for: a multiple of 32 `splits`, up to 128 for one split and 768 for more.
  static constexpr int max_hidden = 256;
  /// The warps that share one product along its depth. 1 keeps a layer in one block; 2 and 4 take a Hopper cluster,
  /// which can run the layers as a wavefront.
  static constexpr int splits = 4;
};

/// Fixes the kernel for wide layers and large batches. A call that it cannot serve takes the grid kernel.
struct gru_wide_tiles {};

/// Fixes the grid kernel, which serves every call.
struct gru_grid_tiles {};

TILEWELD_END_NAMESPACE
