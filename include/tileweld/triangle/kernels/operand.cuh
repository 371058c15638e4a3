// A tile of positions as the tensor cores' B operand in shared memory, and its product with a stream of weights.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/barrier.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>
#include <tileweld/triangle/kernels/layout.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle {

using arch::contiguous;

/// What the two stages are compiled for. `Split` keeps each operand as a high and a low __half, for float accuracy.
template <class T, bool Split, int Positions, bool Hopper>
struct stage_traits {
  static_assert(Positions == 32 || Positions == 64 || Positions == 128, "a tile has 32, 64 or 128 positions");

  using element = T;
  using plane = std::conditional_t<Split, float, narrow_plane<T>>;  // a, b and t
  static constexpr bool split = Split;
  static constexpr bool scaled = std::is_same_v<plane, __half>;
  static constexpr bool tapered = std::is_same_v<plane, __nv_bfloat16>;  // t alone
  static constexpr bool hopper = Hopper;
  static constexpr int positions = Positions;
  static constexpr int parts = Split ? 2 : 1;
  static constexpr int sums = Positions / 2;  // of one thread, in one band
};

/// Rounds `Count` floats to operands, as [part][pair].
template <class Traits, int Count>
struct operand_words {
  TILEWELD_DEVICE explicit operand_words(const float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      if constexpr (Traits::split) {
        const tile::halves both = tile::split_pair(values[i], values[i + 1]);
        parts[0].items[i / 2] = both.high;
        parts[1].items[i / 2] = both.low;
      } else {
        parts[0].items[i / 2] = arch::pack<operand>(values[i], values[i + 1]);
      }
    }
  }

  tile::vector<std::uint32_t, Count / 2> parts[Traits::parts];
};

/// All channels of a tile of positions, as [slab of 64 channels][part]. Within a slab either the channels are
/// contiguous (`k`, as z comes) or the positions are (`mn`, as t comes). It starts on a 1024-byte boundary.
template <class Traits, contiguous Major>
struct operand_tile {
  static constexpr bool k_major = Major == contiguous::k;
  using slab = std::conditional_t<k_major, tile::swizzled_tile<operand, Traits::positions, slab_depth>,
                                  tile::swizzled_tile<operand, slab_depth, Traits::positions>>;

  unsigned char* data;
  int width;

  TILEWELD_DEVICE int depth() const { return padded_depth(width); }
  TILEWELD_DEVICE unsigned char* end() const { return data + slab_start(depth()); }

  TILEWELD_DEVICE static unsigned slab_start(unsigned channel) {
    return channel / slab_depth * Traits::parts * slab::bytes;
  }

  /// The bytes between rows of a slab that are a multiple of 8 apart, and so swizzled alike.
  TILEWELD_DEVICE static unsigned row_distance(unsigned rows) { return slab::plain_offset(rows, 0); }

  /// The bytes that a wgmma operand moves by for `channels` within a slab.
  TILEWELD_DEVICE static unsigned depth_distance(unsigned channels) {
    return k_major ? slab::plain_offset(0, channels) : slab::plain_offset(channels, 0);
  }

  TILEWELD_DEVICE unsigned char* at(unsigned position, unsigned channel, int part = 0) const {
    // The swizzle is linear in the bits, so each index's share can be worked out once.
    const unsigned k = channel % slab_depth;
    const unsigned by_channel = slab_start(channel) + (k_major ? slab::offset(0, k) : slab::offset(k, 0));
    const unsigned by_position = k_major ? slab::offset(position, 0) : slab::offset(0, position);
    return data + (by_channel ^ by_position) + part * slab::bytes;
  }

  /// Where an element of a plane lands in an `mn` tile. Eight floats wait in the space of their halves, to be split in
  /// place; the second four move by four rows, to other banks.
  TILEWELD_DEVICE unsigned char* landing(unsigned position, unsigned channel) const {
    if constexpr (Traits::split) {
      return at(position / 8 * 8, channel ^ (position & 4), position / 4 % 2) + position % 4 * sizeof(float);
    } else {
      return at(position, channel);
    }
  }

