// The second LayerNorm, on a tile of t as it comes from its planes.
#pragma once

#include <tileweld/triangle/kernels/norm.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

/// Centres and splits float t where it has landed, and leaves each position's unit in `units`. A warp takes 8 positions
/// at a time, and a lane two of them in every eighth channel. The projection's rows are centred too, so the mean's
/// rounding error drops out.
template <class Traits>
TILEWELD_DEVICE void split_contracted(const operand_tile<Traits, contiguous::mn>& t, float epsilon, float* units) {
  constexpr int lanes = 8;  // that share a position; they are 4 apart
  const int lane = arch::lane_index();
  const float share = arch::reciprocal_approx(static_cast<float>(t.width));
  const auto over_channels = [](float2 pair, const auto& combine) {
#pragma unroll
    for (int distance = warp_size / lanes; distance < warp_size; distance *= 2) {
      pair = {combine(pair.x, __shfl_xor_sync(all_lanes, pair.x, distance)),
              combine(pair.y, __shfl_xor_sync(all_lanes, pair.y, distance))};
    }
    return pair;
  };
  const auto add = [](float a, float b) { return a + b; };
#pragma unroll 1
  for (int position = arch::warp_index() * 8 + lane % 4 * 2; position < Traits::positions;
       position += static_cast<int>(blockDim.x / 4)) {
    float2 mean{};
    const auto for_each_channel = [&](const auto& body) {
#pragma unroll 1
      for (int slab = 0; slab < t.depth(); slab += slab_depth) {
        float2 pairs[slab_depth / lanes];
#pragma unroll
        for (int i = 0; i < slab_depth / lanes; ++i) {
          pairs[i] = *reinterpret_cast<const float2*>(t.landing(position, lane / 4) + t.slab_start(slab) +
                                                      t.row_distance(i * lanes));
        }
        __syncwarp();  // the last pass overwrites what other lanes have just read
#pragma unroll
        for (int i = 0; i < slab_depth / lanes; ++i) {
          const int channel = slab + i * lanes + lane / 4;
          body(channel, channel < t.width ? float2{pairs[i].x - mean.x, pairs[i].y - mean.y} : float2{});
        }
      }
    };
    float2 sum{};
    for_each_channel([&](int /*channel*/, float2 pair) { sum = {sum.x + pair.x, sum.y + pair.y}; });
    sum = over_channels(sum, add);
    mean = {sum.x * share, sum.y * share};

    float2 squares{};
    float2 amax{};
    for_each_channel([&](int /*channel*/, float2 pair) {
      squares = {fmaf(pair.x, pair.x, squares.x), fmaf(pair.y, pair.y, squares.y)};
      amax = {fmaxf(amax.x, fabsf(pair.x)), fmaxf(amax.y, fabsf(pair.y))};
    });
    squares = over_channels(squares, add);
    amax = over_channels(amax, [](float a, float b) { return fmaxf(a, b); });
    const row_scale scales[] = {row_scale::filling(amax.x, rsqrtf(squares.x * share + epsilon)),
                                row_scale::filling(amax.y, rsqrtf(squares.y * share + epsilon))};

    for_each_channel([&](int channel, float2 pair) {
      t.write(position, channel, {pair.x * scales[0].factor, pair.y * scales[1].factor});
    });
    if (lane < 4) tile::store_vector(units + position, {scales[0].unit, scales[1].unit});
  }
}

/// The positions of 16-bit t that a warp measures at a time. A lane looks after `measured_position` among them.
inline constexpr int measured_positions = 16;

TILEWELD_DEVICE int measured_position() { return arch::lane_index() % measured_positions; }

/// The second norm leaves 16-bit t as it is stored: its projection's rows are centred, so the mean drops out, and what
/// remains is one unit for each position. This writes those from `first` on to `units`. `stored` is what a 1 of t
/// stands for at the lane's position.
///
/// The tensor cores do the sums: those of squares are the diagonal of t^T t.
template <class Traits>
TILEWELD_DEVICE void measure_contracted(const operand_tile<Traits, contiguous::mn>& t, int first, float stored,
                                        float epsilon, float* units) {
  using operand = typename Traits::operand;
  const std::uint32_t ones = arch::pack<operand>(1, 1);
  float sums[4] = {};
  float squares[2][4] = {};
#pragma unroll 1
  for (int slab = 0; slab < t.depth(); slab += slab_depth) {
#pragma unroll
    for (int k = 0; k < slab_depth; k += fragment_depth) {
      std::uint32_t b[4];
      t.load_fragments(b, first, slab + k, 0);
      const std::uint32_t a[4] = {b[0], b[2], b[1], b[3]};
      arch::mma<operand>(sums, a, ones, ones);
      arch::mma<operand>(squares[0], a, b[0], b[1]);
      arch::mma<operand>(squares[1], a, b[2], b[3]);
    }
  }
  // Lane 4 r + r / 2 holds the diagonal's rows r and r + 8.
  const int lane = arch::lane_index();
  const float share = arch::reciprocal_approx(static_cast<float>(t.width));
  float variances[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float mean = sums[2 * half] * share;
    const float diagonal = lane / 4 % 2 == 0 ? squares[half][2 * half] : squares[half][2 * half + 1];
    variances[half] = __shfl_sync(all_lanes, diagonal * share - mean * mean, lane % 8 * 4 + lane % 8 / 2);
  }
  const float variance = arch::max_keeping_nan(lane < 8 ? variances[0] : variances[1], 0) * stored * stored;
  if (lane < measured_positions) units[first + lane] = operand_scale * stored * rsqrtf(variance + epsilon);
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
