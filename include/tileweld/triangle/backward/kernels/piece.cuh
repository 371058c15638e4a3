// A piece in shared memory: 64 positions of one row by 128 channels, laid out as z is or as the planes are. `ldmatrix`
// and `wgmma` transpose for free, so its users need not know which.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/arch/mma.cuh>
#include <tileweld/arch/tma.cuh>
#include <tileweld/arch/wgmma.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>
#include <tileweld/triangle/backward/kernels/stage.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// By a whole warp. Descriptors that follow from it are worked out where they are used, and not held in registers.
TILEWELD_DEVICE unsigned fresh_warpgroup() {
  return __shfl_sync(all_lanes, static_cast<unsigned>(arch::fresh_thread_index()) / warpgroup_size, 0);
}

TILEWELD_DEVICE unsigned fresh_zero() { return fresh_warpgroup() / (fused_threads / warpgroup_size); }

/// A block's eight warps share one of 16-bit elements in two ways, each in four quarters of four words for each lane:
///
///     by position   a warp has 8 positions, and four lanes all channels of one
///     by channel    a warp has 16 channels, as rows of a `wgmma`'s sum
template <class T, bool IsPlane>
class shared_piece {
  using layout = std::conditional_t<IsPlane, tile::swizzled_tile<T, fused_width, fused_positions>,
                                    tile::swizzled_tile<T, fused_positions, fused_width>>;

 public:
  using element = T;
  using quarter = std::uint32_t[4];
  static constexpr int bytes = layout::bytes;
  // As the operand of a sum over one or the other:
  static constexpr arch::contiguous over_channels = IsPlane ? arch::contiguous::mn : arch::contiguous::k;
  static constexpr arch::contiguous over_positions = IsPlane ? arch::contiguous::k : arch::contiguous::mn;

  TILEWELD_DEVICE explicit shared_piece(const unsigned char* data) : start_(arch::shared_address(data)) {}

  TILEWELD_DEVICE static std::uint32_t offset(int position, int channel) {
    return IsPlane ? layout::offset(channel, position) : layout::offset(position, channel);
  }

  /// The element that lies `position` and `channel` past the lane's `own` offset. Those share no bit with its place,
  /// and the swizzle is linear in the bits, so each distance costs one instruction at most.
  TILEWELD_DEVICE T* at(std::uint32_t own, int position, int channel) const {
    constexpr int panel = layout::panel_columns;
    const int row = IsPlane ? channel : position;
    const int column = IsPlane ? position : channel;
    return arch::shared_pointer<T>(start_ + (own ^ layout::offset(row % 8, column % panel))) +
           layout::plain_offset(row / 8 * 8, column / panel * panel) / sizeof(T);
  }

  /// By a whole warp: the same piece.
  TILEWELD_DEVICE shared_piece anew() const { return after(fresh_zero()); }

  /// The one that lies so many pieces further on.
  TILEWELD_DEVICE shared_piece after(unsigned pieces) const {
    shared_piece other = *this;
    other.start_ += pieces * bytes;
    return other;
  }

  TILEWELD_DEVICE std::uint64_t from_channel(int channel) const {
    if constexpr (IsPlane) {
      return layout::mn_major(start_, channel);
    } else {
      return layout::k_major(start_, 0, channel);
    }
  }
  TILEWELD_DEVICE std::uint64_t from_position(int position, int channel = 0) const {
    return IsPlane ? layout::k_major(start_, channel, position) : layout::mn_major(start_, position, channel);
  }

  TILEWELD_DEVICE void load_by_position(quarter& to, int which) const {
    arch::load_matrices<IsPlane>(to, by_position(which));
  }
  TILEWELD_DEVICE void store_by_position(int which, const quarter& from) const {
    arch::store_matrices<IsPlane>(by_position(which), from);
  }
  TILEWELD_DEVICE void load_by_channel(quarter& to, int which) const {
    arch::load_matrices<!IsPlane>(to, by_channel(which));
  }

  /// From the sums of a whole piece, or of that quarter alone.
  template <int Count>
  TILEWELD_DEVICE void store_by_channel(int which, const float (&sums)[Count]) const {
    quarter words;
    tile::pack_operand<T>(words, sums, which % (Count / 8));
    arch::store_matrices<!IsPlane>(by_channel(which), words);
  }

  // Floats are shared by channel one by one.

  TILEWELD_DEVICE static std::uint32_t offset_of_sums() {
    const int thread = arch::fresh_thread_index();
    return offset(tile::sum_column(thread, 0), tile::sum_row(thread, 0));
  }

  /// The thread's sums from the i-th on, which is even.
  TILEWELD_DEVICE void load_sums(float (&to)[2], std::uint32_t own, int i) const {
    if constexpr (IsPlane) {
      tile::load_vector(to, at_sum(own, i));
    } else {
      to[0] = *at_sum(own, i), to[1] = *at_sum(own, i + 1);
    }
  }

  TILEWELD_DEVICE void store_sums(const float (&sums)[fused_positions / 2]) const {
    const std::uint32_t own = offset_of_sums();
#pragma unroll
    for (int i = 0; i < fused_positions / 2; ++i) *at_sum(own, i) = sums[i];
  }

