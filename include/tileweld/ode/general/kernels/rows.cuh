// What lies between two products: four lanes take a row of values through its norm, and round it into an operand.
#pragma once

#include <tileweld/arch/memory.cuh>
#include <tileweld/ode/general/pack.cuh>
#include <tileweld/tile/vector.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::ode::general {

template <class Item>
TILEWELD_DEVICE Item* shared(int offset) {
  return reinterpret_cast<Item*>(arch::dynamic_shared() + offset);
}

template <class Real>
TILEWELD_DEVICE Real* row_values(const layout& memory, int row) {
  return shared<Real>(memory.values) + row * memory.pitch;
}

template <class Real>
TILEWELD_DEVICE Real* row_unscales(const layout& memory, bool is_time) {
  return shared<Real>(memory.unscales) + (is_time ? memory.rows : 0);
}

/// Calls `body(slot)` in whole warps, with `Lanes` to a slot. So it may pass `live`, but never the rows' end.
template <int Lanes, class Body>
TILEWELD_DEVICE void for_each_slot(int live, const Body& body) {
  if (arch::warp_index() * (warp_size / Lanes) < live) body(arch::fresh_thread_index() / Lanes);
}

inline constexpr int held_chunks = 8;

/// A row in shared memory, whose values up to a whole tile are zeros. With `Held` it stays in registers, up to
/// `held_chunks`. The whole warp makes each call.
template <class Real, bool Held>
class shared_row {
  static constexpr int run = run_of<Real>;
  static constexpr int step = row_lanes * run;
  using values = Real[run];

 public:
  struct moments {
    Real mean;
    Real inverse_deviation;
  };

  TILEWELD_DEVICE shared_row(Real* row, int width) : row_(row + first()), width_(width) {
    if constexpr (Held) for_each_run([&](values& x, int k) { tile::load_vector(x, row_ + k); });
  }

  TILEWELD_DEVICE moments measure(const packed_matrix<Real>& layer, Real epsilon) {
    values sums = {};
    for_each_run([&](const values& x, int /*k*/) {
#pragma unroll
      for (int i = 0; i < run; ++i) sums[i] += x[i];
    });
    const Real share = 1 / static_cast<Real>(width_);
    const Real mean = total(sums) * share;
    values squares = {};
    for_each_run([&](const values& x, int k) {
      values exists;
      fetch(exists, layer.constant(output_constant::exists), k);
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const Real centred = ::fma(-mean, exists[i], x[i]);
        squares[i] = ::fma(centred, centred, squares[i]);
      }
    });
    return {mean, 1 / ::sqrt(total(squares) * share + epsilon)};
  }

  TILEWELD_DEVICE void normalise(const moments& own, const packed_matrix<Real>& layer) {
    for_each_run([&](values& x, int k) {
      values weights;
      values biases;
      fetch(weights, layer.constant(output_constant::norm_weight), k);
      fetch(biases, layer.constant(output_constant::norm_bias), k);
#pragma unroll
      for (int i = 0; i < run; ++i) x[i] = ::fma((x[i] - own.mean) * own.inverse_deviation, weights[i], biases[i]);
      tile::store_vector(row_ + k, x);
    });
  }

  /// This row is the tangent of `primal`, which has those moments and is not normalised yet.
  TILEWELD_DEVICE void normalise_tangent(const Real* primal, const moments& of, const packed_matrix<Real>& layer) {
    const auto standard = [&](int k) { return (primal[first() + k] - of.mean) * of.inverse_deviation; };
    values sums = {};
    values products = {};
    for_each_run([&](const values& x, int k) {
#pragma unroll
      for (int i = 0; i < run; ++i) sums[i] += x[i], products[i] += x[i] * standard(k + i);
    });
    const Real mean = total(sums) / static_cast<Real>(width_);
    const Real slope = total(products) / static_cast<Real>(width_);
    for_each_run([&](values& x, int k) {
      values weights;
      fetch(weights, layer.constant(output_constant::norm_weight), k);
#pragma unroll
      for (int i = 0; i < run; ++i) x[i] = (x[i] - mean - slope * standard(k + i)) * of.inverse_deviation * weights[i];
      tile::store_vector(row_ + k, x);
    });
  }

  /// Writes the row's part of an operand, from its place in the first chunk on, and returns the inverse of its scale.
  /// `factors` may be null. They spoil the values that are held.
  TILEWELD_DEVICE Real publish(unsigned char* operand, int chunk_pitch, const float* factors) {
    const auto weigh = [&](values& x, int k) {
      if constexpr (std::is_same_v<Real, float>) {
        if (!Held && factors == nullptr) return;
        values own;
        fetch(own, factors, k);
#pragma unroll
        for (int i = 0; i < run; ++i) x[i] *= own[i];
      }
    };
    float amax = 0;
    for_each_run([&](values& x, int k) {
      weigh(x, k);
#pragma unroll
      for (int i = 0; i < run; ++i) amax = fmaxf(amax, fabsf(static_cast<float>(x[i])));
    });
    const Real scale = scale_for<Real>(tile::max_over_lanes<row_lanes>(amax));
    for_each_run([&](values& x, int k) {
      if (!Held) weigh(x, k);
      reinterpret_cast<uint4*>(operand + k / step * chunk_pitch)[threadIdx.x % row_lanes] = encode(x, scale);
    });
    return inverse_of(scale);
  }

 private:
  TILEWELD_DEVICE static int first() { return static_cast<int>(threadIdx.x % row_lanes) * run; }

  /// The weights pass through L1 too, and must not push these out.
  TILEWELD_DEVICE static void fetch(values& x, const Real* constants, int k) {
    std::uint32_t words[4];
    arch::load_and_keep(words, constants + first() + k);
    memcpy(x, words, sizeof x);
  }

  TILEWELD_DEVICE static Real total(const values& x) {
    Real sum = x[0];
#pragma unroll
    for (int i = 1; i < run; ++i) sum += x[i];
    return tile::sum_over_lanes<row_lanes>(sum);
  }

  /// Calls `body(values, the first column of their chunk)`.
  template <class Body>
  TILEWELD_DEVICE void for_each_run(const Body& body) {
    if constexpr (Held) {
#pragma unroll
      for (int i = 0; i < held_chunks; ++i) {
        if (i * step < width_) body(held_[i], i * step);
      }
    } else {
#pragma unroll 2
      for (int k = 0; k < width_; k += step) {
        values x;
        tile::load_vector(x, row_ + k);
        body(x, k);
      }
    }
  }

  Real* row_;  // the lane's first
  int width_;
  values held_[Held ? held_chunks : 1] = {};
};

}  // namespace detail::ode::general
TILEWELD_END_NAMESPACE