  /// Rounds and writes neighbours along the contiguous axis.
  template <int Count>
  TILEWELD_DEVICE void write(int position, int channel, const float (&values)[Count]) const {
    const operand_words<Traits, Count> words(values);
#pragma unroll
    for (int part = 0; part < Traits::parts; ++part) {
      *reinterpret_cast<tile::vector<std::uint32_t, Count / 2>*>(at(position, channel, part)) = words.parts[part];
    }
  }

  /// The wgmma operand that starts `ahead` channels after `channel`, in the same slab.
  TILEWELD_DEVICE std::uint64_t descriptor(unsigned channel, unsigned ahead, int part) const {
    const std::uint32_t start = arch::shared_address(data) + slab_start(channel);
    const unsigned k = Traits::split ? channel % slab_depth : 0;
    const std::uint32_t further = part * slab::bytes + depth_distance(ahead);
    if constexpr (k_major) {
      return tile::advance(slab::k_major(start, 0, k), further);
    } else {
      return tile::advance(slab::mn_major(start, k), further);
    }
  }

  /// Two mma operands: 16 channels of 16 positions.
  TILEWELD_DEVICE void load_fragments(std::uint32_t (&b)[4], int position, int channel, int part) const {
    arch::load_matrices<!k_major>(b, fragment_row(position, channel, part));
  }

  /// Puts them back into an `mn` tile.
  TILEWELD_DEVICE void store_fragments(const std::uint32_t (&b)[4], int position, int channel) const {
    if constexpr (Traits::hopper) {
      arch::store_matrices<true>(fragment_row(position, channel, 0), b);
    } else {
      const int lane = arch::lane_index();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<std::uint32_t*>(at(position + i / 2 * 8 + lane % 4 * 2, channel + i % 2 * 8 + lane / 4)) =
            arch::transpose_matrix(b[i]);
      }
    }
  }

  TILEWELD_DEVICE std::uint32_t fragment_row(int position, int channel, int part) const {
    const int lane = arch::lane_index();
    if constexpr (k_major) {
      return arch::shared_address(at(position + lane / 16 * 8 + lane % 8, channel + lane / 8 % 2 * 8, part));
    } else {
      return arch::shared_address(at(position + lane / 16 * 8, lane % 16, part)) + slab_start(channel) +
             row_distance(static_cast<unsigned>(channel) % slab_depth);
    }
  }
};

/// The barrier between writing tiles and multiplying by them.
template <class Traits>
TILEWELD_DEVICE void publish_tiles() {
  if constexpr (Traits::hopper) arch::fence_async_shared();
  __syncthreads();
}

/// One warpgroup's share of the bands, which are consecutive in memory. It holds one step's fragments,
/// while those of the next are on their way.
template <class Traits>
class weight_stream {
 public:
  static constexpr int step_fragments = 4;
  static constexpr int step_depth = step_fragments * fragment_depth / Traits::parts;
  using step = std::uint32_t[step_fragments][4];

  /// Divides the bands from `first` up to `last`, each `depth` deep, among the block's warpgroups.
  TILEWELD_DEVICE weight_stream(const void* weights, int depth, int first, int last)
      : weights_(static_cast<const uint4*>(weights)), band_steps_(depth / step_depth) {
    const int share = ceil_div(last - first, static_cast<int>(blockDim.x / warpgroup_size));
    first_band = first + arch::warpgroup_index() * share;
    last_band = least(first_band + share, last);
    next_ = first_band * band_steps_;
    if (first_band < last_band) fetch();
  }

  TILEWELD_DEVICE void take(step& fragments) {
#pragma unroll
    for (int i = 0; i < 4 * step_fragments; ++i) fragments[i / 4][i % 4] = coming_[i / 4][i % 4];
    if (++next_ < last_band * band_steps_) fetch();
  }

  /// By a whole grid. A short call would otherwise wait for memory at every step.
  TILEWELD_DEVICE static void prefetch(const void* weights, int depth, int bands) {
    const index_t offset = (index_t{blockIdx.x} * blockDim.x + threadIdx.x) * arch::cache_line_bytes;
    if (offset < bands * band_rows * depth * Traits::parts * static_cast<int>(sizeof(operand)))
      arch::prefetch_to_l2(static_cast<const char*>(weights) + offset);
  }