  /// Maps are of [B, N, N, C], or of [B, H, N, N].
  TILEWELD_DEVICE void fetch(const CUtensorMap& map, const piece_place& at, arch::mbarrier& full) const {
    for_each_box(at, [&](std::uint32_t box, const int (&from)[4]) { arch::tma_load(box, map, from, full); });
  }
  TILEWELD_DEVICE void prefetch(const CUtensorMap& map, const piece_place& at) const {
    for_each_box(at, [&](std::uint32_t /*box*/, const int (&from)[4]) { arch::tma_prefetch(map, from); });
  }
  TILEWELD_DEVICE void write(const CUtensorMap& map, const piece_place& at) const {
    for_each_box(at, [&](std::uint32_t box, const int (&to)[4]) { arch::tma_store(map, to, box); });
  }

 private:
  TILEWELD_DEVICE T* at_sum(std::uint32_t own, int i) const {
    return at(own, tile::sum_column(0, i), tile::sum_row(0, i));
  }

  template <class Body>
  TILEWELD_DEVICE void for_each_box(const piece_place& at, const Body& body) const {
#pragma unroll
    for (int i = 0; i < layout::panels; ++i) {
      const int first = i * layout::panel_columns;
      if constexpr (IsPlane) {
        body(start_ + i * layout::panel_bytes, {at.entry, 0, at.row, at.column + first});
      } else {
        body(start_ + i * layout::panel_bytes, {at.entry, at.row, at.column, first});
      }
    }
  }

  TILEWELD_DEVICE std::uint32_t matrix_row(int channel, int position, int line) const {
    return start_ + (IsPlane ? offset(position, channel + line) : offset(position + line, channel));
  }
  TILEWELD_DEVICE std::uint32_t by_position(int which) const {
    const int thread = arch::fresh_thread_index();
    return matrix_row(32 * which + thread % warp_size / 8 * 8, thread / warp_size * 8, thread % 8);
  }
  TILEWELD_DEVICE std::uint32_t by_channel(int which) const {
    const int thread = arch::fresh_thread_index();
    return matrix_row(thread / warp_size * 16 + (thread & 8), 16 * which + (thread & 16) / 2, thread % 8);
  }

  std::uint32_t start_;
};

/// A lane's channels of one position, in pairs: pair j starts at channel 8 j + 2 (lane % 4).
template <class T = __nv_bfloat16>
class position_values {
 public:
  static constexpr int pairs = fused_width / 8;

  template <class Piece>
  TILEWELD_DEVICE explicit position_values(const Piece& from) {
#pragma unroll
    for (int i = 0; i < 4; ++i) from.load_by_position(words_[i], i);
  }

  TILEWELD_DEVICE float2 operator[](int pair) const { return arch::unpack<T>(words_[pair / 4][pair % 4]); }

  /// Of `term(pair)` over the position's first `width` channels, a multiple of 8.
  template <class Term>
  TILEWELD_DEVICE static float total(const Term& term, int width = fused_width) {
    float2 sum{};
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      if (8 * pair < width) sum = {sum.x + term(pair).x, sum.y + term(pair).y};
    }
    return tile::sum_over_lanes<4>(sum.x + sum.y);
  }

  template <class Piece, class Value>
  TILEWELD_DEVICE static void store(const Piece& to, const Value& value) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      typename Piece::quarter words;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 both = value(4 * i + j);
        words[j] = arch::pack<T>(both.x, both.y);
      }
      to.store_by_position(i, words);
    }
  }

 private:
  std::uint32_t words_[4][4];
};

/// In place; returns the inverse spread. Channels past `width` come as zeros, and meet only zeros from here on.
template <class Piece>
TILEWELD_DEVICE float normalize_piece(const Piece& piece, int width, float epsilon, bool is_live) {
  const position_values<> own(piece);
  const float share = arch::reciprocal_approx(static_cast<float>(width));
  const float mean = share * own.total([&](int pair) { return own[pair]; });
  const auto deviation = [&](int pair) { return float2{own[pair].x - mean, own[pair].y - mean}; };
  const auto square = [&](int pair) {
    return float2{deviation(pair).x * deviation(pair).x, deviation(pair).y * deviation(pair).y};
  };
  const float variance =
      share * (width == fused_width ? own.total(square) : own.total(square, width));  // the first tests no pair
  const float inverse_spread = is_live ? rsqrtf(variance + epsilon) : 0;
  own.store(piece,
            [&](int pair) { return float2{deviation(pair).x * inverse_spread, deviation(pair).y * inverse_spread}; });
  return inverse_spread;
}

/// Takes `gradient` back through that norm, in place. With `is_raw` there was none. With `adds`, `addend` joins it.
template <class Piece>
TILEWELD_DEVICE void through_piece_norm(const Piece& gradient, const Piece& normalized, int width, float inverse_spread,
                                        bool is_raw, const Piece& addend, bool adds) {
  const position_values<> own(gradient);
  const position_values<> values(normalized);
  float mean = 0;
  float moment = 0;
  if (!is_raw) {
    const float share = arch::reciprocal_approx(static_cast<float>(width)) * inverse_spread;  // the rest is zero
    mean = share * own.total([&](int pair) { return own[pair]; });
    moment =
        share * own.total([&](int pair) { return float2{own[pair].x * values[pair].x, own[pair].y * values[pair].y}; });
  }
  typename Piece::quarter added = {};
  own.store(gradient, [&](int pair) {
    if (adds && pair % 4 == 0) addend.load_by_position(added, pair / 4);
    const float2 start = arch::unpack<__nv_bfloat16>(added[pair % 4]);
    return float2{start.x - mean - moment * values[pair].x + inverse_spread * own[pair].x,
                  start.y - mean - moment * values[pair].y + inverse_spread * own[pair].y};
  });
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
