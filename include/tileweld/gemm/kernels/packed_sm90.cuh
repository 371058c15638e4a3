// The Hopper GEMM of float activations and weights that were split beforehand, in the time of two tf32 products.
//
//     x w = high(x) high(w)  +  (low(x), high(x)) . (w, low(w))
//                 tf32                        bf16
//
// The second product is 2^-11 of the first, so bf16 has bits enough for it, at twice the rate and with float's range.
// A pair of bf16 lies where a tf32 value would, so both products have one layout. The activations are split on their
// way into registers. The ring is that of sm90.cuh, with both parts of 128 columns in the place of 256 columns.
#pragma once

#include <tileweld/core/kernel.cuh>
#include <tileweld/gemm/kernels/ring_sm90.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gemm {

inline constexpr int packed_columns = 128;
inline constexpr int packed_rows = 2 * packed_columns;  // of the packed weights, for each tile
inline constexpr int packed_depth = line_bytes / sizeof(float);

/// The weights are permuted so that a thread reads neighbouring pairs along k, and its sums are runs of four columns.
TILEWELD_HOST_DEVICE constexpr index_t unpacked_k(index_t k) { return k / 8 * 8 + k % 4 * 2 + k / 4 % 2; }
TILEWELD_HOST_DEVICE constexpr int unpacked_column(int j) {
  return j / 16 * 16 + j % 8 / 2 * 4 + j / 8 % 2 * 2 + j % 2;
}

/// Both are filled up with zeros to whole tiles and stages.
template <class Real>
__global__ void pack_split_weights(const view<Real, 2> to, Real* padded_bias, const view<const Real, 2> weight,
                                   const Real* bias) {
  for_each_index(to.size() / 2, [&](index_t i) {
    const index_t first = i / to.extent(1) / packed_columns * packed_columns;
    const auto row = static_cast<int>(i / to.extent(1) - first);
    const index_t column = first + unpacked_column(row);
    const index_t k = i % to.extent(1);
    const bool is_inside = column < weight.extent(0);
    const float value = is_inside && unpacked_k(k) < weight.extent(1) ? weight(column, unpacked_k(k)) : 0;
    const float high = __uint_as_float(arch::round_to_tf32(value));
    to(2 * first + row, k) = high;
    to(2 * first + packed_columns + row, k) = __uint_as_float(arch::pack<__nv_bfloat16>(value, value - high));
    if (k == 0) padded_bias[column] = is_inside ? bias[column] : 0;
  });
}

/// The result is contiguous along the axis that a is not: k-major activations give each column's rows side by side.
struct packed_output {
  view<float, 3> c;
  const float* bias;
};

template <major AMajor>
using packed_traits = traits<float, float, packed_output, layout<AMajor, major::k>, math::native>;

/// A consumer's thread has two neighbouring rows of a tile.
template <major AMajor>
class packed_consumer {
 public:
  using storage = hopper_storage<packed_traits<AMajor>, packed_rows>;

  TILEWELD_DEVICE packed_consumer(const hopper_params<packed_traits<AMajor>>& params, storage& shared)
      : params_(params),
        shared_(shared),
        row_((arch::warp_index() - warpgroup_size / warp_size) * piece_rows + arch::lane_index() / 4 * 2) {}

  /// The tensor cores truncate as they accumulate, so the small terms go first, and stages are added outside them. A
  /// tile is stored, and a stage is read, while the products before it are under way.
  TILEWELD_DEVICE void run() {
    const int rank = arch::cluster_rank();
    tile_place place{0, params_.m, 0};
    tile::ring_position at;
    arch::wait_for_previous_grid();
    read(at);
    params_.for_each_unit([&](unsigned unit) {
      const bool is_last = unit + params_.unit_step() >= params_.order.units;
#pragma unroll 1
      for (int stage = 0; stage < params_.stages; ++stage) {
        const tile::ring_position own = at;
        std::uint32_t a[2][wgmmas_per_stage][4];
        float part[sums];
        start_products(part, a, own);
        if (stage == 0) {
          store(place);
          place = params_.order.locate(unit, rank);
        }
        at.advance(storage::ring_size);
        if (!is_last || stage + 1 < params_.stages) read(at);
        arch::wgmma_wait<0>(part, a);
        shared_.ring.release_as_warp(own, params_.cluster());
#pragma unroll
        for (int i = 0; i < sums; ++i) sum_[i] += part[i];
      }
    });
    store(place);
  }

