// The packed network that the fused kernels read, and the arithmetic that they do on it.
//
// Each weight matrix is zero-padded to units of 32 x 32. Float weights are scaled by powers of two (survey.cuh), and
// split into a high and a low plane of __half. The matrix is kept in two forms.
//
// For mma, as units, row by row. A unit is four A fragments for each plane, in lane order, so a warp loads a fragment
// with a single 512-byte access. A fragment's rows g and g + 8 are the neighbouring outputs 2g and 2g + 1.
//
//                  inputs 0-15   inputs 16-31
//   outputs  0-15   fragment 0    fragment 2
//   outputs 16-31   fragment 1    fragment 3
//
// For wgmma, as slabs: 16 inputs of all outputs, in one plane. Any run of eight-row groups in a slab is a B operand
// without swizzle, so plain copies bring it into shared memory.
#pragma once

#include <tileweld/ode/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

inline constexpr int unit_width = 32;
inline constexpr int unit_fragments = 4;

/// Every layer's biases are padded with zeros to at least this width.
inline constexpr int least_bias_width = 512;

/// No layer of a packed network is wider.
inline constexpr int widest_packed = 2048;

/// Low planes are multiplied by this, which keeps them out of the subnormals. Their products have a sum of their own.
inline constexpr float low_plane_scale = 2048;

template <class T>
inline constexpr int stored_planes = std::is_same_v<T, float> ? 2 : 1;

/// The 16-byte vectors of a stored unit.
template <class T>
inline constexpr int unit_vectors = stored_planes<T> * unit_fragments * warp_size;

inline constexpr int slab_depth = 16;
inline constexpr int slab_row_bytes = 2 * slab_depth;

/// An element's distance in bytes from its slab's start: matrices of 8 rows of 16 bytes, two side by side.
TILEWELD_HOST_DEVICE constexpr int offset_in_slab(int output, int input) {
  return output / 8 * 8 * slab_row_bytes + input / 8 * 128 + output % 8 * 16 + input % 8 * 2;
}

struct unit_position {
  int output;
  int input;  // the first of a pair
};

/// Where one of a lane's four words of a fragment lies in the unit.
TILEWELD_HOST_DEVICE constexpr unit_position position_in_unit(int fragment, int lane, int word) {
  return {fragment % 2 * 16 + lane / 4 * 2 + word % 2, fragment / 2 * 16 + word / 2 * 8 + lane % 4 * 2};
}

template <class T, precision Mode>
struct arithmetic {
  static_assert(is_16_bit<T> || std::is_same_v<T, float>, "the fused kernels take float, __half or __nv_bfloat16");
  using element = T;
  using operand = std::conditional_t<is_16_bit<T>, T, __half>;
  static constexpr bool scaled = std::is_same_v<operand, __half>;  // the activations, sample by sample
  static constexpr bool scaled_weights = !is_16_bit<T>;
  static constexpr bool split = scaled_weights && Mode == precision::fp32;
  static constexpr int planes = split ? 2 : 1;
};

/// An activation with the constants that its device code needs. As kernel parameters they take no registers.
struct activation_form {
  explicit activation_form(activation_kind function = activation_kind::silu) : kind(function) {
    const auto set = [&](float first, float second) { terms[0] = first, terms[1] = second; };
    if (kind == activation_kind::silu) set(0.5F, 0), fast_scale = 0.5F;
    if (kind == activation_kind::gelu_sigmoid) set(0.851F, 0);
    if (kind == activation_kind::gelu_tanh) set(0.797884561F, 0.0356774081F);
    if (kind == activation_kind::selu) set(1.05070099F, 1.75809934F);
    fast_term = terms[0] / fast_scale;
  }

  activation_kind kind;
  float terms[2] = {1, 1};  // see `gated_unit` and `exponential_unit`
  float fast_scale = 1;     // of the input outside `fp32`, where SiLU's two forms share their biases
  float fast_term = 1;      // the first term, for such an input
};

