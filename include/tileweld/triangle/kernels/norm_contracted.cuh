// The second LayerNorm, on a tile of t as it comes from its planes.
#pragma once

#include <tileweld/triangle/kernels/norm.cuh>
#include <tileweld/triangle/kernels/taper.cuh>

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
  // CUB reduces only over lanes that adjoin.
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

TILEWELD_DEVICE int measured_position() {
  const int lane = arch::fresh_thread_index() % warp_size;  // a helper has no register to hold it in
  return lane % 2 * 8 + lane / 4;
}

/// The moments of 16 positions of __half, from their mma operands. The tensor cores do the sums: those of squares are
/// the diagonal of t^T t.
class position_moments {
 public:
  TILEWELD_DEVICE void add(const std::uint32_t (&b)[4]) {
    const std::uint32_t ones = arch::pack<operand>(1, 1);
    const std::uint32_t a[4] = {b[0], b[2], b[1], b[3]};
    arch::mma<operand>(sums_, a, ones, ones);
    arch::mma<operand>(squares_[0], a, b[0], b[1]);
    arch::mma<operand>(squares_[1], a, b[2], b[3]);
  }

  /// Of position 8 `half` + lane / 4.
  TILEWELD_DEVICE float variance(int half, int width) const {
    const float share = arch::reciprocal_approx(static_cast<float>(width));
    const float mean = sums_[2 * half] * share;
    const float diagonal = arch::lane_index() / 4 % 2 == 0 ? squares_[half][2 * half] : squares_[half][2 * half + 1];
    const int row = arch::lane_index() / 4;
    return arch::max_keeping_nan(__shfl_sync(all_lanes, diagonal, 4 * row + row / 2) * share - mean * mean, 0);
  }

 private:
  float sums_[4] = {};
  float squares_[2][4] = {};
};

/// The second norm neither centres nor scales 16-bit t: its projection's rows are centred, so the mean drops out, and
/// what remains is one unit for each position. A warp finds those of a tile's 16 positions from `first` on, and leaves
/// __half there. A lane returns the unit of its `measured_position`, where a 1 of scaled t stands for `stored`.
///
/// Tapered t is searched for its peaks, converted and measured. A tile kernel does the last two at once. The helpers of
/// a resident kernel, which gives its `Span`, measure last: at `block_span`, where they hold t in registers throughout,
/// so as not to queue behind the multipliers' products, and otherwise to save registers.
template <int Span = 0, class Traits>
TILEWELD_DEVICE float measure_contracted(const operand_tile<Traits, contiguous::mn>& t, int first, float stored,
                                         const packed_weights<float>& packed) {
  constexpr bool holds = Span == block_span;
  constexpr bool measures_last = Span != 0 || !Traits::tapered;
  constexpr int slab_fragments = slab_depth / fragment_depth;
  std::uint32_t held[holds ? block_span / slab_depth : 1][slab_fragments][4];
  const auto for_each_fragment = [&](bool is_first_pass, const auto& body) {
#pragma unroll(holds ? block_span / slab_depth : 1)
    for (int slab = 0; !holds || slab < block_span / slab_depth; ++slab) {
      const int start = slab * slab_depth;
      if (slab > 0 && start >= t.width) break;
      auto& b = held[holds ? slab : 0];
#pragma unroll
      for (int k = 0; k < slab_fragments; ++k) {
        if (is_first_pass || !holds) t.load_fragments(b[k], first, start + k * fragment_depth, 0);
      }
#pragma unroll
      for (int k = 0; k < slab_fragments; ++k) body(b[k], start + k * fragment_depth);
    }
  };
  const bool is_later = measured_position() >= 8;
  position_moments moments;
  if constexpr (Traits::tapered) {
    taper::reader::peak peaks[2];
    for_each_fragment(true, [&](const std::uint32_t (&b)[4], int /*channel*/) {
      for (int half = 0; half < 2; ++half) peaks[half].add(b[2 * half], b[2 * half + 1]);
    });
    const taper form(packed.tapers_t);
    const taper::reader readers[] = {{form, peaks[0].code()}, {form, peaks[1].code()}};
    stored = is_later ? readers[1].unit : readers[0].unit;
    for_each_fragment(false, [&](std::uint32_t (&b)[4], int channel) {
#pragma unroll
      for (int i = 0; i < 4; ++i) b[i] = readers[i / 2](b[i]);
      t.store_fragments(b, first, channel);
      if constexpr (!measures_last) moments.add(b);
    });
    __syncwarp();
  }
  if constexpr (measures_last)
    for_each_fragment(!Traits::tapered, [&](const std::uint32_t (&b)[4], int /*channel*/) { moments.add(b); });
  const float variances[] = {moments.variance(0, t.width), moments.variance(1, t.width)};
  return stored * operand_scale * rsqrtf((is_later ? variances[1] : variances[0]) * stored * stored + packed.epsilon);
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
