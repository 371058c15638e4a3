// Adds up a product that several warps share along its depth.
#pragma once

#include <tileweld/arch/wgmma.cuh>
#include <tileweld/gru/kernels/cell.cuh>
#include <tileweld/gru/kernels/geometry.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::gru {

/// A thread's own place in dynamic shared memory. It is opaque to the compiler, which would otherwise save the register
/// by deriving it from the thread's index again in every step, on the path that all the warps wait for.
class shared_place {
 public:
  TILEWELD_DEVICE explicit shared_place(int offset) : offset_{offset} { arch::pin(offset_); }

  template <class T = unsigned char>
  TILEWELD_DEVICE T* at(int bytes = 0) const {
    return reinterpret_cast<T*>(arch::dynamic_shared() + offset_[0] + bytes);
  }

  TILEWELD_DEVICE std::uint32_t address(int bytes = 0) const { return arch::shared_address(at(bytes)); }

 private:
  int offset_[1];
};

/// `Warps` warps' partial sums of one tile in shared memory, as [warp][gate][sample][unit].
template <int Warps>
class partial_sums {
 public:
  /// For a thread of warp `warp` that owns the totals from `unit` on of `sample`.
  TILEWELD_DEVICE partial_sums(int start, int warp, int sample, int unit)
      : written_(start + offset(warp, 0, arch::lane_index() % 4, arch::lane_index() / 4 * 2)),
        read_(start + offset(0, 0, sample, unit)) {}

  /// Writes the second half of the group only if `both_halves`. `copy` is the offset in bytes of another such array.
  template <int Parts>
  TILEWELD_DEVICE void store(int gate, const tile_sums<Parts>& sums, bool both_halves, int copy) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i == 1 && !both_halves) continue;
      tile::store_vector(written_.at<float>(copy + offset(0, gate, i * half_group, 0)),
                         {sums.total(gate, i, 0), sums.total(gate, i, 1)});
    }
  }

  /// Adds them in a fixed order, so that every run gives the same bits.
  template <int Units>
  TILEWELD_DEVICE void add_up(float (&totals)[Units], int gate, int copy) const {
    float terms[Warps][Units];
#pragma unroll
    for (int warp = 0; warp < Warps; ++warp) {
      tile::load_vector(terms[warp], read_.at<float>(copy + offset(warp, gate, 0, 0)));
    }
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      totals[u] = terms[0][u] + terms[1][u];
#pragma unroll
      for (int warp = 2; warp < Warps; warp += 2) totals[u] += terms[warp][u] + terms[warp + 1][u];
    }
  }

 private:
  /// The exchange of half rows keeps a warp's stores and loads off each other's banks.
  TILEWELD_DEVICE static int offset(int warp, int gate, int sample, int unit) {
    return (((warp * gates + gate) * group_samples + sample) * tile_units + (unit ^ (sample & 2) << 2)) *
           static_cast<int>(sizeof(float));
  }

  shared_place written_;
  shared_place read_;
};

/// The sums of all of a block's warps for one group, each in the lane that computed it. They fill shared memory.
class group_sums {
 public:
  TILEWELD_DEVICE explicit group_sums(int group)
      : own_(arch::dynamic_shared<float2>() + group * (group_sum_bytes / sizeof(float2)) + arch::lane_index()) {}

  template <int Parts>
  TILEWELD_DEVICE void store(int warp, const tile_sums<Parts>& sums) const {
#pragma unroll
    for (int i = 0; i < 2 * gates; ++i)
      at(warp, i / 2, i % 2) = {sums.total(i / 2, i % 2, 0), sums.total(i / 2, i % 2, 1)};
  }

  /// Adds up to `operand_warps` warps' sums to `totals`, for the lane's two units and its sample in one half.
  TILEWELD_DEVICE void add(float (&totals)[gates][2], int half, int first_warp, int warps = operand_warps) const {
#pragma unroll
    for (int i = 0; i < operand_warps * gates; ++i) {
      if (i / gates >= warps) break;
      const float2 term = at(first_warp + i / gates, i % gates, half);
      totals[i % gates][0] += term.x;
      totals[i % gates][1] += term.y;
    }
  }

 private:
  TILEWELD_DEVICE float2& at(int warp, int gate, int half) const {
    return own_[((warp * gates + gate) * 2 + half) * warp_size];
  }

  float2* own_;
};

}  // namespace detail::gru
TILEWELD_END_NAMESPACE
