// The kernels that fold the norms into the weights, pack them, and balance a against b.
#pragma once

#include <tileweld/arch/grid.cuh>
#include <tileweld/core/kernel.cuh>
#include <tileweld/tile/activation.cuh>
#include <tileweld/tile/reduce.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/triangle/kernels/layout.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// One output row of a linear layer with the norm before it folded in, as a warp sees it. Past the layer's edges it is
/// zero.
class folded_row {
 public:
  /// A centred row sums to zero, so it ignores its input's mean.
  TILEWELD_DEVICE folded_row(const linear_weights& layer, const layer_norm_weights& norm, int row, bool centred)
      : weight_(layer.weight), norm_(norm.weight), row_(row) {
    if (row >= layer.weight.extent(0)) return;
    width_ = static_cast<int>(layer.weight.extent(1));
    double total = 0;
    for (int k = arch::lane_index(); k < width_; k += warp_size) {
      total += (*this)[k];
      if (norm.bias.present()) bias += weight_.load<double>(row, k) * norm.bias.load<double>(k);
    }
    bias = tile::sum_by_warp(bias) + (layer.bias.present() ? layer.bias.load<double>(row) : 0);
    if (centred) mean_ = tile::sum_by_warp(total) / width_;
    for (int k = arch::lane_index(); k < width_; k += warp_size) norm2 += (*this)[k] * (*this)[k];
    norm2 = ::sqrt(tile::sum_by_warp(norm2));
  }

  TILEWELD_DEVICE double operator[](int k) const {
    if (k >= width_) return 0;
    return weight_.load<double>(row_, k) * (norm_.present() ? norm_.load<double>(k) : 1) - mean_;
  }

  double bias = 0;
  double norm2 = 0;

 private:
  any_view<2> weight_;
  any_view<1> norm_;
  int row_;
  int width_ = 0;
  double mean_ = 0;
};

/// Block (x, y) packs channel x of layer y, with one warp: in the order a, b, output, each as projection then gate.
/// `Stored` is the operands' type, or for the plain kernels float or double.
template <class Stored, class Real>
__global__ void pack_rows(triangle_weights weights, packed_weights<Real> packed, int parts) {
  arch::let_next_grid_start();
  const widths width = packed.width;
  const int side = static_cast<int>(blockIdx.y / 2);
  const bool is_gate = blockIdx.y % 2 == 1;
  const bool is_last = side == 2;
  const int channel = static_cast<int>(blockIdx.x);
  const int rows = is_last ? output_bands(width) * band_rows : 4 * side_channels(width);
  if (channel >= (is_last ? rows : side_channels(width))) return;

  const bool reads_t = is_last && !is_gate;
  const bool reads_raw = is_last && is_gate && packed.gate_reads_raw;
  const linear_weights layer = is_last     ? (is_gate ? weights.gate_out : weights.proj_out)
                               : side == 1 ? (is_gate ? weights.gate_b : weights.proj_b)
                                           : (is_gate ? weights.gate_a : weights.proj_a);
  const layer_norm_weights norm = reads_t ? weights.norm_out : reads_raw ? layer_norm_weights{} : weights.norm_in;
  const folded_row folded(layer, norm, channel, reads_t);

  const int slot = is_last ? channel : side * side_channels(width) + channel;
  const int row = is_last ? last_stage_row(channel) : first_stage_row(slot, is_gate);
  const int start = reads_t ? padded_depth(width.channels) : 0;
  const int depth = is_last ? output_depth(width) : padded_depth(width.channels);
  const double scale =
      is_16_bit<Stored> ? tile::scale_to_exponent(static_cast<float>(folded.norm2), top_exponent) : 1.0F;
  auto* to = static_cast<Stored*>(is_last ? packed.last : packed.first);
  for (int k = arch::lane_index(); k < padded_depth(reads_t ? width.hidden : width.channels); k += warp_size) {
    double rest = folded[k] * scale;
    for (int part = 0; part < parts; ++part) {
      const auto rounded = convert<Stored>(rest);
      to[is_16_bit<Stored> ? fragment_index(row, start + k, depth, part, parts) : dense_index(row, start + k, rows)] =
          rounded;
      rest -= convert<double>(rounded);
    }
  }

  if (arch::lane_index() != 0) return;
  channel_terms<Real>& terms = (is_last ? packed.last_terms : packed.first_terms)[slot];
  (is_gate ? terms.gate_scale : terms.value_scale) = static_cast<Real>(1 / (scale * operand_scale));
  (is_gate ? terms.gate_bias : terms.value_bias) = static_cast<Real>(folded.bias);
  if (is_last) return;
  // The bounds only balance a against b. A shut gate's would be loose by the exponential of a wide row's whole length.
  constexpr double gate_deviations = 10;
  const double length = ::sqrt(static_cast<double>(width.channels));
  const double reach = folded.norm2 * (is_gate ? ::fmin(length, gate_deviations) : length);
  (is_gate ? packed.bounds[slot].y : packed.bounds[slot].x) =
      static_cast<float>(reach + (is_gate ? folded.bias : ::fabs(folded.bias)));
}

