// The kernels that fold the norms into the weights, pack them, and scale a and b.
#pragma once

#include <tileweld/core/launch.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/triangle/packed.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::trimul {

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
    sum = tile::sum_over_lanes(total);
    bias = tile::sum_over_lanes(bias) + (layer.bias.present() ? layer.bias.load<double>(row) : 0);
    if (centred) mean_ = sum / width_;
    for (int k = arch::lane_index(); k < width_; k += warp_size) norm2 += (*this)[k] * (*this)[k];
    norm2 = ::sqrt(tile::sum_over_lanes(norm2));
  }

  TILEWELD_DEVICE double operator[](int k) const {
    if (k >= width_) return 0;
    return weight_.load<double>(row_, k) * (norm_.present() ? norm_.load<double>(k) : 1) - mean_;
  }

  double bias = 0;
  double sum = 0;
  double norm2 = 0;

 private:
  any_view<2> weight_;
  any_view<1> norm_;
  int row_;
  int width_ = 0;
  double mean_ = 0;
};

/// Block (x, y) packs channel x of layer y, with one warp: in the order a, b, output, each as projection then gate.
/// `Stored` is the operands' type, or for the plain kernels float or double. The bound of each channel of a and b is
/// left in `plane_units`.
template <class Stored, class Real>
__global__ void pack_rows(triangle_weights weights, packed_weights<Real> packed, int parts) {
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
      is_16_bit<Stored> ? tile::scale_to_exponent(static_cast<float>(folded.norm2), weight_exponent) : 1.0F;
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
  if (is_last && is_gate) packed.gate_sums[slot] = static_cast<Real>(folded.sum * scale * operand_scale);
  if (!is_last && !is_gate) {
    const double bound = folded.norm2 * ::sqrt(static_cast<double>(width.channels)) + ::fabs(folded.bias);
    packed.plane_units[slot] = static_cast<Real>(bound);
  }
}

/// One warp turns the bounds into units, powers of two such that a b has the same unit in every channel: the second
/// norm mixes the channels.
template <class Real>
__global__ void scale_planes(packed_weights<Real> packed) {
  constexpr float tiniest_bound = 1e-9F;  // so that the product of two units stays a normal float
  const int channels = side_channels(packed.width);
  const auto unit_of = [&](int slot) {
    return 1 / tile::scale_to_exponent(fmaxf(packed.plane_units[slot], tiniest_bound), plane_exponent - 1);
  };
  const auto set_unit = [&](int slot, float unit) {
    packed.plane_units[slot] = unit;
    packed.first_terms[slot].value_scale /= unit;
    packed.first_terms[slot].value_bias /= unit;
  };
  float product_unit = 0;
  for (int h = arch::lane_index(); h < channels; h += warp_size) {
    product_unit = fmaxf(product_unit, unit_of(h) * unit_of(channels + h));
  }
  product_unit = tile::max_over_lanes(product_unit);
  for (int h = arch::lane_index(); h < channels; h += warp_size) {
    const float unit = unit_of(h);
    set_unit(h, unit);
    set_unit(channels + h, product_unit / unit);
  }
  if (arch::lane_index() == 0) *packed.product_unit = product_unit;
}

template <class Stored, class Real>
status pack(const triangle_weights& weights, const packed_weights<Real>& packed, int parts, const device_facts& device,
            cudaStream_t stream) {
  constexpr unsigned layers = 6;
  const int channels = greatest(side_channels(packed.width), output_bands(packed.width) * band_rows);
  TILEWELD_TRY(launch(pack_rows<Stored, Real>, {dim3(static_cast<unsigned>(channels), layers), warp_size}, device,
                      stream, weights, packed, parts));
  if constexpr (is_16_bit<Stored>) {
    TILEWELD_TRY(launch(scale_planes<Real>, {dim3(1), warp_size}, device, stream, packed));
  }
  return {};
}

}  // namespace detail::trimul
TILEWELD_END_NAMESPACE
