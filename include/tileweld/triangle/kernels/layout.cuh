// The layout of the packed weights.
//
// The weights are the tensor cores' A operand, stored in the order in which threads hold them, so that they go from L1
// or L2 straight to registers. A band is 64 rows: one warpgroup's product. A thread holds two rows, 8 apart.
//
//     first stage   band = 32 hidden channels of a, then of b     a thread's rows: one channel's projection and gate
//     last stage    band = 64 channels: their gate over C,        a thread's rows: two neighbouring channels
//                          then their projection over H
//
// The norms' scales and offsets are folded in, and each row is scaled to a fixed range by a power of two.
#pragma once

#include <tileweld/triangle/problem.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

inline constexpr int band_rows = 64;
inline constexpr int band_hidden = band_rows / 2;
inline constexpr int slab_depth = 64;      // widths are padded to this: one 128-byte swizzle row
inline constexpr int fragment_depth = 16;  // of one tensor-core product
inline constexpr int fragment_elements = 8;

// fp16 operands cannot overflow, because a normalised row is no longer than the square root of its width.
inline constexpr float operand_scale = 1024;  // of normalised rows
inline constexpr int top_exponent = 14;       // what is scaled by its own size ends up under twice 2 to this power
static_assert(operand_scale * operand_scale * max_width < 65504.0F * 65504.0F);

/// The first and last stages multiply __half, whatever the tensors' type.
using operand = __half;

/// The 16-bit type of a, b and t.
template <class T>
using narrow_plane = std::conditional_t<std::is_same_v<T, __nv_bfloat16>, __nv_bfloat16, __half>;

/// Turns the sums of one channel into value = value_scale sum + value_bias, and likewise for its gate's logit.
template <class Real>
struct alignas(4 * sizeof(float)) channel_terms {
  Real value_scale;
  Real value_bias;
  Real gate_scale;
  Real gate_bias;
};

TILEWELD_HOST_DEVICE constexpr int padded_depth(int width) { return round_up(width, slab_depth); }
TILEWELD_HOST_DEVICE constexpr int side_bands(widths width) { return ceil_div(width.hidden, band_hidden); }
TILEWELD_HOST_DEVICE constexpr int side_channels(widths width) { return side_bands(width) * band_hidden; }
TILEWELD_HOST_DEVICE constexpr int output_bands(widths width) { return ceil_div(width.channels, band_rows); }
TILEWELD_HOST_DEVICE constexpr int output_depth(widths width) {
  return padded_depth(width.channels) + padded_depth(width.hidden);
}

/// The row, counted through all bands, of a hidden channel's projection or gate. Those of b follow those of a.
TILEWELD_HOST_DEVICE constexpr int first_stage_row(int channel, bool gate) {
  return channel / 8 * 16 + channel % 8 + (gate ? 8 : 0);
}

TILEWELD_HOST_DEVICE constexpr int last_stage_row(int channel) {
  return channel / 16 * 16 + channel % 16 / 2 + channel % 2 * 8;
}

/// Where the weight (row, k) lies in [band][k / 16][part][thread][8]. Split weights have a high and a low part.
TILEWELD_HOST_DEVICE constexpr int fragment_index(int row, int k, int depth, int part, int parts) {
  const int fragment = (row / band_rows * (depth / fragment_depth) + k / fragment_depth) * parts + part;
  const int thread = row % band_rows / 16 * warp_size + row % 8 * 4 + k % 8 / 2;
  const int element = k % fragment_depth / 8 * 4 + row % 16 / 8 * 2 + k % 2;
  return (fragment * warpgroup_size + thread) * fragment_elements + element;
}

/// Where the weight (row, k) lies for the plain kernels, which keep the same rows as [k][row].
TILEWELD_HOST_DEVICE constexpr int dense_index(int row, int k, int rows) { return k * rows + row; }

/// Pointers into the operator's one allocation.
template <class Real>
struct packed_weights {
  widths width;
  Real epsilon = 0;
  Real channel_share = 0;  // 1 / C
  bool gate_reads_raw = false;
  bool tapers_t = true;  // in planes of __nv_bfloat16: see taper.cuh
  void* first = nullptr;
  void* last = nullptr;
  channel_terms<Real>* first_terms = nullptr;  // [2 side_channels]; the values come out in the planes' units
  channel_terms<Real>* last_terms = nullptr;   // [64 output_bands]
  // For planes of __half alone:
  float2* bounds = nullptr;  // [2 side_channels]: of the projection's magnitude, and a likely one of the gate's logit
  float* plane_units = nullptr;  // [2 side_channels]: what a 1 of a or b stands for
  float* side_unit = nullptr;    // the geometric mean of a's and b's, which is the same in every channel

  /// `weight_bytes` counts both parts of a split weight.
  void carve(arena& memory, int weight_bytes) {
    const index_t hidden = 2 * static_cast<index_t>(side_channels(width));
    const index_t outputs = static_cast<index_t>(output_bands(width)) * band_rows;
    first = memory.take<char>(2 * hidden * padded_depth(width.channels) * weight_bytes);
    last = memory.take<char>(outputs * output_depth(width) * weight_bytes);
    first_terms = memory.take<channel_terms<Real>>(hidden);
    last_terms = memory.take<channel_terms<Real>>(outputs);
    bounds = memory.take<float2>(hidden);
    plane_units = memory.take<float>(hidden);
    side_unit = memory.take<float>(1);
  }
};

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