 private:
  static constexpr int sums = packed_columns / 2;

  TILEWELD_DEVICE void read(tile::ring_position at) {
    using box = typename operand_boxes<float, AMajor>::box;
    shared_.ring.wait(at);
#pragma unroll
    for (int i = 0; i < 2 * wgmmas_per_stage; ++i) {
      const int k = i / 2 * 8 + arch::lane_index() % 4 * 2;
      const int half = i % 2;
      const std::uint32_t offset = AMajor == major::k ? box::offset(row_ + half, k) : box::offset(k + half, row_);
      const float2 pair = *reinterpret_cast<const float2*>(shared_.stages[at.stage].a + offset);
      x_[i / 2][AMajor == major::k ? half : 2 * half] = pair.x;
      x_[i / 2][AMajor == major::k ? half + 2 : 2 * half + 1] = pair.y;
    }
  }

  TILEWELD_DEVICE void start_products(float (&part)[sums], std::uint32_t (&a)[2][wgmmas_per_stage][4],
                                      tile::ring_position at) const {
    using b_boxes = operand_boxes<float, major::k>;
#pragma unroll
    for (int i = 0; i < 4 * wgmmas_per_stage; ++i) {
      const float x = x_[i / 4][i % 4];
      const float high = __uint_as_float(arch::pack_tf32<false>(x));
      a[0][i / 4][i % 4] = __float_as_uint(high);
      a[1][i / 4][i % 4] = arch::pack<__nv_bfloat16>(x - high, high);
    }
    const std::uint32_t b = arch::shared_address(shared_.stages[at.stage].b[0]);
    arch::wgmma_fence(part, a);
#pragma unroll
    for (int slice = 0; slice < wgmmas_per_stage; ++slice) {
      arch::wgmma<__nv_bfloat16>(part, a[1][slice], b_boxes::descriptor(b + packed_columns * line_bytes, slice),
                                 slice > 0);
    }
#pragma unroll
    for (int slice = 0; slice < wgmmas_per_stage; ++slice)
      arch::wgmma<float>(part, a[0][slice], b_boxes::descriptor(b, slice));
    arch::wgmma_commit();
  }

  /// Leaves the sums at zero.
  TILEWELD_DEVICE void store(const tile_place& place) {
    const view<float, 3>& c = params_.epilogue.c;
    const int row = place.row + row_;
    const int column = place.column / 2 + arch::lane_index() % 4 * 4;
    const int columns_left = row < params_.m ? static_cast<int>(c.extent(2)) - column : 0;
    float* const first = c.data() + c.offset(place.batch, row, column);
    float biases[packed_columns / 16][4];
#pragma unroll
    for (int j = 0; j < packed_columns; j += 16) tile::load_vector(biases[j / 16], params_.epilogue.bias + column + j);
#pragma unroll
    for (int i = 0; i < sums; ++i) sum_[i] += biases[i / 8][i / 4 % 2 * 2 + i % 2];
    arch::pin(sum_);  // or each load would sink to its store, and wait there
#pragma unroll
    for (int j = 0; j < packed_columns; j += 16) {
      const float* own = &sum_[j / 2];
      const float y[2][4] = {{own[0], own[1], own[4], own[5]}, {own[2], own[3], own[6], own[7]}};
      if constexpr (AMajor == major::k) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (j + i < columns_left) tile::store_vector(first + (j + i) * c.stride(2), {y[0][i], y[1][i]});
        }
      } else {
        if (j < columns_left) tile::store_vector(first + j, y[0]);
        if (j < columns_left && row + 1 < params_.m) tile::store_vector(first + c.stride(1) + j, y[1]);
      }
    }
#pragma unroll
    for (float& each : sum_) each = 0;
  }

  const hopper_params<packed_traits<AMajor>>& params_;
  storage& shared_;
  int row_;
  float x_[wgmmas_per_stage][4];
  float sum_[sums] = {};
};

template <major AMajor>
__global__ void __launch_bounds__(hopper_bound(hopper_threads), 1)
    packed_gemm_sm90(const __grid_constant__ hopper_params<packed_traits<AMajor>> params) {
  if constexpr (arch::has_sm90a) {
    auto& shared = *arch::dynamic_shared<typename packed_consumer<AMajor>::storage>();
    take_roles(params, shared, [&](int /*consumer*/) { packed_consumer<AMajor>(params, shared).run(); });
  }
}

}  // namespace detail::gemm
TILEWELD_END_NAMESPACE
