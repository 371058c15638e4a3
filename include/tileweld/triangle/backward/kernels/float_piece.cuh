// What the fused kernels for gradients of float share: their tensors, and the lanes that own a piece's positions.
#pragma once

#include <tileweld/triangle/backward/kernels/piece.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::triangle::backward {

/// Four lanes share a position, and each holds every fourth run of its channels. Past the edges they are zeros.
/// Runs of 4 are vectors of [B, N, N, C]. Runs of 2 are what `ldmatrix` gives, also from a plane.
template <int Run>
class position_runs {
 public:
  static constexpr int run = Run;
  static constexpr int step = 4 * run;
  static constexpr int runs = fused_width / step;

  TILEWELD_DEVICE static int position() {
    const int group = arch::fresh_thread_index() / 4;
    return run == 4 ? spread_row(group) : group;
  }
  TILEWELD_DEVICE static int channel() { return arch::fresh_thread_index() % 4 * run; }

  /// From [B, N, N, C].
  template <class T>
  TILEWELD_DEVICE static position_runs of_pairs(const view<T, 4>& pairs, const piece_place& at) {
    position_runs own;
    for_each_pair_run(pairs, at, [&](int i, const T* from) { tile::load_vector(own.values[i], from); });
    return own;
  }

  template <class T, bool IsPlane>
  TILEWELD_DEVICE static position_runs of_piece(const shared_piece<T, IsPlane>& piece) {
    position_runs own;
    if constexpr (run == 4) {
      own.for_each_part(piece, [](auto& part, const T* from) { tile::load_vector(part, from); });
    } else {
      const position_values<T> pairs(piece);
      own.assign([&](int i) { return i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y; });
    }
    return own;
  }

  template <class T, bool IsPlane>
  TILEWELD_DEVICE void write_piece(const shared_piece<T, IsPlane>& piece) {
    if constexpr (run == 4) {
      for_each_part(piece, [](const auto& part, T* to) { tile::store_vector(to, part); });
    } else {
      position_values<T>::store(piece, [&](int pair) { return float2{values[pair][0], values[pair][1]}; });
    }
  }

  template <class T>
  TILEWELD_DEVICE void write_pairs(const view<T, 4>& pairs, const piece_place& at) {
    for_each_pair_run(pairs, at, [&](int i, T* to) { tile::store_vector(to, values[i]); });
  }

  /// To [B, H, N, N], whose planes are under 4 GiB each.
  TILEWELD_DEVICE void write_planes(const view<float, 4>& planes, const piece_place& at) {
    float* const first = planes.data() + planes.offset(at.entry, channel(), at.row, at.column);
    const int left = at.column < planes.extent(3) ? static_cast<int>(planes.extent(1)) - channel() : 0;
    const auto plane_bytes = static_cast<std::uint32_t>(planes.stride(1) * sizeof(float));
#pragma unroll
    for (int i = 0; i < runs * run; ++i) {
      if (i / run * step < left) *arch::add_product(first, plane_bytes, i / run * step + i % run) = (*this)[i];
    }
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
    position_runs& own = *this;
    const float mean = average(width, [&](int i) { return own[i]; });
    const int left = width - channel();
    assign([&](int i) { return own[i] - (i / run * step < left ? mean : 0); });
    const float inverse_spread = rsqrtf(average(width, [&](int i) { return own[i] * own[i]; }) + epsilon);
    assign([&](int i) { return own[i] * inverse_spread; });
    return inverse_spread;
  }

  /// Takes this gradient back through that norm. A 1 of `normalized` stands for `unit`.
  TILEWELD_DEVICE void through_norm(position_runs normalized, int width, float inverse_spread, float unit = 1) {
    position_runs& own = *this;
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
};

using position_floats = position_runs<4>;

/// All channels come in aligned runs of four.
template <class T>
struct float_stage : stage_job {
  CUtensorMap z_map;
  CUtensorMap incoming_map;
  CUtensorMap other_map;  // of t, or of d_z
  view<T, 4> d_z;
  // In the last stage:
  view<const T, 4> d_out;
  view<const T, 4> dropout;

  TILEWELD_DEVICE bool drops() const { return dropout.data() != nullptr; }

  TILEWELD_DEVICE position_floats dropped_out(position_floats gradient, const piece_place& at) const {
    if (!drops()) return gradient;
    position_floats kept = position_floats::of_pairs(dropout, at);
    gradient.assign([&](int i) { return gradient[i] * kept[i]; });
    return gradient;
  }

  /// What the stage's share of d_z is added to.
  template <bool IsLast>
  TILEWELD_DEVICE position_floats addend(const piece_place& at) const {
    if (d_z.data() == nullptr || !adds) return {};
    return IsLast ? position_floats::of_pairs(d_out, at) : position_floats::of_pairs(d_z, at);
  }
};

template <class Own = position_floats>
TILEWELD_DEVICE piece_place own_position(const stage_job& job, unsigned piece) {
  const piece_place first = job.order.locate(piece);
  return {first.entry, first.row, first.column + Own::position()};
}

}  // namespace detail::triangle::backward
TILEWELD_END_NAMESPACE