  int first_band;
  int last_band;

 private:
  TILEWELD_DEVICE void fetch() {
    const uint4* mine = weights_ + (next_ * step_fragments * warpgroup_size + threadIdx.x % warpgroup_size);
#pragma unroll
    for (int i = 0; i < step_fragments; ++i) arch::load_and_keep(coming_[i], mine + i * warpgroup_size);
  }

  const uint4* weights_;
  int band_steps_;
  int next_;
  step coming_ = {};
};

/// Calls `product(weight part, tile part)` for each term of one product, the small ones first.
template <class Traits, class Product>
TILEWELD_DEVICE void for_each_term(const Product& product) {
  if constexpr (Traits::split) {
    product(1, 0);
    product(0, 1);
  }
  product(0, 0);
}

/// sum = one step of weights times the tile's channels from `start` on, plus sum where `accumulate`. This is all that
/// differs between the paths.
template <class Traits, contiguous Major>
TILEWELD_DEVICE void multiply_step(float (&sum)[Traits::sums], typename weight_stream<Traits>::step& a,
                                   const operand_tile<Traits, Major>& x, int start, bool accumulate) {
  constexpr int step_depth = weight_stream<Traits>::step_depth;
  if constexpr (Traits::hopper) {
    arch::wgmma_fence(sum, a);
    for_each_term<Traits>([&](int a_part, int b_part) {
#pragma unroll
      for (int k = 0; k < step_depth; k += fragment_depth) {
        arch::wgmma<operand, Major>(sum, a[k / fragment_depth * Traits::parts + a_part], x.descriptor(start, k, b_part),
                                    accumulate);
        accumulate = true;
      }
    });
    arch::wgmma_commit();
    arch::wgmma_wait<0>(sum, a);
  } else {
#pragma unroll
    for (int i = 0; i < Traits::sums; ++i) sum[i] = accumulate ? sum[i] : 0;
#pragma unroll
    for (int k = 0; k < step_depth; k += fragment_depth) {
      const int fragment = k / fragment_depth * Traits::parts;
#pragma unroll
      for (int position = 0; position < Traits::positions; position += 16) {
        std::uint32_t b[Traits::parts][4];
#pragma unroll
        for (int part = 0; part < Traits::parts; ++part) x.load_fragments(b[part], position, start + k, part);
        auto* blocks = reinterpret_cast<float (*)[4]>(&sum[position / 2]);
        for_each_term<Traits>([&](int a_part, int b_part) {
          arch::mma<operand>(blocks[0], a[fragment + a_part], b[b_part][0], b[b_part][1]);
          arch::mma<operand>(blocks[1], a[fragment + a_part], b[b_part][2], b[b_part][3]);
        });
      }
    }
  }
}

/// What a product's sums become. The tensor cores truncate as they accumulate, and a shut gate turns its logit's
/// absolute error into a relative one. So split sums that hold logits are added up outside them, step by step.
enum class sums_of { values, logits };

/// sum = the stream's next `x.depth()` columns of 64 rows, times the tile.
template <sums_of Use, class Traits, contiguous Major>
TILEWELD_DEVICE void multiply(float (&sum)[Traits::sums], weight_stream<Traits>& weights,
                              const operand_tile<Traits, Major>& x) {
#pragma unroll
  for (int i = 0; i < Traits::sums; ++i) sum[i] = 0;
  [[maybe_unused]] float part[Traits::sums] = {};
  int start = 0;
#pragma unroll 1
  do {
    typename weight_stream<Traits>::step a;
    weights.take(a);
    if constexpr (Traits::split && Use == sums_of::logits) {
      multiply_step(part, a, x, start, false);
#pragma unroll
      for (int i = 0; i < Traits::sums; ++i) sum[i] += part[i];
    } else {
      multiply_step(sum, a, x, start, true);
    }
    start += weight_stream<Traits>::step_depth;
  } while (start < x.depth());
}

}  // namespace detail::triangle
TILEWELD_END_NAMESPACE
