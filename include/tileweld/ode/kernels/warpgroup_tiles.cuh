// What the two kernels for large batches share: the way from a warpgroup's sums to the next layer's operands.
//
// The 64 samples are the rows of the product, so a thread holds two of them, and four lanes share each.
#pragma once

#include <tileweld/ode/kernels/activation.cuh>
#include <tileweld/ode/kernels/operands.cuh>
#include <tileweld/ode/kernels/solve.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/swizzle.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode {

TILEWELD_DEVICE std::uint64_t slab_descriptor(std::uint32_t start) {
  return tile::descriptor<16>(start, offset_in_slab(0, 8), offset_in_slab(8, 0));
}

/// In a row of biases in shared memory, the four that a lane needs of each 16 columns lie together.
TILEWELD_DEVICE int bias_slot(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

/// sums = sums * factors + biases, with a factor for each of the thread's two samples.
template <int Count>
TILEWELD_DEVICE void add_biases(float (&sums)[Count], float2 factors, const float* row) {
  const float4* mine = reinterpret_cast<const float4*>(row) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < Count; i += 8) {
    const float4 four = mine[i / 2];
    const float biases[] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
    for (int j = 0; j < least(8, Count); ++j) {
      sums[i + j] = fmaf(sums[i + j], j / 2 % 2 == 0 ? factors.x : factors.y, biases[j]);
    }
  }
}

/// Where the branches of a choice meet, their results are copied, so each takes only a part of the sums.
template <int Count, class Choice>
TILEWELD_DEVICE void add_biases_and_activate(float (&sums)[Count], float2 factors, const float* row, Choice choice) {
  const auto take = [&](auto& part, int first) {
    add_biases(part, factors, row + 2 * first);
    activate<sizeof part / sizeof(float)>(choice, part);
  };
#pragma unroll
  for (int first = 0; first + all_unrolled <= Count; first += all_unrolled)
    take(reinterpret_cast<float (&)[all_unrolled]>(sums[first]), first);
  if constexpr (constexpr int rest = Count % all_unrolled; rest > 0)
    take(reinterpret_cast<float (&)[rest]>(sums[Count - rest]), Count - rest);
}

/// Unscales the first layer's sums from column `first` on, and adds each sample's projected conditioning. Columns of
/// the padding take some real column's: the next layer's weights for them are zero.
template <int Count>
TILEWELD_DEVICE void add_sample_rows(float (&sums)[Count], float2 unscales, const first_layer_terms<float>& terms,
                                     int first, int live) {
  const auto thread = static_cast<int>(computed_here(threadIdx.x) % warpgroup_size);
  const auto pitch = static_cast<int>(computed_here(terms.pitch));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float unscale = half == 0 ? unscales.x : unscales.y;
    const float* row =
        terms.sample_rows +
        ((terms.first_sample + least(tile::sum_row(thread, 2 * half), live - 1)) * pitch + tile::sum_column(thread, 0));
#pragma unroll
    for (int column = 0; column < 2 * Count; column += 8) {
      const float* unit = row + least(first + column / unit_width * unit_width, pitch - unit_width);
      const float2 term = load_pair(unit + column % unit_width);
      float* pair = sums + column / 2 + 2 * half;
      pair[0] = fmaf(pair[0], unscale, term.x);
      pair[1] = fmaf(pair[1], unscale, term.y);
    }
  }
}

/// Multiplies each column by its factor.
template <int Count>
TILEWELD_DEVICE void scale_features(float (&values)[Count], const float* factors) {
  const float* mine = factors + tile::sum_column(arch::fresh_thread_index(), 0);
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    const float2 pair = load_pair(mine + tile::sum_column(0, i));
#pragma unroll
    for (int j = 0; j < 4; ++j) values[i + j] *= j % 2 == 0 ? pair.x : pair.y;
  }
}

/// The largest magnitude that this thread holds of each of its two samples.
template <int Count>
TILEWELD_DEVICE float2 lane_amaxes(const float (&values)[Count], float2 so_far = {}) {
  float amaxes[] = {so_far.x, so_far.y};
#pragma unroll
  for (int i = 0; i < Count; ++i) amaxes[i / 2 % 2] = fmaxf(amaxes[i / 2 % 2], fabsf(values[i]));
  return {amaxes[0], amaxes[1]};
}

/// Adds the products with a low plane to the others.
template <int Count>
TILEWELD_DEVICE void add_cross_terms(float (&sums)[Count], const float (&cross)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] = fmaf(cross[i], 1 / low_plane_scale, sums[i]);
}

/// Scales columns 16 `block` to 16 `block` + 15 and rounds them into an A operand for each plane. Zeros follow the
/// last.
template <class Arithmetic, int Count>
TILEWELD_DEVICE void round_block(std::uint32_t (&a)[Arithmetic::planes][4], const float (&values)[Count], int block,
                                 float2 scales) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int i = 8 * block + 2 * pair;
    std::uint32_t words[Arithmetic::planes] = {};
    if (i < Count)
      round_pair<Arithmetic>(words, values[i % Count], values[i % Count + 1], pair % 2 == 0 ? scales.x : scales.y);
#pragma unroll
    for (int plane = 0; plane < Arithmetic::planes; ++plane) a[plane][pair] = words[plane];
  }
}

}  // namespace detail::ode
TILEWELD_END_NAMESPACE
