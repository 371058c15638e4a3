// A piece of floats: 64 positions of one row by 128 channels, in shared memory and in the lanes that own its positions.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/arch/memory.cuh>
#include <tileweld/tile/fragment.cuh>
#include <tileweld/tile/split.cuh>
#include <tileweld/tile/swizzle.cuh>
#include <tileweld/tile/vector.cuh>
#include <tileweld/triangle/backward/kernels/stage.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// Rows are positions, so it is the B operand of a sum over channels.
struct float_piece {
  using layout = tile::swizzled_tile<float, fused_positions, fused_width>;

  /// The element that lies `position` and `channel` past the lane's `own` offset. Those share no bit with its place,
  /// and the swizzle is linear in the bits, so each distance costs one instruction at most.
  TILEWELD_DEVICE float* at(std::uint32_t own, int position, int channel) {
    constexpr int panel = layout::panel_columns;
    return reinterpret_cast<float*>(data + (own ^ layout::offset(position % 8, channel % panel)) +
                                    layout::plain_offset(position / 8 * 8, channel / panel * panel));
  }

  TILEWELD_DEVICE std::uint64_t from_channel(int channel) const {
    return layout::k_major(arch::shared_address(data), 0, channel);
  }

  unsigned char data[layout::bytes];
};

/// Four lanes share a position, and each holds every fourth run of its channels. Past the edges they are zeros.
class position_floats {
 public:
  static constexpr int run = 4;
  static constexpr int step = 4 * run;
  static constexpr int runs = fused_width / step;

  TILEWELD_DEVICE static int position() { return spread_row(arch::fresh_thread_index() / 4); }
  TILEWELD_DEVICE static int channel() { return arch::fresh_thread_index() % 4 * run; }
  TILEWELD_DEVICE static std::uint32_t offset() { return float_piece::layout::offset(position(), channel()); }

  /// From [B, N, N, C].
  template <class T>
  TILEWELD_DEVICE static position_floats of_pairs(const view<T, 4>& pairs, const piece_place& at) {
    position_floats own;
    for_each_pair_run(pairs, at, [&](int i, const T* from) { tile::load_vector(own.values[i], from); });
    return own;
  }

  /// From [B, H, N, N].
  TILEWELD_DEVICE static position_floats of_planes(const view<const float, 4>& planes, const piece_place& at) {
    position_floats own;
    for_each_element(planes, at, [&](int i, const float* from) { own[i] = *from; });
    return own;
  }

  TILEWELD_DEVICE static position_floats of_piece(float_piece& piece) {
    position_floats own;
    const std::uint32_t first = offset();
#pragma unroll
    for (int i = 0; i < runs; ++i) tile::load_vector(own.values[i], piece.at(first, 0, i * step));
    return own;
  }

  template <class T>
  TILEWELD_DEVICE void write_pairs(const view<T, 4>& pairs, const piece_place& at) {
    for_each_pair_run(pairs, at, [&](int i, T* to) { tile::store_vector(to, values[i]); });
  }

  TILEWELD_DEVICE void write_planes(const view<float, 4>& planes, const piece_place& at) {
    for_each_element(planes, at, [&](int i, float* to) { *to = (*this)[i]; });
  }

  TILEWELD_DEVICE float& operator[](int i) { return values[i / run][i % run]; }

  /// Replaces each value by `change(its index)`.
  template <class Change>
  TILEWELD_DEVICE void assign(const Change& change) {
#pragma unroll
    for (int i = 0; i < runs * run; ++i) (*this)[i] = change(i);
  }

  /// Returns the inverse spread.
  TILEWELD_DEVICE float normalize(int width, float epsilon) {
    position_floats& own = *this;
    const float mean = average(width, [&](int i) { return own[i]; });
    const int left = width - channel();
    assign([&](int i) { return own[i] - (i / run * step < left ? mean : 0); });
    const float inverse_spread = rsqrtf(average(width, [&](int i) { return own[i] * own[i]; }) + epsilon);
    assign([&](int i) { return own[i] * inverse_spread; });
    return inverse_spread;
  }

  /// Takes this gradient back through that norm.
  TILEWELD_DEVICE void through_norm(position_floats normalized, int width, float inverse_spread) {
    position_floats& own = *this;
    const float mean = average(width, [&](int i) { return own[i]; });
    const float moment = average(width, [&](int i) { return own[i] * normalized[i]; });
    assign([&](int i) { return (own[i] - mean - moment * normalized[i]) * inverse_spread; });
  }

  float values[runs][run] = {};

 private:
  template <class Term>
  TILEWELD_DEVICE static float average(int width, const Term& term) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < runs * run; ++i) sums[i % 2] += term(i);
    return tile::sum_over_lanes<4>(sums[0] + sums[1]) * arch::reciprocal_approx(static_cast<float>(width));
  }

  template <class T, class Body>
  TILEWELD_DEVICE static void for_each_pair_run(const view<T, 4>& pairs, const piece_place& at, const Body& body) {
    T* const first = pairs.data() + pairs.offset(at.entry, at.row, at.column, 0) + channel();
    const int left = at.column < pairs.extent(2) ? static_cast<int>(pairs.extent(3)) - channel() : 0;
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      if (i * step < left) body(i, first + i * step);
    }
  }

  template <class T, class Body>
  TILEWELD_DEVICE static void for_each_element(const view<T, 4>& planes, const piece_place& at, const Body& body) {
    T* const first = planes.data() + planes.offset(at.entry, channel(), at.row, at.column);
    const int left = at.column < planes.extent(3) ? static_cast<int>(planes.extent(1)) - channel() : 0;
    const auto plane_bytes = static_cast<std::uint32_t>(planes.stride(1) * sizeof(T));
#pragma unroll
    for (int i = 0; i < runs * run; ++i) {
      if (i / run * step < left) body(i, arch::add_product(first, plane_bytes, i / run * step + i % run));
    }
  }
};

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