/// What the packers found in the weights that takes slower code. It lies on the device, where `set_weights` may change
/// it under a captured graph.
struct weight_traits {
  bool uneven;  // some rows or columns have factors other than 1
};

struct packed_network {
  const uint4* units = nullptr;
  const uint4* slabs = nullptr;         // a layer starts as far in as it does in `units`
  const float* biases = nullptr;        // each layer's, padded
  const float* time_weights = nullptr;  // the first layer's time column, padded; zeros if the time is not a scalar
  const float* unscales = nullptr;      // for each layer, the inverse of the scale of float weights
  const float* factors = nullptr;       // of float weights: [layer][rows, columns][widest_packed]
  const weight_traits* traits = nullptr;
  int layers = 0;
  int blocks[max_layers + 1] = {};      // the state's width and each layer's outputs, in units
  int first_unit[max_layers + 1] = {};  // of each layer; then the total
  int first_bias[max_layers + 1] = {};
  activation_form function;

  /// Where the weights are `uneven`, these multiply a layer's inputs before the product, and its sums afterwards.
  TILEWELD_HOST_DEVICE const float* column_factors(int layer) const { return row_factors(layer) + widest_packed; }
  TILEWELD_HOST_DEVICE const float* row_factors(int layer) const { return factors + layer * 2 * widest_packed; }

  /// A unit of zeros follows the last layer. Kernels of fixed widths read it where the network is narrower.
  TILEWELD_HOST_DEVICE int zero_unit() const { return first_unit[layers]; }

  TILEWELD_HOST_DEVICE int widest_hidden_blocks() const {
    int widest = 0;
    for (int layer = 1; layer < layers; ++layer) widest = greatest(widest, blocks[layer]);
    return widest;
  }
};

/// Finds a layer's units, as if it went on with zeros past its edges.
class padded_layer {
 public:
  TILEWELD_HOST_DEVICE padded_layer(const packed_network& network, int layer)
      : first_(network.first_unit[layer]),
        rows_(network.blocks[layer + 1]),
        columns_(network.blocks[layer]),
        zeros_(network.zero_unit()) {}

  TILEWELD_HOST_DEVICE int unit(int row, int column) const {
    return row < rows_ && column < columns_ ? first_ + row * columns_ + column : zeros_;
  }

 private:
  int first_;
  int rows_;
  int columns_;
  int zeros_;
};

/// The sizes and offsets of a packed network; its pointers are still null.
inline packed_network lay_out(const network_shape& shape) {
  packed_network network;
  network.layers = shape.layers;
  for (int i = 0; i <= shape.layers; ++i) network.blocks[i] = ceil_div(shape.widths[i], unit_width);
  for (int i = 0; i < shape.layers; ++i) {
    network.first_unit[i + 1] = network.first_unit[i] + network.blocks[i] * network.blocks[i + 1];
    network.first_bias[i + 1] = network.first_bias[i] + greatest(network.blocks[i + 1] * unit_width, least_bias_width);
  }
  return network;
}

/// All that the first layer adds to its product with the state: row[h] + t time_weights[h] + sample_row[h].
template <class Real>
struct first_layer_terms {
  const Real* row = nullptr;  // the bias, with shared conditioning and this stage's time features folded in
  const Real* time_weights = nullptr;
  const Real* sample_rows = nullptr;  // each sample's conditioning, projected, or null
  int pitch = 0;                      // of `sample_rows`: the first layer's width in whole units
  int first_sample = 0;               // of the tile, in `sample_rows`
  int row_pitch = 0;                  // from one stage's `row` to the next one's
};

}  // namespace detail::ode

template <class T, class Tiles>
class ode;

template <class T, class Tiles, precision Mode>
class block_mlp;

/// An operator's packed weights, for `block_mlp`. Pass it to a kernel by value. It is valid as long as the operator,
/// and sees every `set_weights`.
template <class T>
class ode_network {
 private:
  template <class, class>
  friend class ode;
  template <class, class, precision>
  friend class block_mlp;

  detail::ode::packed_network packed_;
};

TILEWELD_END_NAMESPACE