/// One warp gives each channel of a and b a unit, a power of two. The second norm mixes the channels, so a b has the
/// same unit in all of them. Within that, a channel's a and b have the same bound, and the largest fits fp16.
template <class Real>
__global__ void balance_sides(packed_weights<Real> packed) {
  constexpr float extreme = 0x1p60F;  // so that every unit is a normal float
  const int channels = side_channels(packed.width);
  const auto exponent_of = [&](int slot) {
    const float2 bound = packed.bounds[slot];
    return ilogbf(fminf(fmaxf(bound.x * tile::sigmoid<tile::accuracy::full>(bound.y), 1 / extreme), extreme));
  };
  const auto set_unit = [&](int slot, int exponent) {
    const float unit = ldexpf(1, exponent);
    packed.plane_units[slot] = unit;
    packed.first_terms[slot].value_scale /= unit;
    packed.first_terms[slot].value_bias /= unit;
  };
  float largest = -extreme;
  for (int h = arch::lane_index(); h < channels; h += warp_size) {
    largest = fmaxf(largest, static_cast<float>(exponent_of(h) + exponent_of(channels + h)));
  }
  const int common = static_cast<int>(ceilf(tile::max_by_warp(largest) / 2)) - top_exponent;
  for (int h = arch::lane_index(); h < channels; h += warp_size) {
    const int lead = (exponent_of(h) - exponent_of(channels + h)) / 2;
    set_unit(h, common + lead);
    set_unit(channels + h, common - lead);
  }
  if (arch::lane_index() == 0) *packed.side_unit = ldexpf(1, common);
}

template <class Real>
class packer {
 public:
  /// Weights are kept as `parts` values of `Stored`. Only scaled planes need a balance.
  template <class Stored, bool Scaled>
  status load(int parts, const device_facts& device) {
    parts_ = parts;
    weight_bytes_ = parts * static_cast<int>(sizeof(Stored));
    rows_ = {pack_rows<Stored, Real>, {warp_size}};
    if constexpr (Scaled) balance_ = {balance_sides<Real>, {warp_size}};
    return load_kernels(device, rows_, balance_);
  }

  int weight_bytes() const { return weight_bytes_; }

  status pack(const triangle_weights& weights, const packed_weights<Real>& packed, cudaStream_t stream) const {
    constexpr int layers = 6;
    const int channels = greatest(side_channels(packed.width), output_bands(packed.width) * band_rows);
    TILEWELD_TRY(rows_.launch(grid_size(channels, layers), stream, weights, packed, parts_));
    return balance_ ? balance_.launch(1, stream, packed) : status();
  }

 private:
  kernel<void (*)(triangle_weights, packed_weights<Real>, int)> rows_;
  kernel<void (*)(packed_weights<Real>)> balance_;
  int parts_ = 1;
  int weight_bytes_ = 0;
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
