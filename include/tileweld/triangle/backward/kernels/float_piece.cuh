// What the fused kernels for gradients of float share: their tensors, and the lanes that own a piece's positions.
#pragma once

#include <tileweld/arch/async_copy.cuh>
#include <tileweld/triangle/backward/kernels/piece.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// Four lanes share a position, and each holds every fourth run of its channels. Past the edges they are zeros.
class position_floats {
 public:
  static constexpr int run = 4;
  static constexpr int step = 4 * run;
  static constexpr int runs = fused_width / step;

  TILEWELD_DEVICE static int position() { return spread_row(arch::fresh_thread_index() / 4); }
  TILEWELD_DEVICE static int channel() { return arch::fresh_thread_index() % 4 * run; }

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

  template <class T, bool IsPlane>
  TILEWELD_DEVICE static position_floats of_piece(const shared_piece<T, IsPlane>& piece) {
    position_floats own;
    own.for_each_part(piece, [](auto& part, const T* from) { tile::load_vector(part, from); });
    return own;
  }

  template <class T, bool IsPlane>
  TILEWELD_DEVICE void write_piece(const shared_piece<T, IsPlane>& piece) {
    for_each_part(piece, [](const auto& part, T* to) { tile::store_vector(to, part); });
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

  TILEWELD_DEVICE float amax() {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < runs * run; ++i) largest = fmaxf(largest, fabsf((*this)[i]));
    return tile::max_over_lanes<4>(largest);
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

  /// Takes this gradient back through that norm. A 1 of `normalized` stands for `unit`.
  TILEWELD_DEVICE void through_norm(position_floats normalized, int width, float inverse_spread, float unit = 1) {
    position_floats& own = *this;
    const float mean = average(width, [&](int i) { return own[i]; });
    const float moment = average(width, [&](int i) { return own[i] * normalized[i]; }) * unit * unit;
    assign([&](int i) { return (own[i] - mean - moment * normalized[i]) * inverse_spread; });
  }

  float values[runs][run] = {};

 private:
  /// Calls `body(values, address)` for those that are neighbours in the piece.
  template <class T, bool IsPlane, class Body>
  TILEWELD_DEVICE void for_each_part(const shared_piece<T, IsPlane>& piece, const Body& body) {
    constexpr int length = IsPlane ? 1 : run;
    const std::uint32_t first = piece.offset(position(), channel());
#pragma unroll
    for (int i = 0; i < runs * run; i += length)
      body(reinterpret_cast<float (&)[length]>((*this)[i]), piece.at(first, 0, i / run * step + i % run));
  }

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

/// The planes are [B, H, N, N], each under 4 GiB. All channels come in aligned runs of four.
template <class T>
struct float_stage : stage_job {
  view<const T, 4> z;
  view<T, 4> d_z;
  view<const float, 4> planes;  // t in the last stage, and the incoming gradient in the first
  // In the last stage:
  view<const T, 4> d_out;
  view<const T, 4> dropout;
  view<float, 4> d_t;

  TILEWELD_DEVICE void drop_out(position_floats& gradient, const piece_place& at) const {
    if (dropout.data() == nullptr) return;
    position_floats kept = position_floats::of_pairs(dropout, at);
    gradient.assign([&](int i) { return gradient[i] * kept[i]; });
  }

  /// What the stage's share of d_z is added to.
  template <bool IsLast>
  TILEWELD_DEVICE position_floats addend(const piece_place& at) const {
    if (d_z.data() == nullptr || !adds) return {};
    return IsLast ? position_floats::of_pairs(d_out, at) : position_floats::of_pairs(d_z, at);
  }
};

TILEWELD_DEVICE piece_place own_position(const stage_job& job, unsigned piece) {
  const piece_place first = job.order.locate(piece);
  return {first.entry, first.row, first.column + position_floats::position()};
}

inline constexpr int line_floats = 32;

/// Calls a line to L2, if the tensor has it.
template <class T>
TILEWELD_DEVICE void prefetch_line(const view<T, 4>& tensor, int entry, int second, int third, int fourth) {
  if (tensor.data() != nullptr && second < tensor.extent(1) && third < tensor.extent(2) && fourth < tensor.extent(3))
    arch::prefetch_to_l2(&tensor(entry, second, third, fourth));
}

/// By the whole block, for a piece of [B, N, N, C].
template <class T>
TILEWELD_DEVICE void prefetch_pairs(const view<T, 4>& pairs, const piece_place& at) {
  const int thread = arch::fresh_thread_index();
  prefetch_line(pairs, at.entry, at.row, at.column + thread / 4, thread % 4 * line_floats);
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
