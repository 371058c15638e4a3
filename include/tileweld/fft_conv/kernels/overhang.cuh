// The last few outputs of a causal row that is a little longer than its transform, of N points.
//
// Modulo x^N - i, the imaginary part of a product holds its coefficients from N on. Output N + j lacks only the terms
// with an input or a tap from N on:
//
//     y[N + j] = imaginary[j] + sum over m up to j of (h[j - m] w[N + m] + h[N + j - m] w[m])
#pragma once

#include <tileweld/fft_conv/kernels/plain.cuh>
#include <tileweld/fft_conv/kernels/runs.cuh>
#include <tileweld/fft_conv/kernels/skips.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::fft_conv {

/// The operands of one output: the inputs at its own position and at N before it, and its gates.
struct overhang_operands {
  float2 inputs;
  float gate;
};

/// All loads come first, so that they overlap. They also bring a short filter's inputs into L1.
template <class T>
TILEWELD_DEVICE overhang_operands load_overhang(const call<T>& x, const row_place& row, int points, int j) {
  if (points + j >= row.length) return {};
  constexpr int count = 6;
  const operand<T>* const sources[count] = {&x.value,    &x.pre_gate,  &x.value,
                                            &x.pre_gate, &x.post_gate, &x.second_post_gate};
  const auto position = [&](int i) { return i / 2 == 1 ? j : points + j; };
  using reader = run_reader<T, 1, false>;
  std::uint32_t raw[count] = {};
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if (sources[i]->present())
      raw[i] = reinterpret_cast<const typename reader::bits&>(sources[i]->data(row.sample, row.channel, position(i)));
  }
  float values[count];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const bool is_plain = sources[i]->present() && sources[i]->filter.taps == nullptr;
    values[i] = is_plain ? reader::widen(raw[i]) : operand_at(*sources[i], row, position(i));
  }
  return {{values[0] * values[1], values[2] * values[3]}, values[4] * values[5]};
}

/// By all of a row's team, between the warps' merges and the last pass. Thread j makes output N + j, and shares its
/// inputs and taps in the padding of its line of `own`, the row's part of the tile.
template <class T, class Rows>
TILEWELD_DEVICE void finish_overhang(const launched_call<T>& x, const float_filters& filters, const row_place& row,
                                     const Rows& block, lines own, int points, int j) {
  const overhang_taps& taps = filters.overhang;
  const auto inputs_at = [&](int m) -> float2& { return own.at<float2>(m, line_points); };
  const auto taps_at = [&](int m) -> float2& { return own.at<float2>(m, line_points + 1); };
  const bool has_output = points + j < row.extent;
  overhang_operands operands{};
  float sum = 0;
  if (has_output) {
    const std::size_t entry = std::size_t{filters.spectra.group_of(row) + 1} * taps.count - 1 - j;
    const float2 both{taps.first[entry], taps.last[entry]};
    const float skip = taps.skip == nullptr ? 0 : taps.skip[row.channel];
    operands = load_overhang(x, row, points, j);
    inputs_at(j) = operands.inputs;
    taps_at(j) = both;
    sum = fmaf(skip, operands.inputs.x, block.imaginary_part(own, j));
  }
  block.synchronize();
  if (!has_output) return;
  float2 rest{};
#pragma unroll 4
  for (int m = 0; m <= j; ++m) {
    const float2 w = inputs_at(m);
    const float2 h = taps_at(j - m);
    rest = {fmaf(h.x, w.x, rest.x), fmaf(h.y, w.y, rest.y)};
  }
  sum = (sum + (rest.x + rest.y)) * operands.gate;
  x.y(row.sample, row.channel, points + j) = convert<T>(points + j < row.length ? sum : 0.0F);
}

}  // namespace detail::fft_conv
TILEWELD_END_NAMESPACE
