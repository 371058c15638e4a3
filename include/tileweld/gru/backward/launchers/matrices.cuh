// Loads and launches the GEMMs.
#pragma once

#include <tileweld/core/copier.cuh>
#include <tileweld/gru/backward/kernels/narrowing.cuh>
#include <tileweld/gru/backward/plan.cuh>
#include <tileweld/training/products.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru::backward {

template <class T>
class matrix_launcher {
  using gradient_type = tile::gradient_t<T>;
  using real = sum_t<T>;

 public:
  /// `projection` is the forward engine's.
  status load(precision mode, const gemm::by_precision<T>& projection, const device_facts& device) {
    projection_ = &projection;
    multiprocessors_ = device.multiprocessors;
    if constexpr (narrows_gradients<T>) TILEWELD_TRY(load_kernels(device, narrowed_, narrowed_transposed_));
    if constexpr (std::is_same_v<T, float>) {
      is_tf32_ = mode != precision::fp32;
      TILEWELD_TRY(load_kernels(device, copier_, wide_));
    }
    return products_.load(training::gradient_precision<T>(mode), device);
  }

  /// c = a b^T in T, as in the forward pass.
  status project(const view<const T, 3>& a, const view<const T, 3>& b, const view<T, 3>& c, cudaStream_t stream) const {
    return projection_->run({a, b, c}, {}, stream);
  }

  /// Both operands are contiguous along k. The forward GEMM also has narrow tiles, which suit a wavefront's chunks.
  status multiply(const gemm::arguments<gradient_type, gradient_type>& args, cudaStream_t stream) const {
    if constexpr (std::is_same_v<T, gradient_type>) {
      return projection_->run(args, {}, stream);
    } else {
      return products_.multiply(args, {}, stream);
    }
  }

  /// The same on gradients in T, which are under the scale of `range` if they are __half.
  status multiply(const gemm::arguments<T, gradient_type>& args, const gradient_range* range,
                  cudaStream_t stream) const {
    if constexpr (narrows_gradients<T>) {
      return narrowed_.run(args, {{}, range}, stream);
    } else {
      return multiply(args, stream);
    }
  }

  index_t count_partials(index_t rows, index_t columns, index_t positions) const {
    const index_t slices = training::most_slices(rows, columns, positions, slicing_blocks(rows, columns));
    return (slices + 1) * rows * round_up(columns, tile::vector_length<real>);
  }

  /// The GEMM transposes a float b again for every tile of rows. Past six tiles, one copy is faster.
  static bool turns(index_t rows) { return std::is_same_v<T, float> && rows > 6 * training::tile_side; }

  /// The sum over positions p of d_gates[p, i] inputs[p, j], as `products::gradient` gives it. `range` is that of
  /// `d_gates`, and `room` is [j, p] where it `turns`.
  result<view<real, 3>> gradient(real* partials, const view<const T, 2>& d_gates, const gradient_range* range,
                                 const view<const T, 2>& inputs, const view<T, 2>& room, cudaStream_t stream) const {
    const view<const T, 2> a = d_gates.transposed();
    view<const T, 2> b = inputs.transposed();
    const auto by = [&](const auto& multiplier, const auto& epilogue) {
      return training::multiply_slices(partials, a, b, slicing_blocks(a.extent(0), b.extent(0)),
                                       [&](const auto& args) { return multiplier.run(args, epilogue, stream); });
    };
    if constexpr (std::is_same_v<T, float>) {
      if (turns(a.extent(0)) && b.size() > 0) {
        const view<T, 2> turned = room.slice(0, 0, b.extent(0));
        TILEWELD_TRY(copier_.run(turned.broadcast(0), b.broadcast(0), stream));
        b = turned;
      }
      if (takes_wide_tiles(a.extent(0), b.extent(0))) return by(wide_, gemm::identity{});
    }
    if constexpr (narrows_gradients<T>) {
      return by(narrowed_transposed_, unscaled{{}, range});
    } else {
      return products_.gradient(partials, a, b, stream);
    }
  }

 private:
  template <class Layout>
  using narrowed = gemm::engine<__half, float, unscaled, Layout, gemm::math::native, gemm::widths<training::tile_side>>;

  bool takes_wide_tiles(index_t rows, index_t columns) const {
    return is_tf32_ && turns(rows) && columns > training::tile_side;
  }

  /// The slices are counted in square tiles, of which a wide one is two.
  int slicing_blocks(index_t rows, index_t columns) const {
    return takes_wide_tiles(rows, columns) ? 2 * multiprocessors_ : multiprocessors_;
  }

  const gemm::by_precision<T>* projection_ = nullptr;
  training::products<gradient_type> products_;
  narrowed<gemm::k_major> narrowed_;
  narrowed<gemm::layout<gemm::major::mn, gemm::major::mn>> narrowed_transposed_;
  copier<T> copier_;
  gemm::engine<float, float, gemm::identity, gemm::layout<gemm::major::mn, gemm::major::k>, gemm::math::native,
               gemm::widths<2 * training::tile_side>>
      wide_;
  bool is_tf32_ = false;
  int multiprocessors_ = 1;
};

}  // namespace detail::gru::backward
TILEWELD_END_NAMESPACE
