// The GEMMs of the backward passes, on operands of a `tile::gradient_t`. The strides pick each one's layout.
#pragma once

#include <tileweld/core/layers.cuh>
#include <tileweld/gemm/engine.cuh>
#include <tileweld/tile/gradient.cuh>
#include <tileweld/training/plan.cuh>
#include <tileweld/training/transfers.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::training {

/// The precision in which the gradients of a T are multiplied. Those of __half are floats that need only its bits.
template <class T>
constexpr precision gradient_precision(precision mode) {
  return std::is_same_v<T, __half> ? precision::tf32 : mode;
}

/// A null bias adds nothing.
template <class Real>
struct biases : gemm::identity {
  static biases of_rows(const view<Real, 1>& values) { return {{}, values.data(), nullptr}; }
  static biases of_columns(const view<Real, 1>& values) { return {{}, nullptr, values.data()}; }

  TILEWELD_DEVICE Real row_term(int /*batch*/, int row) const { return rows == nullptr ? 0 : rows[row]; }
  TILEWELD_DEVICE Real column_term(int /*batch*/, int column) const { return columns == nullptr ? 0 : columns[column]; }
  TILEWELD_DEVICE Real operator()(Real sum, const gemm::element<Real>& at) const {
    return sum + at.row_term + at.column_term;
  }

  const Real* rows = nullptr;
  const Real* columns = nullptr;
};

/// A linear layer for GEMMs in both directions.
template <class G>
struct packed_linear {
  void carve(arena& places, index_t outputs, index_t inputs) {
    weight = take_matrix<G>(places, outputs, inputs);
    transposed = take_matrix<G>(places, inputs, outputs);
    bias = take_vector<sum_t<G>>(places, outputs);
  }

  void pack(const linear_weights& given, transfers& copies) const {
    copies.copy(weight, given.weight);
    copies.copy(transposed, given.weight.transposed());
    copies.copy(bias, given.bias);
  }

  view<G, 2> weight;
  view<G, 2> transposed;
  view<sum_t<G>, 1> bias;
};

/// `products::gradient` through any GEMM: `multiply(arguments)` launches it.
template <class G, class Multiply>
result<view<sum_t<G>, 3>> multiply_slices(sum_t<G>* room, const view<const G, 2>& a, const view<const G, 2>& b,
                                          int multiprocessors, const Multiply& multiply) {
  using real = sum_t<G>;
  const index_t m = a.extent(0);
  const index_t n = b.extent(0);
  const index_t step = a.stride(1) == 1 || b.stride(1) == 1 ? tile::vector_length<G> : 1;
  const k_slices cut = slice_k(a.extent(1), most_slices(m, n, a.extent(1), multiprocessors), step);
  const view<real, 3> partials = view(room, cut.count(), m, round_up(n, tile::vector_length<real>)).slice(2, 0, n);
  const auto run = [&](index_t first, index_t count, index_t depth) -> status {
    if (count * depth == 0) return {};
    const auto slices_of = [&](const view<const G, 2>& whole) {
      return split_axis(whole.slice(1, first * cut.depth, count * depth), 1, count).transposed(0, 1);
    };
    return multiply(gemm::arguments<G, real>{slices_of(a), slices_of(b), partials.slice(0, first, count)});
  };
  TILEWELD_TRY(run(0, cut.slices, cut.depth));
  TILEWELD_TRY(run(cut.slices, 1, cut.rest));
  return partials;
}

template <class G>
class products {
  using real = sum_t<G>;

 public:
  status load(precision mode, const device_facts& device);

  /// c[p, i, j] = the sum over k of a[p, i, k] b[p, j, k], plus the biases. Each operand is contiguous along one of its
  /// last two axes, and c along its last.
  status multiply(const gemm::arguments<G, G>& args, const biases<real>& terms, cudaStream_t stream) const {
    if (args.b.stride(2) == 1) {
      return args.a.stride(2) == 1 ? plain_.neither.run(args, terms, stream) : plain_.first.run(args, terms, stream);
    }
    return args.a.stride(2) == 1 ? plain_.second.run(args, terms, stream) : plain_.both.run(args, terms, stream);
  }

  /// The same for scratch matrices.
  status multiply(const view<G, 2>& c, const view<const G, 2>& a, const view<const G, 2>& b, cudaStream_t stream,
                  const biases<real>& terms = {}) const {
    return multiply({a.broadcast(0), b.broadcast(0), c.broadcast(0)}, terms, stream);
  }

  /// The partial sums of a gradient of [m, n], over up to `depth` terms.
  index_t count_partials(index_t m, index_t n, index_t depth) const {
    return (most_slices(m, n, depth, multiprocessors_) + 1) * m * round_up(n, tile::vector_length<real>);
  }

  /// A weight's gradient, the sum over k of a[i, k] b[j, k], as [slices, m, n] for `transfers` to add up. So long an
  /// axis beside so few tiles would leave most of the card idle, so its slices are the batch of one GEMM.
  result<view<real, 3>> gradient(real* room, const view<const G, 2>& a, const view<const G, 2>& b,
                                 cudaStream_t stream) const {
    return multiply_slices(room, a, b, multiprocessors_, [&](const gemm::arguments<G, real>& args) {
      if constexpr (std::is_same_v<G, real>) {
        return multiply(args, {}, stream);
      } else {
        return b.stride(1) == 1 ? widening_.first.run(args, {}, stream) : widening_.both.run(args, {}, stream);
      }
    });
  }

 private:
  static constexpr gemm::major k = gemm::major::k;
  static constexpr gemm::major mn = gemm::major::mn;

  template <gemm::major A, gemm::major B>
  using plain = gemm::by_precision<G, biases<real>, gemm::layout<A, B>, gemm::widths<tile_side>>;
  template <gemm::major B>
  using widening =
      gemm::engine<G, real, gemm::identity, gemm::layout<mn, B>, gemm::math::native, gemm::widths<tile_side>>;

  // By which operands are transposed.
  struct {
    gemm::by_precision<G, biases<real>, gemm::k_major, gemm::widths<tile_side, 2 * tile_side>> neither;
    plain<mn, k> first;
    plain<k, mn> second;
    plain<mn, mn> both;
  } plain_;
  // From 16 bits to float, for gradients. A transposed a is fastest.
  struct {
    widening<k> first;
    widening<mn> both;
  } widening_;
  int multiprocessors_ = 1;
};

/// The kernels are compiled where this is, so one file can hold them for all operators.
template <class G>
status products<G>::load(precision mode, const device_facts& device) {
  multiprocessors_ = device.multiprocessors;
  TILEWELD_TRY(plain_.neither.load(mode, device));
  TILEWELD_TRY(plain_.first.load(mode, device));
  TILEWELD_TRY(plain_.second.load(mode, device));
  TILEWELD_TRY(plain_.both.load(mode, device));
  if constexpr (!std::is_same_v<G, real>) return load_kernels(device, widening_.first, widening_.both);
  return {};
}

}  // namespace detail::training
TILEWELD_END_NAMESPACE
